//! Finds out whether a link's switch port drops packets whose source address is not the node's.
//!
//! Steering by MAC keeps the client's address, so such a port would drop it. The node sends a few
//! neighbours a liveness probe from a foreign address, and others that any port carries. If only
//! those are answered, it steers through the tunnel.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use etherparse::{EtherType, Ethernet2Header, PacketBuilder};
use lodestone_ebpf::{Ip, Mac, Probe, tunnel};

use crate::desired::Desired;
use crate::host::Host;
use crate::host::packet_socket::Sender;
use crate::plan::{NodeId, links};

/// Addresses that are reserved for documentation, which no port is given.
const FOREIGN: [IpAddr; 2] = [
    IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 254)),
    IpAddr::V6(std::net::Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1)),
];
const NEIGHBOURS_PER_TEST: usize = 3;
const FAILURES_TO_CONCLUDE: u32 = 3;
const ANSWER_WITHIN: Duration = Duration::from_millis(100);
const TEST_EVERY: Duration = Duration::from_secs(5);

pub struct SourceFilters {
    sender: Sender,
    links: BTreeMap<u32, Evidence>,
    due: Instant,
    is_waiting_for_answers: bool,
}

#[derive(Default)]
struct Evidence {
    /// The foreign addresses that the running test has sent from, and has had no answer at.
    unanswered: BTreeSet<IpAddr>,
    /// Whether a neighbour has answered any probe of the running test.
    has_an_answer: bool,
    failures: u32,
}

impl Evidence {
    /// Ends a test. One that no neighbour has answered at all shows nothing.
    fn conclude(&mut self) {
        let has_failed = !std::mem::take(&mut self.unanswered).is_empty();
        if std::mem::take(&mut self.has_an_answer) {
            self.failures = if has_failed { self.failures.saturating_add(1) } else { 0 };
        }
    }
}

impl SourceFilters {
    /// `filtered` has the links that an earlier agent found to be so.
    pub fn new(filtered: BTreeSet<u32>) -> io::Result<Self> {
        let known =
            |link| (link, Evidence { failures: FAILURES_TO_CONCLUDE, ..Evidence::default() });
        Ok(Self {
            sender: Sender::unhooked()?,
            links: filtered.into_iter().map(known).collect(),
            due: Instant::now(),
            is_waiting_for_answers: false,
        })
    }

    pub fn filtered(&self) -> BTreeSet<u32> {
        let links = self.links.iter().filter(|(_, link)| link.failures >= FAILURES_TO_CONCLUDE);
        links.map(|(index, _)| *index).collect()
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    /// Call this when the links or the neighbours have changed.
    pub fn test_soon(&mut self, now: Instant) {
        if !self.is_waiting_for_answers {
            self.due = self.due.min(now + ANSWER_WITHIN);
        }
    }

    /// `to` is the address that the answer came to, or unset if it was not an IP packet.
    pub fn on_answer(&mut self, link: u32, to: Ip) {
        if let Some(evidence) = self.links.get_mut(&link).filter(|_| self.is_waiting_for_answers) {
            evidence.has_an_answer = true;
            evidence.unanswered.remove(&to.into());
        }
    }

    /// Ends the running test or starts the next, if that is due.
    pub fn advance(&mut self, node: &str, desired: &Desired, hooked: &Host, now: Instant) {
        if now < self.due {
            return;
        }
        self.is_waiting_for_answers = !self.is_waiting_for_answers;
        if self.is_waiting_for_answers {
            self.due = now + ANSWER_WITHIN;
            return self.start_test(node, desired, hooked);
        }
        self.links.values_mut().for_each(Evidence::conclude);
        let is_in_doubt = |link: &Evidence| (1..FAILURES_TO_CONCLUDE).contains(&link.failures);
        self.due = if self.links.values().any(is_in_doubt) { now } else { now + TEST_EVERY };
    }

    fn start_test(&mut self, node: &str, desired: &Desired, hooked: &Host) {
        let Some(key) = desired.probe_key else { return };
        self.links.retain(|link, _| hooked.links.contains_key(link));
        let mut asked = BTreeMap::<u32, usize>::new();
        let mut peers = Vec::from_iter(desired.nodes.iter().filter(|(name, _)| *name != node));
        fastrand::shuffle(&mut peers);
        for (name, peer) in peers {
            let id = NodeId::of(name);
            let question = Probe::signed(&key, Probe::QUESTION, id.0, Probe::SOURCE_TEST);
            let question = bytemuck::bytes_of(&question);
            let ends = links::tunnel_addresses(desired.internal_ips(node), &peer.addresses);
            let own = links::tunnel_addresses(&peer.addresses, desired.internal_ips(node));
            for path in links::paths_to(hooked, id, &peer.host) {
                let count = asked.entry(path.link).or_default();
                *count += 1;
                if *count > NEIGHBOURS_PER_TEST {
                    continue;
                }
                let (macs, evidence) =
                    ([path.own_mac, path.mac], self.links.entry(path.link).or_default());
                let (mut frames, mut controls) = (Vec::new(), vec![by_ethernet(macs, question)]);
                for family in (0..2).filter(|family| !ends[*family].is_unset()) {
                    let (to, foreign) = (ends[family].into(), FOREIGN[family]);
                    controls.extend(by_udp(macs, [own[family].into(), to], question));
                    frames.extend(by_udp(macs, [foreign, to], question));
                    evidence.unanswered.insert(foreign);
                }
                // The controls go last, so that a test which ends early shows nothing. A frame that
                // cannot be sent counts as lost on the wire.
                for frame in frames.iter().chain(&controls) {
                    _ = self.sender.send(path.link, frame);
                }
            }
        }
    }
}

fn by_ethernet([source, destination]: [Mac; 2], payload: &[u8]) -> Vec<u8> {
    let (source, destination) = (source.octets(), destination.octets());
    let header = Ethernet2Header { source, destination, ether_type: EtherType(Probe::ETHER_TYPE) };
    [&header.to_bytes(), payload].concat()
}

fn by_udp([source, destination]: [Mac; 2], ends: [IpAddr; 2], payload: &[u8]) -> Option<Vec<u8>> {
    const TTL: u8 = 64;
    let ethernet = PacketBuilder::ethernet2(source.octets(), destination.octets());
    let ip = match ends {
        [IpAddr::V4(from), IpAddr::V4(to)] => ethernet.ipv4(from.octets(), to.octets(), TTL),
        [IpAddr::V6(from), IpAddr::V6(to)] => ethernet.ipv6(from.octets(), to.octets(), TTL),
        _ => return None,
    };
    let mut frame = Vec::new();
    ip.udp(tunnel::PORT, tunnel::PORT).write(&mut frame, payload).ok().map(|()| frame)
}
