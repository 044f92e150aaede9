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

/// It has been deleted, and no claim needs it.
pub fn is_leaving(cache: &Cache, ip: IpAddr, public_ip: &PublicIP) -> bool {
    public_ip.metadata.is_terminating()
        && public_ip.metadata.is_protected()
        && cache.inventory.claim_of(public_ip).is_none_or(|claim| is_surplus(claim, ip, public_ip))
}

/// It was created for a claim that will never name it, so no one was ever told of it.
fn is_surplus(claim: &PublicIPClaim, ip: IpAddr, public_ip: &PublicIP) -> bool {
    let named = claim.named().find(|named| IpFamily::of(*named) == IpFamily::of(ip));
    public_ip.metadata.annotation(ALLOCATED_FOR) == claim.metadata.uid.as_deref()
        && named.map_or(claim.metadata.is_terminating(), |named| named != ip)
}

/// Asks after the claim that the PublicIP is bound to, when the index does not have it.
fn missing_claim(cache: &Cache, public_ip: &PublicIP) -> Option<Absence> {
    Absence::of_claim(
        public_ip.binding().filter(|_| cache.inventory.claim_of(public_ip).is_none())?,
    )
}

/// `None` if its class is gone.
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
        // The class must first forget that it was freed before, or it would keep that old place.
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
            // The detachment is recorded first, while there is a claim to name.
            let is_detached = public_ip.status.iter().all(|status| status.associated_to.is_empty());
            release(cache, public_ip, now).filter(|_| is_detached)
        }
        Some(_) => None,
        // Someone removed the claim's finalizer.
        None if public_ip.was_seen_bound() => release(cache, public_ip, now),
        None if public_ip.is_released()
            && public_ip.spec.reclaim_policy == ReclaimPolicy::Delete =>
        {
            delete()
        }
        None => None,
    }
}

/// Gives the address of a promoted claim the policy that it would have had from the start.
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
