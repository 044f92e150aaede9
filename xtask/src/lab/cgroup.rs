//! The cgroups that a lab creates.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Host;
use super::host::NETNS_PREFIX;
use crate::process::wait_until;
use crate::workspace::{entries, file_name};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// Where `node.sh` mounts the cgroup for the CNI.
pub(super) const ON_NODE: &str = "/run/node-cgroup";

/// The cgroup that a node takes for the root of its version 2 hierarchy, when its CNI attaches
/// programs there. At the machine's root they would see every socket of the machine.
pub(super) fn of(node: Host) -> PathBuf {
    hierarchy().join(node.netns())
}

/// Returns the root of the version 2 hierarchy, which is in `unified` on a machine with version 1.
fn hierarchy() -> PathBuf {
    let beside = Path::new(CGROUP_ROOT).join("unified");
    if beside.exists() { beside } else { CGROUP_ROOT.into() }
}

pub(super) fn remove_all() -> Result<()> {
    let mut cgroups = entries(&hierarchy());
    cgroups.retain(|cgroup| file_name(cgroup).starts_with(NETNS_PREFIX));
    cgroups.iter().try_for_each(|cgroup| remove(cgroup))
}

/// Removes `cgroup` and those below it, once their processes have ended.
pub(super) fn remove(cgroup: &Path) -> Result<()> {
    entries(cgroup).iter().filter(|entry| entry.is_dir()).try_for_each(|child| remove(child))?;
    wait_until(&format!("{} is empty", cgroup.display()), || {
        Ok(fs::remove_dir(cgroup).is_ok() || !cgroup.exists())
    })
}

/// Removes the cgroups of these hosts' containers, which a killed containerd leaves behind.
pub(super) fn remove_of_containers(host_dirs: &[PathBuf]) -> Result<()> {
    let containers: Vec<_> =
        host_dirs.iter().flat_map(|host| entries(&containers_dir(host))).collect();
    // Version 1 has a hierarchy for each controller, and version 2 only the root.
    let mut hierarchies = entries(Path::new(CGROUP_ROOT));
    hierarchies.push(CGROUP_ROOT.into());
    for parent in hierarchies.iter().map(|hierarchy| hierarchy.join("k8s.io")) {
        for container in &containers {
            remove(&parent.join(file_name(container)))?;
        }
        // The parent stays if another containerd has containers in it.
        fs::remove_dir(parent).ok();
    }
    Ok(())
}

/// The directory in which containerd has an entry for each container, named by its ID.
fn containers_dir(node_dir: &Path) -> PathBuf {
    node_dir.join("containerd-state/io.containerd.runtime.v2.task/k8s.io")
}
