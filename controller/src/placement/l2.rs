//! Plans which node answers ARP or NDP for an address, and on which links.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::Reason;
use lodestone_failover::succession;
use lodestone_proto::agent as proto;

use super::context::Context;
use super::elected::Elected;
use super::election::{self, Election};
use super::plan::Serving;
use crate::cache::{Cache, Verdict};
use crate::cause::Cause;

/// Runs the election into `plan`, and returns what agents are told. That is the last election
/// recorded in the PublicIP's status, which may be older.
pub fn plan(
    context: &Context,
    plan: &mut Serving,
    serving: &BTreeSet<&String>,
    preferred: &BTreeSet<&String>,
) -> proto::L2 {
    let Context { cache, fleet, placements, ip, public_ip, revision, .. } = *context;
    let old_plan = placements.plans.get(&ip);
    let old = old_plan.and_then(|plan| plan.serving.as_ref());
    let old_l2 = old_plan.and_then(|plan| plan.address.l2.as_ref());
    let class = &public_ip.spec.class_name;
    let parameters =
        cache.inventory.classes.get(class).and_then(|class| class.spec.parameters.l2.as_ref());
    let named = parameters.map_or(&[][..], |l2| &l2.interfaces);
    let mut gateways = cache.inventory.pools.get(class).into_iter().flat_map(|pool| &pool.gateways);
    let gateway = gateways.find(|gateway| gateway.is_ipv4() == ip.is_ipv4());
    let recorded = Elected::recorded(public_ip);
    let l2 = proto::L2 {
        interfaces: interfaces(context, named, old_l2),
        gateway: gateway.map(IpAddr::to_string).unwrap_or_default(),
        tunnel: parameters.is_some_and(|l2| l2.tunnel),
        ..recorded.as_ref().map(Elected::for_agents).unwrap_or_default()
    };
    let same_links = old_l2.is_some_and(|old| old.interfaces == l2.interfaces);
    plan.staged = old.filter(|_| same_links).map_or(revision, |old| old.staged);
    plan.listed = old.filter(|_| old_l2 == Some(&l2)).map_or(revision, |old| old.listed);

    // Nodes take over by the recorded list of standbys, not by one that is yet to be written.
    let succeeded = recorded.clone().map(|elected| elected.succeeded(cache));
    let pending = old.map_or(recorded.clone(), |old| old.elected.clone());
    let is_changed =
        |successor: &&Elected| pending.as_ref().is_some_and(|p| p.holder != successor.holder);
    let change = recorded.as_ref().zip(succeeded.as_ref().filter(is_changed));
    plan.takeover = change.filter(|(lost, successor)| lost.holder != successor.holder).map(
        |(lost, successor)| {
            let (incarnation, lost, successor) =
                (lost.failover.holder_life, &lost.holder, &successor.holder);
            let message = format!(
                "Node {successor} took over {ip} when node {lost} was lost, in its life {incarnation}."
            );
            Cause::new(Reason::TakenOver, message)
        },
    );
    let incumbent =
        if succeeded == recorded { pending.map(|p| p.succeeded(cache)) } else { succeeded };
    let staged = plan.staged;
    plan.needs_a_check = incumbent.is_none() && !plan.is_switching;
    (plan.elected, plan.awaited) = Election {
        cache,
        fleet,
        placements,
        ip,
        class,
        interfaces: named,
        serving,
        preferred,
        staged,
    }
    .run(incumbent);
    if plan.needs_a_check && cache.conflicts.verdict(ip) != Verdict::Unused {
        plan.elected = None;
    }
    l2
}

/// The names of the links to answer on, from the class. If an edit of the class names no link that
/// the holder has the datapath on, the holder's present link is added, so that it answers until the
/// address has moved.
fn interfaces(context: &Context, named: &[String], old: Option<&proto::L2>) -> Vec<String> {
    let present = context.public_ip.holder().filter(|_| !named.is_empty()).and_then(|holder| {
        let options = [named, old.map_or(&[], |old| &old.interfaces), &[]].into_iter();
        options
            .filter_map(|names| election::link(context.cache, holder, context.ip, names))
            .find(|link| link.is_hooked())
    });
    let extra = present.map(|link| &link.reported.name).filter(|name| !named.contains(name));
    named.iter().chain(extra).cloned().collect()
}

/// The node that answers for the address under `l2`, as far as the controller knows.
pub fn attracting<'a>(cache: &Cache, l2: Option<&'a proto::L2>) -> Option<&'a str> {
    succession::holder(l2?, |node| cache.nodes.incarnation(node))
}
