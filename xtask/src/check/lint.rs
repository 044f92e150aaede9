//! The formatter and the linters.

#[path = "../../../agent-ebpf/compile.rs"]
mod ebpf;

use std::env::consts::ARCH;
use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process::{Run, command};
use crate::{cargo, workspace};

const SHELL_SCRIPTS: [&str; 6] = [
    ".ci/run",
    "deploy/kind/up.sh",
    "xtask/src/guest.sh",
    "xtask/src/lab/cni/cilium/power_off.sh",
    "xtask/src/lab/host.sh",
    "xtask/src/lab/node.sh",
];

pub fn run(names: &[String]) -> Result<()> {
    ensure!(names.is_empty(), "`lint` takes no test names");
    // All of them run, so that one pass shows every complaint.
    let outcomes = [
        cargo::command("fmt").args(["--all", "--check"]).run(),
        in_root("shellcheck").args(SHELL_SCRIPTS).run(),
        lint_chart(),
        in_root(workspace::check_tool("actionlint")).arg(".github/workflows/kind.yaml").run(),
        in_root("promtool").args(["test", "rules", "tests/alerts.yaml"]).run(),
        cargo::command("clippy")
            .args(["--workspace", "--all-targets", "--keep-going", "--", "-Dwarnings"])
            .run(),
        lint_ebpf(),
    ];
    outcomes.into_iter().collect()
}

fn in_root(program: impl AsRef<OsStr>) -> Command {
    let mut tool = command(program);
    tool.current_dir(workspace::root());
    tool
}

/// These values turn on the templates that the defaults leave out.
fn lint_chart() -> Result<()> {
    command("helm")
        .args(["lint", "--quiet", "--strict", "--set=addresses={192.0.2.0/24}"])
        .arg("--set=admission.mode=audit,admission.gitOpsServiceAccounts={flux-system/flux}")
        .arg("--set=monitoring.prometheusOperator=true,monitoring.dashboard=true")
        .arg("--set=agent.listen=0.0.0.0:9745,provisioners.builtIn={metallb,cilium}")
        .arg(workspace::chart())
        .run()
}

/// The programs compile only for their own target, whose `core` must be built from source.
fn lint_ebpf() -> Result<()> {
    ebpf::cargo("clippy", &workspace::tools(), ARCH)
        .current_dir(workspace::root())
        .args(["--bins", "--target-dir=target/ebpf-lint", "--", "-Dwarnings"])
        .run()
}
