//! The tables of public addresses' ports: buckets, endpoints and source ranges.

use std::collections::BTreeSet;

use anyhow::Result;
use aya::Ebpf;
use bytemuck::Zeroable;
use lodestone_ebpf::{
    ChainPage, Endpoint, Frontend, FrontendKey, Ip, PrefixKey, PublicAddress, Tuple,
};

use super::frontends::Frontends;
use crate::datapath::maps::{Fill, Mirror, names};
use crate::plan::ports::{PortEntries, WrittenPorts};
use crate::util::RefCounts;

/// A change of one map entry.
pub enum Step {
    Unlist(Tuple),
    List((Tuple, u8)),
    PutSource((PrefixKey, u8)),
    PutReady((FrontendKey, Endpoint)),
    PutChain(Box<(FrontendKey, ChainPage)>),
    PutFrontend(Box<(FrontendKey, Frontend)>),
    RemoveFrontend(FrontendKey),
    RemoveChain(FrontendKey),
    RemoveReady(FrontendKey),
    RemoveSource(PrefixKey),
}

pub type Steps = Box<dyn Iterator<Item = Step> + Send>;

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

    /// Returns the addresses that `pod` was an endpoint of.
    pub fn unlist_pod(&mut self, pod: Ip) -> Result<BTreeSet<Ip>> {
        let keys =
            Vec::from_iter(self.listed.entries().keys().filter(|key| key.dst == pod).copied());
        keys.iter().map(|key| self.unlist(key).map(|()| key.src)).collect()
    }

    fn list(&mut self, key: Tuple, is_ready: u8) -> Result<()> {
        let is_new = !self.listed.entries().contains_key(&key);
        self.listed.put(key, is_ready)?;
        if is_new {
            self.listings.acquire(key.dst);
        }
        Ok(())
    }

    fn unlist(&mut self, key: &Tuple) -> Result<()> {
        self.listed.remove(key)?;
        self.listings.release(&key.dst);
        Ok(())
    }

    /// The steps that turn an address's entries into `desired`, in an order that is safe for packets
    /// after each one.
    pub fn steps(&self, ip: Ip, counters: u32, desired: PortEntries) -> Steps {
        let PortEntries { frontends, chains, ready, listed, sources, .. } = desired;
        let (first, is_its) = (FrontendKey::of_blocks(ip), |key: &FrontendKey| key.ip == ip);
        let first_listing = Tuple::listing(&first, Endpoint::zeroed());
        let first_source = PrefixKey { list: counters, ..PrefixKey::zeroed() };
        let old_listed = self.listed.surplus(first_listing, |key| key.src == ip, &listed);
        let old_frontends = self.frontends.pages().surplus(first, is_its, &frontends);
        let old_chains = self.chains.surplus(first, is_its, &chains);
        let old_ready = self.ready.surplus(first, is_its, &ready);
        let old_sources = self.sources.surplus(first_source, |key| key.list == counters, &sources);

        // Listings change before the frontends do, or a flow could find a removed pod still listed.
        let steps = (old_listed.into_iter().map(Step::Unlist))
            .chain(listed.into_iter().map(Step::List))
            .chain(sources.into_iter().map(Step::PutSource))
            .chain(ready.into_iter().map(Step::PutReady))
            .chain(chains.into_iter().map(|entry| Step::PutChain(entry.into())))
            // The first page holds the number of pages, so it is written last.
            .chain(frontends.into_iter().rev().map(|entry| Step::PutFrontend(entry.into())))
            .chain(old_frontends.into_iter().map(Step::RemoveFrontend))
            .chain(old_chains.into_iter().map(Step::RemoveChain))
            .chain(old_ready.into_iter().map(Step::RemoveReady))
            .chain(old_sources.into_iter().map(Step::RemoveSource));
        Box::new(steps)
    }

    pub fn take_step(&mut self, step: Step, of: &PublicAddress) -> Result<()> {
        match step {
            Step::Unlist(key) => self.unlist(&key),
            Step::List((key, is_ready)) => self.list(key, is_ready),
            Step::PutSource((key, value)) => self.sources.put(key, value),
            Step::PutReady((key, pod)) => self.ready.put(key, pod),
            Step::PutChain(entry) => self.chains.put(entry.0, entry.1),
            Step::PutFrontend(entry) => self.frontends.put(entry.0, entry.1, Some(of)),
            Step::RemoveFrontend(key) => self.frontends.remove(&key),
            Step::RemoveChain(key) => self.chains.remove(&key),
            Step::RemoveReady(key) => self.ready.remove(&key),
            Step::RemoveSource(key) => self.sources.remove(&key),
        }
    }
}
