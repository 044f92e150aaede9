//! The map of addresses, and the prefilter that the programs ask first.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, MapData};
use lodestone_ebpf::{AddressEntry, Ip, PublicAddress, prefilter};

use super::mirror::Mirror;
use super::{Fill, take_map};

pub struct Addresses {
    map: Mirror<Ip, AddressEntry>,
    prefilter: Array<MapData, u64>,
    /// How many addresses have each bit.
    sharers: BTreeMap<(u32, u32), u32>,
}

impl Addresses {
    pub fn adopt(programs: &mut Ebpf) -> Result<Self> {
        let (map, prefilter) =
            (Mirror::adopt(programs, "ADDRESSES")?, take_map(programs, "SIEVE")?);
        let mut sharers = BTreeMap::new();
        map.entries()
            .keys()
            .for_each(|ip| *sharers.entry(prefilter::position(ip)).or_default() += 1);
        let mut this = Self { map, prefilter, sharers };
        let words: Vec<_> = this.sharers.keys().map(|(word, _)| *word).collect();
        words.into_iter().try_for_each(|word| this.write_word(word))?;
        Ok(this)
    }

    pub fn entries(&self) -> &BTreeMap<Ip, AddressEntry> {
        self.map.entries()
    }

    pub fn public(&self, ip: &Ip) -> Option<PublicAddress> {
        self.entries().get(ip)?.public().copied()
    }

    pub fn fill(&self) -> Fill {
        self.map.fill()
    }

    pub fn put(&mut self, ip: Ip, address: AddressEntry) -> Result<()> {
        let is_new = !self.entries().contains_key(&ip);
        self.map.put(ip, address)?;
        if is_new { self.count(&ip, 1) } else { Ok(()) }
    }

    pub fn remove(&mut self, ip: &Ip) -> Result<()> {
        let was_there = self.entries().contains_key(ip);
        self.map.remove(ip)?;
        if was_there { self.count(ip, -1) } else { Ok(()) }
    }

    fn count(&mut self, ip: &Ip, change: i32) -> Result<()> {
        let place = prefilter::position(ip);
        let count = self.sharers.remove(&place).unwrap_or(0).saturating_add_signed(change);
        self.sharers.extend((count > 0).then_some((place, count)));
        self.write_word(place.0)
    }

    fn write_word(&mut self, word: u32) -> Result<()> {
        let bits = self.sharers.range((word, 0)..(word + 1, 0)).map(|((_, bit), _)| 1 << bit);
        Ok(self.prefilter.set(word, &bits.sum::<u64>(), 0)?)
    }
}
