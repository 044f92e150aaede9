//! Remembers the endpoints whose pods are gone, until their EndpointSlices drop them too.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::object::Key;
use crate::view::SliceView;

/// The addresses of such endpoints, by EndpointSlice.
#[derive(Default)]
pub struct Departed(BTreeMap<Key, BTreeSet<IpAddr>>);

impl Departed {
    pub fn contains(&self, slice: &Key, ip: IpAddr) -> bool {
        self.0.get(slice).is_some_and(|all| all.contains(&ip))
    }

    pub fn insert(&mut self, slice: &Key, ip: IpAddr) {
        self.0.entry(slice.clone()).or_default().insert(ip);
    }

    /// Forgets the addresses that the slice no longer lists.
    pub fn follow(&mut self, key: &Key, slice: Option<&SliceView>) {
        let Some(old) = self.0.remove(key) else { return };
        let listed = slice.into_iter().flat_map(SliceView::addresses);
        listed.filter(|ip| old.contains(ip)).for_each(|ip| self.insert(key, ip));
    }
}
