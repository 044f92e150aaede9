//! Which namespace each address counts against in the flow tables.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::maps::{Array, MapData};

use crate::plan::slots::Slots;

pub struct Namespaces {
    map: Array<MapData, u32>,
    slots: Slots<String>,
    /// By the index of an address's counters.
    of_addresses: BTreeMap<u32, String>,
    /// How many addresses each has.
    sizes: BTreeMap<String, usize>,
}

impl Namespaces {
    /// Slots are given out anew after a restart, and the sweep corrects their counts.
    pub fn new(map: Array<MapData, u32>) -> Self {
        let slots = Slots::new(0..map.len(), BTreeMap::new());
        Self { map, slots, of_addresses: BTreeMap::new(), sizes: BTreeMap::new() }
    }

    /// `claim` is `namespace/name`.
    pub fn put(&mut self, counters: u32, claim: &str) -> Result<()> {
        let namespace = claim.split_once('/').unwrap_or_default().0;
        if self.of_addresses.get(&counters).is_some_and(|known| known == namespace) {
            return Ok(());
        }
        self.remove(counters);
        // There are as many slots as addresses.
        self.map.set(counters, &self.slots.assign(namespace.into()).unwrap_or(0), 0)?;
        *self.sizes.entry(namespace.into()).or_default() += 1;
        self.of_addresses.insert(counters, namespace.into());
        Ok(())
    }

    pub fn remove(&mut self, counters: u32) {
        let Some(namespace) = self.of_addresses.remove(&counters) else { return };
        match self.sizes.remove(&namespace) {
            Some(size @ 2..) => _ = self.sizes.insert(namespace, size - 1),
            _ => _ = self.slots.release(&namespace),
        }
    }
}
