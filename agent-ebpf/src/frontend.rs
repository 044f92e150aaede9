//! Load balancing: a frontend is one port of a public address, and its hash buckets name nodes.

use bytemuck::{Pod, Zeroable};

use crate::{Endpoint, Ip, NodeSlot, Port, Protocol, Tick};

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

    /// The key of the page that names the owner of each port block of an outbound identity.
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

    /// The protocol and port under which this list is kept in `SOURCES`.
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
    /// How many of this node's endpoints are ready.
    pub local_ready: u32,
    /// The time-out of client affinity, or 0. With affinity, the client's port is not hashed.
    pub affinity_seconds: u32,
    /// Non-zero if this node's own endpoints take the new flows that reach it from outside.
    pub keeps_local: u8,
    /// Non-zero if the CNI's own datapath serves the port.
    pub is_delegated: u8,
    pub sources: SourceList,
    /// The node that takes each bucket's new flows.
    pub owners: [NodeSlot; BUCKETS_PER_PAGE],
}

/// This node's place in one bucket's daisy chain: where it sends a packet whose flow it lacks.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct ChainHop {
    first_and_moved: u16,
    /// The node after this one in the chain, or [`NodeSlot::NONE`] at its end.
    pub next: NodeSlot,
}

impl ChainHop {
    const MOVED: u16 = 1 << 15;
    pub const NOWHERE: Self = Self::new(NodeSlot::NONE, NodeSlot::NONE, false);

    pub const fn new(first: NodeSlot, next: NodeSlot, moved: bool) -> Self {
        Self { first_and_moved: first.0 | if moved { Self::MOVED } else { 0 }, next }
    }

    /// The first node of the chain, apart from this one.
    #[inline(always)]
    pub const fn first(self) -> NodeSlot {
        NodeSlot(self.first_and_moved & !Self::MOVED)
    }

    /// Whether the bucket came to this node before [`ChainPage::moved_until`].
    #[inline(always)]
    pub const fn moved(self) -> bool {
        self.first_and_moved & Self::MOVED != 0
    }
}

/// The daisy chains of a [`Frontend`] page. Only a port with endpoints on several nodes has them.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct ChainPage {
    /// Until then, another node may have a UDP flow of a moved bucket that we have not seen.
    pub moved_until: Tick,
    pub hops: [ChainHop; BUCKETS_PER_PAGE],
    /// This node's place in the chain of lost nodes, which all buckets share.
    pub lost: ChainHop,
}

/// The pod that a client last had. An unset `pod` says that it is on another node.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Affinity {
    pub pod: Endpoint,
    pub seen: Tick,
    pub padding: u32,
}
