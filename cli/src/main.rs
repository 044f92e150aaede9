//! `kubectl publicip`. Each verb has a module; the rest is what they share.

mod agents;
mod attachments;
mod claims;
mod cluster;
mod completion;
mod doctor;
mod explain;
mod faults;
mod findings;
mod flows;
mod import;
mod list;
mod output;
mod subject;
mod switch;
mod top;
mod traffic;
mod verify;
mod wait;
mod workload;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::cluster::ConnectionFlags;

/// Claims, attaches and looks into Lodestone's public addresses.
#[derive(Parser)]
#[command(name = "kubectl-publicip", bin_name = "kubectl publicip", version)]
struct CommandLine {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten, next_help_heading = "Connection")]
    connection: ConnectionFlags,
}

#[derive(Subcommand)]
enum Verb {
    /// Claim an address
    Claim(claims::Claim),
    /// Give a claim to a Service, a pod, or the outbound traffic of some pods
    Attach(attachments::Attach),
    /// Take a claim off a workload, and keep the address
    Detach(attachments::Detach),
    /// Cut a claim over to another workload
    Move(attachments::Move),
    /// Make an automatic claim outlive its Service
    Keep(claims::Keep),
    /// Give up a claim, or return a Released address to its range
    Release(claims::Release),
    /// Show who has which address, and how full each class is
    #[command(visible_aliases = ["ls", "get"])]
    List(list::List),
    /// Follow an address from its class to its pods, and name the first broken link
    Explain(explain::Explain),
    /// Check the controller, the admission policy, the CNI and each node (admin)
    Doctor(doctor::Doctor),
    /// Prove Lodestone on this cluster with a spare address (admin)
    Verify(verify::Verify),
    /// Show live traffic and drops for each address (admin)
    Top(top::Top),
    /// Show an address's current translations (admin)
    Flows(flows::Flows),
    /// Turn another load balancer's configuration into Lodestone's (admin)
    Import(import::Import),
    /// Move a claim's addresses to another class and backend, under traffic (admin)
    Switch(switch::Switch),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match completion::request() {
        Some(words) => completion::answer(words).await,
        None => run(CommandLine::parse()).await,
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A closed pipe is no error: the reader, such as `head`, has all that it wants.
    if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", output::plain(&cluster::describe(&error)));
    ExitCode::FAILURE
}

async fn run(CommandLine { verb, connection }: CommandLine) -> Result<()> {
    let cluster = async || connection.open().await;
    match verb {
        Verb::Claim(verb) => verb.run(&cluster().await?).await,
        Verb::Attach(verb) => verb.run(&cluster().await?).await,
        Verb::Detach(verb) => verb.run(&cluster().await?).await,
        Verb::Move(verb) => verb.run(&cluster().await?).await,
        Verb::Keep(verb) => verb.run(&cluster().await?).await,
        Verb::Release(verb) => verb.run(&cluster().await?).await,
        Verb::List(verb) => verb.run(&cluster().await?).await,
        Verb::Explain(verb) => verb.run(&cluster().await?).await,
        Verb::Doctor(verb) => verb.run(&cluster().await?).await,
        Verb::Verify(verb) => verb.run(&cluster().await?).await,
        Verb::Top(verb) => verb.run(&cluster().await?).await,
        Verb::Flows(verb) => verb.run(&cluster().await?).await,
        Verb::Import(verb) => verb.run(&connection).await,
        Verb::Switch(verb) => verb.run(&cluster().await?).await,
    }
}
