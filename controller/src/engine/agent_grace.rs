//! Gives a tainted node a grace period when its agent's pod disappears.
//!
//! A DaemonSet deletes a pod before it creates the replacement. Lifting the taint in between would
//! let every waiting pod onto the node.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::fleet::{NewNodes, Taints};

const GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct AgentGrace {
    deadlines: BTreeMap<String, Instant>,
}

impl AgentGrace {
    /// Returns the end of the node's grace period, or `None` if it is not in one.
    pub fn wait(&mut self, new_nodes: &NewNodes, node: &str, now: Instant) -> Option<Instant> {
        let is_tainted = new_nodes.taints.get(node).is_some_and(Taints::is_automatic);
        if !is_tainted || new_nodes.gets_agent(node) {
            self.deadlines.remove(node);
            return None;
        }
        let deadline = *self.deadlines.entry(node.into()).or_insert(now + GRACE);
        (now < deadline).then_some(deadline)
    }
}
