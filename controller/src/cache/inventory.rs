//! Classes, claims and PublicIPs, and what the classes' provisioners have answered.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use lodestone_api::{
    DEFAULT_CLASS_ANNOTATION, PublicIP, PublicIPClaim, PublicIPClass, PublicIPPhase,
};

use super::affected::Affected;
use crate::collections::{AddressSet, Relation, replace};
use crate::object::{Key, MetaExt};
use crate::view::{Adoption, ClaimExt, Labels, Pool, ProvisionerState, PublicIPExt};

#[derive(Default)]
pub struct Inventory {
    pub classes: BTreeMap<String, PublicIPClass>,
    /// Each class's parsed spec.
    pub pools: BTreeMap<String, Pool>,
    /// The answers of other backends' provisioners, by class. A class has none until the first
    /// call.
    pub provisioners: BTreeMap<String, ProvisionerState>,
    /// The labels of each namespace, by which classes select it.
    pub namespaces: BTreeMap<String, Labels>,
    pub claims: BTreeMap<Key, PublicIPClaim>,
    pub public_ips: BTreeMap<IpAddr, PublicIP>,
    /// The addresses that have a PublicIP, even one that could not be read.
    pub taken: AddressSet,
    /// The claims that name an address or have chosen it.
    pub claims_by_address: Relation<IpAddr, Key>,
    pub addresses_by_claim: Relation<Key, IpAddr>,
    pub addresses_by_class: Relation<String, IpAddr>,
    /// The addresses that a class's backend also serves while they are switched to or from the
    /// class.
    pub switching_by_class: Relation<String, IpAddr>,
}

impl Inventory {
    /// The PublicIPs whose `claimRef` has the claim's namespace and name, whatever its UID.
    pub fn referring_to(&self, claim: &Key) -> impl Iterator<Item = (IpAddr, &PublicIP)> + use<'_> {
        self.addresses_by_claim.get(claim).map(|ip| (*ip, &self.public_ips[ip]))
    }

    /// The claim that `public_ip` is bound to.
    pub fn claim_of(&self, public_ip: &PublicIP) -> Option<&PublicIPClaim> {
        self.claims.get(&public_ip.claim_key()?).filter(|claim| claim.holds(public_ip))
    }

    pub fn may_claim(&self, namespace: &str, class: &str) -> bool {
        let pair = self.namespaces.get(namespace).zip(self.pools.get(class));
        pair.is_some_and(|(labels, pool)| pool.namespaces.matches(labels))
    }

    /// Whether another backend serves the class. This is false for a class that does not exist,
    /// since a restore may bring a class back after its addresses.
    pub fn is_foreign(&self, class: &str) -> bool {
        self.classes.get(class).is_some_and(|class| !class.is_ours())
    }

    /// The class of the first of `addresses` that another backend serves.
    pub fn foreign_class(&self, addresses: &[IpAddr]) -> Option<&str> {
        let mut classes = addresses.iter().map(|ip| self.public_ips[ip].spec.class_name.as_str());
        classes.find(|class| self.is_foreign(class))
    }

    /// The class whose backend must be told of `addresses`. During a switch between backends,
    /// Lodestone's agents serve them too.
    pub fn pinning_class(&self, addresses: &[IpAddr]) -> Option<&str> {
        let mut others = addresses.iter().filter_map(|ip| self.public_ips[ip].also_in_class());
        self.foreign_class(addresses).or_else(|| others.find(|class| self.is_foreign(class)))
    }

    /// What the provider says of the address, or `None` if the PublicIP has no `providerRef`.
    pub fn adoption(&self, ip: IpAddr, public_ip: &PublicIP) -> Option<Adoption> {
        let (id, provisioner) =
            (public_ip.provider_id()?, self.provisioners.get(&public_ip.spec.class_name));
        Some(match provisioner.and_then(|provisioner| provisioner.reservations.get(id)) {
            Some(Some(held)) if held.address.parse() == Ok(ip) => {
                Adoption::Held { in_use: held.in_use }
            }
            Some(_) => Adoption::Gone,
            // Until the provider answers this leader, the phase that the last one wrote is kept.
            None if public_ip.phase() == PublicIPPhase::Lost => Adoption::Gone,
            None => Adoption::Unknown,
        })
    }

    /// Whether the address really belongs to its class: the provider has confirmed it, or the class
    /// allocates its own addresses.
    pub fn is_confirmed(&self, ip: IpAddr, public_ip: &PublicIP) -> bool {
        match self.adoption(ip, public_ip) {
            Some(adoption) => matches!(adoption, Adoption::Held { .. }),
            None => self.provisioners.get(&public_ip.spec.class_name).is_none_or(|b| b.allocates),
        }
    }

    pub fn set_class(
        &mut self,
        name: &String,
        new: Option<PublicIPClass>,
        affected: &mut Affected,
    ) {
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
        affected.class_specs |= old.as_ref().map(rules) != new.map(rules);
        affected.classes.insert(name.clone());
        if old.as_ref().map(|old| &old.metadata.uid) != new.map(|new| &new.metadata.uid) {
            self.provisioners.remove(name);
            let members = self.addresses_by_class.get(name);
            affected.claims.extend(members.filter_map(|ip| self.public_ips[ip].claim_key()));
        }
        // A deleted PublicIP waits for its class to list it as freed, so it is reconciled again.
        let freed =
            old.iter().chain(new).flat_map(|class| &class.status).flat_map(|s| &s.recently_freed);
        let freed = freed.flat_map(|ip| ip.parse::<IpAddr>());
        affected.addresses.extend(freed.filter(|ip| self.public_ips.contains_key(ip)));
    }

    /// Returns the addresses that the old or the new version names or has chosen.
    pub fn set_claim(
        &mut self,
        key: &Key,
        new: Option<PublicIPClaim>,
        affected: &mut Affected,
    ) -> BTreeSet<IpAddr> {
        let wanted = |claim: Option<&PublicIPClaim>| -> BTreeSet<IpAddr> {
            claim.into_iter().flat_map(|claim| claim.named().chain(claim.chosen())).collect()
        };
        let old = replace(&mut self.claims, key, new);
        let new = self.claims.get(key);
        let (before, after) = (wanted(old.as_ref()), wanted(new));
        affected.waiting_claims |= before.difference(&after).next().is_some();
        let touched = &before | &after;
        self.claims_by_address.relink(key, before, after);
        affected.claims.insert(key.clone());
        affected.namespaces.insert(key.namespace.clone());
        touched
    }

    /// Returns the old version.
    pub fn set_public_ip(
        &mut self,
        ip: IpAddr,
        new: Option<PublicIP>,
        affected: &mut Affected,
    ) -> Option<PublicIP> {
        let previous = replace(&mut self.public_ips, &ip, new);
        let (old, new) = (previous.as_ref(), self.public_ips.get(&ip));
        let claim = |p: Option<&PublicIP>| p?.claim_key();
        let class = |p: Option<&PublicIP>| Some(p?.spec.class_name.clone());
        let available = |p: Option<&PublicIP>| class(p.filter(|p| p.is_available()));
        self.addresses_by_claim.relink(&ip, claim(old), claim(new));
        self.addresses_by_class.relink(&ip, class(old), class(new));
        let other_class = |p: Option<&PublicIP>| p?.also_in_class().map(String::from);
        self.switching_by_class.relink(&ip, other_class(old), other_class(new));

        let counted_for =
            |p: Option<&PublicIP>| claim(p).zip(p?.spec.claim_ref.as_ref()?.uid.clone());
        affected.waiting_claims |= new.is_none()
            || available(new).is_some() && available(old).is_none()
            || counted_for(old).is_some() && counted_for(old) != counted_for(new);
        affected.addresses.insert(ip);
        affected.classes.extend(
            [class(old), class(new), other_class(old), other_class(new)].into_iter().flatten(),
        );
        let covering = self.pools.iter().filter(|(_, pool)| pool.ranges.contains(ip));
        affected.classes.extend(covering.map(|(name, _)| name.clone()));
        affected.claims.extend(claim(old).into_iter().chain(claim(new)));
        affected.claims.extend(self.claims_by_address.get(&ip).cloned());
        previous
    }

    pub fn set_provisioner(
        &mut self,
        class: &String,
        new: ProvisionerState,
        affected: &mut Affected,
    ) {
        if self.classes.get(class).is_none_or(|class| class.metadata.uid != new.class_uid) {
            return;
        }
        let old = self.provisioners.insert(class.clone(), new);
        let (old, new) = (old.as_ref(), &self.provisioners[class]);
        affected.classes.insert(class.clone());
        if old
            .is_some_and(|old| ProvisionerState { cidrs: new.cidrs.clone(), ..old.clone() } == *new)
        {
            return;
        }
        affected.waiting_claims = true;
        affected.class_specs |= old.is_none_or(|old| old.error.is_some() && new.error.is_none());
        for ip in self.addresses_by_class.get(class).chain(self.switching_by_class.get(class)) {
            affected.addresses.insert(*ip);
            affected.claims.extend(self.public_ips[ip].claim_key());
        }
    }
}
