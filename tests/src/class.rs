//! A scenario's own class, by which it chooses the nodes that attract its addresses.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use anyhow::ensure;
use lodestone_api::address::object_name;
use lodestone_api::{PublicIP, PublicIPClaim, PublicIPClass};
use serde_json::{Value, json};

use crate::manifest::{Manifest, claim, class};
use crate::probe::DISCARD_PORT;
use crate::{Host, Metrics, Namespace, Netns, Probe, Scenario, eventually};

/// A PublicIPClass of the scenario's own, whose addresses only the chosen nodes attract.
pub struct Class {
    name: String,
    admin: Namespace,
}

impl Class {
    /// Creates a class with four addresses of each family on the public segment.
    pub async fn on(scenario: &Scenario, nodes: &[Host]) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        // These blocks avoid the nodes, the default class, and addresses that scenarios name.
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

    /// Creates a BGP class with a /24 and a /48 of its own, which only `nodes` announce.
    pub async fn routed(scenario: &Scenario, nodes: &[Host]) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let ranges = [format!("198.19.{number}.0/24"), format!("2001:db8:b{number:03x}::/48")];
        let class =
            Self::with_ranges(scenario, &ranges.each_ref().map(String::as_str), nodes).await;
        class.edit(json!({"bgp": {}})).await;
        class
    }

    pub async fn edit_bgp(&self, patch: Value) {
        self.edit(json!({"bgp": patch})).await;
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

    /// Waits until the agents of `nodes` have applied everything that the controller has decided.
    /// Updates arrive in order, so this claims one more address as a marker, and waits until each
    /// agent counts packets for it.
    pub async fn until_agents_know(&self, nodes: &[Host]) {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        let is_seen = |class: &PublicIPClass| {
            let mut conditions = class.status.iter().flat_map(|status| &status.conditions);
            conditions.any(|one| one.observed_generation == class.metadata.generation)
        };
        self.admin.until(&self.name, "has been read by the controller", is_seen).await;
        let name = format!("marker-{}", NEXT.fetch_add(1, Ordering::Relaxed));
        self.admin.create(claim(&name)).await;
        let (marker, router) = (self.admin.until_bound(&name).await[0], Netns::from(Host::Router));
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
