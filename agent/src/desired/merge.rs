//! Applying one list of an update, whether a delta or a snapshot, to the map that mirrors it.

use std::collections::{BTreeMap, BTreeSet};

/// What an update says about a key that it lists.
pub enum Listed<V> {
    Value(V),
    /// The entry cannot be used, so the key keeps its last value.
    Unusable,
    /// The entry does not concern this node, so the key is removed.
    ForOtherNodes,
}

/// Calls `on_change` with each key that is added, changed or removed, and with its previous value.
/// A snapshot removes every key that it does not list.
pub fn merge<K: Ord + Clone, V: PartialEq>(
    current: &mut BTreeMap<K, V>,
    listed: impl IntoIterator<Item = (K, Listed<V>)>,
    removed: impl IntoIterator<Item = K>,
    is_snapshot: bool,
    mut on_change: impl FnMut(K, Option<V>),
) {
    let mut gone: BTreeSet<K> = removed.into_iter().collect();
    if is_snapshot {
        gone.extend(current.keys().cloned());
    }
    for (key, entry) in listed {
        gone.remove(&key);
        match entry {
            Listed::Value(value) if current.get(&key) != Some(&value) => {
                let previous = current.insert(key.clone(), value);
                on_change(key, previous);
            }
            Listed::Value(_) | Listed::Unusable => {}
            Listed::ForOtherNodes => _ = gone.insert(key),
        }
    }
    for key in gone {
        if let Some(previous) = current.remove(&key) {
            on_change(key, Some(previous));
        }
    }
}
