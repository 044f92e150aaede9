//! Services, EndpointSlices, pods and EgressIdentities, indexed by claim and by address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use lodestone_proto::limits::{DESTINATIONS_OF_A_NAMESPACE, DESTINATIONS_OF_AN_IDENTITY};

use super::affected::Affected;
use super::departed::Departed;
use super::inventory::Inventory;
use crate::collections::{Relation, replace};
use crate::object::Key;
use crate::view::{Balancer, IdentityView, PodView, ServiceView, SliceView};

#[derive(Default)]
pub struct Workloads {
    pub services: BTreeMap<Key, ServiceView>,
    pub pods: BTreeMap<Key, PodView>,
    pub identities: BTreeMap<Key, IdentityView>,
    pub services_by_claim: Relation<Key, Key>,
    pub pods_by_claim: Relation<Key, Key>,
    pub identities_by_claim: Relation<Key, Key>,
    /// The Services that have an address which Lodestone did not give them.
    pub services_by_foreign_address: Relation<IpAddr, Key>,
    pub(super) pods_by_address: Relation<IpAddr, Key>,
    slices: BTreeMap<Key, SliceView>,
    slices_by_service: Relation<Key, Key>,
    slices_by_address: Relation<IpAddr, Key>,
    departed: Departed,
}

/// The EndpointSlice of the API servers. It is found by name, because a tenant could give another
/// slice the same labels.
fn api_servers() -> Key {
    Key::new("default", "kubernetes")
}

impl Workloads {
    pub fn slices_of(&self, service: &Key) -> impl Iterator<Item = &SliceView> + use<'_> {
        self.slices_by_service.get(service).map(|key| &self.slices[key])
    }

    /// The pod in `namespace` that has `ip`.
    pub fn pod_at(&self, namespace: &str, ip: IpAddr) -> Option<&PodView> {
        let pod = self.pods_by_address.get(&ip).find(|pod| pod.namespace == namespace)?;
        Some(&self.pods[pod])
    }

    pub fn is_pod_address(&self, ip: IpAddr) -> bool {
        self.pods_by_address.get(&ip).next().is_some()
    }

    /// Whether a pod without `hostNetwork` has `ip`, in any namespace.
    pub fn is_in_pod_network(&self, ip: IpAddr) -> bool {
        self.pods_by_address.get(&ip).any(|pod| !self.pods[pod].host_network)
    }

    /// Whether one of the Service's slices still lists `ip` for a pod that has gone.
    pub fn has_departed(&self, service: &Key, ip: IpAddr) -> bool {
        let mut slices = self.slices_by_service.get(service);
        slices.any(|slice| self.departed.contains(slice, ip))
    }

    pub fn api_server_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.slices.get(&api_servers()).into_iter().flat_map(SliceView::addresses)
    }

    pub fn set_service(
        &mut self,
        key: &Key,
        new: Option<ServiceView>,
        inventory: &Inventory,
        affected: &mut Affected,
    ) {
        // To change its `loadBalancerClass`, a Service must stop being a load balancer for a
        // moment. That version is skipped, so that the address stays served.
        let is_between_classes =
            |new: &ServiceView| new.is_switching && new.balancer == Balancer::None;
        let versions = self.services.get(key).zip(new.as_ref());
        if versions.is_some_and(|(old, new)| {
            is_between_classes(new) && old.metadata.uid == new.metadata.uid
        }) {
            return;
        }
        let old = replace(&mut self.services, key, new);
        let (old, new) = (old.as_ref(), self.services.get(key));
        let claim = |service: Option<&ServiceView>| service?.claim();
        let foreign = |service: Option<&ServiceView>| -> BTreeSet<IpAddr> {
            service.into_iter().flat_map(ServiceView::foreign_addresses).collect()
        };
        let (before, after) = (foreign(old), foreign(new));
        affected.waiting_claims |= !before.is_subset(&after);
        for ip in before.symmetric_difference(&after) {
            affected.addresses.insert(*ip);
            affected.claims.extend(inventory.claims_by_address.get(ip).cloned());
        }
        self.services_by_foreign_address.relink(key, before, after);
        self.services_by_claim.relink(key, claim(old), claim(new));
        affected.claims.extend(claim(old).into_iter().chain(claim(new)));
        affected.services.insert(key.clone());
    }

    pub fn set_slice(&mut self, key: &Key, new: Option<SliceView>, affected: &mut Affected) {
        let old = replace(&mut self.slices, key, new);
        let (old, new) = (old.as_ref(), self.slices.get(key));
        if old == new {
            return;
        }
        affected.elections |= *key == api_servers();
        self.departed.follow(key, new);
        let service = |slice: Option<&SliceView>| Some(key.sibling(&slice?.service));
        self.slices_by_service.relink(key, service(old), service(new));
        self.slices_by_address.relink(
            key,
            old.into_iter().flat_map(SliceView::addresses),
            new.into_iter().flat_map(SliceView::addresses),
        );
        for service in service(old).into_iter().chain(service(new)) {
            self.touch_endpoints(&service, affected);
        }
    }

    /// Returns whether the pod changed.
    pub fn set_pod(&mut self, key: &Key, new: Option<PodView>, affected: &mut Affected) -> bool {
        let old = replace(&mut self.pods, key, new);
        let (old, new) = (old.as_ref(), self.pods.get(key));
        if old == new {
            return false;
        }
        let addresses =
            |pod: Option<&PodView>| pod.map(|pod| pod.addresses.clone()).unwrap_or_default();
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
        true
    }

    fn touch_endpoints(&self, service: &Key, affected: &mut Affected) {
        affected.claims.extend(self.services.get(service).and_then(ServiceView::claim));
    }

    /// Returns whether the identity's spec or UID changed.
    pub fn set_identity(
        &mut self,
        key: &Key,
        mut new: Option<IdentityView>,
        affected: &mut Affected,
    ) -> bool {
        fn rules(identity: Option<&IdentityView>) -> impl PartialEq {
            identity.map(|identity| (&identity.object.spec, &identity.object.metadata.uid))
        }
        if let Some((new, old)) = new.as_mut().zip(self.identities.get(key)) {
            new.is_past_share = old.is_past_share;
        }
        let old = replace(&mut self.identities, key, new);
        let (old, new) = (old.as_ref(), self.identities.get(key));
        affected.identities.insert(key.clone());
        if rules(old) == rules(new) {
            return false;
        }
        let [before, after] = [old, new].map(|identity| identity.map(IdentityView::claim));
        affected.claims.extend(before.iter().chain(&after).cloned());
        self.identities_by_claim.relink(key, before, after);
        affected.namespaces.insert(key.namespace.clone());
        true
    }

    /// Shares the namespace's limit on destinations among its identities, oldest first. Returns the
    /// identities that have passed the limit or come back within it.
    pub fn share_destinations(&mut self, namespace: &str) -> Vec<Key> {
        let mut all = Vec::from_iter(self.identities.range_mut(Key::all_in(namespace)));
        all.retain(|(_, identity)| identity.networks <= DESTINATIONS_OF_AN_IDENTITY);
        all.sort_by_key(|(_, one)| {
            one.object.metadata.creation_timestamp.as_ref().map(|time| time.0)
        });
        let mut changed = Vec::new();
        let mut left = DESTINATIONS_OF_A_NAMESPACE;
        for (key, identity) in all {
            let rest = left.checked_sub(identity.networks);
            left = rest.unwrap_or(left);
            if std::mem::replace(&mut identity.is_past_share, rest.is_none()) != rest.is_none() {
                changed.push(key.clone());
            }
        }
        changed
    }
}
