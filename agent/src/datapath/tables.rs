//! Writing plans to the maps, in an order that is right for a packet at every step.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result};
use aya::Ebpf;
use bytemuck::Zeroable;
use ipnet::IpNet;
use lodestone_ebpf::{
    Blocks, Destination, Endpoint, Exit, FrontendKey, Ip, Pod, PodLink, Public, SearchPage, Tuple,
};

use super::addresses::Addresses;
use super::frontends::Frontends;
use super::mirror::Mirror;
use super::peers::Peers;
use super::{Counters, Fill};
use crate::plan::slots::Slots;
use crate::plan::{pods, ports};

pub struct Tables {
    pub(crate) peers: Peers,

    addresses: Addresses,
    traffic: Counters,
    counter_slots: Slots<Ip>,

    pub(crate) frontends: Frontends,
    pub(crate) search: Mirror<FrontendKey, SearchPage>,
    pub(crate) ready: Mirror<FrontendKey, Endpoint>,
    sources: Mirror<Destination, u8>,
    listed: Mirror<Tuple, u8>,
    /// How many entries of `listed` name each pod.
    listings: HashMap<Ip, usize>,

    blocks: Mirror<Ip, Blocks>,
    pod_links: Mirror<u32, PodLink>,
    destinations: Mirror<Destination, u8>,
    pods: pods::Entries,
    /// Rises when `pods` or the internal networks change.
    pub(crate) pods_revision: u64,
}

impl Tables {
    pub(super) fn adopt(programs: &mut Ebpf, traffic: Counters) -> Result<Self> {
        let addresses = Addresses::adopt(programs)?;
        let entries = || addresses.entries().iter();
        let counters =
            entries().filter_map(|(ip, address)| Some((*ip, address.public()?.counters)));

        let listed = Mirror::<Tuple, u8>::adopt(programs, "LISTED")?;
        let mut listings = HashMap::new();
        listed.entries().keys().for_each(|key| *listings.entry(key.dst).or_default() += 1);

        let pod_links = Mirror::adopt(programs, "POD_LINKS")?;
        let destinations = Mirror::<Destination, u8>::adopt(programs, "DESTINATIONS")?;
        let mut pods = pods::Entries {
            pods: entries().filter_map(|(ip, address)| Some((*ip, *address.pod()?))).collect(),
            links: pod_links.entries().clone(),
            destinations: destinations.entries().clone(),
        };
        pods.destinations.retain(|key, _| key.link != 0);

        Ok(Self {
            peers: Peers::adopt(programs)?,
            counter_slots: Slots::new(0..traffic.room(), counters.collect()),
            frontends: Frontends::adopt(programs, |ip| addresses.public(ip))?,
            addresses,
            traffic,
            search: Mirror::adopt(programs, "SEARCH")?,
            ready: Mirror::adopt(programs, "READY")?,
            sources: Mirror::adopt(programs, "SOURCES")?,
            listed,
            listings,
            blocks: Mirror::adopt(programs, "BLOCKS")?,
            pod_links,
            destinations,
            pods,
            pods_revision: 0,
        })
    }

    pub(crate) fn fill(&self) -> Vec<Fill> {
        vec![
            Fill::of_addresses("TRAFFIC", self.counter_slots.in_use(), self.traffic.room()),
            self.addresses.fill(),
            self.frontends.pages().fill(),
            self.search.fill(),
            self.ready.fill(),
            self.listed.fill(),
            self.sources.fill(),
            self.destinations.fill(),
            self.blocks.fill(),
        ]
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
        Ok(slot)
    }

    pub(crate) fn put_address(
        &mut self,
        ip: Ip,
        entry: Public,
        ports: &ports::Entries,
        blocks: Option<Blocks>,
    ) -> Result<()> {
        // Written even if a port did not fit: the rest are served, and the slot is on record.
        let ports = self.write_ports(ip, Some(&entry), ports);
        self.addresses.put(ip, entry.into())?;
        // After the ports, so that the answers to a new block find their way here.
        blocks.map_or(Ok(()), |blocks| self.blocks.put(ip, blocks))?;
        if blocks.is_none() {
            self.blocks.remove(&ip)?;
        }
        ports
    }

    pub(crate) fn set_attracted(&mut self, ip: Ip, link: Option<u32>) -> Result<()> {
        let Some(entry) = self.addresses.public(&ip) else { return Ok(()) };
        self.addresses.put(ip, Public { attracted_on: link.unwrap_or(0), ..entry }.into())
    }

    pub(crate) fn remove_address(&mut self, ip: Ip) -> Result<()> {
        self.blocks.remove(&ip)?;
        self.write_ports(ip, None, &ports::Entries::default())?;
        if self.addresses.public(&ip).is_some() {
            self.addresses.remove(&ip)?;
        }
        self.counter_slots.release(&ip);
        self.write_pod(ip)
    }

    fn write_ports(&mut self, ip: Ip, of: Option<&Public>, entries: &ports::Entries) -> Result<()> {
        // Before the frontends change, or a flow could find a departed pod still listed.
        let first = FrontendKey::of_blocks(ip);
        let first_listing = Tuple::listing(&first, Endpoint::zeroed());
        for key in self.listed.surplus(first_listing, |key| key.src == ip, &entries.listed) {
            self.listed.remove(&key)?;
            self.count_listing(key.dst, -1)?;
        }
        for (key, value) in &entries.listed {
            if self.listed.entries().contains_key(key) {
                self.listed.put(*key, *value)?;
                // The CNI plugin removes it when an address is reused.
                self.write_pod(key.dst)?;
            } else {
                self.listed.put(*key, *value)?;
                self.count_listing(key.dst, 1)?;
            }
        }

        entries.sources.iter().try_for_each(|(key, value)| self.sources.put(*key, *value))?;
        entries.ready.iter().try_for_each(|(key, pod)| self.ready.put(*key, *pod))?;
        entries.search.iter().try_for_each(|(key, page)| self.search.put(*key, *page))?;
        // The first page says how many there are, so it goes last.
        entries
            .frontends
            .iter()
            .rev()
            .try_for_each(|(key, page)| self.frontends.put(*key, *page, of))?;

        if let Some(counters) = self.counters_of(&ip) {
            let first = Destination { link: counters, ..Destination::zeroed() };
            let stale = self.sources.surplus(first, |key| key.link == counters, &entries.sources);
            stale.iter().try_for_each(|key| self.sources.remove(key))?;
        }
        let stale = self.frontends.pages().surplus(first, |key| key.ip == ip, &entries.frontends);
        stale.iter().try_for_each(|key| self.frontends.remove(key))?;
        prune(&mut self.search, first, &entries.search)?;
        prune(&mut self.ready, first, &entries.ready)
    }

    fn count_listing(&mut self, pod: Ip, change: isize) -> Result<()> {
        let count = self.listings.remove(&pod).unwrap_or(0).saturating_add_signed(change);
        self.listings.extend((count > 0).then_some((pod, count)));
        self.write_pod(pod)
    }

    /// A pod is in the map while it is an endpoint or has an identity.
    fn write_pod(&mut self, ip: Ip) -> Result<()> {
        let pod = self.pods.pods.get(&ip).copied().unwrap_or(Pod::ordinary(0, 0));
        if self.addresses.public(&ip).is_some() {
            // A public address stays one, whatever an EndpointSlice says.
            Ok(())
        } else if pod.exit != Exit::USUAL || self.listings.contains_key(&ip) {
            self.addresses.put(ip, pod.into())
        } else {
            self.addresses.remove(&ip)
        }
    }

    pub(crate) fn pods(&self) -> &pods::Entries {
        &self.pods
    }

    pub(crate) fn put_pods(&mut self, entries: pods::Entries) -> Result<()> {
        if entries == self.pods {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.pods, entries.clone());
        self.pods_revision += 1;
        // A link's entry starts the translation of its packets, so it is the last to come and first to go.
        let released = before.links.keys().filter(|link| !entries.links.contains_key(link));
        let mut write = || {
            released.clone().try_for_each(|link| self.pod_links.remove(link))?;
            before.pods.keys().chain(entries.pods.keys()).try_for_each(|ip| self.write_pod(*ip))?;
            entries
                .destinations
                .iter()
                .try_for_each(|(key, applies)| self.destinations.put(*key, *applies))?;
            entries.links.iter().try_for_each(|(link, pod)| self.pod_links.put(*link, *pod))?;
            let mut stale =
                before.destinations.keys().filter(|key| !entries.destinations.contains_key(key));
            stale.try_for_each(|key| self.destinations.remove(key))
        };
        // So that the next attempt starts over.
        write().inspect_err(|_| self.pods = before.clone())
    }

    pub(crate) fn internal_networks(&self) -> impl Iterator<Item = &Destination> {
        self.destinations.entries().keys().take_while(|key| key.link == 0)
    }

    pub(crate) fn put_internal_networks(&mut self, networks: &BTreeSet<IpNet>) -> Result<()> {
        self.pods_revision += 1;
        let wanted: BTreeSet<_> = networks.iter().map(|network| pods::key(0, network)).collect();
        wanted.iter().try_for_each(|key| self.destinations.put(*key, 0))?;
        let stale: Vec<_> =
            self.internal_networks().filter(|key| !wanted.contains(key)).copied().collect();
        stale.iter().try_for_each(|key| self.destinations.remove(key))
    }
}

fn prune<V: aya::Pod + PartialEq>(
    map: &mut Mirror<FrontendKey, V>,
    first: FrontendKey,
    wanted: &BTreeMap<FrontendKey, V>,
) -> Result<()> {
    map.surplus(first, |key| key.ip == first.ip, wanted).iter().try_for_each(|key| map.remove(key))
}
