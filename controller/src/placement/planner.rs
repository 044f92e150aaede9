//! Plans one address: what agents are told of it, and whether it is served yet.
//!
//! A newly attached address is sent to agents twice. The first update has its ports. The second
//! adds its holder, once the nodes have acknowledged the ports and the PublicIP records the
//! election.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use lodestone_api::PortGrant;
use lodestone_api::address::IpFamily;
use lodestone_api::condition::READY;
use lodestone_proto::agent as proto;
use lodestone_proto::limits::Load;

use super::announce::Announcing;
use super::context::Context;
use super::index::Placements;
use super::plan::{AddressPlan, Serving, has_grant};
use super::routes::{self, Fitted};
use super::shares::PoolUsage;
use super::{l2, port_blocks, readiness};
use crate::attachment::{Attachments, Selections, attach};
use crate::cache::Cache;
use crate::fleet::Fleet;
use crate::object::Key;
use crate::view::{IdentityView, PublicIPExt};

/// Returns `None` if agents should not know of the address. They will get the plan in `revision`.
pub fn plan(
    cache: &Cache,
    selections: &Selections,
    fleet: &Fleet,
    placements: &Placements,
    ip: IpAddr,
    revision: u64,
) -> Option<AddressPlan> {
    let public_ip = cache.inventory.public_ips.get(&ip)?;
    let class = &public_ip.spec.class_name;
    if cache.inventory.is_foreign(class) {
        return None;
    }
    let claim = cache.inventory.claim_of(public_ip);
    let name = claim.map(|claim| Key::of(&claim.metadata).to_string()).unwrap_or_default();
    let mut address = proto::Address { ip: ip.to_string(), claim: name, ..Default::default() };
    let serving = claim.and_then(|claim| {
        serve(
            &Context { cache, selections, fleet, placements, ip, public_ip, claim, revision },
            &mut address,
        )
    });
    // Nodes drop the packets of an unattached address. If something else rightly uses the address,
    // agents must not be told of it.
    let is_used_by_another = cache.is_cluster_address(ip)
        || (public_ip.spec.claim_ref.is_none() || !cache.inventory.classes.contains_key(class))
            && cache.is_used_elsewhere(ip);
    (serving.is_some() || !is_used_by_another)
        .then(|| AddressPlan { address: Arc::new(address), serving })
}

fn serve(context: &Context, address: &mut proto::Address) -> Option<Serving> {
    let Context { cache, fleet, placements, ip, revision, .. } = *context;
    let family = IpFamily::of(ip);
    let mut attachments = attach::resolve(cache, context.claim);
    attachments.attached.retain(|each| each.service().is_none_or(|s| s.families.contains(&family)));
    if attachments.attached.is_empty() || !attachments.addresses.contains(&ip) {
        return None;
    }
    let namespace = Key::of(&context.claim.metadata).namespace;
    let used = placements
        .plans
        .get(&ip)
        .and_then(AddressPlan::pool_usage)
        .map(|pool_usage| pool_usage.load);
    let room = placements.shares.room(&cache.settings, &namespace, used.unwrap_or_default());
    let Fitted { routes, refusal, shortage } = routes::fit(cache, &attachments, family, &room);
    address.ports = routes::for_agents(&routes, family);
    let load = routes::load(&address.ports).minus(Load::RESERVED);
    let short_of_pool = refusal.as_ref().or(shortage.as_ref()).map(|_| room.is_pool_short);
    let attached = routes.iter().filter(|(_, route)| route.attached);
    let delegated = routes.iter().filter(|(_, route)| route.is_delegated());
    let mut plan = Serving {
        workloads: attachments.attached.iter().map(|workload| workload.target()).collect(),
        ports: attached.map(|(port, route)| (*port, route.is_served(cache))).collect(),
        delegated: delegated.map(|(port, _)| *port).collect(),
        pool_usage: PoolUsage { namespace, load, short_of_pool },
        shortage,
        is_switching: context.public_ip.also_in_class().is_some()
            || attachments.attached.iter().any(|one| one.service().is_some_and(|s| s.is_switching)),
        ..Serving::default()
    };
    // The nodes of the pods that leave as the address.
    let mut senders = BTreeSet::new();
    if let Some(pod) = attachments.pod() {
        address.pod = Some(proto::OneToOnePod { uid: pod.uid.clone(), node: pod.node.clone() });
        senders.insert(&pod.node);
    } else if let Some(identity) = attachments.identity() {
        senders = share_ports(context, identity, &mut plan, address);
    }
    let serving = routes.values().flat_map(|route| route.serving_nodes(cache));
    let serving: BTreeSet<_> = serving.chain(senders.iter().copied()).collect();

    let preferred = routes::preferred_nodes(cache, &routes);
    let class = &context.public_ip.spec.class_name;
    address.fast_path =
        cache.inventory.classes.get(class).is_some_and(|c| c.spec.parameters.fast_path);
    let policy = fleet.speakers.policies.get(class);
    // An edit from L2 to BGP that has an error keeps the L2 holder.
    let replaces_l2 = |policy: &proto::RoutePolicy| {
        cache.inventory.classes[class].spec.parameters.l2.is_none()
            && !(policy.is_faulty && context.public_ip.holder().is_some())
    };
    if !policy.is_some_and(replaces_l2) {
        address.l2 = Some(l2::plan(context, &mut plan, &serving, &preferred));
    }
    let announcing = policy.map(|policy| Announcing { cache, fleet, placements, ip, policy });
    let should_announce = !senders.is_empty() || !routes::wait_for_local_pods(cache, &routes);
    address.routed = (announcing.as_ref())
        .map(|bgp| bgp.plan(&mut plan, &serving, should_announce.then_some(&preferred), revision));
    plan.required_revision = match placements.plans.get(&ip) {
        Some(old) => unchanged_required_revision(context, old, &plan, address).unwrap_or(revision),
        // The last leader saw this acknowledged, and the nodes' maps outlive leaders.
        None if revision == 1 && was_ready(context, &attachments) => 0,
        None => revision,
    };
    plan.unready = refusal
        .or(readiness::check(context, &mut plan, address, &routes, &serving, &senders).err());
    if let Some((bgp, routed)) = announcing.zip(address.routed.as_ref()) {
        let unrouted = bgp.check(&mut plan, routed).err();
        plan.unready = plan.unready.take().or(unrouted);
    }
    Some(plan)
}

/// Plans the identity's port blocks, and returns the nodes that have its pods.
fn share_ports<'a>(
    context: &Context<'a>,
    identity: &IdentityView,
    plan: &mut Serving,
    address: &mut proto::Address,
) -> BTreeSet<&'a String> {
    let nodes = context.selections.nodes_using(&identity.key());
    let recorded = context.public_ip.port_blocks();
    plan.identity = Some((identity.key(), identity.object.metadata.generation));
    plan.blocks = Some(port_blocks::grant(recorded, &nodes, |node| {
        context.placements.demand(context.ip, node)
    }));
    let grants = recorded.into_iter().flat_map(|blocks| blocks.granted.iter().cloned());
    address.grants =
        grants.map(|PortGrant { node, blocks }| proto::PortGrant { node, blocks }).collect();
    nodes
}

/// Returns the old required revision, or `None` if nodes need something new to serve the address.
/// Recording a takeover does not count, because the nodes made it themselves.
fn unchanged_required_revision(
    context: &Context,
    old: &AddressPlan,
    plan: &Serving,
    address: &proto::Address,
) -> Option<u64> {
    let (was, before) = (old.serving.as_ref()?, &old.address);
    let [old_l2, new_l2] = [before.l2.as_ref(), address.l2.as_ref()]
        .map(|l2| (l2::attracting(context.cache, l2), l2.map(|l2| &l2.interfaces)));
    let same = (&was.workloads, &was.ports, &was.delegated, &was.identity)
        == (&plan.workloads, &plan.ports, &plan.delegated, &plan.identity)
        && (old_l2, &before.pod) == (new_l2, &address.pod)
        && is_announced(before) == is_announced(address)
        && address.grants.iter().all(|grant| has_grant(before, &grant.node));
    same.then_some(was.required_revision)
}

fn was_ready(context: &Context, attachments: &Attachments) -> bool {
    let recorded = context.claim.attachments();
    context.claim.is(READY)
        && attachments.attached.iter().all(|workload| recorded.contains(&workload.attachment()))
}

fn is_announced(address: &proto::Address) -> bool {
    address.routed.as_ref().is_some_and(|routed| routed.announce)
}
