//! Who is alive, decided with no socket and no clock: what was heard goes in, and what to send
//! comes out, a round at a time.
//!
//! Each node probes the next few on a ring, so the traffic does not grow with the cluster. One
//! that misses its answers is declared lost, to everyone, but only if a witness on the same link
//! was heard meanwhile: the gateway, or where there is none, another node. A node that hears no
//! one at all knows that it is the one cut off.

use std::collections::{BTreeMap, BTreeSet};

use lodestone_failover::succession::is_lost;

use crate::plan::Incarnations;
use crate::plan::buckets::NodeId;

pub const ROUNDS_PER_SECOND: u64 = 50;
/// How many live nodes each node probes.
const WATCHED: usize = 3;
const MISSES: u32 = 3;
/// For a node that has never answered us, the fault may as well be on the way.
const MISSES_OF_A_STRANGER: u32 = 25;
const WITNESSES: u32 = 2;
/// Once an answer is missed, each round sends this many, so that chance losses do not add up.
const PROBES_IN_DOUBT: usize = 3;
/// Nodes that are lost, or have never answered, get attention one round in this many.
const SLOW: u64 = 5;
const ROUNDS_TO_ISOLATION: u32 = 10;
/// After being cut off: time to be told that we were declared lost, before answering ARP again.
const ROUNDS_TO_RESUME: u64 = 15;
/// And time for the switch to relearn, before declaring anyone else lost.
const ROUNDS_TO_ACCUSE: u64 = ROUNDS_PER_SECOND;
/// A lost node waits this long to return, doubled for each recent loss.
const HOLD_DOWN: u64 = ROUNDS_PER_SECOND / 2;
const MAX_DOUBLINGS: u32 = 6;
const ROUNDS_TO_FORGIVE: u64 = 120 * ROUNDS_PER_SECOND;
/// News is broadcast this many rounds running.
const REPEATS: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Ask {
        link: u32,
        node: NodeId,
    },
    AskGateway {
        link: u32,
    },
    /// To one node, or with none, to all.
    Tell {
        link: u32,
        node: Option<NodeId>,
        incarnations: Vec<(NodeId, u64)>,
    },
}

/// A public link, as the agent sees it now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segment {
    pub peers: Vec<NodeId>,
    pub has_gateway: bool,
    /// Being cut off from nodes beyond a router is no reason to stop answering ARP.
    pub is_routed: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Trust {
    #[default]
    Stranger,
    Heard,
    /// We have declared it lost, and will not again until we have heard it ourselves. So a node
    /// that is deaf to its peers does its damage only once.
    Accused,
}

#[derive(Default)]
struct Watch {
    trust: Trust,
    asked: bool,
    answered: bool,
    misses: u32,
    witnessed: u32,
}

#[derive(Default)]
struct HostLink {
    segment: Segment,
    watches: BTreeMap<NodeId, Watch>,
    gateway_answered: bool,
    /// Whether probes have ever crossed this link. A switch may filter their Ethernet type.
    works: bool,
    quiet_rounds: u32,
}

pub struct Machine {
    this: NodeId,
    random: fastrand::Rng,
    round: u64,
    incarnations: Incarnations,
    links: BTreeMap<u32, HostLink>,
    /// The last round in which this node was cut off.
    cut_off_at: Option<u64>,
    /// The same, from a segment of its own.
    silenced_at: Option<u64>,
    /// The round in which this node learned that it was lost, and how often it has been lately.
    lost_at: u64,
    recent_losses: u32,
    /// What this node has declared, and how many more times to say so.
    news: BTreeMap<NodeId, u32>,
    next_summary: u64,
}

impl Machine {
    pub fn new(this: NodeId, seed: u64) -> Self {
        Self {
            this,
            random: fastrand::Rng::with_seed(seed),
            round: 0,
            incarnations: Incarnations::new(),
            links: BTreeMap::new(),
            cut_off_at: None,
            silenced_at: None,
            lost_at: 0,
            recent_losses: 0,
            news: BTreeMap::new(),
            next_summary: 0,
        }
    }

    pub fn incarnations(&self) -> &Incarnations {
        &self.incarnations
    }

    pub fn is_isolated(&self) -> bool {
        self.silenced_at.is_some_and(|round| self.round < round + ROUNDS_TO_RESUME)
    }

    /// The nodes that have long been silent, and yet are not lost.
    pub fn unheard(&self) -> BTreeSet<NodeId> {
        let watches = self.links.values().flat_map(|link| &link.watches);
        let silent = watches.filter(|(_, watch)| watch.misses > 2 * MISSES_OF_A_STRANGER);
        silent.map(|(node, _)| *node).collect()
    }

    /// The same on nodes that agree.
    pub fn digest(&self) -> u64 {
        let told = self.incarnations.iter().filter(|(_, incarnation)| **incarnation > 0);
        told.fold(0, |hash, (node, incarnation)| {
            lodestone_ebpf::mix(lodestone_ebpf::mix(hash, node.0), *incarnation)
        })
    }

    /// `listed` has every node, with the life that the controller knows.
    pub fn configure(&mut self, listed: &Incarnations, segments: &BTreeMap<u32, Segment>) {
        self.incarnations.retain(|node, _| listed.contains_key(node));
        for (node, incarnation) in listed {
            self.incarnations.entry(*node).or_default();
            self.learn(*node, *incarnation);
        }
        self.links.retain(|link, _| segments.contains_key(link));
        for (index, segment) in segments {
            let link = self.links.entry(*index).or_default();
            // The link was down, which is as good as cut off.
            if link.works && link.segment.peers.is_empty() && !segment.peers.is_empty() {
                self.cut_off_at = Some(self.round);
                self.silenced_at =
                    if segment.is_routed { self.silenced_at } else { self.cut_off_at };
            }
            link.segment.clone_from(segment);
            link.segment.peers.sort_by_key(|peer| peer.0.wrapping_sub(self.this.0));
            link.watches.retain(|node, _| segment.peers.contains(node));
        }
    }

    /// With a new key, no earlier answer says anything about the next.
    pub fn forget_answers(&mut self) {
        for link in self.links.values_mut() {
            (link.works, link.watches) = (false, BTreeMap::new());
        }
    }

    pub fn on_answer(&mut self, link: u32, node: NodeId) {
        let Some(link) = self.links.get_mut(&link) else { return };
        if let Some(watch) = link.watches.get_mut(&node) {
            (watch.answered, watch.trust, link.works) = (true, Trust::Heard, true);
        }
    }

    pub fn on_gateway(&mut self, link: u32) {
        self.links.entry(link).and_modify(|link| link.gateway_answered = true);
    }

    pub fn on_news(&mut self, incarnations: &[(NodeId, u64)], digest: u64) {
        // No real life is so high, and the next would not fit.
        let real =
            incarnations.iter().filter(|(_, incarnation)| i64::try_from(*incarnation).is_ok());
        real.for_each(|(node, incarnation)| self.learn(*node, *incarnation));
        // Someone has said all that we would, so the segment needs no more for now (RFC 6206).
        if digest == self.digest() {
            self.postpone_summary();
        }
    }

    fn learn(&mut self, node: NodeId, incarnation: u64) {
        let Some(known) = self.incarnations.get_mut(&node).filter(|known| **known < incarnation)
        else {
            return;
        };
        let was_lost = is_lost(std::mem::replace(known, incarnation));
        if node == self.this && is_lost(incarnation) && !was_lost {
            let forgiven = self.recent_losses == 0 || self.round > self.lost_at + ROUNDS_TO_FORGIVE;
            self.recent_losses = if forgiven { 1 } else { self.recent_losses + 1 };
            self.lost_at = self.round;
        }
        for watch in self.links.values_mut().filter_map(|link| link.watches.get_mut(&node)) {
            (watch.misses, watch.witnessed) = (0, 0);
        }
    }

    fn declare(&mut self, node: NodeId, incarnation: u64) {
        self.learn(node, incarnation);
        self.news.insert(node, REPEATS);
    }

    fn incarnation(&self, node: NodeId) -> u64 {
        self.incarnations.get(&node).copied().unwrap_or(0)
    }

    fn postpone_summary(&mut self) {
        self.next_summary = self.round + self.random.u64(ROUNDS_PER_SECOND / 2..ROUNDS_PER_SECOND);
    }

    /// Judges the round that has ended, and starts the next. Rounds must never be hurried to
    /// catch up: a node that was paused has then missed nothing.
    pub fn next_round(&mut self) -> Vec<Action> {
        self.round += 1;
        let mut actions = Vec::new();
        let mut accused = Vec::new();
        let may_accuse = self.cut_off_at.is_none_or(|round| self.round >= round + ROUNDS_TO_ACCUSE);
        for (index, link) in &mut self.links {
            let back = link.judge(&self.incarnations, may_accuse, &mut accused);
            let tell = |node| Action::Tell {
                link: *index,
                node: Some(node),
                incarnations: vec![(node, self.incarnations[&node])],
            };
            actions.extend(back.into_iter().map(tell));
            if link.quiet_rounds >= ROUNDS_TO_ISOLATION {
                self.cut_off_at = Some(self.round);
                self.silenced_at =
                    if link.segment.is_routed { self.silenced_at } else { self.cut_off_at };
            }
        }
        for node in accused {
            self.declare(node, self.incarnation(node) | 1);
        }
        self.return_if_due();

        let mut told: Vec<_> =
            self.news.keys().map(|node| (*node, self.incarnation(*node))).collect();
        self.news.retain(|_, repeats| std::mem::replace(repeats, *repeats - 1) > 1);
        if self.round >= self.next_summary {
            self.postpone_summary();
            told = self
                .incarnations
                .iter()
                .map(|(n, incarnation)| (*n, *incarnation))
                .filter(|(_, incarnation)| *incarnation > 0)
                .collect();
        }
        for (index, link) in &mut self.links {
            actions.extend((!told.is_empty()).then(|| Action::Tell {
                link: *index,
                node: None,
                incarnations: told.clone(),
            }));
            link.ask(*index, &self.incarnations, self.round.is_multiple_of(SLOW), &mut actions);
        }
        actions
    }

    fn return_if_due(&mut self) {
        if !is_lost(self.incarnation(self.this)) || self.is_isolated() {
            return;
        }
        let hold_down = HOLD_DOWN << self.recent_losses.saturating_sub(1).min(MAX_DOUBLINGS);
        // With no one else alive, waiting would only keep the addresses dark.
        if self.round >= self.lost_at + hold_down
            || self.incarnations.values().all(|incarnation| is_lost(*incarnation))
        {
            let highest = self.incarnations.values().max().copied().unwrap_or(0);
            self.declare(self.this, (highest | 1) + 1);
        }
    }
}

impl HostLink {
    /// Returns the lost nodes that have answered, as they need to be told.
    fn judge(
        &mut self,
        incarnations: &Incarnations,
        may_accuse: bool,
        accused: &mut Vec<NodeId>,
    ) -> Vec<NodeId> {
        let a_peer_answered = self.watches.values().any(|watch| watch.answered);
        let gateway_answered = std::mem::take(&mut self.gateway_answered);
        let witness = if self.segment.has_gateway { gateway_answered } else { a_peer_answered };

        let (mut back, mut in_doubt) = (Vec::new(), false);
        for (node, watch) in &mut self.watches {
            let (asked, answered) =
                (std::mem::take(&mut watch.asked), std::mem::take(&mut watch.answered));
            let lost = incarnations.get(node).is_some_and(|incarnation| is_lost(*incarnation));
            back.extend((lost && answered).then_some(*node));
            if answered || lost || !asked {
                (watch.misses, watch.witnessed) = (0, 0);
                continue;
            }
            watch.misses += 1;
            watch.witnessed = if may_accuse { watch.witnessed + u32::from(witness) } else { 0 };
            let enough = match watch.trust {
                Trust::Heard => watch.misses >= MISSES,
                Trust::Stranger => watch.misses >= MISSES_OF_A_STRANGER && a_peer_answered,
                Trust::Accused => false,
            };
            in_doubt |= watch.trust == Trust::Heard;
            if enough && watch.witnessed >= WITNESSES {
                watch.trust = Trust::Accused;
                accused.push(*node);
            }
        }
        // With no gateway, the last node standing could not tell itself from one that is cut off.
        let quiet = in_doubt && self.segment.has_gateway && !gateway_answered && !a_peer_answered;
        self.quiet_rounds = if quiet { self.quiet_rounds + 1 } else { 0 };
        back
    }

    fn ask(
        &mut self,
        link: u32,
        incarnations: &Incarnations,
        slow_round: bool,
        actions: &mut Vec<Action>,
    ) {
        let (mut alive, mut lost, mut needs_witness) = (0, 0, false);
        for &node in &self.segment.peers {
            if alive == WATCHED {
                break;
            }
            let watch = self.watches.entry(node).or_default();
            let probes = if incarnations.get(&node).is_some_and(|incarnation| is_lost(*incarnation))
            {
                lost += 1;
                usize::from(slow_round && lost <= WATCHED)
            } else {
                alive += 1;
                let in_doubt = watch.misses > 0 && watch.trust == Trust::Heard;
                let strange = watch.misses > 0 && watch.trust == Trust::Stranger;
                needs_witness |= in_doubt || (strange && self.works && slow_round);
                if in_doubt { PROBES_IN_DOUBT } else { 1 }
            };
            watch.asked = probes > 0;
            actions.extend(std::iter::repeat_n(Action::Ask { link, node }, probes));
        }
        actions.extend(
            (needs_witness && self.segment.has_gateway).then_some(Action::AskGateway { link }),
        );
    }
}
