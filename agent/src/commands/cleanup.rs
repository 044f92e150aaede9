//! `cleanup`: leaves the node as it was before Lodestone was installed.

use std::path::Path;

use anyhow::Result;

use crate::{datapath, pods};

#[derive(clap::Args)]
pub struct CleanupOptions {
    #[command(flatten)]
    pods: pods::PodOptions,
}

pub fn run(options: &CleanupOptions, pin_dir: &Path) -> Result<()> {
    let _lock = options.pods.lock_node()?;
    options.pods.uninstall()?;
    datapath::remove(pin_dir)?;
    lodestone_netfilter::table::remove()
}
