//! The network namespaces that a scenario can act in.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::{panic, thread};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use socket2::{Domain, Socket, Type};
use xtask::process::{Run, command, wait_until};

use crate::{Host, RunningPod};

#[derive(Clone, Copy, Debug)]
pub enum Place {
    Host(Host),
    /// That of a process: a pod's, or a [`Guest`]'s.
    Process(u32),
}

impl From<Host> for Place {
    fn from(host: Host) -> Self {
        Self::Host(host)
    }
}

impl From<&RunningPod> for Place {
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

impl Place {
    fn path(self) -> PathBuf {
        match self {
            Self::Host(host) => host.netns_path(),
            Self::Process(id) => format!("/proc/{id}/ns/net").into(),
        }
    }

    /// Calls `work` in this network. A socket that it opens stays there, whoever uses it.
    pub fn within<T: Send>(self, work: impl FnOnce() -> T + Send) -> Result<T> {
        let network = File::open(self.path()).with_context(|| format!("{self} is gone"))?;
        let enter = || move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network));
        thread::scope(|scope| scope.spawn(|| Ok(enter().map(|()| work())?)).join())
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// Runs one of this machine's programs in this network.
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

    /// Gives all that leaves by `eth0` that link's address, for as long as the result lives.
    pub fn masquerade(self) -> Change {
        let chain = "chain out { type nat hook postrouting priority srcnat; oif eth0 masquerade; }";
        self.add_table("inet own_nat", chain)
    }

    /// Sends one datagram from an address that is not this place's, as CAP_NET_RAW allows.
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

    /// Adds an nftables table, such as `inet firewall`, for as long as the result lives.
    pub fn add_table(self, table: &str, chains: &str) -> Change {
        let script = format!("table {table} {{\n{chains}\n}}");
        self.command("nft").args(["-f", "-"]).feed(&script).expect("nft takes the table");
        Change { place: self, program: "nft", undo: format!("delete table {table}") }
    }

    /// Runs one `ip` command, and another when the result is dropped.
    pub fn change(self, command: &str, undo: &str) -> Change {
        self.ip(command);
        Change { place: self, program: "ip", undo: undo.into() }
    }
}

impl Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(host) => host.fmt(formatter),
            Self::Process(id) => write!(formatter, "the network of process {id}"),
        }
    }
}

/// The switch drops the frames between two hosts, and no others, for as long as the result lives.
pub fn partition(one: Host, other: Host) -> Change {
    let rule = format!("iifname {{ {one}, {other} }} oifname {{ {one}, {other} }} drop");
    let chain = format!("chain drops {{ type filter hook forward priority 0; {rule}; }}");
    Place::from(Host::Switch).add_table("bridge partition", &chain)
}

#[must_use = "dropping it undoes it"]
pub struct Change {
    place: Place,
    program: &'static str,
    undo: String,
}

impl Drop for Change {
    fn drop(&mut self) {
        // It fails if the pod has gone, and the change with it.
        self.place.command(self.program).args(self.undo.split(' ')).read().ok();
    }
}

/// A machine on a private network behind a pod: a VPC's member, or a virtual machine.
pub struct Guest(Child);

impl Guest {
    /// Every guest has the same addresses, as tenants' private networks overlap.
    pub const ADDRESSES: [&str; 2] = ["10.0.2.2", "fd00:2::2"];
    const GATEWAYS: [&str; 2] = ["10.0.2.1", "fd00:2::1"];

    pub fn behind(pod: &RunningPod) -> Self {
        // The limit only matters if the test is killed.
        let child = command("unshare").args(["--net", "sleep", "3600"]).spawn();
        let guest = Self(child.expect("unshare starts"));
        let name = format!("/proc/{}/comm", guest.0.id());
        wait_until("the guest has a network", || Ok(fs::read_to_string(&name)? == "sleep\n"))
            .expect("the guest starts");
        guest.place().ip("link set lo up");
        guest.plug_into(pod);
        guest
    }

    /// Moves the guest's cable to this pod's `net1`. Its addresses and connections stay.
    pub fn plug_into(&self, pod: &RunningPod) {
        self.place().command("ip").args(["link", "delete", "eth0"]).read().ok();
        // Multus may have made one.
        Place::from(pod).command("ip").args(["link", "delete", "net1"]).read().ok();
        let pod = Place::from(pod);
        pod.ip(&format!("link add net1 type veth peer name eth0 netns {}", self.0.id()));
        for (place, link, [v4, v6]) in
            [(pod, "net1", Self::GATEWAYS), (self.place(), "eth0", Self::ADDRESSES)]
        {
            place.sysctl(&[&format!("net.ipv6.conf.{link}.accept_dad=0")]);
            place.ip(&format!(
                "address add {v4}/24 dev {link}\naddress add {v6}/64 dev {link} nodad\n\
                 link set {link} up mtu 1400"
            ));
        }
        self.place()
            .ip(&Self::GATEWAYS.map(|via| format!("route add default via {via}\n")).concat());
    }

    pub fn place(&self) -> Place {
        Place::Process(self.0.id())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
