//! Changes to a claim's own spec and metadata after it is bound: following its Service or its
//! addresses' class, and removing its finalizer.

use std::net::IpAddr;

use lodestone_api::{AUTO_CLAIM_LABEL, Family, PublicIP, PublicIPClaim};

use super::bind;
use crate::cache::Cache;
use crate::object::{Key, Kind};
use crate::view::ClaimExt;
use crate::write::{Absence, Write};

/// Removes a deleted claim's finalizer, once each of its PublicIPs has recorded the release.
pub fn remove_finalizer(cache: &Cache, claim: &PublicIPClaim) -> Option<Write> {
    let meta = &claim.metadata;
    let referring: Vec<_> = cache.inventory.referring_to(&Key::of(meta)).collect();
    if referring.iter().any(|(_, public_ip)| claim.holds(public_ip)) {
        return None;
    }
    // A write whose reply was lost may have bound a PublicIP that the watch has not shown yet. The
    // API server must confirm that none did.
    let is_released = |ip: &IpAddr| {
        let uid = |public_ip: &PublicIP| public_ip.spec.claim_ref.as_ref()?.uid.clone();
        referring.iter().any(|(known, public_ip)| known == ip && uid(public_ip) == meta.uid)
    };
    let unsure = claim.chosen().filter(|ip| !is_released(ip));
    Some(
        Write::unprotect(Kind::Claim, meta)?
            .provided(unsure.filter_map(|ip| Absence::of_binding(ip, meta))),
    )
}

/// The class that all the claim's addresses are in, if that differs from its `spec.className`.
pub fn switched_to<'a>(cache: &'a Cache, claim: &PublicIPClaim) -> Option<&'a String> {
    let addresses = bind::addresses(cache, claim);
    let mut classes = addresses.iter().map(|ip| &cache.inventory.public_ips[ip].spec.class_name);
    let class = classes.next()?;
    (class != claim.spec.class_name.as_ref()? && classes.all(|other| other == class))
        .then_some(class)
}

/// Sets `spec.className` to the class that the addresses were switched to. The schema allows that
/// only once `status.switchedTo`, which tenants cannot write, has the class.
pub fn follow_switch(cache: &Cache, claim: &PublicIPClaim) -> Option<Write> {
    let class = claim.status.as_ref()?.switched_to.as_ref()?;
    (switched_to(cache, claim) == Some(class))
        .then(|| Write::edit(Kind::Claim, claim, |new| new.spec.class_name = Some(class.clone())))
}

/// Makes an automatic claim an ordinary one as soon as a workload names it, so that it outlives its
/// Service. Until then, widens it to `Dual` if its Service gains a family.
pub fn follow_owner(cache: &Cache, claim: &PublicIPClaim) -> Option<Write> {
    let owner = claim.auto_owner()?;
    let key = Key::of(&claim.metadata);
    let mut services = cache
        .workloads
        .services_by_claim
        .get(&key)
        .map(|service| &cache.workloads.services[service]);
    let mut others = cache
        .workloads
        .pods_by_claim
        .get(&key)
        .chain(cache.workloads.identities_by_claim.get(&key));
    if services.any(|service| service.named_claim.is_some()) || others.next().is_some() {
        return Some(Write::edit(Kind::Claim, claim, |new| {
            new.metadata.labels.get_or_insert_default().remove(AUTO_CLAIM_LABEL);
            new.metadata.owner_references.get_or_insert_default().retain(|other| other != owner);
        }));
    }
    let service = cache.workloads.services.get(&key.sibling(&owner.name))?;
    let ranges = &cache.inventory.pools.get(claim.spec.class_name.as_ref()?)?.ranges;
    let mut missing = service.families.iter().filter(|f| !claim.spec.family.members().contains(f));
    missing
        .any(|family| ranges.has_family(*family))
        .then(|| Write::edit(Kind::Claim, claim, |new| new.spec.family = Family::Dual))
}
