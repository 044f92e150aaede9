//! What the controller keeps of an EgressIdentity.

use lodestone_api::EgressIdentity;
use lodestone_api::address::parse_networks;
use lodestone_proto::agent as proto;
use lodestone_proto::limits::{DESTINATIONS_OF_A_NAMESPACE, DESTINATIONS_OF_AN_IDENTITY};
use prost::Message;
use prost::bytes::Bytes;

use super::spec::{FirstError, LabelMatcher};
use crate::object::Key;

pub struct IdentityView {
    pub object: EgressIdentity,
    pub selector: LabelMatcher,
    /// An encoded `proto::Pod` with only the included and excluded destinations, which all the
    /// identity's pods share. An error in either list widens the identity, so that a typo never
    /// lets a pod leave from its node's address.
    destinations: Bytes,
    /// How many networks the two lists have together.
    pub networks: usize,
    /// Older identities have used up the namespace's share of destinations.
    pub is_past_share: bool,
    /// The first error in the spec.
    pub error: Option<String>,
}

impl IdentityView {
    pub fn new(object: EgressIdentity) -> Self {
        let (spec, mut errors) = (&object.spec, FirstError::default());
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

    /// The encoded destinations. They are empty if there are too many, so that the identity applies
    /// everywhere.
    pub fn destinations(&self) -> Bytes {
        if self.excess().is_some() { Bytes::new() } else { self.destinations.clone() }
    }

    /// Describes the limit that the destinations exceed, if any.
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
