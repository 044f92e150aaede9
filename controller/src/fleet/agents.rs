//! What each agent has reported to this leader, and whether it is connected.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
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
    /// The agents that are disconnected and not yet overdue, with the time of the first `tick` since.
    expected: BTreeMap<String, Option<Instant>>,
    /// For each address, the nodes that report a problem with it.
    troubled: Relation<IpAddr, String>,
    /// For each node that does not answer probes, the nodes that report so.
    unheard: Relation<String, String>,
}

/// How long an agent may take to restart, or to find a new leader.
pub const RECONNECT_GRACE: Duration = Duration::from_secs(30);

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
    pub fn answers(&self, cache: &Cache, node: &str) -> bool {
        self.is_connected(node) && !is_lost(cache.nodes.incarnation(node))
    }

    /// Its agent has been away for longer than `PATIENCE`.
    pub fn is_overdue(&self, node: &str) -> bool {
        !self.is_connected(node) && !self.expected.contains_key(node)
    }

    pub fn is_unheard(&self, cache: &Cache, node: &String) -> bool {
        self.unheard.get(node).any(|prober| self.answers(cache, prober))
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
        self.expected.retain(|_, since| now < *since.get_or_insert(now) + RECONNECT_GRACE);
        self.expected.len() < before
    }

    pub fn acked(&self, node: &str) -> u64 {
        self.agents.get(node).map_or(0, |agent| agent.acked)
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
        changed.copied().collect()
    }
}
