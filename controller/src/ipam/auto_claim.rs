//! Makes a claim for a Service that names none.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use lodestone_api::address::IpFamily;
use lodestone_api::{
    AUTO_CLAIM_LABEL, CLAIM_ANNOTATION, FINALIZER, Family, PublicIPClaim, PublicIPClaimSpec, Reason,
};

use super::classes;
use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::object::{Key, Kind};
use crate::view::ServiceView;
use crate::write::Write;

/// The class that gives the Service's namespace automatic claims. If several do, one of them must
/// be the default.
pub fn class_for<'a>(cache: &'a Cache, service: &ServiceView) -> Result<Option<&'a String>, Cause> {
    let namespace = Key::of(&service.metadata).namespace;
    let Some(labels) = cache.inventory.namespaces.get(&namespace) else { return Ok(None) };
    let offers = cache.inventory.pools.iter().filter(|(_, pool)| {
        pool.auto_claim_namespaces.matches(labels) && pool.namespaces.matches(labels)
    });
    let class = match offers.map(|(name, _)| name).collect::<Vec<_>>()[..] {
        [] => return Ok(None),
        [only] => only,
        ref several => classes::default(cache).ok().filter(|c| several.contains(c)).ok_or_else(|| {
            let message = format!(
                "Classes {} all offer automatic claims here. Create a PublicIPClaim of one, and \
                 name it in the annotation {CLAIM_ANNOTATION}.",
                list(several)
            );
            Cause::new(Reason::SeveralAutoClaimClasses, message)
        })?,
    };
    // No claim is made while allocation is paused, because a restore may yet bring back the
    // Service's own.
    classes::check_open(cache, class)?;
    Ok(Some(class))
}

pub fn create(cache: &Cache, service: &ServiceView, key: &Key, class: &String) -> Write {
    let ranges = &cache.inventory.pools[class].ranges;
    let offered: Vec<_> = service.families.iter().filter(|f| ranges.has_family(**f)).collect();
    let family = match offered.first().copied().or(service.families.first()) {
        _ if offered.len() == 2 => Family::Dual,
        Some(IpFamily::IPv6) => Family::IPv6,
        _ => Family::IPv4,
    };
    let spec = PublicIPClaimSpec { class_name: Some(class.clone()), family, ..Default::default() };
    let mut claim = PublicIPClaim::new(&key.name, spec);
    claim.metadata.namespace = Some(key.namespace.clone());
    claim.metadata.finalizers = Some(vec![FINALIZER.into()]);
    claim.metadata.labels = Some([(AUTO_CLAIM_LABEL.into(), service.name().into())].into());
    claim.metadata.owner_references = Some(vec![OwnerReference {
        api_version: "v1".into(),
        kind: "Service".into(),
        name: service.name().into(),
        uid: service.metadata.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    }]);
    Write::create(Kind::Claim, &claim)
}
