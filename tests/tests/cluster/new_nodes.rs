//! The taint that keeps pods off a node until its agent runs.

use k8s_openapi::api::core::v1::Node;
use lodestone_api::AGENT_NOT_READY_TAINT;
use lodestone_tests::manifest::{Manifest, identity};
use lodestone_tests::{Host, Scenario};
use serde_json::json;
use xtask::process::Run;

/// The label in which the default `agent.nodeSelector` asks for `linux`.
const OS_LABEL: &str = "kubernetes.io/os";

/// A Node with no kubelet, so its agent never starts. It is deleted even if the scenario fails,
/// or the agent's DaemonSet would never be ready again.
struct NewNode(String);

impl NewNode {
    async fn register(scenario: &Scenario, os: &str) -> Self {
        let node = Self(scenario.unique(os));
        scenario.create(Manifest::<Node>::new(&node.0).labelled(OS_LABEL, os)).await;
        node
    }
}

impl Drop for NewNode {
    fn drop(&mut self) {
        if let Err(error) =
            Host::Control.command("kubectl").args(["delete", "node", &self.0]).read()
        {
            eprintln!("cannot delete node {}: {error:#}", self.0);
        }
    }
}

fn is_tainted(node: &Node) -> bool {
    let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
    taints.any(|taint| taint.key == AGENT_NOT_READY_TAINT && taint.effect == "NoSchedule")
}

#[tokio::test]
async fn a_new_node_is_tainted_while_it_waits_for_an_agent() {
    let scenario = Scenario::exclusive().await;
    scenario.create(identity("nat")).await;
    let unselected = NewNode::register(&scenario, "windows").await;
    let selected = NewNode::register(&scenario, "linux").await;
    scenario.until(&selected.0, "is tainted", is_tainted).await;
    for other in scenario.nodes().iter().map(Host::to_string).chain([unselected.0.clone()]) {
        assert!(!is_tainted(&scenario.get(&other).await), "{other}");
    }

    let relabel = json!({"metadata": {"labels": {OS_LABEL: "windows"}}});
    scenario.patch::<Node>(&selected.0, relabel).await;
    scenario.until(&selected.0, "has lost the taint", |node| !is_tainted(node)).await;
}
