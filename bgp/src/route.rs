//! What a route says besides its prefix.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum IpFamily {
    V4,
    V6,
}

impl IpFamily {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(prefix: &IpNet) -> Self {
        if prefix.addr().is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attributes {
    pub communities: Vec<u32>,
    pub large_communities: Vec<[u32; 3]>,
    /// Sent to internal peers only. The default is 100.
    pub local_preference: Option<u32>,
}

impl Attributes {
    /// The most communities of each kind. Any more are left out, so that an UPDATE has room for
    /// routes.
    pub const MAX_COMMUNITIES: usize = 128;
}

/// The addresses at which the peer can reach this node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NextHops {
    pub v4: Option<Ipv4Addr>,
    pub v6: Option<Ipv6Addr>,
    pub link_local: Option<Ipv6Addr>,
}

impl NextHops {
    /// With no global address, the link-local one fills both next-hop fields, which routers accept.
    pub(crate) fn global_v6(&self) -> Option<IpAddr> {
        self.v6.or(self.link_local).map(IpAddr::V6)
    }
}
