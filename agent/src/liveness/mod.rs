//! The I/O of [`lodestone_failover::liveness`]: probes and gossip between nodes. It has a thread of
//! its own, so that nothing else that the agent does can delay it.
//!
//! ```text
//! the agent's loop ── ProbeConfig ──▶ sockets ◀─▶ FailureDetector ── View ──▶ the agent's loop
//! ```

mod config;
#[cfg(test)]
mod fuzz;
mod gateway;
mod gossip;

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use etherparse::{EtherType, Ethernet2Header};
use lodestone_ebpf::{Probe, tunnel};
use lodestone_failover::liveness::{Action, FailureDetector, ProbedSegment, Timers};
use lodestone_failover::succession::is_lost;
use tokio::sync::watch;

pub use self::config::ProbeConfig;
use self::config::ROUTED;
use self::gateway::GatewayProber;
use crate::host::packet_socket::{Arrival, BROADCAST, Receiver, Sender};
use crate::plan::Incarnations;
use crate::plan::NodeId;

/// How long an earlier round's nonce is accepted, as a congested link may deliver an answer late.
const NONCES_LAST: Duration = Duration::from_millis(160);
/// Bounds the work of one round under a flood of our Ethernet type.
const MAX_READS: usize = 4096;

#[derive(Clone, Default, PartialEq)]
pub struct View {
    pub incarnations: Incarnations,
    pub isolated: bool,
    pub unheard: BTreeSet<NodeId>,
}

struct Prober {
    detector: FailureDetector<NodeId>,
    config: ProbeConfig,
    sender: Sender,
    receiver: Receiver,
    /// The socket for routed peers, which is opened once there is such a peer.
    udp: Option<UdpSocket>,
    gateway_prober: GatewayProber,
    awaits_gateway: bool,
    /// Each recent round's nonce and the time at which that round ends, newest first.
    nonces: VecDeque<(u64, Duration)>,
}

pub fn start(
    node: &str,
    timers: Timers,
    mut configs: watch::Receiver<ProbeConfig>,
) -> Result<watch::Receiver<View>> {
    let open = || {
        std::io::Result::Ok((
            Sender::new()?,
            Receiver::new(Probe::ETHER_TYPE)?,
            GatewayProber::new()?,
        ))
    };
    let (sender, receiver, gateway_prober) =
        open().context("cannot open a packet socket; that takes CAP_NET_RAW")?;
    let detector = FailureDetector::new(NodeId::of(node), timers, fastrand::u64(..));
    let (config, nonces) = Default::default();
    let mut prober = Prober {
        detector,
        config,
        sender,
        receiver,
        udp: None,
        gateway_prober,
        awaits_gateway: false,
        nonces,
    };

    let (views, view) = watch::channel(View::default());
    std::thread::Builder::new().name("liveness".into()).spawn(move || {
        while let Ok(changed) = configs.has_changed() {
            if changed {
                prober.configure(configs.borrow_and_update().clone());
            }
            prober.listen();
            let actions = prober.detector.next_round();
            prober.send(actions);
            views.send_if_modified(|view| prober.update(view));
            std::thread::sleep(prober.detector.round());
        }
    })?;
    Ok(view)
}

impl Prober {
    fn configure(&mut self, config: ProbeConfig) {
        if config.key != self.config.key {
            self.detector.forget_answers();
        }
        let segment = |link, peers| {
            (
                link,
                ProbedSegment {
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
        self.detector.configure(&config.listed, &near.chain(far).collect());
        if !config.routed.is_empty() && self.udp.is_none() {
            let log_error = |error: &_| {
                tracing::error!("cannot probe other subnets from UDP {}: {error}", tunnel::PORT)
            };
            self.udp = open_udp().inspect_err(log_error).ok();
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
            let answers = self.gateway_prober.answers();
            for (link, _) in
                self.config.gateways.iter().filter(|(_, gateway)| gateway.is_among(&answers))
            {
                self.detector.on_gateway_answer(*link);
            }
        }
    }

    fn hear(&mut self, link: u32, payload: &[u8]) {
        let key = &self.config.key;
        let probe = payload.get(..size_of::<Probe>()).map(bytemuck::pod_read_unaligned::<Probe>);
        if let Some(answer) = probe.filter(|probe| probe.kind == Probe::ANSWER) {
            let is_recent = self.nonces.iter().any(|(nonce, _)| *nonce == answer.nonce);
            if is_recent && answer.is_signed(key) {
                self.detector.on_answer(link, NodeId(answer.node));
            }
        } else if let Some((incarnations, digest)) = gossip::decode(key, payload) {
            self.detector.on_gossip(&incarnations, |own| gossip::digest(own) == digest);
        }
    }

    fn send(&mut self, actions: Vec<Action<NodeId>>) {
        let mut nonce = [0; 8];
        if rustix::rand::getrandom(&mut nonce, rustix::rand::GetRandomFlags::empty()).is_ok() {
            let now = self.detector.now();
            self.nonces.retain(|(_, ended)| now < *ended + NONCES_LAST);
            self.nonces.push_front((u64::from_ne_bytes(nonce), now + self.detector.round()));
        }
        let probes_gateway =
            actions.iter().any(|action| matches!(action, Action::ProbeGateway { .. }));
        if probes_gateway && !self.awaits_gateway {
            // Replies that have queued up since the last probe say nothing about the present.
            self.gateway_prober.answers();
        }
        self.awaits_gateway = probes_gateway;
        for action in actions {
            // A frame that cannot be sent counts as lost on the wire.
            let _ = self.act(action);
        }
    }

    fn act(&mut self, action: Action<NodeId>) -> Option<()> {
        let key = &self.config.key;
        match action {
            Action::Probe { link, node } => {
                let question = Probe::signed(key, Probe::QUESTION, node.0, self.nonces.front()?.0);
                self.send_to(link, Some(node), bytemuck::bytes_of(&question))
            }
            Action::ProbeGateway { link } => {
                self.gateway_prober.probe(&self.sender, self.config.gateways.get(&link)?).ok()
            }
            Action::Gossip { link, node, incarnations } => {
                let mut frames = gossip::encode(
                    key,
                    &incarnations,
                    gossip::digest(self.detector.incarnations()),
                );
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
        let (incarnations, isolated) = (self.detector.incarnations(), self.detector.is_isolated());
        let unheard = self.detector.unheard();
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
