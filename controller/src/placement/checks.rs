//! Decides which addresses are probed for another host, by which node, and what its reports mean.
//!
//! An address is checked before it is handed out, before it is announced, and for as long as
//! another host has it. The node that attracts an address watches it without being asked.

use std::net::IpAddr;

use lodestone_api::PublicIP;
use lodestone_proto::agent as proto;

use super::election;
use super::index::Placements;
use crate::cache::{Cache, Check, Verdict};
use crate::fleet::Fleet;
use crate::view::ClaimExt;

/// Returns the check that `ip` needs now, if any. A new request goes to agents in `revision`.
pub fn plan(
    cache: &Cache,
    fleet: &Fleet,
    placements: &Placements,
    ip: IpAddr,
    revision: u64,
) -> Option<Check> {
    if !is_wanted(cache, placements, ip) {
        return None;
    }
    let unasked = |verdict| Some(Check::new(None, verdict));
    let Some(class) = l2_class(cache, ip) else { return unasked(Verdict::Unused) };
    let l2 = cache.inventory.classes[class].spec.parameters.l2.as_ref();
    let link = |node: &str| {
        let is_selected =
            cache.inventory.pools[class].nodes.matches(&cache.nodes.objects.get(node)?.labels);
        let link = election::link(cache, node, ip, l2.map_or(&[], |l2| &l2.interfaces));
        Some(&link.filter(|_| is_selected)?.reported.name)
    };

    let old = cache.conflicts.checks.get(&ip).filter(|check| !check.is_outdated);
    let old = old.and_then(|check| check.request.as_ref());
    let still_holds =
        |old: &&proto::Check| fleet.answers(cache, &old.node) && link(&old.node) == Some(&old.link);
    if let Some(request) = old.filter(still_holds) {
        let verdict = match fleet.rival(&request.node, ip) {
            _ if !fleet.has_checked(&request.node, request.revision) => Verdict::Pending,
            Some(_) => Verdict::Used,
            None => Verdict::Unused,
        };
        return Some(Check::new(Some(request.clone()), verdict));
    }

    let holder = cache.inventory.public_ips.get(&ip).and_then(PublicIP::holder);
    let able = || {
        let nodes = holder.into_iter().chain(cache.nodes.links.keys());
        nodes.filter_map(|node| Some((node, link(node)?)))
    };
    if let Some((node, link)) = able().find(|(node, _)| fleet.answers(cache, node)) {
        let (ip, node, link) = (ip.to_string(), node.clone(), link.clone());
        let request = Some(proto::Check { ip, node, link, revision });
        Some(Check::new(request, Verdict::Pending))
    } else if able().next().is_none() {
        unasked(Verdict::Unused)
    } else if able().all(|(node, _)| fleet.is_overdue(node)) {
        unasked(Verdict::NoAgent)
    } else {
        unasked(Verdict::Pending)
    }
}

fn is_wanted(cache: &Cache, placements: &Placements, ip: IpAddr) -> bool {
    let mut claims = cache.inventory.claims_by_address.get(&ip);
    let serving = placements.plans.get(&ip).and_then(|plan| plan.serving.as_ref());
    claims.any(|key| cache.inventory.claims[key].chosen().any(|chosen| chosen == ip))
        || serving.is_some_and(|serving| serving.needs_a_check)
        || cache.conflicts.rivals.contains_key(&ip)
}

/// The address's class, if Lodestone's own agents answer ARP or NDP for it.
fn l2_class(cache: &Cache, ip: IpAddr) -> Option<&String> {
    let name = match cache.inventory.public_ips.get(&ip) {
        Some(public_ip) => &public_ip.spec.class_name,
        None => cache.inventory.pools.iter().find(|(_, pool)| pool.usable.contains(ip))?.0,
    };
    let class = cache.inventory.classes.get(name)?;
    let parameters = &class.spec.parameters;
    (class.is_ours() && (parameters.l2.is_some() || parameters.bgp.is_none())).then_some(name)
}
