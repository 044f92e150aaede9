//! Binds, protects and reports a claim.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::Reason;
use lodestone_api::address::{IpFamily, object_name};
use lodestone_api::condition::{ATTACHED, BOUND, READY};
use lodestone_api::{
    AUTO_CLAIM_LABEL, BoundAddress, CLAIM_ANNOTATION, ClaimPhase, Family, PublicIP, PublicIPClaim,
    PublicIPClaimStatus,
};

use super::attach::{self, Attachments};
use super::fleet::Fleet;
use super::{Cause, Conditions, Decision, backend, bind, list};
use crate::index::{ClaimExt, Index};
use crate::object::{Key, Kind, MetaExt};
use crate::write::{Absence, Write};

pub fn decide(index: &Index, fleet: &Fleet, key: &Key, now: Timestamp) -> Decision {
    let Some(claim) = index.claims.get(key) else { return Decision::default() };
    let meta = &claim.metadata;
    if meta.is_terminating() && claim.attachments().is_empty() {
        return let_go(index, claim).into();
    }
    if let Some(write) = Write::protect(Kind::Claim, meta)
        .or_else(|| follow_owner(index, claim))
        .or_else(|| follow_switch(index, claim))
    {
        return Some(write).into();
    }
    let step = if meta.is_terminating() { Ok(None) } else { bind::step(index, claim) };
    let refusal = match step {
        Ok(Some(write)) => return Some(write).into(),
        done => done.err(),
    };

    let attachments = attach::resolve(index, claim);
    let addresses = &attachments.addresses;
    let lost = bind::lost(index, claim);
    let (phase, bound) = if !lost.is_empty() {
        let message = format!(
            "PublicIP {} was removed or taken away. The claim is given no other address. Ask an \
             admin to create it again, reserved for this claim.",
            list(lost)
        );
        (ClaimPhase::Lost, Err(Cause::new(Reason::Lost, message)))
    } else if let Some(cause) = backend::lost(index, addresses) {
        (ClaimPhase::Lost, Err(cause))
    } else {
        let is_whole = addresses.len() == claim.spec.family.members().len();
        let was_bound = claim.phase() != ClaimPhase::Pending;
        let phase = if is_whole || was_bound { ClaimPhase::Bound } else { ClaimPhase::Pending };
        let has = || Cause::new(Reason::Bound, format!("It has {}.", list(addresses)));
        (phase, refusal.map_or_else(|| Ok(has()), Err))
    };
    let attached = attached(claim, &attachments);
    let ready =
        bound.clone().and(attached.clone()).and_then(|_| match index.foreign_class(addresses) {
            Some(class) => backend::ready(index, claim, class, &attachments),
            None => ready(fleet, &attachments),
        });

    let conditions = Conditions {
        old: claim.status.as_ref().map_or(&[], |status| &status.conditions),
        generation: meta.generation,
        now,
    };
    let statuses = addresses.iter().flat_map(|ip| &index.public_ips[ip].status);
    let nodes: BTreeSet<_> = statuses.flat_map(|status| &status.nodes).collect();
    let bound_address = |&ip| BoundAddress {
        name: object_name(ip),
        address: ip.to_string(),
        family: IpFamily::of(ip),
    };
    let status = PublicIPClaimStatus {
        phase,
        public_ips: addresses.iter().map(bound_address).collect(),
        allocating: Vec::new(),
        switched_to: switched_to(index, claim).cloned(),
        attached_to: attachments.attached.iter().map(|workload| workload.attachment()).collect(),
        nodes: nodes.into_iter().cloned().collect(),
        conditions: [(BOUND, &bound), (ATTACHED, &attached), (READY, &ready)]
            .map(|(type_, state)| conditions.make(type_, state))
            .into(),
    };
    Decision {
        write: Write::status(Kind::Claim, meta, claim.status.as_ref(), &status),
        warnings: bound.err().into_iter().chain(shortage(fleet, addresses)).collect(),
        hint: attached.ok().filter(|_| meta.is_terminating()),
    }
}

fn shortage(fleet: &Fleet, addresses: &[IpAddr]) -> Option<Cause> {
    addresses.iter().find_map(|ip| fleet.plans.get(ip)?.serving.as_ref()?.shortage.clone())
}

/// Lets a deleted claim go once each of its PublicIPs has recorded the release.
fn let_go(index: &Index, claim: &PublicIPClaim) -> Option<Write> {
    let meta = &claim.metadata;
    let referring: Vec<_> = index.referring_to(&Key::of(meta)).collect();
    if referring.iter().any(|(_, public_ip)| claim.holds(public_ip)) {
        return None;
    }
    // A write whose reply was lost may have bound one that the watch has not shown yet.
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

/// The class that all its addresses are in, if that is not the one that it names.
fn switched_to<'a>(index: &'a Index, claim: &PublicIPClaim) -> Option<&'a String> {
    let addresses = bind::addresses(index, claim);
    let mut classes = addresses.iter().map(|ip| &index.public_ips[ip].spec.class_name);
    let class = classes.next()?;
    (class != claim.spec.class_name.as_ref()? && classes.all(|other| other == class))
        .then_some(class)
}

/// The schema allows this only once the status, which tenants cannot write, has the class.
fn follow_switch(index: &Index, claim: &PublicIPClaim) -> Option<Write> {
    let class = claim.status.as_ref()?.switched_to.as_ref()?;
    (switched_to(index, claim) == Some(class))
        .then(|| Write::edit(Kind::Claim, claim, |new| new.spec.class_name = Some(class.clone())))
}

/// An automatic claim is kept once a workload names it. Until then it widens with its Service.
fn follow_owner(index: &Index, claim: &PublicIPClaim) -> Option<Write> {
    let owner = claim.auto_owner()?;
    let key = Key::of(&claim.metadata);
    let mut services = index.services_by_claim.get(&key).map(|service| &index.services[service]);
    let mut others = index.pods_by_claim.get(&key).chain(index.identities_by_claim.get(&key));
    if services.any(|service| service.named_claim.is_some()) || others.next().is_some() {
        return Some(Write::edit(Kind::Claim, claim, |new| {
            new.metadata.labels.get_or_insert_default().remove(AUTO_CLAIM_LABEL);
            new.metadata.owner_references.get_or_insert_default().retain(|other| other != owner);
        }));
    }
    let service = index.services.get(&key.sibling(&owner.name))?;
    let ranges = &index.pools.get(claim.spec.class_name.as_ref()?)?.ranges;
    let mut missing = service.families.iter().filter(|f| !claim.spec.family.members().contains(f));
    missing
        .any(|family| ranges.has_family(*family))
        .then(|| Write::edit(Kind::Claim, claim, |new| new.spec.family = Family::Dual))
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

pub fn ready(fleet: &Fleet, attachments: &Attachments) -> Result<Cause, Cause> {
    let served =
        attachments.addresses.iter().filter_map(|ip| fleet.plans.get(ip)?.serving.as_ref());
    match served.map(|serving| &serving.unready).reduce(|a, b| if a.is_some() { a } else { b }) {
        Some(None) => Ok(serving(attachments)),
        Some(Some(cause)) => Err(cause.clone()),
        None => {
            Err(Cause::new(Reason::NotServed, "Its class is not served by Lodestone's agents."))
        }
    }
}

fn serving(attachments: &Attachments) -> Cause {
    let all = attachments.attached.iter();
    let delegated = list(all.filter(|one| one.service().is_some_and(|s| s.datapath.is_delegated)));
    let message = match delegated.as_str() {
        "" => "A packet sent now is served.".into(),
        names => format!("It is announced. The CNI serves the packets of {names}."),
    };
    Cause::new(Reason::Serving, message)
}
