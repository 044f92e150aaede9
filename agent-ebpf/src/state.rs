//! What the agent writes and the programs read.

use bytemuck::{Pod, Zeroable};

use crate::{Ip, Mac, Port, Protocol, Tick};

/// A link that has our programs.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Link {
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

/// The way to another node.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Peer {
    /// The hash of the node's name, by which a restarted agent finds its slot again.
    pub id: u64,
    pub mac: Mac,
    pub own_mac: Mac,
    /// 0 when it shares no segment with this node.
    pub link: u32,
    /// Its ends of the tunnel, IPv4 then IPv6, each unset unless this node has the family too.
    pub addresses: [Ip; 2],
}

/// A port of a public address. `index` numbers its pages of buckets, or its ready endpoints.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct FrontendKey {
    pub ip: Ip,
    pub port: Port,
    pub protocol: Protocol,
    padding: u8,
    pub index: u32,
}

impl FrontendKey {
    #[inline(always)]
    pub const fn new(ip: Ip, port: Port, protocol: Protocol) -> Self {
        Self { ip, port, protocol, padding: 0, index: 0 }
    }

    /// Names the page whose buckets are an outbound identity's port blocks.
    #[inline(always)]
    pub const fn of_blocks(ip: Ip) -> Self {
        Self::new(ip, Port(0), Protocol(0))
    }

    #[inline(always)]
    pub const fn is_same_port(&self, other: &Self) -> bool {
        self.ip.is(&other.ip) && self.port.0 == other.port.0 && self.protocol.0 == other.protocol.0
    }

    #[inline(always)]
    pub const fn at(self, index: u32) -> Self {
        Self { index, ..self }
    }
}

pub const BUCKETS_PER_PAGE: usize = 256;

/// Which clients may call a port. Higher numbers name lists that several ports of an address share.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct SourceList(pub u16);

impl SourceList {
    pub const ANYONE: Self = Self(0);
    /// A list that the port has to itself.
    pub const OWN: Self = Self(1);

    /// What the list's keys have for a protocol and a port.
    #[inline(always)]
    pub const fn name(self, protocol: Protocol, port: Port) -> (Protocol, Port) {
        if self.0 == Self::OWN.0 { (protocol, port) } else { (Protocol(0), Port(self.0)) }
    }
}

/// One page of a port's hash buckets. A port with many endpoints has several.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Frontend {
    /// The number of pages, a power of two, less one.
    pub page_mask: u32,
    /// A hash of this node's endpoints, ready or not, or 0 if it has none. A flow that has seen
    /// this value knows that its pod is still listed.
    pub local_set: u32,
    pub local_ready: u32,
    /// With affinity, only the client's address is hashed.
    pub affinity_seconds: u32,
    /// Non-zero if this node's own endpoints take the new flows that reach it from outside.
    pub keeps_local: u8,
    /// Non-zero if the CNI's own datapath serves the port.
    pub is_delegated: u8,
    pub sources: SourceList,
    /// The node that takes each bucket's new flows.
    pub owners: [NodeSlot; BUCKETS_PER_PAGE],
}

/// Where this node sends a packet whose flow it does not know.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Hop {
    first_and_moved: u16,
    /// The node after this one in the bucket's list, or [`NodeSlot::NONE`] at its end.
    pub next: NodeSlot,
}

impl Hop {
    const MOVED: u16 = 1 << 15;
    pub const NOWHERE: Self = Self::new(NodeSlot::NONE, NodeSlot::NONE, false);

    pub const fn new(first: NodeSlot, next: NodeSlot, moved: bool) -> Self {
        Self { first_and_moved: first.0 | if moved { Self::MOVED } else { 0 }, next }
    }

    /// Where a search starts: the head of the list, apart from this node.
    #[inline(always)]
    pub const fn first(self) -> NodeSlot {
        NodeSlot(self.first_and_moved & !Self::MOVED)
    }

    /// Whether the bucket came to this node before [`SearchPage::moved_until`].
    #[inline(always)]
    pub const fn moved(self) -> bool {
        self.first_and_moved & Self::MOVED != 0
    }
}

/// The twin of a [`Frontend`] page, for a port with endpoints on several nodes.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct SearchPage {
    /// Until then, another node may have a UDP flow of a moved bucket that we have not seen.
    pub moved_until: Tick,
    pub hops: [Hop; BUCKETS_PER_PAGE],
    /// The same in the list of lost nodes, which is one for all buckets.
    pub lost: Hop,
}

/// A pod's address and port.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct Endpoint {
    pub ip: Ip,
    pub port: Port,
    /// Non-zero for a server outside the cluster, whose replies come back from the wire.
    pub is_external: u16,
    padding: u32,
}

impl Endpoint {
    #[inline(always)]
    pub const fn new(ip: Ip, port: Port) -> Self {
        Self { ip, port, is_external: 0, padding: 0 }
    }
}

/// A client's pod, or with an unset one, that it is on another node.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Affinity {
    pub pod: Endpoint,
    pub seen: Tick,
    pub padding: u32,
}
