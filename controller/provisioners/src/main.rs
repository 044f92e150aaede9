use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use lodestone_provisioner::aws::Aws;
use lodestone_provisioner::cilium::Cilium;
use lodestone_provisioner::conformance::Suite;
use lodestone_provisioner::gcp::Gcp;
use lodestone_provisioner::metallb::MetalLb;
use lodestone_provisioner::pin_only::PinOnly;
use lodestone_provisioner::{contract, serve};

/// Runs one provisioner beside Lodestone's controller, or checks a running provisioner.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The directory of sockets, which is shared with the controller.
    #[arg(long, global = true, default_value = contract::SOCKET_DIR)]
    socket_dir: PathBuf,
    #[command(flatten)]
    log: lodestone_telemetry::log::LogOptions,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serves metallb.cozystack.io
    Metallb,
    /// Serves cilium.cozystack.io
    Cilium,
    /// Serves kube-vip.cozystack.io
    KubeVip,
    /// Serves openelb.cozystack.io
    Openelb,
    /// Serves aws.cozystack.io
    Aws,
    /// Serves gcp.cozystack.io
    Gcp,
    /// Runs the conformance suite against a provisioner's socket
    Check(Suite),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Arguments { socket_dir: dir, log, command } = Arguments::parse();
    log.start();
    match command {
        Command::Metallb => serve(MetalLb, &dir).await,
        Command::Cilium => serve(Cilium, &dir).await,
        Command::KubeVip => serve(PinOnly::KubeVip, &dir).await,
        Command::Openelb => serve(PinOnly::OpenElb, &dir).await,
        Command::Aws => serve(Aws::default(), &dir).await,
        Command::Gcp => serve(Gcp::from_environment()?, &dir).await,
        Command::Check(suite) => {
            let checks = suite.run().await?;
            for (name, outcome) in &checks {
                match outcome {
                    Ok(()) => println!("ok      {name}"),
                    Err(error) => println!("FAILED  {name}: {error:#}"),
                }
            }
            ensure!(checks.iter().all(|(_, outcome)| outcome.is_ok()), "it does not conform");
            Ok(())
        }
    }
}
