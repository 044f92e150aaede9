//! Finds why a packet to an address would not be served yet.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::Reason;
use lodestone_failover::succession::is_lost;
use lodestone_proto::agent as proto;

use super::context::Context;
use super::plan::{Serving, has_grant};
use super::routes::{Route, Routes};
use super::{l2, port_blocks};
use crate::cache::Verdict;
use crate::cause::Cause;

/// Finds what keeps the address from being served. The nodes that it waits for are added to
/// `plan.awaited`.
pub fn check(
    context: &Context,
    plan: &mut Serving,
    address: &proto::Address,
    routes: &Routes,
    serving: &BTreeSet<&String>,
    senders: &BTreeSet<&String>,
) -> Result<(), Cause> {
    let Context { cache, fleet, ip, .. } = *context;
    if let Some(conflict) = cache.conflicts.cause(ip).filter(|_| !plan.is_switching) {
        return Err(conflict);
    }
    let holder = l2::attracting(context.cache, address.l2.as_ref());
    let matters = |node: &String| {
        fleet.answers(cache, node) || serving.contains(node) || Some(node.as_str()) == holder
    };
    if let Some((node, problem)) = fleet.problems(ip).find(|(node, _)| matters(node)) {
        return Err(Cause::new(Reason::NodeProblem, format!("Node {node}, for {ip}: {problem}")));
    }
    // A connected standby would report the holder's loss, so while there is one the holder counts
    // as up.
    let mut standbys = plan.elected.iter().flat_map(|elected| &elected.failover.standbys);
    let is_watched = standbys.any(|standby| fleet.is_connected(&standby.node));
    let is_up = |node: &str| {
        !is_lost(cache.nodes.incarnation(node))
            && (is_watched || cache.nodes.is_ready(node) || fleet.is_connected(node))
    };
    let uses_l2 = address.l2.is_some();
    if uses_l2
        && plan.awaited.is_empty()
        && !(plan.needs_a_check && cache.conflicts.verdict(ip) == Verdict::Pending)
        && !plan.elected.as_ref().is_some_and(|e| is_up(&e.holder))
    {
        let message = format!(
            "No node can attract {ip}. It needs a Ready node that the class's nodeSelector \
                 allows, with a running agent and a link on its network: see kubectl get pipnode."
        );
        return Err(Cause::new(Reason::NoEligibleNode, message));
    }
    check_workloads(context, plan, routes, senders)?;
    let lags = |node: &str| fleet.acked(node) < plan.required_revision;
    let nodes = || serving.iter().map(|node| node.as_str()).chain(holder);
    plan.awaited.extend(nodes().filter(|node| lags(node)).map(String::from));
    // A node whose agent is disconnected is not waited for, unless it has all the ready endpoints
    // of a port, or all the pods that leave as the address.
    let stranded = |route: &Route| {
        route.attached
            && !route.is_delegated()
            && route.ready().all(|node| node.is_some_and(|n| lags(n)))
    };
    let announced = !uses_l2 || holder.is_some_and(|node| !lags(node) && is_up(node));
    if !announced
        || nodes().any(|node| lags(node) && fleet.answers(cache, node))
        || routes.values().any(stranded)
        || !senders.is_empty() && senders.iter().all(|node| lags(node))
        || plan.blocks.is_some() && senders.iter().any(|node| !has_grant(address, node))
    {
        let message = "It waits for nodes to acknowledge it. If this lasts, check their agents.";
        return Err(Cause::new(Reason::Announcing, message));
    }
    let attracting = holder.into_iter().chain(plan.announcers.iter().map(String::as_str));
    check_delegated(routes, ip, &Vec::from_iter(attracting))
}

fn check_workloads(
    context: &Context,
    plan: &Serving,
    routes: &Routes,
    senders: &BTreeSet<&String>,
) -> Result<(), Cause> {
    if let Some(node) = senders.iter().find(|node| !context.cache.nodes.has_agent(node)) {
        return Err(no_agent(node));
    }
    if plan.blocks.as_ref().is_some_and(|blocks| blocks.granted.len() < senders.len()) {
        return Err(port_blocks::exhausted(context.ip));
    }
    let Some((port, _)) = plan.ports.iter().find(|(_, served)| !**served) else {
        return Ok(());
    };
    Err(match routes[port].ready().flatten().next() {
        Some(node) => Cause::new(
            Reason::NoAgent,
            format!("Port {port} has its pod on node {node}. Run Lodestone's agent there."),
        ),
        None => Cause::new(
            Reason::NoReadyEndpoints,
            format!("Port {port} has no ready pod. Check the Service's selector and pods."),
        ),
    })
}

/// Finds what keeps the CNI from serving `ip` on the `attracting` nodes.
fn check_delegated(routes: &Routes, ip: IpAddr, attracting: &[&str]) -> Result<(), Cause> {
    for (port, route) in routes.iter().filter(|(_, route)| route.is_delegated()) {
        let name = route.service.name();
        if !route.service.offers_to_cni(ip) {
            let message = format!(
                "The CNI serves {ip} once it is in the status of Service {name}. If this lasts, \
                 see that Service's Events."
            );
            return Err(Cause::new(Reason::Delegating, message));
        }
        let lacks_pod = |node: &&&str| !route.ready().flatten().any(|own| own == **node);
        if route.wants_local_pod()
            && let Some(node) = attracting.iter().find(lacks_pod)
        {
            let message = format!(
                "Node {node} attracts {ip} and has no ready pod for port {port}, so the CNI drops \
                 its packets. Run a pod of Service {name} there, or set its externalTrafficPolicy \
                 to Cluster."
            );
            return Err(Cause::new(Reason::NoLocalEndpoints, message));
        }
    }
    Ok(())
}

pub fn no_agent(node: &str) -> Cause {
    let message = format!(
        "Node {node} has no Lodestone agent, so its pods get no public address and leave as the \
         node. Run the agent there."
    );
    Cause::new(Reason::NoAgent, message)
}
