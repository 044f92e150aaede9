//! Reconciles a class: protects it with a finalizer, and writes its usage and conditions.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::address::IpFamily;
use lodestone_api::condition::{OVERLAPPING, READY};
use lodestone_api::{PublicIP, PublicIPClass, PublicIPClassStatus, Reason, Usage};

use super::conditions::Conditions;
use super::decision::Decision;
use crate::cache::Cache;
use crate::cause::{Cause, list};
use crate::collections::AddressSet;
use crate::ipam::{allocate, classes, reclaim};
use crate::object::{Kind, MetaExt};
use crate::write::Write;

const MAX_SKIPPED_EVENTS: usize = 16;
const MAX_RECENTLY_FREED: usize = 1024;

pub fn decide(cache: &Cache, name: &str, now: Timestamp) -> Decision {
    let Some(class) = cache.inventory.classes.get(name) else { return Decision::default() };
    let (meta, pool) = (&class.metadata, &cache.inventory.pools[name]);
    let members = cache
        .inventory
        .addresses_by_class
        .get(name)
        .map(|ip| (*ip, &cache.inventory.public_ips[ip]));
    let members: Vec<_> = members.collect();
    if meta.is_terminating() && members.is_empty() {
        return Write::unprotect(Kind::Class, meta).into();
    }

    let provisioner = cache.inventory.provisioners.get(name);
    if provisioner.is_none() && !class.is_ours() {
        return Write::protect(Kind::Class, meta).into();
    }

    let ready = classes::check_open(cache, name).and_then(|()| {
        let mut outside = pool.ranges.clone();
        outside.subtract(&cache.networks.cluster_ranges);
        if outside == AddressSet::default() && pool.ranges != outside {
            let message = "All its ranges are in the cluster's own networks. Give it others.";
            return Err(Cause::new(Reason::ClusterNetwork, message));
        }
        Ok(Cause::new(Reason::Open, "It hands out addresses."))
    });
    let overlapping = match pool.overlaps.as_slice() {
        _ if pool.ranges.overlaps(&cache.networks.cluster_ranges) => Ok(Cause::new(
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
    let usage = |family| covered.has_family(family).then(|| usage(cache, name, &members, family));
    let status = PublicIPClassStatus {
        cidrs: covered.cidrs(),
        backend_cidrs: (provisioner.and_then(|provisioner| provisioner.cidrs.clone()))
            .or_else(|| Some(class.status.as_ref()?.backend_cidrs.clone()))
            .unwrap_or_default(),
        ipv4: usage(IpFamily::IPv4),
        ipv6: usage(IpFamily::IPv6),
        recently_freed: next_freed(cache, class, &members).iter().map(IpAddr::to_string).collect(),
        conditions: vec![
            conditions.make(READY, &ready),
            conditions.make(OVERLAPPING, &overlapping),
        ],
    };
    let rival_default = classes::default(cache)
        .err()
        .filter(|_| classes::is_default(class) && !meta.is_terminating());
    let skipped = allocate::skipped(cache, name).take(MAX_SKIPPED_EVENTS).map(|ip| {
        let message = format!(
            "It skips {ip}, as another host, with the MAC {}, answers for it. Add the address to \
             parameters.exclude.",
            cache.conflicts.rivals[&ip]
        );
        Cause::new(Reason::Conflict, message)
    });
    let warnings = [ready.err(), overlapping.ok(), rival_default].into_iter().flatten();
    Decision {
        write: Write::protect(Kind::Class, meta)
            .or_else(|| Write::status(Kind::Class, meta, class.status.as_ref(), &status)),
        warnings: warnings.chain(skipped).collect(),
        hint: None,
    }
}

fn usage(cache: &Cache, class: &str, members: &[(IpAddr, &PublicIP)], family: IpFamily) -> Usage {
    let mut usage = Usage::default();
    let mut free =
        cache.inventory.pools[class].usable.count_without(&cache.inventory.taken, family);
    let mut total = free;
    free -=
        allocate::skipped(cache, class).filter(|ip| IpFamily::of(*ip) == family).count() as u128;
    for (ip, public_ip) in members.iter().filter(|(ip, _)| IpFamily::of(*ip) == family) {
        total += 1;
        match &public_ip.spec.claim_ref {
            None => free += u128::from(allocate::is_free(cache, class, *ip)),
            Some(claim) if claim.uid.is_none() => usage.reserved += 1,
            Some(_) if cache.inventory.claim_of(public_ip).is_some() => usage.bound += 1,
            Some(_) => usage.released += 1,
        }
    }
    Usage { total: total.to_string(), free: free.to_string(), ..usage }
}

/// The next value of `status.recentlyFreed`, which adds the PublicIPs that are being deleted. Each
/// keeps its finalizer until it is listed, so a crash cannot lose an entry.
fn next_freed(
    cache: &Cache,
    class: &PublicIPClass,
    members: &[(IpAddr, &PublicIP)],
) -> Vec<IpAddr> {
    let is_leaving = |public_ip: &PublicIP| public_ip.metadata.is_terminating();
    let (mut leaving, mut gone): (Vec<_>, Vec<_>) = classes::recently_freed(class)
        .filter(|ip| cache.inventory.public_ips.get(ip).is_none_or(is_leaving))
        .partition(|ip| cache.inventory.public_ips.contains_key(ip));
    let listed: BTreeSet<_> = leaving.iter().copied().collect();
    let new = members.iter().filter(|(ip, public_ip)| {
        !listed.contains(ip) && reclaim::is_leaving(cache, *ip, public_ip)
    });
    leaving.extend(new.map(|(ip, _)| *ip).take(MAX_RECENTLY_FREED.saturating_sub(listed.len())));
    gone.drain(..(gone.len() + leaving.len()).saturating_sub(MAX_RECENTLY_FREED).min(gone.len()));
    gone.append(&mut leaving);
    gone
}
