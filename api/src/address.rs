//! Addresses as text: the ranges that admins type, and the names of PublicIPs.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(
    Serialize,
    Deserialize,
    JsonSchema,
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
)]
pub enum IpFamily {
    IPv4,
    IPv6,
}

impl IpFamily {
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::IPv4 } else { Self::IPv6 }
    }
}

/// The name of the PublicIP of `ip`. The CRD enforces the same rule.
pub fn object_name(ip: IpAddr) -> String {
    let name = format!("pip-{ip}").replace(['.', ':'], "-");
    if name.ends_with('-') { name + "0" } else { name }
}

/// The inverse of [`object_name`].
pub fn from_object_name(name: &str) -> Option<IpAddr> {
    let text = name.strip_prefix("pip-")?;
    let ip = [".", ":"].into_iter().find_map(|mark| text.replace('-', mark).parse().ok())?;
    (object_name(ip) == name).then_some(ip)
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RangeError {
    #[error(
        "{0:?} is not a CIDR (203.0.113.128/25), a range (192.0.2.10-192.0.2.20) or an address"
    )]
    Unreadable(String),
    #[error("{0} has host bits set: write {network} for the network, or {ip} for one address",
        network = .0.trunc(), ip = .0.addr())]
    HostBits(IpNet),
    #[error("{0}-{1} mixes IPv4 and IPv6: write a range for each")]
    MixedFamilies(IpAddr, IpAddr),
    #[error("{0}-{1} runs backwards: write {1}-{0}")]
    Backwards(IpAddr, IpAddr),
    #[error("{0:?} includes loopback, link-local, multicast or reserved addresses: narrow it")]
    NotUnicast(String),
}

/// Reads one entry of a class's list. An entry may itself be a list, split by commas or lines.
pub fn parse_ranges(
    entry: &str,
) -> impl Iterator<Item = Result<RangeInclusive<IpAddr>, RangeError>> {
    parts(entry).map(|text| match parse_range(text)? {
        range if is_unicast(*range.start(), *range.end()) => Ok(range),
        _ => Err(RangeError::NotUnicast(text.into())),
    })
}

/// Reads the same forms as [`parse_ranges`], as networks to match against. Unlike there, special
/// addresses are allowed, and so are host bits as in `10.1.2.3/8`.
pub fn parse_networks(entry: &str) -> impl Iterator<Item = Result<IpNet, RangeError>> {
    parts(entry).flat_map(|text| match parse_range(text) {
        Ok(range) => networks(*range.start(), *range.end()).map(Ok).collect(),
        Err(RangeError::HostBits(net)) => vec![Ok(net.trunc())],
        Err(error) => vec![Err(error)],
    })
}

/// The fewest networks that make up a range. The result is empty if the ends differ in family.
pub fn networks(first: IpAddr, last: IpAddr) -> impl Iterator<Item = IpNet> {
    let subnets: Option<IpSubnets> = match (first, last) {
        (IpAddr::V4(a), IpAddr::V4(b)) => Some(Ipv4Subnets::new(a, b, 0).into()),
        (IpAddr::V6(a), IpAddr::V6(b)) => Some(Ipv6Subnets::new(a, b, 0).into()),
        _ => None,
    };
    subnets.into_iter().flatten()
}

/// Splits a list that a person typed at commas, semicolons and line breaks, and trims each item.
pub fn parts(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ';', '\n', '\r'])
        .map(|part| part.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'))
        .filter(|part| !part.is_empty())
}

fn parse_range(text: &str) -> Result<RangeInclusive<IpAddr>, RangeError> {
    let unreadable = || RangeError::Unreadable(text.into());
    let ip = |part: &str| part.trim().parse::<IpAddr>().map_err(|_| unreadable());
    let (first, last) = if let Some((base, length)) = text.split_once('/') {
        let length = length.trim().parse().map_err(|_| unreadable())?;
        let net = IpNet::new(ip(base)?, length).map_err(|_| unreadable())?;
        if net != net.trunc() {
            return Err(RangeError::HostBits(net));
        }
        (net.network(), net.broadcast())
    } else {
        let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
        (ip(first)?, ip(last)?)
    };
    if first.is_ipv4() != last.is_ipv4() {
        Err(RangeError::MixedFamilies(first, last))
    } else if first > last {
        Err(RangeError::Backwards(first, last))
    } else {
        Ok(first..=last)
    }
}

fn is_unicast(first: IpAddr, last: IpAddr) -> bool {
    const SPECIAL: [&str; 7] = [
        "0.0.0.0/8",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "224.0.0.0/3",
        "::/8",
        "fe80::/10",
        "ff00::/8",
    ];
    let mut special = SPECIAL.iter().flat_map(|net| net.parse::<IpNet>());
    special.all(|net| last < net.network() || first > net.broadcast())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(entry: &str) -> String {
        let show = |range: Result<RangeInclusive<IpAddr>, RangeError>| match range {
            Ok(range) => format!("{}..{}", range.start(), range.end()),
            Err(error) => error.to_string(),
        };
        parse_ranges(entry).map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ranges_are_read_as_people_type_them() {
        for (entry, expected) in [
            ("203.0.113.128/25", "203.0.113.128..203.0.113.255"),
            (" 203.0.113.128 / 25\r\n", "203.0.113.128..203.0.113.255"),
            ("192.0.2.10 - 192.0.2.20", "192.0.2.10..192.0.2.20"),
            ("192.0.2.10\u{a0}–\u{a0}192.0.2.20", "192.0.2.10..192.0.2.20"),
            ("\u{feff}198.51.100.9", "198.51.100.9..198.51.100.9"),
            ("2001:0DB8:0:0:0:0:1:0/112", "2001:db8::1:0..2001:db8::1:ffff"),
            ("192.0.2.1, 192.0.2.3\r\n\r\n", "192.0.2.1..192.0.2.1 192.0.2.3..192.0.2.3"),
        ] {
            assert_eq!(read(entry), expected, "{entry:?}");
        }
    }

    #[test]
    fn a_bad_range_is_refused_with_its_fix() {
        for (entry, expected) in [
            ("203.0.113.130/25", "write 203.0.113.128/25 for the network, or 203.0.113.130"),
            ("192.0.2.20-192.0.2.10", "write 192.0.2.10-192.0.2.20"),
            ("192.0.2.1-2001:db8::1", "mixes IPv4 and IPv6"),
            ("192.0.2.10-20", "is not a CIDR"),
            ("192.0.2.010", "is not a CIDR"),
            ("192.0.2.0/33", "is not a CIDR"),
            ("0.0.0.0/0", "narrow it"),
            ("126.0.0.1-128.0.0.1", "narrow it"),
            ("::ffff:192.0.2.1", "narrow it"),
            ("fe80::/64", "narrow it"),
        ] {
            assert!(read(entry).contains(expected), "{entry:?} gave {}", read(entry));
        }
    }

    #[test]
    fn networks_may_be_anywhere_and_have_host_bits() {
        let entry = "0.0.0.0/0, ::/0; 10.1.2.3/8\r\n192.0.2.4 - 192.0.2.6,169.254.0.9";
        let read: Vec<_> = parse_networks(entry).map(|net| net.unwrap().to_string()).collect();
        let expected = "0.0.0.0/0 ::/0 10.0.0.0/8 192.0.2.4/31 192.0.2.6/32 169.254.0.9/32";
        assert_eq!(read.join(" "), expected);
    }

    #[test]
    fn an_address_has_exactly_one_name() {
        for (address, name) in [
            ("203.0.113.130", "pip-203-0-113-130"),
            ("2001:db8:113::1:0", "pip-2001-db8-113--1-0"),
            ("2001:db8::", "pip-2001-db8--0"),
            ("2001:db8:1:2:3:4:5:6", "pip-2001-db8-1-2-3-4-5-6"),
        ] {
            let ip = address.parse().unwrap();
            assert_eq!(object_name(ip), name);
            assert_eq!(from_object_name(name), Some(ip));
        }
        for other in ["pip-2001-0db8--1", "pip-2001-db8--", "203-0-113-130", "pip-web"] {
            assert_eq!(from_object_name(other), None, "{other}");
        }
    }
}
