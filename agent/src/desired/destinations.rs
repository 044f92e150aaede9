//! The destinations to which an identity applies. All pods of the identity share one copy.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_netfilter::Addresses;

pub struct Destinations {
    pub applies_by_default: bool,
    /// Whether the identity applies to each network. The longest prefix decides.
    pub rules: BTreeMap<IpNet, bool>,
    /// The same rules, resolved into the set of addresses that the identity applies to.
    pub addresses: Arc<Addresses>,
    digest: u64,
}

/// Compares digests only, as plans compare lists at each turn and a list may have thousands of
/// rules.
impl PartialEq for Destinations {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Destinations {
    /// With nothing `included`, the identity applies to all that is not excluded. An exclusion wins
    /// whatever its prefix length.
    pub fn new(included: Vec<IpNet>, excluded: &Vec<IpNet>) -> Self {
        let excluded = IpNet::aggregate(excluded);
        let is_excluded = |network: &IpNet| {
            let after = excluded.partition_point(|other| other.addr() <= network.addr());
            excluded[..after].last().is_some_and(|other| other.contains(network))
        };
        let rules = included.iter().filter(|net| !is_excluded(net)).map(|net| (*net, true));
        let rules = rules.chain(excluded.iter().map(|network| (*network, false)));
        Self::of_rules(included.is_empty(), rules.collect())
    }

    pub fn of_rules(applies_by_default: bool, rules: BTreeMap<IpNet, bool>) -> Self {
        let mut addresses =
            if applies_by_default { Addresses::all() } else { Addresses::default() };
        // The map's order puts a network before those within it, so longer prefixes override.
        rules.iter().for_each(|(network, applies)| addresses.set(*network, *applies));
        let digest =
            BuildHasherDefault::<DefaultHasher>::default().hash_one((applies_by_default, &rules));
        Self { applies_by_default, rules, addresses: addresses.into(), digest }
    }
}
