//! Writes the status of an EgressIdentity.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::condition::{ATTACHED, OVERLAPPING, PORTS_AVAILABLE, READY};
use lodestone_api::{EgressIdentityStatus, Reason};

use super::conditions::Conditions;
use super::decision::Decision;
use super::ready;
use crate::attachment::{Selections, Workload, attach, eligibility};
use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::object::{Key, Kind};
use crate::placement::{Placements, port_blocks};
use crate::write::Write;

/// Counts the pods that an identity selects, by whether they have it and why not.
#[derive(Default)]
struct Tally {
    selected: u32,
    having_it: u32,
    with_own_address: u32,
    refused: u32,
    overridden_by: BTreeSet<String>,
}

pub fn decide(
    cache: &Cache,
    selections: &Selections,
    placements: &Placements,
    key: &Key,
    now: Timestamp,
) -> Decision {
    let Some(identity) = cache.workloads.identities.get(key) else { return Decision::default() };
    let (meta, old) = (&identity.object.metadata, identity.object.status.as_ref());
    let wanted = identity.claim();
    let attachments =
        cache.inventory.claims.get(&wanted).map(|claim| attach::resolve(cache, claim));
    let attachments = attachments.ok_or_else(|| eligibility::not_found(&wanted.name));
    let grant = attachments
        .as_ref()
        .map_err(Cause::clone)
        .and_then(|all| all.grant(Workload::Identity(identity)));
    let addresses = grant.as_deref().unwrap_or_default();

    let attached =
        grant.clone().map(|ips| Cause::new(Reason::Attached, format!("It has {}.", list(ips))));
    let ready = match (&identity.error, identity.excess()) {
        (Some(error), _) => Err(Cause::new(Reason::InvalidSpec, format!("Fix {error}."))),
        (_, Some(limit)) => Err(too_many_destinations(&limit)),
        _ => attached.clone().and(attachments).and_then(|all| ready::by_agents(placements, &all)),
    };
    let ports = attached.clone().and_then(|_| ports(placements, addresses));
    let tally = Tally::of(cache, selections, key);
    let conditions = Conditions {
        old: old.map_or(&[], |status| &status.conditions),
        generation: meta.generation,
        now,
    };
    let states = [
        (ATTACHED, &attached),
        (READY, &ready),
        (OVERLAPPING, &tally.overlap()),
        (PORTS_AVAILABLE, &ports),
    ];
    let status = EgressIdentityStatus {
        addresses: addresses.iter().map(IpAddr::to_string).collect(),
        selected_pods: tally.selected,
        pods: tally.having_it,
        conditions: states.map(|(type_, state)| conditions.make(type_, state)).into(),
        overridden_by: tally.overridden_by.into_iter().collect(),
    };
    let is_lasting = |cause: &Cause| {
        matches!(cause.reason, Reason::InvalidSpec | Reason::TooManyDestinations | Reason::NoAgent)
    };
    Decision {
        write: Write::status(Kind::Identity, meta, old, &status),
        warnings: ports.err().into_iter().chain(ready.err().filter(is_lasting)).collect(),
        hint: None,
    }
}

fn too_many_destinations(limit: &str) -> Cause {
    let message = format!(
        "Its destinations are past {limit}, so it applies everywhere. List fewer, as CIDRs: one \
         a-b range may take 250 networks."
    );
    Cause::new(Reason::TooManyDestinations, message)
}

fn ports(placements: &Placements, addresses: &[IpAddr]) -> Result<Cause, Cause> {
    let is_full = |ip: &&IpAddr| {
        let serving = placements.plans.get(ip).and_then(|plan| plan.serving.as_ref());
        serving.and_then(|serving| serving.blocks.as_ref()).is_some_and(port_blocks::is_exhausted)
    };
    match addresses.iter().find(is_full) {
        None => Ok(Cause::new(Reason::Available, "A busy node can get more source ports.")),
        Some(ip) => Err(port_blocks::exhausted(*ip)),
    }
}

impl Tally {
    fn of(cache: &Cache, selections: &Selections, identity: &Key) -> Self {
        let mut tally = Self::default();
        for pod in selections.pods_by_selector.get(identity) {
            tally.selected += 1;
            match selections.identity_of(&cache.workloads, pod) {
                Some(winner) if winner.name() == identity.name => tally.having_it += 1,
                Some(winner) => _ = tally.overridden_by.insert(winner.name().into()),
                None if cache.workloads.pods[pod].can_have_identity() => {
                    tally.with_own_address += 1
                }
                None => tally.refused += 1,
            }
        }
        tally
    }

    fn overlap(&self) -> Result<Cause, Cause> {
        let Self { selected, having_it, with_own_address, refused, overridden_by } = self;
        if selected == having_it {
            return Err(Cause::new(Reason::Disjoint, "Every pod that it selects has it."));
        }
        let others = format!("have the older EgressIdentity {}", list(overridden_by));
        let groups = [
            (selected - having_it - with_own_address - refused, others.as_str()),
            (*with_own_address, "name a claim of their own"),
            (*refused, "have hostNetwork or are static"),
        ];
        let groups =
            groups.iter().filter(|(count, _)| *count > 0).map(|(n, why)| format!("{n} {why}"));
        Ok(Cause::new(
            Reason::Overridden,
            format!("Of the pods that it selects, {}.", list(groups)),
        ))
    }
}
