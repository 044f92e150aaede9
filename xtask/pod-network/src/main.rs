//! A pod network for tests, with the habits of Cilium that matter to Lodestone. It has its own
//! IPAM, ends every TC chain, routes and masquerades in eBPF, and renames other CNI configurations.
//!
//! One binary is both the node's daemon and its CNI plugin. The lab adds the routes between nodes.

mod configuration;
mod datapath;
mod plugin;

use std::env;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use ipnet::IpNet;

/// Runs a node's daemon. With CNI_COMMAND set, this is the CNI plugin.
#[derive(Parser)]
struct DaemonOptions {
    /// The link on which pods are masqueraded
    #[arg(long)]
    uplink: String,
    /// The uplink's address in each family
    #[arg(long, required = true, value_delimiter = ',')]
    addresses: Vec<IpAddr>,
    /// The range of this node's pods in each family
    #[arg(long, required = true, value_delimiter = ',')]
    pods: Vec<IpNet>,
    /// The ranges of all pods, of ClusterIPs and of nodes
    #[arg(long, required = true, value_delimiter = ',')]
    cluster: Vec<IpNet>,
    /// The MTU of pods' links
    #[arg(long, default_value_t = 1450)]
    mtu: u16,
    /// The runtime's directory of CNI configurations
    #[arg(long, default_value = "/etc/cni/net.d")]
    conf_dir: PathBuf,
}

fn main() -> Result<ExitCode> {
    if let Ok(command) = env::var("CNI_COMMAND") {
        return Ok(plugin::run(&command));
    }
    let options = DaemonOptions::parse();
    datapath::load(&options)?;
    match configuration::keep_exclusive(&options)? {}
}
