//! The settings of one BGP session.

use std::net::{IpAddr, Ipv4Addr};

use crate::{IpFamily, NextHops, Role};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub local_asn: u32,
    pub peer_asn: u32,
    pub router_id: Ipv4Addr,
    /// Our own role. It has no meaning within an AS.
    pub role: Option<Role>,
    /// The hold time: 0, or at least 3. Keepalives are sent at a third of the agreed time.
    pub hold_seconds: u16,
    /// Offers graceful restart (RFC 4724), and says that forwarding has carried on.
    pub restart_seconds: Option<u16>,
    /// Whether this is the first session since the speaker started.
    pub restarted: bool,
    pub over_ipv6: bool,
    pub next_hops: NextHops,
}

impl Config {
    /// The families that we may have a next hop for.
    pub(crate) fn families(&self) -> Vec<IpFamily> {
        IpFamily::BOTH.into_iter().filter(|family| self.next_hop(*family, true).is_some()).collect()
    }

    pub(crate) fn next_hop(
        &self,
        family: IpFamily,
        peer_takes_ipv4_over_ipv6: bool,
    ) -> Option<IpAddr> {
        if family == IpFamily::V6 || (self.over_ipv6 && peer_takes_ipv4_over_ipv6) {
            self.next_hops.global_v6()
        } else {
            self.next_hops.v4.map(IpAddr::V4)
        }
    }
}
