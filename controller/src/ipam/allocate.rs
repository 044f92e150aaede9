//! Chooses the free address that a claim gets.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::address::IpFamily;
use lodestone_api::{PublicIPClaim, Reason};

use super::index::AllocationIndex;
use super::{classes, limits};
use crate::cache::Cache;
use crate::cause::Cause;
use crate::view::{ClaimExt, PublicIPExt};

/// Ends the search in a large range on which some host answers for everything.
const MAX_SKIPPED: usize = 1024;

/// Whether `class` could hand out `ip`, as an Available PublicIP or from its ranges.
pub fn is_free(cache: &Cache, class: &str, ip: IpAddr) -> bool {
    let free = match cache.inventory.public_ips.get(&ip) {
        Some(public_ip) => {
            public_ip.is_available()
                && public_ip.spec.class_name == class
                && cache.inventory.is_confirmed(ip, public_ip)
        }
        None => {
            !cache.inventory.taken.contains(ip) && cache.inventory.pools[class].usable.contains(ip)
        }
    };
    free && !cache.is_used_elsewhere(ip) && !cache.conflicts.rivals.contains_key(&ip)
}

/// The addresses in the class's ranges that other hosts have, and that have no PublicIP.
pub fn skipped(cache: &Cache, class: &str) -> impl Iterator<Item = IpAddr> {
    let usable = &cache.inventory.pools[class].usable;
    let rivals = cache.conflicts.rivals.keys().copied();
    rivals.filter(|ip| usable.contains(*ip) && !cache.inventory.taken.contains(*ip))
}

/// The other claims that name `ip` or have chosen it.
pub fn rivals<'a>(
    cache: &'a Cache,
    claim: &'a PublicIPClaim,
    ip: IpAddr,
) -> impl Iterator<Item = &'a PublicIPClaim> {
    let all = cache.inventory.claims_by_address.get(&ip).map(|key| &cache.inventory.claims[key]);
    all.filter(|other| other.metadata.uid != claim.metadata.uid)
}

/// Takes an Available PublicIP first, then the lowest address that has not been freed lately, and
/// last the one that was freed longest ago.
pub fn choose(
    cache: &Cache,
    allocations: &AllocationIndex,
    claim: &PublicIPClaim,
    class: &str,
    family: IpFamily,
) -> Result<IpAddr, Cause> {
    let usable = &cache.inventory.pools[class].usable;
    if skipped(cache, class).nth(MAX_SKIPPED).is_some() {
        let message = format!(
            "Other hosts answer for more than {MAX_SKIPPED} addresses of class {class}. Ask an \
             admin to correct its ranges, or to list those addresses in exclude."
        );
        return Err(Cause::new(Reason::Conflict, message));
    }
    let freed: Vec<_> = classes::recently_freed(&cache.inventory.classes[class]).collect();
    let is_freed: BTreeSet<_> = freed.iter().collect();
    let is_wanted_by_another = |ip| {
        rivals(cache, claim, ip).any(|other| {
            other.chosen().any(|chosen| chosen == ip) || limits::holds_back(cache, other, class, ip)
        })
    };
    (allocations.available_by_class.get(class).copied())
        .chain(
            usable
                .without(&allocations.taken_or_chosen, family)
                .filter(|ip| !is_freed.contains(ip)),
        )
        .chain(freed.iter().copied())
        .find(|ip| {
            IpFamily::of(*ip) == family && is_free(cache, class, *ip) && !is_wanted_by_another(*ip)
        })
        .ok_or_else(|| {
            let message = format!(
                "Class {class} has no free {family} address. The claim binds when one is freed, or \
                 when an admin adds addresses."
            );
            Cause::new(Reason::Exhausted, message)
        })
}
