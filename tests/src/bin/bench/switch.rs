//! How long an address is dark while it is switched from another backend, and back.

use anyhow::Result;
use lodestone_tests::{LossReport, Scenario, migration};
use xtask::lab::{Fabric, Options};

use crate::report::Row;

const ROUNDS: usize = 3;
const TARGET_MS: f64 = 1000.0;

pub fn lab(fabric: Fabric) -> Options {
    Options { fabric, set: vec![migration::WITH_METALLB.into()], ..Options::default() }
}

pub async fn run(fabric: Fabric) -> Result<Vec<Row>> {
    let scenario = Scenario::exclusive().await.without_clean_up();
    migration::install_crds(&scenario).await;
    let rounds = migration::there_and_back(&scenario, fabric, ROUNDS).await;
    let row = |(way, name): (usize, &str)| {
        let outages = rounds
            .iter()
            .map(|round: &[LossReport; 2]| &round[way])
            .map(|record| record.outage.as_secs_f64() * 1000.0);
        let protocol = if fabric == Fabric::Bgp { "BGP" } else { "ARP" };
        Row::new(
            format!("switch, {protocol}, {name}"),
            "ms",
            outages.collect(),
            "the target",
            vec![TARGET_MS],
        )
    };
    Ok([(0, "to Lodestone"), (1, "back")].map(row).into())
}
