//! Releases, reclaims and reports a PublicIP.

use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use lodestone_api::Reason;
use lodestone_api::address::IpFamily;
use lodestone_api::{
    Association, PublicIP, PublicIPClaim, PublicIPPhase, PublicIPStatus, ReclaimPolicy,
};

use super::bind::{ALLOCATED_FOR, AUTO_CLAIMED};
use super::fleet::Fleet;
use super::plan::Serving;
use super::{Cause, Decision, audit, class, list};
use crate::index::{ClaimExt, Index, PublicIPExt, Standing};
use crate::object::{Key, Kind, MetaExt};
use crate::write::{Absence, Write};

pub fn decide(index: &Index, fleet: &Fleet, ip: IpAddr, now: Timestamp) -> Decision {
    let Some(public_ip) = index.public_ips.get(&ip) else { return Decision::default() };
    let meta = &public_ip.metadata;
    if is_leaving(index, ip, public_ip) {
        return let_go(index, ip, public_ip).into();
    }
    let trouble = lost(index, ip, public_ip).or_else(|| conflict(index, ip, public_ip));
    let report = || {
        let status = status(index, fleet, ip, public_ip, trouble.as_ref());
        let write = Write::status(Kind::PublicIP, meta, public_ip.status.as_ref(), &status)?;
        Some(write.recording(audit::changes(public_ip, &status)))
    };
    let write = Write::protect(Kind::PublicIP, meta)
        .or_else(|| reclaim(index, ip, public_ip, now))
        .or_else(report);
    Decision { write, warnings: trouble.map(|(_, cause)| cause).into_iter().collect(), hint: None }
}

/// It has been deleted, and no claim needs it.
pub fn is_leaving(index: &Index, ip: IpAddr, public_ip: &PublicIP) -> bool {
    public_ip.metadata.is_terminating()
        && public_ip.metadata.is_protected()
        && index.claim_of(public_ip).is_none_or(|claim| is_surplus(claim, ip, public_ip))
}

/// It was created for a claim that will never name it, so no one was ever told of it.
fn is_surplus(claim: &PublicIPClaim, ip: IpAddr, public_ip: &PublicIP) -> bool {
    let named = claim.named().find(|named| IpFamily::of(*named) == IpFamily::of(ip));
    public_ip.metadata.annotation(ALLOCATED_FOR) == claim.metadata.uid.as_deref()
        && named.map_or(claim.metadata.is_terminating(), |named| named != ip)
}

/// Asks after the claim that the PublicIP is bound to, when the index does not have it.
fn missing_claim(index: &Index, public_ip: &PublicIP) -> Option<Absence> {
    Absence::of_claim(public_ip.binding().filter(|_| index.claim_of(public_ip).is_none())?)
}

/// `None` if its class is gone.
fn is_listed_as_freed(index: &Index, ip: IpAddr, public_ip: &PublicIP) -> Option<bool> {
    let class = index.classes.get(&public_ip.spec.class_name)?;
    Some(class::recently_freed(class).any(|freed| freed == ip))
}

fn let_go(index: &Index, ip: IpAddr, public_ip: &PublicIP) -> Option<Write> {
    if is_listed_as_freed(index, ip, public_ip) == Some(false) {
        return None;
    }
    let write = Write::unprotect(Kind::PublicIP, &public_ip.metadata)?;
    Some(
        write
            .provided(missing_claim(index, public_ip))
            .recording([audit::record("free", &public_ip.spec)]),
    )
}

fn reclaim(index: &Index, ip: IpAddr, public_ip: &PublicIP, now: Timestamp) -> Option<Write> {
    let meta = &public_ip.metadata;
    let delete = || {
        // The class must first forget that it was freed before, or it would keep that old place.
        let is_due =
            !meta.is_terminating() && is_listed_as_freed(index, ip, public_ip) != Some(true);
        is_due.then(|| Write::delete(Kind::PublicIP, meta))
    };
    match index.claim_of(public_ip) {
        Some(claim) if is_surplus(claim, ip, public_ip) => delete(),
        Some(claim) if meta.annotation(AUTO_CLAIMED).is_some() && claim.auto_owner().is_none() => {
            Some(keep(index, public_ip))
        }
        Some(claim) if claim.metadata.is_terminating() && claim.attachments().is_empty() => {
            // The detachment is recorded first, while there is a claim to name.
            let is_detached = public_ip.status.iter().all(|status| status.associated_to.is_empty());
            release(index, public_ip, now).filter(|_| is_detached)
        }
        Some(_) => None,
        // Someone removed the claim's finalizer.
        None if public_ip.was_seen_bound() => release(index, public_ip, now),
        None if public_ip.is_released()
            && public_ip.spec.reclaim_policy == ReclaimPolicy::Delete =>
        {
            delete()
        }
        None => None,
    }
}

/// Gives the address of a promoted claim the policy that it would have had from the start.
fn keep(index: &Index, public_ip: &PublicIP) -> Write {
    let class = index.classes.get(&public_ip.spec.class_name);
    Write::edit(Kind::PublicIP, public_ip, |new| {
        new.metadata.annotations.get_or_insert_default().remove(AUTO_CLAIMED);
        new.spec.reclaim_policy = class.map(|class| class.spec.reclaim_policy).unwrap_or_default();
    })
}

fn release(index: &Index, public_ip: &PublicIP, now: Timestamp) -> Option<Write> {
    let mut claim_ref = public_ip.spec.claim_ref.clone()?;
    if claim_ref.reserved {
        (claim_ref.uid, claim_ref.reserved) = (None, false);
    } else {
        claim_ref.released_at = Some(Time(now));
    }
    let write = Write::edit(Kind::PublicIP, public_ip, |new| new.spec.claim_ref = Some(claim_ref));
    Some(
        write
            .provided(missing_claim(index, public_ip))
            .recording([audit::record("release", &public_ip.spec)]),
    )
}

fn lost(index: &Index, ip: IpAddr, public_ip: &PublicIP) -> Option<(PublicIPPhase, Cause)> {
    let id = public_ip
        .provider_id()
        .filter(|_| index.standing(ip, public_ip) == Some(Standing::Gone))?;
    let message = format!(
        "The provider has no {id} with this address. Recover it there, or correct \
         spec.source.providerRef."
    );
    Some((PublicIPPhase::Lost, Cause::new(Reason::Lost, message)))
}

fn conflict(index: &Index, ip: IpAddr, public_ip: &PublicIP) -> Option<(PublicIPPhase, Cause)> {
    let is_pinned = index.pinning_class(&[ip]).is_some();
    let is_granted = |key: &&Key| {
        let service = &index.services[key];
        (is_pinned || service.is_switching)
            && service.claim().is_some_and(|claim| public_ip.claim_key() == Some(claim))
    };
    let services: Vec<_> =
        index.services_by_foreign_address.get(&ip).filter(|key| !is_granted(key)).collect();
    // kube-vip puts an address on a node's own link.
    let is_on_a_link =
        is_pinned && index.claim_of(public_ip).is_some_and(|claim| !claim.attachments().is_empty());
    let message = if !services.is_empty() {
        format!(
            "Service {} has this address, and no claim granted it. Take it out of that Service's \
             status or externalIPs, or out of the other allocator's pool.",
            list(services)
        )
    } else if index.infrastructure.contains(ip) && !is_on_a_link {
        "A node, a gateway or the segment itself uses this address. Renumber that, or delete this \
         PublicIP."
            .into()
    } else if index.cluster_ranges().contains(ip) {
        "This address is in the cluster's own networks of pods and Services. Delete this PublicIP, \
         or correct the chart's internalNetworks."
            .into()
    } else {
        return None;
    };
    Some((PublicIPPhase::Conflict, Cause::new(Reason::Conflict, message)))
}

fn status(
    index: &Index,
    fleet: &Fleet,
    ip: IpAddr,
    public_ip: &PublicIP,
    trouble: Option<&(PublicIPPhase, Cause)>,
) -> PublicIPStatus {
    let claim = public_ip.claim_key().unwrap_or_default();
    let is_bound = index.claim_of(public_ip).is_some();
    let (phase, message) = if let Some((phase, cause)) = trouble {
        (*phase, Some(cause.message.clone()))
    } else if is_bound {
        let waits = format!("Its deletion waits until claim {claim} is deleted.");
        (PublicIPPhase::Bound, public_ip.metadata.is_terminating().then_some(waits))
    } else if public_ip.is_released() {
        let fix =
            "Remove spec.claimRef to make it Available, or delete it to return it to the range.";
        (PublicIPPhase::Released, Some(format!("Claim {claim} was deleted. {fix}")))
    } else if public_ip.binding().is_some() {
        (PublicIPPhase::Released, Some(format!("It waits for claim {claim} to be restored.")))
    } else if !index.is_confirmed(ip, public_ip) && public_ip.spec.claim_ref.is_none() {
        let waits = "No claim gets it until the class's provider confirms spec.source.providerRef.";
        (PublicIPPhase::Available, Some(waits.into()))
    } else {
        let reserved = format!("It is reserved for claim {claim}.");
        (PublicIPPhase::Available, public_ip.spec.claim_ref.as_ref().map(|_| reserved))
    };
    let serving = fleet.plans.get(&ip).and_then(|plan| plan.serving.as_ref());
    let elected = serving.and_then(|serving| serving.elected.as_ref());
    let association = |kind, name: &String| Association {
        kind,
        namespace: claim.namespace.clone(),
        name: name.clone(),
    };
    let associated_to =
        match index.claim_of(public_ip).filter(|_| index.is_foreign(&public_ip.spec.class_name)) {
            Some(claim) => {
                claim.attachments().iter().map(|had| association(had.kind, &had.name)).collect()
            }
            None => serving
                .iter()
                .flat_map(|serving| &serving.workloads)
                .map(|one| association(one.kind, &one.name))
                .collect(),
        };
    PublicIPStatus {
        phase,
        message,
        associated_to,
        nodes: serving.into_iter().flat_map(Serving::attracting).cloned().collect(),
        failover: elected.map(|elected| elected.failover.clone()),
        port_blocks: serving.and_then(|serving| serving.blocks.clone()),
        binding: public_ip.binding_mark().filter(|_| is_bound),
    }
}
