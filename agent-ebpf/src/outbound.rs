//! Outbound identities.

use core::cmp::Ordering;

use bytemuck::{Pod, Zeroable};

use crate::{Ip, Port, Protocol, Tick};

/// In a packet's priority, from our nftables rules to the uplink: they have seen this packet, so if
/// it no longer has its pod's source, that is not for the lack of them.
pub const CHECKED_PRIORITY: u32 = 0x10de_0002;

pub const MAX_POD_LINKS: u32 = 4096;

/// The link of a pod that has an identity.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PodLink {
    /// The pod's own: IPv4, then IPv6.
    pub addresses: [Ip; 2],
    pub is_gateway: u8,
    /// Non-zero if the link has another's TC program, which may erase our mark or skip netfilter.
    pub has_other_programs: u8,
    /// Non-zero if it has [`Destination`]s.
    pub has_destinations: u16,
    /// Non-zero if the identity applies to destinations that match none.
    pub applies_by_default: u16,
    /// The number of its destinations, which other pods may share. With 0 they are under its link.
    pub list: u16,
}

impl PodLink {
    /// No link's index is this high.
    const FIRST_LIST: u32 = 1 << 31;

    /// The [`Destination::link`] of the list with this number.
    #[inline(always)]
    pub const fn list_name(number: u16) -> u32 {
        Self::FIRST_LIST + number as u32
    }

    /// The [`Destination::link`] of its destinations, if it is on `link`.
    #[inline(always)]
    pub const fn destinations(&self, link: u32) -> u32 {
        if self.list == 0 { link } else { Self::list_name(self.list) }
    }
}

/// A key of the prefix trees: of an identity's destinations, or of a port's allowed sources.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Destination {
    pub prefix_bits: u32,
    /// [`PodLink::destinations`], or 0 for the networks that are internal to every pod.
    /// For sources, the address's counters.
    pub link: u32,
    /// Keeps `::/0` from covering mapped IPv4.
    pub is_v4: u8,
    pub protocol: Protocol,
    pub port: Port,
    pub ip: [u32; 4],
}

/// By link first, so that each link's keys are together.
impl Ord for Destination {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.link, bytemuck::bytes_of(self)).cmp(&(other.link, bytemuck::bytes_of(other)))
    }
}

impl PartialOrd for Destination {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Destination {
    const KEY_BITS: u32 = (size_of::<Self>() as u32 - 4) * 8;

    /// `host_bits` is how many of the address's last bits do not matter.
    #[inline(always)]
    pub fn new(link: u32, ip: &Ip, host_bits: u8) -> Self {
        let prefix_bits = Self::KEY_BITS - u32::from(host_bits);
        let (is_v4, ip) = (ip.is_v4().into(), bytemuck::must_cast(*ip));
        Self { prefix_bits, link, is_v4, ip, ..Self::zeroed() }
    }

    pub fn address(&self) -> Ip {
        bytemuck::must_cast(self.ip)
    }

    pub fn host_bits(&self) -> u8 {
        (Self::KEY_BITS - self.prefix_bits) as u8
    }

    #[inline(always)]
    pub fn in_list(self, (protocol, port): (Protocol, Port)) -> Self {
        Self { protocol, port, ..self }
    }
}

/// This node's port blocks of one address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Blocks {
    pub count: u32,
    /// When the programs last asked for more.
    pub pressed: Tick,
    /// After a search of every port has failed, none is made before this time in nanoseconds.
    pub rest_until: u64,
    /// The high byte of each block's ports.
    pub numbers: [u8; 256],
}
