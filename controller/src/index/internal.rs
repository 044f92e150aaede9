//! The networks of pods, Services and nodes, to which no identity applies.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

use super::update::changes;
use super::{AddressSet, Affected, Index};

#[derive(Default)]
pub struct Internal {
    networks: BTreeSet<IpNet>,
    addresses: AddressSet,
    /// The pod ranges that each node has found in its routes.
    reported: BTreeMap<String, Vec<IpNet>>,
    /// The ranges of pods and Services, with those.
    ranges: AddressSet,
}

impl Index {
    /// Whether agents are told of `network`: a known one, or a pod's address outside them all.
    pub fn is_internal_network(&self, network: &IpNet) -> bool {
        let ip = network.addr();
        self.internal.networks.contains(network)
            || *network == ip.into() && !self.internal.addresses.contains(ip) && self.is_a_pods(ip)
    }

    /// It is not a pod's, a Service's, a node's or a gateway's, nor a public address.
    pub fn is_outside(&self, ip: IpAddr) -> bool {
        let inside = [&self.internal.addresses, &self.infrastructure, &self.taken];
        !inside.iter().any(|set| set.contains(ip)) && !self.is_a_pods(ip)
    }

    /// No class hands these out.
    pub fn cluster_ranges(&self) -> &AddressSet {
        &self.internal.ranges
    }

    /// A node, a gateway, a pod or a Service has it, or may get it.
    pub fn is_the_clusters(&self, ip: IpAddr) -> bool {
        self.infrastructure.contains(ip)
            || self.internal.ranges.contains(ip)
            || self.is_in_pod_network(ip)
    }

    pub fn report_pod_ranges(
        &mut self,
        node: &String,
        ranges: Vec<IpNet>,
        affected: &mut Affected,
    ) {
        let ranges = Some(ranges).filter(|ranges| !ranges.is_empty());
        affected.elections |= changes(&mut self.internal.reported, node, ranges);
    }

    fn is_a_pods(&self, ip: IpAddr) -> bool {
        self.pods_by_address.get(&ip).next().is_some()
    }

    /// Tells whether they changed.
    pub(super) fn survey_internal(&mut self, affected: &mut Affected) -> bool {
        let nodes = || self.nodes.values();
        let mut networks: BTreeSet<_> = (nodes().flat_map(|node| &node.pod_networks))
            .chain(self.service_networks.values().flatten())
            .chain(&self.settings.internal_networks)
            .map(IpNet::trunc)
            .collect();
        let ranges = networks.iter().chain(self.internal.reported.values().flatten()).collect();
        networks.extend(nodes().flat_map(|node| &node.addresses).map(|ip| IpNet::from(*ip)));
        let changed = &networks ^ &self.internal.networks;
        for network in &changed {
            let pods = self.pods_by_address.keys(network.network()..=network.broadcast());
            affected.networks.extend(pods.map(|ip| IpNet::from(*ip)).chain([*network]));
        }
        (self.internal.addresses, self.internal.networks) = (networks.iter().collect(), networks);
        std::mem::replace(&mut self.internal.ranges, ranges) != self.internal.ranges
            || !changed.is_empty()
    }
}
