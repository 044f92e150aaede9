//! Builds with Cargo, and finds the executables that it made.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{process, workspace};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Profile {
    Debug,
    Release,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Debug => "debug",
            Self::Release => "release",
        }
    }
}

/// A Cargo subcommand, run in the workspace's root.
pub fn command(subcommand: &str) -> Command {
    let mut cargo = process::command(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace::root()).arg(subcommand);
    // `cargo run` sets these variables to describe xtask. Build scripts that watch them, such as
    // ring's, would rerun whenever builds by hand and by xtask alternate.
    for (name, _) in env::vars_os() {
        let describes_xtask = |prefix| name.to_string_lossy().starts_with(prefix);
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].into_iter().any(describes_xtask) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The executables of one build.
pub struct Build {
    pub profile: Profile,
    artifacts: Vec<Artifact>,
}

/// Cargo's `compiler-artifact` message for an executable.
#[derive(Deserialize)]
struct Artifact {
    manifest_path: PathBuf,
    target: ArtifactTarget,
    profile: ArtifactProfile,
    executable: PathBuf,
}

#[derive(Deserialize)]
struct ArtifactTarget {
    name: String,
}

#[derive(Deserialize)]
struct ArtifactProfile {
    test: bool,
}

impl Build {
    pub fn nothing() -> Self {
        Self { profile: Profile::Debug, artifacts: Vec::new() }
    }

    pub fn binaries(profile: Profile, names: &[&str]) -> Result<Self> {
        Self::run(profile, names.iter().map(|name| format!("--bin={name}")))
    }

    /// Builds these test suites, and the agent that they run.
    pub fn suites(names: &[&str]) -> Result<Self> {
        let suites = names.iter().map(|name| format!("--test={name}"));
        Self::run(Profile::Debug, suites.chain(["--bin=lodestone-agent".into()]))
    }

    /// Builds every binary, and these test suites.
    pub fn binaries_and_suites(names: &[&str]) -> Result<Self> {
        let suites = names.iter().map(|name| format!("--test={name}"));
        Self::run(Profile::Debug, suites.chain(["--bins".into()]))
    }

    /// Builds every binary and every test.
    pub fn everything() -> Result<Self> {
        Self::run(Profile::Debug, ["--all-targets".to_owned()])
    }

    /// Builds the binary of the package `name`, statically linked.
    pub fn static_binary(profile: Profile, name: &str) -> Result<Self> {
        let args = ["--package", name, "--bin", name, "--", "-Ctarget-feature=+crt-static"];
        Self::with("rustc", profile, args.map(String::from))
    }

    fn run(profile: Profile, targets: impl IntoIterator<Item = String>) -> Result<Self> {
        // Selecting the whole workspace gives dependencies the same features in every build.
        Self::with("build", profile, ["--workspace".to_owned()].into_iter().chain(targets))
    }

    fn with(
        subcommand: &str,
        profile: Profile,
        args: impl IntoIterator<Item = String>,
    ) -> Result<Self> {
        let mut cargo = command(subcommand);
        cargo.arg("--message-format=json-render-diagnostics");
        cargo.args((profile == Profile::Release).then_some("--release")).args(args);
        let output = cargo.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
        ensure!(output.status.success(), "the build failed");
        let messages = output.stdout.split(|byte| *byte == b'\n');
        let artifacts = messages.filter_map(|line| serde_json::from_slice(line).ok()).collect();
        Ok(Self { profile, artifacts })
    }

    pub fn binary(&self, name: &str) -> Result<&Path> {
        self.find(name, false).with_context(|| format!("the build made no binary `{name}`"))
    }

    pub fn test(&self, name: &str) -> Result<&Path> {
        self.find(name, true).with_context(|| format!("the build made no test `{name}`"))
    }

    /// Each test executable's name and path, and its package's directory.
    pub fn tests(&self) -> impl Iterator<Item = (&str, &Path, &Path)> {
        self.artifacts.iter().filter(|built| built.profile.test).filter_map(|built| {
            Some((&*built.target.name, &*built.executable, built.manifest_path.parent()?))
        })
    }

    fn find(&self, name: &str, test: bool) -> Option<&Path> {
        let wanted = |built: &&Artifact| built.target.name == name && built.profile.test == test;
        self.artifacts.iter().find(wanted).map(|built| built.executable.as_path())
    }
}
