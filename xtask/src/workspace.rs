//! Where things are in the repository, and helpers for files.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn chart() -> PathBuf {
    root().join("deploy/chart")
}

/// The directory of links to the installed tools, by which builds and root find them without
/// knowing the user's cache.
pub fn tools() -> PathBuf {
    root().join("target/tools")
}

/// The directory with Kubernetes, etcd, Helm and ShellCheck.
pub fn cluster_tools() -> PathBuf {
    tools().join("cluster/bin")
}

/// One of the programs that only tests need.
pub fn check_tool(name: &str) -> PathBuf {
    tools().join("checks/bin").join(name)
}

/// The directory with the kubectl plugin that was built last.
pub fn plugin_dir() -> PathBuf {
    root().join("target/plugin")
}

/// The user's `PATH`, after our pinned tools and before the directories that only root's has.
pub fn search_path() -> OsString {
    let mut path = cluster_tools().into_os_string();
    path.push(":");
    path.push(plugin_dir());
    if let Some(inherited) = env::var_os("PATH") {
        path.push(":");
        path.push(inherited);
    }
    path.push(":/usr/sbin:/sbin");
    path
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// Removes a directory and all that it holds, if it exists.
pub fn remove_dir(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", dir.display())),
    }
}

/// Writes a file, creating its directory first.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    path.parent()
        .map_or(Ok(()), fs::create_dir_all)
        .and_then(|()| fs::write(path, contents))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Creates a symlink. A correct one is left alone, because touching it would rebuild the eBPF
/// programs.
pub fn link(target: &Path, link: &Path) -> Result<()> {
    if fs::read_link(link).is_ok_and(|current| current == target) {
        return Ok(());
    }
    fs::create_dir_all(link.parent().context("a link has a directory")?)?;
    match fs::remove_file(link) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => symlink(target, link),
    }
    .with_context(|| format!("cannot create the link {}", link.display()))
}

/// The paths in a directory, or none if it cannot be read.
pub fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The last component of a path, or nothing if it is not UTF-8.
pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
