//! Which free address a claim gets.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::PublicIPClaim;
use lodestone_api::Reason;
use lodestone_api::address::IpFamily;

use super::{Cause, class, limits};
use crate::index::{ClaimExt, Index, PublicIPExt};

/// Whether `class` could hand out `ip`, as an Available PublicIP or from its ranges.
pub fn is_free(index: &Index, class: &str, ip: IpAddr) -> bool {
    let free = match index.public_ips.get(&ip) {
        Some(public_ip) => {
            public_ip.is_available()
                && public_ip.spec.class_name == class
                && index.is_confirmed(ip, public_ip)
        }
        None => !index.taken.contains(ip) && index.pools[class].usable.contains(ip),
    };
    free && !index.is_used_elsewhere(ip)
}

/// The other claims that name `ip` or have chosen it.
pub fn rivals<'a>(
    index: &'a Index,
    claim: &'a PublicIPClaim,
    ip: IpAddr,
) -> impl Iterator<Item = &'a PublicIPClaim> {
    let all = index.claims_by_address.get(&ip).map(|key| &index.claims[key]);
    all.filter(|other| other.metadata.uid != claim.metadata.uid)
}

/// Takes an Available PublicIP first, then the lowest address that has not been freed lately, and
/// last the one that was freed longest ago.
pub fn choose(
    index: &Index,
    claim: &PublicIPClaim,
    class: &str,
    family: IpFamily,
) -> Result<IpAddr, Cause> {
    let usable = &index.pools[class].usable;
    let freed: Vec<_> = class::recently_freed(&index.classes[class]).collect();
    let is_freed: BTreeSet<_> = freed.iter().collect();
    let is_spoken_for = |ip| {
        rivals(index, claim, ip).any(|other| {
            other.chosen().any(|chosen| chosen == ip) || limits::earmarks(index, other, class, ip)
        })
    };
    (index.available_by_class.get(class).copied())
        .chain(usable.without(&index.taken_or_chosen, family).filter(|ip| !is_freed.contains(ip)))
        .chain(freed.iter().copied())
        .find(|ip| IpFamily::of(*ip) == family && is_free(index, class, *ip) && !is_spoken_for(*ip))
        .ok_or_else(|| {
            let message = format!(
                "Class {class} has no free {family} address. The claim binds when one is freed, or \
                 when an admin adds addresses."
            );
            Cause::new(Reason::Exhausted, message)
        })
}
