//! The ports of one address, and their endpoints.

use std::collections::{BTreeMap, BTreeSet};

use lodestone_api::address::IpFamily;
use lodestone_proto::agent as proto;
use lodestone_proto::blocks;

use super::attach::Attachments;
use super::endpoints::{self, Backends, MAX_PER_ADDRESS};
use crate::index::{Index, Port, Service};

pub type Routes<'a> = BTreeMap<Port, Route<'a>>;

pub struct Route<'a> {
    backends: Backends<'a>,
    pub service: &'a Service,
    /// Otherwise it is listed only so that a displaced Service's connections drain.
    pub attached: bool,
}

impl<'a> Route<'a> {
    /// The node of each ready endpoint. One outside the cluster has none.
    pub fn ready(&self) -> impl Iterator<Item = Option<&'a String>> {
        self.backends.values().filter(|backend| backend.ready).map(|backend| backend.node)
    }

    pub fn is_served(&self, index: &Index) -> bool {
        endpoints::is_served(index, self.service, &self.backends)
    }

    pub fn is_delegated(&self) -> bool {
        self.service.datapath.is_delegated
    }

    /// It has `externalTrafficPolicy: Local`, and pods for that to apply to.
    pub fn wants_local_pod(&self) -> bool {
        let has_pods = !self.is_delegated() || self.ready().flatten().next().is_some();
        self.attached && self.service.local && has_pods
    }

    pub fn serving_nodes(&self, index: &Index) -> BTreeSet<&'a String> {
        self.ready().flatten().filter(|node| index.has_datapath(node)).collect()
    }
}

pub fn of<'a>(index: &'a Index, attachments: &Attachments<'a>, family: IpFamily) -> Routes<'a> {
    let mut routes = Routes::new();
    for service in attachments.attached.iter().filter_map(|workload| workload.service()) {
        for (port, backends) in endpoints::of(index, service, family) {
            routes.insert(port, Route { backends, service, attached: true });
        }
    }
    let is_free = |port: &Port| {
        attachments.pod().is_none()
            && (attachments.identity().is_none() || !blocks::PORTS.contains(&port.number))
    };
    // Connections cannot pass between the CNI's datapath and ours, so only ours drain.
    let displaced = attachments.displaced.iter().filter_map(|(workload, _)| workload.service());
    for service in displaced.filter(|service| !service.datapath.is_delegated) {
        for (port, backends) in
            endpoints::of(index, service, family).filter(|(port, _)| is_free(port))
        {
            if routes.get(&port).is_some_and(Route::is_delegated) {
                continue;
            }
            for (target, mut backend) in backends {
                backend.ready = false;
                let draining = Route { backends: Backends::new(), service, attached: false };
                routes.entry(port).or_insert(draining).backends.entry(target).or_insert(backend);
            }
        }
    }
    routes
}

/// The nodes with a ready endpoint for every port that has `externalTrafficPolicy: Local`.
/// Failing that, the delegated ports decide: the CNI drops what we would send to another node.
pub fn preferred_nodes<'a>(index: &Index, routes: &Routes<'a>) -> BTreeSet<&'a String> {
    let common = |counts: fn(&Route<'a>) -> bool| {
        let local = routes.values().filter(|route| route.wants_local_pod() && counts(route));
        let nodes = local.map(|route| route.serving_nodes(index)).reduce(|a, b| &a & &b);
        nodes.filter(|nodes| !nodes.is_empty())
    };
    common(|_| true).or_else(|| common(Route::is_delegated)).unwrap_or_default()
}

/// Whether every port has `externalTrafficPolicy: Local`, and none has a ready endpoint.
pub fn wait_for_local_pods(index: &Index, routes: &Routes) -> bool {
    let mut attached = routes.values().filter(|route| route.attached).peekable();
    attached.peek().is_some()
        && attached.all(|route| route.service.local && !route.is_served(index))
}

pub fn for_agents(routes: &Routes, family: IpFamily) -> Vec<proto::Port> {
    let own = routes.values().filter(|route| !route.is_delegated());
    let total: usize = own.map(|route| route.backends.len()).sum();
    let share = if total > MAX_PER_ADDRESS { MAX_PER_ADDRESS / routes.len() } else { total };
    let port = |(port, route): (&Port, &Route)| {
        let mut endpoints: Vec<_> = (route.backends.iter())
            .filter(|_| !route.is_delegated())
            .map(|((ip, port), backend)| proto::Endpoint {
                ip: ip.to_string(),
                port: (*port).into(),
                node: backend.node.cloned().unwrap_or_default(),
                ready: backend.ready,
                external: backend.node.is_none(),
            })
            .collect();
        if endpoints.len() > share {
            endpoints.sort_by_key(|endpoint| !endpoint.ready);
            endpoints.truncate(share);
        }
        let sources = route.service.source_ranges(family);
        proto::Port {
            protocol: port.protocol.into(),
            port: port.number.into(),
            endpoints,
            delegated: route.is_delegated(),
            local: route.service.local,
            affinity_seconds: route.service.affinity_seconds,
            restricted: sources.is_some(),
            source_ranges: sources.iter().flatten().map(ToString::to_string).collect(),
        }
    };
    routes.iter().map(port).collect()
}
