//! `kubectl publicip`, under the two names that kubectl looks for.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::cargo::Build;
use crate::workspace;

pub const NAME: &str = "kubectl-publicip";
pub const COMPLETER: &str = "kubectl_complete-publicip";

pub fn install(build: &Build, dir: &Path) -> Result<()> {
    // Replace the plugin by a rename, because a running executable cannot be written to.
    let new = dir.join(".new");
    fs::create_dir_all(dir)?;
    fs::copy(build.binary(NAME)?, &new)?;
    fs::rename(new, dir.join(NAME))?;
    workspace::link(Path::new(NAME), &dir.join(COMPLETER))
}
