//! Probing the peers on one link, and judging their answers.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use super::{Action, Timers};
use crate::succession::is_lost;

/// How many live nodes each node probes.
const WATCHED: usize = 3;
/// A peer that has never answered gets longer, as the fault may well be on the path to it.
const SILENCE_TO_SUSPECT_IF_NEVER_HEARD: Duration = Duration::from_millis(500);
const SILENCE_TO_BE_UNHEARD: Duration = Duration::from_secs(1);
/// Rounds are short for this many misses. A node that is cut off then returns to its usual rate.
const MISSES_TO_RETRY_QUICKLY: u32 = 6;
/// In how many of the silent rounds a third party must have answered, to show that our own link works.
const CORROBORATIONS: u32 = 2;
/// After a miss, each round sends this many probes, so that random losses do not add up.
const PROBES_AFTER_A_MISS: usize = 3;

/// The highest known incarnation of each node. See [`succession`](crate::succession).
pub type Incarnations<N> = BTreeMap<N, u64>;

/// The peers that this node reaches on one link.
#[derive(Clone, Debug, PartialEq)]
pub struct ProbedSegment<N> {
    pub peers: Vec<N>,
    pub has_gateway: bool,
    /// Whether the peers are beyond a router. Losing them is then no reason to stop answering ARP.
    pub is_routed: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum PeerStatus {
    #[default]
    NeverHeard,
    Heard,
    /// This node has declared the peer lost, and will not do so again until the peer has answered.
    /// A node that cannot hear its peers therefore causes at most one failover for each.
    Suspected,
}

#[derive(Default)]
struct Watch {
    status: PeerStatus,
    /// Whether the peer was probed in this round, and whether it has answered.
    probed: bool,
    answered: bool,
    /// Consecutive rounds with no answer, and how many of them a third party answered in.
    misses: u32,
    corroborations: u32,
    /// The length of those rounds together.
    silence: Duration,
}

impl Watch {
    fn forget_misses(&mut self) {
        (self.misses, self.corroborations, self.silence) = (0, 0, Duration::ZERO);
    }
}

pub struct ProbedLink<N> {
    /// Its peers are in the order of the ring, starting after this node.
    segment: ProbedSegment<N>,
    watches: BTreeMap<N, Watch>,
    gateway_answered: bool,
    /// Whether a probe has ever been answered here. A switch may filter their Ethernet type.
    carries_probes: bool,
    silent_for: Duration,
}

impl<N: Copy + Ord> ProbedLink<N> {
    pub fn new() -> Self {
        Self {
            segment: ProbedSegment { peers: Vec::new(), has_gateway: false, is_routed: false },
            watches: BTreeMap::new(),
            gateway_answered: false,
            carries_probes: false,
            silent_for: Duration::ZERO,
        }
    }

    /// Returns whether the link has come back after being down.
    pub fn configure(&mut self, this: N, segment: &ProbedSegment<N>) -> bool {
        let was_down = self.carries_probes && self.segment.peers.is_empty();
        self.segment.clone_from(segment);
        self.segment.peers.sort_by_key(|peer| (*peer < this, *peer));
        self.watches.retain(|node, _| segment.peers.contains(node));
        was_down && !segment.peers.is_empty()
    }

    pub fn is_routed(&self) -> bool {
        self.segment.is_routed
    }

    /// For how long neither a peer nor the gateway has answered.
    pub fn silent_for(&self) -> Duration {
        self.silent_for
    }

    /// Whether a peer has just begun to miss probes.
    pub fn is_retrying(&self) -> bool {
        self.watches.values().any(|watch| {
            watch.status == PeerStatus::Heard
                && (1..MISSES_TO_RETRY_QUICKLY).contains(&watch.misses)
        })
    }

    pub fn unheard(&self) -> impl Iterator<Item = N> {
        let is_unheard = |watch: &Watch| watch.silence > SILENCE_TO_BE_UNHEARD;
        self.watches.iter().filter(move |(_, watch)| is_unheard(watch)).map(|(node, _)| *node)
    }

    pub fn forget_answers(&mut self) {
        (self.carries_probes, self.watches) = (false, BTreeMap::new());
    }

    pub fn forget_misses(&mut self, node: N) {
        self.watches.entry(node).and_modify(Watch::forget_misses);
    }

    pub fn on_answer(&mut self, node: N) {
        if let Some(watch) = self.watches.get_mut(&node) {
            (watch.answered, watch.status, self.carries_probes) = (true, PeerStatus::Heard, true);
        }
    }

    pub fn on_gateway_answer(&mut self) {
        self.gateway_answered = true;
    }

    /// Ends a round, and adds to `suspects` the peers to declare lost. Returns the lost peers that
    /// have answered, which must be told that they are lost so that they can return.
    pub fn judge(
        &mut self,
        (timers, round): (Timers, Duration),
        incarnations: &Incarnations<N>,
        may_suspect: bool,
        suspects: &mut Vec<N>,
    ) -> Vec<N> {
        let a_peer_answered = self.watches.values().any(|watch| watch.answered);
        let gateway_answered = mem::take(&mut self.gateway_answered);
        let link_works = if self.segment.has_gateway { gateway_answered } else { a_peer_answered };

        let (mut back, mut in_doubt) = (Vec::new(), false);
        for (node, watch) in &mut self.watches {
            let (probed, answered) = (mem::take(&mut watch.probed), mem::take(&mut watch.answered));
            let lost = incarnations.get(node).copied().is_some_and(is_lost);
            back.extend((lost && answered).then_some(*node));
            if answered || lost || !probed {
                watch.forget_misses();
                continue;
            }
            (watch.misses, watch.silence) = (watch.misses + 1, watch.silence + round);
            watch.corroborations =
                if may_suspect { watch.corroborations + u32::from(link_works) } else { 0 };
            let has_missed_enough = match watch.status {
                PeerStatus::Heard => watch.silence >= timers.silence_to_suspect(),
                PeerStatus::NeverHeard => {
                    watch.silence >= SILENCE_TO_SUSPECT_IF_NEVER_HEARD && a_peer_answered
                }
                PeerStatus::Suspected => false,
            };
            in_doubt |= watch.status == PeerStatus::Heard;
            if has_missed_enough && watch.corroborations >= CORROBORATIONS {
                watch.status = PeerStatus::Suspected;
                suspects.push(*node);
            }
        }
        // Without a gateway, silence proves nothing: this may be the only node left alive.
        let silent = in_doubt && self.segment.has_gateway && !gateway_answered && !a_peer_answered;
        self.silent_for = if silent { self.silent_for + round } else { Duration::ZERO };
        back
    }

    /// Starts a round, by adding its probes to `actions`.
    pub fn probe(
        &mut self,
        link: u32,
        incarnations: &Incarnations<N>,
        is_slow_round: bool,
        actions: &mut Vec<Action<N>>,
    ) {
        let (mut alive, mut lost, mut needs_gateway) = (0, 0, false);
        for &node in &self.segment.peers {
            if alive == WATCHED {
                break;
            }
            let watch = self.watches.entry(node).or_default();
            let probes = if incarnations.get(&node).copied().is_some_and(is_lost) {
                lost += 1;
                usize::from(is_slow_round && lost <= WATCHED)
            } else {
                alive += 1;
                let in_doubt = watch.misses > 0 && watch.status == PeerStatus::Heard;
                let never_heard = watch.misses > 0 && watch.status == PeerStatus::NeverHeard;
                needs_gateway |= in_doubt || (never_heard && self.carries_probes && is_slow_round);
                if in_doubt { PROBES_AFTER_A_MISS } else { 1 }
            };
            watch.probed = probes > 0;
            actions.extend(std::iter::repeat_n(Action::Probe { link, node }, probes));
        }
        if needs_gateway && self.segment.has_gateway {
            actions.push(Action::ProbeGateway { link });
        }
    }
}
