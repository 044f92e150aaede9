//! Which addresses each pod leaves as.

use std::net::IpAddr;

use lodestone_api::address::IpFamily;
use lodestone_api::{EgressMode, Family};
use lodestone_proto::agent as proto;
use lodestone_proto::agent::pod::Mode;
use prost::bytes::Bytes;

use super::changes::ListedPod;
use crate::attachment::Selections;
use crate::cache::Cache;
use crate::object::Key;
use crate::placement::Placements;

/// The pod as its agent sees it, or `None` if the pod leaves from its node's address as usual.
pub fn for_agents(
    cache: &Cache,
    selections: &Selections,
    placements: &Placements,
    key: &Key,
) -> Option<ListedPod> {
    let pod = cache.workloads.pods.get(key).filter(|pod| pod.can_have_identity())?;
    let mut entry =
        proto::Pod { uid: pod.uid.clone(), node: pod.node.clone(), ..Default::default() };
    if !pod.claims.is_empty() {
        let addresses = [IpFamily::IPv4, IpFamily::IPv6]
            .map(|family| own_address(cache, placements, key, family));
        entry.leaves_as = addresses.iter().flatten().map(IpAddr::to_string).collect();
        return Some(ListedPod { pod: entry, destinations: Bytes::new() });
    }
    let identity = selections.identity_of(&cache.workloads, key)?;
    entry.set_mode(match identity.object.spec.mode {
        EgressMode::Pods => Mode::Shared,
        EgressMode::Gateway => Mode::Gateway,
    });
    let plans = placements.of_claim(cache, &identity.claim());
    let its_own = plans.filter(|(_, plan)| plan.identity() == Some(&identity.key()));
    entry.leaves_as = its_own.map(|(ip, _)| ip.to_string()).collect();
    Some(ListedPod { pod: entry, destinations: identity.destinations() })
}

/// The address of `family` that a pod has from its own claims. Only its first claim of that family
/// counts, so the pod never leaves as a later claim while the first is pending. A claim that does
/// not exist counts for both families.
fn own_address(
    cache: &Cache,
    placements: &Placements,
    key: &Key,
    family: IpFamily,
) -> Option<IpAddr> {
    let pod = &cache.workloads.pods[key];
    let families = |claim: &Key| {
        cache.inventory.claims.get(claim).map_or(Family::Dual, |c| c.spec.family).members()
    };
    let first =
        pod.claims.iter().map(|name| key.sibling(name)).find(|c| families(c).contains(&family))?;
    let mut plans = placements.of_claim(cache, &first);
    plans
        .find(|(ip, plan)| IpFamily::of(*ip) == family && plan.is_one_to_one_with(pod))
        .map(|(ip, _)| ip)
}

/// Whether the pod's node is about to get its first source ports of an address that the pod leaves
/// as.
pub fn awaits_ports(placements: &Placements, entry: &proto::Pod) -> bool {
    let mut plans = entry.leaves_as.iter().filter_map(|ip| placements.plans.get(&ip.parse().ok()?));
    plans.any(|plan| plan.unsaved_first_grants().any(|node| *node == entry.node))
}
