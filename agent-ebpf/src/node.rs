//! This node, its uplinks, and the other nodes.

use bytemuck::{Pod, Zeroable};

use crate::{Ip, Mac, ProbeKey};

/// A link to the network, with the ingress and egress programs attached.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Uplink {
    pub mac: Mac,
    /// Non-zero when XDP sees each packet before TC does.
    pub has_xdp: u8,
    /// Non-zero if the agent wants to hear which MAC outside traffic comes from.
    pub seeks_router: u8,
}

pub const MAX_NODES: u32 = 8192;

/// A node's index in the table of [`Peer`]s. Each node numbers the others for itself.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct NodeSlot(pub u16);

impl NodeSlot {
    pub const NONE: Self = Self(0);
    pub const THIS_NODE: Self = Self(1);
    pub const FIRST_PEER: Self = Self(2);
}

/// Another node, and how to reach it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Peer {
    /// The hash of the node's name, by which a restarted agent finds its slot again.
    pub id: u64,
    pub mac: Mac,
    pub own_mac: Mac,
    /// The link on which this node has it as a neighbour, or 0 if there is none. It may have the bit
    /// [`Self::BY_TUNNEL`].
    pub link: u32,
    /// Its ends of the tunnel, IPv4 then IPv6, each unset unless this node has the family too.
    pub addresses: [Ip; 2],
}

impl Peer {
    /// Set for a neighbour whose switch would drop a packet with a client's source address.
    pub const BY_TUNNEL: u32 = 1 << 31;

    #[inline(always)]
    pub const fn needs_the_tunnel(&self) -> bool {
        self.link.cast_signed() <= 0
    }

    #[inline(always)]
    pub const fn shared_link(&self) -> u32 {
        self.link & !Self::BY_TUNNEL
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ThisNode {
    pub key: ProbeKey,
    /// The hash of the node's name. It is 0 until the controller has been heard, so that a node
    /// that has rebooted answers no probe.
    pub id: u64,
    /// The secret in each tunnel header. A pod cannot learn it, so a masqueraded pod cannot pass for
    /// its node.
    pub cookie: u64,
    /// The node's tunnel endpoints: IPv4, then IPv6.
    pub addresses: [Ip; 2],
    /// The largest packet that fits the tunnel, or 0 if nothing is tunnelled.
    pub tunnel_mtu: u32,
    /// Non-zero while the node is cut off. It then answers no ARP or NDP from the wire.
    pub isolated: u16,
    /// Non-zero if some address has an egress route or a relay.
    pub has_egress_routes: u8,
    /// Non-zero if some address's flows may be [offloaded](crate::OffloadedFlow).
    pub has_fast_path: u8,
    /// A copy of the first entry of `LINKS`, which is often the only one, and quicker to reach here.
    pub first_link: Uplink,
    pub first_link_index: u32,
    /// Non-zero if some pod has a [`PodLink`](crate::PodLink).
    pub has_identities: u16,
    /// Non-zero if a gateway pod's link has a TC program that is not ours.
    pub has_gateway_beside_programs: u16,
}

/// The UDP tunnel between nodes that cannot steer to each other by MAC. Liveness probes use its port too.
pub mod tunnel {
    use crate::Mac;

    pub const PORT: u16 = 7745;

    /// The IP and UDP headers, and the cookie.
    #[inline(always)]
    pub const fn overhead(ipv6: bool) -> u32 {
        if ipv6 { 40 + 8 + 8 } else { 20 + 8 + 8 }
    }

    /// The source MAC of a frame that has come out of the tunnel.
    #[inline(always)]
    pub fn mac() -> Mac {
        Mac::new(*b"\x02LODE\x01")
    }
}
