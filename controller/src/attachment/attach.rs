//! Decides which of the workloads that name a claim have it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::address::IpFamily;
use lodestone_api::{PublicIPClaim, Reason, Sharing};
use lodestone_proto::blocks;

use super::contenders::{self, MAX_SERVICES};
use super::eligibility::{self, families, recorded};
use super::workload::Workload;
use super::{endpoints, sizes};
use crate::cache::Cache;
use crate::cause::Cause;
use crate::ipam::bind;
use crate::object::Key;
use crate::view::{IdentityView, PodView};

#[derive(Default)]
pub struct Attachments<'a> {
    /// The claim's addresses.
    pub addresses: Vec<IpAddr>,
    pub attached: Vec<Workload<'a>>,
    /// The workloads that lost the claim to another. They get no new connections, and keep open
    /// ones.
    pub displaced: Vec<(Workload<'a>, Cause)>,
    /// The workloads that could not have the claim even if no other wanted it.
    pub refused: Vec<(Workload<'a>, Cause)>,
}

impl<'a> Attachments<'a> {
    /// The addresses that `workload` has, or why it has none. A Service gets them in the order of
    /// its `ipFamilies`.
    pub fn grant(&self, workload: Workload) -> Result<Vec<IpAddr>, Cause> {
        if self.attached.iter().any(|winner| winner.id() == workload.id()) {
            let Some(service) = workload.service() else { return Ok(self.addresses.clone()) };
            let of =
                |family| self.addresses.iter().find(|ip| IpFamily::of(**ip) == family).copied();
            return Ok(service.families.iter().copied().filter_map(of).collect());
        }
        let mut losers = self.displaced.iter().chain(&self.refused);
        Err(match losers.find(|(loser, _)| loser.id() == workload.id()) {
            Some((_, cause)) => cause.clone(),
            None => Cause::new(
                Reason::TooManyServices,
                format!("At most {MAX_SERVICES} Services can name one claim. Name another."),
            ),
        })
    }

    pub fn pod(&self) -> Option<&'a PodView> {
        self.attached.iter().find_map(|workload| match workload {
            Workload::Pod(_, pod) => Some(*pod),
            _ => None,
        })
    }

    pub fn identity(&self) -> Option<&'a IdentityView> {
        self.attached.iter().find_map(|workload| match workload {
            Workload::Identity(identity) => Some(*identity),
            _ => None,
        })
    }
}

pub fn resolve<'a>(cache: &'a Cache, claim: &PublicIPClaim) -> Attachments<'a> {
    let mut result = Attachments { addresses: bind::addresses(cache, claim), ..Default::default() };
    let identities = cache.workloads.identities_by_claim.get(&Key::of(&claim.metadata));
    let all = (contenders::services(cache, claim).map(Workload::Service))
        .chain(contenders::pod(cache, claim))
        .chain(identities.map(|key| Workload::Identity(&cache.workloads.identities[key])));
    // Workloads that already have the claim go first, so a newcomer is the one to pass the port
    // limit.
    let mut all = Vec::from_iter(all);
    all.sort_by_key(|workload| recorded(claim, *workload).is_none());
    let is_ours =
        cache.inventory.foreign_class(&result.addresses).is_none() && !result.addresses.is_empty();
    let (mut candidates, mut ports) = (Vec::new(), 0);
    for workload in all {
        let service = workload.service().filter(|_| is_ours);
        let fits = service.map_or(Ok(()), |service| sizes::check(cache, service, &mut ports));
        match fits.and_then(|()| eligibility::check(cache, claim, &result.addresses, workload)) {
            Ok(()) => candidates.push(workload),
            Err(cause) => result.refused.push((workload, cause)),
        }
    }
    rank(cache, claim, &result.addresses, &mut candidates);
    for workload in candidates {
        match result.attached.iter().find_map(|winner| clash(claim, *winner, workload)) {
            Some(cause) => result.displaced.push((workload, cause)),
            None => result.attached.push(workload),
        }
    }
    result.attached.sort_by_key(|workload| workload.id());
    result
}

/// Sorts the candidates: the `activeTarget` first, then those that have the claim, then the oldest.
fn rank(cache: &Cache, claim: &PublicIPClaim, addresses: &[IpAddr], candidates: &mut [Workload]) {
    if candidates.len() < 2 {
        return;
    }
    let can_serve = |workload: Workload| {
        workload.service().is_none_or(|service| {
            families(addresses, service).all(|family| endpoints::can_serve(cache, service, family))
        })
    };
    // A cutover to a Service without ready endpoints waits, if the present workload still serves.
    let interrupts = |target: Workload| {
        let in_the_way = |other: Workload| {
            recorded(claim, other).is_some() && clash(claim, other, target).is_some()
        };
        recorded(claim, target).is_none()
            && !can_serve(target)
            && candidates.iter().any(|other| in_the_way(*other) && can_serve(*other))
    };
    let target = candidates.iter().find(|each| each.is_target_of(claim) && !interrupts(**each));
    let target = target.map(|target| target.id());
    candidates.sort_by_cached_key(|workload| {
        let had = recorded(claim, *workload);
        let had_ports: BTreeSet<_> = had.iter().flat_map(|had| &had.ports).collect();
        let added_ports = workload.ports().any(|port| !had_ports.contains(&port.to_string()));
        (Some(workload.id()) != target, had.is_none(), added_ports, workload.created())
    });
}

/// Returns why `loser` cannot share the claim with `winner`, or `None` if it can.
fn clash(claim: &PublicIPClaim, winner: Workload, loser: Workload) -> Option<Cause> {
    use Workload::{Identity, Pod, Service};
    let name = claim.metadata.name.as_deref()?;
    let in_use = |other_way: &str| {
        let fix = format!("To cut over, set the claim's spec.activeTarget to {loser}.");
        Cause::new(Reason::ClaimInUse, format!("{winner} has claim {name}. {fix}{other_way}"))
    };
    let cause = match (winner, loser) {
        (Pod(..), _) | (_, Pod(..)) | (Identity(_), Identity(_)) => in_use(""),
        _ if claim.spec.sharing == Sharing::Exclusive => {
            in_use(" To use both, set its spec.sharing to Shared.")
        }
        (Service(winning), Service(losing)) => {
            let mut both = [&winning.ports, &losing.ports];
            both.sort_by_key(|ports| ports.len());
            let port = both[0].keys().find(|port| both[1].contains_key(port))?;
            Cause::new(
                Reason::PortInUse,
                format!("{winner} has port {port} of claim {name}. Use another."),
            )
        }
        (service @ Service(_), identity) | (identity, service) => {
            let port = service.ports().find(|port| blocks::PORTS.contains(&port.number))?;
            let message = format!(
                "{service} has port {port}, and {identity} needs the ports of claim {name} from \
                 {} up. Use a lower port, or another claim.",
                blocks::PORTS.start()
            );
            Cause::new(Reason::PortReserved, message)
        }
    };
    let waits =
        format!("{winner} keeps claim {name} until every port of {loser} has a ready endpoint.");
    Some(if loser.is_target_of(claim) { Cause::new(Reason::CutoverPending, waits) } else { cause })
}
