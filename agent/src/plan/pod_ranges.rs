//! Infers pod ranges from this node's routes, for a CNI whose ranges the Node objects do not list.
//!
//! A range that is missed costs little: the controller names each pod's address about a second
//! after the pod starts. A network that is mistaken for a pod range would let identities' packets
//! out as the node. So a route counts only if it is tied to a pod, and does not lead to a router.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use lodestone_ebpf::Ip;

use super::PlanInputs;
use crate::host::{NextHop, Routes};

/// `plain_links` are the Ethernet links that are not overlays.
pub fn learn(inputs: &PlanInputs, routes: &Routes, plain_links: &BTreeSet<u32>) -> Vec<IpNet> {
    let nodes = inputs.desired.nodes.values();
    let nodes = nodes.flat_map(|node| {
        let on_links = node.host.links.values().flat_map(|link| &link.addresses);
        on_links.map(IpNet::addr).chain(node.addresses.iter().map(|ip| Ip::into(*ip)))
    });
    let single = inputs.desired.internal_networks.keys();
    let single = single.filter(|network| network.prefix_len() == network.max_prefix_len());
    let sandboxes = inputs.sandboxes.values();
    RouteClassifier {
        routes,
        plain_links,
        uplinks: inputs.hooked.links.keys().copied().collect(),
        nodes: nodes.collect(),
        local_pods: sandboxes.flat_map(|sandbox| &sandbox.pod.addresses).copied().collect(),
        named: single.map(IpNet::addr).collect(),
    }
    .ranges()
}

struct RouteClassifier<'a> {
    routes: &'a Routes,
    plain_links: &'a BTreeSet<u32>,
    uplinks: BTreeSet<u32>,
    nodes: BTreeSet<IpAddr>,
    local_pods: Vec<IpAddr>,
    /// The single addresses that the controller calls internal: pods' and nodes'.
    named: BTreeSet<IpAddr>,
}

impl RouteClassifier<'_> {
    fn ranges(&self) -> Vec<IpNet> {
        let local: Vec<_> = self.local_pods.iter().filter_map(|pod| self.route_to(*pod)).collect();
        // The CNI's own links, such as `cilium_host` or `ovn0`, also lead to the other nodes' pods.
        let own_links = local.iter().filter(|(network, hop)| self.is_the_cnis(network, hop));
        let own_links: BTreeSet<_> = own_links.map(|(_, hop)| hop.link).collect();
        let is_a_pod_range = |((network, _), hop): &(&(IpNet, u32), &NextHop)| match hop.link {
            // Calico has a blackhole route for each of this node's blocks.
            0 => local.iter().any(|(block, _)| block == network),
            link => own_links.contains(&link) || self.leads_to_remote_pods(network, hop),
        };
        self.routes.iter().filter(is_a_pod_range).map(|((network, _), _)| *network).collect()
    }

    fn route_to(&self, ip: IpAddr) -> Option<(IpNet, NextHop)> {
        (1..IpNet::from(ip).prefix_len()).rev().find_map(|length| {
            let network = IpNet::new_assert(ip, length).trunc();
            let (_, hop) = self.routes.range((network, 0)..=(network, u32::MAX)).next()?;
            Some((network, *hop))
        })
    }

    /// Whether a route that covers a local pod is the CNI's, and not one to a router. Cilium's
    /// route has a gateway, but that is the node itself, inside the range.
    fn is_the_cnis(&self, network: &IpNet, hop: &NextHop) -> bool {
        let is_a_router = |gateway: IpAddr| {
            self.plain_links.contains(&hop.link)
                && self.route_to(gateway).is_none_or(|(around, _)| around != *network)
        };
        !self.uplinks.contains(&hop.link) && !hop.gateway.is_some_and(is_a_router)
    }

    fn leads_to_remote_pods(&self, network: &IpNet, hop: &NextHop) -> bool {
        let is_a_node =
            |gateway| self.nodes.contains(&gateway) || !self.plain_links.contains(&hop.link);
        let mut within = self.named.range(network.network()..=network.broadcast());
        hop.gateway.is_some_and(is_a_node) && within.any(|ip| !self.nodes.contains(ip))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPLINK: u32 = 1;
    const SECOND: u32 = 2;
    const VETH: u32 = 3;
    const OVERLAY: u32 = 4;
    /// Every node has these, and none is a pod range.
    const OTHERS: [(&str, u32, &str); 4] = [
        ("192.0.2.0/24", UPLINK, ""),
        ("172.16.0.0/24", SECOND, ""),
        ("10.0.0.0/8", SECOND, "172.16.0.1"),
        ("172.30.0.0/16", UPLINK, "192.0.2.12"),
    ];

    /// The local pod is 10.1.1.5, and the other node, 192.0.2.12, has the pod 10.1.2.5.
    #[track_caller]
    fn learns(of_the_cni: &[(&str, u32, &str)]) {
        let route = |(network, link, gateway): &(&str, u32, &str)| {
            ((network.parse().unwrap(), 0), NextHop { link: *link, gateway: gateway.parse().ok() })
        };
        let ip = |text: &str| text.parse().unwrap();
        let classifier = RouteClassifier {
            routes: &of_the_cni.iter().chain(&OTHERS).map(route).collect(),
            plain_links: &[UPLINK, SECOND, VETH].into(),
            uplinks: [UPLINK].into(),
            nodes: [ip("192.0.2.12")].into(),
            local_pods: vec![ip("10.1.1.5")],
            named: ["10.1.1.5", "10.1.2.5", "192.0.2.12", "172.16.0.9"].map(ip).into(),
        };
        let learned: Vec<_> = classifier.ranges().iter().map(ToString::to_string).collect();
        assert_eq!(learned, of_the_cni.iter().map(|route| route.0).collect::<Vec<_>>());
    }

    #[test]
    fn each_cnis_ranges_are_learned_and_no_others() {
        let cilium = ("10.1.1.0/24", VETH, "10.1.1.9");
        learns(&[cilium, ("10.1.2.0/24", VETH, "10.1.1.9"), ("10.1.3.0/24", VETH, "10.1.1.9")]);
        learns(&[cilium, ("10.1.2.0/24", UPLINK, "192.0.2.12")]);
        let calico = ("10.1.1.0/26", 0, "");
        learns(&[calico, ("10.1.2.0/26", OVERLAY, "10.1.2.0")]);
        learns(&[calico, ("10.1.2.0/26", UPLINK, "192.0.2.12")]);
        let kube_ovn = [("10.1.0.0/16", OVERLAY, "100.64.0.1"), ("100.64.0.0/16", OVERLAY, "")];
        learns(&kube_ovn);
        learns(&[]);
    }
}
