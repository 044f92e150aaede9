//! The node that answers ARP or NDP for an address, and its standbys.

use lodestone_api::{Failover, PublicIP, Standby};
use lodestone_failover::succession::{self, is_lost};
use lodestone_proto::agent as proto;

use crate::cache::Cache;

#[derive(Clone, PartialEq)]
pub struct Elected {
    pub holder: String,
    pub failover: Failover,
}

impl Elected {
    pub fn recorded(public_ip: &PublicIP) -> Option<Self> {
        let failover = public_ip.status.as_ref()?.failover.clone().unwrap_or_default();
        Some(Self { holder: public_ip.holder()?.clone(), failover })
    }

    pub fn for_agents(&self) -> proto::L2 {
        let standby = |Standby { node, life }| proto::Standby { node, incarnation: life };
        proto::L2 {
            holder: self.holder.clone(),
            holder_incarnation: self.failover.holder_life,
            standbys: self.failover.standbys.iter().cloned().map(standby).collect(),
            ..proto::L2::default()
        }
    }

    /// Applies a takeover that the nodes have made by themselves after losing the holder. The
    /// successor may be the holder itself, if it came back before any standby took over. It is then
    /// recorded with its new incarnation, or the next standby to be listed would take the address
    /// from it.
    pub fn succeeded(mut self, cache: &Cache) -> Self {
        if cache.nodes.incarnation(&self.holder) > self.failover.holder_life
            && let Some(successor) =
                succession::holder(&self.for_agents(), |node| cache.nodes.incarnation(node))
            && !is_lost(cache.nodes.incarnation(successor))
        {
            let listed = self.failover.standbys.iter().find(|standby| standby.node == successor);
            self.failover.holder_life =
                cache.nodes.incarnation(successor).max(listed.map_or(0, |s| s.life));
            self.holder = successor.into();
        }
        self
    }
}
