//! The tables that say where identities apply: pods' links, their lists of destinations, and the
//! networks that are internal to all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use aya::Ebpf;
use bytemuck::Zeroable;
use ipnet::IpNet;
use lodestone_ebpf::{PodLink, PrefixKey};

use crate::datapath::maps::{Fill, Mirror};
use crate::desired::Destinations;
use crate::plan::pods::{Lists, key, network};

pub struct PodLinks {
    pub links: Mirror<u32, PodLink>,
    destinations: Mirror<PrefixKey, u8>,
}

impl PodLinks {
    pub fn adopt(programs: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            links: Mirror::adopt(programs, "POD_LINKS")?,
            destinations: Mirror::adopt(programs, "DESTINATIONS")?,
        })
    }

    pub fn fill(&self) -> Fill {
        self.destinations.fill()
    }

    /// Reads back the destination lists that the pods' links refer to.
    pub fn read_lists(&self) -> Lists {
        let with_lists = self.links.entries().iter().filter(|(_, pod)| pod.has_destinations != 0);
        let names: BTreeMap<_, _> = with_lists
            .map(|(link, pod)| (pod.destinations(*link), pod.applies_by_default))
            .collect();
        let read = |(name, by_default)| {
            let rules = self.rules(name).map(|(network, applies)| (network, applies != 0));
            (name, Arc::new(Destinations::of_rules(by_default != 0, rules.collect())))
        };
        names.into_iter().map(read).collect()
    }

    /// Writes a list completely or not at all. Call it before any link refers to the list.
    pub fn add_list(&mut self, name: u32, list: &Destinations) -> Result<()> {
        let rules =
            list.rules.iter().map(|(network, applies)| (key(name, network), (*applies).into()));
        self.replace(name, &rules.collect()).inspect_err(|_| drop(self.remove_list(name)))
    }

    pub fn remove_list(&mut self, name: u32) -> Result<()> {
        self.replace(name, &BTreeMap::new())
    }

    pub fn internal_networks(&self) -> impl Iterator<Item = IpNet> {
        self.rules(PrefixKey::INTERNAL).map(|(network, _)| network)
    }

    pub fn put_networks(&mut self, name: u32, networks: &BTreeSet<IpNet>) -> Result<()> {
        self.replace(name, &networks.iter().map(|network| (key(name, network), 0)).collect())
    }

    fn rules(&self, name: u32) -> impl Iterator<Item = (IpNet, u8)> {
        let from_here = self.destinations.entries().range(first_key(name)..);
        let own = from_here.take_while(move |(key, _)| key.list == name);
        own.map(|(key, applies)| (network(key), *applies))
    }

    fn replace(&mut self, name: u32, desired: &BTreeMap<PrefixKey, u8>) -> Result<()> {
        self.destinations.put_all(desired)?;
        self.destinations.prune(first_key(name), |key| key.list == name, desired)
    }
}

fn first_key(name: u32) -> PrefixKey {
    PrefixKey { list: name, ..PrefixKey::zeroed() }
}
