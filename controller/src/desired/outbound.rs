//! The pods, internal networks and guarded namespaces that agents need for outbound identities.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_proto::agent as proto;

use super::changes::{Changes, ListedPod};
use super::{pods, selectors};
use crate::attachment::Selections;
use crate::cache::{Affected, Cache};
use crate::collections::{replace, set_member};
use crate::object::Key;
use crate::placement::{AddressPlan, Placements};

#[derive(Default)]
pub struct Outbound {
    pods: BTreeMap<Key, Arc<ListedPod>>,
    networks: BTreeSet<IpNet>,
    guarded: BTreeMap<String, proto::Selectors>,
}

/// Marks as affected the pods of the address's EgressIdentity that must be listed again, given the
/// address's old and new plan.
pub fn touch_pods(
    selections: &Selections,
    plans: [Option<&AddressPlan>; 2],
    affected: &mut Affected,
) {
    let [before, after] = plans.map(|plan| plan?.identity());
    if before != after {
        let pods =
            before.into_iter().chain(after).flat_map(|key| selections.pods_by_selector.get(key));
        affected.pods.extend(pods.cloned());
    } else if let (Some(identity), Some(old)) = (after, plans[0]) {
        for node in old.unsaved_first_grants() {
            let pods = selections.pods_by_identity_and_node.get(&(identity.clone(), node.clone()));
            affected.pods.extend(pods.cloned());
        }
    }
}

impl Outbound {
    pub fn plan(
        &mut self,
        cache: &Cache,
        selections: &Selections,
        placements: &Placements,
        affected: &Affected,
        changes: &mut Changes,
    ) {
        for key in &affected.pods {
            self.plan_pod(cache, selections, placements, key, changes);
        }
        for network in &affected.networks {
            let is_listed = cache.is_internal_network(network);
            if set_member(&mut self.networks, network, is_listed) {
                changes.networks.push((*network, is_listed));
            }
        }
        for namespace in &affected.namespaces {
            self.plan_namespace(cache, namespace, changes);
        }
    }

    fn plan_namespace(&mut self, cache: &Cache, name: &String, changes: &mut Changes) {
        let new = cache.is_guarded(name).then(|| selectors::for_agents(cache, name));
        if replace(&mut self.guarded, name, new.clone()) != new {
            changes.guarded.push((name.clone(), new));
        }
    }

    fn plan_pod(
        &mut self,
        cache: &Cache,
        selections: &Selections,
        placements: &Placements,
        key: &Key,
        changes: &mut Changes,
    ) {
        let old = self.pods.remove(key);
        // The CNI plugin holds a starting pod back until it is listed, so listing can wait until
        // its node has source ports. A running pod is listed at once, or it would go on leaving
        // from its node's address.
        let can_wait = |ListedPod { pod: new, .. }: &ListedPod| {
            old.as_ref().is_none_or(|old| old.pod.uid != new.uid)
                && cache.workloads.pods[key].addresses.is_empty()
                && pods::awaits_ports(placements, new)
        };
        let new = pods::for_agents(cache, selections, placements, key)
            .filter(|new| !can_wait(new))
            .map(Arc::new);
        if old != new {
            let gone = old.filter(|old| new.as_ref().is_none_or(|new| new.pod.uid != old.pod.uid));
            changes.pods.extend(gone.map(|old| (old, false)));
            changes.pods.extend(new.clone().map(|new| (new, true)));
        }
        self.pods.extend(new.map(|new| (key.clone(), new)));
    }
}
