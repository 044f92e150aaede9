//! Reconciles a Service: creates its automatic claim, pins it for another backend, and writes its
//! status.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{LoadBalancerIngress, LoadBalancerStatus, ServiceStatus};
use k8s_openapi::jiff::Timestamp;
use lodestone_api::address::IpFamily;
use lodestone_api::condition::{BOUND, SERVICE_ATTACHED, SERVICE_PINNED};
use lodestone_api::{CLAIM_ANNOTATION, PublicIPClaim, Reason};

use super::conditions::Conditions;
use super::decision::Decision;
use crate::attachment::{Workload, attach, contenders, delegated, eligibility, endpoints};
use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::ipam::{auto_claim, bind};
use crate::object::{Key, Kind, MetaExt};
use crate::provisioning::{Pin, PinStep, pin};
use crate::view::{Balancer, ServiceView};
use crate::write::{Role, Write};

/// The addresses that a Service gets from its claim, or why it gets none.
type Grant = Result<Vec<IpAddr>, Cause>;

pub fn decide(cache: &Cache, key: &Key, now: Timestamp) -> Decision {
    let Some(service) = cache.workloads.services.get(key) else { return Decision::default() };
    let leave = || Decision::from(publish(service, None, None, now));
    let refuse = |cause: Cause| Decision {
        write: publish(service, Some(&Err(cause.clone())), None, now),
        warnings: vec![cause],
        hint: None,
    };
    let misplaced =
        || Decision { warnings: misplaced_annotation(service).into_iter().collect(), ..leave() };
    let Some(claim_key) = service.claim() else { return misplaced() };
    let claim = cache.inventory.claims.get(&claim_key);
    let is_for_a_backend = |claim: &PublicIPClaim| {
        claim.spec.class_name.as_ref().is_some_and(|class| cache.inventory.is_foreign(class))
            || cache.inventory.pinning_class(&bind::addresses(cache, claim)).is_some()
    };
    if service.balancer == Balancer::Other
        && !service.is_switching
        && !claim.is_some_and(is_for_a_backend)
    {
        return misplaced();
    }
    if let Some(claim) = claim.filter(|claim| contenders::asks_for(service, claim)) {
        return with_claim(cache, service, claim, now);
    }
    let name = &claim_key.name;
    if service.named_claim.is_some() {
        return refuse(eligibility::not_found(name));
    }
    if service.balancer == Balancer::Any && service.foreign_ingress().next().is_some() {
        return leave();
    }
    let fix = format!("Create a PublicIPClaim, and name it in the annotation {CLAIM_ANNOTATION}.");
    match auto_claim::class_for(cache, service) {
        Err(cause) => refuse(cause),
        // The automatic claim of an earlier Service of this name is about to be deleted.
        Ok(Some(_)) if claim.is_some_and(|claim| claim.auto_owner().is_some()) => leave(),
        Ok(Some(_)) if claim.is_some() => refuse(Cause::new(
            Reason::AutoClaimNameTaken,
            format!("Claim {name} exists, and is not automatic. Name it in {CLAIM_ANNOTATION}."),
        )),
        Ok(Some(class)) => Some(auto_claim::create(cache, service, &claim_key, class)).into(),
        Ok(None) => {
            let cause =
                Cause::new(Reason::NoClaim, format!("Lodestone gives it no address. {fix}"));
            match service.balancer {
                Balancer::Ours => refuse(cause),
                _ => Decision { hint: Some(cause), ..leave() },
            }
        }
    }
}

fn misplaced_annotation(service: &ServiceView) -> Option<Cause> {
    service.named_claim.as_ref().filter(|_| !service.metadata.is_terminating())?;
    Some(if service.balancer == Balancer::None {
        Cause::new(
            Reason::NotALoadBalancer,
            "Its claim is not used. Set spec.type to LoadBalancer.",
        )
    } else {
        eligibility::other_class()
    })
}

fn with_claim(
    cache: &Cache,
    service: &ServiceView,
    claim: &PublicIPClaim,
    now: Timestamp,
) -> Decision {
    let attachments = attach::resolve(cache, claim);
    let grant = attachments.grant(Workload::Service(service));
    if let Some((class, addresses)) =
        cache.inventory.pinning_class(&attachments.addresses).zip(grant.as_ref().ok())
    {
        // If the pin cannot be built, the Service is left as it is. The claim's status says why.
        let pin = pin::marks(cache, claim, class, addresses).ok();
        return pin.and_then(|pin| publish(service, Some(&grant), Some(&pin), now)).into();
    }
    let being_bound = attachments.addresses.is_empty() && claim.condition(BOUND).is_none();
    let mut warnings = match &grant {
        Ok(addresses) if service.datapath.is_delegated => {
            closed_families(service, addresses).collect()
        }
        Ok(addresses) => {
            closed_families(service, addresses).chain(endpoints::warnings(cache, service)).collect()
        }
        Err(_) if being_bound => Vec::new(),
        Err(cause) => vec![cause.clone()],
    };
    warnings.extend(delegated::misspelt_annotation(service));
    Decision { write: publish(service, Some(&grant), None, now), warnings, hint: None }
}

/// Warns of each family that the source ranges close. Many charts write `0.0.0.0/0` alone, which
/// closes IPv6.
fn closed_families(service: &ServiceView, addresses: &[IpAddr]) -> impl Iterator<Item = Cause> {
    let families = addresses.iter().map(|ip| IpFamily::of(*ip));
    families.filter(|family| service.source_ranges(*family).is_some_and(|r| r.is_empty())).map(
        |family| {
            let message =
                format!("Its source ranges admit no {family} client. Add a range of that family.");
            Cause::new(Reason::NoSourceRange, message)
        },
    )
}

/// Returns the next write to the Service's pin or status. If `grant` is `None`, Lodestone does not
/// serve the Service, and only removes what it wrote earlier.
fn publish(
    service: &ServiceView,
    grant: Option<&Grant>,
    pin: Option<&Pin>,
    now: Timestamp,
) -> Option<Write> {
    // During a switch the old pin stays, or the old backend would give the Service another address.
    if service.is_switching && pin.is_none() {
        return None;
    }
    let pinned = match pin::step(service, pin) {
        PinStep::Edit(write) => return Some(write),
        PinStep::Record(state) => state,
    };
    let mode = service.ip_mode();
    let ingress: Vec<_> = match (grant, pin) {
        (Some(Ok(addresses)), None) => addresses.iter().map(|ip| ingress(ip, mode)).collect(),
        // The status is cleared with the pin, because MetalLB serves any address that is still in
        // it.
        (_, None) if service.recorded_pin().is_some() => Vec::new(),
        _ => service.foreign_ingress().cloned().collect(),
    };
    let has = |ips| match list(ips) {
        // `ServiceView::foreign_ingress` reads the addresses back from this message.
        ips if service.datapath.is_delegated && pin.is_none() => {
            Cause::new(Reason::Delegated, format!("It has {ips}. The CNI serves its packets."))
        }
        ips => Cause::new(Reason::Attached, format!("It has {ips}.")),
    };
    let ours = Conditions { old: &service.conditions, generation: None, now };
    let mut conditions = service.conditions.clone();
    ours.set(&mut conditions, SERVICE_ATTACHED, grant.map(|grant| grant.clone().map(has)).as_ref());
    ours.set(&mut conditions, SERVICE_PINNED, pinned.as_ref());
    let status = |ingress: Vec<_>, conditions| ServiceStatus {
        load_balancer: Some(LoadBalancerStatus {
            ingress: Some(ingress).filter(|i| !i.is_empty()),
        }),
        conditions: Some(conditions).filter(|conditions: &Vec<_>| !conditions.is_empty()),
    };
    let old = status(service.ingress.clone(), service.conditions.clone());
    let write =
        Write::status(Kind::Service, &service.metadata, Some(&old), &status(ingress, conditions))?;
    let mut content = DefaultHasher::new();
    (&service.metadata.uid, grant, &pinned, mode).hash(&mut content);
    Some(Write { role: Role::Contestable(content.finish()), ..write })
}

fn ingress(ip: &IpAddr, mode: &str) -> LoadBalancerIngress {
    LoadBalancerIngress {
        ip: Some(ip.to_string()),
        ip_mode: Some(mode.into()),
        ..Default::default()
    }
}
