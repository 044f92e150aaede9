//! Reconciles a PublicIP: protects it with a finalizer, reclaims it, and writes its status.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::{Association, PublicIP, PublicIPPhase, PublicIPStatus, Reason};

use super::decision::Decision;
use crate::audit;
use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::ipam::reclaim;
use crate::object::{Key, Kind, MetaExt};
use crate::placement::{Placements, Serving};
use crate::view::{Adoption, PublicIPExt};
use crate::write::Write;

pub fn decide(cache: &Cache, placements: &Placements, ip: IpAddr, now: Timestamp) -> Decision {
    let Some(public_ip) = cache.inventory.public_ips.get(&ip) else { return Decision::default() };
    let meta = &public_ip.metadata;
    if reclaim::is_leaving(cache, ip, public_ip) {
        return reclaim::remove_finalizer(cache, ip, public_ip).into();
    }
    let serving = placements.plans.get(&ip).and_then(|plan| plan.serving.as_ref());
    let rival = cache.conflicts.cause(ip).filter(|_| serving.is_none_or(|s| !s.is_switching));
    let problem = lost(cache, ip, public_ip)
        .or_else(|| conflict(cache, ip, public_ip))
        .or(rival.map(|cause| (PublicIPPhase::Conflict, cause)));
    let report = || {
        let status = status(cache, placements, ip, public_ip, problem.as_ref());
        let write = Write::status(Kind::PublicIP, meta, public_ip.status.as_ref(), &status)?;
        Some(write.recording(audit::changes(public_ip, &status)))
    };
    let write = Write::protect(Kind::PublicIP, meta)
        .or_else(|| reclaim::step(cache, ip, public_ip, now))
        .or_else(report);
    Decision { write, warnings: problem.map(|(_, cause)| cause).into_iter().collect(), hint: None }
}

fn lost(cache: &Cache, ip: IpAddr, public_ip: &PublicIP) -> Option<(PublicIPPhase, Cause)> {
    let id = public_ip
        .provider_id()
        .filter(|_| cache.inventory.adoption(ip, public_ip) == Some(Adoption::Gone))?;
    let message = format!(
        "The provider has no {id} with this address. Recover it there, or correct \
         spec.source.providerRef."
    );
    Some((PublicIPPhase::Lost, Cause::new(Reason::Lost, message)))
}

fn conflict(cache: &Cache, ip: IpAddr, public_ip: &PublicIP) -> Option<(PublicIPPhase, Cause)> {
    let is_pinned = cache.inventory.pinning_class(&[ip]).is_some();
    let is_granted = |key: &&Key| {
        let service = &cache.workloads.services[key];
        (is_pinned || service.is_switching)
            && service.claim().is_some_and(|claim| public_ip.claim_key() == Some(claim))
    };
    let services: Vec<_> = cache
        .workloads
        .services_by_foreign_address
        .get(&ip)
        .filter(|key| !is_granted(key))
        .collect();
    // kube-vip adds a served address to a node's link, which is then no conflict.
    let is_on_a_link = is_pinned
        && cache.inventory.claim_of(public_ip).is_some_and(|claim| !claim.attachments().is_empty());
    let message = if !services.is_empty() {
        format!(
            "Service {} has this address, and no claim granted it. Take it out of that Service's \
             status or externalIPs, or out of the other allocator's pool.",
            list(services)
        )
    } else if cache.networks.infrastructure.contains(ip) && !is_on_a_link {
        "A node, a gateway or the segment itself uses this address. Renumber that, or delete this \
         PublicIP."
            .into()
    } else if cache.networks.cluster_ranges.contains(ip) {
        "This address is in the cluster's own networks of pods and Services. Delete this PublicIP, \
         or correct the chart's internalNetworks."
            .into()
    } else {
        return None;
    };
    Some((PublicIPPhase::Conflict, Cause::new(Reason::Conflict, message)))
}

fn status(
    cache: &Cache,
    placements: &Placements,
    ip: IpAddr,
    public_ip: &PublicIP,
    problem: Option<&(PublicIPPhase, Cause)>,
) -> PublicIPStatus {
    let claim = public_ip.claim_key().unwrap_or_default();
    let is_bound = cache.inventory.claim_of(public_ip).is_some();
    let (phase, message) = if let Some((phase, cause)) = problem {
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
    } else if !cache.inventory.is_confirmed(ip, public_ip) && public_ip.spec.claim_ref.is_none() {
        let waits = "No claim gets it until the class's provider confirms spec.source.providerRef.";
        (PublicIPPhase::Available, Some(waits.into()))
    } else {
        let reserved = format!("It is reserved for claim {claim}.");
        (PublicIPPhase::Available, public_ip.spec.claim_ref.as_ref().map(|_| reserved))
    };
    let serving = placements.plans.get(&ip).and_then(|plan| plan.serving.as_ref());
    let elected = serving.and_then(|serving| serving.elected.as_ref());
    let association = |kind, name: &String| Association {
        kind,
        namespace: claim.namespace.clone(),
        name: name.clone(),
    };
    let associated_to = match cache
        .inventory
        .claim_of(public_ip)
        .filter(|_| cache.inventory.is_foreign(&public_ip.spec.class_name))
    {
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
        rival_mac: cache.conflicts.rivals.get(&ip).filter(|_| problem.is_some()).cloned(),
        associated_to,
        nodes: serving.into_iter().flat_map(Serving::attracting).cloned().collect(),
        failover: elected.map(|elected| elected.failover.clone()),
        port_blocks: serving.and_then(|serving| serving.blocks.clone()),
        binding: public_ip.binding_mark().filter(|_| is_bound),
    }
}
