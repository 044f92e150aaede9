//! A class's parsed spec, and the addresses that it may hand out.

use std::collections::BTreeMap;
use std::net::IpAddr;

use lodestone_api::PublicIPClass;

use super::bgp::ClassBgp;
use super::spec::{FirstError, LabelMatcher};
use crate::collections::AddressSet;

pub struct Pool {
    /// The class's `addresses` without its `exclude`.
    pub ranges: AddressSet,
    /// The part of `ranges` that belongs neither to an older class nor to the cluster itself.
    pub usable: AddressSet,
    /// The older classes that have part of `ranges`.
    pub overlaps: Vec<String>,
    /// The first error in the spec.
    pub error: Option<String>,
    pub namespaces: LabelMatcher,
    pub auto_claim_namespaces: LabelMatcher,
    pub nodes: LabelMatcher,
    /// The addresses outside the cluster that hand-written EndpointSlices may name.
    pub external_endpoints: AddressSet,
    pub gateways: Vec<IpAddr>,
    pub bgp: Option<ClassBgp>,
}

pub fn pools(
    classes: &BTreeMap<String, PublicIPClass>,
    cluster_addresses: [&AddressSet; 2],
) -> BTreeMap<String, Pool> {
    let mut by_age: Vec<_> = classes.iter().collect();
    by_age.sort_by_key(|(_, class)| &class.metadata.creation_timestamp);
    let mut pools = BTreeMap::<String, Pool>::new();
    for (name, class) in by_age {
        let mut pool = Pool::new(class);
        cluster_addresses.iter().for_each(|addresses| pool.usable.subtract(addresses));
        pool.gateways.iter().for_each(|gateway| pool.usable.set(*gateway, false));
        for (older_name, older) in &pools {
            if pool.ranges.overlaps(&older.ranges) {
                pool.usable.subtract(&older.ranges);
                pool.overlaps.push(older_name.clone());
            }
        }
        pools.insert(name.clone(), pool);
    }
    pools
}

impl Pool {
    fn new(class: &PublicIPClass) -> Self {
        let (spec, mut errors) = (&class.spec, FirstError(None));
        let mut ranges = errors.ranges("parameters.addresses", &spec.parameters.addresses);
        ranges.subtract(&errors.ranges("parameters.exclude", &spec.parameters.exclude));
        if spec.parameters.bgp.is_some() && !spec.parameters.external_endpoints.is_empty() {
            let why = "one node must serve them, so they cannot go with parameters.bgp";
            errors.note("parameters.externalEndpoints", Err::<(), _>(why));
        }
        Self {
            usable: ranges.clone(),
            ranges,
            overlaps: Vec::new(),
            namespaces: errors.selector("namespaceSelector", &spec.namespace_selector),
            auto_claim_namespaces: spec.auto_claim.as_ref().map_or(LabelMatcher(None), |auto| {
                errors.selector("autoClaim.namespaceSelector", &auto.namespace_selector)
            }),
            nodes: errors.selector("parameters.nodeSelector", &spec.parameters.node_selector),
            external_endpoints: errors
                .ranges("parameters.externalEndpoints", &spec.parameters.external_endpoints),
            gateways: (spec.parameters.l2.iter().flat_map(|l2| &l2.gateways))
                .filter_map(|text| errors.note("parameters.l2.gateways", text.trim().parse()))
                .collect(),
            bgp: spec.parameters.bgp.as_ref().map(|bgp| ClassBgp::new(bgp, &mut errors)),
            error: errors.0,
        }
    }
}
