//! How long each verb of `kubectl publicip` takes, among few addresses and among many.

use std::time::Instant;

use anyhow::{Result, ensure};
use lodestone_tests::Namespace;
use lodestone_tests::manifest::{load_balancer, toolbox};

use crate::report::Row;
use crate::side_by_side::BACK;

const ROUNDS: usize = 3;
/// The commands of one round, which leaves the cluster as it found it.
const COMMANDS: [&str; 12] = [
    "claim timed",
    "attach timed blue",
    "move timed green",
    "explain timed",
    "flows timed",
    "keep timed",
    "list -A",
    "top -A",
    "doctor",
    "import metallb",
    "detach timed",
    "release timed",
];

/// The samples of each command, in milliseconds.
pub type Times = [Vec<f64>; COMMANDS.len()];

pub async fn prepare(namespace: &Namespace) {
    for name in ["blue", "green"] {
        namespace.create(toolbox(name).on(BACK[0])).await;
        namespace.create(load_balancer(name)).await;
        namespace.until_running(name).await;
    }
}

pub async fn time(namespace: &Namespace) -> Result<Times> {
    let mut times = Times::default();
    for _ in 0..ROUNDS {
        for (command, samples) in COMMANDS.iter().zip(&mut times) {
            let start = Instant::now();
            let output = namespace.publicip(command).await;
            samples.push(start.elapsed().as_secs_f64() * 1000.0);
            ensure!(output.status == Some(0), "{command}: {}", output.stderr);
        }
    }
    Ok(times)
}

pub fn rows(few: Times, many: Times, services: u16) -> Vec<Row> {
    let row = |((command, few), many): ((&str, _), _)| {
        let verb = command.split(' ').next().unwrap_or(command);
        Row::new(format!("{verb}, {services} addresses"), "ms", many, "about ten", few)
    };
    COMMANDS.into_iter().zip(few).zip(many).map(row).collect()
}
