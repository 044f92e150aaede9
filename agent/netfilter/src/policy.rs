//! The input to the nftables rules: which packets must leave the node as an identity.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;
use rangemap::RangeInclusiveSet;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// The address of each pod with an identity, and the identity's destinations if it has a list.
    pub pods: BTreeMap<IpAddr, Option<Arc<Addresses>>>,
    /// The cluster's own destinations, to which no identity applies.
    pub internal: Addresses,
    /// The links on which our programs translate.
    pub uplinks: BTreeSet<u32>,
}

impl Policy {
    pub fn applies(&self, pod: IpAddr, destination: IpAddr) -> bool {
        let is_listed = |listed: &Option<Arc<Addresses>>| {
            listed.as_ref().is_none_or(|all| all.contains(destination))
        };
        self.pods.get(&pod).is_some_and(is_listed) && !self.internal.contains(destination)
    }
}

/// A set of addresses, held as ranges of IPv4 and ranges of IPv6.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Addresses([RangeInclusiveSet<u128>; 2]);

impl Addresses {
    pub fn all() -> Self {
        let every = [IpAddr::from([0; 4]), Ipv6Addr::UNSPECIFIED.into()];
        every.into_iter().map(|ip| IpNet::new_assert(ip, 0)).collect()
    }

    pub fn set(&mut self, network: IpNet, present: bool) {
        let (family, range) = (&mut self.0[index(network.addr())], range(network));
        if present { family.insert(range) } else { family.remove(range) }
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0[index(ip)].contains(&number(ip))
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self([0, 1].map(|family| &self.0[family] & &other.0[family]))
    }

    pub(crate) fn ranges(&self, ipv6: bool) -> impl Iterator<Item = &RangeInclusive<u128>> {
        self.0[usize::from(ipv6)].iter()
    }
}

impl FromIterator<IpNet> for Addresses {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let mut addresses = Self::default();
        networks.into_iter().for_each(|network| addresses.set(network, true));
        addresses
    }
}

fn index(ip: IpAddr) -> usize {
    ip.is_ipv6().into()
}

fn range(network: IpNet) -> RangeInclusive<u128> {
    number(network.network())..=number(network.broadcast())
}

fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    }
}
