//! `top` and `flows`.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stdout};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use lodestone_api::{PublicIPClaim, TargetKind};
use lodestone_inspect::{Counts, Flow, Traffic};
use serde::Serialize;

use crate::agents;
use crate::cluster::{Cluster, duration, glance};
use crate::output::{Output, table};
use crate::subject::Subject;
use crate::workload;

/// Each node's counters at one time.
pub struct Sample {
    time: Instant,
    nodes: BTreeMap<String, Traffic>,
}

/// Per second.
#[derive(Serialize, Default)]
#[serde(rename_all = "camelCase")]
pub struct Rates {
    in_packets: f64,
    in_bytes: f64,
    out_packets: f64,
    out_bytes: f64,
    pub dropped_packets: f64,
}

impl Sample {
    pub async fn take(cluster: &Cluster, agents: &[Pod]) -> Result<Self> {
        let (time, nodes) =
            (Instant::now(), agents::inspect(cluster, agents, |_| vec!["traffic".into()]).await);
        Ok(Self { time, nodes: agents::answers(nodes)?.into_iter().collect() })
    }

    pub fn total(&self, ip: IpAddr, count: fn(&Counts) -> u64) -> u64 {
        self.nodes.values().filter_map(|node| node.addresses.get(&ip)).map(count).sum()
    }

    /// Over the nodes that are in both.
    fn rate(&self, earlier: &Self, count: impl Fn(&Traffic) -> u64) -> f64 {
        let rises = self.nodes.iter().filter_map(|(name, node)| {
            Some(count(node).saturating_sub(count(earlier.nodes.get(name)?)))
        });
        rises.sum::<u64>() as f64 / (self.time - earlier.time).as_secs_f64()
    }

    pub fn rates(&self, earlier: &Self, ip: IpAddr) -> Rates {
        let rate = |count: fn(&Counts) -> u64| {
            self.rate(earlier, |node| node.addresses.get(&ip).map_or(0, count))
        };
        Rates {
            in_packets: rate(|counts| counts.in_packets),
            in_bytes: rate(|counts| counts.in_bytes),
            out_packets: rate(|counts| counts.out_packets),
            out_bytes: rate(|counts| counts.out_bytes),
            dropped_packets: rate(|counts| counts.dropped_packets),
        }
    }

    /// The reasons that are rising, over all addresses.
    pub fn drops(&self, earlier: &Self) -> BTreeMap<String, f64> {
        let reasons = self.nodes.values().take(1).flat_map(|node| node.drops.keys());
        let rate = |reason: &String| {
            self.rate(earlier, |node| node.drops.get(reason).copied().unwrap_or(0))
        };
        reasons
            .map(|reason| (reason.clone(), rate(reason)))
            .filter(|(_, rate)| *rate > 0.0)
            .collect()
    }
}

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
struct Row<'a> {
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
        let claims = glance(&api, Default::default()).await?;
        loop {
            tokio::time::sleep_until((earlier.time + self.interval).into()).await;
            let sample = Sample::take(cluster, &agents).await?;
            let row = |claim, address| row(claim, address, sample.rates(&earlier, address));
            let mut rows: Vec<_> = claims
                .iter()
                .flat_map(|c| c.addresses().into_iter().map(move |ip| row(c, ip)))
                .collect();
            let weight =
                |Row { rates, .. }: &Row| rates.in_bytes + rates.out_bytes + rates.dropped_packets;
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

    fn tables(&self, rows: &[Row], drops: &BTreeMap<String, f64>) -> String {
        const SCREENFUL: usize = 30;
        let is_live = self.watch && stdout().is_terminal();
        let rows = rows.iter().take(if is_live { SCREENFUL } else { usize::MAX }).map(
            |Row { namespace, claim, address, rates }| {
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

fn row(claim: &PublicIPClaim, address: IpAddr, rates: Rates) -> Row<'_> {
    let name = claim.metadata.name.as_deref().unwrap_or_default();
    Row { namespace: claim.namespace().unwrap_or_default(), claim: name, address, rates }
}

fn scaled(rate: f64) -> String {
    match [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(size, _)| rate >= *size) {
        Some((size, prefix)) => format!("{:.1}{prefix}", rate / size),
        None => format!("{:.0}", rate.ceil()),
    }
}

#[derive(clap::Args)]
pub struct Flows {
    #[arg(value_name = "ADDRESS|CLAIM")]
    subject: Subject,
    /// Only those of this public port
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
struct Placed {
    node: String,
    #[serde(flatten)]
    flow: Flow,
}

impl Flows {
    pub async fn run(self, cluster: &Cluster) -> Result<()> {
        let (_, claim) = self.subject.claim(cluster).await?;
        if let Some(pod) = workload::attached(&claim).iter().find(|one| one.kind == TargetKind::Pod)
        {
            eprintln!("All its ports are those of {pod}, so no flow is recorded.");
        }
        let addresses =
            if let Subject::Address(ip) = self.subject { vec![ip] } else { claim.addresses() };
        let (agents, mut items) = (agents::pods(cluster, "agent").await?, Vec::new());
        for ip in addresses {
            let port = self.port.map(|port| format!("--port={port}"));
            let topic = |_: &str| {
                ["flows".into(), ip.to_string()].into_iter().chain(port.clone()).collect()
            };
            for (node, flows) in
                agents::answers::<Vec<Flow>>(agents::inspect(cluster, &agents, topic).await)?
            {
                items.extend(flows.into_iter().map(|flow| Placed { node: node.clone(), flow }));
            }
        }
        items.sort_by_key(|Placed { flow, .. }| (flow.public, flow.remote));
        self.output.print(&serde_json::json!({"items": items}), || {
            let rows = items.iter().map(|Placed { node, flow }| {
                let direction = if flow.outbound { "out" } else { "in" };
                let [public, remote, private] =
                    [flow.public, flow.remote, flow.private].map(|end| end.to_string());
                let (pod, idle) =
                    (flow.pod.clone().unwrap_or_default(), format!("{}s", flow.idle_seconds));
                vec![
                    flow.protocol.clone(),
                    direction.into(),
                    public,
                    remote,
                    private,
                    pod,
                    flow.state.clone(),
                    idle,
                    node.clone(),
                ]
            });
            let header =
                ["PROTOCOL", "WAY", "PUBLIC", "REMOTE", "PRIVATE", "POD", "STATE", "IDLE", "NODE"];
            table(&header[..8 + usize::from(self.output.is_wide())], rows)
        })
    }
}
