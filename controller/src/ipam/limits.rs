//! Limits how many addresses a namespace may have. Addresses that it left Released still count.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::address::IpFamily;
use lodestone_api::{CLAIM_QUOTA, PublicIPClaim, Reason};

use super::index::AllocationIndex;
use crate::cache::Cache;
use crate::cause::Cause;
use crate::object::Key;
use crate::view::ClaimExt;

/// Where no limit or quota applies, this many Released addresses stop a namespace's claims.
pub const DEFAULT_RELEASED_LIMIT: usize = 16;

const FIX: &str = "Ask an admin to reclaim the Released ones, or to raise the limit.";

/// Whether `claim` may have one more address of `family` from `class`.
pub fn check(
    cache: &Cache,
    allocations: &AllocationIndex,
    claim: &PublicIPClaim,
    class: &str,
    family: IpFamily,
) -> Result<(), Cause> {
    let key = Key::of(&claim.metadata);
    let namespace = &key.namespace;
    let quota = allocations.quotas.range(Key::all_in(namespace)).map(|(_, hard)| *hard).min();
    let limit = class_limit(cache, class, family);
    let choosing =
        allocations.choosing.range(Key::all_in(namespace)).filter(|other| **other != key);
    let choosing = choosing.map(|other| &cache.inventory.claims[other]);

    if let Some(quota) = quota {
        let referred = cache.inventory.addresses_by_claim.range(Key::all_in(namespace));
        let mut uids: BTreeSet<_> = referred
            .filter_map(|ip| cache.inventory.public_ips[ip].spec.claim_ref.as_ref()?.uid.as_ref())
            .filter(|uid| Some(*uid) != claim.metadata.uid.as_ref())
            .collect();
        uids.extend(choosing.clone().filter_map(|other| other.metadata.uid.as_ref()));
        if uids.len() >= quota {
            let message = format!(
                "The namespace has used its quota of {quota} for {CLAIM_QUOTA}, counting deleted \
                 claims that left Released addresses. {FIX}"
            );
            return Err(Cause::new(Reason::QuotaExceeded, message));
        }
    }
    if let Some(limit) = limit {
        let chosen = choosing.flat_map(|other| other.chosen());
        if count(cache, namespace, class, family, chosen) >= limit {
            let message = format!(
                "The namespace has the {limit} {family} addresses that class {class} allows it, \
                 counting those that it left Released. {FIX}"
            );
            return Err(Cause::new(Reason::LimitExceeded, message));
        }
    }
    let released = allocations.released_by_namespace.get(namespace);
    let released = released.filter(|ip| is_of(cache, **ip, class, family));
    if quota.or(limit).is_none() && released.count() >= DEFAULT_RELEASED_LIMIT {
        let message = format!(
            "The namespace has left {DEFAULT_RELEASED_LIMIT} or more {family} addresses of class \
             {class} Released. Ask an admin to reclaim them, or to set perNamespaceLimit."
        );
        return Err(Cause::new(Reason::TooManyReleased, message));
    }
    Ok(())
}

/// Whether `ip` is kept from other claims because `claim` names it, as a restored or Lost claim
/// does. A namespace can hold back no more addresses by naming them than it could claim.
pub fn holds_back(cache: &Cache, claim: &PublicIPClaim, class: &str, ip: IpAddr) -> bool {
    let (namespace, family) = (Key::of(&claim.metadata).namespace, IpFamily::of(ip));
    let within = |limit| {
        let named =
            cache.inventory.claims.range(Key::all_in(&namespace)).flat_map(|(_, c)| c.named());
        count(cache, &namespace, class, family, named) <= limit
    };
    claim.had(ip)
        || cache.inventory.may_claim(&namespace, class)
            && class_limit(cache, class, family).is_none_or(within)
}

fn class_limit(cache: &Cache, class: &str, family: IpFamily) -> Option<usize> {
    let limits = cache.inventory.classes.get(class)?.spec.per_namespace_limit.as_ref()?;
    let limit = if family == IpFamily::IPv4 { limits.ipv4 } else { limits.ipv6 };
    limit.map(|limit| limit as usize)
}

/// Counts the addresses that the namespace has bound or left Released, together with `more`.
fn count(
    cache: &Cache,
    namespace: &str,
    class: &str,
    family: IpFamily,
    more: impl Iterator<Item = IpAddr>,
) -> usize {
    let referred = cache.inventory.addresses_by_claim.range(Key::all_in(namespace)).copied();
    let had = referred.filter(|ip| {
        cache.inventory.public_ips[ip]
            .spec
            .claim_ref
            .as_ref()
            .is_some_and(|claim| claim.uid.is_some())
    });
    had.chain(more).filter(|ip| is_of(cache, *ip, class, family)).collect::<BTreeSet<_>>().len()
}

fn is_of(cache: &Cache, ip: IpAddr, class: &str, family: IpFamily) -> bool {
    IpFamily::of(ip) == family
        && match cache.inventory.public_ips.get(&ip) {
            Some(public_ip) => public_ip.spec.class_name == class,
            None => cache.inventory.pools.get(class).is_some_and(|pool| pool.usable.contains(ip)),
        }
}
