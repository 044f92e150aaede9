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
    /// Has only pods that have an identity or name a claim, or did before the change.
    pub pods: BTreeSet<Key>,
    pub namespaces: BTreeSet<String>,
    pub networks: BTreeSet<IpNet>,
    /// Addresses to plan again. Their PublicIPs are reconciled only if the plans change.
    pub plans: BTreeSet<IpAddr>,
    /// Addresses that may need another check for conflicts, or whose check may have ended.
    pub checks: BTreeSet<IpAddr>,
    /// A node, an agent or the cluster's networks changed, so every address is planned again.
    pub elections: bool,
    /// The nodes that speak BGP to each peer may have changed.
    pub peerings: bool,
    /// An address or a limit was freed, so a claim that waits may be able to bind.
    pub waiting_claims: bool,
    /// A class's spec changed.
    pub class_specs: bool,
}
