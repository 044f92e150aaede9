//! Which node attracts an address: choosing it, and finding it out.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use lodestone_api::address::object_name;
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass};
use serde_json::{Value, json};
use xtask::process::Run;

use crate::manifest::{Manifest, claim, class};
use crate::probe::DISCARD_PORT;
use crate::wait::unblock;
use crate::{Host, Metrics, Namespace, Place, Probe, Scenario, eventually};

/// A class of the scenario's own whose addresses only chosen nodes attract.
pub struct Class {
    name: String,
    admin: Namespace,
}

impl Class {
    /// It has four addresses of each family on the public segment.
    pub async fn on(scenario: &Scenario, nodes: &[Host]) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        // Clear of the nodes, the default class, and the addresses that other scenarios name.
        let blocks = (52..128).step_by(4).filter(|first| *first != 100);
        let mut blocks = blocks.chain([44, 36, 32, 24, 20, 16]);
        let first = blocks.nth(NEXT.fetch_add(1, Ordering::Relaxed)).expect("a block is left");
        let ranges = [format!("203.0.113.{first}/30"), format!("2001:db8:113::3:{first}0/126")];
        Self::with_ranges(scenario, &ranges.each_ref().map(String::as_str), nodes).await
    }

    pub async fn with_ranges(scenario: &Scenario, ranges: &[&str], nodes: &[Host]) -> Self {
        let name = scenario.unique(&ranges[0].replace(['.', '/'], "-"));
        scenario.create(class(&name, ranges).spec(only_on(nodes))).await;
        Self { name, admin: Namespace::clone(scenario) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A claim on an address of each family.
    pub fn claim(&self, name: &str) -> Manifest<PublicIPClaim> {
        claim(name).dual().class(&self.name)
    }

    pub async fn allow(&self, nodes: &[Host]) {
        self.edit(only_on(nodes)["parameters"].take()).await;
    }

    pub async fn edit(&self, parameters: Value) {
        let patch = json!({"spec": {"parameters": parameters}});
        self.admin.patch::<PublicIPClass>(&self.name, patch).await;
    }

    /// Waits until the agents of `nodes` have all that the controller has decided so far. It sends
    /// them news of one more address after that, and each counts packets for it once it knows it.
    pub async fn until_agents_know(&self, nodes: &[Host]) {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let is_seen = |class: &PublicIPClass| {
            let mut conditions = class.status.iter().flat_map(|status| &status.conditions);
            conditions.any(|one| one.observed_generation == class.metadata.generation)
        };
        self.admin.until(&self.name, "has been read by the controller", is_seen).await;
        let name = format!("marker-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        self.admin.create(claim(&name)).await;
        let (marker, router) = (self.admin.until_bound(&name).await[0], Place::from(Host::Router));
        let socket = Probe::from(router).udp(marker, DISCARD_PORT).expect("a socket opens");
        for &node in nodes {
            router.ip(&format!("neighbour replace {marker} lladdr {} dev eth0", node.mac()));
            eventually(&format!("{node} knows {marker}"), async || {
                socket.send(&[]).await?;
                let label = [("address", &*marker.to_string())];
                let counted = Metrics::of(node).await.sum("lodestone_packets_total", &label);
                ensure!(counted > 0.0, "it has counted nothing");
                Ok(())
            })
            .await;
        }
        router.ip(&format!("neighbour delete {marker} dev eth0"));
        let freed = json!({"spec": {"reclaimPolicy": "Delete"}});
        self.admin.patch::<PublicIP>(&object_name(marker), freed).await;
        self.admin.start_deleting::<PublicIPClaim>(&name).await;
    }
}

fn only_on(nodes: &[Host]) -> Value {
    let names: Vec<_> = nodes.iter().map(Host::to_string).collect();
    let rule = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": names});
    json!({"parameters": {"nodeSelector": {"matchExpressions": [rule]}}})
}

/// Waits until exactly one of the `live` nodes attracts each address, the router's neighbour table
/// points at it, and it is one of `wanted`. Returns each address's holder.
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

/// The host that the router's neighbour table has for an address. With none, the router is asked.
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

/// Waits until each of `nodes` counts this many nodes as lost, and is not cut off itself.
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
