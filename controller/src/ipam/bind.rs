//! Binds a claim, in three steps. A crash after any of them is safe.
//!
//! 1. Put the chosen names in the claim's `status.allocating`, which tenants cannot write. A node
//!    then checks that no other host has them.
//! 2. Create or take each PublicIP with the claim's UID. Only one writer can succeed.
//! 3. Put the names in the claim's spec, from which the schema lets no one remove them.
//!
//! An address is reported and served only after step 3.

use std::net::IpAddr;

use lodestone_api::address::{IpFamily, from_object_name, object_name};
use lodestone_api::{
    ClaimRef, FINALIZER, PublicIP, PublicIPClaim, PublicIPSpec, Reason, ReclaimPolicy,
};

use super::index::AllocationIndex;
use super::{allocate, classes, limits};
use crate::audit;
use crate::cache::{Cache, Verdict};
use crate::cause::Cause;
use crate::object::{Key, Kind, MetaExt};
use crate::provisioning::provisioner;
use crate::view::{ClaimExt, PublicIPExt};
use crate::write::{Absence, Role, Write};

/// On a PublicIP that the controller created: the UID of the claim that it was created for.
pub const ALLOCATED_FOR: &str = "network.cozystack.io/allocated-for";
/// On a PublicIP whose reclaim policy is `Delete` only because its claim is automatic.
pub const AUTO_CLAIMED: &str = "network.cozystack.io/auto-claimed";

/// The addresses that are bound to the claim and named in its spec. A `Dual` claim that lacks one
/// family, because it was widened, partly restored or partly lost, can still use the other.
pub fn addresses(cache: &Cache, claim: &PublicIPClaim) -> Vec<IpAddr> {
    let mut held: Vec<_> = claim.named().filter(|ip| holds(cache, claim, *ip)).collect();
    held.sort();
    held
}

/// The names of the PublicIPs that the claim was bound to and no longer is.
pub fn lost(cache: &Cache, claim: &PublicIPClaim) -> Vec<String> {
    claim
        .named()
        .filter(|ip| claim.had(*ip) && !holds(cache, claim, *ip))
        .map(object_name)
        .collect()
}

fn holds(cache: &Cache, claim: &PublicIPClaim, ip: IpAddr) -> bool {
    cache.inventory.public_ips.get(&ip).is_some_and(|public_ip| claim.holds(public_ip))
}

pub enum Step {
    Write(Write),
    /// A chosen address is being checked for another host.
    Wait,
    /// No node can make that check. The claim keeps its choice until one can.
    Stalled(Cause),
    Done,
}

impl From<Option<Write>> for Step {
    fn from(write: Option<Write>) -> Self {
        write.map_or(Self::Done, Self::Write)
    }
}

/// Returns the next step, or the reason why the claim cannot be bound.
pub fn step(
    cache: &Cache,
    allocations: &AllocationIndex,
    claim: &PublicIPClaim,
) -> Result<Step, Cause> {
    let families = claim.spec.family.members();
    if addresses(cache, claim).len() == families.len() && claim.spec.class_name.is_some() {
        return Ok(Step::Done);
    }
    check_claim(cache, claim)?;
    let own: Vec<_> = families.iter().map(|family| own(cache, claim, *family)).collect();
    // A restored claim gets each of its PublicIPs back at once, even if the other family's is
    // missing.
    let named = own.iter().flatten().filter(|ip| claim.named().any(|named| named == **ip));
    let mut named = named.map(|ip| &cache.inventory.public_ips[ip]);
    if let Some(restored) = named.find(|named| named.binding().is_some() && !claim.holds(named)) {
        return Ok(Step::Write(take(claim, restored)));
    }
    let class = class_name(cache, claim, &own)?;
    provisioner::check(cache, class)?;

    let mut wanted = Vec::new();
    let mut chosen = Vec::new();
    for (family, own) in families.iter().zip(&own) {
        let ip = match own {
            Some(ip) => *ip,
            None => *chosen.push_mut(choose(cache, allocations, claim, class, *family)?),
        };
        wanted.push(ip);
    }
    if chosen.iter().any(|ip| claim.chosen().all(|recorded| recorded != *ip)) {
        return Ok(record_choice(claim, &chosen).into());
    }
    match chosen.iter().map(|ip| cache.conflicts.verdict(*ip)).find(|one| *one != Verdict::Unused) {
        Some(Verdict::NoAgent) => {
            let message = "It waits for an agent to check that no other host has its address. \
                           Check that the lodestone-agent pods run.";
            return Ok(Step::Stalled(Cause::new(Reason::WaitingForAgents, message)));
        }
        Some(_) => return Ok(Step::Wait),
        None => {}
    }
    // A new class may not have its finalizer yet, and could be deleted from under the address.
    let unprotected =
        cache.inventory.classes.get(class).and_then(|c| Write::protect(Kind::Class, &c.metadata));
    if unprotected.is_some() {
        return Ok(unprotected.into());
    }
    Ok(Step::Write(match wanted.iter().find(|ip| !holds(cache, claim, **ip)) {
        Some(ip) => match cache.inventory.public_ips.get(ip) {
            Some(public_ip) => take(claim, public_ip),
            None => create(cache, claim, class, *ip),
        },
        None => complete(claim, class, &wanted),
    }))
}

fn check_claim(cache: &Cache, claim: &PublicIPClaim) -> Result<(), Cause> {
    if let Some(name) = claim.spec.public_ip_names.iter().find(|n| from_object_name(n).is_none()) {
        let message = format!(
            "{name} is not the name of a PublicIP. Create the claim again with a name such as \
             pip-203-0-113-130 or pip-2001-db8--7."
        );
        return Err(Cause::new(Reason::InvalidName, message));
    }
    // After a restore the Service has a new UID, so the garbage collector will delete this claim.
    // It must not bind, or its address would be released with it.
    if let Some(owner) = claim.auto_owner() {
        let service = cache.workloads.services.get(&Key::of(&claim.metadata).sibling(&owner.name));
        if service.is_none_or(|service| service.metadata.uid.as_ref() != Some(&owner.uid)) {
            let message = "Its Service is gone. Remove metadata.ownerReferences to keep the claim.";
            return Err(Cause::new(Reason::OwnerGone, message));
        }
    }
    Ok(())
}

fn named(claim: &PublicIPClaim, family: IpFamily) -> Option<IpAddr> {
    claim.named().find(|ip| IpFamily::of(*ip) == family)
}

/// Finds the PublicIP of `family` that the claim has, or that is reserved or restored for it. An
/// admin chose that address, so the class's rules do not apply to it.
fn own(cache: &Cache, claim: &PublicIPClaim, family: IpFamily) -> Option<IpAddr> {
    let awaits_claim = |ip, public_ip: &PublicIP| {
        let Some(claim_ref) = &public_ip.spec.claim_ref else { return false };
        let restored = public_ip.binding().is_some() && !public_ip.was_seen_bound();
        let reserved = claim_ref.uid.is_none() || claim_ref.reserved;
        let usable =
            !public_ip.metadata.is_terminating() && !cache.networks.infrastructure.contains(ip);
        (restored || reserved) && usable
    };
    (cache.inventory.referring_to(&Key::of(&claim.metadata)))
        .filter(|(ip, _)| {
            IpFamily::of(*ip) == family && named(claim, family).is_none_or(|n| n == *ip)
        })
        .filter(|(ip, public_ip)| claim.holds(public_ip) || awaits_claim(*ip, public_ip))
        .min_by_key(|(_, public_ip)| !claim.holds(public_ip))
        .map(|(ip, _)| ip)
}

fn class_name<'a>(
    cache: &'a Cache,
    claim: &'a PublicIPClaim,
    own: &[Option<IpAddr>],
) -> Result<&'a String, Cause> {
    let mut class = claim.spec.class_name.as_ref();
    for ip in own.iter().flatten().copied().chain(claim.named()) {
        let Some(public_ip) = cache.inventory.public_ips.get(&ip) else {
            let message = format!(
                "PublicIP {} does not exist. The claim waits for an admin to create or restore it.",
                object_name(ip)
            );
            return Err(Cause::new(Reason::WaitingForPublicIP, message));
        };
        let (wanted, actual) =
            (*class.get_or_insert(&public_ip.spec.class_name), &public_ip.spec.class_name);
        if wanted != actual {
            let message = format!(
                "PublicIP {} is of class {actual}, not {wanted}. Create the claim again with that \
                 className.",
                object_name(ip)
            );
            return Err(Cause::new(Reason::ClassMismatch, message));
        }
    }
    class.map_or_else(|| classes::default(cache), Ok)
}

fn choose(
    cache: &Cache,
    allocations: &AllocationIndex,
    claim: &PublicIPClaim,
    class: &str,
    family: IpFamily,
) -> Result<IpAddr, Cause> {
    classes::check_open(cache, class)?;
    if !cache.inventory.may_claim(&Key::of(&claim.metadata).namespace, class) {
        let message = format!(
            "The namespaceSelector of class {class} leaves out this namespace. Name another class, \
             or ask an admin for access."
        );
        return Err(Cause::new(Reason::NamespaceNotAllowed, message));
    }
    let named = named(claim, family);
    let stands = |ip: &IpAddr| {
        IpFamily::of(*ip) == family
            && named.is_none_or(|named| named == *ip)
            && allocate::is_free(cache, class, *ip)
    };
    if let Some(ip) = claim.chosen().find(stands) {
        return Ok(ip);
    }
    if let Some(ip) = named {
        let comes_first = |other: &PublicIPClaim| {
            other.chosen().any(|chosen| chosen == ip) || other.had(ip) && !claim.had(ip)
        };
        if !stands(&ip) || allocate::rivals(cache, claim, ip).any(comes_first) {
            let message = format!(
                "PublicIP {} is not available. Ask an admin to reserve it for this claim.",
                object_name(ip)
            );
            return Err(Cause::new(Reason::PublicIPUnavailable, message));
        }
    }
    limits::check(cache, allocations, claim, class, family)?;
    named.map_or_else(|| allocate::choose(cache, allocations, claim, class, family), Ok)
}

fn record_choice(claim: &PublicIPClaim, chosen: &[IpAddr]) -> Option<Write> {
    let mut status = claim.status.clone().unwrap_or_default();
    status.allocating = chosen.iter().copied().map(object_name).collect();
    let write = Write::status(Kind::Claim, &claim.metadata, claim.status.as_ref(), &status)?;
    Some(Write { role: Role::Allocation, ..write })
}

fn claim_ref(claim: &PublicIPClaim, reserved: bool) -> Option<ClaimRef> {
    let Key { namespace, name } = Key::of(&claim.metadata);
    Some(ClaimRef { namespace, name, uid: claim.metadata.uid.clone(), reserved, released_at: None })
}

fn create(cache: &Cache, claim: &PublicIPClaim, class: &str, ip: IpAddr) -> Write {
    let mut public_ip = PublicIP::new(
        &object_name(ip),
        PublicIPSpec {
            class_name: class.into(),
            address: ip.to_string(),
            reclaim_policy: cache.inventory.classes[class].spec.reclaim_policy,
            claim_ref: claim_ref(claim, false),
            ..PublicIPSpec::default()
        },
    );
    public_ip.metadata.finalizers = Some(vec![FINALIZER.into()]);
    let annotations = public_ip.metadata.annotations.get_or_insert_default();
    annotations.insert(ALLOCATED_FOR.into(), claim.metadata.uid.clone().unwrap_or_default());
    if claim.auto_owner().is_some() {
        annotations.insert(AUTO_CLAIMED.into(), "true".into());
        public_ip.spec.reclaim_policy = ReclaimPolicy::Delete;
    }
    Write::create(Kind::PublicIP, &public_ip).recording([audit::record("bind", &public_ip.spec)])
}

fn take(claim: &PublicIPClaim, public_ip: &PublicIP) -> Write {
    let old = public_ip.spec.claim_ref.as_ref();
    let reserved = old.is_some_and(|old| old.uid.is_none() || old.reserved);
    let write = Write::edit(Kind::PublicIP, public_ip, |new| {
        new.spec.claim_ref = claim_ref(claim, reserved);
        if !public_ip.metadata.is_protected() {
            new.metadata.finalizers.get_or_insert_default().push(FINALIZER.into());
        }
    });
    let bound = PublicIPSpec { claim_ref: claim_ref(claim, reserved), ..public_ip.spec.clone() };
    write.provided(old.and_then(Absence::of_claim)).recording([audit::record("bind", &bound)])
}

fn complete(claim: &PublicIPClaim, class: &str, addresses: &[IpAddr]) -> Write {
    Write::edit(Kind::Claim, claim, |new| {
        new.spec.class_name = Some(class.into());
        let unnamed = addresses.iter().filter(|ip| claim.named().all(|named| named != **ip));
        new.spec.public_ip_names.extend(unnamed.copied().map(object_name));
    })
}
