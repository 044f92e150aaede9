//! Whether a class can hand out addresses, and what it reports.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::Reason;
use lodestone_api::address::IpFamily;
use lodestone_api::condition::{OVERLAPPING, READY};
use lodestone_api::{
    DEFAULT_CLASS_ANNOTATION, PublicIP, PublicIPClass, PublicIPClassStatus, Usage,
};

use super::{Cause, Conditions, Decision, allocate, backend, list};
use crate::index::{AddressSet, Index};
use crate::object::{Kind, MetaExt};
use crate::write::Write;

const MAX_RECENTLY_FREED: usize = 1024;

pub fn is_default(class: &PublicIPClass) -> bool {
    let value = class.metadata.annotation(DEFAULT_CLASS_ANNOTATION);
    value.is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

/// Two defaults are refused, not ranked: an address from the wrong class is there to stay.
pub fn default(index: &Index) -> Result<&String, Cause> {
    let classes = index.classes.iter();
    let defaults =
        classes.filter(|(_, class)| is_default(class) && !class.metadata.is_terminating());
    match defaults.map(|(name, _)| name).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] => Err(Cause::new(
            Reason::NoDefaultClass,
            format!(
                "No class is the default. Set spec.className, or ask an admin to annotate a class \
                 with {DEFAULT_CLASS_ANNOTATION}=true."
            ),
        )),
        ref several => Err(Cause::new(
            Reason::SeveralDefaultClasses,
            format!(
                "Classes {} are all the default. Set spec.className, or ask an admin to keep one.",
                list(several)
            ),
        )),
    }
}

pub fn check_open(index: &Index, name: &str) -> Result<(), Cause> {
    let refuse = |reason, text: &str| Err(Cause::new(reason, format!("Class {name} {text}")));
    let Some(class) = index.classes.get(name) else {
        return refuse(
            Reason::ClassNotFound,
            "does not exist. Ask an admin to create it, or name another.",
        );
    };
    backend::check(index, name)?;
    if class.metadata.is_terminating() {
        refuse(Reason::ClassTerminating, "is being deleted, and goes with its last PublicIP.")
    } else if let Some(error) = &index.pools[name].error {
        refuse(Reason::InvalidClass, &format!("hands out nothing until an admin fixes {error}."))
    } else if index.settings.paused {
        refuse(
            Reason::Paused,
            "hands out nothing until an admin unsets the chart's pauseAllocation.",
        )
    } else if class.spec.paused {
        refuse(Reason::Paused, "hands out nothing until an admin unsets its spec.paused.")
    } else if index.links.is_empty() && class.is_ours() {
        refuse(
            Reason::WaitingForAgents,
            "waits for an agent to report which addresses the network itself uses. Check that the \
             lodestone-agent pods run.",
        )
    } else {
        Ok(())
    }
}

pub fn recently_freed(class: &PublicIPClass) -> impl Iterator<Item = IpAddr> {
    class.status.iter().flat_map(|status| &status.recently_freed).flat_map(|ip| ip.parse())
}

pub fn decide(index: &Index, name: &str, now: Timestamp) -> Decision {
    let Some(class) = index.classes.get(name) else { return Decision::default() };
    let (meta, pool) = (&class.metadata, &index.pools[name]);
    let members = index.addresses_by_class.get(name).map(|ip| (*ip, &index.public_ips[ip]));
    let members: Vec<_> = members.collect();
    if meta.is_terminating() && members.is_empty() {
        return Write::unprotect(Kind::Class, meta).into();
    }

    let backend = index.backends.get(name);
    if backend.is_none() && !class.is_ours() {
        return Write::protect(Kind::Class, meta).into();
    }

    let ready = check_open(index, name).and_then(|()| {
        let mut outside = pool.ranges.clone();
        outside.subtract(index.cluster_ranges());
        if outside == AddressSet::default() && pool.ranges != outside {
            let message = "All its ranges are in the cluster's own networks. Give it others.";
            return Err(Cause::new(Reason::ClusterNetwork, message));
        }
        Ok(Cause::new(Reason::Open, "It hands out addresses."))
    });
    let overlapping = match pool.overlaps.as_slice() {
        _ if pool.ranges.overlaps(index.cluster_ranges()) => Ok(Cause::new(
            Reason::ClusterNetwork,
            "Part of its ranges is in the cluster's own networks of pods and Services, or in the \
             chart's internalNetworks, and is never handed out. Remove that part from the class.",
        )),
        [] => Err(Cause::new(Reason::Disjoint, "No older class has any of its ranges.")),
        older => Ok(Cause::new(
            Reason::Overlapping,
            format!(
                "Part of its ranges belongs to the older class {}, which alone hands that part \
                 out. Remove it from one of them.",
                list(older)
            ),
        )),
    };
    let conditions = Conditions {
        old: class.status.as_ref().map_or(&[], |status| &status.conditions),
        generation: meta.generation,
        now,
    };
    let mut covered = pool.ranges.clone();
    members.iter().for_each(|(ip, _)| covered.set(*ip, true));
    let usage = |family| covered.has_family(family).then(|| usage(index, name, &members, family));
    let status = PublicIPClassStatus {
        cidrs: covered.cidrs(),
        backend_cidrs: (backend.and_then(|backend| backend.cidrs.clone()))
            .or_else(|| Some(class.status.as_ref()?.backend_cidrs.clone()))
            .unwrap_or_default(),
        ipv4: usage(IpFamily::IPv4),
        ipv6: usage(IpFamily::IPv6),
        recently_freed: next_freed(index, class, &members).iter().map(IpAddr::to_string).collect(),
        conditions: vec![
            conditions.make(READY, &ready),
            conditions.make(OVERLAPPING, &overlapping),
        ],
    };
    let rival_default =
        default(index).err().filter(|_| is_default(class) && !meta.is_terminating());
    Decision {
        write: Write::protect(Kind::Class, meta)
            .or_else(|| Write::status(Kind::Class, meta, class.status.as_ref(), &status)),
        warnings: [ready.err(), overlapping.ok(), rival_default].into_iter().flatten().collect(),
        hint: None,
    }
}

fn usage(index: &Index, class: &str, members: &[(IpAddr, &PublicIP)], family: IpFamily) -> Usage {
    let mut usage = Usage::default();
    let mut free = index.pools[class].usable.count_without(&index.taken, family);
    let mut total = free;
    for (ip, public_ip) in members.iter().filter(|(ip, _)| IpFamily::of(*ip) == family) {
        total += 1;
        match &public_ip.spec.claim_ref {
            None => free += u128::from(allocate::is_free(index, class, *ip)),
            Some(claim) if claim.uid.is_none() => usage.reserved += 1,
            Some(_) if index.claim_of(public_ip).is_some() => usage.bound += 1,
            Some(_) => usage.released += 1,
        }
    }
    Usage { total: total.to_string(), free: free.to_string(), ..usage }
}

/// Adds the PublicIPs that are on their way out. Each waits for that, so a crash forgets none.
fn next_freed(
    index: &Index,
    class: &PublicIPClass,
    members: &[(IpAddr, &PublicIP)],
) -> Vec<IpAddr> {
    let is_leaving = |public_ip: &PublicIP| public_ip.metadata.is_terminating();
    let (mut leaving, mut gone): (Vec<_>, Vec<_>) = recently_freed(class)
        .filter(|ip| index.public_ips.get(ip).is_none_or(is_leaving))
        .partition(|ip| index.public_ips.contains_key(ip));
    let listed: BTreeSet<_> = leaving.iter().copied().collect();
    let new = members.iter().filter(|(ip, public_ip)| {
        !listed.contains(ip) && super::public_ip::is_leaving(index, *ip, public_ip)
    });
    leaving.extend(new.map(|(ip, _)| *ip).take(MAX_RECENTLY_FREED.saturating_sub(listed.len())));
    gone.drain(..(gone.len() + leaving.len()).saturating_sub(MAX_RECENTLY_FREED).min(gone.len()));
    gone.append(&mut leaving);
    gone
}
