//! The hook that the container runtime runs for each new pod. It changes nothing in the pod: it
//! returns only once the agent has put the pod's identity in place, and the runtime starts no
//! container before that.
//!
//! containerd runs it as an NRI plugin, and runtimes that load CNI drop-ins as the last of the chain.

mod admit;
mod cni;
mod nri;

use std::process::ExitCode;
use std::{env, io};

use serde_json::Value;

fn main() -> ExitCode {
    let input = || serde_json::from_reader::<_, Value>(io::stdin().lock()).unwrap_or_default();
    let outcome = match (env::args().nth(1).as_deref(), env::var("CNI_COMMAND")) {
        (Some("invoke"), _) => Ok(nri::invoke(input())),
        (_, Ok(command)) => cni::run(&command, input()),
        _ => {
            eprintln!("This is a hook, which the container runtime runs.");
            return ExitCode::FAILURE;
        }
    };
    let (Ok(output) | Err(output)) = &outcome;
    if !output.is_null() {
        println!("{output}");
    }
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
