//! Which nodes this node probes, and over which links.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use lodestone_ebpf::{Mac, ProbeKey};

use super::gateway::Gateway;
use crate::desired::Desired;
use crate::host::Host;
use crate::plan::NodeId;
use crate::plan::egress_route::PublicSegment;
use crate::plan::{Incarnations, links};

/// A pseudo link index for the nodes on none of our public segments, which are probed over UDP.
pub const ROUTED: u32 = 0;

#[derive(Clone, Default, PartialEq)]
pub struct ProbeConfig {
    pub key: ProbeKey,
    pub listed: Incarnations,
    pub names: BTreeMap<NodeId, String>,
    pub links: BTreeMap<u32, PublicLink>,
    pub routed: BTreeMap<NodeId, IpAddr>,
    /// False on a node that has no public segment and no BGP. It could only watch the management
    /// network, whose loss is no reason to move an address.
    pub watches_routed: bool,
    /// The gateway of each link, including [`ROUTED`].
    pub gateways: BTreeMap<u32, Gateway>,
}

#[derive(Clone, PartialEq)]
pub struct PublicLink {
    pub mac: Mac,
    pub peers: BTreeMap<NodeId, Mac>,
}

impl ProbeConfig {
    pub fn new(
        node: &str,
        desired: &Desired,
        hooked: &Host,
        public: &BTreeSet<PublicSegment>,
    ) -> Self {
        let Some(key) = desired.probe_key else { return Self::default() };
        let watches_routed = !public.is_empty() || !desired.route_policies.is_empty();
        let mut config = Self { key, watches_routed, ..Self::default() };
        let public_links = || public.iter().filter_map(|one| hooked.links.get(&one.link));
        for link in public_links() {
            config.links.insert(link.index, PublicLink { mac: link.mac, peers: BTreeMap::new() });
            let named =
                public.iter().filter(|one| one.link == link.index).flat_map(|one| one.gateway);
            config.gateways.extend(Gateway::of(hooked, link, named).map(|one| (link.index, one)));
        }
        let default_gateway = hooked.links.values().find_map(|link| Gateway::of(hooked, link, []));
        config.gateways.extend(default_gateway.map(|gateway| (ROUTED, gateway)));

        let own = desired.internal_ips(node);
        for (name, peer) in &desired.nodes {
            let id = NodeId::of(name);
            config.listed.insert(id, peer.incarnation);
            config.names.insert(id, name.clone());
            if name == node {
                continue;
            }
            let mut is_near = false;
            for path in links::paths_to(hooked, id, &peer.host) {
                if let Some(link) = config.links.get_mut(&path.link) {
                    link.peers.insert(id, path.mac);
                    is_near = true;
                }
            }
            // While a public link is down, its peers look remote, but must not be probed over UDP.
            let is_on_a_dead_link = public_links().any(|link| !link.up);
            let address =
                links::tunnel_addresses(own, &peer.addresses).into_iter().find(|ip| !ip.is_unset());
            config.routed.extend(
                address.filter(|_| !is_near && !is_on_a_dead_link).map(|ip| (id, ip.into())),
            );
        }
        config
    }
}
