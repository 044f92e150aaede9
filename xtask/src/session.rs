//! Uses the lab from a command that runs as the user, by calling `xtask lab` as root.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use crate::lab::{CNI_DIR_VARIABLE, Lab};
use crate::process::{Run, as_root, unwind_on_interrupt};

/// This program's path as it was when first asked for, which must be before any build: a build
/// may replace the file, and the kernel then reports a deleted one.
pub fn xtask_path() -> Result<&'static PathBuf> {
    static PATH: OnceLock<Option<PathBuf>> = OnceLock::new();
    PATH.get_or_init(|| env::current_exe().ok()).as_ref().context("cannot find xtask's own path")
}

/// `xtask lab`, as root, with set-up and builds taken as done.
pub fn lab_command() -> Result<Command> {
    let mut command = as_root("env");
    // sudo drops the user's variables.
    command.args(env::var(CNI_DIR_VARIABLE).map(|dir| format!("{CNI_DIR_VARIABLE}={dir}")));
    command.arg(xtask_path()?).args(["lab", "--prepared"]);
    Ok(command)
}

/// The right to run labs. Dropping it removes the one that is left, also after an error or Ctrl-C.
pub struct Session(());

impl Session {
    /// Fails if a lab is running, since that one is someone else's to remove.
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

impl Drop for Session {
    fn drop(&mut self) {
        // Not through `Run`, which refuses to start anything after an interrupt.
        let status = lab_command().and_then(|mut lab| Ok(lab.arg("down").status()?));
        if !status.is_ok_and(|status| status.success()) {
            eprintln!("warning: the lab was not removed: run `cargo xtask lab down`");
        }
    }
}
