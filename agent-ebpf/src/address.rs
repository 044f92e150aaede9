//! The values of `ADDRESSES`. Public addresses and local pods share that map, so that a packet for
//! neither costs one look-up.

use bytemuck::{Zeroable, must_cast, must_cast_ref};

use crate::{Ip, Mac, NodeSlot};

/// A [`PublicAddress`] or a [`LocalPod`]. Their first words have no value in common, and tell them apart.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct AddressEntry([u64; 8]);

impl AddressEntry {
    #[inline(always)]
    pub fn public(&self) -> Option<&PublicAddress> {
        Some(must_cast_ref::<_, PublicAddress>(self))
            .filter(|public| public.mode.0 < SnatMode::CNI.0)
    }

    #[inline(always)]
    pub fn pod(&self) -> Option<&LocalPod> {
        Some(must_cast_ref::<_, LocalPod>(self)).filter(|pod| pod.snat.0 >= SnatMode::CNI.0)
    }
}

impl From<PublicAddress> for AddressEntry {
    fn from(public: PublicAddress) -> Self {
        must_cast(public)
    }
}

impl From<LocalPod> for AddressEntry {
    fn from(pod: LocalPod) -> Self {
        must_cast(pod)
    }
}

/// What a public address is used for.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct AddressMode(u32);

impl AddressMode {
    /// A claim holds the address, and nothing uses it. The node does not answer for it.
    pub const UNATTACHED: Self = Self(0);
    /// Services, an outbound identity or both use ports of the address.
    pub const PORTS: Self = Self(1);
    /// One pod has every port and protocol, by one-to-one NAT.
    pub const ONE_TO_ONE: Self = Self(2);
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct PublicAddress {
    pub mode: AddressMode,
    /// The index of its [`Traffic`](crate::Traffic) and [`Usage`](crate::Usage).
    pub counters: u32,
    /// The link on which this node answers ARP or NDP for it, or 0.
    pub attracted_on: u32,
    /// With one-to-one NAT, the pod's node. That node also has `pod_link` and `pod`.
    pub node: NodeSlot,
    /// Non-zero if this node serves an endpoint outside the cluster.
    pub has_external: u8,
    /// Non-zero if its flows may be [offloaded](crate::OffloadedFlow).
    pub has_fast_path: u8,
    pub pod_link: u32,
    /// The egress route: the link that packets from this address must leave by, or 0 to follow the
    /// node's own routes. The next hop is `gateway` or, if that is unset, the MAC `router`.
    pub out_link: u32,
    pub pod: Ip,
    pub gateway: Ip,
    pub router: Mac,
    /// The node to tunnel packets from this address to, if this node has no link that may send them.
    pub relay: NodeSlot,
}

/// How the source of a pod's packets is translated when they leave the cluster.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct SnatMode(u32);

impl SnatMode {
    /// The pod has no identity, so the CNI decides.
    pub const CNI: Self = Self(0x100);
    /// The packets are dropped, as the pod's identity has no address of this family yet.
    pub const BLOCKED: Self = Self(0x101);
    pub const ONE_TO_ONE: Self = Self(0x102);
    /// The pod shares the address with others, on this node's port blocks.
    pub const SHARED: Self = Self(0x103);
}

/// A pod on this node that is behind a public address, or has an identity.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct LocalPod {
    pub snat: SnatMode,
    /// The [`PublicAddress::counters`] of `leaves_as`.
    pub counters: u32,
    /// The pod's link, or 0 if it is not known. A packet with this source on another pod's link is forged.
    pub link: u32,
    /// The link on which the kernel routes its packets: its own, their bridge, or 0 if unknown,
    /// as it is in Open vSwitch.
    pub routed_on: u32,
    /// Identifies the node's port blocks. It changes when they are replaced, and not when they grow.
    pub grant: u32,
    /// Non-zero if its identity has a list of destinations.
    pub has_destinations: u32,
    pub padding: [u32; 6],
    /// The address of the pod's identity.
    pub leaves_as: Ip,
}

impl LocalPod {
    #[inline(always)]
    pub fn has_identity(&self) -> bool {
        self.snat != SnatMode::CNI
    }

    #[inline(always)]
    pub fn is_in_open_vswitch(&self) -> bool {
        self.link != 0 && self.routed_on == 0
    }

    /// A pod with no identity.
    pub fn ordinary(link: u32, routed_on: u32) -> Self {
        Self { snat: SnatMode::CNI, counters: u32::MAX, link, routed_on, ..Self::zeroed() }
    }
}
