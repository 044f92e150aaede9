//! EgressIdentities, and which of them each pod has.

use std::collections::BTreeSet;

use lodestone_api::EgressIdentity;
use lodestone_api::address::parse_networks;
use lodestone_proto::agent as proto;
use lodestone_proto::limits::{DESTINATIONS_OF_A_NAMESPACE, DESTINATIONS_OF_AN_IDENTITY};
use prost::Message;
use prost::bytes::Bytes;

use super::pool::{Errors, Match};
use super::update::replace;
use super::{Affected, Index, Pod};
use crate::object::Key;

pub struct Identity {
    pub object: EgressIdentity,
    pub selector: Match,
    /// An encoded `Pod` that has only the two lists, and that all its pods share. A mistake widens
    /// them, so that no pod leaves as its node over a typo.
    destinations: Bytes,
    /// How many networks those have.
    networks: usize,
    /// Older identities have used up the namespace's share of destinations.
    is_past_share: bool,
    /// The first mistake in the spec.
    pub error: Option<String>,
}

impl Identity {
    pub fn new(object: EgressIdentity) -> Self {
        let (spec, mut errors) = (&object.spec, Errors::default());
        let selector = errors.selector("podSelector", &Some(spec.pod_selector.clone()));
        let mut networks = |field, entries: &[String]| -> Vec<_> {
            let all = entries.iter().flat_map(|entry| parse_networks(entry));
            let all = all.take(DESTINATIONS_OF_AN_IDENTITY + 1);
            all.map(|network| Some(errors.note(field, network)?.to_string())).collect()
        };
        let included = networks("destinations", &spec.destinations);
        let excluded = networks("excludedDestinations", &spec.excluded_destinations);
        let networks = included.len() + excluded.len();
        let lists = proto::Pod {
            destinations: included.into_iter().collect::<Option<_>>().unwrap_or_default(),
            excluded_destinations: excluded.into_iter().flatten().collect(),
            ..proto::Pod::default()
        };
        let destinations = lists.encode_to_vec().into();
        Self { selector, destinations, networks, is_past_share: false, error: errors.0, object }
    }

    /// Empty if there are too many, so that the identity applies everywhere.
    pub fn destinations(&self) -> Bytes {
        if self.excess().is_some() { Bytes::new() } else { self.destinations.clone() }
    }

    /// Which limit its destinations are past.
    pub fn excess(&self) -> Option<String> {
        if self.networks > DESTINATIONS_OF_AN_IDENTITY {
            Some(format!("the {DESTINATIONS_OF_AN_IDENTITY} networks that one identity may have"))
        } else {
            let share =
                || format!("the {DESTINATIONS_OF_A_NAMESPACE} networks that a namespace may have");
            self.is_past_share.then(share)
        }
    }

    pub fn name(&self) -> &str {
        self.object.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn key(&self) -> Key {
        Key::of(&self.object.metadata)
    }

    pub fn claim(&self) -> Key {
        self.key().sibling(self.object.spec.claim_name.trim())
    }
}

/// The EgressIdentities that select one scheduled pod.
#[derive(PartialEq)]
pub struct Selection {
    all: Vec<Key>,
    /// The one that the pod has, and the pod's node. Absent if it names a claim, or can have none.
    pub winner: Option<(Key, String)>,
}

impl Selection {
    /// `identities` are those of the pod's namespace.
    pub fn of<'a>(pod: &Pod, identities: impl Iterator<Item = &'a Identity>) -> Option<Self> {
        let selects =
            |identity: &&Identity| pod.is_scheduled() && identity.selector.matches(&pod.labels);
        let all: Vec<_> = identities.filter(selects).collect();
        let oldest =
            all.iter().min_by_key(|i| (&i.object.metadata.creation_timestamp, i.name()))?;
        let applies = pod.can_have_identity() && pod.claims.is_empty();
        Some(Self {
            winner: applies.then(|| (oldest.key(), pod.node.clone())),
            all: all.into_iter().map(Identity::key).collect(),
        })
    }
}

impl Index {
    /// The EgressIdentity that a pod has.
    pub fn identity_of(&self, pod: &Key) -> Option<&Identity> {
        self.identities.get(&self.selections.get(pod)?.winner.as_ref()?.0)
    }

    pub fn is_selected(&self, pod: &Key) -> bool {
        self.selections.contains_key(pod)
    }

    /// The nodes with a pod that has `identity`.
    pub fn nodes_using(&self, identity: &Key) -> BTreeSet<&String> {
        let on = |node: &str| (identity.clone(), node.to_owned());
        self.pods_by_identity_and_node.keys(on("")..on("~")).map(|(_, node)| node).collect()
    }

    /// New pods there must not start unless the controller has said what they leave as.
    pub fn is_guarded(&self, namespace: &str) -> bool {
        let all = || Key::all_in(namespace);
        namespace != self.settings.namespace
            && (self.claims.range(all()).next().is_some()
                || self.identities.range(all()).next().is_some()
                || self.pods_by_claim.range(all()).next().is_some())
    }

    pub(super) fn set_identity(
        &mut self,
        key: &Key,
        new: Option<Identity>,
        affected: &mut Affected,
    ) {
        fn rules(identity: Option<&Identity>) -> impl PartialEq {
            identity.map(|identity| (&identity.object.spec, &identity.object.metadata.uid))
        }
        let is_past_share = self.identities.get(key).is_some_and(|old| old.is_past_share);
        let old =
            replace(&mut self.identities, key, new.map(|new| Identity { is_past_share, ..new }));
        let (old, new) = (old.as_ref(), self.identities.get(key));
        affected.identities.insert(key.clone());
        if rules(old) == rules(new) {
            return;
        }
        let [before, after] = [old, new].map(|identity| identity.map(Identity::claim));
        affected.claims.extend(before.iter().chain(&after).cloned());
        self.identities_by_claim.relink(key, before, after);
        affected.namespaces.insert(key.namespace.clone());
        affected.pods.extend(self.pods_by_selector.get(key).cloned());
        let pods = self.pods.range(Key::all_in(&key.namespace));
        let pods = pods.filter(|(_, pod)| new.is_some_and(|new| new.selector.matches(&pod.labels)));
        let pods = pods.map(|(pod, _)| pod).chain(self.pods_by_selector.get(key)).cloned();
        BTreeSet::from_iter(pods).iter().for_each(|pod| self.select(pod, affected));
        self.share_destinations(&key.namespace, affected);
    }

    /// The oldest identities have theirs first.
    fn share_destinations(&mut self, namespace: &str, affected: &mut Affected) {
        let mut all = Vec::from_iter(self.identities.range_mut(Key::all_in(namespace)));
        all.retain(|(_, identity)| identity.networks <= DESTINATIONS_OF_AN_IDENTITY);
        all.sort_by_key(|(_, one)| {
            one.object.metadata.creation_timestamp.as_ref().map(|time| time.0)
        });
        let mut left = DESTINATIONS_OF_A_NAMESPACE;
        for (key, identity) in all {
            let rest = left.checked_sub(identity.networks);
            left = rest.unwrap_or(left);
            if std::mem::replace(&mut identity.is_past_share, rest.is_none()) != rest.is_none() {
                affected.identities.insert(key.clone());
                affected.pods.extend(self.pods_by_selector.get(key).cloned());
            }
        }
    }

    pub(super) fn select(&mut self, pod: &Key, affected: &mut Affected) {
        let identities = self.identities.range(Key::all_in(&pod.namespace)).map(|(_, each)| each);
        let new = self.pods.get(pod).and_then(|pod| Selection::of(pod, identities));
        let old = replace(&mut self.selections, pod, new);
        let both = [old.as_ref(), self.selections.get(pod)];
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
                before.iter().chain(&after).filter_map(|(key, _)| self.identities.get(key));
            affected.claims.extend(winners.map(Identity::claim));
            self.pods_by_identity_and_node.relink(pod, before, after);
        }
    }
}
