//! The tables of public addresses' ports: buckets, endpoints and source ranges.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use aya::Ebpf;
use bytemuck::Zeroable;
use lodestone_ebpf::{ChainPage, Endpoint, FrontendKey, Ip, PrefixKey, PublicAddress, Tuple};

use super::frontends::Frontends;
use crate::datapath::maps::{Fill, Mirror, names};
use crate::plan::ports::{PortEntries, WrittenPorts};
use crate::util::RefCounts;

pub struct Ports {
    frontends: Frontends,
    chains: Mirror<FrontendKey, ChainPage>,
    ready: Mirror<FrontendKey, Endpoint>,
    sources: Mirror<PrefixKey, u8>,
    listed: Mirror<Tuple, u8>,
    /// Each entry of `listed` holds a reference to its pod.
    listings: RefCounts<Ip>,
}

impl Ports {
    pub fn adopt(
        programs: &mut Ebpf,
        public: impl Fn(&Ip) -> Option<PublicAddress>,
    ) -> Result<Self> {
        let listed = Mirror::<Tuple, u8>::adopt(programs, "LISTED")?;
        let listings = listed.entries().keys().map(|key| key.dst).collect();
        Ok(Self {
            frontends: Frontends::adopt(programs, public)?,
            chains: Mirror::adopt(programs, names::DAISY_CHAINS)?,
            ready: Mirror::adopt(programs, "READY")?,
            sources: Mirror::adopt(programs, "SOURCES")?,
            listed,
            listings,
        })
    }

    pub fn fill(&self) -> [Fill; 5] {
        let Self { frontends, chains, ready, listed, sources, .. } = self;
        [frontends.pages().fill(), chains.fill(), ready.fill(), listed.fill(), sources.fill()]
    }

    pub fn written(&self) -> WrittenPorts<'_> {
        WrittenPorts {
            frontends: self.frontends.pages().entries(),
            chains: self.chains.entries(),
            ready: self.ready.entries(),
        }
    }

    /// This node's pods that are endpoints.
    pub fn pods(&self) -> impl Iterator<Item = &Ip> {
        self.listings.keys()
    }

    pub fn has_pod(&self, pod: &Ip) -> bool {
        self.listings.contains(pod)
    }

    /// Sets the address's endpoints on this node, and adds to `gone` each pod that loses a listing.
    pub fn list(
        &mut self,
        ip: Ip,
        desired: &BTreeMap<Tuple, u8>,
        gone: &mut BTreeSet<Ip>,
    ) -> Result<()> {
        let first = Tuple::listing(&FrontendKey::of_blocks(ip), Endpoint::zeroed());
        for key in self.listed.surplus(first, |key| key.src == ip, desired) {
            gone.insert(key.dst);
            self.unlist(&key)?;
        }
        for (key, is_ready) in desired {
            let is_new = !self.listed.entries().contains_key(key);
            self.listed.put(*key, *is_ready)?;
            if is_new {
                self.listings.acquire(key.dst);
            }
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
        self.listings.release(&key.dst);
        Ok(())
    }

    /// Writes everything but the listings, in an order that is safe for packets at every step.
    pub fn write(&mut self, ip: Ip, of: &PublicAddress, desired: &PortEntries) -> Result<()> {
        self.sources.put_all(&desired.sources)?;
        self.ready.put_all(&desired.ready)?;
        self.chains.put_all(&desired.chains)?;
        // The first page holds the number of pages, so it is written last.
        for (key, page) in desired.frontends.iter().rev() {
            self.frontends.put(*key, *page, Some(of))?;
        }

        let (first, is_its) = (FrontendKey::of_blocks(ip), |key: &FrontendKey| key.ip == ip);
        let stale = self.frontends.pages().surplus(first, is_its, &desired.frontends);
        stale.iter().try_for_each(|key| self.frontends.remove(key))?;
        self.chains.prune(first, is_its, &desired.chains)?;
        self.ready.prune(first, is_its, &desired.ready)?;
        let first = PrefixKey { list: of.counters, ..PrefixKey::zeroed() };
        self.sources.prune(first, |key| key.list == of.counters, &desired.sources)
    }
}
