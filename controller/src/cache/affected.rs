//! The objects and plans that have to be looked at again.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::object::Key;

/// What a batch of changes may have made out of date.
#[derive(Default)]
pub struct Affected {
    pub classes: BTreeSet<String>,
    pub claims: BTreeSet<Key>,
    pub addresses: BTreeSet<IpAddr>,
    pub services: BTreeSet<Key>,
    pub nodes: BTreeSet<String>,
    pub peers: BTreeSet<String>,
    pub identities: BTreeSet<Key>,
    /// Only those that have an identity or ask for one, or did.
    pub pods: BTreeSet<Key>,
    pub namespaces: BTreeSet<String>,
    pub networks: BTreeSet<IpNet>,
    /// Addresses whose objects need no look unless their plans change.
    pub plans: BTreeSet<IpAddr>,
    /// Any address may need another holder.
    pub elections: bool,
    /// Which nodes speak BGP to which peers may have changed.
    pub peerings: bool,
    /// A claim that waits may be able to bind now.
    pub waiting_claims: bool,
    /// A class's spec changed.
    pub class_specs: bool,
}
