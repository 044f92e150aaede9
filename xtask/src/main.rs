//! The command line of `cargo xtask`.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use xtask::lab::{Host, Lab, Options};
use xtask::process::{Run, as_root, is_root};
use xtask::session::{self, LabGuard};
use xtask::{check, demo, dist, image, progress, setup};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Builds, runs and checks Lodestone")]
enum Task {
    /// Show an address being claimed, used and kept, on real packets
    Demo {
        /// Use the cluster of your kubeconfig, and run the client's commands through this, such as
        /// "docker exec client"
        #[arg(long, value_name = "COMMAND")]
        on_client: Option<String>,
    },
    /// Run every check, or one part of them
    Test(check::Selection),
    /// Measure Lodestone beside its baseline
    #[command(disable_help_flag = true)]
    Bench {
        /// `--help` lists the benchmarks
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Write the image, the chart, plain manifests and the plugin to target/dist/
    Dist,
    /// Run a real cluster in network namespaces
    Lab {
        /// Set-up and builds are done: the task has called itself as root.
        #[arg(long, hide = true)]
        prepared: bool,
        #[command(subcommand)]
        action: LabAction,
    },
    /// Install the pinned tools; the other commands do this by themselves
    Setup,
}

#[derive(Subcommand)]
enum LabAction {
    /// Start a cluster with Lodestone installed, and return when it is ready
    Up(Options),
    /// Run kubectl as the cluster's admin
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run one of this machine's programs on a lab host
    Exec {
        /// client, router, switch, control or nodeN
        host: Host,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<OsString>,
    },
    /// Silently cut a node off at the switch
    Cut { node: Host },
    /// Reconnect a node
    Heal { node: Host },
    /// Remove the lab, also after a crash
    Down,
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    session::xtask_path()?;
    match task {
        Task::Demo { on_client: None } => demo::run(),
        Task::Demo { on_client: Some(command) } => {
            demo::Demo::new(["kubectl"], command.split_whitespace()).main_story()
        }
        Task::Test(selection) => check::run(&selection),
        Task::Bench { arguments } => bench(arguments),
        Task::Dist => dist::run(),
        Task::Lab { prepared, action } => lab(prepared, action),
        Task::Setup => setup::run().inspect(|()| progress::step("The tools are in place")),
    }
}

fn bench(arguments: Vec<OsString>) -> Result<()> {
    setup::run()?;
    let options = Options { release: true, ..Options::default() };
    let build = image::build(options.images(), options.profile(), &["bench"])?;
    let _session = LabGuard::begin()?;
    as_root(build.binary("bench")?).args(arguments).run()
}

fn lab(prepared: bool, action: LabAction) -> Result<()> {
    if let (LabAction::Up(options), false) = (&action, prepared) {
        options.checked()?;
        Lab::ensure_none_is_running()?;
        setup::run()?;
        image::build(options.images(), options.profile(), &[])?;
    }
    if !is_root() {
        let after_lab = env::args_os().skip(2);
        return replace_process(session::lab_command()?.args(after_lab));
    }
    match action {
        LabAction::Up(options) => Lab::up(&options).map(|_| progress::step("The lab is ready")),
        LabAction::Kubectl { args } => replace_process(Lab::attach()?.kubectl().args(args)),
        LabAction::Exec { host, command } => {
            Lab::attach()?.ensure_has(host)?;
            replace_process(host.command(&command[0]).args(&command[1..]))
        }
        LabAction::Cut { node } => Lab::attach()?.cut(node),
        LabAction::Heal { node } => Lab::attach()?.heal(node),
        LabAction::Down => Lab::down(),
    }
}

/// Becomes `command`, which thereby has our input, output, signals and exit status.
fn replace_process(command: &mut Command) -> Result<()> {
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}
