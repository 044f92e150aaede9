//! Which EgressIdentities select each pod, and which of them the pod has.

use std::collections::{BTreeMap, BTreeSet};

use crate::cache::{Affected, Workloads};
use crate::collections::{Relation, replace};
use crate::object::Key;
use crate::view::{IdentityView, PodView};

/// The EgressIdentities that select one scheduled pod.
#[derive(PartialEq)]
pub struct Selection {
    all: Vec<Key>,
    /// The identity that the pod has, and the pod's node. It is `None` if the pod names a claim of
    /// its own, or can have no identity.
    pub winner: Option<(Key, String)>,
}

impl Selection {
    /// Matches `pod` against the `identities` of its namespace. Returns `None` if none selects it.
    pub fn of<'a>(
        pod: &PodView,
        identities: impl Iterator<Item = &'a IdentityView>,
    ) -> Option<Self> {
        let selects =
            |identity: &&IdentityView| pod.is_scheduled() && identity.selector.matches(&pod.labels);
        let all: Vec<_> = identities.filter(selects).collect();
        let oldest =
            all.iter().min_by_key(|i| (&i.object.metadata.creation_timestamp, i.name()))?;
        let applies = pod.can_have_identity() && pod.claims.is_empty();
        Some(Self {
            winner: applies.then(|| (oldest.key(), pod.node.clone())),
            all: all.into_iter().map(IdentityView::key).collect(),
        })
    }
}

#[derive(Default)]
pub struct Selections {
    /// Has an entry for each pod that some EgressIdentity selects.
    by_pod: BTreeMap<Key, Selection>,
    /// The pods that each EgressIdentity selects.
    pub pods_by_selector: Relation<Key, Key>,
    /// The pods that have each EgressIdentity, by their node.
    pub pods_by_identity_and_node: Relation<(Key, String), Key>,
}

impl Selections {
    /// The EgressIdentity that a pod has.
    pub fn identity_of<'a>(&self, workloads: &'a Workloads, pod: &Key) -> Option<&'a IdentityView> {
        workloads.identities.get(&self.by_pod.get(pod)?.winner.as_ref()?.0)
    }

    pub fn is_selected(&self, pod: &Key) -> bool {
        self.by_pod.contains_key(pod)
    }

    /// The nodes with a pod that has `identity`.
    pub fn nodes_using(&self, identity: &Key) -> BTreeSet<&String> {
        let on = |node: &str| (identity.clone(), node.to_owned());
        self.pods_by_identity_and_node.keys(on("")..on("~")).map(|(_, node)| node).collect()
    }

    /// Selects the pods again after `workloads` has stored a new spec of the identity `key`.
    pub fn follow_identity(&mut self, workloads: &Workloads, key: &Key, affected: &mut Affected) {
        let new = workloads.identities.get(key);
        affected.pods.extend(self.pods_by_selector.get(key).cloned());
        let pods = workloads.pods.range(Key::all_in(&key.namespace));
        let pods = pods.filter(|(_, pod)| new.is_some_and(|new| new.selector.matches(&pod.labels)));
        let pods = pods.map(|(pod, _)| pod).chain(self.pods_by_selector.get(key)).cloned();
        BTreeSet::from_iter(pods).iter().for_each(|pod| self.follow_pod(workloads, pod, affected));
    }

    /// Finds the identities that select `pod`.
    pub fn follow_pod(&mut self, workloads: &Workloads, pod: &Key, affected: &mut Affected) {
        let identities =
            workloads.identities.range(Key::all_in(&pod.namespace)).map(|(_, each)| each);
        let new = workloads.pods.get(pod).and_then(|pod| Selection::of(pod, identities));
        let old = replace(&mut self.by_pod, pod, new);
        let both = [old.as_ref(), self.by_pod.get(pod)];
        if both.iter().all(Option::is_none) {
            return;
        }
        affected.pods.insert(pod.clone());
        let [before, after] = both.map(|each| each.into_iter().flat_map(|s| s.all.iter().cloned()));
        affected.identities.extend(before.clone().chain(after.clone()));
        self.pods_by_selector.relink(pod, before, after);
        let [before, after] = both.map(|selection| selection?.winner.clone());
        if before != after {
            let winners =
                before.iter().chain(&after).filter_map(|(key, _)| workloads.identities.get(key));
            affected.claims.extend(winners.map(IdentityView::claim));
            self.pods_by_identity_and_node.relink(pod, before, after);
        }
    }
}
