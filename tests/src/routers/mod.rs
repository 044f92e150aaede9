//! One node and one real router on a veth pair, with no cluster. The calling thread is the node.
//!
//! ```text
//! node eth0 ── wire router      192.0.2.11 ── .1      2001:db8::11 ── ::1      fe80::ff:fe00:11 ── :1
//! ```

mod bird;
mod cable;
mod frr;
mod gobgp;
mod node;

use std::collections::BTreeMap;

use anyhow::Result;
use xtask::process::wait_until;

pub use self::cable::{Cable, RUN};
pub use self::node::{IngressHook, RoutingNode, announced, peer, policy};
use crate::Daemon;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouterKind {
    Bird,
    Frr,
    GoBgp,
}

/// The node, as the router is configured to see it.
#[derive(Clone)]
pub struct Neighbour {
    pub address: &'static str,
    pub node_asn: u32,
    pub router_asn: u32,
    pub port: u16,
    pub password: Option<&'static str>,
    pub multihop: bool,
    pub bfd: bool,
    /// The router's own role, `provider` or `customer`. It then requires one of the node too.
    pub role: Option<&'static str>,
}

impl Default for Neighbour {
    fn default() -> Self {
        Self {
            address: "192.0.2.11",
            node_asn: 64512,
            router_asn: 64500,
            port: 179,
            password: None,
            multihop: false,
            bfd: false,
            role: None,
        }
    }
}

impl Neighbour {
    pub const LINK_LOCAL: &str = "fe80::ff:fe00:11";

    fn is_ipv6(&self) -> bool {
        self.address.contains(':')
    }

    fn is_unnumbered(&self) -> bool {
        self.address == Self::LINK_LOCAL
    }
}

/// A route in the router's own table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LearnedRoute {
    pub next_hop: String,
    pub path: String,
    /// The standard communities and then the large ones, written as `1:2 1:2:3`.
    pub communities: String,
    /// The local preference, or 100 if the route has none.
    pub local_preference: u64,
}

/// A router's routes, keyed by prefix.
pub type Table = BTreeMap<String, LearnedRoute>;

/// A running router, whose processes are killed on drop.
pub struct Router<'a> {
    kind: RouterKind,
    cable: &'a Cable,
    _daemons: Vec<Daemon>,
}

impl<'a> Router<'a> {
    pub fn start(kind: RouterKind, cable: &'a Cable, neighbour: &Neighbour) -> Result<Self> {
        let configuration = match kind {
            RouterKind::Bird => bird::configuration(neighbour),
            RouterKind::Frr => frr::configuration(neighbour),
            RouterKind::GoBgp => gobgp::configuration(neighbour),
        };
        Self::configured(kind, cable, &configuration, neighbour.port)
    }

    /// Starts a router from a ready configuration. Only FRR uses `port`, which it takes as a flag.
    pub fn configured(
        kind: RouterKind,
        cable: &'a Cable,
        configuration: &str,
        port: u16,
    ) -> Result<Self> {
        let file = format!("{RUN}/router.conf");
        std::fs::write(&file, configuration)?;
        let _daemons = match kind {
            RouterKind::Bird => bird::start(cable, &file),
            RouterKind::Frr => frr::start(cable, &file, port),
            RouterKind::GoBgp => gobgp::start(cable, &file),
        }?;
        let router = Self { kind, cable, _daemons };
        wait_until("the router answers", || Ok(router.table().is_ok()))?;
        Ok(router)
    }

    /// Returns the routes that the router has learned from the node.
    pub fn table(&self) -> Result<Table> {
        match self.kind {
            RouterKind::Bird => bird::table(self.cable),
            RouterKind::Frr => frr::table(self.cable),
            RouterKind::GoBgp => gobgp::table(self.cable),
        }
    }

    /// How many times BFD has gone down, or `None` while it is not up.
    pub fn bfd_failures(&self) -> Result<Option<u64>> {
        match self.kind {
            RouterKind::Bird => bird::bfd_failures(self.cable),
            RouterKind::Frr => frr::bfd_failures(self.cable),
            RouterKind::GoBgp => anyhow::bail!("GoBGP has no BFD"),
        }
    }
}

/// Starts a daemon, and logs its output to a file in [`RUN`].
pub fn start(name: &str, command: &mut std::process::Command) -> Result<Daemon> {
    Ok(Daemon::start(command, format!("{RUN}/{name}.log"))?)
}

/// Returns `line` or nothing, for optional lines of a configuration file.
fn line_if(is_wanted: bool, line: &str) -> &str {
    if is_wanted { line } else { "" }
}
