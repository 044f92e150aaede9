//! Updates of maps and sets that report what changed.

use std::collections::{BTreeMap, BTreeSet};

/// Stores `new`, or removes the entry if it is `None`. Returns the old value.
pub fn replace<K: Ord + Clone, V>(map: &mut BTreeMap<K, V>, key: &K, new: Option<V>) -> Option<V> {
    match new {
        Some(new) => map.insert(key.clone(), new),
        None => map.remove(key),
    }
}

/// Like `replace`, but returns whether the entry changed.
pub fn changes<K: Ord + Clone, V: PartialEq>(
    map: &mut BTreeMap<K, V>,
    key: &K,
    new: Option<V>,
) -> bool {
    replace(map, key, new).as_ref() != map.get(key)
}

/// Adds or removes `item`, and returns whether the set changed.
pub fn set_member<T: Ord + Clone>(set: &mut BTreeSet<T>, item: &T, is_member: bool) -> bool {
    if is_member { set.insert(item.clone()) } else { set.remove(item) }
}
