//! The claims that need addresses, oldest first. They are allocated one at a time, so that each
//! choice of an address sees all earlier ones.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::cache::Cache;
use crate::object::Key;

/// Creation times are whole seconds, so the order of arrival breaks ties.
type Age = (Option<Time>, u64);

#[derive(Default)]
pub struct AllocationQueue {
    waiting: BTreeSet<(Age, Key)>,
    arrivals: BTreeMap<Key, u64>,
    arrived: u64,
    /// The write of one claim's chosen addresses is in flight, so the next claim must wait.
    pub is_writing: bool,
}

impl AllocationQueue {
    pub fn arrive(&mut self, claim: &Key) {
        self.arrived += 1;
        self.arrivals.entry(claim.clone()).or_insert(self.arrived);
    }

    pub fn forget(&mut self, claim: &Key) {
        self.arrivals.remove(claim);
    }

    pub fn join(&mut self, cache: &Cache, key: &Key) {
        if let Some((claim, arrival)) = cache.inventory.claims.get(key).zip(self.arrivals.get(key))
        {
            self.waiting
                .insert(((claim.metadata.creation_timestamp.clone(), *arrival), key.clone()));
        }
    }

    pub fn first(&self) -> Option<&Key> {
        self.waiting.first().filter(|_| !self.is_writing).map(|(_, key)| key)
    }

    pub fn pop(&mut self) {
        self.waiting.pop_first();
    }
}
