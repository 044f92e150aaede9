//! The tests that need no cluster.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::cargo::{self, Build};
use crate::process::{Run, as_root, command, in_parallel};
use crate::{guest, workspace};

/// The suites of the `tests` crate, which need root.
pub const PACKET_TESTS: &str = "packets";
pub const NODE_TESTS: &str = "node";
pub const ROUTER_TESTS: &str = "routers";
pub const SCENARIOS: &str = "cluster";
pub const ROUTED_SCENARIOS: &str = "routed";
pub const NEED_ROOT: [&str; 5] =
    [PACKET_TESTS, NODE_TESTS, ROUTER_TESTS, SCENARIOS, ROUTED_SCENARIOS];

/// More such tests run at once than a small machine has cores.
pub const MOSTLY_WAITING: &str = "--test-threads=6";

/// The node tests that need what only the guests' kernels are sure to have.
const GUEST_ONLY: &str = "guest::";
/// The packet tests that are about the logic, not the kernel, and would take minutes in a guest.
const LONG_RUNS: [&str; 3] = ["endpoint_changes::", "syn_flood", "keeps_its_pod"];

/// `cargo test` cannot leave out some suites without selecting fewer packages, which would change
/// the dependencies' features and build them all again.
pub fn unit(build: &Build, names: &[String]) -> Result<()> {
    let (mut failed, mut ran) = (Vec::new(), false);
    for (suite, executable, package) in build.tests() {
        let is_wanted = names.iter().any(|name| listed(executable, name))
            || (names.is_empty() && listed(executable, ""));
        if NEED_ROOT.contains(&suite) || !is_wanted {
            continue;
        }
        ran = true;
        println!("Running {suite}");
        let mut test = command(executable);
        if test.current_dir(package).env("CARGO_MANIFEST_DIR", package).args(names).run().is_err() {
            failed.push(suite);
        }
    }
    ensure!(ran, "no unit test is named like: {}", names.join(", "));
    ensure!(failed.is_empty(), "unit tests failed in: {}", failed.join(", "));
    if names.is_empty() {
        cargo::command("test").args(["--workspace", "--doc"]).run()?;
    }
    Ok(())
}

pub fn packets(build: &Build, names: &[String]) -> Result<()> {
    as_root_in(build, PACKET_TESTS, names, &[])?.run()
}

pub fn node(build: &Build, names: &[String]) -> Result<()> {
    as_root_in(build, NODE_TESTS, names, &[agent_variable(build)?])?
        .args(["--skip", GUEST_ONLY])
        .run()
}

pub fn routers(build: &Build, names: &[String]) -> Result<()> {
    as_root_in(build, ROUTER_TESTS, names, &[])?.arg(MOSTLY_WAITING).run()
}

pub fn in_guests(build: &Build, names: &[String]) -> Result<()> {
    let executables = [build.test(PACKET_TESTS)?, build.test(NODE_TESTS)?];
    for name in names {
        ensure!(executables.iter().any(|test| listed(test, name)), "no test is named like {name}");
    }
    let mut commands = Vec::new();
    for executable in executables {
        let mut words = vec![agent_variable(build)?, executable.display().to_string()];
        words.extend(LONG_RUNS.map(|name| format!("--skip={name}")));
        words.extend(names.iter().cloned().chain(["--color=never".into()]));
        commands.push(words);
    }
    let kernels =
        guest::SERIES.into_iter().map(guest::Kernel::fetch).collect::<Result<Vec<_>>>()?;
    in_parallel(kernels, |kernel| {
        let (output, passed) = kernel.run(&commands)?;
        println!("{output}");
        ensure!(passed, "tests failed in a guest");
        Ok(())
    })
}

fn agent_variable(build: &Build) -> Result<String> {
    Ok(format!("LODESTONE_AGENT={}", build.binary("lodestone-agent")?.display()))
}

/// The command that runs one of the `tests` crate's suites, with `variables` as `NAME=value`.
/// A name that matches no test is an error, so a typo or a rename cannot pass for success.
pub fn as_root_in(
    build: &Build,
    suite: &str,
    names: &[String],
    variables: &[String],
) -> Result<Command> {
    let executable = build.test(suite)?;
    for name in names {
        ensure!(listed(executable, name), "no test in `{suite}` is named like {name}");
    }
    let mut test = as_root("env");
    test.current_dir(workspace::root().join("tests")).args(variables).arg(executable).args(names);
    Ok(test)
}

/// An executable that cannot say counts as having the test, so that running it shows what is wrong.
pub fn listed(executable: &Path, name: &str) -> bool {
    !command(executable)
        .args(["--list", "--format=terse", name])
        .read()
        .is_ok_and(|list| list.is_empty())
}
