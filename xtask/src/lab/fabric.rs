//! The shapes that the lab's network can have, and where each host is in them.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::{Family, Host, state_dir};
use crate::workspace;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Fabric {
    /// Every node shares one Ethernet segment with the router
    #[default]
    L2,
    /// The default route is on a management network, and the last node is off the public segment
    Split,
    /// Each node has a routed subnet of its own, and a BGP session with the router
    Bgp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subnet {
    Client,
    Public,
    Management,
    /// The subnet of the node with this number.
    Rack(u8),
}

impl Fabric {
    /// The fabric of the lab that is running or starting.
    pub fn current() -> Self {
        let recorded = fs::read(Self::file()).unwrap_or_default();
        serde_json::from_slice(&recorded).unwrap_or_default()
    }

    pub(super) fn record(self) -> Result<()> {
        workspace::write(&Self::file(), serde_json::to_vec(&self)?)
    }

    fn file() -> PathBuf {
        state_dir().join("fabric.json")
    }

    /// The subnet in which the host has its default route, and by which the cluster knows it.
    pub fn home_of(self, host: Host) -> Subnet {
        match (self, host) {
            (_, Host::Client) => Subnet::Client,
            (Self::Split, Host::Control | Host::Node(_)) => Subnet::Management,
            (Self::Bgp, Host::Node(number)) => Subnet::Rack(number),
            _ => Subnet::Public,
        }
    }
}

impl Host {
    /// The address by which the cluster knows the host.
    ///
    /// # Panics
    /// For the switch, which has none.
    pub fn address(self, family: Family) -> IpAddr {
        Fabric::current().home_of(self).address(self, family)
    }
}

impl Subnet {
    /// Returns the host's address in this subnet. Panics for the switch, which has none.
    pub fn address(self, host: Host, family: Family) -> IpAddr {
        let prefix = match (self, family) {
            (Self::Client, Family::V4) => "198.51.100.".into(),
            (Self::Client, Family::V6) => "2001:db8:100::".into(),
            (Self::Public, Family::V4) => "203.0.113.".into(),
            (Self::Public, Family::V6) => "2001:db8:113::".into(),
            (Self::Management, Family::V4) => "10.0.0.".into(),
            (Self::Management, Family::V6) => "fd00:10::".into(),
            (Self::Rack(rack), Family::V4) => format!("10.1.{rack}."),
            (Self::Rack(rack), Family::V6) => format!("fd00:10:1:{rack}::"),
        };
        // The same digits in both families: node1 is .11 and ::11.
        format!("{prefix}{}", host.number()).parse().expect("a valid address")
    }

    /// The name of the host's interface in this subnet.
    pub fn link(self, host: Host) -> String {
        match (self, host) {
            (Self::Client, Host::Router) => "eth1".into(),
            (Self::Rack(rack), Host::Router) => format!("rack{rack}"),
            (Self::Management, _) => "mgmt0".into(),
            _ => "eth0".into(),
        }
    }

    /// The name of the switch's port that the host's interface is plugged into.
    pub fn port(self, host: Host) -> String {
        match (self, host) {
            (Self::Rack(_), Host::Router) => self.link(host),
            (Self::Management, _) => format!("{host}-mgmt"),
            _ => host.to_string(),
        }
    }

    pub(super) fn bridge(self) -> String {
        match self {
            Self::Management => "br-mgmt".into(),
            Self::Rack(rack) => format!("br{rack}"),
            Self::Client | Self::Public => "br0".into(),
        }
    }

    pub fn mac(self, host: Host) -> String {
        match (self, host) {
            (Self::Rack(rack), Host::Router) => format!("02:00:00:00:04:{rack:02}"),
            (Self::Management, _) => format!("02:00:00:00:03:{:02}", host.number()),
            _ => host.mac(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_have_their_documented_addresses() {
        for (name, expected) in [
            ("client", ["198.51.100.2", "2001:db8:100::2"]),
            ("router", ["203.0.113.1", "2001:db8:113::1"]),
            ("control", ["203.0.113.2", "2001:db8:113::2"]),
            ("node3", ["203.0.113.13", "2001:db8:113::13"]),
        ] {
            let host: Host = name.parse().unwrap();
            assert_eq!(host.to_string(), name);
            let address = |family| Fabric::L2.home_of(host).address(host, family).to_string();
            assert_eq!(Family::BOTH.map(address), expected);
        }
    }
}
