//! What agents are told of Services and their pods.

use serde_json::json;

use super::cluster::Cluster;
use super::objects::*;
use crate::object::{Key, Kind};

const IP: &str = "203.0.113.128";

fn serving_blue() -> Cluster {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    cluster.claim("web");
    cluster.workload("blue", "web", "10.1.0.1", "node2");
    cluster
}

#[test]
fn a_cutover_waits_for_a_ready_pod_and_drains_the_old_ones() {
    let mut cluster = serving_blue();
    cluster.leader.sent.clear();
    cluster.workload("green", "web", "10.1.0.2", "node3");
    cluster.patch(Kind::Slice, "green", slice("green", &[("10.1.0.2", false)]));
    cluster.patch(Kind::Claim, "web", json!({"spec": {"activeTarget": {"name": "green"}}}));
    assert_eq!(cluster.endpoints(IP), ["80 10.1.0.1", "-80 10.1.0.2"]);
    assert_eq!(cluster.reason("web", "Attached"), "CutoverPending");

    cluster.patch(Kind::Slice, "green", slice("green", &[("10.1.0.2", true)]));
    assert_eq!(cluster.endpoints(IP), ["-80 10.1.0.1", "80 10.1.0.2"]);
    for sent in &cluster.leader.sent {
        assert_eq!(sent.l2.as_ref().unwrap().holder, "node1");
        assert!(sent.ports[0].endpoints.iter().any(|endpoint| endpoint.ready), "a gap: {sent:?}");
    }

    cluster.patch(Kind::Slice, "green", slice("green", &[("10.1.0.2", false)]));
    assert_eq!(cluster.endpoints(IP), ["-80 10.1.0.1", "-80 10.1.0.2"], "it must not cut back");
}

#[test]
fn of_two_that_share_a_claim_the_one_that_moves_onto_a_port_loses() {
    let mut cluster = serving_blue();
    cluster.patch(Kind::Claim, "web", json!({"spec": {"sharing": "Shared"}}));
    cluster.workload("mail", "web", "10.1.0.2", "node3");
    cluster.patch(Kind::Service, "mail", service("mail", "web", 25));
    assert_eq!(cluster.endpoints(IP), ["25 10.1.0.2", "80 10.1.0.1"]);
    cluster.patch(Kind::Service, "blue", service("blue", "web", 25));
    assert_eq!(cluster.endpoints(IP), ["-25 10.1.0.1", "25 10.1.0.2"]);
    assert!(cluster.has_event("blue", "PortInUse"));
}

#[test]
fn past_the_limit_of_services_those_that_have_a_claim_keep_it() {
    let mut cluster = serving_blue();
    cluster.patch(Kind::Claim, "web", json!({"spec": {"sharing": "Shared"}}));
    for port in 100..170 {
        cluster.store.create(Kind::Service, service(&format!("a{port}"), "web", port));
    }
    cluster.settle();
    assert_eq!((cluster.streamed(IP).ports.len(), &*cluster.endpoints(IP)[0]), (64, "80 10.1.0.1"));
    assert!(cluster.has_event("a169", "TooManyServices"));
}

#[test]
fn a_service_that_is_made_again_gets_an_automatic_claim_of_its_own() {
    let mut cluster = Cluster::new(&["203.0.113.128/25"]);
    cluster.patch(Kind::Class, "public", json!({"spec": {"autoClaim": {}}}));
    cluster.create(Kind::Service, service("web", "", 80));
    cluster.store.delete(Kind::Service, &Key::new(TENANT, "web"));
    cluster.create(Kind::Service, service("web", "", 80));
    // The garbage collector deletes the first Service's claim only after the second Service exists.
    cluster.delete(Kind::Claim, "auto-web");
    assert_eq!(cluster.outcome("auto-web"), "203.0.113.129");
}

#[test]
fn only_running_pods_of_the_services_namespace_are_endpoints() {
    let mut cluster = serving_blue();
    let host_network = json!({"spec": {"hostNetwork": true}});
    let finished = json!({"status": {"phase": "Succeeded"}});
    cluster.create(Kind::Pod, pod(RIVAL, "10.1.0.2", "node1"));
    cluster.create(Kind::Pod, with(pod(TENANT, "10.1.0.2", "node1"), finished));
    cluster.create(Kind::Pod, with(pod(TENANT, "203.0.113.11", "node1"), host_network));
    let listed = ["10.1.0.1", "10.1.0.2", "203.0.113.11", "169.254.0.9"].map(|ip| (ip, true));
    cluster.patch(Kind::Slice, "blue", slice("blue", &listed));
    assert_eq!(cluster.endpoints(IP), ["80 10.1.0.1"]);
    assert!(cluster.has_event("blue", "EndpointIgnored"));

    cluster.delete(Kind::Pod, "10.1.0.1");
    assert_eq!(cluster.reason("web", "Ready"), "NoReadyEndpoints");
}

#[test]
fn an_address_is_given_a_bounded_number_of_endpoints() {
    let mut cluster = serving_blue();
    let pods: Vec<_> = (0..101).map(|n| format!("10.2.0.{n}")).collect();
    pods.iter().for_each(|ip| _ = cluster.store.create(Kind::Pod, pod(TENANT, ip, "node2")));
    let ports: Vec<_> = (1..=100).map(|n| json!({"name": format!("p{n}"), "port": n})).collect();
    let listed: Vec<_> = pods.iter().enumerate().map(|(n, ip)| (ip.as_str(), n > 0)).collect();
    cluster.patch(Kind::Slice, "blue", with(slice("blue", &listed), json!({"ports": ports})));
    cluster.patch(Kind::Service, "blue", json!({"spec": {"ports": ports}}));
    assert_eq!(cluster.endpoints(IP).iter().filter(|e| !e.starts_with('-')).count(), 10_000);
    assert_eq!(cluster.endpoints(IP).len(), 10_000);
    assert!(cluster.has_event("blue", "TooManyEndpoints"));
}

#[test]
fn a_change_of_endpoints_costs_one_address_and_no_write() {
    let mut cluster = serving_blue();
    for n in 0..20 {
        cluster.claim(&format!("c{n}"));
        cluster.workload(&format!("s{n}"), &format!("c{n}"), &format!("10.2.0.{n}"), "node1");
    }
    cluster.create(Kind::Pod, pod(TENANT, "10.1.0.2", "node3"));
    let (version, sent) = (cluster.store.version, cluster.leader.sent.len());
    cluster.patch(Kind::Slice, "blue", slice("blue", &[("10.1.0.1", true), ("10.1.0.2", true)]));
    assert_eq!(cluster.endpoints(IP), ["80 10.1.0.1", "80 10.1.0.2"]);
    assert_eq!((cluster.store.version, cluster.leader.sent.len()), (version + 1, sent + 1));
}
