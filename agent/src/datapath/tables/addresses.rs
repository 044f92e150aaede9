//! The map of addresses, and the prefilter that the programs consult before it.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, MapData};
use lodestone_ebpf::{AddressEntry, Ip, PublicAddress, prefilter};

use crate::datapath::maps::{Fill, Mirror, names, take_map};
use crate::util::RefCounts;

pub struct Addresses {
    map: Mirror<Ip, AddressEntry>,
    prefilter: Array<MapData, u64>,
    /// The prefilter's set bits, as a word and a bit. Several addresses may share one.
    set_bits: RefCounts<(u32, u32)>,
}

impl Addresses {
    pub fn adopt(programs: &mut Ebpf) -> Result<Self> {
        let (map, prefilter) =
            (Mirror::adopt(programs, "ADDRESSES")?, take_map(programs, names::PREFILTER)?);
        let set_bits = map.entries().keys().map(prefilter::position).collect();
        let mut this = Self { map, prefilter, set_bits };
        let words: Vec<_> = this.set_bits.keys().map(|(word, _)| *word).collect();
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
        if !is_new {
            return Ok(());
        }
        let (word, bit) = prefilter::position(&ip);
        self.set_bits.acquire((word, bit));
        self.write_word(word)
    }

    pub fn remove(&mut self, ip: &Ip) -> Result<()> {
        let was_there = self.entries().contains_key(ip);
        self.map.remove(ip)?;
        let (word, bit) = prefilter::position(ip);
        if was_there && self.set_bits.release(&(word, bit)) {
            self.write_word(word)
        } else {
            Ok(())
        }
    }

    fn write_word(&mut self, word: u32) -> Result<()> {
        let bits = self.set_bits.keys_in((word, 0)..(word + 1, 0)).map(|(_, bit)| 1 << bit);
        Ok(self.prefilter.set(word, &bits.sum::<u64>(), 0)?)
    }
}
