//! Which pod has a whole address, what each pod leaves as, and what it is told if that is nothing.

use std::net::IpAddr;

use lodestone_api::Reason;
use lodestone_api::address::IpFamily;
use lodestone_api::condition::BOUND;
use lodestone_api::{EgressMode, Family, PublicIPClaim};
use lodestone_proto::agent as proto;
use lodestone_proto::agent::pod::Mode;
use prost::bytes::Bytes;

use super::fleet::Fleet;
use super::plan::Plan;
use super::workload::Workload;
use super::{Cause, Decision, attach, bind};
use crate::index::{Index, Pod};
use crate::object::{Key, MetaExt};

/// Of the pods that name `claim`: its `activeTarget`, or the one that has it, or the oldest.
pub fn contender<'a>(index: &'a Index, claim: &PublicIPClaim) -> Option<Workload<'a>> {
    let key = Key::of(&claim.metadata);
    let all = || {
        let pods = index.pods_by_claim.get(&key).map(|key| (key.name.as_str(), &index.pods[key]));
        pods.filter(|(_, pod)| pod.is_scheduled())
    };
    let is_new = |name, pod| Workload::Pod(name, pod).recorded(claim).is_none();
    let allowed =
        all().filter(|(name, pod)| !claim.metadata.is_terminating() || !is_new(name, pod));
    let (name, pod) = allowed.min_by_key(|(name, pod)| {
        // On a node that is down, a pod never finishes terminating.
        let is_stuck = pod.terminating && !index.is_ready(&pod.node);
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
    // During a live migration a VM has two launchers, and runs in the later that it has reached.
    let launchers =
        pod.vm().into_iter().flat_map(|vm| all().filter(move |(_, p)| p.vm() == Some(vm)));
    let running = launchers.filter(|(_, pod)| pod.has_run_its_vm());
    let (name, pod) =
        running.max_by_key(|(_, pod)| (pod.created, &pod.vm_arrived)).unwrap_or((name, pod));
    Some(Workload::Pod(name, pod))
}

/// What keeps a pod from having any identity.
pub fn check(pod: &Pod) -> Result<(), Cause> {
    let refuse =
        |reason, text: &str| Err(Cause::new(reason, format!("It leaves as its node: {text}")));
    if pod.host_network {
        refuse(
            Reason::HostNetwork,
            "a pod with hostNetwork cannot have a public address. Remove hostNetwork.",
        )
    } else if pod.is_static {
        refuse(
            Reason::StaticPod,
            "a static pod cannot have a public address. Create it through the API.",
        )
    } else {
        Ok(())
    }
}

pub fn no_agent(node: &str) -> Cause {
    let message = format!(
        "Node {node} has no Lodestone agent, so its pods get no public address and leave as the \
         node. Run the agent there."
    );
    Cause::new(Reason::NoAgent, message)
}

fn plans_of<'a>(
    index: &'a Index,
    fleet: &'a Fleet,
    claim: &Key,
) -> impl Iterator<Item = (IpAddr, &'a Plan)> + use<'a> {
    index.addresses_by_claim.get(claim).filter_map(|ip| Some((*ip, fleet.plans.get(ip)?)))
}

fn is_wholly(plan: &Plan, pod: &Pod) -> bool {
    plan.address.pod.as_ref().is_some_and(|whole| whole.uid == pod.uid)
}

#[derive(Debug, PartialEq)]
pub struct ListedPod {
    /// Without its destinations.
    pub pod: proto::Pod,
    /// See [`Identity::destinations`](crate::index::Identity::destinations).
    pub destinations: Bytes,
}

/// The pod as its agent sees it, if it must not leave as its node.
pub fn for_agents(index: &Index, fleet: &Fleet, key: &Key) -> Option<ListedPod> {
    let pod = index.pods.get(key).filter(|pod| pod.can_have_identity())?;
    let mut entry =
        proto::Pod { uid: pod.uid.clone(), node: pod.node.clone(), ..Default::default() };
    if !pod.claims.is_empty() {
        let addresses =
            [IpFamily::IPv4, IpFamily::IPv6].map(|family| own_address(index, fleet, key, family));
        entry.leaves_as = addresses.iter().flatten().map(IpAddr::to_string).collect();
        return Some(ListedPod { pod: entry, destinations: Bytes::new() });
    }
    let identity = index.identity_of(key)?;
    entry.set_mode(match identity.object.spec.mode {
        EgressMode::Pods => Mode::Shared,
        EgressMode::Gateway => Mode::Gateway,
    });
    let plans = plans_of(index, fleet, &identity.claim());
    let its_own = plans.filter(|(_, plan)| plan.identity() == Some(&identity.key()));
    entry.leaves_as = its_own.map(|(ip, _)| ip.to_string()).collect();
    Some(ListedPod { pod: entry, destinations: identity.destinations() })
}

/// Only the first claim of a family counts, so that a pod never leaves as a later one meanwhile.
/// A claim that does not exist may turn out to be of either.
fn own_address(index: &Index, fleet: &Fleet, key: &Key, family: IpFamily) -> Option<IpAddr> {
    let pod = &index.pods[key];
    let families =
        |claim: &Key| index.claims.get(claim).map_or(Family::Dual, |c| c.spec.family).members();
    let first =
        pod.claims.iter().map(|name| key.sibling(name)).find(|c| families(c).contains(&family))?;
    let mut plans = plans_of(index, fleet, &first);
    plans.find(|(ip, plan)| IpFamily::of(*ip) == family && is_wholly(plan, pod)).map(|(ip, _)| ip)
}

/// Its node is about to get its first ports of an address that `entry` leaves as.
pub fn awaits_ports(fleet: &Fleet, entry: &proto::Pod) -> bool {
    let mut plans = entry.leaves_as.iter().filter_map(|ip| fleet.plans.get(&ip.parse().ok()?));
    plans.any(|plan| plan.unsaved_first_grants().any(|node| *node == entry.node))
}

pub fn decide(index: &Index, fleet: &Fleet, key: &Key) -> Decision {
    let asks =
        |pod: &&Pod| pod.is_scheduled() && (!pod.claims.is_empty() || index.is_selected(key));
    let Some(pod) = index.pods.get(key).filter(asks) else { return Decision::default() };
    let warnings = match check(pod) {
        Err(cause) => vec![cause],
        Ok(()) if !index.has_agent(&pod.node) => vec![no_agent(&pod.node)],
        Ok(()) => pod.claims.iter().filter_map(|name| refusal(index, fleet, key, name)).collect(),
    };
    Decision { warnings, ..Decision::default() }
}

/// Why the pod does not have a claim that it names.
fn refusal(index: &Index, fleet: &Fleet, key: &Key, name: &str) -> Option<Cause> {
    let (pod, claim_key) = (&index.pods[key], key.sibling(name));
    let Some(claim) = index.claims.get(&claim_key) else { return Some(attach::not_found(name)) };
    // One that is still being bound is no news.
    claim.condition(BOUND)?;
    let addresses = bind::addresses(index, claim);
    attach::check(index, claim, &addresses, Workload::Pod(&key.name, pod)).err().or_else(|| {
        let mut others =
            plans_of(index, fleet, &claim_key).filter(|(_, plan)| !is_wholly(plan, pod));
        let holder = others.find_map(|(_, plan)| plan.serving.as_ref()?.workloads.first())?;
        let message = format!(
            "{} {} has claim {name}, and a whole address is never shared. To cut over, set the \
             claim's spec.activeTarget to Pod {}.",
            holder.kind, holder.name, key.name
        );
        Some(Cause::new(Reason::ClaimInUse, message))
    })
}
