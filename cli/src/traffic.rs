//! The agents' traffic counters, and rates between two samples of them.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use lodestone_inspect::{Counts, Traffic};
use serde::Serialize;

use crate::agents;
use crate::cluster::Cluster;

/// Each node's counters at one time.
pub struct Sample {
    pub time: Instant,
    nodes: BTreeMap<String, Traffic>,
}

/// An address's traffic per second.
#[derive(Serialize, Default)]
#[serde(rename_all = "camelCase")]
pub struct Rates {
    pub in_packets: f64,
    pub in_bytes: f64,
    pub out_packets: f64,
    pub out_bytes: f64,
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

    /// Returns a counter's rate, summed over the nodes that are in both samples.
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

    /// Returns the rate of each drop reason that has risen, over all addresses.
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
