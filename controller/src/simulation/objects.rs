//! The objects that simulations start from.

use lodestone_api::address::object_name;
use lodestone_api::{CLAIM_ANNOTATION, DEFAULT_CLASS_ANNOTATION, Hook, NodeLink};
use serde_json::{Value, json};

use super::store::Store;
use crate::object::Kind;

pub const TENANT: &str = "tenant";
pub const RIVAL: &str = "rival";
pub const NODES: [&str; 3] = ["node1", "node2", "node3"];

pub fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

pub fn object(namespace: &str, name: &str, spec: Value) -> Value {
    let namespace = Some(namespace).filter(|namespace| !namespace.is_empty());
    with(json!({}), json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec}))
}

pub fn class(name: &str, addresses: &[&str]) -> Value {
    object("", name, json!({"parameters": {"addresses": addresses}}))
}

pub fn default_class(addresses: &[&str]) -> Value {
    with(
        class("public", addresses),
        json!({"metadata": {"annotations": {DEFAULT_CLASS_ANNOTATION: "true"}}}),
    )
}

pub fn public_ip(address: &str, claim_ref: Value) -> Value {
    let spec = json!({"className": "public", "address": address, "claimRef": claim_ref});
    object("", &object_name(address.parse().unwrap()), spec)
}

pub fn service(name: &str, claim: &str, port: u16) -> Value {
    let spec = json!({"type": "LoadBalancer", "ipFamilies": ["IPv4"], "ports": [{"port": port}]});
    with(
        object(TENANT, name, spec),
        json!({"metadata": {"annotations": {CLAIM_ANNOTATION: claim}}}),
    )
}

pub fn pod(namespace: &str, ip: &str, node: &str) -> Value {
    with(
        object(namespace, ip, json!({"nodeName": node})),
        json!({"status": {"podIPs": [{"ip": ip}]}}),
    )
}

/// A scheduled pod with the label `app: web` and no address yet.
pub fn new_pod(name: &str, node: &str, claims: &str) -> Value {
    let labelled = json!({"metadata": {"labels": {"app": "web"}}});
    with(with(object(TENANT, name, json!({"nodeName": node})), labelled), naming(claims))
}

pub fn naming(claims: &str) -> Value {
    json!({"metadata": {"annotations": {CLAIM_ANNOTATION: claims}}})
}

pub fn identity(name: &str, claim: &str) -> Value {
    object(
        TENANT,
        name,
        json!({"claimName": claim, "podSelector": {"matchLabels": {"app": "web"}}}),
    )
}

pub fn slice(service: &str, endpoints: &[(&str, bool)]) -> Value {
    let endpoint =
        |(ip, ready): &(&str, bool)| json!({"addresses": [ip], "conditions": {"ready": ready}});
    json!({
        "metadata": {"namespace": TENANT, "name": service, "labels": {"kubernetes.io/service-name": service}},
        "ports": [{"port": 8080}],
        "endpoints": endpoints.iter().map(endpoint).collect::<Vec<_>>(),
    })
}

pub fn readiness(ready: bool) -> Value {
    json!({
        "status": {"conditions": [{"type": "Ready", "status": if ready { "True" } else { "Unknown" }}]},
    })
}

pub fn cordon(cordoned: bool) -> Value {
    json!({"spec": {"unschedulable": cordoned}})
}

pub fn link(name: &str, address: &str, gateway: &str) -> NodeLink {
    NodeLink {
        name: name.into(),
        addresses: vec![address.into()],
        gateways: vec![gateway.into()],
        hook: Some(Hook::Xdp),
        ..NodeLink::default()
    }
}

/// `nodeN` is 203.0.113.1N, behind the gateway 203.0.113.1.
pub fn uplink(node: &str) -> NodeLink {
    link("eth0", &format!("203.0.113.1{}/24", node.trim_start_matches("node")), "203.0.113.1")
}

/// Adds the namespaces and the nodes, whose agents have reported before.
pub fn populate(store: &mut Store) {
    for namespace in [TENANT, RIVAL] {
        store.create(Kind::Namespace, object("", namespace, json!({})));
    }
    NODES.into_iter().for_each(|node| add_node(store, node));
}

pub fn add_node(store: &mut Store, node: &str) {
    store.create(Kind::Node, with(object("", node, json!({})), readiness(true)));
    store.create(Kind::PublicIPNode, object("", node, json!({"links": [uplink(node)]})));
}
