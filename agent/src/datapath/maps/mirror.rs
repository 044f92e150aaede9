//! A hash map that only the agent writes, mirrored in memory so that only changes cost a system
//! call.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aya::maps::{HashMap, IterableMap, MapData, MapError};
use aya::{Ebpf, Pod};

use super::Fill;

pub struct Mirror<K, V> {
    name: &'static str,
    map: HashMap<MapData, K, V>,
    entries: BTreeMap<K, V>,
    room: u32,
}

impl<K: Pod + Ord, V: Pod + PartialEq> Mirror<K, V> {
    pub fn adopt(programs: &mut Ebpf, name: &'static str) -> Result<Self> {
        let map: HashMap<_, K, V> = super::take_map(programs, name)?;
        let entries = map.iter().collect::<Result<_, _>>().context(name)?;
        Ok(Self { name, room: map.map().info()?.max_entries(), map, entries })
    }

    pub fn fill(&self) -> Fill {
        Fill::of_addresses(self.name, self.entries.len(), self.room)
    }

    pub fn entries(&self) -> &BTreeMap<K, V> {
        &self.entries
    }

    pub fn put(&mut self, key: K, value: V) -> Result<()> {
        if self.entries.get(&key) != Some(&value) {
            self.map.insert(&key, &value, 0).with_context(|| {
                let (name, used) = (self.name, self.entries.len());
                format!("the map {name} took no more than {used} entries; raise agent.maxAddresses")
            })?;
            self.entries.insert(key, value);
        }
        Ok(())
    }

    pub fn put_all(&mut self, entries: &BTreeMap<K, V>) -> Result<()> {
        entries.iter().try_for_each(|(key, value)| self.put(*key, *value))
    }

    pub fn remove(&mut self, key: &K) -> Result<()> {
        if self.entries.contains_key(key) {
            let removed = self.map.remove(key);
            // The runtime's hook may have removed the entry already.
            if removed.is_err() && !matches!(self.map.get(key, 0), Err(MapError::KeyNotFound)) {
                removed.context(self.name)?;
            }
            self.entries.remove(key);
        }
        Ok(())
    }

    /// The keys that `desired` lacks, starting at `first` and for as long as `within` holds.
    pub fn surplus(
        &self,
        first: K,
        within: impl Fn(&K) -> bool,
        desired: &BTreeMap<K, V>,
    ) -> Vec<K> {
        let keys = self.entries.range(first..).map(|(key, _)| *key).take_while(within);
        keys.filter(|key| !desired.contains_key(key)).collect()
    }

    /// Removes the [`Self::surplus`].
    pub fn prune(
        &mut self,
        first: K,
        within: impl Fn(&K) -> bool,
        desired: &BTreeMap<K, V>,
    ) -> Result<()> {
        self.surplus(first, within, desired).iter().try_for_each(|key| self.remove(key))
    }

    pub fn replace_all(&mut self, desired: BTreeMap<K, V>) -> Result<()> {
        let gone: Vec<_> =
            self.entries.keys().filter(|k| !desired.contains_key(k)).copied().collect();
        gone.iter().try_for_each(|key| self.remove(key))?;
        self.put_all(&desired)
    }
}
