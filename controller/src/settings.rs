//! The command-line settings that decisions depend on.

use ipnet::IpNet;

/// What the controller was started with.
#[derive(Clone, Default)]
pub struct Settings {
    /// No class hands out addresses.
    pub paused: bool,
    /// Lodestone's own.
    pub namespace: String,
    /// Beyond those that the API shows.
    pub internal_networks: Vec<IpNet>,
    /// These two size the nodes' tables, and each namespace's share of them.
    pub max_addresses: Option<u32>,
    pub share_percent: Option<u8>,
}
