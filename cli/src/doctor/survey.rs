//! What `doctor` has read from the cluster, and what it asks the agents about their links.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use lodestone_api::{NodeLink, PublicIP, PublicIPClass, PublicIPNode};
use lodestone_inspect::Wire;

use crate::agents::{self, is_ready, node_of};
use crate::cluster::Cluster;

/// The most addresses that are probed for a rival announcer, because each probe is a broadcast.
pub const MOST_ADDRESSES_ASKED_FOR: usize = 256;
/// Two nodes probe each segment, because a node cannot hear a rival that runs on itself.
const ASKERS_PER_SEGMENT: usize = 2;

pub struct Survey {
    pub nodes: Vec<Node>,
    pub facts: BTreeMap<String, PublicIPNode>,
    pub agents: Vec<Pod>,
    pub classes: Vec<PublicIPClass>,
    pub addresses: Vec<PublicIP>,
}

impl Survey {
    pub fn uplinks(&self, node: &str) -> impl Iterator<Item = &NodeLink> {
        self.facts
            .get(node)
            .into_iter()
            .flat_map(|facts| &facts.spec.links)
            .filter(|link| link.hook.is_some())
    }

    /// Returns the addresses that only Lodestone's agents should answer for, attached ones first.
    pub fn own_addresses(&self) -> Vec<&PublicIP> {
        let ours: BTreeSet<_> = self
            .classes
            .iter()
            .filter(|class| class.is_ours())
            .map(|class| class.name_any())
            .collect();
        let mut all: Vec<_> =
            self.addresses.iter().filter(|one| ours.contains(&one.spec.class_name)).collect();
        all.sort_by_key(|one| one.status.iter().all(|status| status.nodes.is_empty()));
        all
    }

    pub async fn ask_agents(&self, cluster: &Cluster) -> BTreeMap<String, Result<Wire>> {
        let ready: Vec<_> = self.agents.iter().filter(|pod| is_ready(pod)).cloned().collect();
        let mut by_segment = BTreeMap::<_, Vec<_>>::new();
        for node in ready.iter().map(node_of) {
            self.uplinks(node)
                .for_each(|link| by_segment.entry(segment(link)).or_default().push(node));
        }
        let askers: BTreeSet<_> =
            by_segment.values().flat_map(|nodes| nodes.iter().take(ASKERS_PER_SEGMENT)).collect();
        let addresses = self.own_addresses();
        let topic = |node: &str| {
            let count = if askers.contains(&node) { MOST_ADDRESSES_ASKED_FOR } else { 0 };
            let links = self.uplinks(node).map(|link| format!("--link={}", link.name));
            let asked = addresses.iter().take(count).map(|one| one.spec.address.clone());
            ["wire".into()].into_iter().chain(links).chain(asked).collect()
        };
        agents::inspect(cluster, &ready, topic).await.into_iter().collect()
    }
}

/// Identifies the segment that a link is on by its lowest subnet.
pub fn segment(link: &NodeLink) -> Option<ipnet::IpNet> {
    link.addresses.iter().flat_map(|text| text.parse::<ipnet::IpNet>()).map(|net| net.trunc()).min()
}
