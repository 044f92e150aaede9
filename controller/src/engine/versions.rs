//! Tracks resource versions, so that a lagging watch cannot undo the result of the controller's own
//! write, which usually arrives first.

use std::collections::{BTreeMap, BTreeSet};

use crate::object::Key;

/// The resource versions of one kind.
#[derive(Default)]
pub struct Versions {
    known: BTreeMap<Key, u64>,
    /// The watch has shown every change up to this version, deletions included.
    watched: u64,
    listing: Option<Listing>,
    pub synced: bool,
}

struct Listing {
    /// The objects that were known before the list began, and that it has not shown yet.
    unseen: BTreeSet<Key>,
    highest: u64,
}

impl Versions {
    pub fn begin_list(&mut self) {
        self.listing = Some(Listing { unseen: self.known.keys().cloned().collect(), highest: 0 });
    }

    /// Ends a list, and returns the objects that were deleted while nothing was watching.
    pub fn end_list(&mut self) -> BTreeSet<Key> {
        self.synced = true;
        let Some(Listing { unseen, highest }) = self.listing.take() else { return BTreeSet::new() };
        self.watched = highest;
        self.known.retain(|key, _| !unseen.contains(key));
        unseen
    }

    /// Records a version from a list or a watch. Like the two methods below, it returns whether the
    /// change should be stored.
    pub fn seen(&mut self, key: &Key, version: u64) -> bool {
        match &mut self.listing {
            Some(listing) => {
                listing.highest = listing.highest.max(version);
                // A list is current even if its versions are lower, as after an etcd restore.
                if listing.unseen.remove(key) {
                    return self.known.insert(key.clone(), version) != Some(version);
                }
            }
            None => self.watched = version,
        }
        self.advance(key, version)
    }

    pub fn seen_deleted(&mut self, key: &Key, version: u64) -> bool {
        self.watched = self.watched.max(version);
        self.known.get(key).is_some_and(|known| *known <= version)
            && self.known.remove(key).is_some()
    }

    pub fn written(&mut self, key: &Key, version: u64, created: bool) -> bool {
        let is_newer = version > self.watched
            && (created || self.known.contains_key(key))
            && self.advance(key, version);
        if let Some(listing) = self.listing.as_mut().filter(|_| is_newer) {
            listing.unseen.remove(key);
        }
        is_newer
    }

    fn advance(&mut self, key: &Key, version: u64) -> bool {
        let is_newer = self.known.get(key).is_none_or(|known| *known < version);
        if is_newer {
            self.known.insert(key.clone(), version);
        }
        is_newer
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lagging_watch_does_not_undo_a_write() {
        let (mut versions, key) = (Versions::default(), Key::new("", "a"));
        assert!(versions.written(&key, 10, true));
        assert!(!versions.seen(&key, 8));
        assert!(!versions.seen_deleted(&key, 9));
        assert!(!versions.seen(&key, 10));
        assert!(versions.seen_deleted(&key, 11));
    }

    #[test]
    fn a_slow_reply_does_not_bring_back_a_deleted_object() {
        let (mut versions, key) = (Versions::default(), Key::new("", "a"));
        assert!(versions.seen(&key, 10));
        assert!(versions.seen_deleted(&key, 11));
        assert!(!versions.written(&key, 10, true));
    }

    #[test]
    fn a_new_list_drops_what_it_lacks_but_not_what_was_written_meanwhile() {
        let mut versions = Versions::default();
        let [gone, older, written] = ["gone", "older", "written"].map(|name| Key::new("", name));
        versions.seen(&gone, 5);
        versions.seen(&older, 6);
        versions.begin_list();
        assert!(versions.written(&written, 7, true));
        assert!(versions.seen(&older, 2));
        assert_eq!(versions.end_list(), [gone].into());
    }
}
