//! What agents are told of pods, and of where their identities apply.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_proto::agent as proto;

use super::Changes;
use crate::decide::fleet::Fleet;
use crate::decide::plan::Plan;
use crate::decide::pod::ListedPod;
use crate::decide::{pod, selectors};
use crate::index::{Affected, Index};
use crate::object::Key;

#[derive(Default)]
pub struct Outbound {
    pods: BTreeMap<Key, Arc<ListedPod>>,
    networks: BTreeSet<IpNet>,
    guarded: BTreeMap<String, proto::Selectors>,
}

/// Notes the pods that a change to an address's plan concerns, of those that have its identity.
pub fn touch_pods(index: &Index, plans: [Option<&Plan>; 2], affected: &mut Affected) {
    let [before, after] = plans.map(|plan| plan?.identity());
    if before != after {
        let pods = before.into_iter().chain(after).flat_map(|key| index.pods_by_selector.get(key));
        affected.pods.extend(pods.cloned());
    } else if let (Some(identity), Some(old)) = (after, plans[0]) {
        for node in old.unsaved_first_grants() {
            let pods = index.pods_by_identity_and_node.get(&(identity.clone(), node.clone()));
            affected.pods.extend(pods.cloned());
        }
    }
}

impl Outbound {
    pub fn plan(
        &mut self,
        index: &Index,
        fleet: &Fleet,
        affected: &Affected,
        changes: &mut Changes,
    ) {
        for key in &affected.pods {
            self.plan_pod(index, fleet, key, changes);
        }
        let networks = affected.networks.iter();
        let networks = networks
            .filter_map(|net| flip(&mut self.networks, net, index.is_internal_network(net)));
        changes.networks.extend(networks);
        for namespace in &affected.namespaces {
            self.plan_namespace(index, namespace, changes);
        }
    }

    fn plan_namespace(&mut self, index: &Index, name: &String, changes: &mut Changes) {
        let new = index.is_guarded(name).then(|| selectors::for_agents(index, name));
        if self.guarded.remove(name) != new {
            changes.guarded.push((name.clone(), new.clone()));
        }
        self.guarded.extend(new.map(|new| (name.clone(), new)));
    }

    fn plan_pod(&mut self, index: &Index, fleet: &Fleet, key: &Key, changes: &mut Changes) {
        let old = self.pods.remove(key);
        // The CNI plugin holds a starting pod until it is listed, so it can wait for its node's
        // ports. A running pod is listed at once, or it would go on leaving as its node.
        let can_wait = |ListedPod { pod: new, .. }: &ListedPod| {
            old.as_ref().is_none_or(|old| old.pod.uid != new.uid)
                && index.pods[key].addresses.is_empty()
                && pod::awaits_ports(fleet, new)
        };
        let new = pod::for_agents(index, fleet, key).filter(|new| !can_wait(new)).map(Arc::new);
        if old != new {
            let gone = old.filter(|old| new.as_ref().is_none_or(|new| new.pod.uid != old.pod.uid));
            changes.pods.extend(gone.map(|old| (old, false)));
            changes.pods.extend(new.clone().map(|new| (new, true)));
        }
        self.pods.extend(new.map(|new| (key.clone(), new)));
    }
}

/// Returns the change, if it is one.
fn flip<T: Ord + Clone>(set: &mut BTreeSet<T>, item: &T, present: bool) -> Option<(T, bool)> {
    let changed = if present { set.insert(item.clone()) } else { set.remove(item) };
    changed.then(|| (item.clone(), present))
}
