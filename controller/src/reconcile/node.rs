//! Stores a node's reported links and incarnation in its PublicIPNode.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use lodestone_api::{PublicIPNode, PublicIPNodeSpec};

use super::node_status;
use crate::cache::Cache;
use crate::fleet::Fleet;
use crate::object::Kind;
use crate::write::Write;

pub fn decide(cache: &Cache, fleet: &Fleet, name: &str, now: Timestamp) -> Option<Write> {
    store(cache, name)
        .or_else(|| node_status::decide(cache.nodes.stored.get(name)?, fleet.state(name)?, now))
}

fn store(cache: &Cache, name: &str) -> Option<Write> {
    let (node, stored) = (cache.nodes.objects.get(name)?, cache.nodes.stored.get(name));
    let links = cache.nodes.reported_links.get(name).or(stored.map(|stored| &stored.spec.links))?;
    let spec = PublicIPNodeSpec { links: links.clone(), life: cache.nodes.incarnation(name) };
    let is_changed =
        cache.nodes.reported_links.contains_key(name) || stored.is_some_and(|s| s.spec != spec);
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
        _ if !is_changed => None,
        Some(stored) if stored.spec == spec && stored.metadata.owner_references == owners => None,
        Some(stored) => Some(Write::edit(Kind::PublicIPNode, stored, fill)),
        None => {
            let mut object = PublicIPNode::new(name, PublicIPNodeSpec::default());
            fill(&mut object);
            Some(Write::create(Kind::PublicIPNode, &object))
        }
    }
}
