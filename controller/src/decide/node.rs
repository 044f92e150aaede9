//! Stores what a node's agent reports, and tells the other agents.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use lodestone_api::{Hook, Link, PublicIPNode, PublicIPNodeSpec};
use lodestone_proto::agent as proto;

use super::fleet::Fleet;
use super::node_status;
use crate::index::Index;
use crate::object::Kind;
use crate::write::Write;

pub fn decide(index: &Index, fleet: &Fleet, name: &str, now: Timestamp) -> Option<Write> {
    store(index, name)
        .or_else(|| node_status::decide(index.stored_links.get(name)?, fleet.state(name)?, now))
}

fn store(index: &Index, name: &str) -> Option<Write> {
    let (node, stored) = (index.nodes.get(name)?, index.stored_links.get(name));
    let links = index.reported_links.get(name).or(stored.map(|stored| &stored.spec.links))?;
    let spec = PublicIPNodeSpec { links: links.clone(), life: index.life(name) };
    let is_news = index.reported_links.contains_key(name) || stored.is_some_and(|s| s.spec != spec);
    let owners = Some(vec![OwnerReference {
        api_version: "v1".into(),
        kind: "Node".into(),
        name: name.into(),
        uid: node.uid.clone(),
        ..OwnerReference::default()
    }]);
    let fill = |object: &mut PublicIPNode| {
        object.spec = spec.clone();
        object.metadata.owner_references = owners.clone();
    };
    match stored {
        _ if !is_news => None,
        Some(stored) if stored.spec == spec && stored.metadata.owner_references == owners => None,
        Some(stored) => Some(Write::edit(Kind::PublicIPNode, stored, fill)),
        None => {
            let mut object = PublicIPNode::new(name, PublicIPNodeSpec::default());
            fill(&mut object);
            Some(Write::create(Kind::PublicIPNode, &object))
        }
    }
}

/// The node as agents see it, if it has the datapath.
pub fn for_agents(index: &Index, name: &str) -> Option<proto::Node> {
    let hooked = index.links_of(name).iter().filter(|link| link.is_hooked());
    let links: Vec<_> = hooked.map(|link| to_proto(link.reported.clone())).collect();
    let node = index.nodes.get(name)?;
    let addresses = node.internal_ips.iter().map(ToString::to_string).collect();
    (!links.is_empty()).then(|| proto::Node {
        name: name.into(),
        links,
        incarnation: index.life(name),
        addresses,
        runtime: node.runtime.clone(),
    })
}

fn to_proto(
    Link { name, mac, addresses, gateways, hook, hook_reason, router_mac }: Link,
) -> proto::Link {
    let hook = match hook {
        None => proto::Hook::None,
        Some(Hook::Xdp) => proto::Hook::Xdp,
        Some(Hook::Tc) => proto::Hook::Tc,
    };
    proto::Link { name, mac, addresses, gateways, hook: hook.into(), hook_reason, router_mac }
}

pub fn from_proto(link: proto::Link) -> Link {
    let hook = match link.hook() {
        proto::Hook::None => None,
        proto::Hook::Xdp => Some(Hook::Xdp),
        proto::Hook::Tc => Some(Hook::Tc),
    };
    let proto::Link { name, mac, addresses, gateways, hook_reason, router_mac, .. } = link;
    Link { name, mac, addresses, gateways, hook, hook_reason, router_mac }
}
