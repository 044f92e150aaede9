//! The cgroup that a node takes for the root of its version 2 hierarchy, when its CNI attaches
//! programs there. At the machine's root they would see every socket of the machine.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Host;
use super::host::NETNS_PREFIX;
use super::teardown::{CGROUP_ROOT, entries, name};
use crate::process::wait_until;

/// Where `node.sh` mounts the cgroup for the CNI.
pub(super) const ON_NODE: &str = "/run/node-cgroup";

pub(super) fn of(node: Host) -> PathBuf {
    hierarchy().join(node.netns())
}

/// A machine that still has version 1 keeps version 2 beside it.
fn hierarchy() -> PathBuf {
    let beside = Path::new(CGROUP_ROOT).join("unified");
    if beside.exists() { beside } else { CGROUP_ROOT.into() }
}

pub(super) fn remove_all() -> Result<()> {
    let mut cgroups = entries(&hierarchy());
    cgroups.retain(|cgroup| name(cgroup).starts_with(NETNS_PREFIX));
    cgroups.iter().try_for_each(|cgroup| remove(cgroup))
}

/// Removes `cgroup` and those below it, once their processes have ended.
pub(super) fn remove(cgroup: &Path) -> Result<()> {
    entries(cgroup).iter().filter(|entry| entry.is_dir()).try_for_each(|child| remove(child))?;
    wait_until(&format!("{} is empty", cgroup.display()), || {
        Ok(fs::remove_dir(cgroup).is_ok() || !cgroup.exists())
    })
}
