//! What a PublicIPNode shows of its agent's report.

use serde_json::Value;

use super::cluster::Cluster;
use super::election::claimed;
use crate::fleet::{AgentEvent, NodeState};
use crate::object::Kind;

fn report(cluster: &mut Cluster, pod_network: &str, faults: &[&str]) -> Value {
    let faults = faults.iter().map(ToString::to_string).collect();
    let state = NodeState { pod_network: pod_network.into(), faults, ..NodeState::default() };
    cluster.hear("node1", AgentEvent::State(state));
    cluster.get(Kind::PublicIPNode, "node1")["status"].clone()
}

#[test]
fn a_node_shows_its_pod_network_and_faults_and_is_written_only_when_they_change() {
    let mut cluster = claimed();
    let status = report(&mut cluster, "cilium-cni", &["One. Fix it.", "Two."]);
    assert_eq!(status["podNetwork"], "cilium-cni");
    assert_eq!(status["conditions"][1]["message"], "One. Fix it. Two.");
    assert_eq!(cluster.reason_of(Kind::PublicIPNode, "node1", "Healthy"), "NodeFault");

    let version = cluster.store.version;
    cluster.replace_leader();
    report(&mut cluster, "", &["Two.", "One. Fix it."]);
    assert_eq!(cluster.store.version, version);
    assert_eq!(report(&mut cluster, "cilium-cni", &[])["conditions"][1]["status"], "True");
}

#[test]
fn a_nodes_status_is_bounded_and_keeps_its_sentences_whole() {
    let faults: Vec<_> = (100..200).map(|n| format!("{n} {}.", "é".repeat(150))).collect();
    let faults: Vec<_> = faults.iter().map(String::as_str).collect();
    let status = report(&mut claimed(), &"€".repeat(1000), &faults);
    assert_eq!(status["podNetwork"], "€".repeat(85));
    assert_eq!(status["conditions"][1]["message"], faults[..3].join(" ") + " And 97 more.");
}
