//! The node's own network: its links, their addresses and gateways, and their neighbours.

pub(crate) mod neighbour;
pub(crate) mod netlink;
mod netlink_events;
mod nexthops;
pub mod packet_socket;
pub(crate) mod prober;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_ebpf::Mac;

/// An Ethernet link.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostLink {
    pub index: u32,
    pub name: String,
    pub mac: Mac,
    pub mtu: u32,
    pub up: bool,
    /// The bond or bridge that this link is a member of, which is where our programs see its
    /// packets.
    pub master: Option<u32>,
    /// Whether this is a veth or netkit link, as a CNI makes for each pod.
    pub paired: bool,
    pub is_bridge: bool,
    /// Whether this is VXLAN, Geneve or a port of Open vSwitch.
    pub is_overlay: bool,
    /// For a VLAN, the link that carries it.
    pub vlan_parent: Option<u32>,
    /// The link's addresses of global scope.
    pub addresses: BTreeSet<IpNet>,
    /// The next hops of the link's default routes in the main table.
    pub gateways: BTreeSet<IpAddr>,
    /// The next hops of the link's default routes in other tables.
    pub side_gateways: BTreeSet<IpAddr>,
    /// For a link with no default route, the MAC that outside traffic has been seen to come from.
    pub router: Option<Mac>,
    /// Whether its switch port has been seen to drop packets with a foreign source address.
    pub filters_sources: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub links: BTreeMap<u32, HostLink>,
    /// The kernel's neighbour table, by link and address.
    pub neighbours: BTreeMap<(u32, IpAddr), Mac>,
    pub routes: Arc<Routes>,
}

/// The main table's routes to networks, by destination and metric. The default routes are left out.
pub type Routes = BTreeMap<(IpNet, u32), NextHop>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NextHop {
    /// The link's index, or 0 for a blackhole route.
    pub link: u32,
    pub gateway: Option<IpAddr>,
}

impl HostLink {
    pub fn is_usable(&self) -> bool {
        self.up && self.master.is_none()
    }

    /// The next hops of the link's default routes in every table, with those of the main table
    /// first.
    pub fn all_gateways(&self) -> impl Iterator<Item = IpAddr> {
        self.gateways.iter().chain(&self.side_gateways).copied()
    }

    pub fn is_on_subnet_of(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|network| network.contains(&ip))
    }

    /// Whether the link leads to a network, as opposed to one pod or nowhere.
    pub fn has_a_network(&self) -> bool {
        let is_subnet = |network: &IpNet| network.prefix_len() < network.max_prefix_len();
        !self.gateways.is_empty() || self.addresses.iter().any(|a| !self.paired || is_subnet(a))
    }
}

impl Host {
    pub fn usable_links(&self) -> impl Iterator<Item = &HostLink> {
        self.links.values().filter(|link| link.is_usable())
    }

    /// Each member of a bond or bridge, paired with that bond or bridge.
    pub fn members(&self) -> impl Iterator<Item = (u32, u32)> {
        self.links.values().filter_map(|link| Some((link.index, link.master?)))
    }

    pub fn carries_vlans(&self, index: u32) -> bool {
        self.links.values().any(|link| link.vlan_parent == Some(index))
    }
}
