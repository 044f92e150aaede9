//! The cluster that the controller would describe to a node under test.

use std::net::IpAddr;

use lodestone_proto::agent as wire;

use crate::build::node_mac;

/// How many nodes a snapshot lists. The last is in another subnet.
pub const NODES: u8 = 7;
pub const PROBE_KEY: [u8; 16] = *b"sixteen bytes...";

pub fn networks(node: u8) -> [String; 2] {
    if node == NODES {
        return ["192.0.2.17/24", "2001:db8:2::17/64"].map(String::from);
    }
    [format!("203.0.113.{}/24", 10 + node), format!("2001:db8:113::{}/64", 10 + node)]
}

/// A node's IPv4 and IPv6 addresses.
pub fn node_addresses(node: u8) -> [IpAddr; 2] {
    networks(node).map(|network| network.split('/').next().unwrap().parse().unwrap())
}

pub fn snapshot(addresses: &[wire::Address]) -> wire::Update {
    let node = |node| {
        let mac = lodestone_ebpf::Mac::new(node_mac(node)).to_string();
        let link = wire::Link { mac, addresses: networks(node).into(), ..Default::default() };
        let addresses = node_addresses(node).map(|ip| ip.to_string()).into();
        wire::Node {
            name: format!("node{node}"),
            links: vec![link],
            addresses,
            ..Default::default()
        }
    };
    wire::Update {
        snapshot: true,
        nodes: (1..=NODES).map(node).collect(),
        addresses: addresses.to_vec(),
        internal_networks: ["10.244.0.0/16", "fd00:244::/32"].map(String::from).into(),
        probe_key: PROBE_KEY.into(),
        ..Default::default()
    }
}
