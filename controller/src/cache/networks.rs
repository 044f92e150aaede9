//! The addresses and networks that the cluster itself uses.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use ipnet::IpNet;

use super::affected::Affected;
use super::nodes::Nodes;
use super::workloads::Workloads;
use crate::collections::{AddressSet, changes};
use crate::settings::Settings;

#[derive(Default)]
pub struct Networks {
    /// The subnets of the nodes' links.
    pub segments: BTreeSet<IpNet>,
    /// The addresses of nodes, gateways and API servers, and those that each segment reserves.
    pub infrastructure: AddressSet,
    /// The ranges of pods and Services, including `reported_pod_ranges`. No class hands these out.
    pub cluster_ranges: AddressSet,
    /// The networks of pods, Services and nodes. Traffic to them never leaves as a public address.
    pub(super) internal: BTreeSet<IpNet>,
    /// The same networks, as a set to look addresses up in.
    pub(super) internal_addresses: AddressSet,
    /// The networks of each ServiceCIDR.
    service_networks: BTreeMap<String, Vec<IpNet>>,
    /// The pod ranges that each node has found in its routes.
    reported_pod_ranges: BTreeMap<String, Vec<IpNet>>,
}

impl Networks {
    pub fn set_service_cidr(
        &mut self,
        name: &String,
        new: Option<Vec<IpNet>>,
        affected: &mut Affected,
    ) {
        affected.elections |= changes(&mut self.service_networks, name, new);
    }

    pub fn report_pod_ranges(
        &mut self,
        node: &String,
        ranges: Vec<IpNet>,
        affected: &mut Affected,
    ) {
        let ranges = Some(ranges).filter(|ranges| !ranges.is_empty());
        affected.elections |= changes(&mut self.reported_pod_ranges, node, ranges);
    }

    /// Rebuilds `segments` and `infrastructure`. Returns whether `infrastructure` changed.
    pub fn refresh_infrastructure(&mut self, nodes: &Nodes, workloads: &Workloads) -> bool {
        let links = || nodes.links.values().flatten();
        self.segments = links().flat_map(|link| &link.subnets).map(IpNet::trunc).collect();
        let mut used = AddressSet::default();
        let of_nodes = nodes.objects.values().flat_map(|node| node.addresses.iter().copied());
        of_nodes
            .chain(links().flat_map(|link| &link.subnets).map(IpNet::addr))
            .chain(links().flat_map(|link| link.gateways.iter().copied()))
            .chain(workloads.api_server_addresses())
            .for_each(|ip| used.set(ip, true));
        // Point-to-point subnets (/31 and /127) have no network or broadcast address.
        for segment in
            self.segments.iter().filter(|net| net.max_prefix_len() - net.prefix_len() > 1)
        {
            used.set(segment.network(), true);
            if segment.addr().is_ipv4() {
                used.set(segment.broadcast(), true);
            }
        }
        mem::replace(&mut self.infrastructure, used) != self.infrastructure
    }

    /// Rebuilds the internal networks and `cluster_ranges`. Returns whether either changed.
    pub fn refresh_internal(
        &mut self,
        nodes: &Nodes,
        workloads: &Workloads,
        settings: &Settings,
        affected: &mut Affected,
    ) -> bool {
        let nodes = || nodes.objects.values();
        let mut networks: BTreeSet<_> = (nodes().flat_map(|node| &node.pod_networks))
            .chain(self.service_networks.values().flatten())
            .chain(&settings.internal_networks)
            .map(IpNet::trunc)
            .collect();
        let ranges = networks.iter().chain(self.reported_pod_ranges.values().flatten()).collect();
        networks.extend(nodes().flat_map(|node| &node.addresses).map(|ip| IpNet::from(*ip)));
        let changed = &networks ^ &self.internal;
        for network in &changed {
            let pods = workloads.pods_by_address.keys(network.network()..=network.broadcast());
            affected.networks.extend(pods.map(|ip| IpNet::from(*ip)).chain([*network]));
        }
        (self.internal_addresses, self.internal) = (networks.iter().collect(), networks);
        mem::replace(&mut self.cluster_ranges, ranges) != self.cluster_ranges || !changed.is_empty()
    }
}
