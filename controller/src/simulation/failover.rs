//! Tests of standbys, and of how the controller records the nodes' takeovers.

use std::collections::BTreeMap;

use lodestone_api::AGENT_NOT_READY_TAINT;
use serde_json::json;

use super::cluster::Cluster;
use super::election::{IP, parameters, served, state};
use super::objects::*;
use crate::fleet::AgentEvent;
use crate::object::Kind;

fn standbys(cluster: &Cluster) -> Vec<String> {
    cluster.l2(IP).standbys.iter().map(|standby| standby.node.clone()).collect()
}

fn takeover(revision: u64) -> AgentEvent {
    AgentEvent::Acked { revision, problems: [].into(), taken_over: vec![IP.parse().unwrap()] }
}

fn many(count: usize) -> Cluster {
    let mut cluster = Cluster::new(&["198.18.0.0/16"]);
    cluster.grow("node4");
    cluster.grow("node5");
    for n in 0..count {
        cluster.store.create(Kind::Claim, object(TENANT, &format!("c{n}"), json!({})));
        cluster.store.create(Kind::Identity, identity(&format!("i{n}"), &format!("c{n}")));
    }
    cluster.settle();
    cluster
}

#[test]
fn a_lost_nodes_addresses_would_scatter_evenly() {
    let cluster = many(60);
    let mut pairs = BTreeMap::<_, usize>::new();
    for l2 in cluster.leader.streamed.values().map(|address| address.l2.as_ref().unwrap()) {
        assert_eq!(l2.standbys.len(), 3);
        *pairs.entry((&l2.holder, &l2.standbys[0].node)).or_default() += 1;
    }
    assert_eq!(pairs.into_values().collect::<Vec<_>>(), [3; 20]);
}

#[test]
fn a_takeover_is_recorded_and_the_node_that_returns_takes_nothing_back() {
    let mut cluster = served();
    let [first, second] = standbys(&cluster).try_into().unwrap();
    cluster.answering.remove("node1");
    cluster.hear(&first, takeover(cluster.leader.revision));
    assert_eq!((state(&cluster), standbys(&cluster)), ((&*first, "Serving"), vec![second.clone()]));
    assert!(cluster.has_event("web", "TakenOver"));
    assert_eq!(cluster.get(Kind::PublicIPNode, "node1")["spec"]["life"], 1);
    cluster.assert_survives_a_new_leader();

    cluster.connect("node1");
    assert_eq!(standbys(&cluster), [&*second], "it has not reported a new incarnation");
    cluster.hear("node1", AgentEvent::Incarnation(2));
    assert_eq!((cluster.holder(IP), standbys(&cluster)), (&*first, vec![second, "node1".into()]));
    assert_eq!(
        (cluster.l2(IP).standbys[1].incarnation, cluster.leader.incarnations["node1"]),
        (2, 2)
    );
    cluster.hear("node1", AgentEvent::Incarnation(0));
    assert_eq!(cluster.leader.incarnations["node1"], 2);
}

#[test]
fn the_second_standby_takes_over_when_the_first_is_gone_too() {
    let mut cluster = served();
    let second = standbys(&cluster).remove(1);
    cluster.hear(&second, takeover(cluster.leader.revision));
    assert_eq!((cluster.holder(IP), standbys(&cluster).len()), (&*second, 0));
}

#[test]
fn a_holder_that_reports_a_new_incarnation_has_been_succeeded() {
    let mut cluster = served();
    let first = standbys(&cluster).remove(0);
    cluster.hear("node1", AgentEvent::Incarnation(2));
    assert_eq!((cluster.holder(IP), cluster.l2(IP).holder_incarnation), (&*first, 0));
}

#[test]
fn a_takeover_counts_only_from_a_standby_that_has_the_present_list() {
    let mut cluster = served();
    let old = cluster.leader.revision;
    cluster.grow("node4");
    cluster.grow("node5");
    cluster.hear("node2", takeover(old));
    cluster.hear("node5", takeover(cluster.leader.revision));
    cluster.hear("node1", takeover(cluster.leader.revision));
    assert_eq!((cluster.holder(IP), cluster.leader.incarnations["node1"]), ("node1", 0));
}

#[test]
fn a_standby_that_was_lost_is_listed_again_behind_the_others() {
    let mut cluster = served();
    let [first, second] = standbys(&cluster).try_into().unwrap();
    cluster.hear(&first, AgentEvent::Incarnation(1));
    assert_eq!(standbys(&cluster), [&*second]);
    cluster.hear(&first, AgentEvent::Incarnation(2));
    assert_eq!((cluster.holder(IP), standbys(&cluster)), ("node1", vec![second, first]));
}

#[test]
fn a_standby_is_replaced_when_its_agent_is_overdue_and_not_when_it_restarts() {
    let mut cluster = served();
    cluster.grow("node4");
    cluster.grow("node5");
    let before = standbys(&cluster);
    cluster.disconnect(&before[0]);
    assert_eq!(standbys(&cluster), before);
    cluster.outlast_reconnect_grace();
    assert_eq!(standbys(&cluster), [&*before[1], "node4", "node5"]);
}

#[test]
fn a_holder_that_has_lost_only_the_control_plane_keeps_its_address() {
    let mut cluster = served();
    let version = cluster.store.version;
    cluster.disconnect("node1");
    cluster.patch(Kind::Node, "node1", readiness(false));
    cluster.outlast_reconnect_grace();
    assert_eq!((state(&cluster), cluster.store.version), (("node1", "Serving"), version + 1));
}

#[test]
fn a_holder_that_is_silent_to_all_loses_its_address_though_no_node_could_declare_it_lost() {
    for is_last in [false, true] {
        let mut cluster = served();
        let goes_unheard = |cluster: &mut Cluster| {
            cluster.leader.engine.hear(&"node2".into(), AgentEvent::Unheard(vec!["node1".into()]));
            cluster.settle();
        };
        cluster.delete(Kind::Node, "node3");
        if !is_last {
            goes_unheard(&mut cluster);
        }
        cluster.disconnect("node1");
        cluster.patch(Kind::Node, "node1", readiness(false));
        assert_eq!(cluster.holder(IP), "node1");
        cluster.outlast_reconnect_grace();
        assert_eq!(cluster.holder(IP), if is_last { "node1" } else { "node2" });
        goes_unheard(&mut cluster);
        assert_eq!(state(&cluster), ("node2", "Serving"));
    }
}

#[test]
fn agents_are_told_the_gateway_that_the_class_names() {
    let mut cluster = served();
    parameters(&mut cluster, json!({"l2": {"gateways": [" 203.0.113.1"]}}));
    assert_eq!(cluster.l2(IP).gateway, "203.0.113.1");
}

#[test]
fn a_cordoned_node_hands_over_unless_all_are_cordoned_or_excluded() {
    let excluded = json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});
    let mut cluster = served();
    cluster.patch(Kind::Node, "node3", json!({"metadata": {"labels": excluded}}));
    cluster.patch(Kind::Node, "node1", cordon(true));
    assert_eq!((state(&cluster), standbys(&cluster)), (("node2", "Serving"), vec!["node1".into()]));
    cluster.patch(Kind::Node, "node2", cordon(true));
    assert_eq!(state(&cluster), ("node2", "Serving"));
    cluster.delete(Kind::Node, "node1");
    cluster.delete(Kind::Node, "node2");
    assert_eq!(cluster.holder(IP), "node3");
}

#[test]
fn a_planned_move_waits_until_the_new_holder_has_the_address() {
    let mut cluster = super::election::claimed();
    cluster.answering.remove("node3");
    cluster.workload("web", "web", "10.1.0.1", "node2");
    cluster.patch(Kind::Node, "node2", cordon(true));
    cluster.patch(Kind::Node, "node1", cordon(true));
    assert_eq!(cluster.holder(IP), "node1");
    cluster.answering.insert("node3".into());
    cluster.settle();
    assert_eq!(cluster.holder(IP), "node3");
}

#[test]
fn a_new_claim_does_not_wait_for_a_thousand_takeovers_to_be_recorded() {
    let mut cluster = many(0);
    let others = ["node2", "node3", "node4", "node5"];
    others.iter().for_each(|node| cluster.patch(Kind::Node, node, cordon(true)));
    for n in 0..1000 {
        cluster.store.create(Kind::Claim, object(TENANT, &format!("c{n}"), json!({})));
        cluster.store.create(Kind::Service, service(&format!("s{n}"), &format!("c{n}"), 80));
    }
    cluster.settle();
    let unrecorded = |cluster: &Cluster| {
        cluster.store.all(Kind::PublicIP).filter(|p| p["status"]["nodes"][0] == "node1").count()
    };
    cluster.leader.engine.hear(&"node1".into(), AgentEvent::Incarnation(1));
    (0..10).for_each(|_| _ = cluster.leader.step(&mut cluster.store));
    assert!(unrecorded(&cluster) < 1000);
    cluster.store.create(Kind::Claim, object(TENANT, "new", json!({})));
    for _ in 0..20 {
        cluster.leader.step(&mut cluster.store);
        let (revision, problems) = (cluster.leader.revision, [].into());
        let acked = AgentEvent::Acked { revision, problems, taken_over: Vec::new() };
        cluster.leader.engine.hear(&"node2".into(), acked);
    }
    assert_eq!(cluster.reason("new", "Bound"), "Bound");
    assert!(unrecorded(&cluster) > 0);
    cluster.settle();
    assert_eq!(unrecorded(&cluster), 0);
}

#[test]
fn a_node_loses_its_taint_once_its_agent_has_acknowledged_a_snapshot() {
    let mut cluster = served();
    let other = json!({"key": "dedicated", "effect": "NoSchedule"});
    let taints = json!([{"key": AGENT_NOT_READY_TAINT, "effect": "NoSchedule"}, other]);
    cluster.create(Kind::Node, object("", "node4", json!({"taints": taints})));
    cluster.report("node4", vec![uplink("node4")]);
    assert_eq!(cluster.get(Kind::Node, "node4")["spec"]["taints"], taints);
    cluster.connect("node4");
    assert_eq!(cluster.get(Kind::Node, "node4")["spec"]["taints"], json!([other]));
}
