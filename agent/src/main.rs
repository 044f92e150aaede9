use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use lodestone_agent::commands::{cleanup, inspect, run, verify};

/// Puts Lodestone's public addresses on this node's wire.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Where programs and maps are pinned, in a BPF file system.
    #[arg(long, global = true, default_value = "/sys/fs/bpf/lodestone")]
    pin_dir: PathBuf,
    #[command(flatten)]
    log: lodestone_telemetry::log::LogOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Follows the controller. Traffic goes on flowing after the agent exits.
    Run(run::RunOptions),
    /// Removes every program, map, rule and CNI change from this node.
    Cleanup(cleanup::CleanupOptions),
    /// Prints part of this node's state as JSON, for `kubectl publicip`.
    #[command(subcommand)]
    Inspect(inspect::Topic),
    /// The workload of `kubectl publicip verify`.
    #[command(subcommand, hide = true)]
    Verify(verify::Role),
    /// Does nothing, for ever: a DaemonSet's pod must keep running after `cleanup`.
    #[command(hide = true)]
    Idle,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    arguments.log.start();
    let result = match arguments.command {
        Command::Run(options) => run::run(options, &arguments.pin_dir),
        Command::Cleanup(options) => cleanup::run(&options, &arguments.pin_dir),
        Command::Inspect(topic) => topic.print(&arguments.pin_dir),
        Command::Verify(role) => role.run(),
        Command::Idle => loop {
            std::thread::park();
        },
    };
    if let Err(error) = &result {
        tracing::error!("{error:#}");
    }
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
