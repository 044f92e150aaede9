//! A class's `bgp` parameters, parsed.

use std::collections::BTreeSet;

use lodestone_api::address::parts;
use lodestone_api::{Bgp, Community, RouteAttributes};
use lodestone_proto::agent as proto;

use super::spec::{FirstError, LabelMatcher, one_network};

/// The most communities on one route. This many still leave room for routes in an UPDATE message.
const MAX_COMMUNITIES: usize = 128;

pub struct ClassBgp {
    pub peers: LabelMatcher,
    /// The route policy without its name, nodes and peers, which `Speakers::policy` fills in.
    pub policy: proto::RoutePolicy,
}

impl ClassBgp {
    pub(super) fn new(bgp: &Bgp, class_errors: &mut FirstError) -> Self {
        let errors = &mut FirstError(None);
        let mut policy = proto::RoutePolicy {
            filters_sources: bgp.fabric_filters_sources,
            attributes: Some(attributes("parameters.bgp", &bgp.attributes, errors)),
            ..Default::default()
        };
        for aggregate in &bgp.aggregates {
            let field = "parameters.bgp.aggregates";
            let attributes = Some(attributes(field, &aggregate.attributes, errors));
            let prefix =
                errors.note(field, one_network(&aggregate.prefix)).map(|net| net.to_string());
            policy.aggregates.extend(prefix.map(|prefix| proto::Aggregate { prefix, attributes }));
        }
        let peers = errors.selector("parameters.bgp.peerSelector", &bgp.peer_selector);
        // Any error marks the policy faulty, because a missing community could spread routes
        // further than the admin meant.
        policy.is_faulty = errors.0.is_some();
        class_errors.0 = class_errors.0.take().or(errors.0.take());
        Self { peers, policy }
    }
}

fn attributes(
    field: &str,
    given: &RouteAttributes,
    errors: &mut FirstError,
) -> proto::RouteAttributes {
    let field = &format!("{field}.communities");
    let texts = given.communities.iter().flat_map(|entry| parts(entry));
    let communities: BTreeSet<Community> =
        texts.filter_map(|text| errors.note(field, text.parse::<Community>())).collect();
    if communities.len() > MAX_COMMUNITIES {
        errors.note(field, Err::<(), _>(format!("a route can have at most {MAX_COMMUNITIES}")));
    }
    let mut attributes =
        proto::RouteAttributes { local_preference: given.local_pref, ..Default::default() };
    for community in communities {
        match community {
            Community::Standard(number) => attributes.communities.push(number),
            Community::Large(numbers) => attributes.large_communities.extend(numbers),
        }
    }
    attributes
}
