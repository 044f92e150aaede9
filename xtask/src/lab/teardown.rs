//! Removes a lab. It goes by what exists, not by what was recorded, so it also works after a crash.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::host::{NETNS_DIR, NETNS_PREFIX};
use super::netns::processes_in;
use super::{cgroup, daemon, node, state_dir};
use crate::process::{Run, command, wait_until};
use crate::workspace::{self, entries, file_name};

pub(super) fn run() -> Result<()> {
    let mut namespaces = entries(Path::new(NETNS_DIR));
    namespaces.retain(|netns| file_name(netns).starts_with(NETNS_PREFIX));
    // Pods have networks of their own, but end with the first process of their node.
    wait_until("the lab's processes have ended", || {
        let processes = processes_in(&namespaces);
        processes.iter().copied().try_for_each(daemon::kill)?;
        Ok(processes.is_empty())
    })?;
    for netns in &namespaces {
        command("ip").args(["netns", "delete", file_name(netns)]).read()?;
    }
    cgroup::remove_all()?;
    if state_dir().exists() {
        cgroup::remove_of_containers(&entries(state_dir()))?;
        for mount_point in node::mount_points() {
            // A directory that is not empty is the machine's own, so this leaves it.
            fs::remove_dir(mount_point).ok();
        }
    }
    workspace::remove_dir(state_dir())
}
