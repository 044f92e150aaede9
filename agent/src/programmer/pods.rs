//! Writing this node's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use anyhow::Result;
use lodestone_cni::Attachment;
use lodestone_ebpf::{Exit, Ip, PodLink};
use lodestone_netfilter::Policy;

use super::{Programmer, world};
use crate::plan::{pod_ranges, pods};

#[derive(Clone, Copy, PartialEq)]
pub enum PodState {
    Ordinary,
    /// It cannot leave as anyone else, but not yet as itself either.
    Blocked,
    Served,
}

impl Programmer {
    pub(crate) fn pod_state(&self, link: u32) -> PodState {
        let entries = self.tables.pods();
        let is_announced = |public: &Ip| {
            let l2 = self.desired.addresses.get(public).and_then(|address| address.l2.as_ref());
            l2.is_some_and(|l2| !l2.holder.is_empty())
        };
        let exits =
            || entries.pods.values().filter(|pod| pod.link == link && pod.exit != Exit::BLOCKED);
        if !entries.links.contains_key(&link) {
            PodState::Ordinary
        } else if exits().count() > 0 && exits().all(|pod| is_announced(&pod.leaves_as)) {
            PodState::Served
        } else {
            PodState::Blocked
        }
    }

    /// The links of gateways, by the maps and by what is about to be written to them.
    pub(crate) fn is_gateway(&self, link: u32, uid: &str) -> bool {
        use lodestone_proto::agent::pod::Mode;
        self.tables.pods().links.get(&link).is_some_and(|pod| pod.is_gateway != 0)
            || self.desired.pods.get(uid).is_some_and(|pod| pod.mode == Mode::Gateway)
    }

    pub(crate) fn has_identities(&self) -> bool {
        !self.tables.pods().links.is_empty()
    }

    /// The pods that are blocked because the controller no longer lists them.
    pub fn withheld(&self) -> Vec<&Attachment> {
        let links = if self.synced { self.withheld_links() } else { BTreeMap::new() };
        links.keys().filter_map(|link| Some(&self.local.sandboxes.get(link)?.pod)).collect()
    }

    /// The controller has confirmed that the pod exists, with no identity.
    pub fn release(&mut self, uid: String) {
        self.released.insert(uid);
    }

    pub(crate) fn pods_revision(&self) -> u64 {
        self.tables.pods_revision
    }

    pub(crate) fn netfilter_policy(&self) -> Policy {
        pods::netfilter(self.tables.pods(), self.tables.internal_networks(), self.uplinks())
    }

    pub(crate) fn uplinks(&self) -> BTreeSet<u32> {
        self.local.hooked.links.keys().copied().collect()
    }

    /// This node's container runtime, once the controller has named it.
    pub(crate) fn runtime(&self) -> Option<&str> {
        self.desired
            .nodes
            .get(&self.node)
            .map(|node| &*node.runtime)
            .filter(|name| !name.is_empty())
    }

    /// The link of the pod that has this address.
    pub(crate) fn link_of_pod(&self, ip: IpAddr) -> Option<u32> {
        self.tables.pods().pods.get(&ip.into()).map(|pod| pod.link)
    }

    fn withheld_links(&self) -> BTreeMap<u32, PodLink> {
        let is_accounted_for = |link: &u32| {
            let uid = self.local.sandboxes.get(link).map(|sandbox| &sandbox.pod.uid);
            uid.is_some_and(|uid| {
                self.desired.pods.contains_key(uid) || self.released.contains(uid)
            })
        };
        let mut links = self.tables.pods().links.clone();
        links.retain(|link, _| self.local.links.contains(link) && !is_accounted_for(link));
        links
    }

    pub(super) fn carry_pods_over(&mut self) -> Result<()> {
        let exists = |link| self.local.links.contains(&link);
        self.put_pods(pods::carried_over(self.tables.pods(), &self.local.sandboxes, exists))
    }

    pub(super) fn write_pods(&mut self) -> Result<()> {
        self.internal_is_stale |= !mem::take(&mut self.pending.internal_networks).is_empty();
        if self.internal_is_stale {
            self.write_internal_networks()?;
        }
        self.pending.pods.clear();
        let entries =
            pods::plan(&world!(self), &self.withheld_links(), |ip| self.tables.counters_of(ip));
        self.put_pods(entries)?;
        self.released.clear();
        Ok(())
    }

    fn write_internal_networks(&mut self) -> Result<()> {
        let learned = pod_ranges::learn(&world!(self), &self.local.routes, &self.local.plain_links);
        // The CNI takes a pod's packets for these before they could reach an uplink.
        let delegated = self.addresses.delegated.iter().map(|ip| IpAddr::from(*ip).into());
        let cluster =
            self.desired.internal_networks.keys().copied().chain(learned).chain(delegated);
        let networks = pods::internal(cluster, &self.local.own_addresses);
        if networks != self.internal_networks {
            self.tables.put_internal_networks(&networks)?;
        }
        (self.internal_networks, self.internal_is_stale) = (networks, false);
        Ok(())
    }

    fn put_pods(&mut self, entries: pods::Entries) -> Result<()> {
        let mut gateways = entries.links.values().filter(|pod| pod.is_gateway != 0);
        let has_gateway = gateways.any(|pod| pod.has_other_programs != 0);
        self.tables.peers.update_this_node(|this| {
            this.has_identities = (!entries.links.is_empty()).into();
            this.has_gateway_beside_programs = has_gateway.into();
        })?;
        self.tables.put_pods(entries)
    }
}
