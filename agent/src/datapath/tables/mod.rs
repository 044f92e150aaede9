//! Writes plans to the maps, in an order that keeps every intermediate state safe for packets. What
//! cannot be written completely is closed, and the error is returned for that address or pod alone.

mod addresses;
mod frontends;
mod namespaces;
mod peers;
mod pod_links;
mod ports;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, MapData};
use bytemuck::Zeroable;
use ipnet::IpNet;
use lodestone_ebpf::{Blocks, Ip, LocalPod, PrefixKey, PublicAddress, SnatMode};

use self::addresses::Addresses;
use self::namespaces::Namespaces;
use self::peers::Peers;
use self::pod_links::PodLinks;
pub(crate) use self::ports::Steps;
use self::ports::{Ports, Step};
use super::Counters;
use super::maps::{Fill, Mirror};
use crate::plan::pods::PodEntries;
use crate::plan::ports::PortEntries;
use crate::plan::slots::Slots;

pub struct Tables {
    pub(crate) peers: Peers,

    addresses: Addresses,
    traffic: Counters,
    counter_slots: Slots<Ip>,
    namespaces: Namespaces,
    pub(crate) ports: Ports,
    /// The pods that have lost a listing. Each stays in `addresses` until a write ends, as it may
    /// yet gain another.
    unlisted: BTreeSet<Ip>,
    blocks: Mirror<Ip, Blocks>,

    pod_links: PodLinks,
    pods: PodEntries,
    /// Rises when `pods` or the internal networks change.
    pub(crate) pods_revision: u64,
}

impl Tables {
    pub(super) fn adopt(
        programs: &mut Ebpf,
        traffic: Counters,
        namespaces: Array<MapData, u32>,
    ) -> Result<Self> {
        let (addresses, pod_links) = (Addresses::adopt(programs)?, PodLinks::adopt(programs)?);
        let entries = || addresses.entries().iter();
        let counters =
            entries().filter_map(|(ip, address)| Some((*ip, address.public()?.counters)));
        let pods = PodEntries {
            pods: entries().filter_map(|(ip, address)| Some((*ip, *address.pod()?))).collect(),
            links: pod_links.links.entries().clone(),
            lists: pod_links.read_lists(),
        };
        let mut ports = Ports::adopt(programs, |ip| addresses.public(ip))?;
        // While no agent ran, the runtime's hook removed these endpoints, as new pods took their
        // addresses.
        let reused = Vec::from_iter(ports.pods().filter(|ip| !pods.pods.contains_key(ip)).copied());
        reused.into_iter().try_for_each(|ip| ports.unlist_pod(ip).map(drop))?;

        Ok(Self {
            peers: Peers::adopt(programs)?,
            counter_slots: Slots::new(0..traffic.room(), counters.collect()),
            blocks: Mirror::adopt(programs, "BLOCKS")?,
            addresses,
            traffic,
            namespaces: Namespaces::new(namespaces),
            ports,
            unlisted: BTreeSet::new(),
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

    pub(crate) fn take_steps(
        &mut self,
        of: &PublicAddress,
        steps: impl Iterator<Item = Step>,
    ) -> Result<()> {
        for step in steps {
            let listed = if let Step::List((key, _)) = &step { Some(key.dst) } else { None };
            if let Step::Unlist(key) = &step {
                self.unlisted.insert(key.dst);
            }
            self.ports.take_step(step, of)?;
            listed.into_iter().try_for_each(|pod| self.write_pod(pod))?;
        }
        Ok(())
    }

    /// Ends the write of an address. `ports` is the outcome of its steps.
    pub(crate) fn put_address(
        &mut self,
        ip: Ip,
        entry: PublicAddress,
        ports: Result<()>,
        blocks: Option<Blocks>,
    ) -> Result<()> {
        if ports.is_err() {
            // A partial write could leave a port without its source ranges, and uses up room.
            self.take_steps(&entry, self.ports.steps(ip, entry.counters, PortEntries::default()))?;
        }
        self.write_unlisted()?;
        self.addresses.put(ip, entry.into())?;
        // Blocks are written after the ports, so that replies to a new block are already steered
        // here.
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

    /// Returns the entry with which to take the steps that remove the address's ports.
    pub(crate) fn begin_removal(&mut self, ip: Ip) -> Result<PublicAddress> {
        self.blocks.remove(&ip)?;
        let counters = self.counters_of(&ip).unwrap_or(u32::MAX);
        Ok(PublicAddress { counters, ..PublicAddress::zeroed() })
    }

    pub(crate) fn end_removal(&mut self, ip: Ip) -> Result<()> {
        self.write_unlisted()?;
        if self.addresses.public(&ip).is_some() {
            self.addresses.remove(&ip)?;
        }
        self.namespaces.remove(self.counters_of(&ip).unwrap_or(u32::MAX));
        self.counter_slots.release(&ip);
        self.write_pod(ip)
    }

    fn write_unlisted(&mut self) -> Result<()> {
        std::mem::take(&mut self.unlisted).into_iter().try_for_each(|pod| self.write_pod(pod))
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

    pub(crate) fn pods(&self) -> &PodEntries {
        &self.pods
    }

    /// Returns the errors by the pod's link. Errors about pods that are gone are under link 0.
    pub(crate) fn put_pods(&mut self, mut desired: PodEntries) -> BTreeMap<u32, String> {
        let mut failures = BTreeMap::new();
        let mut record = |link, result: Result<()>| {
            failures.extend(result.err().map(|error| (link, format!("{error:#}"))));
        };
        let before = std::mem::take(&mut self.pods);
        for (name, list) in desired.lists.clone() {
            if !before.lists.contains_key(&name)
                && let Err(error) = self.pod_links.add_list(name, &list)
            {
                for link in desired.drop_list(name) {
                    record(link, Err(anyhow::anyhow!("its destinations are ignored: {error:#}")));
                }
            }
        }
        self.pods = desired.clone();
        self.pods_revision += u64::from(desired != before);

        // A link's entry turns on the translation of its packets, so it is added last and removed
        // first.
        let written = Vec::from_iter(self.pod_links.links.entries().keys().copied());
        for link in written.iter().filter(|link| !desired.links.contains_key(link)) {
            record(0, self.pod_links.links.remove(link));
        }
        for ip in before.pods.keys().chain(desired.pods.keys()) {
            record(desired.pods.get(ip).map_or(0, |pod| pod.link), self.write_pod(*ip));
        }
        for (link, pod) in &desired.links {
            record(*link, self.pod_links.links.put(*link, *pod));
        }
        for name in before.lists.keys().filter(|name| !desired.lists.contains_key(name)) {
            record(0, self.pod_links.remove_list(*name));
        }
        failures
    }

    pub(crate) fn internal_networks(&self) -> impl Iterator<Item = IpNet> {
        self.pod_links.internal_networks()
    }

    pub(crate) fn put_internal_networks(&mut self, networks: &BTreeSet<IpNet>) -> Result<()> {
        self.pods_revision += 1;
        self.pod_links.put_networks(PrefixKey::INTERNAL, networks)
    }

    pub(crate) fn put_aggregates(&mut self, networks: &BTreeSet<IpNet>) -> Result<()> {
        self.pod_links.put_networks(PrefixKey::AGGREGATES, networks)
    }
}
