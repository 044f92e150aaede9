//! Applies one object's change to the index, and notes what has to be decided again.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;

use ipnet::IpNet;
use lodestone_api::address::from_object_name;
use lodestone_api::condition::BOUND;
use lodestone_api::{DEFAULT_CLASS_ANNOTATION, Link, PublicIP, PublicIPClaim, PublicIPClass};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::views::{self, Node};
use super::{
    AddressSet, Balancer, ClaimExt, Identity, Index, NodeLink, Pod, Pool, PublicIPExt, Service,
    Slice, Taints, peering, pool,
};
use crate::object::{Key, Kind, MetaExt};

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
    pub(super) room: bool,
    /// A class's spec changed.
    pub(super) rules: bool,
}

pub(super) fn replace<K: Ord + Clone, V>(
    map: &mut BTreeMap<K, V>,
    key: &K,
    new: Option<V>,
) -> Option<V> {
    match new {
        Some(new) => map.insert(key.clone(), new),
        None => map.remove(key),
    }
}

/// Like `replace`, but tells only whether anything changed.
pub(super) fn changes<K: Ord + Clone, V: PartialEq>(
    map: &mut BTreeMap<K, V>,
    key: &K,
    new: Option<V>,
) -> bool {
    replace(map, key, new).as_ref() != map.get(key)
}

fn mark(set: &mut BTreeSet<Key>, key: &Key, member: bool) {
    _ = if member { set.insert(key.clone()) } else { set.remove(key) };
}

fn typed<T: DeserializeOwned>(object: Option<&Value>) -> serde_json::Result<Option<T>> {
    object.map(T::deserialize).transpose()
}

/// The API servers keep this EndpointSlice themselves. A tenant could label another like it.
fn api_servers() -> Key {
    Key::new("default", "kubernetes")
}

impl Index {
    /// `None` removes the object. One that cannot be read leaves its last readable version.
    pub fn apply(
        &mut self,
        kind: Kind,
        key: &Key,
        object: Option<&Value>,
        affected: &mut Affected,
    ) -> serde_json::Result<()> {
        match kind {
            Kind::Class => self.set_class(&key.name, typed(object)?, affected),
            Kind::Claim => self.set_claim(key, typed(object)?, affected),
            Kind::PublicIP => {
                let ip = from_object_name(&key.name)
                    .ok_or_else(|| serde::de::Error::custom("its name is not an address's"))?;
                self.taken.set(ip, object.is_some());
                self.review(ip);
                self.set_public_ip(ip, typed(object)?, affected);
            }
            Kind::Service => self.set_service(key, typed(object)?.map(Service::new), affected),
            Kind::Slice => self.set_slice(key, object.and_then(Slice::read), affected),
            Kind::Pod => {
                self.note_agent_pod(key, object, affected);
                self.set_pod(key, object.and_then(Pod::read), affected);
            }
            Kind::Identity => self.set_identity(key, typed(object)?.map(Identity::new), affected),
            Kind::Peer => self.set_peer(&key.name, typed(object)?, affected),
            Kind::Secret => {
                let password = object.and_then(peering::password);
                affected.peerings |= changes(&mut self.peering.passwords, &key.name, password);
            }
            Kind::ServiceCidr => {
                let networks = object.map(|object| views::networks(&object["spec"]["cidrs"]));
                affected.elections |= changes(&mut self.service_networks, &key.name, networks);
            }
            Kind::PublicIPNode => {
                replace(&mut self.stored_links, &key.name, typed(object)?);
                let life = self.stored_links.get(&key.name).map_or(0, |stored| stored.spec.life);
                self.raise_life(&key.name, life, affected);
                affected.nodes.insert(key.name.clone());
            }
            Kind::Node => {
                self.set_taints(&key.name, object.map(Taints::read), affected);
                if changes(&mut self.nodes, &key.name, object.map(Node::read)) {
                    affected.nodes.insert(key.name.clone());
                    affected.elections = true;
                }
            }
            Kind::Namespace => {
                if changes(&mut self.namespaces, &key.name, object.map(views::labels)) {
                    self.touch_namespace(&key.name, affected);
                }
            }
            Kind::Quota => {
                if changes(&mut self.quotas, key, object.and_then(views::claim_quota)) {
                    self.touch_namespace(&key.namespace, affected);
                }
            }
            Kind::Event => {}
        }
        Ok(())
    }

    pub fn report_links(
        &mut self,
        node: &String,
        links: Option<Vec<Link>>,
        affected: &mut Affected,
    ) {
        if changes(&mut self.reported_links, node, links) {
            affected.nodes.insert(node.clone());
        }
    }

    /// A life that the API server could not store is no real one, and is ignored.
    pub fn raise_life(&mut self, node: &str, life: u64, affected: &mut Affected) {
        if life > self.life(node) && i64::try_from(life).is_ok() {
            self.lives.insert(node.into(), life);
            affected.nodes.insert(node.into());
            affected.elections = true;
        }
    }

    /// Finishes a batch: brings up to date what depends on many objects, and widens `affected`
    /// to all that depends on it.
    pub fn settle(&mut self, affected: &mut Affected) {
        for node in &affected.nodes {
            let stored = self.stored_links.get(node).map(|stored| &stored.spec.links);
            let links = self.reported_links.get(node).or(stored);
            let links = links.filter(|_| self.nodes.contains_key(node));
            let links = links.map(|links| links.iter().map(NodeLink::new).collect());
            affected.elections |= changes(&mut self.links, node, links);
        }
        self.survey_identities(affected);
        affected.peerings |= affected.elections || affected.rules;
        let network_changed =
            affected.elections && (self.survey_network() | self.survey_internal(affected));
        if affected.rules || network_changed {
            self.pools = pool::pools(&self.classes, [&self.infrastructure, self.cluster_ranges()]);
            affected.classes.extend(self.classes.keys().cloned());
            affected.addresses.extend(self.public_ips.keys());
            affected.room = true;
        }
        if affected.rules || affected.elections {
            self.survey_candidates();
        }
        if mem::take(&mut affected.rules) {
            affected.services.extend(self.services_by_claim.all().cloned());
        }
        if mem::take(&mut affected.elections) {
            affected.plans.extend(self.public_ips.keys());
        }
        for claim in &affected.claims {
            affected.addresses.extend(self.addresses_by_claim.get(claim));
            affected.services.extend(self.services_by_claim.get(claim).cloned());
        }
        if mem::take(&mut affected.room) {
            affected.claims.extend(self.unbound.iter().cloned());
        }
    }

    fn survey_candidates(&mut self) {
        let of_class = |(class, pool): (&String, &Pool)| {
            let is_one = |name: &&String| {
                self.nodes.get(*name).is_some_and(|n| n.ready && pool.nodes.matches(&n.labels))
            };
            (class.clone(), self.links.keys().filter(is_one).cloned().collect())
        };
        self.candidates = self.pools.iter().map(of_class).collect();
    }

    /// Finds the addresses that the network itself uses, and tells whether they changed.
    fn survey_network(&mut self) -> bool {
        let links = || self.links.values().flatten();
        self.segments = links().flat_map(|link| &link.subnets).map(IpNet::trunc).collect();
        let mut used = AddressSet::default();
        let nodes = self.nodes.values().flat_map(|node| node.addresses.iter().copied());
        nodes
            .chain(links().flat_map(|link| &link.subnets).map(IpNet::addr))
            .chain(links().flat_map(|link| link.gateways.iter().copied()))
            .chain(self.slices.get(&api_servers()).into_iter().flat_map(Slice::addresses))
            .for_each(|ip| used.set(ip, true));
        // Point-to-point subnets (/31 and /127) set no address aside.
        for segment in
            self.segments.iter().filter(|net| net.max_prefix_len() - net.prefix_len() > 1)
        {
            used.set(segment.network(), true);
            if segment.addr().is_ipv4() {
                used.set(segment.broadcast(), true);
            }
        }
        mem::replace(&mut self.infrastructure, used) != self.infrastructure
    }

    fn touch_namespace(&self, namespace: &str, affected: &mut Affected) {
        affected.room = true;
        affected.services.extend(self.services_by_claim.range(Key::all_in(namespace)).cloned());
    }

    fn set_class(&mut self, name: &String, new: Option<PublicIPClass>, affected: &mut Affected) {
        fn rules(class: &PublicIPClass) -> impl PartialEq {
            let meta = &class.metadata;
            (
                &class.spec,
                &meta.uid,
                meta.annotation(DEFAULT_CLASS_ANNOTATION),
                meta.is_terminating(),
            )
        }
        let old = replace(&mut self.classes, name, new);
        let new = self.classes.get(name);
        affected.rules |= old.as_ref().map(rules) != new.map(rules);
        affected.classes.insert(name.clone());
        if old.as_ref().map(|old| &old.metadata.uid) != new.map(|new| &new.metadata.uid) {
            self.backends.remove(name);
            let members = self.addresses_by_class.get(name);
            affected.claims.extend(members.filter_map(|ip| self.public_ips[ip].claim_key()));
        }
        // A deleted PublicIP stays until its class has recorded it as freed.
        let freed =
            old.iter().chain(new).flat_map(|class| &class.status).flat_map(|s| &s.recently_freed);
        let freed = freed.flat_map(|ip| ip.parse::<IpAddr>());
        affected.addresses.extend(freed.filter(|ip| self.public_ips.contains_key(ip)));
    }

    fn set_claim(&mut self, key: &Key, new: Option<PublicIPClaim>, affected: &mut Affected) {
        let wanted = |claim: Option<&PublicIPClaim>| -> BTreeSet<IpAddr> {
            claim.into_iter().flat_map(|claim| claim.named().chain(claim.chosen())).collect()
        };
        let old = replace(&mut self.claims, key, new);
        let new = self.claims.get(key);
        let (before, after) = (wanted(old.as_ref()), wanted(new));
        affected.room |= before.difference(&after).next().is_some();
        let touched = &before | &after;
        self.claims_by_address.relink(key, before, after);
        mark(&mut self.unbound, key, new.is_some_and(|claim| !claim.is(BOUND)));
        mark(&mut self.choosing, key, new.is_some_and(|claim| claim.chosen().next().is_some()));
        touched.into_iter().for_each(|ip| self.review(ip));
        affected.claims.insert(key.clone());
        affected.namespaces.insert(key.namespace.clone());
    }

    fn review(&mut self, ip: IpAddr) {
        let mut wanting = self.claims_by_address.get(&ip).map(|key| &self.claims[key]);
        let is_chosen = wanting.any(|claim| claim.chosen().any(|chosen| chosen == ip));
        self.taken_or_chosen.set(ip, is_chosen || self.taken.contains(ip));
    }

    fn set_public_ip(&mut self, ip: IpAddr, new: Option<PublicIP>, affected: &mut Affected) {
        let old = replace(&mut self.public_ips, &ip, new);
        let (old, new) = (old.as_ref(), self.public_ips.get(&ip));
        let claim = |p: Option<&PublicIP>| p?.claim_key();
        let class = |p: Option<&PublicIP>| Some(p?.spec.class_name.clone());
        let available = |p: Option<&PublicIP>| class(p.filter(|p| p.is_available()));
        let released = |p: Option<&PublicIP>| Some(claim(p.filter(|p| p.is_released()))?.namespace);
        self.addresses_by_claim.relink(&ip, claim(old), claim(new));
        self.addresses_by_class.relink(&ip, class(old), class(new));
        let host = |p: Option<&PublicIP>| p?.also_in_class().map(String::from);
        self.guests_by_class.relink(&ip, host(old), host(new));
        self.available_by_class.relink(&ip, available(old), available(new));
        self.released_by_namespace.relink(&ip, released(old), released(new));

        let counted_for =
            |p: Option<&PublicIP>| claim(p).zip(p?.spec.claim_ref.as_ref()?.uid.clone());
        affected.room |= new.is_none()
            || available(new).is_some() && available(old).is_none()
            || counted_for(old).is_some() && counted_for(old) != counted_for(new);
        affected.addresses.insert(ip);
        affected
            .classes
            .extend([class(old), class(new), host(old), host(new)].into_iter().flatten());
        let covering = self.pools.iter().filter(|(_, pool)| pool.ranges.contains(ip));
        affected.classes.extend(covering.map(|(name, _)| name.clone()));
        affected.claims.extend(claim(old).into_iter().chain(claim(new)));
        affected.claims.extend(self.claims_by_address.get(&ip).cloned());
    }

    fn set_service(&mut self, key: &Key, new: Option<Service>, affected: &mut Affected) {
        // To change its class, a Service must stop being a load balancer for a moment.
        let is_between_classes = |new: &Service| new.is_switching && new.balancer == Balancer::None;
        let versions = self.services.get(key).zip(new.as_ref());
        if versions.is_some_and(|(old, new)| {
            is_between_classes(new) && old.metadata.uid == new.metadata.uid
        }) {
            return;
        }
        let old = replace(&mut self.services, key, new);
        let (old, new) = (old.as_ref(), self.services.get(key));
        let claim = |service: Option<&Service>| service?.claim();
        let foreign = |service: Option<&Service>| -> BTreeSet<IpAddr> {
            service.into_iter().flat_map(Service::foreign_addresses).collect()
        };
        let (before, after) = (foreign(old), foreign(new));
        affected.room |= !before.is_subset(&after);
        for ip in before.symmetric_difference(&after) {
            affected.addresses.insert(*ip);
            affected.claims.extend(self.claims_by_address.get(ip).cloned());
        }
        self.services_by_foreign_address.relink(key, before, after);
        self.services_by_claim.relink(key, claim(old), claim(new));
        affected.claims.extend(claim(old).into_iter().chain(claim(new)));
        affected.services.insert(key.clone());
    }

    fn set_slice(&mut self, key: &Key, new: Option<Slice>, affected: &mut Affected) {
        let old = replace(&mut self.slices, key, new);
        let (old, new) = (old.as_ref(), self.slices.get(key));
        if old == new {
            return;
        }
        affected.elections |= *key == api_servers();
        self.departed.follow(key, new);
        let service = |slice: Option<&Slice>| Some(key.sibling(&slice?.service));
        self.slices_by_service.relink(key, service(old), service(new));
        self.slices_by_address.relink(
            key,
            old.into_iter().flat_map(Slice::addresses),
            new.into_iter().flat_map(Slice::addresses),
        );
        for service in service(old).into_iter().chain(service(new)) {
            self.touch_endpoints(&service, affected);
        }
    }

    fn set_pod(&mut self, key: &Key, new: Option<Pod>, affected: &mut Affected) {
        let old = replace(&mut self.pods, key, new);
        let (old, new) = (old.as_ref(), self.pods.get(key));
        if old == new {
            return;
        }
        let addresses =
            |pod: Option<&Pod>| pod.map(|pod| pod.addresses.clone()).unwrap_or_default();
        self.pods_by_address.relink(key, addresses(old), addresses(new));
        for ip in addresses(old).into_iter().filter(|ip| !addresses(new).contains(ip)) {
            let was_served = |slice: &&Key| {
                slice.namespace == key.namespace
                    && (old.is_some_and(|old| !old.host_network)
                        || self.slices[*slice].from_selector)
            };
            for slice in self.slices_by_address.get(&ip).filter(was_served) {
                self.departed.insert(slice, ip);
            }
        }
        let [before, after] = [old, new]
            .map(|pod| pod.into_iter().flat_map(|pod| &pod.claims).map(|name| key.sibling(name)));
        for claim in before.clone().chain(after.clone()) {
            affected.claims.insert(claim);
            affected.pods.insert(key.clone());
            affected.namespaces.insert(key.namespace.clone());
        }
        self.pods_by_claim.relink(key, before, after);
        for ip in addresses(old).into_iter().chain(addresses(new)) {
            affected.networks.insert(ip.into());
            for slice in self.slices_by_address.get(&ip) {
                self.touch_endpoints(&slice.sibling(&self.slices[slice].service), affected);
            }
        }
        self.select(key, affected);
    }

    fn touch_endpoints(&self, service: &Key, affected: &mut Affected) {
        affected.claims.extend(self.services.get(service).and_then(Service::claim));
    }
}
