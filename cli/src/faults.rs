//! The faults that agents have reported, as the controller words them in conditions. Every verb
//! reads them here, so that all give the same cause.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use lodestone_api::condition::{HEALTHY, READY, find, is_true};
use lodestone_api::{PublicIPClaim, PublicIPNode, Reason};
use tokio::time::{Instant, sleep};

/// How long a claim may stay Ready after one of its packets has failed.
const REPORTING_DELAY: Duration = Duration::from_secs(11);
const POLL: Duration = Duration::from_millis(250);

pub fn has_reason(condition: &Condition, reasons: &[Reason]) -> bool {
    Reason::of(condition).is_some_and(|reason| reasons.contains(&reason))
}

pub fn of_node(node: &PublicIPNode) -> Option<&str> {
    let conditions = node.status.iter().flat_map(|status| &status.conditions);
    Some(&find(conditions, HEALTHY, None).filter(|healthy| !is_true(healthy))?.message)
}

pub fn of_claim(claim: &PublicIPClaim) -> Option<&str> {
    Some(&claim.condition(READY).filter(|ready| ready.reason == Reason::NodeProblem)?.message)
}

/// One claim and all nodes, as read at one moment.
#[derive(Default)]
pub struct FaultReport {
    pub claim: Option<PublicIPClaim>,
    pub nodes: Vec<PublicIPNode>,
}

impl FaultReport {
    fn unready(&self) -> Option<&str> {
        Some(&self.claim.as_ref()?.condition(READY).filter(|ready| !is_true(ready))?.message)
    }

    /// Returns why the claim is not Ready, followed by any other faults of the nodes that its
    /// packets cross.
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

    /// Polls until the claim is not Ready, or until any fault would have been reported.
    pub async fn after_failure(mut look: impl AsyncFnMut() -> Self) -> Self {
        let deadline = Instant::now() + REPORTING_DELAY;
        loop {
            let fault_report = look().await;
            if fault_report.unready().is_some() || Instant::now() >= deadline {
                return fault_report;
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

    /// A claim whose address node1 attracts.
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
        let mut fault_report = FaultReport { claim: Some(claim("web", "Serving", None)), nodes };
        assert_eq!(fault_report.cause("node2").unwrap(), "Node node1: One. Node node2: Two.");
        fault_report.claim = Some(claim("web", "NodeProblem", Some("Node node2, for it: Two.")));
        assert_eq!(
            fault_report.cause("node2").unwrap(),
            "Node node2, for it: Two. Node node1: One."
        );
        let claim = Some(claim("web", "Serving", None));
        assert_eq!(
            FaultReport { claim, nodes: vec![node("node1", "", None)] }.cause("node1"),
            None
        );
    }

    #[tokio::test]
    async fn a_claim_that_turns_unready_after_the_failure_is_waited_for() {
        let mut states = [None, None, Some("A proxy took a packet.")].into_iter();
        let look = async || {
            let claim = Some(claim("web", "NodeProblem", states.next().unwrap()));
            FaultReport { claim, nodes: Vec::new() }
        };
        let cause = FaultReport::after_failure(look).await.cause("node1");
        assert_eq!(cause.unwrap(), "A proxy took a packet.");
    }
}
