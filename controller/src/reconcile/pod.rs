//! Warns a pod that cannot have the address that it asks for.

use lodestone_api::Reason;
use lodestone_api::condition::BOUND;

use super::decision::Decision;
use crate::attachment::{Selections, Workload, eligibility};
use crate::cache::Cache;
use crate::cause::Cause;
use crate::ipam::bind;
use crate::object::Key;
use crate::placement::{Placements, readiness};
use crate::view::PodView;

pub fn decide(
    cache: &Cache,
    selections: &Selections,
    placements: &Placements,
    key: &Key,
) -> Decision {
    let asks = |pod: &&PodView| {
        pod.is_scheduled() && (!pod.claims.is_empty() || selections.is_selected(key))
    };
    let Some(pod) = cache.workloads.pods.get(key).filter(asks) else { return Decision::default() };
    let warnings = match eligibility::check_pod(pod) {
        Err(cause) => vec![cause],
        Ok(()) if !cache.nodes.has_agent(&pod.node) => vec![readiness::no_agent(&pod.node)],
        Ok(()) => {
            pod.claims.iter().filter_map(|name| refusal(cache, placements, key, name)).collect()
        }
    };
    Decision { warnings, ..Decision::default() }
}

/// Why the pod does not have a claim that it names.
fn refusal(cache: &Cache, placements: &Placements, key: &Key, name: &str) -> Option<Cause> {
    let (pod, claim_key) = (&cache.workloads.pods[key], key.sibling(name));
    let Some(claim) = cache.inventory.claims.get(&claim_key) else {
        return Some(eligibility::not_found(name));
    };
    // A claim that has no `Bound` condition yet is still being bound, which needs no warning.
    claim.condition(BOUND)?;
    let addresses = bind::addresses(cache, claim);
    eligibility::check(cache, claim, &addresses, Workload::Pod(&key.name, pod)).err().or_else(
        || {
            let mut others = placements
                .of_claim(cache, &claim_key)
                .filter(|(_, plan)| !plan.is_one_to_one_with(pod));
            let holder = others.find_map(|(_, plan)| plan.serving.as_ref()?.workloads.first())?;
            let message = format!(
                "{} {} has claim {name}, and a whole address is never shared. To cut over, set the \
             claim's spec.activeTarget to Pod {}.",
                holder.kind, holder.name, key.name
            );
            Some(Cause::new(Reason::ClaimInUse, message))
        },
    )
}
