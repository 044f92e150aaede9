//! Reference counts by key.

use std::collections::BTreeMap;
use std::ops::RangeBounds;

/// A key is present for as long as it has at least one reference.
pub struct RefCounts<K>(BTreeMap<K, usize>);

impl<K: Ord> RefCounts<K> {
    pub fn acquire(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
    }

    /// Returns whether that was the key's last reference.
    pub fn release(&mut self, key: &K) -> bool {
        let Some(count) = self.0.get_mut(key) else { return false };
        *count -= 1;
        *count == 0 && self.0.remove(key).is_some()
    }

    pub fn contains(&self, key: &K) -> bool {
        self.0.contains_key(key)
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn keys_in(&self, range: impl RangeBounds<K>) -> impl Iterator<Item = &K> {
        self.0.range(range).map(|(key, _)| key)
    }
}

impl<K> Default for RefCounts<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> FromIterator<K> for RefCounts<K> {
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> Self {
        let mut counts = Self::default();
        keys.into_iter().for_each(|key| counts.acquire(key));
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_goes_with_its_last_reference() {
        let mut counts = RefCounts::from_iter(["a", "b", "a"]);
        assert_eq!([(); 3].map(|()| counts.release(&"a")), [false, true, false]);
        assert!(counts.keys().eq(&["b"]));
    }
}
