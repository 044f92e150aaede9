//! Which namespace each address counts against in the flow tables.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::maps::{Array, MapData};

use crate::plan::slots::Slots;
use crate::util::RefCounts;

pub struct Namespaces {
    map: Array<MapData, u32>,
    slots: Slots<String>,
    /// Each address's namespace, by the index of the address's counters.
    of_addresses: BTreeMap<u32, String>,
    /// Each address holds a reference to its namespace.
    in_use: RefCounts<String>,
}

impl Namespaces {
    /// Slots are assigned afresh after a restart, and the next sweep corrects their flow counts.
    pub fn new(map: Array<MapData, u32>) -> Self {
        let slots = Slots::new(0..map.len(), BTreeMap::new());
        Self { map, slots, of_addresses: BTreeMap::new(), in_use: RefCounts::default() }
    }

    /// `claim` is `namespace/name`.
    pub fn put(&mut self, counters: u32, claim: &str) -> Result<()> {
        let namespace = claim.split_once('/').unwrap_or_default().0;
        if self.of_addresses.get(&counters).is_some_and(|known| known == namespace) {
            return Ok(());
        }
        self.remove(counters);
        // Assigning cannot fail, as there are as many slots as addresses.
        self.map.set(counters, &self.slots.assign(namespace.into()).unwrap_or(0), 0)?;
        self.in_use.acquire(namespace.into());
        self.of_addresses.insert(counters, namespace.into());
        Ok(())
    }

    pub fn remove(&mut self, counters: u32) {
        let Some(namespace) = self.of_addresses.remove(&counters) else { return };
        if self.in_use.release(&namespace) {
            self.slots.release(&namespace);
        }
    }
}
