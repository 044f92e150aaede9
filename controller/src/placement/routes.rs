//! Plans the ports of one address and their endpoints, within the address's room in the nodes'
//! tables.

use std::collections::{BTreeMap, BTreeSet};

use lodestone_api::address::IpFamily;
use lodestone_proto::limits::{ENDPOINTS_OF_AN_ADDRESS, Load};
use lodestone_proto::{agent as proto, blocks, pod_digest};

use super::shares::Room;
use crate::attachment::{Attachments, PortEndpoints, endpoints, fair_part};
use crate::cache::Cache;
use crate::cause::Cause;
use crate::view::{ExposedPort, ServiceView};

/// Each port gets its own copy of a Service's source ranges, as long as the copies total no more
/// than this. Beyond it the ports share one list.
const SHORT_LIST: usize = 256;
const FIRST_SHARED_LIST: u32 = 2;

pub type Routes<'a> = BTreeMap<ExposedPort, Route<'a>>;

pub struct Route<'a> {
    backends: PortEndpoints<'a>,
    pub service: &'a ServiceView,
    /// False if the port is listed only so that a displaced Service's connections can drain.
    pub attached: bool,
}

impl<'a> Route<'a> {
    /// The node of each ready endpoint, or `None` for an endpoint outside the cluster.
    pub fn ready(&self) -> impl Iterator<Item = Option<&'a String>> {
        self.backends.values().filter(|backend| backend.ready).map(|backend| backend.node())
    }

    pub fn is_served(&self, cache: &Cache) -> bool {
        endpoints::is_served(cache, self.service, &self.backends)
    }

    pub fn is_delegated(&self) -> bool {
        self.service.datapath.is_delegated
    }

    /// Whether the port has `externalTrafficPolicy: Local`, and pods for that policy to apply to.
    pub fn wants_local_pod(&self) -> bool {
        let has_pods = !self.is_delegated() || self.ready().flatten().next().is_some();
        self.attached && self.service.local && has_pods
    }

    pub fn serving_nodes(&self, cache: &Cache) -> BTreeSet<&'a String> {
        self.ready().flatten().filter(|node| cache.nodes.has_datapath(node)).collect()
    }
}

/// The routes of an address, cut down to the room that it has.
pub struct Fitted<'a> {
    pub routes: Routes<'a>,
    /// Why `routes` is empty, if nothing fitted.
    pub refusal: Option<Cause>,
    /// Why some endpoints are left out.
    pub shortage: Option<Cause>,
}

pub fn fit<'a>(
    cache: &'a Cache,
    attachments: &Attachments<'a>,
    family: IpFamily,
    room: &Room,
) -> Fitted<'a> {
    let displaced = attachments.displaced.iter().map(|(workload, _)| workload);
    let services = attachments.attached.iter().chain(displaced).filter_map(|one| one.service());
    let needs =
        services.map(|service| need(cache, service, family)).fold(Load::default(), Load::plus);
    let endpoints = room.load.endpoints.min(ENDPOINTS_OF_AN_ADDRESS);
    let most = match needs.endpoints > endpoints {
        true => fair_part(endpoints, needs.ports),
        false => ENDPOINTS_OF_AN_ADDRESS,
    };
    let lacks = [
        ("ports", needs.ports > room.load.ports),
        ("source ranges", needs.source_ranges > room.load.source_ranges),
        ("endpoints", most == 0),
    ];
    if let Some((what, _)) = lacks.into_iter().find(|(_, lacks)| *lacks) {
        let refusal = Some(room.exceeded(what, "its ports are closed"));
        return Fitted { routes: Routes::new(), refusal, shortage: None };
    }
    let is_short = needs.endpoints.min(ENDPOINTS_OF_AN_ADDRESS) > endpoints;
    let shortage = is_short.then(|| room.exceeded("endpoints", "some get no traffic"));
    Fitted { routes: of(cache, attachments, family, most), refusal: None, shortage }
}

fn need(cache: &Cache, service: &ServiceView, family: IpFamily) -> Load {
    let ranges = service.source_ranges(family).map_or(0, |ranges| ranges.len());
    let is_ours = !service.datapath.is_delegated;
    Load {
        ports: service.ports.len(),
        endpoints: if is_ours { endpoints::listed(cache, service, family) } else { 0 },
        source_ranges: if shares_list(service, ranges) {
            ranges
        } else {
            ranges * service.ports.len()
        },
    }
}

fn shares_list(service: &ServiceView, ranges: usize) -> bool {
    service.ports.len() > 1 && ranges * service.ports.len() > SHORT_LIST
}

/// Builds the routes, with up to `most` endpoints for each port of each Service.
fn of<'a>(
    cache: &'a Cache,
    attachments: &Attachments<'a>,
    family: IpFamily,
    most: usize,
) -> Routes<'a> {
    let mut routes = Routes::new();
    for service in attachments.attached.iter().filter_map(|workload| workload.service()) {
        let most = match service.datapath.is_delegated {
            true => fair_part(ENDPOINTS_OF_AN_ADDRESS, service.ports.len()),
            false => most,
        };
        for (port, backends) in endpoints::of(cache, service, family, most) {
            routes.insert(port, Route { backends, service, attached: true });
        }
    }
    let is_free = |port: &ExposedPort| {
        attachments.pod().is_none()
            && (attachments.identity().is_none() || !blocks::PORTS.contains(&port.number))
    };
    // A connection cannot move between the CNI's datapath and Lodestone's, so a delegated Service
    // does not drain.
    let displaced = attachments.displaced.iter().filter_map(|(workload, _)| workload.service());
    for service in displaced.filter(|service| !service.datapath.is_delegated) {
        for (port, backends) in
            endpoints::of(cache, service, family, most).filter(|(port, _)| is_free(port))
        {
            if routes.get(&port).is_some_and(Route::is_delegated) {
                continue;
            }
            for (target, mut backend) in backends {
                backend.ready = false;
                let draining = Route { backends: PortEndpoints::new(), service, attached: false };
                routes.entry(port).or_insert(draining).backends.entry(target).or_insert(backend);
            }
        }
    }
    routes
}

/// The nodes with a ready endpoint for every port that has `externalTrafficPolicy: Local`. If there
/// are none, only the delegated ports count, because the CNI drops packets that Lodestone would
/// forward to another node.
pub fn preferred_nodes<'a>(cache: &Cache, routes: &Routes<'a>) -> BTreeSet<&'a String> {
    let common = |counts: fn(&Route<'a>) -> bool| {
        let local = routes.values().filter(|route| route.wants_local_pod() && counts(route));
        let nodes = local.map(|route| route.serving_nodes(cache)).reduce(|a, b| &a & &b);
        nodes.filter(|nodes| !nodes.is_empty())
    };
    common(|_| true).or_else(|| common(Route::is_delegated)).unwrap_or_default()
}

/// Whether every port has `externalTrafficPolicy: Local`, and none has a ready endpoint.
pub fn wait_for_local_pods(cache: &Cache, routes: &Routes) -> bool {
    let mut attached = routes.values().filter(|route| route.attached).peekable();
    attached.peek().is_some()
        && attached.all(|route| route.service.local && !route.is_served(cache))
}

pub fn for_agents(routes: &Routes, family: IpFamily) -> Vec<proto::Port> {
    let mut lists = BTreeMap::<_, Option<(u32, Vec<String>)>>::new();
    let mut numbers = BTreeSet::new();
    let port = |(port, route): (&ExposedPort, &Route)| {
        let endpoints = route.backends.iter().filter(|_| !route.is_delegated());
        let endpoints = endpoints.map(|((ip, port), backend)| proto::Endpoint {
            ip: ip.to_string(),
            port: (*port).into(),
            node: backend.node().cloned().unwrap_or_default(),
            ready: backend.ready,
            external: backend.pod.is_none(),
            // A node knows a static pod by another UID, so such a pod gets no digest.
            pod: backend
                .pod
                .filter(|pod| pod.can_have_identity())
                .map_or(0, |pod| pod_digest(&pod.uid)),
        });
        let service = route.service;
        let list = lists.entry(service.name().to_owned()).or_insert_with(|| {
            let ranges = service.source_ranges(family)?;
            let number = shares_list(service, ranges.len()).then(|| number(service, &mut numbers));
            Some((number.unwrap_or(0), ranges.iter().map(ToString::to_string).collect()))
        });
        let (source_list, source_ranges) = match list {
            Some((0, ranges)) => (0, ranges.clone()),
            Some((number, ranges)) => (*number, std::mem::take(ranges)),
            None => (0, Vec::new()),
        };
        proto::Port {
            protocol: port.protocol.into(),
            port: port.number.into(),
            endpoints: endpoints.collect(),
            delegated: route.is_delegated(),
            local: service.local,
            affinity_seconds: service.affinity_seconds,
            restricted: list.is_some(),
            source_list,
            source_ranges,
        }
    };
    routes.iter().map(port).collect()
}

/// Numbers a shared list of source ranges. The number comes from the Service's name, so it stays
/// the same between plans and nodes update the list in place.
fn number(service: &ServiceView, taken: &mut BTreeSet<u32>) -> u32 {
    let first = FIRST_SHARED_LIST + (pod_digest(service.name()) % (1 << 15)) as u32;
    (first..).find(|number| taken.insert(*number)).unwrap_or(first)
}

pub fn load(ports: &[proto::Port]) -> Load {
    let of_port = |port: &proto::Port| Load {
        ports: 1,
        endpoints: port.endpoints.len(),
        source_ranges: port.source_ranges.len(),
    };
    ports.iter().map(of_port).fold(Load::default(), Load::plus)
}
