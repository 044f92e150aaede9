//! The endpoints whose pods are gone, until their EndpointSlices catch up.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::{Index, Slice};
use crate::object::Key;

/// By EndpointSlice.
#[derive(Default)]
pub struct Departed(BTreeMap<Key, BTreeSet<IpAddr>>);

impl Departed {
    pub fn insert(&mut self, slice: &Key, ip: IpAddr) {
        self.0.entry(slice.clone()).or_default().insert(ip);
    }

    /// Forgets the addresses that the slice no longer lists.
    pub fn follow(&mut self, key: &Key, slice: Option<&Slice>) {
        let Some(old) = self.0.remove(key) else { return };
        let listed = slice.into_iter().flat_map(Slice::addresses);
        listed.filter(|ip| old.contains(ip)).for_each(|ip| self.insert(key, ip));
    }
}

impl Index {
    /// A pod of the Service's namespace had `ip` while one of the Service's slices listed it.
    pub fn has_departed(&self, service: &Key, ip: IpAddr) -> bool {
        let mut slices = self.slices_by_service.get(service);
        slices.any(|slice| self.departed.0.get(slice).is_some_and(|all| all.contains(&ip)))
    }

    /// A pod outside the host's network has `ip`, in any namespace.
    pub fn is_in_pod_network(&self, ip: IpAddr) -> bool {
        self.pods_by_address.get(&ip).any(|pod| !self.pods[pod].host_network)
    }
}
