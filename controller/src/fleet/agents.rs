//! What each agent has reported to this leader, and whether it is connected.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::num::NonZero;
use std::time::{Duration, Instant};

use lodestone_failover::succession::is_lost;

use super::new_nodes::NewNodes;
use super::report::NodeState;
use super::speakers::Speakers;
use crate::cache::Cache;
use crate::collections::Relation;

#[derive(Default)]
pub struct Fleet {
    pub speakers: Speakers,
    pub new_nodes: NewNodes,
    agents: BTreeMap<String, Agent>,
    /// The agents that are disconnected and not yet overdue, with the time of the first `tick`
    /// since.
    expected: BTreeMap<String, Option<Instant>>,
    /// For each address, the nodes that report a problem with it.
    with_problems: Relation<IpAddr, String>,
    /// For each node that does not answer probes, the nodes that report so.
    unheard: Relation<String, String>,
}

/// How long an agent may take to restart, or to find a new leader.
pub const RECONNECT_GRACE: Duration = Duration::from_secs(30);

/// One agent's reports. They are kept after its stream ends, because the node's maps keep working.
#[derive(Default)]
struct Agent {
    /// How many open streams have acknowledged a snapshot. Two overlap when an agent reconnects.
    streams: usize,
    acked: u64,
    unheard: Vec<String>,
    state: Option<NodeState>,
    problems: BTreeMap<IpAddr, String>,
    oldest_pending_check: Option<NonZero<u64>>,
    rivals: BTreeMap<IpAddr, String>,
}

impl Fleet {
    pub fn is_connected(&self, node: &str) -> bool {
        self.agents.get(node).is_some_and(|agent| agent.streams > 0)
    }

    /// Whether the agent can be expected to acknowledge. Being connected is not enough, because a
    /// lost node's stream takes many seconds to time out.
    pub fn answers(&self, cache: &Cache, node: &str) -> bool {
        self.is_connected(node) && !is_lost(cache.nodes.incarnation(node))
    }

    /// Whether the node's agent has been disconnected for longer than `RECONNECT_GRACE`.
    pub fn is_overdue(&self, node: &str) -> bool {
        !self.is_connected(node) && !self.expected.contains_key(node)
    }

    pub fn is_unheard(&self, cache: &Cache, node: &String) -> bool {
        self.unheard.get(node).any(|prober| self.answers(cache, prober))
    }

    /// Records the nodes that do not answer `prober`'s probes. Returns whether the list changed.
    pub fn set_unheard(&mut self, prober: &String, nodes: Vec<String>) -> bool {
        let agent = self.agents.entry(prober.clone()).or_default();
        let before = std::mem::replace(&mut agent.unheard, nodes);
        self.unheard.relink(prober, before.iter().cloned(), agent.unheard.iter().cloned());
        before != agent.unheard
    }

    /// The node's health, or `None` until its agent has reported to this leader.
    pub fn state(&self, node: &str) -> Option<&NodeState> {
        self.agents.get(node)?.state.as_ref()
    }

    pub fn set_state(&mut self, node: &str, state: NodeState) {
        self.agents.entry(node.into()).or_default().state = Some(state);
    }

    pub fn expect(&mut self, node: &str) {
        self.expected.insert(node.into(), None);
    }

    /// Advances the clock, and returns whether an agent has just become overdue.
    pub fn tick(&mut self, now: Instant) -> bool {
        let before = self.expected.len();
        self.expected.retain(|_, since| now < *since.get_or_insert(now) + RECONNECT_GRACE);
        self.expected.len() < before
    }

    pub fn acked(&self, node: &str) -> u64 {
        self.agents.get(node).map_or(0, |agent| agent.acked)
    }

    /// The nodes that report that they cannot fully serve `ip`, each with its message.
    pub fn problems(&self, ip: IpAddr) -> impl Iterator<Item = (&String, &String)> {
        self.with_problems.get(&ip).map(move |node| (node, &self.agents[node].problems[&ip]))
    }

    /// Whether the node has ended the checks that `revision` asked for.
    pub fn has_checked(&self, node: &str, revision: u64) -> bool {
        self.agents.get(node).is_some_and(|agent| {
            let is_done = |oldest: NonZero<u64>| oldest.get() > revision;
            agent.acked >= revision && agent.oldest_pending_check.is_none_or(is_done)
        })
    }

    /// The MAC of the other host that `node` has found to answer for `ip`.
    pub fn rival(&self, node: &str, ip: IpAddr) -> Option<&String> {
        self.agents.get(node)?.rivals.get(&ip)
    }

    /// Records a node's checks, and returns the rivals that are news.
    pub fn set_checked(
        &mut self,
        node: &str,
        oldest_pending: Option<NonZero<u64>>,
        rivals: BTreeMap<IpAddr, String>,
    ) -> BTreeMap<IpAddr, String> {
        let agent = self.agents.entry(node.into()).or_default();
        let mut news = rivals.clone();
        news.retain(|ip, mac| agent.rivals.get(ip) != Some(mac));
        (agent.oldest_pending_check, agent.rivals) = (oldest_pending, rivals);
        news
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
        self.with_problems.relink(node, problems.into_keys(), None);
    }

    /// Records an acknowledgement, and returns the addresses whose problems on this node changed.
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
        self.with_problems.relink(node, old.keys().copied(), new.keys().copied());
        let changed = old.keys().chain(new.keys()).filter(|ip| old.get(ip) != new.get(ip));
        changed.copied().collect()
    }
}
