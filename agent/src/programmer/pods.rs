//! Writes this node's pods to the maps.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use lodestone_cni::Attachment;
use lodestone_ebpf::{Ip, PodLink, SnatMode};
use lodestone_netfilter::Policy;
use lodestone_proto::pod_digest;

use super::{Programmer, plan_inputs};
use crate::desired::DesiredAddress;
use crate::plan::{Sandbox, pod_ranges, pods};

#[derive(Clone, Copy, PartialEq)]
pub enum PodState {
    Ordinary,
    /// The pod has an identity that is not usable yet, so its packets are dropped.
    Blocked,
    Served,
}

impl Programmer {
    pub(crate) fn pod_state(&self, link: u32) -> PodState {
        let entries = self.tables.pods();
        let is_announced = |public: &Ip| {
            self.desired.addresses.get(public).is_some_and(DesiredAddress::is_announced)
        };
        let translated = || {
            entries.pods.values().filter(|pod| pod.link == link && pod.snat != SnatMode::BLOCKED)
        };
        if !entries.links.contains_key(&link) {
            PodState::Ordinary
        } else if translated().count() > 0 && translated().all(|pod| is_announced(&pod.leaves_as)) {
            PodState::Served
        } else {
            PodState::Blocked
        }
    }

    /// Whether the pod is a gateway, either in the maps or in what is about to be written to them.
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

    /// Unblocks a withheld pod, once the controller has confirmed that it exists with no identity.
    pub fn release(&mut self, uid: String) {
        self.pods.released.insert(uid);
    }

    /// Grows whenever [`Self::netfilter_policy`] may have changed for a pod.
    pub(crate) fn pods_revision(&self) -> u64 {
        self.tables.pods_revision + self.pods.narrowings.changes()
    }

    /// Grows whenever a pod's identity is to stop applying to a destination.
    pub fn narrowings_revision(&self) -> u64 {
        self.pods.narrowings.revision()
    }

    /// Lets the maps take those changes, now that the CNI masquerades the connections again.
    pub fn set_narrowings_followed(&mut self, revision: u64) {
        self.pods.narrowings.set_followed(revision);
    }

    pub(crate) fn netfilter_policy(&self) -> Policy {
        let written = self.tables.pods();
        let mut policy = pods::netfilter(written, self.tables.internal_networks(), self.uplinks());
        self.pods.narrowings.apply(&mut policy, written);
        policy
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
                self.desired.pods.contains_key(uid) || self.pods.released.contains(uid)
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

    /// Keeps a pod from getting the packets of the endpoint that had its address before. On the
    /// first turn, an endpoint with no link is one whose link the last agent could not find.
    pub(super) fn follow_sandboxes(&mut self, is_first_turn: bool) -> Result<()> {
        let pods = pods::ordinary(&self.local.sandboxes);
        let uid = |link| pod_digest(&self.local.sandboxes[&link].pod.uid);
        let owners = pods.iter().map(|(ip, pod)| (*ip, uid(pod.link)));
        self.pods.owners = owners.filter(|(_, digest)| *digest != 0).collect();
        for (ip, pod) in pods {
            let is_anothers = |link| link != pod.link && (link != 0 || !is_first_turn);
            if self.tables.link_of_endpoint(&ip).is_some_and(is_anothers) {
                self.pending
                    .addresses
                    .extend(self.tables.unlist(ip)?.into_iter().filter(|_| self.synced));
            }
        }
        Ok(())
    }

    pub(super) fn write_pods(&mut self) -> Result<()> {
        self.pending.pods.clear();
        let (withheld, written) = (self.withheld_links(), &self.tables.pods().lists);
        let mut entries =
            pods::plan(&plan_inputs!(self), &withheld, written, |ip| self.tables.counters_of(ip));
        // A released pod stays so for as long as it waits for netfilter.
        let is_released = |(link, _): &(&u32, &Sandbox)| !entries.links.contains_key(link);
        let released: Vec<_> = self.local.sandboxes.iter().filter(is_released).collect();
        self.pods.narrowings.defer(&mut entries, self.tables.pods());
        let waiting = released.into_iter().filter(|(link, _)| entries.links.contains_key(link));
        self.pods.released = waiting.map(|(_, sandbox)| sandbox.pod.uid.clone()).collect();
        self.put_pods(entries)
    }

    pub(crate) fn pod_ranges(&self) -> &BTreeSet<IpNet> {
        &self.pods.ranges
    }

    pub(super) fn write_internal_networks(&mut self) -> Result<()> {
        self.internal_is_stale |= !mem::take(&mut self.pending.internal_networks).is_empty();
        if !mem::take(&mut self.internal_is_stale) {
            return Ok(());
        }
        let learned =
            pod_ranges::learn(&plan_inputs!(self), &self.local.routes, &self.local.plain_links);
        let has_a_pod = |range: &&IpNet| {
            let mut pods = self.local.sandboxes.values().flat_map(|one| &one.pod.addresses);
            self.pods.ranges.contains(range) || pods.any(|ip| range.contains(ip))
        };
        self.pods.ranges = learned.iter().filter(has_a_pod).copied().collect();
        // Delegated addresses are internal, as the CNI takes packets for them before any uplink
        // does.
        let delegated = self.addresses.delegated.iter().map(|ip| IpAddr::from(*ip).into());
        let cluster =
            self.desired.internal_networks.keys().copied().chain(learned).chain(delegated);
        let networks = pods::internal(cluster, &self.local.own_addresses);
        if networks != self.pods.internal_networks {
            self.tables.put_internal_networks(&networks)?;
            self.pods.internal_networks = networks;
        }
        Ok(())
    }

    fn put_pods(&mut self, entries: pods::PodEntries) -> Result<()> {
        let mut gateways = entries.links.values().filter(|pod| pod.is_gateway != 0);
        let has_gateway = gateways.any(|pod| pod.has_other_programs != 0);
        self.tables.peers.update_this_node(|this| {
            this.has_identities = (!entries.links.is_empty()).into();
            this.has_gateway_beside_programs = has_gateway.into();
        })?;
        if self.pods.planned.as_ref() != Some(&entries) {
            // A list that has failed is not mended by being deferred.
            self.pods.failures.retain(|link, _| self.pods.narrowings.is_deferred(*link));
            self.pods.failures.extend(self.tables.put_pods(entries.clone()));
            self.pods.planned = Some(entries);
        }
        Ok(())
    }
}
