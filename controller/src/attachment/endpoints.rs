//! Finds the endpoints of a Service.
//!
//! Tenants can write EndpointSlices, so an endpoint counts only in two cases. Either a pod of the
//! Service's own namespace has its address, and then its node is taken from that pod. Or it is
//! outside the cluster, and the class allows it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use lodestone_api::Reason;
use lodestone_api::address::IpFamily;
use lodestone_proto::limits::ENDPOINTS_OF_AN_ADDRESS;

use crate::cache::Cache;
use crate::cause::Cause;
use crate::object::Key;
use crate::view::{ExposedPort, Health, PodView, ServiceView, SliceView};

pub struct PortEndpoint<'a> {
    /// The endpoint's pod, or `None` for an endpoint outside the cluster.
    pub pod: Option<&'a PodView>,
    pub ready: bool,
}

impl<'a> PortEndpoint<'a> {
    pub fn node(&self) -> Option<&'a String> {
        self.pod.map(|pod| &pod.node)
    }

    pub fn can_serve(&self, cache: &Cache) -> bool {
        self.ready && self.node().is_none_or(|node| cache.nodes.has_datapath(node))
    }
}

/// The endpoints of one port, by their address and target port.
pub type PortEndpoints<'a> = BTreeMap<(IpAddr, u16), PortEndpoint<'a>>;

/// Lists up to `most` endpoints for each of the Service's ports, preferring ready ones.
pub fn of<'a>(
    cache: &'a Cache,
    service: &'a ServiceView,
    family: IpFamily,
    most: usize,
) -> impl Iterator<Item = (ExposedPort, PortEndpoints<'a>)> {
    const BEST_FIRST: [Health; 3] = [Health::Ready, Health::LastResort, Health::Unready];
    let (mut located, mut by_name) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for slice in cache.workloads.slices_of(&Key::of(&service.metadata)) {
        for (name, target) in &slice.ports {
            by_name.entry(name).or_default().push((located.len(), *target));
        }
        located.push(BEST_FIRST.map(|wanted| {
            let all = slice.endpoints.iter();
            let all = all.filter(|(ip, health)| *health == wanted && IpFamily::of(*ip) == family);
            Vec::from_iter(
                all.filter_map(|(ip, _)| Some((*ip, locate(cache, service, slice, *ip)?))),
            )
        }));
    }
    service.ports.iter().map(move |(port, name)| {
        let (slices, located) = (by_name.get(name).map_or(&[][..], Vec::as_slice), &located);
        let listed = BEST_FIRST.into_iter().enumerate().flat_map(|(rank, health)| {
            slices.iter().flat_map(move |(slice, target)| {
                located[*slice][rank].iter().map(move |(ip, pod)| ((*ip, *target), *pod, health))
            })
        });
        let (mut backends, mut enough) = (PortEndpoints::new(), Health::LastResort);
        // A pod may be listed twice while slices are rebalanced, so twice `most` entries are read.
        for (target, pod, health) in listed.take(2 * most) {
            enough = enough.max(health);
            if backends.len() < most {
                backends.entry(target).or_insert(PortEndpoint { pod, ready: health == enough });
            }
        }
        (*port, backends)
    })
}

/// Divides a budget of `endpoints` evenly among `ports`.
pub fn fair_part(endpoints: usize, ports: usize) -> usize {
    endpoints / ports.max(1)
}

/// An upper bound on the endpoints of all the Service's ports together. It looks up no pod.
pub fn listed(cache: &Cache, service: &ServiceView, family: IpFamily) -> usize {
    let of_slice = |slice: &SliceView| {
        let endpoints = slice.addresses().filter(|ip| IpFamily::of(*ip) == family);
        endpoints.count() * slice.ports.len().min(service.ports.len())
    };
    cache.workloads.slices_of(&Key::of(&service.metadata)).map(of_slice).sum()
}

/// Returns `None` if the endpoint may not be served, `Some(None)` if it is an allowed endpoint
/// outside the cluster, and otherwise its pod.
pub fn locate<'a>(
    cache: &'a Cache,
    service: &ServiceView,
    slice: &SliceView,
    ip: IpAddr,
) -> Option<Option<&'a PodView>> {
    if let Some(pod) = cache.workloads.pod_at(service.metadata.namespace.as_deref()?, ip) {
        return (!pod.host_network || slice.from_selector).then_some(Some(pod));
    }
    let class = cache.inventory.claims.get(&service.claim()?)?.spec.class_name.as_ref()?;
    let is_allowed = cache.inventory.pools.get(class)?.external_endpoints.contains(ip);
    (is_allowed && !slice.from_selector && cache.is_outside(ip)).then_some(None)
}

/// Whether every port has a ready endpoint in `family`.
pub fn can_serve(cache: &Cache, service: &ServiceView, family: IpFamily) -> bool {
    let most = fair_part(ENDPOINTS_OF_AN_ADDRESS, service.ports.len());
    of(cache, service, family, most).all(|(_, backends)| is_served(cache, service, &backends))
}

/// Whether a port with these endpoints takes new connections.
pub fn is_served(cache: &Cache, service: &ServiceView, backends: &PortEndpoints) -> bool {
    if !service.datapath.is_delegated {
        return backends.values().any(|backend| backend.can_serve(cache));
    }
    // The CNI needs no Lodestone agent on the pod's node, and its own proxy needs no pod at all.
    backends.values().any(|backend| backend.ready)
        || backends.is_empty() && is_proxied(cache, service)
}

fn is_proxied(cache: &Cache, service: &ServiceView) -> bool {
    let mut slices = cache.workloads.slices_of(&Key::of(&service.metadata));
    service.datapath.is_cilium_proxy
        || !service.has_selector && slices.any(|s| s.addresses().any(|ip| s.is_placeholder(ip)))
}

/// Explains endpoints that get no traffic.
pub fn warnings(cache: &Cache, service: &ServiceView) -> impl Iterator<Item = Cause> {
    let key = Key::of(&service.metadata);
    // In a slice that Kubernetes wrote, a missing pod means only that the pod watch lags.
    let ignored = cache.workloads.slices_of(&key).find_map(|slice| {
        let mut suspect = slice
            .addresses()
            .filter(|ip| !slice.from_selector || cache.networks.infrastructure.contains(*ip));
        suspect.find(|ip| locate(cache, service, slice, *ip).is_none())
    });
    let ignored = ignored.map(|ip| {
        let message = format!(
            "Endpoint {ip} gets no traffic. Name a pod of this namespace, or an address outside \
             the cluster that is in the class's externalEndpoints. A pod with hostNetwork needs \
             the Service to have a selector."
        );
        Cause::new(Reason::EndpointIgnored, message)
    });
    let mut counts = service.families.iter().map(|family| listed(cache, service, *family));
    let too_many = counts.any(|count| count > ENDPOINTS_OF_AN_ADDRESS).then(|| {
        let message = format!(
            "An address serves {ENDPOINTS_OF_AN_ADDRESS} endpoints over all its ports, and the rest \
             get no traffic. Split the Service over several claims."
        );
        Cause::new(Reason::TooManyEndpoints, message)
    });
    ignored.into_iter().chain(too_many)
}
