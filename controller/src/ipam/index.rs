//! The look-ups that only allocation needs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use lodestone_api::PublicIP;
use lodestone_api::condition::BOUND;

use crate::cache::Inventory;
use crate::collections::{AddressSet, Relation, set_member};
use crate::object::Key;
use crate::view::{ClaimExt, PublicIPExt};

#[derive(Default)]
pub struct AllocationIndex {
    /// The addresses that have a PublicIP, or that a claim has chosen.
    pub taken_or_chosen: AddressSet,
    /// The claims that do not have all their addresses.
    pub unbound: BTreeSet<Key>,
    /// The claims that have chosen addresses, and are not bound to them yet.
    pub choosing: BTreeSet<Key>,
    pub available_by_class: Relation<String, IpAddr>,
    pub released_by_namespace: Relation<String, IpAddr>,
    /// The limit on claims of each ResourceQuota that has one.
    pub quotas: BTreeMap<Key, usize>,
}

impl AllocationIndex {
    /// Follows a change that `inventory` has already stored.
    pub fn follow_claim(&mut self, inventory: &Inventory, key: &Key) {
        let claim = inventory.claims.get(key);
        set_member(&mut self.unbound, key, claim.is_some_and(|claim| !claim.is(BOUND)));
        set_member(
            &mut self.choosing,
            key,
            claim.is_some_and(|claim| claim.chosen().next().is_some()),
        );
    }

    /// Follows a change that `inventory` has already stored. `old` is the version before it.
    pub fn follow_public_ip(&mut self, inventory: &Inventory, ip: IpAddr, old: Option<&PublicIP>) {
        let versions = [old, inventory.public_ips.get(&ip)];
        let [before, after] =
            versions.map(|p| Some(p.filter(|p| p.is_available())?.spec.class_name.clone()));
        self.available_by_class.relink(&ip, before, after);
        let [before, after] =
            versions.map(|p| Some(p.filter(|p| p.is_released())?.claim_key()?.namespace));
        self.released_by_namespace.relink(&ip, before, after);
    }

    /// Brings `taken_or_chosen` up to date for one address.
    pub fn follow_address(&mut self, inventory: &Inventory, ip: IpAddr) {
        let mut wanting = inventory.claims_by_address.get(&ip).map(|key| &inventory.claims[key]);
        let is_chosen = wanting.any(|claim| claim.chosen().any(|chosen| chosen == ip));
        self.taken_or_chosen.set(ip, is_chosen || inventory.taken.contains(ip));
    }
}
