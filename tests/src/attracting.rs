//! Finding out which node attracts an address, from the agents' metrics and the router's tables.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::process::Run;

use crate::probe::DISCARD_PORT;
use crate::wait::unblock;
use crate::{Host, Metrics, Probe, eventually};

/// Waits until exactly one of the `live` nodes attracts each address, that node is in `wanted`, and
/// the router's neighbour table points at it. Returns the node for each address.
pub async fn until_held(addresses: &[IpAddr], live: &[Host], wanted: &[Host]) -> Vec<Host> {
    eventually(&format!("one of {wanted:?} holds each of {addresses:?}"), async || {
        let mut views = Vec::new();
        for &node in live {
            views.push((node, Metrics::of(node).await));
        }
        let mut holders = Vec::new();
        for &address in addresses {
            let label = [("address", &*address.to_string())];
            let attracting =
                views.iter().filter(|(_, m)| m.sum("lodestone_attracted", &label) > 0.);
            let attracting: Vec<_> = attracting.map(|(node, _)| *node).collect();
            let [holder] = attracting[..] else {
                anyhow::bail!("{attracting:?} attract {address}")
            };
            ensure!(wanted.contains(&holder), "{holder} attracts {address}");
            let next_hop = routers_next_hop(address).await?;
            ensure!(next_hop == holder, "the router sends {address} to {next_hop}, not {holder}");
            holders.push(holder);
        }
        Ok(holders)
    })
    .await
}

/// Returns the host that the router's neighbour table has for an address. If there is no entry,
/// this fails, after sending a packet that makes the router resolve the address for the next try.
pub async fn routers_next_hop(address: IpAddr) -> Result<Host> {
    let mut ip = Host::Router.command("ip");
    ip.args(["-json", "neighbour", "show", &address.to_string()]);
    let entries: Value = serde_json::from_str(&unblock(move || ip.read()).await?)?;
    let found = entries[0]["lladdr"].as_str().and_then(Host::with_mac);
    if found.is_none() {
        Probe::from(Host::Client).udp(address, DISCARD_PORT)?.send(&[]).await?;
    }
    found.with_context(|| format!("for {address} the router has {entries}"))
}

/// Waits until each of `nodes` counts `count` nodes as lost, and is not isolated itself.
pub async fn until_lost(count: u8, nodes: &[Host]) {
    eventually(&format!("{nodes:?} have lost {count} nodes"), async || {
        for &node in nodes {
            let metrics = Metrics::of(node).await;
            let lost = metrics.sum("lodestone_lost_nodes", &[]);
            ensure!(lost == f64::from(count), "{node} has lost {lost}");
            ensure!(metrics.sum("lodestone_isolated", &[]) == 0.0, "{node} is cut off");
        }
        Ok(())
    })
    .await;
}
