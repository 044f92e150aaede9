//! A set of IP addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;
use lodestone_api::address::{IpFamily, networks};
use rangemap::RangeInclusiveSet;

/// Addresses of both families, stored as intervals so that a large range costs no more than a small
/// one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressSet(RangeInclusiveSet<u128>);

/// IPv4 addresses are numbered as IPv4-mapped IPv6 addresses, which no class may have as a range.
fn number(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().into(),
        IpAddr::V6(ip) => ip.into(),
    }
}

fn address(number: u128) -> IpAddr {
    Ipv6Addr::from(number).to_canonical()
}

fn span(family: IpFamily) -> RangeInclusive<u128> {
    let last_v4 = number(Ipv4Addr::BROADCAST.into());
    match family {
        IpFamily::IPv4 => number(Ipv4Addr::UNSPECIFIED.into())..=last_v4,
        IpFamily::IPv6 => last_v4 + 1..=u128::MAX,
    }
}

impl<'a> FromIterator<&'a IpNet> for AddressSet {
    fn from_iter<I: IntoIterator<Item = &'a IpNet>>(networks: I) -> Self {
        let range = |network: &IpNet| number(network.network())..=number(network.broadcast());
        Self(networks.into_iter().map(range).collect())
    }
}

impl AddressSet {
    pub fn insert(&mut self, range: RangeInclusive<IpAddr>) {
        self.0.insert(number(*range.start())..=number(*range.end()));
    }

    pub fn set(&mut self, ip: IpAddr, present: bool) {
        let only = number(ip)..=number(ip);
        if present { self.0.insert(only) } else { self.0.remove(only) }
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.contains(&number(ip))
    }

    pub fn subtract(&mut self, other: &Self) {
        other.0.iter().for_each(|range| self.0.remove(range.clone()));
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().any(|range| other.0.overlaps(range))
    }

    pub fn has_family(&self, family: IpFamily) -> bool {
        self.0.overlaps(&span(family))
    }

    /// The addresses of `family` that are not in `taken`, in order.
    pub fn without<'a>(
        &'a self,
        taken: &'a Self,
        family: IpFamily,
    ) -> impl Iterator<Item = IpAddr> {
        self.gaps(taken, family).flatten().map(address)
    }

    pub fn count_without(&self, taken: &Self, family: IpFamily) -> u128 {
        self.gaps(taken, family).map(|gap| gap.end() - gap.start() + 1).sum()
    }

    fn gaps<'a>(
        &'a self,
        taken: &'a Self,
        family: IpFamily,
    ) -> impl Iterator<Item = RangeInclusive<u128>> {
        self.0.overlapping(span(family)).flat_map(|range| taken.0.gaps(range))
    }

    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<IpAddr>> {
        self.0.iter().map(|range| address(*range.start())..=address(*range.end()))
    }

    pub fn cidrs(&self) -> Vec<String> {
        let cidrs = self.ranges().flat_map(|range| networks(*range.start(), *range.end()));
        cidrs.map(|net| net.to_string()).collect()
    }
}
