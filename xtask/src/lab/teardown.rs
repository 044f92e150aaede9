//! Removes a lab. It goes by what exists, not by what was recorded, so it also works after a crash.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::process::{Pid, getpid};

use super::host::{NETNS_DIR, NETNS_PREFIX};
use super::{cgroup, daemon, node, state_dir};
use crate::process::{Run, command, wait_until};
use crate::workspace;

pub(super) const CGROUP_ROOT: &str = "/sys/fs/cgroup";

pub(super) fn run() -> Result<()> {
    let mut namespaces = entries(Path::new(NETNS_DIR));
    namespaces.retain(|netns| name(netns).starts_with(NETNS_PREFIX));
    // Pods have networks of their own, but end with the first process of their node.
    wait_until("the lab's processes have ended", || {
        let processes = processes_in(&namespaces);
        processes.iter().copied().try_for_each(daemon::kill)?;
        Ok(processes.is_empty())
    })?;
    for netns in &namespaces {
        command("ip").args(["netns", "delete", name(netns)]).read()?;
    }
    cgroup::remove_all()?;
    if state_dir().exists() {
        remove_cgroups(&entries(state_dir()))?;
        for mount_point in node::mount_points() {
            // One that holds anything is the machine's own, and stays.
            fs::remove_dir(mount_point).ok();
        }
    }
    workspace::remove_dir(state_dir())
}

/// The processes, other than this one, whose network is one of `namespaces`.
pub(super) fn processes_in(namespaces: &[PathBuf]) -> Vec<Pid> {
    let identity = |netns: &Path| fs::metadata(netns).ok().map(|file| (file.dev(), file.ino()));
    let ours: Vec<_> = namespaces.iter().filter_map(|netns| identity(netns)).collect();
    entries(Path::new("/proc"))
        .iter()
        .filter(|process| identity(&process.join("ns/net")).is_some_and(|id| ours.contains(&id)))
        .filter_map(|process| Pid::from_raw(name(process).parse().ok()?))
        .filter(|pid| *pid != getpid())
        .collect()
}

/// containerd was killed before it could remove its containers' cgroups.
pub(super) fn remove_cgroups(host_dirs: &[PathBuf]) -> Result<()> {
    let containers: Vec<_> =
        host_dirs.iter().flat_map(|host| entries(&node::containers_dir(host))).collect();
    // Version 1 has a hierarchy for each controller, and version 2 only the root.
    let mut hierarchies = entries(Path::new(CGROUP_ROOT));
    hierarchies.push(CGROUP_ROOT.into());
    for parent in hierarchies.iter().map(|hierarchy| hierarchy.join("k8s.io")) {
        for container in &containers {
            cgroup::remove(&parent.join(name(container)))?;
        }
        // This fails, rightly, if another containerd has containers there.
        fs::remove_dir(parent).ok();
    }
    Ok(())
}

pub(super) fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

pub(super) fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
