//! What a class's spec comes to, beside the other classes and the nodes.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Expression, Selector, SelectorExt};
use lodestone_api::PublicIPClass;
use lodestone_api::address::parse_ranges;

use super::{AddressSet, Announcement, Labels};

pub struct Pool {
    /// `addresses` less `exclude`.
    pub ranges: AddressSet,
    /// `ranges`, less those of older classes and what the network and the cluster use.
    pub usable: AddressSet,
    /// The older classes that have part of `ranges`.
    pub overlaps: Vec<String>,
    /// The first mistake in the spec.
    pub error: Option<String>,
    pub namespaces: Match,
    pub auto_claim_namespaces: Match,
    pub nodes: Match,
    /// What hand-written endpoints may be, outside the cluster.
    pub external_endpoints: AddressSet,
    pub gateways: Vec<IpAddr>,
    pub bgp: Option<Announcement>,
}

/// A label selector, or `None` to match nothing.
pub struct Match(Option<Selector>);

impl Match {
    pub fn is_readable(&self) -> bool {
        self.0.is_some()
    }

    /// A selector that could not be read has none.
    pub fn expressions(&self) -> impl Iterator<Item = Expression> {
        self.0.clone().into_iter().flatten()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}

pub fn pools(
    classes: &BTreeMap<String, PublicIPClass>,
    the_clusters: [&AddressSet; 2],
) -> BTreeMap<String, Pool> {
    let mut by_age: Vec<_> = classes.iter().collect();
    by_age.sort_by_key(|(_, class)| &class.metadata.creation_timestamp);
    let mut pools = BTreeMap::<String, Pool>::new();
    for (name, class) in by_age {
        let mut pool = Pool::new(class);
        the_clusters.iter().for_each(|addresses| pool.usable.subtract(addresses));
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
        let (spec, mut errors) = (&class.spec, Errors(None));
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
            auto_claim_namespaces: spec.auto_claim.as_ref().map_or(Match(None), |auto| {
                errors.selector("autoClaim.namespaceSelector", &auto.namespace_selector)
            }),
            nodes: errors.selector("parameters.nodeSelector", &spec.parameters.node_selector),
            external_endpoints: errors
                .ranges("parameters.externalEndpoints", &spec.parameters.external_endpoints),
            gateways: (spec.parameters.l2.iter().flat_map(|l2| &l2.gateways))
                .filter_map(|text| errors.note("parameters.l2.gateways", text.trim().parse()))
                .collect(),
            bgp: spec.parameters.bgp.as_ref().map(|bgp| Announcement::new(bgp, &mut errors)),
            error: errors.0,
        }
    }
}

/// Reads fields, and keeps the first error.
#[derive(Default)]
pub(super) struct Errors(pub Option<String>);

impl Errors {
    pub fn note<T>(&mut self, field: &str, read: Result<T, impl std::fmt::Display>) -> Option<T> {
        read.map_err(|error| self.0.get_or_insert(format!("spec.{field}: {error}"))).ok()
    }

    fn ranges(&mut self, field: &str, entries: &[String]) -> AddressSet {
        let mut set = AddressSet::default();
        let ranges = entries.iter().flat_map(|entry| parse_ranges(entry));
        ranges.filter_map(|range| self.note(field, range)).for_each(|range| set.insert(range));
        set
    }

    pub fn selector(&mut self, field: &str, selector: &Option<LabelSelector>) -> Match {
        Match(self.note(field, Selector::try_from(selector.clone().unwrap_or_default())))
    }
}
