//! A VXLAN overlay between the nodes, with static routes and neighbours.

use anyhow::Result;

use crate::lab::{Fabric, Family, Host};
use crate::process::Run;

pub(super) const VXLAN_MTU: u16 = 1450;

/// Routes to the other nodes' pods over VXLAN. The link has the first address of the node's pod
/// range, so that is the source of the node's own packets to remote pods.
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
