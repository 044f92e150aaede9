//! The keys of the two prefix tries, `DESTINATIONS` and `SOURCES`.

use core::cmp::Ordering;

use bytemuck::{Pod, Zeroable};

use crate::{Ip, Port, Protocol};

/// A network in an identity's destinations, or in a port's source ranges.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PrefixKey {
    pub prefix_bits: u32,
    /// The list that the network is in. For destinations, see
    /// [`PodLink::destinations`](crate::PodLink::destinations).
    /// Source ranges are listed by their address's counters, then by protocol and port.
    pub list: u32,
    /// Keeps `::/0` from covering mapped IPv4.
    pub is_v4: u8,
    pub protocol: Protocol,
    pub port: Port,
    pub ip: [u32; 4],
}

/// Keys sort by list first, so that each list is one range of an ordered map.
impl Ord for PrefixKey {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.list, bytemuck::bytes_of(self)).cmp(&(other.list, bytemuck::bytes_of(other)))
    }
}

impl PartialOrd for PrefixKey {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PrefixKey {
    /// The list of the cluster's own networks.
    pub const INTERNAL: u32 = 0;
    /// The list of the aggregates that are announced over BGP. No identity's list has this name.
    pub const AGGREGATES: u32 = crate::PodLink::list_name(0);
    const KEY_BITS: u32 = (size_of::<Self>() as u32 - 4) * 8;

    /// `host_bits` is how many of the address's last bits do not matter.
    #[inline(always)]
    pub fn new(list: u32, ip: &Ip, host_bits: u8) -> Self {
        let prefix_bits = Self::KEY_BITS - u32::from(host_bits);
        let (is_v4, ip) = (ip.is_v4().into(), bytemuck::must_cast(*ip));
        Self { prefix_bits, list, is_v4, ip, ..Self::zeroed() }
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
