//! The `Ready` condition of an attached claim.

use std::net::IpAddr;

use lodestone_api::condition::{READY, SERVICE_PINNED};
use lodestone_api::{PublicIPClaim, Reason};

use crate::attachment::{Attachments, Workload};
use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::object::Key;
use crate::placement::Placements;
use crate::provisioning::pin;
use crate::view::{Adoption, Health, ServiceView};

pub fn by_agents(placements: &Placements, attachments: &Attachments) -> Result<Cause, Cause> {
    let served =
        attachments.addresses.iter().filter_map(|ip| placements.plans.get(ip)?.serving.as_ref());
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

/// For another backend, a claim is Ready once the backend reports the addresses on each Service.
pub fn by_backend(
    cache: &Cache,
    claim: &PublicIPClaim,
    class: &str,
    attachments: &Attachments,
) -> Result<Cause, Cause> {
    for service in attachments.attached.iter().filter_map(|workload| workload.service()) {
        let addresses = attachments.grant(Workload::Service(service))?;
        let is_reported = |ip: &IpAddr| is_reported(cache, claim, service, *ip);
        if !service.is(SERVICE_PINNED) || !addresses.iter().all(is_reported) {
            pin::marks(cache, claim, class, &addresses)?;
            let message = format!(
                "It waits for the backend of class {class} to report {} on Service {}. If this \
                 lasts, see that Service's Events.",
                list(addresses),
                service.name()
            );
            return Err(Cause::new(Reason::AwaitingBackend, message));
        }
        let mut endpoints =
            cache.workloads.slices_of(&Key::of(&service.metadata)).flat_map(|s| &s.endpoints);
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

fn is_reported(cache: &Cache, claim: &PublicIPClaim, service: &ServiceView, ip: IpAddr) -> bool {
    let public_ip = &cache.inventory.public_ips[&ip];
    let rule =
        cache.inventory.provisioners.get(&public_ip.spec.class_name).and_then(|b| b.pin.as_ref());
    let is_in_use = match cache.inventory.adoption(ip, public_ip) {
        Some(Adoption::Held { in_use }) => in_use && rule.is_some_and(|rule| rule.reports_hostname),
        Some(Adoption::Unknown) => claim.is(READY),
        Some(Adoption::Gone) | None => false,
    };
    service.ingress.iter().any(|entry| match &entry.ip {
        Some(text) => text.parse() == Ok(ip),
        None => is_in_use,
    })
}
