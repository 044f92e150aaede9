//! Keeps the tunnel's next hops in the kernel's neighbour table. The programs only read that
//! table, so an entry that the node's own traffic does not need would be missing, or would expire.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use lodestone_ebpf::tunnel;

use crate::desired::Desired;
use crate::host::Host;
use crate::plan::NodeId;
use crate::plan::links;

/// How many nodes each refresh sends to. A few routers lead to all of them, so a sample is enough.
const AT_A_TIME: usize = 32;

/// The tunnel addresses of the nodes that share no segment with this one.
#[derive(Default, PartialEq)]
pub struct TunnelNextHops(Vec<IpAddr>);

impl TunnelNextHops {
    pub fn new(this: &str, desired: &Desired, hooked: &Host) -> Self {
        let own = desired.internal_ips(this);
        let far = desired.nodes.iter().filter(|(name, node)| {
            *name != this && !links::is_neighbour(hooked, NodeId::of(name), &node.host)
        });
        let ends = far.flat_map(|(_, node)| links::tunnel_addresses(own, &node.addresses));
        Self(ends.filter(|ip| !ip.is_unset()).map(IpAddr::from).collect())
    }

    /// Sends empty datagrams, which make the kernel resolve the next hops. The receivers ignore
    /// them.
    pub fn refresh(&self) {
        for ip in fastrand::choose_multiple(&self.0, AT_A_TIME) {
            let any: IpAddr = if ip.is_ipv4() {
                Ipv4Addr::UNSPECIFIED.into()
            } else {
                Ipv6Addr::UNSPECIFIED.into()
            };
            // Errors are ignored: if there is no route, the programs count the packets that they
            // drop.
            let _ = UdpSocket::bind((any, 0))
                .and_then(|socket| socket.send_to(&[], (*ip, tunnel::PORT)));
        }
    }
}
