//! What the agents have found wrong, in the controller's words, so that every verb says the same.

use std::time::Duration;

use kube::ResourceExt;
use lodestone_api::condition::{HEALTHY, READY, find, is_true};
use lodestone_api::{PublicIPClaim, PublicIPNode};
use tokio::time::{Instant, sleep};

/// The reason of a claim that is not Ready because of what an agent has found.
pub const NODE_PROBLEM: &str = "NodeProblem";
/// A claim may stay Ready for so long after a packet has failed.
const REPORTING_DELAY: Duration = Duration::from_secs(11);
const POLL: Duration = Duration::from_millis(250);

pub fn of_node(node: &PublicIPNode) -> Option<&str> {
    let conditions = node.status.iter().flat_map(|status| &status.conditions);
    Some(&find(conditions, HEALTHY, None).filter(|healthy| !is_true(healthy))?.message)
}

pub fn of_claim(claim: &PublicIPClaim) -> Option<&str> {
    Some(&claim.condition(READY).filter(|ready| ready.reason == NODE_PROBLEM)?.message)
}

/// What the cluster says of one claim at one moment.
#[derive(Default)]
pub struct Evidence {
    pub claim: Option<PublicIPClaim>,
    pub nodes: Vec<PublicIPNode>,
}

impl Evidence {
    fn unready(&self) -> Option<&str> {
        Some(&self.claim.as_ref()?.condition(READY).filter(|ready| !is_true(ready))?.message)
    }

    /// Why the claim is not Ready, and then the other faults of the nodes that its packets cross.
    pub fn cause(&self, pods_node: &str) -> Option<String> {
        let attracting =
            || self.claim.iter().flat_map(|claim| &claim.status).flat_map(|s| &s.nodes);
        let faults = self.nodes.iter().filter_map(|node| {
            let (name, faults) = (node.name_any(), of_node(node)?);
            let is_crossed = name == pods_node || attracting().any(|one| *one == name);
            let is_said = self.unready().is_some_and(|said| said.contains(faults));
            (is_crossed && !is_said).then(|| format!("Node {name}: {faults}"))
        });
        let all: Vec<_> = self.unready().map(String::from).into_iter().chain(faults).collect();
        (!all.is_empty()).then(|| all.join(" "))
    }

    /// Looks until the claim is not Ready, or has had its time to say so.
    pub async fn after_failure(mut look: impl AsyncFnMut() -> Self) -> Self {
        let deadline = Instant::now() + REPORTING_DELAY;
        loop {
            let evidence = look().await;
            if evidence.unready().is_some() || Instant::now() >= deadline {
                return evidence;
            }
            sleep(POLL).await;
        }
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn object<K: serde::de::DeserializeOwned>(name: &str, status: Value) -> K {
        let metadata = json!({"namespace": "shop", "name": name});
        serde_json::from_value(json!({"metadata": metadata, "spec": {}, "status": status})).unwrap()
    }

    fn conditions(type_: &str, reason: &str, fault: Option<&str>) -> Value {
        json!([{
            "type": type_,
            "status": if fault.is_some() { "False" } else { "True" },
            "reason": reason,
            "message": fault.unwrap_or("All is well."),
            "lastTransitionTime": "2027-01-01T00:00:00Z",
        }])
    }

    /// Attracted by node1.
    pub fn claim(name: &str, reason: &str, fault: Option<&str>) -> PublicIPClaim {
        let conditions = conditions(READY, reason, fault);
        object(name, json!({"phase": "Bound", "nodes": ["node1"], "conditions": conditions}))
    }

    pub fn node(name: &str, pod_network: &str, fault: Option<&str>) -> PublicIPNode {
        let conditions = conditions(HEALTHY, "Any", fault);
        object(name, json!({"podNetwork": pod_network, "conditions": conditions}))
    }

    #[test]
    fn the_cause_is_the_claims_and_then_that_of_the_nodes_on_its_path() {
        let nodes = [("node1", "One."), ("node2", "Two."), ("node3", "Three.")];
        let nodes = nodes.map(|(name, fault)| node(name, "", Some(fault))).into();
        let mut evidence = Evidence { claim: Some(claim("web", "Serving", None)), nodes };
        assert_eq!(evidence.cause("node2").unwrap(), "Node node1: One. Node node2: Two.");
        evidence.claim = Some(claim("web", NODE_PROBLEM, Some("Node node2, for it: Two.")));
        assert_eq!(evidence.cause("node2").unwrap(), "Node node2, for it: Two. Node node1: One.");
        let claim = Some(claim("web", "Serving", None));
        assert_eq!(Evidence { claim, nodes: vec![node("node1", "", None)] }.cause("node1"), None);
    }

    #[tokio::test]
    async fn a_claim_that_turns_unready_after_the_failure_is_waited_for() {
        let mut states = [None, None, Some("A proxy took a packet.")].into_iter();
        let look = async || {
            let claim = Some(claim("web", NODE_PROBLEM, states.next().unwrap()));
            Evidence { claim, nodes: Vec::new() }
        };
        let cause = Evidence::after_failure(look).await.cause("node1");
        assert_eq!(cause.unwrap(), "A proxy took a packet.");
    }
}
