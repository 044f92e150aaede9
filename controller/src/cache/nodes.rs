//! Nodes, with the links and incarnations that their agents have reported.

use std::collections::BTreeMap;

use lodestone_api::{NodeLink, PublicIPNode};

use super::affected::Affected;
use crate::collections::{changes, replace};
use crate::view::{LinkView, NodeView};

#[derive(Default)]
pub struct Nodes {
    pub objects: BTreeMap<String, NodeView>,
    /// What the PublicIPNodes record of earlier reports.
    pub stored: BTreeMap<String, PublicIPNode>,
    /// What agents have reported to this leader, which is newer than `stored`.
    pub reported_links: BTreeMap<String, Vec<NodeLink>>,
    /// The current links of each Node whose agent has ever reported.
    pub links: BTreeMap<String, Vec<LinkView>>,
    /// The highest incarnation known of each node. See `lodestone_failover::succession`.
    incarnations: BTreeMap<String, u64>,
}

impl Nodes {
    pub fn is_ready(&self, node: &str) -> bool {
        self.objects.get(node).is_some_and(|node| node.ready)
    }

    pub fn incarnation(&self, node: &str) -> u64 {
        self.incarnations.get(node).copied().unwrap_or(0)
    }

    /// Whether the node's agent has ever reported, to this leader or an earlier one.
    pub fn has_agent(&self, node: &str) -> bool {
        self.links.contains_key(node)
    }

    pub fn links_of(&self, node: &str) -> &[LinkView] {
        self.links.get(node).map_or(&[], Vec::as_slice)
    }

    pub fn has_datapath(&self, node: &str) -> bool {
        self.links_of(node).iter().any(LinkView::is_hooked)
    }

    pub fn report_links(
        &mut self,
        node: &String,
        links: Option<Vec<NodeLink>>,
        affected: &mut Affected,
    ) {
        if changes(&mut self.reported_links, node, links) {
            affected.nodes.insert(node.clone());
        }
    }

    /// Records an incarnation if it is higher than the known one. A number too large for the API
    /// server to store cannot be real, and is ignored.
    pub fn raise_incarnation(&mut self, node: &str, incarnation: u64, affected: &mut Affected) {
        if incarnation > self.incarnation(node) && i64::try_from(incarnation).is_ok() {
            self.incarnations.insert(node.into(), incarnation);
            affected.nodes.insert(node.into());
            affected.elections = true;
        }
    }

    pub fn set_node(&mut self, name: &String, new: Option<NodeView>, affected: &mut Affected) {
        if changes(&mut self.objects, name, new) {
            affected.nodes.insert(name.clone());
            affected.elections = true;
        }
    }

    pub fn set_stored(
        &mut self,
        name: &String,
        new: Option<PublicIPNode>,
        affected: &mut Affected,
    ) {
        let incarnation = new.as_ref().map_or(0, |stored| stored.spec.life);
        replace(&mut self.stored, name, new);
        self.raise_incarnation(name, incarnation, affected);
        affected.nodes.insert(name.clone());
    }

    /// Drops what was reported of a node that has been deleted.
    pub fn forget(&mut self, name: &str) {
        self.reported_links.remove(name);
        self.incarnations.remove(name);
    }

    /// Brings `links` up to date for the nodes in `affected`.
    pub fn refresh_links(&mut self, affected: &mut Affected) {
        for node in &affected.nodes {
            let stored = self.stored.get(node).map(|stored| &stored.spec.links);
            let links = self.reported_links.get(node).or(stored);
            let links = links.filter(|_| self.objects.contains_key(node));
            let links = links.map(|links| links.iter().map(LinkView::new).collect());
            affected.elections |= changes(&mut self.links, node, links);
        }
    }
}
