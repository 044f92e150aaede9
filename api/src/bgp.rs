//! The settings for announcing a class's addresses over BGP.

use std::fmt;
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct Bgp {
    /// Selects the PublicIPPeers that the addresses are announced to. If it is absent, they are
    /// announced to all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_selector: Option<LabelSelector>,
    /// The attributes of each address's own /32 or /128 route.
    #[serde(flatten)]
    pub attributes: RouteAttributes,
    /// Wider routes to announce as well. A node announces an aggregate while it announces any
    /// address within it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub aggregates: Vec<Aggregate>,
    /// Set this if routers accept an address as a source only from nodes that announce it. Other
    /// nodes then send their packets through one of those nodes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fabric_filters_sources: bool,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct RouteAttributes {
    /// The BGP communities of the route: standard ones (`64500:100`), large ones (`64500:1:2`), or
    /// the names `no-export`, `no-advertise`, `no-export-subconfed`, `no-peer`, `blackhole` and
    /// `graceful-shutdown`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 256)))]
    pub communities: Vec<String>,
    /// The local preference, which only iBGP peers get. The default is 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<i64>", range(min = 0, max = 4_294_967_295u32))]
    pub local_pref: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema, Clone, Debug, Default, PartialEq)]
pub struct Aggregate {
    /// The route's prefix, as a CIDR.
    #[schemars(length(max = 64))]
    pub prefix: String,
    /// The aggregate's own attributes. It inherits none from the addresses' routes.
    #[serde(flatten)]
    pub attributes: RouteAttributes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Community {
    Standard(u32),
    Large([u32; 3]),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not a community: write two numbers up to 65535 (64500:100), three up to 4294967295 \
     (4200000000:1:2), or a name such as no-export"
)]
pub struct BadCommunity(String);

impl FromStr for Community {
    type Err = BadCommunity;

    fn from_str(text: &str) -> Result<Self, BadCommunity> {
        let plain = text.trim().to_ascii_lowercase().replace('_', "-");
        let well_known = |low: u32| Ok(Self::Standard(0xffff_0000 | low));
        // MetalLB writes large communities with the prefix `large:`.
        let parts = plain.strip_prefix("large:").unwrap_or(&plain).split(':');
        let numbers: Result<Vec<u32>, _> = parts.map(|part| part.trim().parse()).collect();
        match (&*plain, numbers.as_deref()) {
            ("graceful-shutdown", _) => well_known(0),
            ("blackhole", _) => well_known(666),
            ("no-export", _) => well_known(0xff01),
            ("no-advertise", _) => well_known(0xff02),
            ("no-export-subconfed" | "local-as", _) => well_known(0xff03),
            ("no-peer" | "nopeer", _) => well_known(0xff04),
            (_, Ok(&[high @ ..=0xffff, low @ ..=0xffff])) => Ok(Self::Standard(high << 16 | low)),
            (_, Ok(&[asn, first, second])) => Ok(Self::Large([asn, first, second])),
            _ => Err(BadCommunity(text.into())),
        }
    }
}

impl fmt::Display for Community {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Standard(value) => write!(f, "{}:{}", value >> 16, value & 0xffff),
            Self::Large([asn, first, second]) => write!(f, "large:{asn}:{first}:{second}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn communities_are_read_as_people_write_them() {
        for (text, community) in [
            (" 64500 : 100 ", Community::Standard(0xfbf4_0064)),
            ("NO_EXPORT", Community::Standard(0xffff_ff01)),
            ("4200000000:1:2", Community::Large([4_200_000_000, 1, 2])),
            ("Large:1:2:3", Community::Large([1, 2, 3])),
        ] {
            assert_eq!(text.parse(), Ok(community));
            assert_eq!(community.to_string().parse(), Ok(community));
        }
        for text in ["", "100", "4200000000:1", "1:65536", "1:2:3:4", "1:-2", "no export"] {
            assert!(text.parse::<Community>().is_err(), "{text}");
        }
    }
}
