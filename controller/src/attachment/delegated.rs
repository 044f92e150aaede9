//! Checks Services whose packets the CNI serves, while Lodestone only announces the address.
//!
//! The CNI follows every EndpointSlice that a tenant writes. Lodestone cannot leave out a forbidden
//! endpoint as it does in its own datapath, so it refuses the whole Service.

use std::net::IpAddr;

use lodestone_api::{DATAPATH_ANNOTATION, Reason};

use super::endpoints;
use crate::cache::Cache;
use crate::cause::Cause;
use crate::object::Key;
use crate::view::{Health, ServiceView, SliceView};

/// Refuses a Service that lists an endpoint which Lodestone's own datapath would ignore.
pub fn check(cache: &Cache, service: &ServiceView) -> Result<(), Cause> {
    let forbidden = |slice: &SliceView| {
        let mut listed = slice.endpoints.iter();
        let endpoint = listed.find(|(ip, health)| !is_allowed(cache, service, slice, *ip, *health));
        endpoint.map(|(ip, _)| ip.to_string()).or_else(|| slice.unread_address.clone())
    };
    let Some(address) = cache.workloads.slices_of(&Key::of(&service.metadata)).find_map(forbidden)
    else {
        return Ok(());
    };
    let message = format!(
        "It is not served, because the CNI would send its traffic to {address}. Give each endpoint \
         one address: that of a pod of this namespace, or one outside the cluster that is in the \
         class's externalEndpoints."
    );
    Err(Cause::new(Reason::EndpointNotAllowed, message))
}

fn is_allowed(
    cache: &Cache,
    service: &ServiceView,
    slice: &SliceView,
    ip: IpAddr,
    health: Health,
) -> bool {
    // Pods and slices have separate watches, and the lag between them must not detach the Service
    // during a rollout. A tenant can forge `from_selector`, so that excuses only an endpoint which
    // gets no traffic.
    let is_lagging = || {
        let is_starting =
            slice.from_selector && health == Health::Unready && !service.publishes_unready;
        !cache.workloads.is_in_pod_network(ip)
            && (is_starting || cache.workloads.has_departed(&Key::of(&service.metadata), ip))
    };
    slice.is_placeholder(ip)
        || endpoints::locate(cache, service, slice, ip).is_some()
        || is_lagging()
}

pub fn misspelt_annotation(service: &ServiceView) -> Option<Cause> {
    service.datapath.is_misspelt.then(|| {
        let message = format!(
            "The annotation {DATAPATH_ANNOTATION} has an unknown value, and is ignored. Set it to \
             cni to have the CNI serve the packets, or remove it."
        );
        Cause::new(Reason::UnknownDatapath, message)
    })
}
