//! The nodes that agents are told of.

use std::collections::BTreeMap;

use lodestone_api::{Hook, NodeLink};
use lodestone_proto::agent as proto;

use super::changes::Changes;
use crate::cache::Cache;
use crate::collections::replace;

#[derive(Default)]
pub struct ListedNodes(BTreeMap<String, proto::Node>);

impl ListedNodes {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// Adds the node to `changes` if it differs from what was sent. Returns whether it is newly
    /// listed.
    pub fn update(&mut self, cache: &Cache, name: &String, changes: &mut Changes) -> bool {
        let new = for_agents(cache, name);
        let old = replace(&mut self.0, name, new.clone());
        let is_new = old.is_none() && new.is_some();
        if old != new {
            changes.nodes.push((name.clone(), new));
        }
        is_new
    }
}

/// The node as agents see it, or `None` if it has no link with the datapath attached.
fn for_agents(cache: &Cache, name: &str) -> Option<proto::Node> {
    let hooked = cache.nodes.links_of(name).iter().filter(|link| link.is_hooked());
    let links: Vec<_> = hooked.map(|link| to_proto(link.reported.clone())).collect();
    let node = cache.nodes.objects.get(name)?;
    let addresses = node.internal_ips.iter().map(ToString::to_string).collect();
    (!links.is_empty()).then(|| proto::Node {
        name: name.into(),
        links,
        incarnation: cache.nodes.incarnation(name),
        addresses,
        runtime: node.runtime.clone(),
    })
}

fn to_proto(
    NodeLink { name, mac, addresses, gateways, hook, hook_reason, router_mac, filters_sources }: NodeLink,
) -> proto::Link {
    let hook = match hook {
        None => proto::Hook::None,
        Some(Hook::Xdp) => proto::Hook::Xdp,
        Some(Hook::Tc) => proto::Hook::Tc,
    };
    proto::Link {
        name,
        mac,
        addresses,
        gateways,
        hook: hook.into(),
        hook_reason,
        router_mac,
        filters_sources,
    }
}
