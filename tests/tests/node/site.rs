//! A node with one pod behind two public addresses, and the outside. Each test adds the cable.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use lodestone_proto::agent as wire;
use lodestone_tests::{pattern, private_bpffs};
use socket2::{Domain, Protocol, Socket, Type};
use tempfile::TempDir;
use tokio::sync::watch;
use xtask::process::{PATIENCE, wait_until};

use crate::controller::{self, NODE};
use crate::namespace::Namespace;

pub const PUBLIC: [&str; 2] = ["203.0.113.128", "2001:db8:113::128"];
pub const CLIENT: [&str; 2] = ["198.51.100.2", "2001:db8:100::2"];
pub const POD: [&str; 2] = ["10.244.1.2", "fd00:244::2"];
pub const PORT: u16 = 80;
pub const POD_PORT: u16 = 8080;
const TRY: Duration = Duration::from_secs(3);

pub struct Site {
    pub outside: Namespace,
    pub node: Namespace,
    pub pod: Namespace,
    agent: Option<Child>,
    dir: TempDir,
    bpffs: OwnedFd,
    facts: watch::Receiver<wire::Facts>,
    _controller: tokio::runtime::Runtime,
}

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

impl Site {
    pub fn new() -> Self {
        let [outside, node, pod] = [(); 3].map(|()| Namespace::new());
        node.set(&[
            ("ipv4/conf/all/forwarding", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/conf/all/rp_filter", "1"),
        ]);
        node.ip(&format!(
            "link add pod mtu 9000 up type veth peer eth0 mtu 9000 netns {}
             address add 10.244.1.1/32 dev pod
             address add fe80::1/64 dev pod nodad",
            pod.path()
        ));
        pod.ip("link set eth0 up
                address add 10.244.1.2/24 dev eth0
                address add fd00:244::2/128 dev eth0 nodad
                route add default via 10.244.1.1
                route add default via fe80::1 dev eth0");
        node.ip(&POD.map(|pod| format!("route add {pod} dev pod\n")).concat());
        let [v4, v6] = CLIENT;
        outside.ip(&format!("address add {v4} dev lo\naddress add {v6} dev lo nodad"));
        serve_streams(&pod, Protocol::TCP);
        serve_datagrams(&pod);

        let dir = tempfile::tempdir().unwrap();
        let (_controller, facts) = controller::start(&node, dir.path(), [0, 1].map(service).into());
        let bpffs = private_bpffs().unwrap();
        Self { outside, node, pod, agent: None, dir, bpffs, facts, _controller }
    }

    /// Adds a veth with this name at both ends. `as_a_wire` turns offloads off, so that it carries
    /// only frames that a wire could.
    pub fn add_cable(&self, name: &str, as_a_wire: bool) {
        self.node
            .ip(&format!("link add {name} type veth peer {name} netns {}", self.outside.path()));
        if as_a_wire {
            self.node.run(&format!("ethtool --features {name} tx off"));
            self.outside.run(&format!("ethtool --features {name} tx off gro on"));
        }
        for end in [&self.outside, &self.node] {
            end.ip(&format!("link set {name} up"));
        }
    }

    /// Makes these links the two ends of the public segment.
    pub fn address(&self, outside: &str, node: &str) {
        self.outside.ip(&format!(
            "address replace 203.0.113.1/24 dev {outside}
             address replace 2001:db8:113::1/64 dev {outside} nodad"
        ));
        self.node.ip(&format!(
            "address add 203.0.113.11/24 dev {node}
             address add 2001:db8:113::11/64 dev {node} nodad
             route add default via 203.0.113.1
             route add default via 2001:db8:113::1"
        ));
    }

    /// Returns the command that runs the agent, under `wrapper` if that is not empty.
    pub fn agent_command(&self, wrapper: &[&str], verb: &str) -> Command {
        let agent = env::var("LODESTONE_AGENT").expect("`cargo xtask test node` names the agent");
        let mut command = self.node.command("env");
        command.args(wrapper).args([&agent, verb]);
        command.arg(format!(
            "--pin-dir=/proc/{}/fd/{}/pins",
            std::process::id(),
            self.bpffs.as_raw_fd()
        ));
        command.arg("--state-dir").arg(self.dir.path().join("state"));
        if verb == "run" {
            command.args([
                "--node-name",
                NODE,
                "--max-addresses=16",
                "--max-flows=1024",
                "--discovery-dir",
            ]);
            command.arg(self.dir.path()).arg("--token-file").arg(self.dir.path().join("token"));
        }
        command
    }

    pub fn start_agent(&mut self, arguments: &[&str]) {
        self.stop_agent();
        let log = fs::File::options()
            .create(true)
            .append(true)
            .open(self.dir.path().join("log"))
            .unwrap();
        self.facts.mark_unchanged();
        let mut agent = self.agent_command(&[], "run");
        self.agent = Some(agent.args(arguments).stdin(Stdio::null()).stdout(log).spawn().unwrap());
        let has_reported = || {
            ensure!(self.agent.as_mut().unwrap().try_wait()?.is_none(), "the agent has stopped");
            Ok(self.facts.has_changed()?)
        };
        wait_until("the agent has reported", has_reported).unwrap();
    }

    pub fn stop_agent(&mut self) {
        if let Some(mut agent) = self.agent.take() {
            agent.kill().and_then(|()| agent.wait()).unwrap();
        }
    }

    /// Runs the clean-up and stops the agent. The clean-up starts first, as it may in a cluster.
    pub fn clean_up(&mut self) {
        let mut cleanup =
            self.agent_command(&[], "cleanup").stdout(Stdio::piped()).spawn().unwrap();
        let mut printed = BufReader::new(cleanup.stdout.take().unwrap()).lines();
        assert!(printed.next().unwrap().unwrap().contains("waiting for another lodestone-agent"));
        self.until_served(64);
        self.stop_agent();
        assert!(cleanup.wait().unwrap().success());
    }

    /// Waits until the agent has attached to `link` with `hook`, and returns the reason that it
    /// gives.
    #[track_caller]
    pub fn until_hooked(&self, link: &str, hook: wire::Hook) -> String {
        let find = || {
            self.facts.borrow().links.iter().find(|l| l.name == link && l.hook() == hook).cloned()
        };
        wait_until(&format!("{link} is hooked in {hook:?}"), || Ok(find().is_some())).unwrap();
        find().unwrap().hook_reason
    }

    #[track_caller]
    pub fn until_gateways(&self, link: &str, gateways: &[&str]) {
        until("the agent reports the gateways", || {
            let links = &self.facts.borrow().links;
            ensure!(links.iter().any(|l| l.name == link && l.gateways == gateways), "{links:?}");
            Ok(())
        });
    }

    /// Waits until the agent reports a fault that begins with `start`.
    #[track_caller]
    pub fn until_fault(&self, start: &str) {
        until("the agent reports the fault", || {
            let faults = &self.facts.borrow().faults;
            ensure!(faults.iter().any(|fault| fault.starts_with(start)), "it reports {faults:?}");
            Ok(())
        });
    }

    /// Waits until both addresses carry a long stream and a datagram of `size`, with the client's
    /// own source address.
    #[track_caller]
    pub fn until_served(&self, size: usize) {
        for family in [0, 1] {
            until("the pod is served", || {
                self.echo_stream(family, Protocol::TCP).and(self.echo_datagram(family, size))
            });
        }
    }

    pub fn client_socket(&self, family: usize, kind: Type, protocol: Protocol) -> Result<Socket> {
        let client = SocketAddr::new(ip(CLIENT[family]), 0);
        let socket = self
            .outside
            .within(|| Socket::new(Domain::for_address(client), kind, Some(protocol)))?;
        socket.bind(&client.into())?;
        socket.set_read_timeout(Some(TRY))?;
        socket.set_write_timeout(Some(TRY))?;
        socket.connect_timeout(&SocketAddr::new(ip(PUBLIC[family]), PORT).into(), TRY)?;
        Ok(socket)
    }

    /// Opens an IPv4 connection whose timeouts are long enough for any machine.
    pub fn lasting_connection(&self) -> Socket {
        let socket = until("it connects", || self.client_socket(0, Type::STREAM, Protocol::TCP));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    pub fn echo_stream(&self, family: usize, protocol: Protocol) -> Result<()> {
        echo_on(&self.client_socket(family, Type::STREAM, protocol)?, family)
    }

    pub fn echo_datagram(&self, family: usize, size: usize) -> Result<()> {
        let socket = UdpSocket::from(self.client_socket(family, Type::DGRAM, Protocol::UDP)?);
        let (sent, mut received) = (pattern(size), vec![0; size + 1]);
        socket.send(&sent)?;
        let length = socket.recv(&mut received)?;
        ensure!(received[..length] == sent, "the datagram came back changed");
        Ok(())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.stop_agent();
        if thread::panicking() {
            eprintln!("{}", fs::read_to_string(self.dir.path().join("log")).unwrap_or_default());
        }
    }
}

#[track_caller]
pub fn until<T>(what: &str, mut attempt: impl FnMut() -> Result<T>) -> T {
    let mut last = None;
    let waited = wait_until(what, || Ok(last.insert(attempt()).is_ok()));
    last.unwrap().unwrap_or_else(|error| panic!("{waited:?}: {error:?}"))
}

/// The server answers each block with the client's address, and the block.
const BLOCK: usize = 60_000;

pub fn echo_on(mut socket: &Socket, family: usize) -> Result<()> {
    let expected = [CLIENT[family].as_bytes(), &pattern(BLOCK)].concat();
    let mut received = vec![0; expected.len()];
    for _ in 0..3 {
        socket.write_all(&pattern(BLOCK))?;
        socket.read_exact(&mut received)?;
        ensure!(received == expected, "the stream came back changed");
    }
    Ok(())
}

fn bound(pod: &Namespace, family: usize, kind: Type, protocol: Protocol) -> Socket {
    let address = SocketAddr::new(ip(POD[family]), POD_PORT);
    let socket =
        pod.within(|| Socket::new(Domain::for_address(address), kind, Some(protocol))).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

pub fn serve_streams(pod: &Namespace, protocol: Protocol) {
    for listener in [0, 1].map(|family| bound(pod, family, Type::STREAM, protocol)) {
        listener.listen(16).unwrap();
        thread::spawn(move || {
            while let Ok((mut stream, client)) = listener.accept() {
                let (client, mut block) =
                    (client.as_socket().unwrap().ip().to_string(), vec![0; BLOCK]);
                thread::spawn(move || {
                    while stream.read_exact(&mut block).is_ok()
                        && stream.write_all(&[client.as_bytes(), &block].concat()).is_ok()
                    {
                    }
                });
            }
        });
    }
}

fn serve_datagrams(pod: &Namespace) {
    for socket in
        [0, 1].map(|family| UdpSocket::from(bound(pod, family, Type::DGRAM, Protocol::UDP)))
    {
        thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok((length, client)) = socket.recv_from(&mut buffer) {
                let _ = socket.send_to(&buffer[..length], client);
            }
        });
    }
}

/// The pod's Service, on port 80. Port 81 is open too, but has no endpoint.
fn service(family: usize) -> wire::Address {
    let endpoint = wire::Endpoint {
        ip: POD[family].into(),
        port: POD_PORT.into(),
        node: NODE.into(),
        ready: true,
        ..Default::default()
    };
    let ports = [wire::Protocol::Tcp, wire::Protocol::Udp, wire::Protocol::Sctp]
        .into_iter()
        .flat_map(|protocol| {
            [(PORT, vec![endpoint.clone()]), (PORT + 1, vec![])].map(|(port, endpoints)| {
                wire::Port {
                    protocol: protocol.into(),
                    port: port.into(),
                    endpoints,
                    ..Default::default()
                }
            })
        });
    let l2 = Some(wire::L2 { holder: NODE.into(), ..Default::default() });
    wire::Address { ip: PUBLIC[family].into(), ports: ports.collect(), l2, ..Default::default() }
}
