//! `top`: the traffic and drops of each address.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stdout};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use kube::ResourceExt;
use lodestone_api::PublicIPClaim;
use serde::Serialize;

use crate::agents;
use crate::cluster::{Cluster, duration, list_cached};
use crate::output::{Output, table};
use crate::traffic::{Rates, Sample};

#[derive(clap::Args)]
pub struct Top {
    /// In every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// Keep going
    #[arg(short, long)]
    watch: bool,
    /// The time that each figure is over
    #[arg(long, default_value = "1s", value_parser = duration)]
    interval: Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct TopRow<'a> {
    namespace: String,
    claim: &'a str,
    address: IpAddr,
    #[serde(flatten)]
    rates: Rates,
}

impl Top {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let api = if self.all_namespaces { cluster.all::<PublicIPClaim>() } else { cluster.api() };
        let agents = agents::pods(cluster, "agent").await?;
        let mut earlier = Sample::take(cluster, &agents).await?;
        let claims = list_cached(&api, Default::default()).await?;
        loop {
            tokio::time::sleep_until((earlier.time + self.interval).into()).await;
            let sample = Sample::take(cluster, &agents).await?;
            let row = |claim, address| row(claim, address, sample.rates(&earlier, address));
            let mut rows: Vec<_> = claims
                .iter()
                .flat_map(|c| c.addresses().into_iter().map(move |ip| row(c, ip)))
                .collect();
            let weight = |TopRow { rates, .. }: &TopRow| {
                rates.in_bytes + rates.out_bytes + rates.dropped_packets
            };
            rows.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
            let drops = sample.drops(&earlier);
            self.output.print(&serde_json::json!({"items": rows, "drops": drops}), || {
                self.tables(&rows, &drops)
            })?;
            if !self.watch {
                return Ok(());
            }
            earlier = sample;
        }
    }

    fn tables(&self, rows: &[TopRow], drops: &BTreeMap<String, f64>) -> String {
        const SCREENFUL: usize = 30;
        let is_live = self.watch && stdout().is_terminal();
        let rows = rows.iter().take(if is_live { SCREENFUL } else { usize::MAX }).map(
            |TopRow { namespace, claim, address, rates }| {
                let figures = [
                    rates.in_bytes * 8.0,
                    rates.out_bytes * 8.0,
                    rates.in_packets,
                    rates.out_packets,
                    rates.dropped_packets,
                ];
                [namespace.clone(), claim.to_string(), address.to_string()]
                    .into_iter()
                    .chain(figures.map(scaled))
                    .collect()
            },
        );
        let header = [
            "NAMESPACE",
            "CLAIM",
            "ADDRESS",
            "IN BIT/S",
            "OUT BIT/S",
            "IN PKT/S",
            "OUT PKT/S",
            "DROPS/S",
        ];
        let mut text =
            format!("{}{}", if is_live { "\x1b[H\x1b[2J" } else { "" }, table(&header, rows));
        if !drops.is_empty() {
            let reasons = drops.iter().map(|(reason, rate)| vec![reason.clone(), scaled(*rate)]);
            text += &format!("\n\n{}", table(&["REASON, FOR ALL ADDRESSES", "DROPS/S"], reasons));
        }
        text
    }
}

fn row(claim: &PublicIPClaim, address: IpAddr, rates: Rates) -> TopRow<'_> {
    let name = claim.metadata.name.as_deref().unwrap_or_default();
    TopRow { namespace: claim.namespace().unwrap_or_default(), claim: name, address, rates }
}

fn scaled(rate: f64) -> String {
    match [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(size, _)| rate >= *size) {
        Some((size, prefix)) => format!("{:.1}{prefix}", rate / size),
        None => format!("{:.0}", rate.ceil()),
    }
}
