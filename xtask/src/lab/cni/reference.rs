//! The pod networks that are made of the reference CNI plugins, each shaped like a well-known CNI.

use anyhow::Result;
use serde_json::json;

use super::vxlan::{VXLAN_MTU, route_over_vxlan};
use crate::lab::{Cni, Fabric, Family, Host, Options, on_disk};
use crate::workspace;

pub(super) const CLUSTER_CIDRS: [&str; 2] = ["10.244.0.0/16", "fd00:10:244::/48"];

/// The first address of a node's pod range.
fn pod_network(node: u8, family: Family) -> String {
    match family {
        Family::V4 => format!("10.244.{node}.0"),
        Family::V6 => format!("fd00:10:244:{node}::"),
    }
}

pub fn pod_cidr(node: u8, family: Family) -> String {
    format!("{}/{}", pod_network(node, family), family.subnet_length())
}

/// Does on one node what a CNI's agent would: its configuration file, routes and masquerade.
pub(super) fn install(node: u8, options: &Options) -> Result<()> {
    let host = Host::Node(node);
    let file = on_disk(host, "/etc/cni/net.d/10-lab.conflist");
    workspace::write(&file, configuration(node, options.cni))?;
    let others = (1..=options.nodes).filter(|other| *other != node);
    match options.cni {
        Cni::Vxlan => route_over_vxlan(node, others, pod_network)?,
        // Nodes in different subnets leave it to the router to know where pods are.
        _ if options.fabric == Fabric::Bgp => {
            route_directly(Host::Router, [node].into_iter())?;
        }
        _ => route_directly(host, others)?,
    }
    let [v4, v6] = CLUSTER_CIDRS;
    host.nft(&format!(
        "table inet cni {{
            chain postrouting {{
                type nat hook postrouting priority srcnat;
                ip saddr {v4} ip daddr != {v4} masquerade
                ip6 saddr {v6} ip6 daddr != {v6} ip6 daddr != ff00::/8 masquerade
            }}
        }}"
    ))
}

fn configuration(node: u8, cni: Cni) -> String {
    let mut plugin = match cni {
        Cni::Bridge | Cni::Vxlan => {
            json!({"type": "bridge", "isGateway": true, "hairpinMode": true})
        }
        _ => json!({"type": "ptp"}),
    };
    if cni == Cni::Vxlan {
        plugin["mtu"] = VXLAN_MTU.into();
    }
    plugin["ipam"] = json!({
        "type": "host-local",
        "ranges": Family::BOTH.map(|family| [json!({"subnet": pod_cidr(node, family)})]),
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    });
    json!({"cniVersion": "1.0.0", "name": "lab", "plugins": [plugin]}).to_string()
}

fn route_directly(host: Host, others: impl Iterator<Item = u8>) -> Result<()> {
    let routes = others.flat_map(|other| {
        Family::BOTH.map(|family| {
            let via = Host::Node(other).address(family);
            format!("route add {} via {via}\n", pod_cidr(other, family))
        })
    });
    host.ip(&routes.collect::<String>())
}
