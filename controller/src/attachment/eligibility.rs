//! Whether a workload could have a claim if no other workload wanted it.

use std::net::IpAddr;

use lodestone_api::address::IpFamily;
use lodestone_api::{Attachment, LOAD_BALANCER_CLASS, PublicIPClaim, Reason, TargetKind};

use super::delegated;
use super::workload::Workload;
use crate::cache::Cache;
use crate::cause::Cause;
use crate::object::{Key, MetaExt};
use crate::view::{Balancer, PodView, ServiceView};

pub fn check(
    cache: &Cache,
    claim: &PublicIPClaim,
    addresses: &[IpAddr],
    workload: Workload,
) -> Result<(), Cause> {
    if let Workload::Pod(_, pod) = workload {
        check_pod(pod)?;
    }
    let name = Key::of(&claim.metadata).name;
    let refuse = |reason, text: &str| Err(Cause::new(reason, format!("Claim {name} {text}")));
    if addresses.is_empty() {
        refuse(
            Reason::ClaimNotBound,
            &format!("has no address. See why: kubectl describe pipc {name}"),
        )
    } else if claim.metadata.is_terminating() && recorded(claim, workload).is_none() {
        refuse(Reason::ClaimTerminating, "is being deleted. Name another.")
    } else if workload
        .service()
        .is_some_and(|service| families(addresses, service).next().is_none())
    {
        refuse(
            Reason::FamilyMismatch,
            "has no address of the Service's family. Set the Service's ipFamilyPolicy to \
             PreferDualStack, or the claim's family to Dual.",
        )
    } else {
        check_backend(cache, addresses, workload)?;
        let is_ours = cache.inventory.foreign_class(addresses).is_none();
        let service = workload.service().filter(|service| is_ours && service.datapath.is_delegated);
        service.map_or(Ok(()), |service| delegated::check(cache, service))
    }
}

pub fn families(addresses: &[IpAddr], service: &ServiceView) -> impl Iterator<Item = IpFamily> {
    addresses.iter().map(|ip| IpFamily::of(*ip)).filter(|family| service.families.contains(family))
}

/// The entry for `workload` in the claim's status. Only one pod is ever considered, so it inherits
/// the entry of whichever pod had the claim.
pub fn recorded<'a>(claim: &'a PublicIPClaim, workload: Workload) -> Option<&'a Attachment> {
    match workload {
        Workload::Pod(..) => claim.attachments().iter().find(|had| had.kind == TargetKind::Pod),
        _ => workload.recorded(claim),
    }
}

/// Refuses a pod that can never leave as a public address.
pub fn check_pod(pod: &PodView) -> Result<(), Cause> {
    let refuse =
        |reason, text: &str| Err(Cause::new(reason, format!("It leaves as its node: {text}")));
    if pod.host_network {
        refuse(
            Reason::HostNetwork,
            "a pod with hostNetwork cannot have a public address. Remove hostNetwork.",
        )
    } else if pod.is_static {
        refuse(
            Reason::StaticPod,
            "a static pod cannot have a public address. Create it through the API.",
        )
    } else {
        Ok(())
    }
}

/// Refuses a workload that the backend of `addresses` cannot serve.
fn check_backend(cache: &Cache, addresses: &[IpAddr], workload: Workload) -> Result<(), Cause> {
    let (foreign, pinning) =
        (cache.inventory.foreign_class(addresses), cache.inventory.pinning_class(addresses));
    let service = workload.service();
    if service.is_some_and(|service| service.is_switching) {
        return Ok(());
    }
    if service.is_some_and(|service| service.balancer == Balancer::Other) && pinning.is_none() {
        return Err(other_class());
    }
    let Some(class) = foreign else { return Ok(()) };
    let refuse = |reason, text: &str| {
        Err(Cause::new(reason, format!("The backend of class {class} {text}")))
    };
    let Some(service) = service else {
        return refuse(Reason::NoDatapath, "serves only Services. Use a class of Lodestone's own.");
    };
    let has = |family: &&IpFamily| addresses.iter().any(|ip| IpFamily::of(*ip) == **family);
    let rule = cache.inventory.provisioners.get(class).and_then(|backend| backend.pin.as_ref());
    if service.balancer == Balancer::Ours {
        refuse(
            Reason::OwnLoadBalancerClass,
            "ignores a Service with Lodestone's loadBalancerClass. Remove that.",
        )
    } else if service
        .families
        .iter()
        .any(|f| !has(&f) && cache.inventory.pools[class].ranges.has_family(*f))
    {
        // MetalLB would take the missing family's address from the same pool, where it may be
        // another tenant's.
        refuse(
            Reason::FamilyMismatch,
            "would pick the other family's address itself. Make the claim Dual, or \
             the Service SingleStack.",
        )
    } else if rule.is_some_and(|rule| rule.single_address)
        && service.families.iter().filter(has).count() > 1
    {
        refuse(Reason::FamilyMismatch, "gives a Service one address. Make the Service SingleStack.")
    } else {
        Ok(())
    }
}

pub fn not_found(claim: &str) -> Cause {
    Cause::new(
        Reason::ClaimNotFound,
        format!("This namespace has no PublicIPClaim {claim:?}. Create it."),
    )
}

pub fn other_class() -> Cause {
    let fix = format!("Create it with no loadBalancerClass, or with {LOAD_BALANCER_CLASS}.");
    Cause::new(Reason::OtherLoadBalancerClass, format!("Its claim is not used. {fix}"))
}
