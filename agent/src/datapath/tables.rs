//! Writing plans to the maps, in an order that is right for a packet at every step. What cannot be
//! written whole is closed, and the failure is returned for the address or the pod that it is about.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use aya::Ebpf;
use bytemuck::Zeroable;
use ipnet::IpNet;
use lodestone_ebpf::{Blocks, Ip, LocalPod, PublicAddress, SnatMode};

use super::addresses::Addresses;
use super::mirror::Mirror;
use super::namespaces::Namespaces;
use super::peers::Peers;
use super::pod_links::PodLinks;
use super::ports::Ports;
use super::{Counters, Fill};
use crate::plan::slots::Slots;
use crate::plan::{pods, ports};

pub struct Tables {
    pub(crate) peers: Peers,

    addresses: Addresses,
    traffic: Counters,
    counter_slots: Slots<Ip>,
    namespaces: Namespaces,
    pub(crate) ports: Ports,
    blocks: Mirror<Ip, Blocks>,

    pod_links: PodLinks,
    pods: pods::Entries,
    /// Rises when `pods` or the internal networks change.
    pub(crate) pods_revision: u64,
}

impl Tables {
    pub(super) fn adopt(
        programs: &mut Ebpf,
        traffic: Counters,
        namespaces: Namespaces,
    ) -> Result<Self> {
        let (addresses, pod_links) = (Addresses::adopt(programs)?, PodLinks::adopt(programs)?);
        let entries = || addresses.entries().iter();
        let counters =
            entries().filter_map(|(ip, address)| Some((*ip, address.public()?.counters)));
        let pods = pods::Entries {
            pods: entries().filter_map(|(ip, address)| Some((*ip, *address.pod()?))).collect(),
            links: pod_links.links.entries().clone(),
            lists: pod_links.read_lists(),
        };
        let mut ports = Ports::adopt(programs, |ip| addresses.public(ip))?;
        // The runtime's hook has given these addresses to other pods.
        let reused = Vec::from_iter(ports.pods().filter(|ip| !pods.pods.contains_key(ip)).copied());
        reused.into_iter().try_for_each(|ip| ports.unlist_pod(ip).map(drop))?;

        Ok(Self {
            peers: Peers::adopt(programs)?,
            counter_slots: Slots::new(0..traffic.room(), counters.collect()),
            blocks: Mirror::adopt(programs, "BLOCKS")?,
            addresses,
            traffic,
            namespaces,
            ports,
            pod_links,
            pods,
            pods_revision: 0,
        })
    }

    pub(crate) fn fill(&self) -> Vec<Fill> {
        let traffic =
            Fill::of_addresses("TRAFFIC", self.counter_slots.in_use(), self.traffic.room());
        let others = [traffic, self.addresses.fill(), self.pod_links.fill(), self.blocks.fill()];
        others.into_iter().chain(self.ports.fill()).collect()
    }

    pub(crate) fn public_addresses(&self) -> impl Iterator<Item = Ip> {
        self.addresses.entries().iter().filter_map(|(ip, address)| address.public().map(|_| *ip))
    }

    pub(crate) fn counters_of(&self, ip: &Ip) -> Option<u32> {
        self.counter_slots.get(ip)
    }

    /// Returns the index of the address's counters, which start from zero for each claim.
    pub(crate) fn assign_counters(&mut self, ip: Ip, claim: &str) -> Result<u32> {
        let is_new = self.counter_slots.get(&ip).is_none();
        let slot = self.counter_slots.assign(ip).with_context(|| {
            format!(
                "the node has room for {} addresses; raise agent.maxAddresses",
                self.traffic.room()
            )
        })?;
        self.traffic.count_for(claim, slot, is_new)?;
        self.namespaces.put(slot, claim)?;
        Ok(slot)
    }

    pub(crate) fn put_address(
        &mut self,
        ip: Ip,
        entry: PublicAddress,
        ports: &ports::Entries,
        blocks: Option<Blocks>,
    ) -> Result<()> {
        let ports = self.write_ports(ip, &entry, ports);
        if ports.is_err() {
            // What is left could be a port without its source ranges, and takes others' room.
            self.write_ports(ip, &entry, &ports::Entries::default())?;
        }
        self.addresses.put(ip, entry.into())?;
        // After the ports, so that the answers to a new block find their way here.
        match blocks {
            Some(blocks) => self.blocks.put(ip, blocks)?,
            None => self.blocks.remove(&ip)?,
        }
        ports.context("its ports are closed")
    }

    pub(crate) fn set_attracted(&mut self, ip: Ip, link: Option<u32>) -> Result<()> {
        let Some(entry) = self.addresses.public(&ip) else { return Ok(()) };
        self.addresses.put(ip, PublicAddress { attracted_on: link.unwrap_or(0), ..entry }.into())
    }

    pub(crate) fn remove_address(&mut self, ip: Ip) -> Result<()> {
        self.blocks.remove(&ip)?;
        let counters = self.counters_of(&ip).unwrap_or(u32::MAX);
        self.write_ports(
            ip,
            &PublicAddress { counters, ..PublicAddress::zeroed() },
            &ports::Entries::default(),
        )?;
        if self.addresses.public(&ip).is_some() {
            self.addresses.remove(&ip)?;
        }
        self.counter_slots.release(&ip);
        self.namespaces.remove(counters);
        self.write_pod(ip)
    }

    fn write_ports(&mut self, ip: Ip, of: &PublicAddress, entries: &ports::Entries) -> Result<()> {
        let mut gone = BTreeSet::new();
        // Before the frontends change, or a flow could find a departed pod still listed.
        let written = self.ports.list(ip, &entries.listed, &mut gone).and_then(|()| {
            let pods = BTreeSet::from_iter(entries.listed.keys().map(|key| key.dst));
            pods.into_iter().try_for_each(|pod| self.write_pod(pod))?;
            self.ports.write(ip, of, entries)
        });
        gone.into_iter().try_for_each(|pod| self.write_pod(pod)).and(written)
    }

    /// The link that an endpoint's pod was last known to have, or 0.
    pub(crate) fn link_of_endpoint(&self, pod: &Ip) -> Option<u32> {
        let link = || self.addresses.entries().get(pod)?.pod().map(|pod| pod.link);
        self.ports.has_pod(pod).then(link)?
    }

    /// Stops all delivery to an endpoint, and returns the addresses that it was behind.
    pub(crate) fn unlist(&mut self, pod: Ip) -> Result<BTreeSet<Ip>> {
        let addresses = self.ports.unlist_pod(pod)?;
        self.write_pod(pod).map(|()| addresses)
    }

    /// A pod is in the map while it is an endpoint or has an identity.
    fn write_pod(&mut self, ip: Ip) -> Result<()> {
        let pod = self.pods.pods.get(&ip).copied().unwrap_or(LocalPod::ordinary(0, 0));
        if self.addresses.public(&ip).is_some() {
            // A public address stays one, whatever an EndpointSlice says.
            Ok(())
        } else if pod.snat != SnatMode::CNI || self.ports.has_pod(&ip) {
            self.addresses.put(ip, pod.into())
        } else {
            self.addresses.remove(&ip)
        }
    }

    pub(crate) fn pods(&self) -> &pods::Entries {
        &self.pods
    }

    /// Returns the failures, by the pod's link. Those of pods that have gone are under 0.
    pub(crate) fn put_pods(&mut self, mut wanted: pods::Entries) -> BTreeMap<u32, String> {
        let mut failures = BTreeMap::new();
        let mut note = |link, result: Result<()>| {
            failures.extend(result.err().map(|error| (link, format!("{error:#}"))));
        };
        let before = std::mem::take(&mut self.pods);
        for (name, list) in wanted.lists.clone() {
            if !before.lists.contains_key(&name)
                && let Err(error) = self.pod_links.add_list(name, &list)
            {
                for link in wanted.drop_list(name) {
                    note(link, Err(anyhow::anyhow!("its destinations are ignored: {error:#}")));
                }
            }
        }
        self.pods = wanted.clone();
        self.pods_revision += u64::from(wanted != before);

        // A link's entry starts the translation of its packets, so it is the last to come and first to go.
        let written = Vec::from_iter(self.pod_links.links.entries().keys().copied());
        for link in written.iter().filter(|link| !wanted.links.contains_key(link)) {
            note(0, self.pod_links.links.remove(link));
        }
        for ip in before.pods.keys().chain(wanted.pods.keys()) {
            note(wanted.pods.get(ip).map_or(0, |pod| pod.link), self.write_pod(*ip));
        }
        for (link, pod) in &wanted.links {
            note(*link, self.pod_links.links.put(*link, *pod));
        }
        for name in before.lists.keys().filter(|name| !wanted.lists.contains_key(name)) {
            note(0, self.pod_links.remove_list(*name));
        }
        failures
    }

    pub(crate) fn internal_networks(&self) -> impl Iterator<Item = IpNet> {
        self.pod_links.internal_networks()
    }

    pub(crate) fn put_internal_networks(&mut self, networks: &BTreeSet<IpNet>) -> Result<()> {
        self.pods_revision += 1;
        self.pod_links.put_internal_networks(networks)
    }
}
