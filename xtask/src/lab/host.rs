//! The lab's machines: their names, MACs and directories.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, bail};

use super::state_dir;

/// The port of the API server on `control`.
pub const API_PORT: u16 = 6443;

pub(super) const NETNS_DIR: &str = "/run/netns";
pub(super) const NETNS_PREFIX: &str = "lodestone-lab-";

/// The most nodes in a lab, which keeps their addresses, from .11 up, clear of the default class.
pub(super) const MAX_NODES: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The prefix length of every subnet in the lab.
    pub(super) fn subnet_length(self) -> u8 {
        match self {
            Self::V4 => 24,
            Self::V6 => 64,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Client,
    Router,
    /// The host with the bridge `br0`, which has a port named after each host on the public
    /// segment.
    Switch,
    Control,
    /// A node, numbered from 1.
    Node(u8),
}

impl Host {
    /// The MAC address of the host's `eth0`.
    ///
    /// # Panics
    /// For the switch, which has none.
    pub fn mac(self) -> String {
        format!("02:00:00:00:{:02}:{:02}", u8::from(self == Self::Client), self.number())
    }

    /// The host on the public segment that has this MAC address.
    pub fn with_mac(mac: &str) -> Option<Self> {
        let nodes = (1..=MAX_NODES).map(Self::Node);
        [Self::Router, Self::Control].into_iter().chain(nodes).find(|host| host.mac() == mac)
    }

    pub(super) fn number(self) -> u8 {
        match self {
            Self::Router => 1,
            Self::Control | Self::Client => 2,
            Self::Node(number) => 10 + number,
            Self::Switch => panic!("the switch has no address"),
        }
    }

    /// The name of the host's network namespace, as `ip netns` knows it.
    pub fn netns(self) -> String {
        format!("{NETNS_PREFIX}{self}")
    }

    pub fn netns_path(self) -> PathBuf {
        Path::new(NETNS_DIR).join(self.netns())
    }

    /// Where the host's configuration and logs are.
    pub fn dir(self) -> PathBuf {
        state_dir().join(self.to_string())
    }
}

/// Where this machine sees a path of the node's disk.
pub fn on_disk(node: Host, path: &str) -> PathBuf {
    node.dir().join("disk").join(path.trim_start_matches('/'))
}

impl Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client => formatter.write_str("client"),
            Self::Router => formatter.write_str("router"),
            Self::Switch => formatter.write_str("switch"),
            Self::Control => formatter.write_str("control"),
            Self::Node(number) => write!(formatter, "node{number}"),
        }
    }
}

impl FromStr for Host {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "client" => Self::Client,
            "router" => Self::Router,
            "switch" => Self::Switch,
            "control" => Self::Control,
            _ => match name.strip_prefix("node").map(str::parse) {
                Some(Ok(number @ 1..=MAX_NODES)) => Self::Node(number),
                _ => bail!("the hosts are client, router, switch, control, node1, node2 and so on"),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_names_are_refused() {
        for name in ["", "node", "node0", "node-1", "node256", "../control"] {
            assert!(name.parse::<Host>().is_err(), "{name}");
        }
    }
}
