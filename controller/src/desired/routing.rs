//! The BGP peers and route policies that agents are told of.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;

use super::changes::Changes;
use super::nodes::ListedNodes;
use crate::cache::{Affected, Cache};
use crate::fleet::Fleet;

/// Adds the changed peers and policies to `changes`. Call it after nodes are listed and before
/// addresses are planned, because those plans read the policies.
pub fn update(
    cache: &Cache,
    fleet: &mut Fleet,
    listed: &ListedNodes,
    affected: &mut Affected,
    changes: &mut Changes,
) {
    if !admit_newcomers(cache, fleet, listed) && !affected.peerings {
        return;
    }
    let speakers = &mut fleet.speakers;
    speakers.forget_all_but(cache);
    let peers = speakers.peering.peers.iter();
    let peers = peers.map(|(name, peer)| {
        (name.clone(), speakers.peering.read_peer(&cache.nodes, name, &peer.spec))
    });
    let before = mem::replace(&mut speakers.peers, peers.collect());
    for name in differences(&before, &speakers.peers) {
        let peer = speakers.peers.get(&name).map(|(peer, _)| Arc::new(peer.clone()));
        changes.peers.push((name, peer));
    }
    affected.peers.extend(speakers.peers.keys().chain(before.keys()).cloned());

    let policies = cache.inventory.pools.iter().filter_map(|(class, pool)| {
        Some((class.clone(), speakers.policy(cache, class, pool.bgp.as_ref()?)))
    });
    let policies = policies.collect();
    let before = mem::replace(&mut speakers.policies, policies);
    for class in differences(&before, &speakers.policies) {
        affected.plans.extend(cache.inventory.addresses_by_class.get(&class));
        let policy = speakers.policies.get(&class).cloned().map(Arc::new);
        changes.policies.push((class, policy));
    }
}

/// Lets new nodes announce once every agent has acknowledged them. Returns whether any was
/// admitted.
fn admit_newcomers(cache: &Cache, fleet: &mut Fleet, listed: &ListedNodes) -> bool {
    let mut newcomers = mem::take(&mut fleet.speakers.newcomers);
    let before = newcomers.len();
    newcomers.retain(|_, revision| {
        let lags = |node: &String| fleet.answers(cache, node) && fleet.acked(node) < *revision;
        listed.names().any(lags)
    });
    let has_changed = newcomers.len() < before;
    fleet.speakers.newcomers = newcomers;
    has_changed
}

fn differences<V: PartialEq>(a: &BTreeMap<String, V>, b: &BTreeMap<String, V>) -> BTreeSet<String> {
    a.keys().chain(b.keys()).filter(|key| a.get(*key) != b.get(*key)).cloned().collect()
}
