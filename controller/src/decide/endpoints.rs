//! The pods behind a Service. Tenants can write EndpointSlices, so an endpoint counts only if a
//! pod of the Service's own namespace has its address, and its node is taken from that pod, or if
//! it is outside the cluster and the class allows it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use lodestone_api::address::IpFamily;

use super::Cause;
use crate::index::{Health, Index, Port, Service, Slice};
use crate::object::Key;

/// The most endpoints that an address is given, over all its ports. It keeps one address within
/// one gRPC message.
pub const MAX_PER_ADDRESS: usize = 10_000;

pub struct Backend<'a> {
    /// `None` outside the cluster.
    pub node: Option<&'a String>,
    pub ready: bool,
}

impl Backend<'_> {
    pub fn can_serve(&self, index: &Index) -> bool {
        self.ready && self.node.is_none_or(|node| index.has_datapath(node))
    }
}

/// Backends by pod address and target port.
pub type Backends<'a> = BTreeMap<(IpAddr, u16), Backend<'a>>;

/// The backends of each of the Service's ports.
pub fn of<'a>(
    index: &'a Index,
    service: &'a Service,
    family: IpFamily,
) -> impl Iterator<Item = (Port, Backends<'a>)> {
    let key = Key::of(&service.metadata);
    service.ports.iter().map(move |(port, name)| {
        let mut found = BTreeMap::new();
        for slice in index.slices_of(&key) {
            let Some(target) = slice.ports.get(name) else { continue };
            for (ip, health) in slice.endpoints.iter().filter(|(ip, _)| IpFamily::of(*ip) == family)
            {
                let Some(node) = place(index, service, slice, *ip) else { continue };
                let (_, best) = found.entry((*ip, *target)).or_insert((node, *health));
                *best = (*best).max(*health);
            }
        }
        let enough = found.values().map(|(_, health)| *health).fold(Health::LastResort, Ord::max);
        let backend =
            |(target, (node, health))| (target, Backend { node, ready: health == enough });
        (*port, found.into_iter().map(backend).collect())
    })
}

/// If the endpoint may be served: its node, which one outside the cluster does not have.
pub fn place<'a>(
    index: &'a Index,
    service: &Service,
    slice: &Slice,
    ip: IpAddr,
) -> Option<Option<&'a String>> {
    if let Some(pod) = index.pod_at(service.metadata.namespace.as_deref()?, ip) {
        return (!pod.host_network || slice.from_selector).then_some(Some(&pod.node));
    }
    let class = index.claims.get(&service.claim()?)?.spec.class_name.as_ref()?;
    let is_allowed = index.pools.get(class)?.external_endpoints.contains(ip);
    (is_allowed && !slice.from_selector && index.is_outside(ip)).then_some(None)
}

/// Whether every port has a ready endpoint in `family`.
pub fn can_serve(index: &Index, service: &Service, family: IpFamily) -> bool {
    of(index, service, family).all(|(_, backends)| is_served(index, service, &backends))
}

/// Whether a port with these backends takes new connections.
pub fn is_served(index: &Index, service: &Service, backends: &Backends) -> bool {
    if !service.datapath.is_delegated {
        return backends.values().any(|backend| backend.can_serve(index));
    }
    // The CNI needs no agent beside the pod, and no pod at all for a port of its own proxy.
    backends.values().any(|backend| backend.ready)
        || backends.is_empty() && is_proxied(index, service)
}

fn is_proxied(index: &Index, service: &Service) -> bool {
    let mut slices = index.slices_of(&Key::of(&service.metadata));
    service.datapath.is_cilium_proxy
        || !service.has_selector && slices.any(|s| s.addresses().any(|ip| s.is_placeholder(ip)))
}

/// Explains endpoints that get no traffic.
pub fn warnings(index: &Index, service: &Service) -> impl Iterator<Item = Cause> {
    let key = Key::of(&service.metadata);
    // Where Kubernetes wrote the slice, a missing pod is only a watch that lags.
    let ignored = index.slices_of(&key).find_map(|slice| {
        let mut suspect = slice
            .addresses()
            .filter(|ip| !slice.from_selector || index.infrastructure.contains(*ip));
        suspect.find(|ip| place(index, service, slice, *ip).is_none())
    });
    let ignored = ignored.map(|ip| {
        let message = format!(
            "Endpoint {ip} gets no traffic. Name a pod of this namespace, or an address outside \
             the cluster that is in the class's externalEndpoints. A pod with hostNetwork needs \
             the Service to have a selector."
        );
        Cause::new("EndpointIgnored", message)
    });
    let listed: usize = index.slices_of(&key).map(|s| s.endpoints.len() * s.ports.len()).sum();
    let too_many = (listed > MAX_PER_ADDRESS * service.families.len()).then(|| {
        let message = format!(
            "An address serves {MAX_PER_ADDRESS} endpoints over all its ports, and the rest get no \
             traffic. Split the Service over several claims."
        );
        Cause::new("TooManyEndpoints", message)
    });
    ignored.into_iter().chain(too_many)
}
