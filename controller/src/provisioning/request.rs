//! What the controller sends to a class's provisioner.

use lodestone_api::address::parse_ranges;
use lodestone_proto::provisioner::{Class, Range};
use serde_json::json;

use crate::cache::Cache;
use crate::collections::AddressSet;

/// Everything that one class's provisioner is told.
#[derive(Clone, Debug, PartialEq)]
pub struct ClassRequest {
    pub provisioner: String,
    pub class_uid: Option<String>,
    pub class: Class,
    /// The class's spec has an error, so its ranges may lack addresses that the backend must keep
    /// serving.
    pub is_faulty: bool,
    pub provider_ids: Vec<String>,
}

pub fn for_class(cache: &Cache, name: &str) -> Option<ClassRequest> {
    let class = cache.inventory.classes.get(name).filter(|class| !class.is_ours())?;
    let pool = &cache.inventory.pools[name];
    let mut pinnable = pool.ranges.clone();
    pool.overlaps.iter().for_each(|older| pinnable.subtract(&cache.inventory.pools[older].ranges));
    // Every PublicIP is taken out and the class's own are put back below, so the backend cannot
    // assign an address that was switched to another class.
    let known = pool.ranges.ranges().flat_map(|range| cache.inventory.public_ips.range(range));
    known.for_each(|(ip, _)| pinnable.set(*ip, false));

    let entries = class.spec.parameters.addresses.iter();
    let mut ranges: Vec<_> = entries.flat_map(|entry| parse_ranges(entry)).flatten().collect();
    let mut written = AddressSet::default();
    ranges.iter().for_each(|range| written.insert(range.clone()));
    let members = || cache.inventory.addresses_by_class.get(name);
    for &ip in members().chain(cache.inventory.switching_by_class.get(name)) {
        pinnable.set(ip, true);
        ranges.extend((!written.contains(ip)).then_some(ip..=ip));
        written.set(ip, true);
    }
    let ranges =
        ranges.iter().map(|r| Range { first: r.start().to_string(), last: r.end().to_string() });
    Some(ClassRequest {
        provisioner: class.spec.provisioner.clone(),
        class_uid: class.metadata.uid.clone(),
        class: Class {
            name: name.into(),
            parameters: json!(class.spec.parameters).to_string(),
            cidrs: pinnable.cidrs(),
            ranges: ranges.collect(),
        },
        is_faulty: pool.error.is_some(),
        provider_ids: members()
            .filter_map(|ip| cache.inventory.public_ips[ip].provider_id().cloned())
            .collect(),
    })
}
