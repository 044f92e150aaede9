//! The failover benchmark's baseline: VRRP between two nodes, each with a UDP echo of its own.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::process::Child;

use anyhow::{Result, bail, ensure};
use lodestone_tests::manifest::UDP_ECHO;
use lodestone_tests::{Host, eventually, routers_next_hop};
use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio::task::JoinSet;
use xtask::process::Run;
use xtask::workspace;

#[derive(Clone, Copy)]
pub enum Timers {
    Default,
    /// VRRPv3's shortest interval.
    Fastest,
}

pub struct Keepalived {
    address: IpAddr,
    daemons: Vec<(Host, Child)>,
    _echoes: JoinSet<std::io::Result<()>>,
}

impl Keepalived {
    /// The first of `addresses` must be IPv4, and is the one that echoes.
    pub fn start(nodes: [Host; 2], timers: Timers, addresses: &[IpAddr]) -> Result<Self> {
        let mut this = Self { address: addresses[0], daemons: Vec::new(), _echoes: JoinSet::new() };
        for node in nodes {
            let file = |name: &str| node.dir().join(format!("keepalived.{name}"));
            workspace::write(&file("conf"), configuration(timers, addresses))?;
            let mut daemon = node.command("keepalived");
            daemon.args(["--dont-fork", "--vrrp", "--log-console", "--no-syslog"]);
            daemon.arg("--use-file").arg(file("conf")).arg("--pid").arg(file("pid"));
            daemon.arg("--vrrp_pid").arg(file("vrrp.pid"));
            let log = File::create(file("log"))?;
            this.daemons.push((node, daemon.stdout(log.try_clone()?).stderr(log).spawn()?));
            this._echoes.spawn(echo(listen(node, this.address)?));
        }
        Ok(this)
    }

    /// Waits until one node is the master and the router knows it.
    pub async fn until_settled(&self) -> Host {
        eventually("keepalived has one master", async || {
            let mut masters = Vec::new();
            for (node, _) in &self.daemons {
                let show = ["address", "show", "to", &self.address.to_string()];
                masters
                    .extend((!node.command("ip").args(show).read()?.is_empty()).then_some(*node));
            }
            let [master] = masters[..] else { bail!("it has {masters:?}") };
            ensure!(routers_next_hop(self.address).await? == master, "the router has the other");
            Ok(master)
        })
        .await
    }
}

impl Drop for Keepalived {
    fn drop(&mut self) {
        for (_, daemon) in &mut self.daemons {
            // On SIGTERM, keepalived removes its addresses from the link.
            kill_process(Pid::from_child(daemon), Signal::TERM).ok();
            daemon.wait().ok();
        }
    }
}

/// Writes keepalived's configuration. A VRRP advertisement holds only a few addresses of one
/// family, so the rest are listed as "excluded", and move with the first.
fn configuration(timers: Timers, addresses: &[IpAddr]) -> String {
    let timers = match timers {
        Timers::Default => "",
        Timers::Fastest => "version 3\nadvert_int 0.01",
    };
    let lines: Vec<_> = addresses.iter().map(|address| format!("{address}\n")).collect();
    let (first, rest) = (&lines[0], lines[1..].concat());
    format!(
        "vrrp_instance bench {{\ninterface eth0\nvirtual_router_id 51\nnopreempt\n{timers}\n\
         virtual_ipaddress {{\n{first}}}\nvirtual_ipaddress_excluded {{\n{rest}}}\n}}\n"
    )
}

fn listen(node: Host, address: IpAddr) -> Result<UdpSocket> {
    let socket = node.within(|| Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None))??;
    socket.set_freebind_v4(true)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::new(address, UDP_ECHO).into())?;
    Ok(UdpSocket::from_std(socket.into())?)
}

async fn echo(socket: UdpSocket) -> std::io::Result<()> {
    let mut datagram = [0; 64];
    loop {
        let (length, client) = socket.recv_from(&mut datagram).await?;
        // Sending fails if the address has just left this node.
        socket.send_to(&datagram[..length], client).await.ok();
    }
}
