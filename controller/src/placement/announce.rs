//! Plans which nodes announce an address over BGP, and checks whether a router has its route.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_api::Reason;
use lodestone_failover::succession::is_lost;
use lodestone_proto::agent as proto;

use super::index::Placements;
use super::plan::Serving;
use crate::cache::Cache;
use crate::cause::Cause;
use crate::fleet::Fleet;

/// A status lists at most this many nodes, so that its size and its writes do not grow with the
/// cluster.
const MAX_LISTED_NODES: usize = 16;

pub struct Announcing<'a> {
    pub cache: &'a Cache,
    pub fleet: &'a Fleet,
    pub placements: &'a Placements,
    pub ip: IpAddr,
    pub policy: &'a proto::RoutePolicy,
}

impl Announcing<'_> {
    /// Plans the announcement. The `serving` nodes must have the address in their maps before it is
    /// first announced. `preferred` has the nodes that `externalTrafficPolicy: Local` asks for, and
    /// is `None` if no node should announce.
    pub fn plan(
        &self,
        plan: &mut Serving,
        serving: &BTreeSet<&String>,
        preferred: Option<&BTreeSet<&String>>,
        revision: u64,
    ) -> proto::Routed {
        let Self { cache, fleet, placements, ip, policy } = *self;
        let old_plan = placements.plans.get(&ip);
        let old = old_plan.and_then(|plan| plan.serving.as_ref()?.routed_since);
        // A new leader's first revision waits for no node, so that it withdraws no route.
        let since = old.unwrap_or(if revision == 1 { 0 } else { revision });
        let lags = |node: &&String| fleet.answers(cache, node) && fleet.acked(node) < since;
        let awaited: Vec<_> = serving.iter().copied().filter(lags).cloned().collect();
        let announce = awaited.is_empty() && preferred.is_some();
        plan.routed_since = Some(if awaited.is_empty() { 0 } else { since });
        plan.awaited.extend(awaited);

        // If no preferred node can announce, `only_nodes` stays empty and all the policy's nodes
        // do.
        let may_announce = |node: &&String| {
            policy.nodes.binary_search(node).is_ok() && self.revision_sent_by(node) != Some(None)
        };
        let only_nodes: Vec<_> =
            preferred.into_iter().flatten().copied().filter(may_announce).cloned().collect();
        let nodes = if only_nodes.is_empty() { &policy.nodes } else { &only_nodes };
        let is_announcing = |node: &&String| {
            let is_up = !is_lost(cache.nodes.incarnation(node))
                && (cache.nodes.is_ready(node) || fleet.is_connected(node));
            // Until the node reports to this leader, the status that the last leader wrote is
            // trusted.
            let was_listed =
                || cache.inventory.public_ips[&ip].status.iter().any(|s| s.nodes.contains(node));
            is_up && self.revision_sent_by(node).map_or_else(was_listed, |sent| sent.is_some())
        };
        let announcers = nodes.iter().filter(|_| announce).filter(is_announcing);
        plan.announcers = announcers.take(MAX_LISTED_NODES).cloned().collect();
        proto::Routed { policy: policy.name.clone(), announce, only_nodes }
    }

    /// The latest revision whose routes `node` has sent to a router. It is `None` if the node has
    /// not reported, and `Some(None)` if it has no session that carries the address.
    fn revision_sent_by(&self, node: &str) -> Option<Option<u64>> {
        let carries = |s: &&proto::Session| if self.ip.is_ipv4() { s.ipv4 } else { s.ipv6 };
        let sessions = self.fleet.speakers.sessions_for(node, self.policy)?;
        Some(sessions.filter(carries).map(|session| session.revision).max())
    }

    /// Fails unless some router has been sent the route. The nodes that it waits for are added to
    /// `plan.awaited`.
    pub fn check(&self, plan: &mut Serving, routed: &proto::Routed) -> Result<(), Cause> {
        let Self { ip, policy, .. } = *self;
        let class = &policy.name;
        let has_sent = |node: &String| {
            self.revision_sent_by(node).flatten().unwrap_or(0) >= plan.required_revision
        };
        let refuse = |reason, problem: &str, fix: &str| {
            Err(Cause::new(reason, format!("{ip}, of class {class}, {problem}. {fix}.")))
        };
        if policy.is_faulty {
            let fix = "Ask an admin to fix the class's parameters.bgp";
            refuse(Reason::InvalidClass, "is announced only as it was before a bad edit", fix)
        } else if policy.peers.is_empty() {
            let fix = "Ask an admin for a PublicIPPeer that the class's peerSelector matches";
            refuse(Reason::NoPeer, "has no router to be announced to", fix)
        } else if policy.nodes.is_empty() {
            let fix = "It needs a node with an agent that both the class and a peer select";
            refuse(Reason::NoEligibleNode, "has no node to announce it", fix)
        } else if routed.announce && plan.announcers.is_empty() {
            let fix = "An admin sees why with kubectl describe pippeer";
            refuse(Reason::NoSession, "has no BGP session that carries its family", fix)
        } else if !plan.announcers.iter().any(has_sent) {
            plan.awaited.extend(plan.announcers.clone());
            refuse(
                Reason::Announcing,
                "waits for a node to send its route",
                "If this lasts, check the agents",
            )
        } else {
            Ok(())
        }
    }
}
