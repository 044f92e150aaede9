//! The flags that say where the container runtime's files are, and the commands' uses of them.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use lodestone_cni::RESULTS_DIR;

use super::install::Directories;
use super::registry::Registry;
use crate::host::Host;
use crate::plan::Sandboxes;
use crate::util::files;

#[derive(Clone, clap::Args)]
#[group(id = "cni")]
pub struct PodOptions {
    #[command(flatten)]
    pub(super) directories: Directories,
    /// Where the runtime keeps each pod's CNI result.
    #[arg(long, default_value = RESULTS_DIR)]
    pub(super) cni_results_dir: PathBuf,
    /// Shared with the runtime's hook, so it must have the same path on the node.
    #[arg(long, default_value = "/var/lib/lodestone")]
    pub(super) state_dir: PathBuf,
}

impl PodOptions {
    /// The pods that the container runtime has on record.
    pub(crate) fn sandboxes(&self, host: &Host) -> Sandboxes {
        let mut registry = Registry::new(self.cni_results_dir.clone());
        registry.read_records(host);
        registry.sandboxes(host, |_| false)
    }

    pub fn uninstall(&self) -> Result<()> {
        self.directories.uninstall()?;
        let state = [lodestone_cni::socket, lodestone_cni::guard::dir, lodestone_cni::called_dir];
        state.into_iter().try_for_each(|path| files::remove(&path(&self.state_dir)))
    }

    /// Takes a lock that excludes other agents and clean-ups on this node, until the result is
    /// dropped. An agent that is still running would undo a clean-up.
    pub fn lock_node(&self) -> Result<File> {
        let dir = &self.state_dir;
        files::create_private_dir(dir)?;
        let lock = File::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
        if lock.try_lock().is_err() {
            tracing::info!("waiting for another lodestone-agent on this node to stop");
            lock.lock()?;
        }
        Ok(lock)
    }
}
