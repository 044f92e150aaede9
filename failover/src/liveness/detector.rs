//! One node's failure detector: the incarnations that it knows, its gossip, and its own isolation.

use std::collections::{BTreeMap, BTreeSet};

use super::Action;
use super::link::{Incarnations, ProbedLink, ProbedSegment};
use crate::succession::is_lost;

pub const ROUNDS_PER_SECOND: u64 = 50;
/// Lost peers are probed only once in this many rounds, as is the gateway for never-heard peers.
const SLOW_ROUND_EVERY: u64 = 5;
const ROUNDS_TO_ISOLATION: u32 = 10;
/// A node that was cut off waits this long before it answers ARP again, so that it can first learn
/// whether it was declared lost.
const ROUNDS_TO_RESUME: u64 = 15;
/// A node that was cut off waits this long before it suspects others, so that the switch can relearn.
const ROUNDS_TO_SUSPECT: u64 = ROUNDS_PER_SECOND;
/// A lost node waits this long to return, doubled for each recent loss.
const HOLD_DOWN: u64 = ROUNDS_PER_SECOND / 2;
const MAX_DOUBLINGS: u32 = 6;
/// A loss stops counting as recent after this long.
const ROUNDS_TO_FORGET_LOSSES: u64 = 120 * ROUNDS_PER_SECOND;
/// Each declaration is gossiped in this many consecutive rounds, in case frames are lost.
const GOSSIP_REPEATS: u32 = 3;

pub struct FailureDetector<N> {
    this: N,
    random: fastrand::Rng,
    round: u64,
    incarnations: Incarnations<N>,
    links: BTreeMap<u32, ProbedLink<N>>,
    /// The last round in which this node was cut off on any link.
    cut_off_at: Option<u64>,
    /// The last round in which this node was cut off from a segment that it is attached to.
    isolated_at: Option<u64>,
    /// The round in which this node last learned that it was lost.
    lost_at: u64,
    recent_losses: u32,
    /// The nodes whose incarnation this node has raised, and how many more times to gossip each.
    declarations: BTreeMap<N, u32>,
    /// The round in which to gossip every incarnation, unless another node does so first.
    next_summary: u64,
}

impl<N: Copy + Ord> FailureDetector<N> {
    pub fn new(this: N, seed: u64) -> Self {
        Self {
            this,
            random: fastrand::Rng::with_seed(seed),
            round: 0,
            incarnations: Incarnations::new(),
            links: BTreeMap::new(),
            cut_off_at: None,
            isolated_at: None,
            lost_at: 0,
            recent_losses: 0,
            declarations: BTreeMap::new(),
            next_summary: 0,
        }
    }

    pub fn incarnations(&self) -> &Incarnations<N> {
        &self.incarnations
    }

    /// Whether this node is cut off from its segment, and so must not answer ARP or NDP.
    pub fn is_isolated(&self) -> bool {
        self.isolated_at.is_some_and(|round| self.round < round + ROUNDS_TO_RESUME)
    }

    /// The peers that have long been silent, but that there is too little evidence to declare lost.
    pub fn unheard(&self) -> BTreeSet<N> {
        self.links.values().flat_map(ProbedLink::unheard).collect()
    }

    /// `listed` has every node, with the incarnation that the controller knows.
    pub fn configure(
        &mut self,
        listed: &Incarnations<N>,
        segments: &BTreeMap<u32, ProbedSegment<N>>,
    ) {
        self.incarnations.retain(|node, _| listed.contains_key(node));
        for (node, incarnation) in listed {
            self.incarnations.entry(*node).or_default();
            self.learn(*node, *incarnation);
        }
        self.links.retain(|link, _| segments.contains_key(link));
        for (index, segment) in segments {
            let link = self.links.entry(*index).or_insert_with(ProbedLink::new);
            // While the link was down, this node was as good as cut off.
            if link.configure(self.this, segment) {
                self.cut_off_at = Some(self.round);
                if !segment.is_routed {
                    self.isolated_at = self.cut_off_at;
                }
            }
        }
    }

    /// Call this when the probe key changes, as peers may get the new key later than this node.
    pub fn forget_answers(&mut self) {
        self.links.values_mut().for_each(ProbedLink::forget_answers);
    }

    pub fn on_answer(&mut self, link: u32, node: N) {
        self.links.entry(link).and_modify(|link| link.on_answer(node));
    }

    pub fn on_gateway_answer(&mut self, link: u32) {
        self.links.entry(link).and_modify(ProbedLink::on_gateway_answer);
    }

    /// `sender_knows` is given all of this node's incarnations, after the gossip has been merged in,
    /// and says whether the sender has exactly the same.
    pub fn on_gossip(
        &mut self,
        gossip: &[(N, u64)],
        sender_knows: impl FnOnce(&Incarnations<N>) -> bool,
    ) {
        // No real incarnation is above `i64::MAX`, and accepting one could overflow the next.
        let real = gossip.iter().filter(|(_, incarnation)| i64::try_from(*incarnation).is_ok());
        real.for_each(|(node, incarnation)| self.learn(*node, *incarnation));
        // Our own summary would tell the segment nothing new, so it waits, as in Trickle (RFC 6206).
        if sender_knows(&self.incarnations) {
            self.postpone_summary();
        }
    }

    /// Judges the round that has ended, and starts the next. The caller must never run rounds early
    /// to catch up after a pause, or answers that had no time to arrive would count as misses.
    pub fn next_round(&mut self) -> Vec<Action<N>> {
        self.round += 1;
        let (mut actions, mut suspects) = (Vec::new(), Vec::new());
        let may_suspect = self.cut_off_at.is_none_or(|at| self.round >= at + ROUNDS_TO_SUSPECT);
        for (index, link) in &mut self.links {
            for node in link.judge(&self.incarnations, may_suspect, &mut suspects) {
                let incarnations = vec![(node, self.incarnations[&node])];
                actions.push(Action::Gossip { link: *index, node: Some(node), incarnations });
            }
            if link.silent_rounds() >= ROUNDS_TO_ISOLATION {
                self.cut_off_at = Some(self.round);
                if !link.is_routed() {
                    self.isolated_at = self.cut_off_at;
                }
            }
        }
        for node in suspects {
            self.declare(node, self.incarnation(node) | 1);
        }
        self.return_if_due();

        let gossip = self.take_gossip();
        let is_slow_round = self.round.is_multiple_of(SLOW_ROUND_EVERY);
        for (index, link) in &mut self.links {
            if !gossip.is_empty() {
                let incarnations = gossip.clone();
                actions.push(Action::Gossip { link: *index, node: None, incarnations });
            }
            link.probe(*index, &self.incarnations, is_slow_round, &mut actions);
        }
        actions
    }

    /// What to broadcast in this round: a summary if one is due, and otherwise recent declarations.
    fn take_gossip(&mut self) -> Vec<(N, u64)> {
        let declared = self.declarations.keys().map(|node| (*node, self.incarnation(*node)));
        let declared = declared.collect();
        self.declarations.retain(|_, repeats| std::mem::replace(repeats, *repeats - 1) > 1);
        if self.round < self.next_summary {
            return declared;
        }
        self.postpone_summary();
        let all = self.incarnations.iter().map(|(node, incarnation)| (*node, *incarnation));
        all.filter(|(_, incarnation)| *incarnation > 0).collect()
    }

    fn learn(&mut self, node: N, incarnation: u64) {
        let Some(known) = self.incarnations.get_mut(&node).filter(|known| **known < incarnation)
        else {
            return;
        };
        let was_lost = is_lost(std::mem::replace(known, incarnation));
        if node == self.this && is_lost(incarnation) && !was_lost {
            let is_recent = self.round <= self.lost_at + ROUNDS_TO_FORGET_LOSSES;
            self.recent_losses = if is_recent { self.recent_losses + 1 } else { 1 };
            self.lost_at = self.round;
        }
        self.links.values_mut().for_each(|link| link.forget_misses(node));
    }

    fn declare(&mut self, node: N, incarnation: u64) {
        self.learn(node, incarnation);
        self.declarations.insert(node, GOSSIP_REPEATS);
    }

    fn incarnation(&self, node: N) -> u64 {
        self.incarnations.get(&node).copied().unwrap_or(0)
    }

    fn postpone_summary(&mut self) {
        self.next_summary = self.round + self.random.u64(ROUNDS_PER_SECOND / 2..ROUNDS_PER_SECOND);
    }

    fn return_if_due(&mut self) {
        if !is_lost(self.incarnation(self.this)) || self.is_isolated() {
            return;
        }
        let hold_down = HOLD_DOWN << self.recent_losses.saturating_sub(1).min(MAX_DOUBLINGS);
        // If every node is lost, the hold-down would only keep the addresses unreachable.
        let all_are_lost = || self.incarnations.values().copied().all(is_lost);
        if self.round >= self.lost_at + hold_down || all_are_lost() {
            let highest = self.incarnations.values().max().copied().unwrap_or(0);
            self.declare(self.this, (highest | 1) + 1);
        }
    }
}
