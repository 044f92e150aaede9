//! Releases a PublicIP whose claim is gone, and deletes it if its reclaim policy says so.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use lodestone_api::address::IpFamily;
use lodestone_api::{PublicIP, PublicIPClaim, ReclaimPolicy};

use super::bind::{ALLOCATED_FOR, AUTO_CLAIMED};
use super::classes;
use crate::audit;
use crate::cache::Cache;
use crate::object::{Kind, MetaExt};
use crate::view::{ClaimExt, PublicIPExt};
use crate::write::{Absence, Write};

/// Whether the PublicIP has been deleted, no claim needs it, and only our finalizer keeps it.
pub fn is_leaving(cache: &Cache, ip: IpAddr, public_ip: &PublicIP) -> bool {
    public_ip.metadata.is_terminating()
        && public_ip.metadata.is_protected()
        && cache.inventory.claim_of(public_ip).is_none_or(|claim| is_surplus(claim, ip, public_ip))
}

/// Whether the PublicIP was created for a claim that will never name it. No tenant was ever told of
/// such an address, so it can be deleted.
fn is_surplus(claim: &PublicIPClaim, ip: IpAddr, public_ip: &PublicIP) -> bool {
    let named = claim.named().find(|named| IpFamily::of(*named) == IpFamily::of(ip));
    public_ip.metadata.annotation(ALLOCATED_FOR) == claim.metadata.uid.as_deref()
        && named.map_or(claim.metadata.is_terminating(), |named| named != ip)
}

/// If the cache lacks the claim that the PublicIP is bound to, returns the precondition that the
/// API server lacks it too.
fn missing_claim(cache: &Cache, public_ip: &PublicIP) -> Option<Absence> {
    Absence::of_claim(
        public_ip.binding().filter(|_| cache.inventory.claim_of(public_ip).is_none())?,
    )
}

/// Whether the class lists the address in `recentlyFreed`, or `None` if the class is gone.
fn is_listed_as_freed(cache: &Cache, ip: IpAddr, public_ip: &PublicIP) -> Option<bool> {
    let class = cache.inventory.classes.get(&public_ip.spec.class_name)?;
    Some(classes::recently_freed(class).any(|freed| freed == ip))
}

pub fn remove_finalizer(cache: &Cache, ip: IpAddr, public_ip: &PublicIP) -> Option<Write> {
    if is_listed_as_freed(cache, ip, public_ip) == Some(false) {
        return None;
    }
    let write = Write::unprotect(Kind::PublicIP, &public_ip.metadata)?;
    Some(
        write
            .provided(missing_claim(cache, public_ip))
            .recording([audit::record("free", &public_ip.spec)]),
    )
}

pub fn step(cache: &Cache, ip: IpAddr, public_ip: &PublicIP, now: Timestamp) -> Option<Write> {
    let meta = &public_ip.metadata;
    let delete = || {
        // If the class still lists the address from an earlier release, that entry must go first.
        // Otherwise the address would keep its old place in the order of reuse.
        let is_due =
            !meta.is_terminating() && is_listed_as_freed(cache, ip, public_ip) != Some(true);
        is_due.then(|| Write::delete(Kind::PublicIP, meta))
    };
    match cache.inventory.claim_of(public_ip) {
        Some(claim) if is_surplus(claim, ip, public_ip) => delete(),
        Some(claim) if meta.annotation(AUTO_CLAIMED).is_some() && claim.auto_owner().is_none() => {
            Some(keep(cache, public_ip))
        }
        Some(claim) if claim.metadata.is_terminating() && claim.attachments().is_empty() => {
            // The detachment is written first, so that its audit record still names the claim.
            let is_detached = public_ip.status.iter().all(|status| status.associated_to.is_empty());
            release(cache, public_ip, now).filter(|_| is_detached)
        }
        Some(_) => None,
        // The claim is gone without a release, so someone removed its finalizer.
        None if public_ip.was_seen_bound() => release(cache, public_ip, now),
        None if public_ip.is_released()
            && public_ip.spec.reclaim_policy == ReclaimPolicy::Delete =>
        {
            delete()
        }
        None => None,
    }
}

/// Gives the PublicIP its class's reclaim policy, once its automatic claim has become an ordinary
/// one.
fn keep(cache: &Cache, public_ip: &PublicIP) -> Write {
    let class = cache.inventory.classes.get(&public_ip.spec.class_name);
    Write::edit(Kind::PublicIP, public_ip, |new| {
        new.metadata.annotations.get_or_insert_default().remove(AUTO_CLAIMED);
        new.spec.reclaim_policy = class.map(|class| class.spec.reclaim_policy).unwrap_or_default();
    })
}

fn release(cache: &Cache, public_ip: &PublicIP, now: Timestamp) -> Option<Write> {
    let mut claim_ref = public_ip.spec.claim_ref.clone()?;
    if claim_ref.reserved {
        (claim_ref.uid, claim_ref.reserved) = (None, false);
    } else {
        claim_ref.released_at = Some(Time(now));
    }
    let write = Write::edit(Kind::PublicIP, public_ip, |new| new.spec.claim_ref = Some(claim_ref));
    Some(
        write
            .provided(missing_claim(cache, public_ip))
            .recording([audit::record("release", &public_ip.spec)]),
    )
}
