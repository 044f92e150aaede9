//! The agent's routing and its datapath, fed with updates like the controller's.

use std::fmt::Debug;
use std::path::Path;

use anyhow::Result;
use aya::Ebpf;
use aya::programs::{TcAttachType, XdpMode, tc};
use lodestone_agent::datapath::{self, Datapath, Limits, TC_INGRESS};
use lodestone_agent::host::{Host, HostLink};
use lodestone_agent::routing::{BfdOffload, Routing};
use lodestone_ebpf::Mac;
use lodestone_proto::agent as wire;
use xtask::process::wait_until;

use super::cable::{LINK, PINS};
use super::{Cable, Neighbour};

const NAME: &str = "node1";

/// Where the datapath takes packets from the wire.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IngressHook {
    Xdp,
    Tc,
}

pub struct RoutingNode {
    /// The eBPF programs. A test drops them to simulate the node's death.
    pub programs: Option<Ebpf>,
    /// The agent's routing. A test drops it to simulate the agent's exit.
    pub agent: Option<Routing>,
    host: Host,
    revision: u64,
}

impl RoutingNode {
    pub fn new(cable: &Cable, hook: IngressHook) -> Result<Self> {
        let limits =
            Limits { max_addresses: 16, max_flows: 16, own_counter_bytes: 0, entries: Some(4096) };
        let mut opened = Datapath::open(Path::new(PINS), limits, false)?;
        match hook {
            IngressHook::Xdp => {
                let program = datapath::xdp(&mut opened.programs)?;
                program.load()?;
                program.attach(c"eth0", XdpMode::Driver)?;
            }
            IngressHook::Tc => {
                tc::qdisc_add_clsact(c"eth0")?;
                let program = datapath::classifier(&mut opened.programs, TC_INGRESS)?;
                program.load()?;
                program.attach(c"eth0", TcAttachType::Ingress)?;
            }
        }
        let addresses = ["192.0.2.11/24", "2001:db8::11/64"].iter().filter(|_| cable.is_numbered);
        let link = HostLink {
            index: LINK,
            name: "eth0".into(),
            mac: Mac::new([2, 0, 0, 0, 0, 0x11]),
            up: true,
            addresses: addresses.map(|address| address.parse()).collect::<Result<_, _>>()?,
            ..HostLink::default()
        };
        let host = Host { links: [(LINK, link)].into(), ..Host::default() };
        Ok(Self { programs: Some(opened.programs), agent: None, host, revision: 0 })
    }

    /// Applies a snapshot, after starting the agent if it is not running.
    pub fn snapshot(
        &mut self,
        peers: Vec<wire::Peer>,
        policy: wire::RoutePolicy,
        addresses: &[&str],
    ) -> Result<()> {
        if self.agent.is_none() {
            self.agent = Some(Routing::new(NAME, BfdOffload::open(Path::new(PINS))?)?);
        }
        self.apply(wire::Update {
            snapshot: true,
            peers,
            route_policies: vec![policy],
            addresses: addresses.iter().copied().map(announced).collect(),
            ..Default::default()
        });
        Ok(())
    }

    pub fn apply(&mut self, update: wire::Update) {
        self.revision += 1;
        let agent = self.agent.as_mut().expect("the agent is running");
        agent.accept(&update);
        agent.reconcile(&self.host, |_| true);
    }

    pub fn set_peer(&mut self, peer: wire::Peer) {
        self.apply(wire::Update { peers: vec![peer], ..Default::default() });
    }

    /// Returns the session of the peer whose name sorts first.
    pub fn session(&mut self) -> wire::Session {
        let reports = self.agent.as_mut().map(|agent| agent.report(self.revision));
        reports.into_iter().flatten().next().unwrap_or_default()
    }

    pub fn until_session(&mut self, holds: impl Fn(&wire::Session) -> bool) -> wire::Session {
        self.until(|node| Ok(node.session()), holds)
    }

    /// Polls `look` until its result satisfies `holds`, and returns that result.
    pub fn until<T: Debug>(
        &mut self,
        look: impl Fn(&mut Self) -> Result<T>,
        holds: impl Fn(&T) -> bool,
    ) -> T {
        let mut seen = None;
        let waited = wait_until("it holds", || Ok(holds(seen.insert(look(self)?))));
        waited.unwrap_or_else(|error| panic!("{error:#}: {seen:#?}\n{:#?}", self.session()));
        seen.expect("it has looked")
    }
}

pub fn announced(ip: &str) -> wire::Address {
    let routed = wire::Routed { policy: "public".into(), announce: true, only_nodes: Vec::new() };
    wire::Address { ip: ip.into(), routed: Some(routed), ..Default::default() }
}

pub fn policy() -> wire::RoutePolicy {
    let (nodes, peers) = (vec![NAME.into()], vec!["router".into()]);
    wire::RoutePolicy { name: "public".into(), nodes, peers, ..Default::default() }
}

/// The peer that matches the router's view of the node.
pub fn peer(neighbour: &Neighbour) -> wire::Peer {
    let (address, interface) = match neighbour {
        _ if neighbour.is_unnumbered() => ("", "eth0"),
        _ if neighbour.is_ipv6() => ("2001:db8::1", ""),
        _ => ("192.0.2.1", ""),
    };
    wire::Peer {
        name: "router".into(),
        nodes: vec![NAME.into()],
        local_asn: neighbour.node_asn,
        peer_asn: neighbour.router_asn,
        address: address.into(),
        interface: interface.into(),
        port: neighbour.port.into(),
        multihop: neighbour.multihop,
        hold_seconds: 90,
        restart_seconds: 600,
        password: neighbour.password.map(|key| wire::Password { key: key.into() }),
        // The BFD timers are slow enough for a busy machine.
        bfd: neighbour.bfd.then_some(wire::Bfd { interval_milliseconds: 400, multiplier: 4 }),
        ..Default::default()
    }
}
