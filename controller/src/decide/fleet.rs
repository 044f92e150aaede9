//! What this leader has told its agents, and what they have answered.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use lodestone_failover::succession::is_lost;

use super::node_status::NodeState;
use super::plan::Plan;
use super::shares::Shares;
use super::speakers::Speakers;
use crate::index::{Index, Relation};

/// How long an agent may take to restart, or to find a new leader.
pub const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Fleet {
    pub plans: BTreeMap<IpAddr, Plan>,
    pub speakers: Speakers,
    pub shares: Shares,
    agents: BTreeMap<String, Agent>,
    /// How many addresses each node is elected for.
    load: BTreeMap<String, usize>,
    /// How many of each holder's addresses each node is the first standby of.
    inheritance: BTreeMap<(String, String), usize>,
    /// The agents that are away and still expected, and since when.
    expected: BTreeMap<String, Option<Instant>>,
    /// How many port blocks nodes have asked for.
    demands: BTreeMap<IpAddr, BTreeMap<String, usize>>,
    /// The addresses that wait for a node's acknowledgement.
    waiting: Relation<String, IpAddr>,
    troubled: Relation<IpAddr, String>,
    /// The nodes that do not answer probes, and those that say so.
    unheard: Relation<String, String>,
}

/// It outlasts the agent's stream, as the node's maps do.
#[derive(Default)]
struct Agent {
    /// Open streams that have acknowledged a snapshot. Two overlap when an agent reconnects.
    streams: usize,
    acked: u64,
    unheard: Vec<String>,
    state: Option<NodeState>,
    problems: BTreeMap<IpAddr, String>,
}

impl Fleet {
    pub fn is_connected(&self, node: &str) -> bool {
        self.agents.get(node).is_some_and(|agent| agent.streams > 0)
    }

    /// A lost node's stream takes many seconds to time out.
    pub fn answers(&self, index: &Index, node: &str) -> bool {
        self.is_connected(node) && !is_lost(index.life(node))
    }

    /// Its agent has been away for longer than `PATIENCE`.
    pub fn is_overdue(&self, node: &str) -> bool {
        !self.is_connected(node) && !self.expected.contains_key(node)
    }

    pub fn is_unheard(&self, index: &Index, node: &String) -> bool {
        self.unheard.get(node).any(|prober| self.answers(index, prober))
    }

    /// Tells whether that is news.
    pub fn set_unheard(&mut self, prober: &String, nodes: Vec<String>) -> bool {
        let agent = self.agents.entry(prober.clone()).or_default();
        let before = std::mem::replace(&mut agent.unheard, nodes);
        self.unheard.relink(prober, before.iter().cloned(), agent.unheard.iter().cloned());
        before != agent.unheard
    }

    /// `None` until the node's agent has said.
    pub fn state(&self, node: &str) -> Option<&NodeState> {
        self.agents.get(node)?.state.as_ref()
    }

    pub fn set_state(&mut self, node: &str, state: NodeState) {
        self.agents.entry(node.into()).or_default().state = Some(state);
    }

    pub fn expect(&mut self, node: &str) {
        self.expected.insert(node.into(), None);
    }

    /// Tells whether an agent has just become overdue.
    pub fn tick(&mut self, now: Instant) -> bool {
        let before = self.expected.len();
        self.expected.retain(|_, since| now < *since.get_or_insert(now) + PATIENCE);
        self.expected.len() < before
    }

    pub fn inheritance(&self, holder: &str, standby: &str) -> usize {
        self.inheritance.get(&(holder.into(), standby.into())).copied().unwrap_or(0)
    }

    pub fn demand(&self, ip: IpAddr, node: &str) -> usize {
        self.demands.get(&ip).and_then(|nodes| nodes.get(node)).copied().unwrap_or(0)
    }

    /// It stands until the node gives up its blocks.
    pub fn set_demand(&mut self, ip: IpAddr, node: &str, blocks: usize) {
        self.demands.entry(ip).or_default().insert(node.into(), blocks);
    }

    /// The nodes that were lost if `node` has taken `ip` over, each with the least that its life
    /// can be: those before it in the list, if that is the list that it had at `revision`.
    pub fn passed_over(&self, ip: IpAddr, node: &str, revision: u64) -> Option<Vec<(String, u64)>> {
        let plan = self.plans.get(&ip)?;
        let l2 = plan
            .address
            .l2
            .as_ref()
            .filter(|_| plan.serving.as_ref().is_some_and(|s| s.listed <= revision))?;
        let place = l2.standbys.iter().position(|standby| standby.node == node)?;
        let before =
            l2.standbys[..place].iter().map(|standby| (&standby.node, standby.incarnation));
        let lost = before.chain([(&l2.holder, l2.holder_incarnation)]);
        Some(lost.map(|(node, life)| (node.clone(), life | 1)).collect())
    }

    pub fn acked(&self, node: &str) -> u64 {
        self.agents.get(node).map_or(0, |agent| agent.acked)
    }

    pub fn load(&self, node: &str) -> usize {
        self.load.get(node).copied().unwrap_or(0)
    }

    /// The nodes that cannot fully serve `ip`, with what they say.
    pub fn problems(&self, ip: IpAddr) -> impl Iterator<Item = (&String, &String)> {
        self.troubled.get(&ip).map(move |node| (node, &self.agents[node].problems[&ip]))
    }

    pub fn join(&mut self, node: &str) {
        self.agents.entry(node.into()).or_default().streams += 1;
        self.expected.remove(node);
    }

    pub fn leave(&mut self, node: &str) {
        if let Some(agent) = self.agents.get_mut(node) {
            agent.streams = agent.streams.saturating_sub(1);
        }
        self.expect(node);
    }

    pub fn forget(&mut self, node: &String) {
        let Agent { problems, unheard, .. } = self.agents.remove(node).unwrap_or_default();
        self.unheard.relink(node, unheard, None);
        self.troubled.relink(node, problems.into_keys(), None);
    }

    /// Returns the addresses whose plans may change.
    pub fn ack(
        &mut self,
        node: &String,
        revision: u64,
        problems: BTreeMap<IpAddr, String>,
    ) -> BTreeSet<IpAddr> {
        let agent = self.agents.entry(node.clone()).or_default();
        agent.acked = agent.acked.max(revision);
        let old = std::mem::replace(&mut agent.problems, problems);
        let new = &agent.problems;
        self.troubled.relink(node, old.keys().copied(), new.keys().copied());
        let changed = old.keys().chain(new.keys()).filter(|ip| old.get(ip) != new.get(ip));
        changed.chain(self.waiting.get(node)).copied().collect()
    }

    pub fn set_plan(&mut self, ip: IpAddr, plan: Option<Plan>) -> Option<Plan> {
        let old = self.plans.remove(&ip);
        self.shares.replace(
            ip,
            old.as_ref().and_then(Plan::draw),
            plan.as_ref().and_then(Plan::draw),
        );
        let [before, after] = [&old, &plan].map(|plan| plan.as_ref()?.serving.as_ref());
        for (serving, change) in [(before, -1), (after, 1)] {
            let Some(elected) = serving.and_then(|serving| serving.elected.as_ref()) else {
                continue;
            };
            count(&mut self.load, elected.holder.clone(), change);
            if let Some(first) = elected.failover.standbys.first() {
                count(&mut self.inheritance, (elected.holder.clone(), first.node.clone()), change);
            }
        }
        if let Some(mut demands) = self.demands.remove(&ip)
            && let Some(blocks) = after.and_then(|serving| serving.blocks.as_ref())
        {
            demands.retain(|node, _| blocks.granted.iter().any(|grant| grant.node == *node));
            self.demands.insert(ip, demands);
        }
        let [before, after] = [before, after]
            .map(|serving| serving.into_iter().flat_map(|s| s.awaited.iter().cloned()));
        self.waiting.relink(&ip, before, after);
        self.plans.extend(plan.map(|plan| (ip, plan)));
        old
    }
}

fn count<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K, change: isize) {
    let count = counts.remove(&key).unwrap_or(0).saturating_add_signed(change);
    counts.extend((count > 0).then_some((key, count)));
}
