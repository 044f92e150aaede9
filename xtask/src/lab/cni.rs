//! The pod networks, and those of them that the reference plugins make in a well-known CNI's shape.

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::cni_agents::Agents;
use super::{Fabric, Family, Host, Options, cilium, ebpf_network, multus};
use crate::process::Run;
use crate::workspace;

const CLUSTER_CIDRS: [&str; 2] = ["10.244.0.0/16", "fd00:10:244::/48"];

pub(super) const VXLAN_MTU: u16 = 1450;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Cni {
    /// A routed veth for each pod, and routes between nodes, like kind's network
    #[default]
    Ptp,
    /// A bridge on each node, and routes between nodes, like Flannel's host-gw
    Bridge,
    /// A bridge on each node, and a VXLAN overlay, like Flannel's default
    Vxlan,
    /// Its own IPAM, an overlay, and eBPF host routing and masquerade, like Cilium
    Ebpf,
    /// Real Cilium, from `--cni-dir`
    Cilium,
    /// Real Multus, from `--cni-dir`, in front of `ptp`
    Multus,
}

impl Cni {
    /// The ranges that hold every pod's addresses.
    pub fn cluster_cidrs(self) -> [&'static str; 2] {
        match self {
            Self::Cilium => cilium::POOLS,
            Self::Ebpf => ebpf_network::POOLS,
            _ => CLUSTER_CIDRS,
        }
    }

    /// Whether it runs from files that the user supplies.
    pub fn is_supplied(self) -> bool {
        matches!(self, Self::Cilium | Self::Multus)
    }

    pub(super) fn agents(self) -> Option<Agents> {
        match self {
            Self::Cilium => Some(cilium::AGENTS),
            Self::Multus => Some(multus::AGENTS),
            _ => None,
        }
    }
}

/// Installs a CNI that runs as pods.
pub(super) fn deploy(options: &Options) -> Result<()> {
    match options.cni {
        Cni::Cilium => cilium::install(options),
        Cni::Multus => multus::install(options),
        _ => Ok(()),
    }
}

pub(super) fn wait_until_ready(options: &Options) -> Result<()> {
    match options.cni {
        Cni::Cilium => cilium::wait_until_ready(options),
        Cni::Multus => multus::wait_until_ready(options),
        _ => Ok(()),
    }
}

/// The first address of a node's pod range.
fn pod_network(node: u8, family: Family) -> String {
    match family {
        Family::V4 => format!("10.244.{node}.0"),
        Family::V6 => format!("fd00:10:244:{node}::"),
    }
}

pub(super) fn pod_cidr(node: u8, family: Family) -> String {
    format!("{}/{}", pod_network(node, family), family.subnet_length())
}

/// Does on one node what a CNI's agent would: its configuration file, routes and masquerade.
pub(super) fn install(node: u8, options: &Options) -> Result<()> {
    if options.cni == Cni::Cilium {
        return Ok(());
    }
    if options.cni == Cni::Ebpf {
        return ebpf_network::install(node, options);
    }
    let host = Host::Node(node);
    let file = super::on_disk(host, "/etc/cni/net.d/10-lab.conflist");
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

/// The link has the first address of the node's pod range, so the node calls remote pods from that.
pub(super) fn route_over_vxlan(
    node: u8,
    others: impl Iterator<Item = u8>,
    pod_network: fn(u8, Family) -> String,
) -> Result<()> {
    let host = Host::Node(node);
    let mac = |node: u8| format!("02:00:00:00:02:{node:02}");
    let mut commands = vec![format!(
        "link add vxlan0 up address {} mtu {VXLAN_MTU} type vxlan id 1 dev {} local {} \
         dstport 8472 nolearning",
        mac(node),
        Fabric::current().home_of(host).link(host),
        host.address(Family::V4),
    )];
    for family in Family::BOTH {
        commands.push(format!("address add {} dev vxlan0", pod_network(node, family)));
    }
    let mut tunnels = String::new();
    for other in others {
        let (mac, endpoint) = (mac(other), Host::Node(other).address(Family::V4));
        tunnels += &format!("fdb add {mac} dev vxlan0 dst {endpoint}\n");
        for family in Family::BOTH {
            let via = pod_network(other, family);
            let pods = format!("{via}/{}", family.subnet_length());
            commands.push(format!("neighbour add {via} lladdr {mac} dev vxlan0"));
            commands.push(format!("route add {pods} via {via} dev vxlan0 onlink"));
        }
    }
    host.ip(&commands.join("\n"))?;
    host.command("bridge").args(["-batch", "-"]).feed(&tunnels).map(drop)
}
