//! The cluster as the controller knows it, with the look-ups that decisions need.

mod address_set;
mod backend;
mod datapath;
mod departed;
mod identity;
mod internal;
mod inventory;
mod new_nodes;
mod peering;
mod pod;
mod pool;
mod relation;
mod service;
mod update;
mod views;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use lodestone_api::{Link, PublicIP, PublicIPClaim, PublicIPClass, PublicIPNode};

pub use self::address_set::AddressSet;
pub use self::backend::{Backend, Standing, Trouble};
pub use self::identity::{Identity, Selection};
pub use self::inventory::{ClaimExt, PublicIPExt};
pub use self::new_nodes::{NewNodes, Taints};
pub use self::peering::{Announcement, Peering};
pub use self::pod::{MIRROR_ANNOTATION, Pod};
pub use self::pool::Pool;
pub use self::relation::Relation;
pub use self::service::{Balancer, Mark, Marks, Port, Service};
pub use self::update::Affected;
pub use self::views::{Health, Labels, Node, NodeLink, Slice};
use crate::object::Key;

/// What the controller was started with.
#[derive(Clone, Default)]
pub struct Settings {
    /// No class hands out addresses.
    pub paused: bool,
    /// Lodestone's own.
    pub namespace: String,
    /// Beyond those that the API shows.
    pub internal_networks: Vec<IpNet>,
    /// These two size the nodes' tables, and each namespace's share of them.
    pub max_addresses: Option<u32>,
    pub share_percent: Option<u8>,
}

#[derive(Default)]
pub struct Index {
    pub settings: Settings,

    pub classes: BTreeMap<String, PublicIPClass>,
    pub claims: BTreeMap<Key, PublicIPClaim>,
    pub public_ips: BTreeMap<IpAddr, PublicIP>,
    pub services: BTreeMap<Key, Service>,
    pub identities: BTreeMap<Key, Identity>,
    pub pods: BTreeMap<Key, Pod>,
    pub nodes: BTreeMap<String, Node>,
    pub new_nodes: NewNodes,
    pub stored_links: BTreeMap<String, PublicIPNode>,
    /// What agents have told this leader. It is newer than `stored_links`.
    pub reported_links: BTreeMap<String, Vec<Link>>,
    pub peering: Peering,
    /// By class. Only for those of other provisioners, once they have been called.
    pub backends: BTreeMap<String, Backend>,
    pub namespaces: BTreeMap<String, Labels>,
    pub quotas: BTreeMap<Key, usize>,
    slices: BTreeMap<Key, Slice>,
    departed: departed::Departed,
    service_networks: BTreeMap<String, Vec<IpNet>>,
    /// The highest life known of each node. See `lodestone_failover::succession`.
    pub lives: BTreeMap<String, u64>,

    /// One for each class.
    pub pools: BTreeMap<String, Pool>,
    /// The links of each Node whose agent has ever reported.
    pub links: BTreeMap<String, Vec<NodeLink>>,
    /// For each class, those of these nodes that are Ready and that it selects.
    pub candidates: BTreeMap<String, Vec<String>>,
    /// The subnets of those links.
    pub segments: BTreeSet<IpNet>,
    /// The addresses of nodes, gateways, API servers and the segments themselves.
    pub infrastructure: AddressSet,
    /// The addresses that have a PublicIP, even one that could not be read.
    pub taken: AddressSet,
    /// Those, and the ones that claims have chosen.
    pub taken_or_chosen: AddressSet,
    /// The claims that do not have all their addresses.
    pub unbound: BTreeSet<Key>,
    /// The claims that have chosen addresses, and are not bound to them yet.
    pub choosing: BTreeSet<Key>,
    /// For each pod that an EgressIdentity selects.
    selections: BTreeMap<Key, Selection>,
    internal: internal::Internal,

    /// The claims that name an address or have chosen it.
    pub claims_by_address: Relation<IpAddr, Key>,
    pub addresses_by_claim: Relation<Key, IpAddr>,
    pub addresses_by_class: Relation<String, IpAddr>,
    /// Those that are being switched to or from a class.
    pub guests_by_class: Relation<String, IpAddr>,
    pub available_by_class: Relation<String, IpAddr>,
    pub released_by_namespace: Relation<String, IpAddr>,
    pub services_by_claim: Relation<Key, Key>,
    pub services_by_foreign_address: Relation<IpAddr, Key>,
    pub identities_by_claim: Relation<Key, Key>,
    pub pods_by_claim: Relation<Key, Key>,
    /// The pods that each EgressIdentity selects, and those that have it.
    pub pods_by_selector: Relation<Key, Key>,
    pub pods_by_identity_and_node: Relation<(Key, String), Key>,
    slices_by_service: Relation<Key, Key>,
    slices_by_address: Relation<IpAddr, Key>,
    pods_by_address: Relation<IpAddr, Key>,
}

impl Index {
    /// The PublicIPs whose `claimRef` has this namespace and name.
    pub fn referring_to(&self, claim: &Key) -> impl Iterator<Item = (IpAddr, &PublicIP)> + use<'_> {
        self.addresses_by_claim.get(claim).map(|ip| (*ip, &self.public_ips[ip]))
    }

    /// The claim that has `public_ip` now.
    pub fn claim_of(&self, public_ip: &PublicIP) -> Option<&PublicIPClaim> {
        self.claims.get(&public_ip.claim_key()?).filter(|claim| claim.holds(public_ip))
    }

    pub fn slices_of(&self, service: &Key) -> impl Iterator<Item = &Slice> + use<'_> {
        self.slices_by_service.get(service).map(|key| &self.slices[key])
    }

    /// The pod in `namespace` that has `ip`.
    pub fn pod_at(&self, namespace: &str, ip: IpAddr) -> Option<&Pod> {
        let pod = self.pods_by_address.get(&ip).find(|pod| pod.namespace == namespace)?;
        Some(&self.pods[pod])
    }

    pub fn is_ready(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.ready)
    }

    pub fn life(&self, node: &str) -> u64 {
        self.lives.get(node).copied().unwrap_or(0)
    }

    /// Its agent has reported, to this leader or an earlier one.
    pub fn has_agent(&self, node: &str) -> bool {
        self.links.contains_key(node)
    }

    pub fn links_of(&self, node: &str) -> &[NodeLink] {
        self.links.get(node).map_or(&[], Vec::as_slice)
    }

    pub fn has_datapath(&self, node: &str) -> bool {
        self.links_of(node).iter().any(NodeLink::is_hooked)
    }

    pub fn may_claim(&self, namespace: &str, class: &str) -> bool {
        let pair = self.namespaces.get(namespace).zip(self.pools.get(class));
        pair.is_some_and(|(labels, pool)| pool.namespaces.matches(labels))
    }

    /// The network, or a Service that did not get it from us, uses `ip`.
    pub fn is_used_elsewhere(&self, ip: IpAddr) -> bool {
        self.is_the_clusters(ip) || self.services_by_foreign_address.get(&ip).next().is_some()
    }
}
