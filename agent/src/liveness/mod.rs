//! Watching the other nodes, on a thread of its own, so that nothing the agent does delays it.
//!
//! ```text
//! the agent's loop ── Config ──▶ thread: sockets ◀─▶ machine ── View ──▶ the agent's loop
//! ```

mod config;
#[cfg(test)]
mod fuzz;
mod machine;
mod news;
#[cfg(test)]
mod simulation;
mod witness;

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use etherparse::{EtherType, Ethernet2Header};
use lodestone_ebpf::{Probe, tunnel};
use lodestone_failover::succession::is_lost;
use tokio::sync::watch;

pub use self::config::Config;
use self::config::ROUTED;
use self::machine::{Action, Machine, ROUNDS_PER_SECOND, Segment};
use self::witness::Witness;
use crate::host::packet_socket::{Arrival, BROADCAST, Receiver, Sender};
use crate::plan::Incarnations;
use crate::plan::buckets::NodeId;

const ROUND: Duration = Duration::from_millis(1000 / ROUNDS_PER_SECOND);
/// An answer counts for so many rounds, as a congested link may only be slow.
const NONCES: usize = 8;
/// Bounds the work of one round under a flood of our Ethernet type.
const MAX_READS: usize = 4096;

#[derive(Clone, Default, PartialEq)]
pub struct View {
    pub incarnations: Incarnations,
    pub isolated: bool,
    pub unheard: BTreeSet<NodeId>,
}

struct Watcher {
    machine: Machine,
    config: Config,
    sender: Sender,
    receiver: Receiver,
    /// Opened once there is a node to reach by it.
    udp: Option<UdpSocket>,
    witness: Witness,
    awaits_gateway: bool,
    nonces: VecDeque<u64>,
}

pub fn start(node: &str, mut configs: watch::Receiver<Config>) -> Result<watch::Receiver<View>> {
    let open = || {
        std::io::Result::Ok((Sender::new()?, Receiver::new(Probe::ETHER_TYPE)?, Witness::new()?))
    };
    let (sender, receiver, witness) =
        open().context("cannot open a packet socket; that takes CAP_NET_RAW")?;
    let machine = Machine::new(NodeId::of(node), fastrand::u64(..));
    let (config, nonces) = Default::default();
    let mut watcher = Watcher {
        machine,
        config,
        sender,
        receiver,
        udp: None,
        witness,
        awaits_gateway: false,
        nonces,
    };

    let (views, view) = watch::channel(View::default());
    std::thread::Builder::new().name("liveness".into()).spawn(move || {
        while let Ok(changed) = configs.has_changed() {
            if changed {
                watcher.configure(configs.borrow_and_update().clone());
            }
            watcher.listen();
            let actions = watcher.machine.next_round();
            watcher.send(actions);
            views.send_if_modified(|view| watcher.update(view));
            std::thread::sleep(ROUND);
        }
    })?;
    Ok(view)
}

impl Watcher {
    fn configure(&mut self, config: Config) {
        if config.key != self.config.key {
            self.machine.forget_answers();
        }
        let segment = |link, peers| {
            (
                link,
                Segment {
                    peers,
                    has_gateway: config.gateways.contains_key(&link),
                    is_routed: link == ROUTED,
                },
            )
        };
        let near = config
            .links
            .iter()
            .map(|(index, link)| segment(*index, link.peers.keys().copied().collect()));
        let watched = config.routed.keys().copied().filter(|_| config.watches_routed).collect();
        let far = (!config.routed.is_empty()).then(|| segment(ROUTED, watched));
        self.machine.configure(&config.listed, &near.chain(far).collect());
        if !config.routed.is_empty() && self.udp.is_none() {
            let complain = |error: &_| {
                tracing::error!("cannot probe other subnets from UDP {}: {error}", tunnel::PORT)
            };
            self.udp = open_udp().inspect_err(complain).ok();
        }
        self.config = config;
    }

    fn listen(&mut self) {
        let mut buffer = [0; 1500];
        for _ in 0..MAX_READS {
            let Some(Arrival { link, length, .. }) = self.receiver.receive(&mut buffer) else {
                break;
            };
            self.hear(link, &buffer[..length]);
        }
        for _ in 0..MAX_READS {
            let Some(Ok(length)) = self.udp.as_ref().map(|socket| socket.recv(&mut buffer)) else {
                break;
            };
            self.hear(ROUTED, &buffer[..length]);
        }
        if self.awaits_gateway {
            let answers = self.witness.answers();
            for (link, _) in
                self.config.gateways.iter().filter(|(_, gateway)| gateway.is_among(&answers))
            {
                self.machine.on_gateway(*link);
            }
        }
    }

    fn hear(&mut self, link: u32, payload: &[u8]) {
        let key = &self.config.key;
        let probe = payload.get(..size_of::<Probe>()).map(bytemuck::pod_read_unaligned::<Probe>);
        if let Some(answer) = probe.filter(|probe| probe.kind == Probe::ANSWER) {
            if answer.is_signed(key) && self.nonces.contains(&answer.nonce) {
                self.machine.on_answer(link, NodeId(answer.node));
            }
        } else if let Some((incarnations, digest)) = news::decode(key, payload) {
            self.machine.on_news(&incarnations, digest);
        }
    }

    fn send(&mut self, actions: Vec<Action>) {
        let mut nonce = [0; 8];
        if rustix::rand::getrandom(&mut nonce, rustix::rand::GetRandomFlags::empty()).is_ok() {
            self.nonces.truncate(NONCES - 1);
            self.nonces.push_front(u64::from_ne_bytes(nonce));
        }
        let asks_gateway = actions.iter().any(|action| matches!(action, Action::AskGateway { .. }));
        if asks_gateway && !self.awaits_gateway {
            // What has piled up since the last time says nothing about now.
            self.witness.answers();
        }
        self.awaits_gateway = asks_gateway;
        for action in actions {
            // A frame that cannot be sent is one more that is lost.
            let _ = self.act(action);
        }
    }

    fn act(&mut self, action: Action) -> Option<()> {
        let key = &self.config.key;
        match action {
            Action::Ask { link, node } => {
                let question = Probe::signed(key, Probe::QUESTION, node.0, *self.nonces.front()?);
                self.send_to(link, Some(node), bytemuck::bytes_of(&question))
            }
            Action::AskGateway { link } => {
                self.witness.ask(&self.sender, self.config.gateways.get(&link)?).ok()
            }
            Action::Tell { link, node, incarnations } => {
                let mut frames = news::encode(key, &incarnations, self.machine.digest());
                frames.try_for_each(|payload| self.send_to(link, node, &payload))
            }
        }
    }

    fn send_to(&self, index: u32, node: Option<NodeId>, payload: &[u8]) -> Option<()> {
        if index == ROUTED {
            let socket = self.udp.as_ref()?;
            let is_dual = socket.local_addr().ok()?.is_ipv6();
            for (_, ip) in self
                .config
                .routed
                .range(node.unwrap_or(NodeId(0))..=node.unwrap_or(NodeId(u64::MAX)))
            {
                let ip = match ip {
                    IpAddr::V4(ip) if is_dual => ip.to_ipv6_mapped().into(),
                    ip => *ip,
                };
                let _ = socket.send_to(payload, (ip, tunnel::PORT));
            }
            return Some(());
        }
        let link = self.config.links.get(&index)?;
        let destination =
            node.map_or(Some(BROADCAST), |node| Some(link.peers.get(&node)?.octets()))?;
        let ether_type = EtherType(Probe::ETHER_TYPE);
        let header = Ethernet2Header { source: link.mac.octets(), destination, ether_type };
        self.sender.send(index, &[&header.to_bytes(), payload].concat()).ok()
    }

    fn update(&self, view: &mut View) -> bool {
        let (incarnations, isolated) = (self.machine.incarnations(), self.machine.is_isolated());
        let unheard = self.machine.unheard();
        if view.incarnations == *incarnations
            && view.isolated == isolated
            && view.unheard == unheard
        {
            return false;
        }
        for (id, incarnation) in incarnations.iter().filter(|(id, incarnation)| {
            view.incarnations.get(id).is_some_and(|old| old != *incarnation)
        }) {
            let node = self.config.names.get(id);
            tracing::info!(
                node,
                incarnation,
                "{}",
                if is_lost(*incarnation) { "a node is lost" } else { "a node is back" }
            );
        }
        if isolated != view.isolated {
            tracing::warn!(isolated, "this node's contact with its segment has changed");
        }
        for node in unheard.difference(&view.unheard).map(|id| self.config.names.get(id)) {
            tracing::warn!(node, "a node answers no probe, and may be dead or behind a filter");
        }
        *view = View { incarnations: incarnations.clone(), isolated, unheard };
        true
    }
}

fn open_udp() -> std::io::Result<UdpSocket> {
    let any = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
    let socket = UdpSocket::bind(&any.map(|ip| (ip, tunnel::PORT).into())[..])?;
    socket.set_nonblocking(true).map(|()| socket)
}
