//! One node's failure detector: the incarnations that it knows, its gossip, and its own isolation.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::link::{Incarnations, ProbedLink, ProbedSegment};
use super::{Action, Timers};
use crate::succession::is_lost;

/// Lost peers are probed only this often, as is the gateway for never-heard peers.
const SLOW_ROUND_EVERY: Duration = Duration::from_millis(100);
const SILENCE_TO_ISOLATION: Duration = Duration::from_millis(200);
/// A node that was cut off waits this long before it answers ARP again, so that it can first learn
/// whether it was declared lost.
const WAIT_TO_RESUME: Duration = Duration::from_millis(300);
/// A node that was cut off waits this long before it suspects others, so that the switch can relearn.
const WAIT_TO_SUSPECT: Duration = Duration::from_secs(1);
/// A lost node waits this long to return, doubled for each recent loss.
const HOLD_DOWN: Duration = Duration::from_millis(500);
const MAX_DOUBLINGS: u32 = 6;
/// A loss stops counting as recent after this long.
const FORGET_LOSSES_AFTER: Duration = Duration::from_secs(120);
const SUMMARY_EVERY_MILLIS: Range<u64> = 500..1000;
/// Each declaration is gossiped in this many consecutive rounds, in case frames are lost.
const GOSSIP_REPEATS: u32 = 3;

pub struct FailureDetector<N> {
    this: N,
    random: fastrand::Rng,
    timers: Timers,
    /// The planned lengths of all the rounds so far. Time in which the agent did not run is left
    /// out, as it says nothing about peers. The times below are on this clock.
    now: Duration,
    /// The planned length of the round that is running.
    round: Duration,
    next_slow_round: Duration,
    incarnations: Incarnations<N>,
    links: BTreeMap<u32, ProbedLink<N>>,
    /// When this node was last cut off on any link.
    cut_off_at: Option<Duration>,
    /// When this node was last cut off from a segment that it is attached to.
    isolated_at: Option<Duration>,
    /// When this node last learned that it was lost.
    lost_at: Duration,
    recent_losses: u32,
    /// The nodes whose incarnation this node has raised, and how many more times to gossip each.
    declarations: BTreeMap<N, u32>,
    /// When to gossip every incarnation, unless another node does so first.
    next_summary: Duration,
}

impl<N: Copy + Ord> FailureDetector<N> {
    pub fn new(this: N, timers: Timers, seed: u64) -> Self {
        Self {
            this,
            random: fastrand::Rng::with_seed(seed),
            timers,
            now: Duration::ZERO,
            round: timers.interval,
            next_slow_round: Duration::ZERO,
            incarnations: Incarnations::new(),
            links: BTreeMap::new(),
            cut_off_at: None,
            isolated_at: None,
            lost_at: Duration::ZERO,
            recent_losses: 0,
            declarations: BTreeMap::new(),
            next_summary: Duration::ZERO,
        }
    }

    pub fn incarnations(&self) -> &Incarnations<N> {
        &self.incarnations
    }

    /// How long the caller must wait before the next round.
    pub fn round(&self) -> Duration {
        self.round
    }

    /// The planned lengths of all the rounds so far.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Whether this node is cut off from its segment, and so must not answer ARP or NDP.
    pub fn is_isolated(&self) -> bool {
        self.isolated_at.is_some_and(|then| self.now < then + WAIT_TO_RESUME)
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
                self.cut_off_at = Some(self.now);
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
        self.now += self.round;
        let (mut actions, mut suspects) = (Vec::new(), Vec::new());
        let round = (self.timers, self.round);
        let may_suspect = self.cut_off_at.is_none_or(|at| self.now >= at + WAIT_TO_SUSPECT);
        for (index, link) in &mut self.links {
            for node in link.judge(round, &self.incarnations, may_suspect, &mut suspects) {
                let incarnations = vec![(node, self.incarnations[&node])];
                actions.push(Action::Gossip { link: *index, node: Some(node), incarnations });
            }
            if link.silent_for() >= SILENCE_TO_ISOLATION.max(2 * self.timers.interval) {
                self.cut_off_at = Some(self.now);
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
        let is_slow_round = self.now >= self.next_slow_round;
        if is_slow_round {
            self.next_slow_round = self.now + SLOW_ROUND_EVERY;
        }
        let is_retrying = self.links.values().any(ProbedLink::is_retrying);
        self.round = if is_retrying { self.timers.retry() } else { self.timers.interval };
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
        if self.now < self.next_summary {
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
            let is_recent = self.now <= self.lost_at + FORGET_LOSSES_AFTER;
            self.recent_losses = if is_recent { self.recent_losses + 1 } else { 1 };
            self.lost_at = self.now;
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
        self.next_summary = self.now + Duration::from_millis(self.random.u64(SUMMARY_EVERY_MILLIS));
    }

    fn return_if_due(&mut self) {
        if !is_lost(self.incarnation(self.this)) || self.is_isolated() {
            return;
        }
        let hold_down = HOLD_DOWN * (1 << self.recent_losses.saturating_sub(1).min(MAX_DOUBLINGS));
        // If every node is lost, the hold-down would only keep the addresses unreachable.
        let all_are_lost = || self.incarnations.values().copied().all(is_lost);
        if self.now >= self.lost_at + hold_down || all_are_lost() {
            let highest = self.incarnations.values().max().copied().unwrap_or(0);
            self.declare(self.this, (highest | 1) + 1);
        }
    }
}
