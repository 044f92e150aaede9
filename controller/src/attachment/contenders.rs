//! Which of the workloads that name a claim are considered for it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use lodestone_api::{AUTO_CLAIM_LABEL, PublicIPClaim};

use super::workload::Workload;
use crate::cache::Cache;
use crate::object::{Key, MetaExt};
use crate::view::ServiceView;

pub const MAX_SERVICES: usize = 64;

/// Whether `service` wants `claim`. A Service without the annotation wants only the automatic claim
/// that was made for it, and not one made for an earlier Service of the same name.
pub fn asks_for(service: &ServiceView, claim: &PublicIPClaim) -> bool {
    let is_owner = |owner: &OwnerReference| service.metadata.uid.as_ref() == Some(&owner.uid);
    service.named_claim.is_some()
        || claim.metadata.label(AUTO_CLAIM_LABEL) == Some(service.name())
            && claim.auto_owner().is_none_or(is_owner)
}

/// The Services that are considered for a claim: its `activeTarget`, those that have it, and then
/// others by name. There are at most `MAX_SERVICES`, because reconciling each one reads them all.
pub fn services<'a>(
    cache: &'a Cache,
    claim: &PublicIPClaim,
) -> impl Iterator<Item = &'a ServiceView> + use<'a> {
    let key = Key::of(&claim.metadata);
    let known = claim.attachments().iter().map(|attachment| &attachment.name);
    let known = claim.spec.active_target.iter().map(|target| &target.name).chain(known);
    let all = known
        .map(|name| key.sibling(name))
        .chain(cache.workloads.services_by_claim.get(&key).cloned());
    let mut chosen = BTreeMap::new();
    for service in all.filter_map(|service| cache.workloads.services.get(&service)) {
        if chosen.len() == MAX_SERVICES {
            break;
        }
        if service.claim().as_ref() == Some(&key) && asks_for(service, claim) {
            chosen.insert(service.name(), service);
        }
    }
    chosen.into_values()
}

/// Picks one of the pods that name `claim`: its `activeTarget`, or the one that has it, or the
/// oldest.
pub fn pod<'a>(cache: &'a Cache, claim: &PublicIPClaim) -> Option<Workload<'a>> {
    let key = Key::of(&claim.metadata);
    let all = || {
        let pods = cache
            .workloads
            .pods_by_claim
            .get(&key)
            .map(|key| (key.name.as_str(), &cache.workloads.pods[key]));
        pods.filter(|(_, pod)| pod.is_scheduled())
    };
    let is_new = |name, pod| Workload::Pod(name, pod).recorded(claim).is_none();
    let allowed =
        all().filter(|(name, pod)| !claim.metadata.is_terminating() || !is_new(name, pod));
    let (name, pod) = allowed.min_by_key(|(name, pod)| {
        // On a node that is down, a pod never finishes terminating.
        let is_stuck = pod.terminating && !cache.nodes.is_ready(&pod.node);
        let is_target = Workload::Pod(name, pod).is_target_of(claim);
        (
            !pod.can_have_identity(),
            is_stuck,
            !is_target,
            is_new(name, pod),
            pod.terminating,
            pod.created,
        )
    })?;
    // During a live migration a VM has two launcher pods, and runs in the newest one that it has
    // reached.
    let launchers =
        pod.vm().into_iter().flat_map(|vm| all().filter(move |(_, p)| p.vm() == Some(vm)));
    let running = launchers.filter(|(_, pod)| pod.has_run_its_vm());
    let (name, pod) =
        running.max_by_key(|(_, pod)| (pod.created, &pod.vm_arrived)).unwrap_or((name, pod));
    Some(Workload::Pod(name, pod))
}
