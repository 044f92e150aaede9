//! Which node holds an address, and when its claim is Ready.

use lodestone_api::NodeLink;
use serde_json::json;

use super::cluster::Cluster;
use super::objects::*;
use crate::object::Kind;

pub const IP: &str = "203.0.113.128";

pub fn claimed() -> Cluster {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    cluster.claim("web");
    cluster
}

/// A cluster whose address is held by node1, with its pod on node2.
pub fn served() -> Cluster {
    let mut cluster = claimed();
    cluster.workload("web", "web", "10.1.0.1", "node2");
    assert_eq!(state(&cluster), ("node1", "Serving"));
    cluster
}

pub fn state(cluster: &Cluster) -> (&str, &str) {
    (cluster.holder(IP), cluster.reason("web", "Ready"))
}

pub fn parameters(cluster: &mut Cluster, parameters: serde_json::Value) {
    cluster.patch(Kind::Class, "public", json!({"spec": {"parameters": parameters}}));
}

#[test]
fn an_address_is_announced_after_its_pods_node_has_it_and_ready_after_its_holder_does() {
    let mut cluster = claimed();
    assert_eq!(cluster.streamed(IP).l2, None);
    cluster.answering.remove("node2");
    cluster.workload("web", "web", "10.1.0.1", "node2");
    assert_eq!((state(&cluster), cluster.endpoints(IP).len()), (("", "Announcing"), 1));

    cluster.answering = ["node2".into()].into();
    cluster.settle();
    assert_eq!(state(&cluster), ("node1", "Announcing"));

    cluster.answering.insert("node1".into());
    cluster.settle();
    assert_eq!(state(&cluster), ("node1", "Serving"));
}

#[test]
fn a_claim_is_not_ready_while_its_only_pods_node_has_not_heard_of_it() {
    let mut cluster = claimed();
    cluster.disconnect("node2");
    cluster.workload("web", "web", "10.1.0.1", "node2");
    assert_eq!(state(&cluster), ("node1", "Announcing"));
    cluster.connect("node2");
    assert_eq!(state(&cluster), ("node1", "Serving"));
}

#[test]
fn a_nodes_problem_makes_the_claim_unready_until_it_clears() {
    let mut cluster = served();
    cluster.problems.insert("node2".into(), [(IP.parse().unwrap(), "a map is full".into())].into());
    cluster.settle();
    assert_eq!(state(&cluster), ("node1", "NodeProblem"));
    cluster.problems.clear();
    cluster.settle();
    assert_eq!(state(&cluster), ("node1", "Serving"));
}

#[test]
fn addresses_attached_at_once_are_spread_evenly() {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    for n in 0..30 {
        cluster.store.create(Kind::Claim, object(TENANT, &format!("c{n}"), json!({})));
        cluster.store.create(Kind::Service, service(&format!("s{n}"), &format!("c{n}"), 80));
    }
    cluster.settle();
    let held = |cluster: &Cluster, node| {
        cluster.leader.streamed.keys().filter(|ip| cluster.holder(&ip.to_string()) == node).count()
    };
    assert_eq!(NODES.map(|node| held(&cluster, node)), [10, 10, 10]);
    cluster.patch(Kind::Node, "node2", cordon(true));
    assert_eq!(NODES.map(|node| held(&cluster, node)), [15, 0, 15]);
    cluster.patch(Kind::Node, "node2", cordon(false));
    assert_eq!(NODES.map(|node| held(&cluster, node)), [15, 0, 15]);
}

#[test]
fn a_node_whose_pod_network_is_down_gives_its_addresses_up() {
    let mut cluster = served();
    let conditions = ["Ready", "NetworkUnavailable"].map(|c| json!({"type": c, "status": "True"}));
    cluster.patch(Kind::Node, "node1", json!({"status": {"conditions": conditions}}));
    assert_eq!(state(&cluster), ("node2", "Serving"));
    assert!(cluster.l2(IP).standbys.iter().all(|standby| standby.node != "node1"));
}

#[test]
fn a_restarting_agent_moves_nothing() {
    let mut cluster = served();
    cluster.disconnect("node1");
    assert_eq!(state(&cluster), ("node1", "Serving"));
    cluster.report("node1", vec![NodeLink { hook: None, ..uplink("node1") }]);
    cluster.report("node1", vec![uplink("node1")]);
    cluster.connect("node1");
    assert_eq!(state(&cluster), ("node1", "Serving"));
}

#[test]
fn a_new_leader_writes_nothing_and_streams_the_same() {
    let mut cluster = served();
    cluster.patch(Kind::Node, "node1", readiness(false));
    cluster.patch(Kind::Node, "node1", readiness(true));
    cluster.assert_survives_a_new_leader();
}

#[test]
fn an_address_leaves_a_node_that_is_deleted_excluded_or_off_the_segment() {
    let excluded = json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});
    let mut cluster = served();
    cluster.delete(Kind::Node, "node1");
    assert_eq!(state(&cluster), ("node2", "Serving"));
    cluster.patch(Kind::Node, "node2", json!({"metadata": {"labels": excluded}}));
    assert_eq!(state(&cluster), ("node3", "Serving"));

    let mut cluster = served();
    cluster.report("node1", vec![link("eth0", "10.0.0.11/24", "10.0.0.1")]);
    assert_eq!(state(&cluster), ("node2", "Serving"));
}

#[test]
fn an_address_on_no_subnet_needs_a_gateway_of_its_family() {
    let mut cluster = Cluster::new(&["192.0.2.7", "2001:db8::7"]);
    cluster.claim_in(TENANT, "web", json!({"family": "Dual"}));
    let dual = json!({"spec": {"ipFamilies": ["IPv4", "IPv6"]}});
    cluster.create(Kind::Service, with(service("web", "web", 80), dual));
    assert_eq!((cluster.holder("192.0.2.7"), cluster.holder("2001:db8::7")), ("node1", ""));
    cluster.report("node3", vec![link("eth0", "2001:db8:1::3/64", "fe80::1")]);
    assert_eq!(cluster.holder("2001:db8::7"), "node3");
}

#[test]
fn class_edits_that_fit_no_node_interrupt_nothing() {
    let mut cluster = served();
    parameters(&mut cluster, json!({"nodeSelector": {"matchLabels": {"edge": "yes"}}}));
    assert_eq!(state(&cluster), ("node1", "Serving"));
    cluster.patch(Kind::Node, "node3", json!({"metadata": {"labels": {"edge": "yes"}}}));
    assert_eq!(state(&cluster), ("node3", "Serving"));

    parameters(&mut cluster, json!({"nodeSelector": null, "l2": {"interfaces": ["public"]}}));
    assert_eq!(state(&cluster), ("node3", "Serving"));
    assert_eq!(cluster.streamed(IP).l2.as_ref().unwrap().interfaces, ["public", "eth0"]);
    cluster.report("node2", vec![uplink("node2"), link("public", "192.0.2.2/24", "")]);
    assert_eq!(state(&cluster), ("node2", "Serving"));
    assert_eq!(cluster.streamed(IP).l2.as_ref().unwrap().interfaces, ["public"]);
}

#[test]
fn with_no_eligible_node_the_claim_says_so() {
    let mut cluster = claimed();
    parameters(&mut cluster, json!({"l2": {"interfaces": ["public"]}}));
    cluster.workload("web", "web", "10.1.0.1", "node2");
    assert_eq!(state(&cluster), ("", "NoEligibleNode"));
}

#[test]
fn under_the_local_policy_the_address_follows_its_pods() {
    let mut cluster = served();
    cluster.patch(Kind::Service, "web", json!({"spec": {"externalTrafficPolicy": "Local"}}));
    assert_eq!(state(&cluster), ("node2", "Serving"));
    cluster.create(Kind::Pod, pod(TENANT, "10.1.0.2", "node3"));
    cluster.patch(Kind::Slice, "web", slice("web", &[("10.1.0.1", true), ("10.1.0.2", true)]));
    assert_eq!(
        (cluster.holder(IP), cluster.endpoints(IP).join(" ")),
        ("node2", "80 10.1.0.1 80 10.1.0.2".into())
    );
    assert!(cluster.streamed(IP).ports[0].local);
    assert_eq!(cluster.streamed(IP).l2.as_ref().unwrap().standbys[0].node, "node3");
    cluster.patch(Kind::Slice, "web", slice("web", &[("10.1.0.1", false), ("10.1.0.2", true)]));
    assert_eq!(state(&cluster), ("node3", "Serving"));
}
