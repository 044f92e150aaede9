//! The tables of public addresses' ports: buckets, endpoints and source ranges.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use aya::Ebpf;
use bytemuck::Zeroable;
use lodestone_ebpf::{ChainPage, Endpoint, FrontendKey, Ip, PrefixKey, PublicAddress, Tuple};

use super::Fill;
use super::frontends::Frontends;
use super::mirror::Mirror;
use crate::plan::ports::{Entries, Written};

pub struct Ports {
    frontends: Frontends,
    search: Mirror<FrontendKey, ChainPage>,
    ready: Mirror<FrontendKey, Endpoint>,
    sources: Mirror<PrefixKey, u8>,
    listed: Mirror<Tuple, u8>,
    /// How many entries of `listed` name each pod.
    listings: HashMap<Ip, usize>,
}

impl Ports {
    pub fn adopt(
        programs: &mut Ebpf,
        public: impl Fn(&Ip) -> Option<PublicAddress>,
    ) -> Result<Self> {
        let listed = Mirror::<Tuple, u8>::adopt(programs, "LISTED")?;
        let mut listings = HashMap::new();
        listed.entries().keys().for_each(|key| *listings.entry(key.dst).or_default() += 1);
        Ok(Self {
            frontends: Frontends::adopt(programs, public)?,
            search: Mirror::adopt(programs, "SEARCH")?,
            ready: Mirror::adopt(programs, "READY")?,
            sources: Mirror::adopt(programs, "SOURCES")?,
            listed,
            listings,
        })
    }

    pub fn fill(&self) -> [Fill; 5] {
        let Self { frontends, search, ready, listed, sources, .. } = self;
        [frontends.pages().fill(), search.fill(), ready.fill(), listed.fill(), sources.fill()]
    }

    pub fn written(&self) -> Written<'_> {
        Written {
            frontends: self.frontends.pages().entries(),
            search: self.search.entries(),
            ready: self.ready.entries(),
        }
    }

    /// This node's pods that are endpoints.
    pub fn pods(&self) -> impl Iterator<Item = &Ip> {
        self.listings.keys()
    }

    pub fn has_pod(&self, pod: &Ip) -> bool {
        self.listings.contains_key(pod)
    }

    /// Makes `wanted` the address's endpoints on this node, and adds to `gone` the pods that lose a place.
    pub fn list(
        &mut self,
        ip: Ip,
        wanted: &BTreeMap<Tuple, u8>,
        gone: &mut BTreeSet<Ip>,
    ) -> Result<()> {
        let first = Tuple::listing(&FrontendKey::of_blocks(ip), Endpoint::zeroed());
        for key in self.listed.surplus(first, |key| key.src == ip, wanted) {
            gone.insert(key.dst);
            self.unlist(&key)?;
        }
        for (key, is_ready) in wanted {
            let is_new = !self.listed.entries().contains_key(key);
            self.listed.put(*key, *is_ready)?;
            *self.listings.entry(key.dst).or_default() += usize::from(is_new);
        }
        Ok(())
    }

    /// Returns the addresses that `pod` was an endpoint of.
    pub fn unlist_pod(&mut self, pod: Ip) -> Result<BTreeSet<Ip>> {
        let keys =
            Vec::from_iter(self.listed.entries().keys().filter(|key| key.dst == pod).copied());
        keys.iter().map(|key| self.unlist(key).map(|()| key.src)).collect()
    }

    fn unlist(&mut self, key: &Tuple) -> Result<()> {
        self.listed.remove(key)?;
        let left = self.listings.remove(&key.dst).unwrap_or(1) - 1;
        self.listings.extend((left > 0).then_some((key.dst, left)));
        Ok(())
    }

    /// All but the listings, in an order that is right for a packet at every step.
    pub fn write(&mut self, ip: Ip, of: &PublicAddress, wanted: &Entries) -> Result<()> {
        self.sources.put_all(&wanted.sources)?;
        self.ready.put_all(&wanted.ready)?;
        self.search.put_all(&wanted.search)?;
        // The first page says how many there are, so it goes last.
        for (key, page) in wanted.frontends.iter().rev() {
            self.frontends.put(*key, *page, Some(of))?;
        }

        let (first, is_its) = (FrontendKey::of_blocks(ip), |key: &FrontendKey| key.ip == ip);
        let stale = self.frontends.pages().surplus(first, is_its, &wanted.frontends);
        stale.iter().try_for_each(|key| self.frontends.remove(key))?;
        self.search.prune(first, is_its, &wanted.search)?;
        self.ready.prune(first, is_its, &wanted.ready)?;
        let first = PrefixKey { list: of.counters, ..PrefixKey::zeroed() };
        self.sources.prune(first, |key| key.list == of.counters, &wanted.sources)
    }
}
