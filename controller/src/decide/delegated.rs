//! Services whose packets the CNI serves, while Lodestone holds and announces the address.
//!
//! The CNI follows every EndpointSlice that a tenant writes. We cannot leave one endpoint out, as
//! we do in our own datapath, so we refuse the whole Service.

use std::net::IpAddr;

use lodestone_api::DATAPATH_ANNOTATION;
use lodestone_api::Reason;

use super::routes::Routes;
use super::{Cause, endpoints};
use crate::index::{Health, Index, Service, Slice};
use crate::object::Key;

/// Refuses a Service that lists an endpoint which our own datapath would ignore.
pub fn check(index: &Index, service: &Service) -> Result<(), Cause> {
    let forbidden = |slice: &Slice| {
        let mut listed = slice.endpoints.iter();
        let endpoint = listed.find(|(ip, health)| !is_allowed(index, service, slice, *ip, *health));
        endpoint.map(|(ip, _)| ip.to_string()).or_else(|| slice.unread_address.clone())
    };
    let Some(address) = index.slices_of(&Key::of(&service.metadata)).find_map(forbidden) else {
        return Ok(());
    };
    let message = format!(
        "It is not served, because the CNI would send its traffic to {address}. Give each endpoint \
         one address: that of a pod of this namespace, or one outside the cluster that is in the \
         class's externalEndpoints."
    );
    Err(Cause::new(Reason::EndpointNotAllowed, message))
}

fn is_allowed(index: &Index, service: &Service, slice: &Slice, ip: IpAddr, health: Health) -> bool {
    // Pods and slices are watched apart, and a rollout must not detach the Service. A slice's
    // label can be forged, so it excuses only an endpoint that gets no traffic.
    let is_lagging = || {
        let is_starting =
            slice.from_selector && health == Health::Unready && !service.publishes_unready;
        !index.is_in_pod_network(ip)
            && (is_starting || index.has_departed(&Key::of(&service.metadata), ip))
    };
    slice.is_placeholder(ip)
        || endpoints::place(index, service, slice, ip).is_some()
        || is_lagging()
}

/// Finds what keeps the CNI from serving `ip` on the `attracting` nodes.
pub fn check_served(routes: &Routes, ip: IpAddr, attracting: &[&str]) -> Result<(), Cause> {
    for (port, route) in routes.iter().filter(|(_, route)| route.is_delegated()) {
        let name = route.service.name();
        if !route.service.offers_to_cni(ip) {
            let message = format!(
                "The CNI serves {ip} once it is in the status of Service {name}. If this lasts, \
                 see that Service's Events."
            );
            return Err(Cause::new(Reason::Delegating, message));
        }
        let lacks_pod = |node: &&&str| !route.ready().flatten().any(|own| own == **node);
        if route.wants_local_pod()
            && let Some(node) = attracting.iter().find(lacks_pod)
        {
            let message = format!(
                "Node {node} attracts {ip} and has no ready pod for port {port}, so the CNI drops \
                 its packets. Run a pod of Service {name} there, or set its externalTrafficPolicy \
                 to Cluster."
            );
            return Err(Cause::new(Reason::NoLocalEndpoints, message));
        }
    }
    Ok(())
}

pub fn misspelt_annotation(service: &Service) -> Option<Cause> {
    service.datapath.is_misspelt.then(|| {
        let message = format!(
            "The annotation {DATAPATH_ANNOTATION} has an unknown value, and is ignored. Set it to \
             cni to have the CNI serve the packets, or remove it."
        );
        Cause::new(Reason::UnknownDatapath, message)
    })
}
