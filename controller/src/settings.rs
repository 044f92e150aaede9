//! The command-line settings that decisions depend on.

use ipnet::IpNet;

#[derive(Clone, Default)]
pub struct Settings {
    /// If set, no class hands out addresses.
    pub paused: bool,
    /// The namespace that Lodestone runs in.
    pub namespace: String,
    /// Networks of pods, Services or nodes that the API does not show.
    pub internal_networks: Vec<IpNet>,
    /// The number of addresses that the nodes' tables are sized for.
    pub max_addresses: Option<u32>,
    /// The percentage of those tables that one namespace may use.
    pub share_percent: Option<u8>,
}
