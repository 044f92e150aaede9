//! The taint that keeps pods off a node until its agent runs.

use lodestone_api::AGENT_NOT_READY_TAINT;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::election::claimed;
use super::objects::*;
use super::replica::OWN_NAMESPACE;
use crate::object::{Key, Kind};

/// An agent's pod as its DaemonSet creates it, before it is scheduled.
fn agent_pod(name: &str, node: &str) -> Value {
    let field = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    let terms = json!({"nodeSelectorTerms": [{"matchFields": [field]}]});
    let spec = json!({
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        "tolerations": [{"operator": "Exists"}],
    });
    let labels =
        json!({"app.kubernetes.io/name": "lodestone", "app.kubernetes.io/component": "agent"});
    with(object(OWN_NAMESPACE, name, spec), json!({"metadata": {"labels": labels}}))
}

fn taints<'a>(cluster: &'a Cluster, node: &str) -> Vec<&'a str> {
    let all = cluster.get(Kind::Node, node)["spec"]["taints"].as_array().into_iter().flatten();
    all.map(|taint| taint["key"].as_str().unwrap()).collect()
}

fn with_new_node(taint: &str) -> Cluster {
    let mut cluster = claimed();
    cluster.create(Kind::Identity, identity("nat", "web"));
    let taints = json!([{"key": taint, "effect": "NoSchedule"}]);
    cluster.create(Kind::Node, object("", "node4", json!({"taints": taints})));
    cluster
}

#[test]
fn a_new_node_is_tainted_from_its_agents_pod_until_its_agent_has_connected() {
    let mut cluster = with_new_node("other");
    assert_eq!(taints(&cluster, "node4"), ["other"]);
    cluster.create(Kind::Pod, agent_pod("agent", "node4"));
    assert_eq!(taints(&cluster, "node4"), ["other", AGENT_NOT_READY_TAINT]);
    cluster.assert_survives_a_new_leader();
    cluster.report("node4", vec![uplink("node4")]);
    assert_eq!(taints(&cluster, "node4").len(), 2);
    cluster.connect("node4");
    assert_eq!(taints(&cluster, "node4"), ["other"]);
    cluster.disconnect("node4");
    cluster.replace_leader();
    assert_eq!(taints(&cluster, "node4"), ["other"]);
}

#[test]
fn a_new_node_is_tainted_only_while_some_pod_may_have_an_identity() {
    let mut cluster = with_new_node("other");
    cluster.delete(Kind::Identity, "nat");
    cluster.create(Kind::Pod, with(agent_pod("agent", ""), json!({"spec": {"nodeName": "node4"}})));
    for (kind, cause) in
        [(Kind::Identity, identity("cause", "web")), (Kind::Pod, new_pod("cause", "", "web"))]
    {
        assert_eq!(taints(&cluster, "node4").len(), 1);
        cluster.create(kind, cause);
        assert_eq!(taints(&cluster, "node4").len(), 2);
        cluster.delete(kind, "cause");
    }
}

#[test]
fn neither_a_tenants_pod_nor_an_agent_that_it_would_keep_off_brings_the_taint() {
    let mut cluster = with_new_node("other");
    let intolerant = json!({"spec": {"tolerations": [{"key": "other", "operator": "Exists"}]}});
    cluster.create(Kind::Pod, with(agent_pod("agent", "node4"), intolerant));
    let forged = with(agent_pod("forged", "node4"), json!({"metadata": {"namespace": TENANT}}));
    cluster.create(Kind::Pod, forged);
    assert_eq!(taints(&cluster, "node4"), ["other"]);
}

#[test]
fn the_taint_outlasts_the_replacement_of_the_agents_pod_and_not_its_removal() {
    let mut cluster = with_new_node("other");
    cluster.create(Kind::Pod, agent_pod("first", "node4"));
    let version = cluster.get(Kind::Node, "node4")["metadata"]["resourceVersion"].clone();
    cluster.store.delete(Kind::Pod, &Key::new(OWN_NAMESPACE, "first"));
    cluster.leader.step(&mut cluster.store);
    cluster.create(Kind::Pod, agent_pod("second", "node4"));
    assert_eq!(cluster.get(Kind::Node, "node4")["metadata"]["resourceVersion"], version);
    cluster.delete(Kind::Pod, "second");
    assert_eq!(taints(&cluster, "node4"), ["other"]);
}

#[test]
fn a_taint_that_the_node_registered_with_stays_until_its_agent_has_connected() {
    let mut cluster = with_new_node(AGENT_NOT_READY_TAINT);
    assert_eq!(taints(&cluster, "node4"), [AGENT_NOT_READY_TAINT]);
    cluster.connect("node4");
    assert!(taints(&cluster, "node4").is_empty());
}
