//! Classes of other backends: what their provisioners are asked, and what follows from the answers.

use std::net::IpAddr;

use lodestone_api::PublicIPClaim;
use lodestone_api::Reason;
use lodestone_api::address::{IpFamily, object_name, parse_ranges};
use lodestone_api::condition::{READY, SERVICE_PINNED};
use lodestone_proto::provisioner::{Class, Range};
use serde_json::json;

use super::attach::Attachments;
use super::workload::Workload;
use super::{Cause, list, pin};
use crate::index::{AddressSet, Balancer, Health, Index, Service, Standing, Trouble};
use crate::object::Key;

/// All that one class's provisioner is to be told.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    pub provisioner: String,
    pub class_uid: Option<String>,
    pub class: Class,
    /// The class has a mistake, so its ranges may be short of what the backend must keep serving.
    pub is_faulty: bool,
    pub provider_ids: Vec<String>,
}

pub fn order(index: &Index, name: &str) -> Option<Order> {
    let class = index.classes.get(name).filter(|class| !class.is_ours())?;
    let pool = &index.pools[name];
    let mut pinnable = pool.ranges.clone();
    pool.overlaps.iter().for_each(|older| pinnable.subtract(&index.pools[older].ranges));
    // This fences off an address that has been switched to another class.
    let known = pool.ranges.ranges().flat_map(|range| index.public_ips.range(range));
    known.for_each(|(ip, _)| pinnable.set(*ip, false));

    let entries = class.spec.parameters.addresses.iter();
    let mut ranges: Vec<_> = entries.flat_map(|entry| parse_ranges(entry)).flatten().collect();
    let mut written = AddressSet::default();
    ranges.iter().for_each(|range| written.insert(range.clone()));
    let members = || index.addresses_by_class.get(name);
    for &ip in members().chain(index.guests_by_class.get(name)) {
        pinnable.set(ip, true);
        ranges.extend((!written.contains(ip)).then_some(ip..=ip));
        written.set(ip, true);
    }
    let ranges =
        ranges.iter().map(|r| Range { first: r.start().to_string(), last: r.end().to_string() });
    Some(Order {
        provisioner: class.spec.provisioner.clone(),
        class_uid: class.metadata.uid.clone(),
        class: Class {
            name: name.into(),
            parameters: json!(class.spec.parameters).to_string(),
            cidrs: pinnable.cidrs(),
            ranges: ranges.collect(),
        },
        is_faulty: pool.error.is_some(),
        provider_ids: members()
            .filter_map(|ip| index.public_ips[ip].provider_id().cloned())
            .collect(),
    })
}

/// Whether the class's provisioner works.
pub fn check(index: &Index, name: &str) -> Result<(), Cause> {
    let Some(class) = index.classes.get(name).filter(|class| !class.is_ours()) else {
        return Ok(());
    };
    let provisioner = &class.spec.provisioner;
    let refuse = |reason, text: &str| {
        Err(Cause::new(reason, format!("Class {name} has the provisioner {provisioner}, {text}")))
    };
    let Some(backend) = index.backends.get(name) else {
        return refuse(Reason::WaitingForProvisioner, "which has yet to answer.");
    };
    match &backend.trouble {
        Some(Trouble::Absent) => refuse(
            Reason::UnsupportedProvisioner,
            "which does not run beside the controller. An admin adds it in the \
             chart's provisioners.",
        ),
        Some(Trouble::CannotPin) => refuse(
            Reason::CannotPin,
            "whose backend cannot give a Service a chosen address, so none could be kept. Use \
             another class.",
        ),
        Some(Trouble::InvalidClass(why)) => {
            refuse(Reason::InvalidClass, &format!("which refuses it: {why}"))
        }
        Some(Trouble::Failed(why)) => {
            refuse(Reason::ProvisionerFailed, &format!("which fails: {why}"))
        }
        None if !backend.allocates && !class.spec.parameters.addresses.is_empty() => refuse(
            Reason::InvalidClass,
            "which only adopts addresses. Remove parameters.addresses, and create PublicIPs with \
             source.providerRef.",
        ),
        None => Ok(()),
    }
}

/// Whether what serves `addresses` can serve `workload`.
pub fn check_workload(
    index: &Index,
    addresses: &[IpAddr],
    workload: Workload,
) -> Result<(), Cause> {
    let (foreign, pinning) = (index.foreign_class(addresses), index.pinning_class(addresses));
    let service = workload.service();
    if service.is_some_and(|service| service.is_switching) {
        return Ok(());
    }
    if service.is_some_and(|service| service.balancer == Balancer::Other) && pinning.is_none() {
        return Err(super::service::other_class());
    }
    let Some(class) = foreign else { return Ok(()) };
    let refuse = |reason, text: &str| {
        Err(Cause::new(reason, format!("The backend of class {class} {text}")))
    };
    let Some(service) = service else {
        return refuse(Reason::NoDatapath, "serves only Services. Use a class of Lodestone's own.");
    };
    let has = |family: &&IpFamily| addresses.iter().any(|ip| IpFamily::of(*ip) == **family);
    let rule = index.backends.get(class).and_then(|backend| backend.pin.as_ref());
    if service.balancer == Balancer::Ours {
        refuse(
            Reason::OwnLoadBalancerClass,
            "ignores a Service with Lodestone's loadBalancerClass. Remove that.",
        )
    } else if service.families.iter().any(|f| !has(&f) && index.pools[class].ranges.has_family(*f))
    {
        // MetalLB takes it from the same pool, where it may be another tenant's.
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

/// The backend must report each Service's addresses.
pub fn ready(
    index: &Index,
    claim: &PublicIPClaim,
    class: &str,
    attachments: &Attachments,
) -> Result<Cause, Cause> {
    for service in attachments.attached.iter().filter_map(|workload| workload.service()) {
        let addresses = attachments.grant(Workload::Service(service))?;
        let is_reported = |ip: &IpAddr| is_reported(index, claim, service, *ip);
        if !service.is(SERVICE_PINNED) || !addresses.iter().all(is_reported) {
            pin::marks(index, claim, class, &addresses)?;
            let message = format!(
                "It waits for the backend of class {class} to report {} on Service {}. If this \
                 lasts, see that Service's Events.",
                list(addresses),
                service.name()
            );
            return Err(Cause::new(Reason::AwaitingBackend, message));
        }
        let mut endpoints = index.slices_of(&Key::of(&service.metadata)).flat_map(|s| &s.endpoints);
        if !endpoints.any(|(_, health)| *health > Health::Unready) {
            let message = format!(
                "Service {} has no ready pod. Check its selector and pods.",
                service.name()
            );
            return Err(Cause::new(Reason::NoReadyEndpoints, message));
        }
    }
    Ok(Cause::new(Reason::Serving, "The backend reports that it serves it."))
}

fn is_reported(index: &Index, claim: &PublicIPClaim, service: &Service, ip: IpAddr) -> bool {
    let public_ip = &index.public_ips[&ip];
    let rule = index.backends.get(&public_ip.spec.class_name).and_then(|b| b.pin.as_ref());
    let is_in_use = match index.standing(ip, public_ip) {
        Some(Standing::Held { in_use }) => in_use && rule.is_some_and(|rule| rule.reports_hostname),
        Some(Standing::Unknown) => claim.is(READY),
        Some(Standing::Gone) | None => false,
    };
    service.ingress.iter().any(|entry| match &entry.ip {
        Some(text) => text.parse() == Ok(ip),
        None => is_in_use,
    })
}

/// Those of a claim's addresses that their provider no longer has.
pub fn lost(index: &Index, addresses: &[IpAddr]) -> Option<Cause> {
    let is_gone =
        |ip: &&IpAddr| index.standing(**ip, &index.public_ips[ip]) == Some(Standing::Gone);
    let name = object_name(*addresses.iter().find(is_gone)?);
    let message = format!(
        "The provider no longer has the address of PublicIP {name}. The claim is given no other. \
         Ask an admin to recover it there."
    );
    Some(Cause::new(Reason::Lost, message))
}
