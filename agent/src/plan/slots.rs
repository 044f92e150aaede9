//! Allocates indices into the array maps, such as those of peers, counters and cached frontends.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

/// A freed slot is reused only after this many others are freed, so that no packet in flight meets
/// its next owner.
const QUARANTINE: usize = 256;

pub struct Slots<K> {
    taken: BTreeMap<K, u32>,
    /// The lowest free slot is used first, which keeps the used ones close together in memory.
    free: BTreeSet<u32>,
    quarantined: VecDeque<u32>,
}

impl<K: Ord> Slots<K> {
    pub fn new(range: Range<u32>, mut taken: BTreeMap<K, u32>) -> Self {
        taken.retain(|_, slot| range.contains(slot));
        let used: BTreeSet<_> = taken.values().collect();
        let free = range.filter(|slot| !used.contains(slot)).collect();
        Self { taken, free, quarantined: VecDeque::new() }
    }

    pub fn in_use(&self) -> usize {
        self.taken.len()
    }

    pub fn get(&self, key: &K) -> Option<u32> {
        self.taken.get(key).copied()
    }

    /// Returns the key's slot, or `None` if it has none and all are taken.
    pub fn assign(&mut self, key: K) -> Option<u32> {
        let slot = self
            .get(&key)
            .or_else(|| self.free.pop_first().or_else(|| self.quarantined.pop_front()))?;
        self.taken.insert(key, slot);
        Some(slot)
    }

    pub fn release(&mut self, key: &K) -> Option<u32> {
        let slot = self.taken.remove(key)?;
        self.quarantined.push_back(slot);
        if self.quarantined.len() > QUARANTINE {
            self.free.extend(self.quarantined.pop_front());
        }
        Some(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn under_churn_a_slot_is_quarantined_and_the_slots_stay_low() {
        let mut slots = Slots::new(0..100_000, BTreeMap::new());
        let mut churn = || {
            slots.assign("key");
            slots.release(&"key").unwrap() as usize
        };
        let used: Vec<_> = (0..1000).map(|_| churn()).collect();
        assert_eq!(used, Vec::from_iter((0..=QUARANTINE).cycle().take(1000)));
    }

    #[test]
    fn a_quarantined_slot_is_used_when_no_other_is_free() {
        let mut slots = Slots::new(5..7, BTreeMap::from([("old", 6)]));
        assert_eq!([slots.assign("a"), slots.assign("b")], [Some(5), None]);
        slots.release(&"old");
        assert_eq!(slots.assign("b"), Some(6));
    }
}
