//! Where the running lab keeps its files.

use std::path::{Path, PathBuf};

/// Where the running lab keeps its state, with each host's logs in a directory of its name.
pub fn state_dir() -> &'static Path {
    Path::new("/var/lib/lodestone-lab")
}

/// The file of the lab's options. It is written last, so it also shows that the lab came up.
pub(super) fn options_file() -> PathBuf {
    state_dir().join("options.json")
}

/// A file in the directory that only root can read.
pub(super) fn credential(name: &str) -> PathBuf {
    state_dir().join("credentials").join(name)
}

pub(super) fn kubeconfig(client: &str) -> PathBuf {
    credential(&format!("{client}.kubeconfig"))
}

/// The admin's kubeconfig. Its server is reachable only from the lab's hosts.
pub fn admin_kubeconfig() -> PathBuf {
    kubeconfig("admin")
}
