//! This node, and what its programs have to say to its agent.

use bytemuck::{Pod, Zeroable};

use crate::{Ip, Link, Mac, ProbeKey};

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct ThisNode {
    pub key: ProbeKey,
    /// The hash of its name. 0 until the controller has been heard, so that a node that has
    /// rebooted answers no probe.
    pub id: u64,
    /// Opens each tunnelled packet. No pod can learn it, so masquerade gains a pod nothing.
    pub cookie: u64,
    /// Its ends of the tunnel: IPv4, then IPv6.
    pub addresses: [Ip; 2],
    /// The largest packet that fits the tunnel, or 0 if nothing is tunnelled.
    pub tunnel_mtu: u32,
    /// Non-zero while it is cut off. It then answers no ARP or NDP from the wire.
    pub isolated: u16,
    /// Non-zero if some address's packets must not leave by the node's own routes.
    pub has_detours: u8,
    /// Non-zero if some address's flows may take [`Shortcut`](crate::Shortcut)s.
    pub has_fast_path: u8,
    /// A copy of the first entry of `LINKS`, which is often the only one, and quicker to reach here.
    pub first_link: Link,
    pub first_link_index: u32,
    /// Non-zero if some pod has a [`PodLink`](crate::PodLink).
    pub has_identities: u16,
    /// Non-zero if one of those is a gateway's, and has another's programs.
    pub has_gateway_beside_programs: u16,
}

/// Between nodes that share no segment. Probes use the port too.
pub mod tunnel {
    use crate::Mac;

    pub const PORT: u16 = 7745;

    /// The IP and UDP headers, and the cookie.
    #[inline(always)]
    pub const fn overhead(ipv6: bool) -> u32 {
        if ipv6 { 40 + 8 + 8 } else { 20 + 8 + 8 }
    }

    /// The source that a frame is given when it comes out of the tunnel.
    #[inline(always)]
    pub fn mac() -> Mac {
        Mac::new(*b"\x02LODE\x01")
    }
}

/// A packet that the programs cannot serve goes to the agent under this Ethernet type, for an
/// answer or a second try. In place of its source MAC it has an [`Errand`].
pub const ERRAND_ETHER_TYPE: u16 = 0x88b6;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Errand {
    /// A [`DropReason`](crate::DropReason).
    pub reason: u16,
    /// For a packet that is too big, the size that would fit.
    pub mtu: u16,
    pub padding: u16,
}

/// What the programs have noticed about a public address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Note {
    pub address: Ip,
    /// For a visitor: its address, and the link and MAC that it came by.
    pub from: Ip,
    pub link: u32,
    pub mac: Mac,
    pub kind: u16,
    /// For an untranslated packet, its [`DropReason`](crate::DropReason).
    pub reason: u32,
}

impl Note {
    /// Its ports on this node are filling up.
    pub const PORT_PRESSURE: u16 = 1;
    /// A packet for it has come in on a link whose router the node does not know.
    pub const VISITOR: u16 = 2;
    /// A packet that came in on `link` could not wear its pod's identity. There is no address.
    pub const UNTRANSLATED: u16 = 3;
}
