//! Uses the lab from a command that runs as the user, by calling `xtask lab` as root.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use crate::lab::{CNI_DIR_VARIABLE, Lab};
use crate::process::{Run, as_root, unwind_on_interrupt};

/// Returns this program's path, which is cached. The first call must come before any build, because
/// a build may replace the file, and the kernel then reports a deleted one.
pub fn xtask_path() -> Result<&'static PathBuf> {
    static PATH: OnceLock<Option<PathBuf>> = OnceLock::new();
    PATH.get_or_init(|| env::current_exe().ok()).as_ref().context("cannot find xtask's own path")
}

/// Returns the command `xtask lab`, run as root and told to skip set-up and builds.
pub fn lab_command() -> Result<Command> {
    let mut command = as_root("env");
    // sudo drops the user's variables.
    command.args(env::var(CNI_DIR_VARIABLE).map(|dir| format!("{CNI_DIR_VARIABLE}={dir}")));
    command.arg(xtask_path()?).args(["lab", "--prepared"]);
    Ok(command)
}

/// A guard that removes any lab when it is dropped, also after an error or Ctrl-C.
pub struct LabGuard(());

impl LabGuard {
    /// Begins a session. Fails if a lab is running, because the guard would remove someone else's
    /// lab.
    pub fn begin() -> Result<Self> {
        Lab::ensure_none_is_running()?;
        unwind_on_interrupt()?;
        Ok(Self(()))
    }

    /// Begins a session with a lab, given the flags of `lab up`.
    pub fn with_lab(flags: &[&str]) -> Result<Self> {
        let session = Self::begin()?;
        lab_command()?.arg("up").args(flags).run()?;
        Ok(session)
    }
}

impl Drop for LabGuard {
    fn drop(&mut self) {
        // This bypasses `Run`, which refuses to start anything after an interrupt.
        let status = lab_command().and_then(|mut lab| Ok(lab.arg("down").status()?));
        if !status.is_ok_and(|status| status.success()) {
            eprintln!("warning: the lab was not removed: run `cargo xtask lab down`");
        }
    }
}
