//! The network namespaces that a scenario can act in.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::{panic, thread};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Socket, Type};
use xtask::process::{Run, command};

use crate::{Host, RunningPod};

#[derive(Clone, Copy, Debug)]
pub enum Netns {
    Host(Host),
    /// The network namespace of a process, which belongs to a pod or a [`Guest`](crate::Guest).
    Process(u32),
}

impl From<Host> for Netns {
    fn from(host: Host) -> Self {
        Self::Host(host)
    }
}

impl From<&RunningPod> for Netns {
    fn from(pod: &RunningPod) -> Self {
        // Only a pod's own containers have its hosts file mounted.
        let mount = format!("{}/etc-hosts", pod.uid);
        let processes = fs::read_dir("/proc").expect("/proc is mounted").flatten();
        let ids = processes.filter_map(|process| process.file_name().to_str()?.parse().ok());
        let is_the_pods = |id: &u32| {
            fs::read_to_string(format!("/proc/{id}/mountinfo")).is_ok_and(|m| m.contains(&mount))
        };
        let id = ids.into_iter().find(is_the_pods);
        Self::Process(id.unwrap_or_else(|| panic!("the pod {} has no process", pod.name)))
    }
}

impl Netns {
    fn path(self) -> PathBuf {
        match self {
            Self::Host(host) => host.netns_path(),
            Self::Process(id) => format!("/proc/{id}/ns/net").into(),
        }
    }

    /// Calls `work` in this namespace. A socket that it opens stays there, whichever thread uses
    /// it.
    pub fn within<T: Send>(self, work: impl FnOnce() -> T + Send) -> Result<T> {
        let network = File::open(self.path()).with_context(|| format!("{self} is gone"))?;
        let enter = || move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network));
        thread::scope(|scope| scope.spawn(|| Ok(enter().map(|()| work())?)).join())
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// Returns a command that runs one of this machine's programs in this namespace.
    pub fn command(self, program: &str) -> Command {
        let mut nsenter = command("nsenter");
        nsenter.arg(format!("--net={}", self.path().display())).arg(program);
        nsenter
    }

    /// Runs `ip` commands, one on each line.
    pub fn ip(self, commands: &str) {
        self.command("ip").args(["-batch", "-"]).feed(commands).expect("ip takes the commands");
    }

    pub fn sysctl(self, settings: &[&str]) {
        self.command("sysctl").arg("--write").args(settings).read().expect("the settings exist");
    }

    pub fn forward(self) {
        self.sysctl(&["net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1"]);
    }

    /// Masquerades everything that leaves by `eth0`, until the result is dropped.
    pub fn masquerade(self) -> TemporaryChange {
        let chain = "chain out { type nat hook postrouting priority srcnat; oif eth0 masquerade; }";
        self.add_table("inet own_nat", chain)
    }

    /// Sends one datagram with a forged source, as a pod with CAP_NET_RAW can.
    pub fn send_forged(self, source: IpAddr, to: SocketAddr) -> Result<()> {
        let open = || Socket::new(Domain::for_address(to), Type::DGRAM, None);
        let socket = self.within(open)??;
        match source {
            IpAddr::V4(_) => socket.set_ip_transparent_v4(true)?,
            IpAddr::V6(_) => socket.set_freebind_v6(true)?,
        }
        socket.bind(&SocketAddr::new(source, 0).into())?;
        Ok(socket.send_to(b"forged", &to.into()).map(drop)?)
    }

    /// Adds an nftables table, such as `inet firewall`, until the result is dropped.
    pub fn add_table(self, table: &str, chains: &str) -> TemporaryChange {
        let script = format!("table {table} {{\n{chains}\n}}");
        self.command("nft").args(["-f", "-"]).feed(&script).expect("nft takes the table");
        TemporaryChange { netns: self, program: "nft", undo: format!("delete table {table}") }
    }

    /// Runs one `ip` command, and another when the result is dropped.
    pub fn change(self, command: &str, undo: &str) -> TemporaryChange {
        self.ip(command);
        TemporaryChange { netns: self, program: "ip", undo: undo.into() }
    }
}

impl Display for Netns {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(host) => host.fmt(formatter),
            Self::Process(id) => write!(formatter, "the network of process {id}"),
        }
    }
}

/// Makes the switch drop the frames between two hosts, until the result is dropped.
pub fn partition(one: Host, other: Host) -> TemporaryChange {
    let rule = format!("iifname {{ {one}, {other} }} oifname {{ {one}, {other} }} drop");
    let chain = format!("chain drops {{ type filter hook forward priority 0; {rule}; }}");
    Netns::from(Host::Switch).add_table("bridge partition", &chain)
}

/// A change to a network namespace, which is undone on drop.
#[must_use = "dropping it undoes it"]
pub struct TemporaryChange {
    netns: Netns,
    program: &'static str,
    undo: String,
}

impl Drop for TemporaryChange {
    fn drop(&mut self) {
        // Undoing fails if the pod has gone, but then the change has gone too.
        self.netns.command(self.program).args(self.undo.split(' ')).read().ok();
    }
}
