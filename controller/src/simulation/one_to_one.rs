//! Tests of one-to-one NAT, where a pod names a claim and has its whole address.

use serde_json::{Value, json};

use super::cluster::Cluster;
use super::election::{IP, claimed, state};
use super::objects::*;
use crate::object::Kind;

fn with_blue() -> Cluster {
    let mut cluster = claimed();
    cluster.create(Kind::Pod, new_pod("blue", "node2", "web"));
    cluster
}

fn node_of_address(cluster: &Cluster) -> &str {
    &cluster.streamed(IP).pod.as_ref().unwrap().node
}

fn target(name: &str) -> Value {
    json!({"spec": {"activeTarget": {"kind": "Pod", "name": name}}})
}

#[test]
fn a_pod_has_its_address_once_it_is_scheduled_and_is_ready_once_it_has_a_network() {
    let mut cluster = claimed();
    cluster.create(Kind::Pod, new_pod("blue", "", "web"));
    assert_eq!((cluster.listed_pod("blue"), &cluster.streamed(IP).l2), (None, &None));
    cluster.problems.insert("node2".into(), [(IP.parse().unwrap(), "no network".into())].into());
    cluster.patch(Kind::Pod, "blue", json!({"spec": {"nodeName": "node2"}}));
    assert_eq!((&*cluster.leaves_as("blue"), node_of_address(&cluster)), (IP, "node2"));
    assert_eq!(state(&cluster), ("node1", "NodeProblem"));
    cluster.problems.clear();
    cluster.settle();
    assert_eq!(state(&cluster), ("node1", "Serving"));
    cluster.assert_survives_a_new_leader();
}

#[test]
fn of_two_pods_the_holder_keeps_it_until_it_has_terminated() {
    let mut cluster = claimed();
    cluster.create(Kind::Pod, new_pod("azure", "node3", ""));
    cluster.create(Kind::Pod, new_pod("blue", "node2", "web"));
    cluster.patch(Kind::Claim, "web", json!({"spec": {"sharing": "Shared"}}));
    cluster.patch(Kind::Pod, "azure", naming("web"));
    assert!(cluster.has_event("azure", "ClaimInUse"));
    cluster.patch(Kind::Pod, "blue", json!({"metadata": {"finalizers": ["grace"]}}));
    cluster.delete(Kind::Pod, "blue");
    cluster.assert_survives_a_new_leader();
    assert_eq!([cluster.leaves_as("blue"), cluster.leaves_as("azure")], [IP, ""]);

    cluster.leader.sent.clear();
    cluster.patch(Kind::Pod, "blue", json!({"status": {"phase": "Succeeded"}}));
    assert_eq!((cluster.listed_pod("blue"), &*cluster.leaves_as("azure")), (None, IP));
    let [moved] = &cluster.leader.sent[..] else { panic!("the move took several updates") };
    assert_eq!(moved.l2.as_ref().unwrap().holder, "node1");
}

#[test]
fn a_pod_that_cannot_finish_terminating_gives_way() {
    let mut cluster = with_blue();
    cluster.create(Kind::Pod, new_pod("green", "node3", "web"));
    cluster.patch(Kind::Pod, "blue", json!({"metadata": {"finalizers": ["grace"]}}));
    cluster.delete(Kind::Pod, "blue");
    cluster.patch(Kind::Node, "node2", readiness(false));
    assert_eq!([cluster.leaves_as("blue"), cluster.leaves_as("green")], ["", IP]);
}

#[test]
fn the_active_target_cuts_over_between_pods_and_services() {
    let mut cluster = with_blue();
    cluster.create(Kind::Pod, new_pod("green", "node3", "web"));
    cluster.workload("service", "web", "10.1.0.1", "node2");
    assert!(cluster.streamed(IP).ports.is_empty() && cluster.has_event("service", "ClaimInUse"));
    cluster.patch(Kind::Claim, "web", target("green"));
    assert_eq!((node_of_address(&cluster), &*cluster.leaves_as("blue")), ("node3", ""));
    let to_service = json!({"spec": {"activeTarget": {"kind": "Service", "name": "service"}}});
    cluster.patch(Kind::Claim, "web", to_service);
    assert_eq!((&cluster.streamed(IP).pod, &*cluster.leaves_as("green")), (&None, ""));
    assert_eq!(cluster.endpoints(IP), ["80 10.1.0.1"]);
}

#[test]
fn the_address_comes_back_to_a_rebuilt_pod_and_is_silent_meanwhile() {
    let mut cluster = with_blue();
    cluster.delete(Kind::Pod, "blue");
    assert_eq!((&cluster.streamed(IP).l2, cluster.leader.pods.len()), (&None, 0));
    cluster.create(Kind::Pod, new_pod("blue", "node3", "web"));
    assert_eq!((&*cluster.leaves_as("blue"), cluster.reason("web", "Ready")), (IP, "Serving"));
    cluster.patch(Kind::Pod, "blue", naming(" "));
    assert_eq!(cluster.listed_pod("blue"), None);
}

#[test]
fn a_pod_leaves_only_as_its_first_claim_of_each_family() {
    let mut cluster = Cluster::new(&["203.0.113.128/25", "2001:db8::7"]);
    cluster.claim("second");
    cluster.claim_in(TENANT, "six", json!({"family": "IPv6"}));
    cluster.create(Kind::Pod, new_pod("blue", "node2", " first ,second,\r\n six,"));
    assert_eq!((node_of_address(&cluster), &*cluster.leaves_as("blue")), ("node2", ""));
    assert!(cluster.has_event("blue", "ClaimNotFound"));
    cluster.patch(Kind::Class, "public", json!({"spec": {"paused": true}}));
    cluster.claim("first");
    assert_eq!(cluster.leaves_as("blue"), "2001:db8::7");
    cluster.patch(Kind::Class, "public", json!({"spec": {"paused": false}}));
    assert_eq!(cluster.leaves_as("blue"), "203.0.113.129 2001:db8::7");
}

#[test]
fn the_address_follows_a_vm_through_two_live_migrations() {
    let mut cluster = claimed();
    let launcher = |name, node, vm_node| {
        let labels = json!({"kubevirt.io/created-by": "vm-uid", "kubevirt.io/nodeName": vm_node});
        with(new_pod(name, node, "web"), json!({"metadata": {"labels": labels}}))
    };
    let arrived = |time| {
        json!({
            "metadata": {"annotations": {"kubevirt.io/migration-target-start-timestamp": time}},
        })
    };
    cluster.create(Kind::Pod, launcher("c", "node1", "node1"));
    cluster.patch(Kind::Claim, "web", target("c"));
    for (name, from, to, time) in
        [("b", "node1", "node2", "10:00"), ("a", "node2", "node3", "11:00")]
    {
        cluster.create(Kind::Pod, launcher(name, to, from));
        assert_eq!((node_of_address(&cluster), &*cluster.leaves_as(name)), (from, ""));
        cluster.answering.clear();
        cluster.patch(Kind::Pod, name, arrived(time));
        assert_eq!((node_of_address(&cluster), &*cluster.leaves_as(name)), (to, IP));
    }
}

#[test]
fn host_network_pods_are_refused_and_a_missing_agent_is_reported() {
    let mut cluster = claimed();
    let host_network = json!({"spec": {"hostNetwork": true}});
    cluster.create(Kind::Pod, with(new_pod("host", "node2", "web"), host_network));
    assert_eq!((cluster.listed_pod("host"), cluster.reason("web", "Ready")), (None, "HostNetwork"));
    assert!(cluster.has_event("host", "HostNetwork"));
    cluster.create(Kind::Pod, new_pod("blue", "node9", "web"));
    assert_eq!(cluster.reason("web", "Ready"), "NoAgent");
    assert!(cluster.has_event("blue", "NoAgent"));
}

#[test]
fn a_claims_deletion_waits_for_its_pod_and_passes_to_no_other() {
    let mut cluster = with_blue();
    cluster.create(Kind::Pod, new_pod("green", "node3", "web"));
    cluster.delete(Kind::Claim, "web");
    assert_eq!(cluster.leaves_as("blue"), IP);
    cluster.delete(Kind::Pod, "blue");
    assert_eq!((cluster.store.all(Kind::Claim).count(), &*cluster.leaves_as("green")), (0, ""));
}
