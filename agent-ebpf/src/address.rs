//! The IP addresses that the programs take an interest in. Public addresses and local pods share
//! one map, so that anyone else's packet costs one look-up.

use bytemuck::{Zeroable, must_cast, must_cast_ref};

use crate::{Ip, Mac, NodeSlot};

/// A [`Public`] or a [`Pod`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct Address([u64; 8]);

impl Address {
    #[inline(always)]
    pub fn public(&self) -> Option<&Public> {
        Some(must_cast_ref::<_, Public>(self)).filter(|public| public.service.0 < Exit::USUAL.0)
    }

    #[inline(always)]
    pub fn pod(&self) -> Option<&Pod> {
        Some(must_cast_ref::<_, Pod>(self)).filter(|pod| pod.exit.0 >= Exit::USUAL.0)
    }
}

impl From<Public> for Address {
    fn from(public: Public) -> Self {
        must_cast(public)
    }
}

impl From<Pod> for Address {
    fn from(pod: Pod) -> Self {
        must_cast(pod)
    }
}

/// What a public address is used for.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct Service(u32);

impl Service {
    /// Nothing: it is held, and silent.
    pub const NONE: Self = Self(0);
    /// Services' ports, an outbound identity's, or both.
    pub const PORTS: Self = Self(1);
    /// One pod has all of it.
    pub const WHOLE: Self = Self(2);
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct Public {
    pub service: Service,
    /// The index of its [`Traffic`](crate::Traffic) and [`Usage`](crate::Usage).
    pub counters: u32,
    /// The link on which this node answers ARP or NDP for it, or 0.
    pub attracted_on: u32,
    /// For a whole address: the pod's node, and on that node, its link and address.
    pub node: NodeSlot,
    /// Non-zero if this node serves an endpoint outside the cluster.
    pub has_external: u8,
    /// Non-zero if its flows may take [`Shortcut`](crate::Shortcut)s.
    pub has_fast_path: u8,
    pub pod_link: u32,
    /// The link that its packets must leave by, if the node's routes would not take them there,
    /// to `gateway` or, if that is unset, to the MAC `router`.
    pub out_link: u32,
    pub pod: Ip,
    pub gateway: Ip,
    pub router: Mac,
    /// The node that sends its packets for this one, if this one cannot.
    pub relay: NodeSlot,
}

/// How a pod leaves the cluster.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct Exit(u32);

impl Exit {
    /// As the CNI sees fit. It has no identity.
    pub const USUAL: Self = Self(0x100);
    /// Not at all: its identity has no address of this family yet.
    pub const BLOCKED: Self = Self(0x101);
    pub const WHOLE: Self = Self(0x102);
    pub const SHARED: Self = Self(0x103);
}

/// A pod on this node that is behind a public address, or has an identity.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, Zeroable)]
pub struct Pod {
    pub exit: Exit,
    /// Those of `leaves_as`.
    pub counters: u32,
    /// Its own link, or 0 if that is not known. No other pod's may carry this source.
    pub link: u32,
    /// The link on which the kernel routes its packets: its own, their bridge, or 0 if unknown,
    /// as it is in Open vSwitch.
    pub routed_on: u32,
    /// Changes if the node's port blocks are replaced, rather than added to.
    pub grant: u32,
    pub padding: [u32; 7],
    pub leaves_as: Ip,
}

impl Pod {
    #[inline(always)]
    pub fn is_in_open_vswitch(&self) -> bool {
        self.link != 0 && self.routed_on == 0
    }

    pub fn ordinary(link: u32, routed_on: u32) -> Self {
        Self { exit: Exit::USUAL, counters: u32::MAX, link, routed_on, ..Self::zeroed() }
    }
}
