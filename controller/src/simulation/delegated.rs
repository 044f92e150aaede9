//! Services whose packets the CNI serves.

use lodestone_api::DATAPATH_ANNOTATION;
use lodestone_api::condition::SERVICE_ATTACHED;
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::election::{IP, claimed, parameters, served, state};
use super::objects::*;
use crate::object::{Key, Kind};

const PLACEHOLDER: &str = "192.192.192.192";

fn datapath(value: &str) -> Value {
    json!({"metadata": {"annotations": {DATAPATH_ANNOTATION: value}}})
}

fn selecting() -> Value {
    json!({"spec": {"selector": {"app": "web"}}})
}

fn from_selector(slice: Value) -> Value {
    let labels =
        json!({"endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"});
    with(slice, json!({"metadata": {"labels": labels}}))
}

/// A cluster whose address is delegated to the CNI and held by node1, with its pod on node2.
fn delegated() -> Cluster {
    let mut cluster = served();
    cluster.patch(Kind::Service, "web", with(datapath("cni"), selecting()));
    cluster
}

fn add_gateway(cluster: &mut Cluster, name: &str, port: u16, patch: Value) {
    let placeholder = with(slice(name, &[(PLACEHOLDER, true)]), json!({"ports": [{"port": 9999}]}));
    cluster.store.create(Kind::Slice, placeholder);
    cluster.create(Kind::Service, with(service(name, "web", port), patch));
}

fn labelled(key: &str, value: &str) -> Value {
    json!({"metadata": {"labels": {key: value}}})
}

fn delegated_ports(cluster: &Cluster) -> Vec<u32> {
    let ports = cluster.streamed(IP).ports.iter().filter(|port| port.delegated);
    ports.inspect(|port| assert_eq!(port.endpoints, [])).map(|port| port.port).collect()
}

fn ingress<'a>(cluster: &'a Cluster, service: &str) -> &'a Value {
    &cluster.get(Kind::Service, service)["status"]["loadBalancer"]["ingress"]
}

fn ready_message(cluster: &Cluster) -> &str {
    cluster.get(Kind::Claim, "web")["status"]["conditions"][2]["message"].as_str().unwrap()
}

#[test]
fn the_annotation_hands_a_service_to_the_cni_and_back() {
    let mut cluster = served();
    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["198.51.100.0/24"]}});
    cluster.patch(Kind::Service, "web", with(datapath(" CNI\n"), ranges));
    assert_eq!((delegated_ports(&cluster), state(&cluster)), (vec![80], ("node1", "Serving")));
    assert_eq!(cluster.streamed(IP).ports[0].source_ranges, ["198.51.100.0/24"]);
    assert_eq!(*ingress(&cluster, "web"), json!([{"ip": IP, "ipMode": "VIP"}]));
    assert!(ready_message(&cluster).contains("The CNI serves the packets of Service web"));
    cluster.assert_survives_a_new_leader();

    cluster.patch(Kind::Service, "web", datapath("cilium"));
    assert!(cluster.has_event("web", "UnknownDatapath"));
    assert_eq!(cluster.endpoints(IP), ["80 10.1.0.1"]);
    assert_eq!(*ingress(&cluster, "web"), json!([{"ip": IP, "ipMode": "Proxy"}]));
}

#[test]
fn our_status_is_told_from_another_balancers_in_the_same_mode() {
    let mut cluster = delegated();
    let theirs = json!({"ip": "203.0.113.129", "ipMode": "VIP"});
    let both = json!([ingress(&cluster, "web")[0], theirs]);
    let status = json!({"status": {"loadBalancer": {"ingress": both}}});
    cluster.patch(Kind::Service, "web", with(naming("absent"), status));
    assert_eq!(*ingress(&cluster, "web"), json!([theirs]));
    assert_eq!(cluster.claim("next"), "203.0.113.130");
}

#[test]
fn ciliums_gateway_and_ingress_are_delegated_unasked() {
    let gateway = labelled("gateway.networking.k8s.io/gateway-name", "shop");
    for (name, patch, expected) in [
        ("a", labelled("io.cilium.gateway/owning-gateway", "shop"), true),
        ("a", labelled("cilium.io/ingress", "true"), true),
        ("cilium-gateway-shop", gateway.clone(), true),
        ("shop-istio", gateway, false),
        ("a", with(labelled("cilium.io/ingress", "true"), selecting()), false),
    ] {
        let mut cluster = claimed();
        add_gateway(&mut cluster, name, 80, patch.clone());
        let outcome = (
            delegated_ports(&cluster) == [80],
            cluster.reason("web", "Ready") == "Serving",
            !cluster.has_event(name, "EndpointIgnored"),
        );
        assert_eq!(outcome, (expected, expected, expected), "{name} {patch}");
    }
}

#[test]
fn an_endpoint_that_we_would_ignore_keeps_the_service_from_the_cni() {
    let mut cluster = delegated();
    cluster.create(Kind::Pod, pod(RIVAL, "10.1.0.2", "node1"));
    let listing = |ip, ready| slice("web", &[("10.1.0.1", true), (ip, ready)]);
    let addresses =
        |all: &[&str]| with(slice("web", &[]), json!({"endpoints": [{"addresses": all}]}));
    for forbidden in [
        listing("10.1.0.2", true),
        listing("192.0.2.1", true),
        listing("203.0.113.11", true),
        listing(PLACEHOLDER, true),
        addresses(&["10.1.0.1", "10.1.0.2"]),
        addresses(&["010.1.0.2"]),
        from_selector(listing("192.0.2.1", true)),
        from_selector(listing("10.1.0.2", false)),
    ] {
        cluster.patch(Kind::Slice, "web", forbidden.clone());
        let reasons = [
            cluster.reason("web", "Ready"),
            cluster.reason_of(Kind::Service, "web", SERVICE_ATTACHED),
        ];
        assert_eq!(reasons, ["EndpointNotAllowed"; 2], "{forbidden}");
        assert!(ingress(&cluster, "web").is_null() && cluster.streamed(IP).ports.is_empty());
        cluster.delete(Kind::Slice, "web");
        cluster.create(Kind::Slice, slice("web", &[("10.1.0.1", true)]));
        assert_eq!(cluster.reason("web", "Ready"), "Serving");
    }
    cluster.patch(Kind::Slice, "web", listing("192.0.2.1", true));
    parameters(&mut cluster, json!({"externalEndpoints": ["192.0.2.0/24"]}));
    assert_eq!((delegated_ports(&cluster), cluster.reason("web", "Ready")), (vec![80], "Serving"));
}

#[test]
fn a_delegated_service_with_nothing_behind_it_is_not_ready() {
    let mut cluster = claimed();
    cluster.create(Kind::Service, with(service("web", "web", 80), datapath("cni")));
    assert_eq!(state(&cluster), ("node1", "NoReadyEndpoints"));
    cluster.patch(Kind::Service, "web", selecting());
    cluster.create(Kind::Pod, pod(TENANT, "10.1.0.1", "agentless"));
    for (is_ready, reason) in [(false, "NoReadyEndpoints"), (true, "Serving")] {
        cluster.create(Kind::Slice, slice("web", &[("10.1.0.1", is_ready)]));
        assert_eq!(state(&cluster), ("node1", reason));
        cluster.delete(Kind::Slice, "web");
    }
}

#[test]
fn a_rollout_does_not_detach_a_delegated_service() {
    let mut cluster = delegated();
    let listed = [("10.1.0.1", true), ("10.1.0.2", false)];
    cluster.patch(Kind::Slice, "web", from_selector(slice("web", &listed)));
    assert_eq!(state(&cluster), ("node1", "Serving"), "the slice is ahead of the new pod");
    cluster.delete(Kind::Pod, "10.1.0.1");
    assert_eq!((delegated_ports(&cluster), state(&cluster).1), (vec![80], "NoReadyEndpoints"));
    cluster.create(Kind::Pod, pod(RIVAL, "10.1.0.1", "node1"));
    assert_eq!(cluster.reason("web", "Ready"), "EndpointNotAllowed");
}

#[test]
fn a_delegated_service_is_ready_only_once_its_status_has_the_address() {
    let mut cluster = delegated();
    let (key, erased) = (Key::new(TENANT, "web"), json!({"status": {"loadBalancer": null}}));
    for _ in 0..20 {
        cluster.store.patch(Kind::Service, &key, &erased);
        cluster.settle();
    }
    assert!(cluster.has_event("web", "StatusContested"));
    assert_eq!(cluster.reason("web", "Ready"), "Delegating");
}

#[test]
fn with_local_traffic_policy_the_attracting_node_must_have_a_pod() {
    let mut cluster = delegated();
    let local = json!({"spec": {"externalTrafficPolicy": "Local"}});
    cluster.patch(Kind::Claim, "web", json!({"spec": {"sharing": "Shared"}}));
    add_gateway(&mut cluster, "gateway", 443, with(datapath("cni"), local.clone()));
    assert_eq!(state(&cluster), ("node1", "Serving"));
    cluster.patch(Kind::Service, "web", local);
    assert_eq!(state(&cluster), ("node2", "Serving"));
    cluster.patch(Kind::Node, "node2", cordon(true));
    assert_eq!(state(&cluster).1, "NoLocalEndpoints");
}

#[test]
fn delegated_and_ordinary_services_share_an_address_and_cut_over() {
    let mut cluster = served();
    let target = |name| json!({"spec": {"sharing": "Shared", "activeTarget": {"name": name}}});
    cluster.patch(Kind::Claim, "web", target("web"));
    add_gateway(&mut cluster, "gateway", 443, datapath("cni"));
    assert_eq!((delegated_ports(&cluster), cluster.endpoints(IP).len()), (vec![443], 1));

    cluster.patch(Kind::Service, "gateway", service("gateway", "web", 80));
    assert!(delegated_ports(&cluster).is_empty() && ingress(&cluster, "gateway").is_null());
    cluster.patch(Kind::Claim, "web", target("gateway"));
    assert_eq!((delegated_ports(&cluster), state(&cluster)), (vec![80], ("node1", "Serving")));
    cluster.patch(Kind::Claim, "web", target("web"));
    assert_eq!(cluster.endpoints(IP), ["80 10.1.0.1"]);
    assert!(delegated_ports(&cluster).is_empty() && ingress(&cluster, "gateway").is_null());
}
