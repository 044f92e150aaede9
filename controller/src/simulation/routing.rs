//! Which nodes announce an address over BGP, and when its claim is Ready.

use lodestone_proto::agent::{Peer, Routed, Session};
use serde_json::{Value, json};

use super::cluster::{Cluster, name};
use super::objects::*;
use super::replica::OWN_NAMESPACE;
use crate::fleet::AgentEvent;
use crate::object::Kind;

const IP: &str = "198.51.100.128";

fn claimed() -> Cluster {
    let mut cluster = Cluster::new(&["198.51.100.128/25"]);
    set_bgp(&mut cluster, json!({}));
    let spec = json!({"localASN": 64512, "peerASN": 64500, "peerAddress": " 203.0.113.1 "});
    cluster.create(Kind::Peer, object("", "tor", spec));
    cluster.claim("web");
    cluster
}

/// A cluster whose address is announced by every node, with its pod on node2.
fn served() -> Cluster {
    let mut cluster = claimed();
    cluster.workload("web", "web", "10.1.0.1", "node2");
    NODES.into_iter().for_each(|node| report(&mut cluster, node, established(u64::MAX)));
    assert_eq!(state(&cluster), ("Serving", json!(NODES)));
    cluster
}

fn set_bgp(cluster: &mut Cluster, bgp: Value) {
    cluster.patch(Kind::Class, "public", json!({"spec": {"parameters": {"bgp": bgp}}}));
}

fn established(revision: u64) -> Session {
    let (established_at, establishments) = (1_000, 1);
    let (ipv4, graceful_restart) = (true, true);
    Session {
        established_at,
        establishments,
        revision,
        ipv4,
        graceful_restart,
        ..Session::default()
    }
}

fn refused() -> Session {
    Session { reason: "ConnectionRefused".into(), message: "no".into(), ..Session::default() }
}

fn report(cluster: &mut Cluster, node: &str, session: Session) {
    cluster.hear(node, AgentEvent::Sessions(vec![Session { peer: "tor".into(), ..session }]));
    cluster.settle();
}

fn routed(cluster: &Cluster) -> &Routed {
    cluster.streamed(IP).routed.as_ref().unwrap()
}

fn state(cluster: &Cluster) -> (&str, Value) {
    (cluster.reason("web", "Ready"), cluster.get(Kind::Claim, "web")["status"]["nodes"].clone())
}

fn peer(cluster: &Cluster) -> (&Peer, &Value) {
    (&cluster.leader.peers["tor"], &cluster.get(Kind::Peer, "tor")["status"])
}

#[test]
fn it_is_announced_after_its_pods_node_has_it_and_ready_once_a_router_does() {
    let mut cluster = claimed();
    assert_eq!(cluster.streamed(IP).routed, None);
    cluster.answering.remove("node2");
    cluster.workload("web", "web", "10.1.0.1", "node2");
    assert!(!routed(&cluster).announce && cluster.streamed(IP).l2.is_none());

    cluster.answering.insert("node2".into());
    cluster.settle();
    assert!(routed(&cluster).announce);
    report(&mut cluster, "node1", Session { ipv4: false, ipv6: true, ..established(u64::MAX) });
    assert_eq!(state(&cluster), ("NoSession", Value::Null));
    report(&mut cluster, "node1", established(1));
    assert_eq!(state(&cluster), ("Announcing", json!(["node1"])));
    report(&mut cluster, "node1", established(u64::MAX));
    assert_eq!(state(&cluster), ("Serving", json!(["node1"])));
}

#[test]
fn a_new_leader_and_a_restarted_agent_change_nothing() {
    let mut cluster = served();
    let writes = |cluster: &Cluster| cluster.store.history.values().map(Vec::len).sum::<usize>();
    let before = writes(&cluster);
    report(&mut cluster, "node1", Session::default());
    cluster.replace_leader();
    assert!(cluster.leader.sent.iter().all(|sent| sent.routed.as_ref().unwrap().announce));
    assert_eq!(cluster.leader.policies["public"].nodes, NODES);
    assert_eq!(writes(&cluster), before);
}

#[test]
fn under_local_the_pods_nodes_announce_unless_they_have_no_session() {
    let mut cluster = served();
    cluster.patch(Kind::Service, "web", json!({"spec": {"externalTrafficPolicy": "Local"}}));
    assert_eq!(routed(&cluster).only_nodes, ["node2"]);
    report(&mut cluster, "node2", refused());
    assert!(routed(&cluster).only_nodes.is_empty());
    assert_eq!(state(&cluster), ("Serving", json!(["node1", "node3"])));
    let (_, status) = peer(&cluster);
    assert_eq!(status["established"], 2);
    assert_eq!(status["conditions"][0]["message"], "Node node2: no.");
}

#[test]
fn a_cordoned_node_stops_unless_all_are_and_an_unready_one_does_not() {
    let mut cluster = served();
    cluster.patch(Kind::Node, "node3", readiness(false));
    for (node, left) in [("node1", &NODES[1..]), ("node2", &NODES[2..]), ("node3", &NODES[..])] {
        cluster.patch(Kind::Node, node, json!({"spec": {"unschedulable": true}}));
        assert_eq!(cluster.leader.policies["public"].nodes, left);
    }
}

#[test]
fn a_new_node_announces_once_the_others_know_it() {
    let mut cluster = served();
    cluster.answering.remove("node2");
    cluster.create(Kind::Node, with(object("", "node4", json!({})), readiness(true)));
    cluster.report("node4", vec![uplink("node4")]);
    assert_eq!(cluster.leader.policies["public"].nodes, NODES);
    cluster.answering.insert("node2".into());
    cluster.settle();
    assert_eq!(cluster.leader.policies["public"].nodes.len(), 4);
}

#[test]
fn with_l2_too_the_holder_is_listed_first_and_keeps_the_address() {
    let mut cluster = served();
    cluster.patch(Kind::Class, "public", json!({"spec": {"parameters": {"l2": {}}}}));
    let holder = cluster.holder(IP).to_owned();
    let nodes = &cluster.get(Kind::PublicIP, &name(IP))["status"]["nodes"];
    assert_eq!((nodes[0].as_str(), nodes.as_array().map(Vec::len)), (Some(&*holder), Some(3)));
    // If the edit that turns L2 off has an error, L2 stays on.
    let parameters = json!({"l2": null, "bgp": {"communities": ["1"]}});
    cluster.patch(Kind::Class, "public", json!({"spec": {"parameters": parameters}}));
    assert_eq!((cluster.holder(IP), state(&cluster).0), (&*holder, "InvalidClass"));
}

#[test]
fn each_mistake_in_a_peer_is_named_and_its_password_follows_its_secret() {
    let mut cluster = served();
    let good =
        json!({"peerAddress": "203.0.113.1", "sourceAddress": null, "passwordSecretName": null});
    for (error, advice) in [
        (json!({"peerAddress": "203.0.113.1/24"}), "is not an address"),
        (json!({"peerAddress": "FE80::1"}), "set spec.interface"),
        (json!({"sourceAddress": "2001:db8::/64"}), "address family"),
        (json!({"passwordSecretName": "md5"}), "no Secret md5"),
    ] {
        cluster.patch(Kind::Peer, "tor", json!({"spec": good}));
        cluster.patch(Kind::Peer, "tor", json!({"spec": error}));
        let (told, status) = peer(&cluster);
        let message = status["conditions"][0]["message"].as_str().unwrap();
        assert!(told.is_faulty && message.contains(advice), "{message}");
    }
    // The password is "one" and a Windows line break, in base64.
    let secret =
        with(object(OWN_NAMESPACE, "md5", json!({})), json!({"data": {"password": "b25lDQo="}}));
    cluster.create(Kind::Secret, secret);
    assert_eq!(peer(&cluster).0.password.as_ref().unwrap().key, b"one");
    cluster.patch(Kind::Secret, "md5", json!({"data": {"password": "dHdv"}}));
    assert_eq!(peer(&cluster).0.password.as_ref().unwrap().key, b"two");
}
