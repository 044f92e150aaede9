//! EgressIdentities, their port blocks, and where they apply.

use lodestone_proto::agent::classification::Verdict;
use lodestone_proto::agent::pod::Mode;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::election::{IP, claimed, state};
use super::objects::*;
use super::replica::{CONFIGURED_NETWORK, OWN_NAMESPACE};
use crate::agents::classify::verdict;
use crate::fleet::AgentEvent;
use crate::object::Kind;
use crate::view::{IdentityView, MIRROR_ANNOTATION};

fn with_nat() -> Cluster {
    let mut cluster = claimed();
    cluster.create(Kind::Identity, identity("nat", "web"));
    cluster.create(Kind::Pod, new_pod("a", "node2", ""));
    cluster
}

fn blocks(cluster: &Cluster, node: &str) -> Vec<u32> {
    let grants = cluster.streamed(IP).grants.iter().filter(|grant| grant.node == node);
    grants.flat_map(|grant| grant.blocks.clone()).collect()
}

fn demand(cluster: &mut Cluster, node: &str, blocks: usize) {
    cluster.hear(node, AgentEvent::PortDemand { ip: IP.parse().unwrap(), blocks });
}

fn says<'a>(cluster: &'a Cluster, condition: &str) -> &'a str {
    cluster.reason_of(Kind::Identity, "nat", condition)
}

#[test]
fn a_starting_pod_comes_with_its_nodes_saved_blocks_and_a_running_one_at_once() {
    let mut cluster = with_nat();
    assert_eq!((state(&cluster), says(&cluster, "Ready")), (("node1", "Serving"), "Serving"));
    let running = json!({"status": {"podIPs": [{"ip": "10.1.0.1"}]}});
    cluster.store.create(Kind::Pod, new_pod("starting", "node3", ""));
    cluster.store.create(Kind::Pod, with(new_pod("running", "node3", ""), running));
    cluster.leader.step(&mut cluster.store);
    assert_eq!((cluster.listed_pod("starting"), &*cluster.leaves_as("running")), (None, IP));
    assert!(blocks(&cluster, "node3").is_empty());
    cluster.leader.plan();
    assert_eq!(
        (&*cluster.leaves_as("starting"), blocks(&cluster, "node3")),
        (IP, vec![68, 69, 70, 71])
    );
    cluster.settle();
    cluster.assert_survives_a_new_leader();
}

#[test]
fn blocks_grow_on_demand_and_released_ones_are_reused_last() {
    let mut cluster = with_nat();
    cluster.create(Kind::Pod, new_pod("b", "node3", ""));
    demand(&mut cluster, "node2", 6);
    demand(&mut cluster, "node2", 2);
    demand(&mut cluster, "node1", 8);
    assert_eq!(
        (blocks(&cluster, "node2"), blocks(&cluster, "node1")),
        (vec![64, 65, 66, 67, 72, 73], vec![])
    );

    cluster.patch(Kind::Pod, "a", json!({"metadata": {"finalizers": ["grace"]}}));
    cluster.delete(Kind::Pod, "a");
    assert_eq!(blocks(&cluster, "node2").len(), 6);
    cluster.patch(Kind::Pod, "a", json!({"metadata": {"finalizers": null}}));
    assert!(blocks(&cluster, "node2").is_empty());
    cluster.replace_leader();
    cluster.create(Kind::Pod, new_pod("c", "node2", ""));
    assert_eq!(blocks(&cluster, "node2"), [74, 75, 76, 77]);
}

#[test]
fn a_busy_node_leaves_blocks_for_32_new_ones_and_running_out_is_said() {
    let mut cluster = with_nat();
    assert_eq!(says(&cluster, "PortsAvailable"), "Available");
    demand(&mut cluster, "node2", 1000);
    assert_eq!(
        (blocks(&cluster, "node2").len(), says(&cluster, "PortsAvailable")),
        (160, "PortsExhausted")
    );
    for n in 10..43 {
        let node = format!("node{n}");
        assert_eq!(says(&cluster, "Ready"), "Serving");
        cluster.grow(&node);
        cluster.create(Kind::Pod, new_pod(&node, &node, ""));
        assert_eq!(
            (blocks(&cluster, &node).len(), &*cluster.leaves_as(&node)),
            (usize::from(n < 42), IP)
        );
    }
    assert_eq!(says(&cluster, "Ready"), "PortsExhausted");
    cluster.delete(Kind::Pod, "a");
    assert_eq!((blocks(&cluster, "node42").len(), says(&cluster, "Ready")), (4, "Serving"));
}

#[test]
fn a_pods_own_address_wins_and_then_the_oldest_identity() {
    let mut cluster = with_nat();
    let (other, own) = (cluster.claim("other"), cluster.claim("own"));
    cluster.create(
        Kind::Identity,
        with(identity("later", "other"), json!({"spec": {"mode": "Gateway"}})),
    );
    cluster.create(Kind::Pod, new_pod("b", "node2", "own"));
    cluster.create(
        Kind::Pod,
        with(new_pod("host", "node2", ""), json!({"spec": {"hostNetwork": true}})),
    );
    assert_eq!([cluster.leaves_as("a"), cluster.leaves_as("b")], [IP, &own]);
    assert!(cluster.listed_pod("host").is_none() && cluster.has_event("host", "HostNetwork"));
    let status = &cluster.get(Kind::Identity, "later")["status"];
    let counts = json!([status["selectedPods"], status["pods"], status["overriddenBy"]]);
    assert_eq!(counts, json!([3, 0, ["nat"]]));

    cluster.delete(Kind::Identity, "nat");
    assert_eq!(
        (cluster.leaves_as("a"), cluster.listed_pod("a").unwrap().mode()),
        (other, Mode::Gateway)
    );
    cluster.patch(Kind::Pod, "a", json!({"metadata": {"labels": {"app": "db"}}}));
    assert_eq!(cluster.listed_pod("a"), None);
}

#[test]
fn pods_are_blocked_while_their_identity_lacks_its_claim() {
    let mut cluster = claimed();
    cluster.workload("blue", "web", "10.1.0.1", "node2");
    cluster.create(Kind::Pod, new_pod("a", "node2", ""));
    cluster.create(Kind::Identity, identity("nat", "absent"));
    assert_eq!((&*cluster.leaves_as("a"), says(&cluster, "Ready")), ("", "ClaimNotFound"));
    cluster.patch(Kind::Identity, "nat", identity("nat", "web"));
    assert_eq!((&*cluster.leaves_as("a"), says(&cluster, "Ready")), ("", "ClaimInUse"));
    cluster.patch(Kind::Claim, "web", json!({"spec": {"sharing": "Shared"}}));
    assert_eq!((&*cluster.leaves_as("a"), cluster.endpoints(IP).len()), (IP, 1));
    cluster.create(Kind::Identity, identity("second", "web"));
    assert_eq!(cluster.reason_of(Kind::Identity, "second", "Attached"), "ClaimInUse");
}

#[test]
fn a_high_port_stays_with_whichever_had_it_first() {
    let mut cluster = with_nat();
    cluster.patch(Kind::Claim, "web", json!({"spec": {"sharing": "Shared"}}));
    cluster.workload("game", "web", "10.1.0.1", "node2");
    cluster.patch(Kind::Service, "game", service("game", "web", 16384));
    assert!(cluster.has_event("game", "PortReserved") && cluster.streamed(IP).ports.is_empty());
    assert_eq!(cluster.leaves_as("a"), IP);

    cluster.delete(Kind::Identity, "nat");
    cluster.create(Kind::Identity, identity("nat", "web"));
    assert_eq!((&*cluster.leaves_as("a"), says(&cluster, "Attached")), ("", "PortReserved"));
    assert_eq!(cluster.endpoints(IP), ["16384 10.1.0.1"]);
}

#[test]
fn a_mistake_in_the_destinations_widens_them() {
    let mut cluster = with_nat();
    let mut set = |included: Value, excluded: Value| {
        let spec = json!({"destinations": included, "excludedDestinations": excluded});
        cluster.patch(Kind::Identity, "nat", json!({"spec": spec}));
        let pod = cluster.listed_pod("a").unwrap();
        let lists = [&pod.destinations, &pod.excluded_destinations].map(|list| list.join(" "));
        format!("{} but {}: {}", lists[0], lists[1], says(&cluster, "Ready"))
    };
    assert_eq!(
        set(json!(["0.0.0.0/0, 2001:DB8::1"]), json!([" 10.1.2.3/8"])),
        "0.0.0.0/0 2001:db8::1/128 but 10.0.0.0/8: Serving"
    );
    assert_eq!(
        set(json!(["192.0.2.1", "example.org"]), json!(["x", "10.0.0.1"])),
        " but 10.0.0.1/32: InvalidSpec"
    );
}

#[test]
fn internal_networks_cover_every_pod_service_and_node() {
    let mut cluster = claimed();
    let networks = |cluster: &Cluster| cluster.leader.networks.iter().cloned().collect::<Vec<_>>();
    cluster.create(Kind::Pod, pod(TENANT, "10.1.0.1", "node1"));
    cluster.create(Kind::Pod, pod(TENANT, "172.16.0.1", "node1"));
    assert_eq!(networks(&cluster), ["10.1.0.1/32", CONFIGURED_NETWORK]);
    cluster.create(Kind::ServiceCidr, object("", "kubernetes", json!({"cidrs": ["10.96.0.0/16"]})));
    let addresses = json!([{"type": "InternalIP", "address": "203.0.113.11"}]);
    let node = json!({"spec": {"podCIDRs": ["10.1.0.0/24"]}, "status": {"addresses": addresses}});
    cluster.patch(Kind::Node, "node1", node);
    assert_eq!(
        networks(&cluster),
        ["10.1.0.0/24", "10.96.0.0/16", CONFIGURED_NETWORK, "203.0.113.11/32"]
    );
    cluster.delete(Kind::Node, "node1");
    assert_eq!(networks(&cluster), ["10.1.0.1/32", "10.96.0.0/16", CONFIGURED_NETWORK]);
    cluster.delete(Kind::Pod, "10.1.0.1");
    assert_eq!(networks(&cluster), ["10.96.0.0/16", CONFIGURED_NETWORK]);
}

#[test]
fn a_namespace_is_guarded_while_anything_in_it_may_give_a_pod_an_identity() {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    cluster.claim_in(OWN_NAMESPACE, "ours", json!({}));
    cluster.create(Kind::Pod, new_pod("plain", "node1", ""));
    for (kind, cause) in [
        (Kind::Claim, object(TENANT, "cause", json!({}))),
        (Kind::Identity, identity("cause", "absent")),
        (Kind::Pod, new_pod("cause", "", "absent")),
    ] {
        assert!(cluster.leader.guarded.is_empty());
        cluster.create(kind, cause);
        assert_eq!(Vec::from_iter(cluster.leader.guarded.keys()), [TENANT]);
        cluster.delete(kind, "cause");
    }
}

#[test]
fn a_pod_is_classified_only_for_its_own_node_and_uid() {
    let nat = [IdentityView::new(serde_json::from_value(identity("nat", "web")).unwrap())];
    let unselected = json!({"metadata": {"labels": null}});
    let mirror = json!({"metadata": {"uid": "other", "annotations": {MIRROR_ANNOTATION: "uid"}}});
    for (patch, expected) in [
        (json!({}), Verdict::HasIdentity),
        (unselected, Verdict::Ordinary),
        (
            with(naming("absent"), json!({"metadata": {"labels": {"app": "db"}}})),
            Verdict::HasIdentity,
        ),
        (json!({"spec": {"hostNetwork": true}}), Verdict::Ordinary),
        (mirror, Verdict::Ordinary),
        (json!({"spec": {"nodeName": "node2"}}), Verdict::Gone),
        (json!({"metadata": {"uid": "other"}}), Verdict::Gone),
        (json!({"status": {"phase": "Failed"}}), Verdict::Gone),
    ] {
        let pod = with(new_pod("a", "node1", ""), json!({"metadata": {"uid": "uid"}}));
        assert_eq!(verdict(&with(pod, patch.clone()), &nat, "node1", "uid"), expected, "{patch}");
    }
}
