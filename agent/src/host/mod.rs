//! The node's own network: its links, their addresses and gateways, and their neighbours.

pub(crate) mod netlink;
pub mod packet_socket;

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
    /// For a member of a bond or bridge, that link, which is where we meet its packets.
    pub master: Option<u32>,
    /// The kind that a CNI makes for each pod.
    pub paired: bool,
    pub is_bridge: bool,
    /// VXLAN, Geneve or a port of Open vSwitch.
    pub is_overlay: bool,
    /// For a VLAN, the link that carries it.
    pub vlan_parent: Option<u32>,
    /// Global ones only.
    pub addresses: BTreeSet<IpNet>,
    /// The next hops of its default routes.
    pub gateways: BTreeSet<IpAddr>,
    /// The same, in other tables than the main one.
    pub side_gateways: BTreeSet<IpAddr>,
    /// With no such route, the MAC that outside traffic has been seen to come from.
    pub router: Option<Mac>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub links: BTreeMap<u32, HostLink>,
    /// By link and address.
    pub neighbours: BTreeMap<(u32, IpAddr), Mac>,
    pub routes: Arc<Routes>,
}

/// The main table's routes to networks, by destination and metric. The default routes are left out.
pub type Routes = BTreeMap<(IpNet, u32), NextHop>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NextHop {
    /// 0 for a blackhole.
    pub link: u32,
    pub gateway: Option<IpAddr>,
}

impl HostLink {
    pub fn is_usable(&self) -> bool {
        self.up && self.master.is_none()
    }

    pub fn is_on_subnet_of(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|network| network.contains(&ip))
    }

    /// Whether it leads to a network, as opposed to one pod or nowhere.
    pub fn has_a_network(&self) -> bool {
        let is_subnet = |network: &IpNet| network.prefix_len() < network.max_prefix_len();
        !self.gateways.is_empty() || self.addresses.iter().any(|a| !self.paired || is_subnet(a))
    }
}

impl Host {
    /// Each member of a bond or bridge, and that link.
    pub fn members(&self) -> impl Iterator<Item = (u32, u32)> {
        self.links.values().filter_map(|link| Some((link.index, link.master?)))
    }

    pub fn carries_vlans(&self, index: u32) -> bool {
        self.links.values().any(|link| link.vlan_parent == Some(index))
    }
}
