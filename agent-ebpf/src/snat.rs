//! What the programs need to translate pods to their outbound identities.

use bytemuck::{Pod, Zeroable};

use crate::{Ip, Tick};

/// Our nftables rules put this in `skb->priority`. It tells the uplink's program that the rules are
/// in place, so a changed source is kube-proxy's work and not a masquerade.
pub const CHECKED_PRIORITY: u32 = 0x10de_0002;

pub const MAX_POD_LINKS: u32 = 4096;

/// The link of a pod that has an identity.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PodLink {
    /// The pod's addresses: IPv4, then IPv6.
    pub addresses: [Ip; 2],
    pub is_gateway: u8,
    /// Non-zero if the link has a TC program that is not ours, which may erase our mark or skip netfilter.
    pub has_other_programs: u8,
    /// Non-zero if the identity has a list of destinations.
    pub has_destinations: u16,
    /// Non-zero if the identity applies to destinations that match none.
    pub applies_by_default: u16,
    /// The number of that list, which other pods may share. With 0, the list is keyed by the link.
    pub list: u16,
}

impl PodLink {
    /// Shared lists are keyed above every link's index.
    const FIRST_LIST: u32 = 1 << 31;

    /// The [`PrefixKey::list`](crate::PrefixKey::list) of the list with this number.
    #[inline(always)]
    pub const fn list_name(number: u16) -> u32 {
        Self::FIRST_LIST + number as u32
    }

    /// The [`PrefixKey::list`](crate::PrefixKey::list) of the destinations of the pod on `link`.
    #[inline(always)]
    pub const fn destinations(&self, link: u32) -> u32 {
        if self.list == 0 { link } else { Self::list_name(self.list) }
    }
}

/// This node's blocks of 256 source ports on one shared address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Blocks {
    pub count: u32,
    /// When the programs last asked the agent for more blocks.
    pub pressed: Tick,
    /// After a scan of every port has failed, the next waits until this time in nanoseconds.
    pub rest_until: u64,
    /// The high byte of each block's ports.
    pub numbers: [u8; 256],
}
