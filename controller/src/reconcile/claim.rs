//! Reconciles a claim: protects it with a finalizer, binds it, and writes its status.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::address::{IpFamily, object_name};
use lodestone_api::condition::{ATTACHED, BOUND, READY};
use lodestone_api::{
    BoundAddress, CLAIM_ANNOTATION, ClaimPhase, PublicIPClaim, PublicIPClaimStatus, Reason,
};

use super::conditions::Conditions;
use super::decision::Decision;
use super::ready;
use crate::attachment::{Attachments, attach};
use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::ipam::bind::{self, Step};
use crate::ipam::{AllocationIndex, lifecycle};
use crate::object::{Key, Kind, MetaExt};
use crate::placement::Placements;
use crate::view::{Adoption, ClaimExt};
use crate::write::Write;

pub fn decide(
    cache: &Cache,
    allocations: &AllocationIndex,
    placements: &Placements,
    key: &Key,
    now: Timestamp,
) -> Decision {
    let Some(claim) = cache.inventory.claims.get(key) else { return Decision::default() };
    let meta = &claim.metadata;
    if meta.is_terminating() && claim.attachments().is_empty() {
        return lifecycle::remove_finalizer(cache, claim).into();
    }
    if let Some(write) = Write::protect(Kind::Claim, meta)
        .or_else(|| lifecycle::follow_owner(cache, claim))
        .or_else(|| lifecycle::follow_switch(cache, claim))
    {
        return Some(write).into();
    }
    let step =
        if meta.is_terminating() { Ok(Step::Done) } else { bind::step(cache, allocations, claim) };
    let (refusal, allocating) = match step {
        Ok(Step::Write(write)) => return Some(write).into(),
        Ok(Step::Wait) => return Decision::default(),
        Ok(Step::Stalled(cause)) => (Some(cause), claim.chosen().map(object_name).collect()),
        done => (done.err(), Vec::new()),
    };

    let attachments = attach::resolve(cache, claim);
    let addresses = &attachments.addresses;
    let lost = bind::lost(cache, claim);
    let (phase, bound) = if !lost.is_empty() {
        let message = format!(
            "PublicIP {} was removed or taken away. The claim is given no other address. Ask an \
             admin to create it again, reserved for this claim.",
            list(lost)
        );
        (ClaimPhase::Lost, Err(Cause::new(Reason::Lost, message)))
    } else if let Some(cause) = lost_at_provider(cache, addresses) {
        (ClaimPhase::Lost, Err(cause))
    } else {
        let is_complete = addresses.len() == claim.spec.family.members().len();
        let was_bound = claim.phase() != ClaimPhase::Pending;
        let phase = if is_complete || was_bound { ClaimPhase::Bound } else { ClaimPhase::Pending };
        let has = || Cause::new(Reason::Bound, format!("It has {}.", list(addresses)));
        (phase, refusal.map_or_else(|| Ok(has()), Err))
    };
    let attached = attached(claim, &attachments);
    let ready = bound.clone().and(attached.clone()).and_then(|_| {
        match cache.inventory.foreign_class(addresses) {
            Some(class) => ready::by_backend(cache, claim, class, &attachments),
            None => ready::by_agents(placements, &attachments),
        }
    });

    let conditions = Conditions {
        old: claim.status.as_ref().map_or(&[], |status| &status.conditions),
        generation: meta.generation,
        now,
    };
    let statuses = addresses.iter().flat_map(|ip| &cache.inventory.public_ips[ip].status);
    let nodes: BTreeSet<_> = statuses.flat_map(|status| &status.nodes).collect();
    let bound_address = |&ip| BoundAddress {
        name: object_name(ip),
        address: ip.to_string(),
        family: IpFamily::of(ip),
    };
    let status = PublicIPClaimStatus {
        phase,
        public_ips: addresses.iter().map(bound_address).collect(),
        allocating,
        switched_to: lifecycle::switched_to(cache, claim).cloned(),
        attached_to: attachments.attached.iter().map(|workload| workload.attachment()).collect(),
        nodes: nodes.into_iter().cloned().collect(),
        conditions: [(BOUND, &bound), (ATTACHED, &attached), (READY, &ready)]
            .map(|(type_, state)| conditions.make(type_, state))
            .into(),
    };
    let conflict = ready.err().filter(|cause| cause.reason == Reason::Conflict);
    Decision {
        write: Write::status(Kind::Claim, meta, claim.status.as_ref(), &status),
        warnings: [bound.err(), shortage(placements, addresses), conflict]
            .into_iter()
            .flatten()
            .collect(),
        hint: attached.ok().filter(|_| meta.is_terminating()),
    }
}

fn shortage(placements: &Placements, addresses: &[IpAddr]) -> Option<Cause> {
    addresses.iter().find_map(|ip| placements.plans.get(ip)?.serving.as_ref()?.shortage.clone())
}

fn attached(claim: &PublicIPClaim, attachments: &Attachments) -> Result<Cause, Cause> {
    if attachments.attached.is_empty() {
        let name = Key::of(&claim.metadata).name;
        return Err(match attachments.refused.first() {
            Some((workload, cause)) => {
                Cause::new(cause.reason, format!("{workload}: {}", cause.message))
            }
            None => Cause::new(
                Reason::Unattached,
                format!(
                    "Nothing names it. To use it, annotate a LoadBalancer Service or a pod with \
                     {CLAIM_ANNOTATION}={name}, or name it in an EgressIdentity."
                ),
            ),
        });
    }
    let has = format!("{} has it.", list(&attachments.attached));
    let target = claim.spec.active_target.as_ref();
    let waiting = attachments.displaced.iter().find(|(other, _)| other.is_target_of(claim));
    Ok(if claim.metadata.is_terminating() {
        Cause::new(Reason::InUse, format!("{has} Its deletion waits until nothing does."))
    } else if let Some((_, cause)) = waiting {
        cause.clone()
    } else if let Some(target) =
        target.filter(|t| attachments.attached.iter().all(|workload| !workload.is(t)))
    {
        let target = format!("{} {}", target.kind, target.name);
        let message = format!("{has} The activeTarget, {target}, does not name it or is refused.");
        Cause::new(Reason::TargetMissing, message)
    } else {
        Cause::new(Reason::Attached, has)
    })
}

/// Reports the first of a claim's addresses that its provider no longer has.
fn lost_at_provider(cache: &Cache, addresses: &[IpAddr]) -> Option<Cause> {
    let is_gone = |ip: &&IpAddr| {
        cache.inventory.adoption(**ip, &cache.inventory.public_ips[ip]) == Some(Adoption::Gone)
    };
    let name = object_name(*addresses.iter().find(is_gone)?);
    let message = format!(
        "The provider no longer has the address of PublicIP {name}. The claim is given no other. \
         Ask an admin to recover it there."
    );
    Some(Cause::new(Reason::Lost, message))
}
