//! Decides which nodes speak BGP for each class, and stores the sessions that they report.

use std::collections::{BTreeMap, BTreeSet};

use lodestone_proto::agent as proto;

use super::peering::Peering;
use crate::cache::Cache;
use crate::view::ClassBgp;

#[derive(Default)]
pub struct Speakers {
    pub peering: Peering,
    /// Each peer in the form that agents get, with the first error in its spec.
    pub peers: BTreeMap<String, (proto::Peer, Option<String>)>,
    /// The route policy of each class that uses BGP.
    pub policies: BTreeMap<String, proto::RoutePolicy>,
    /// New nodes that some agent has not acknowledged yet, with the revision that first listed
    /// each. They announce nothing, because the other nodes would drop the packets that they
    /// forward.
    pub newcomers: BTreeMap<String, u64>,
    /// The reported sessions, by node and then by peer. They are kept after the agent's stream
    /// ends, because the router keeps its routes.
    sessions: BTreeMap<String, BTreeMap<String, proto::Session>>,
}

/// What a report has changed.
#[derive(Default)]
pub struct SessionChanges {
    pub peers: BTreeSet<String>,
    /// A session has come or gone, or carries other address families.
    pub affects_routes: bool,
}

impl Speakers {
    pub fn session(&self, node: &str, peer: &str) -> Option<&proto::Session> {
        self.sessions.get(node)?.get(peer)
    }

    /// The node's sessions with the policy's peers, or `None` if it has not reported to this
    /// leader.
    pub fn sessions_for<'a>(
        &'a self,
        node: &str,
        policy: &'a proto::RoutePolicy,
    ) -> Option<impl Iterator<Item = &'a proto::Session> + use<'a>> {
        let sessions = self.sessions.get(node)?.values();
        Some(sessions.filter(|session| policy.peers.binary_search(&session.peer).is_ok()))
    }

    pub fn hear(&mut self, node: &str, reported: Vec<proto::Session>) -> SessionChanges {
        let mut before = self.sessions.remove(node).unwrap_or_default();
        let (mut now, mut changed) = (BTreeMap::new(), SessionChanges::default());
        for session in reported {
            let old = before.remove(&session.peer);
            // During a graceful restart the router still has the routes, so the old session is
            // kept.
            let is_first_try = session.establishments == 0 && session.reason.is_empty();
            let is_catching_up = session.established_at != 0 && session.revision == 0;
            let session = match &old {
                Some(old) if old.graceful_restart && (is_first_try || is_catching_up) => {
                    old.clone()
                }
                _ => session,
            };
            let carries = |session: &proto::Session| (session.ipv4, session.ipv6);
            let shown =
                |session: &proto::Session| proto::Session { revision: 0, ..session.clone() };
            changed.affects_routes |= old.as_ref().map(carries) != Some(carries(&session));
            if old.as_ref().map(shown) != Some(shown(&session)) {
                changed.peers.insert(session.peer.clone());
            }
            now.insert(session.peer.clone(), session);
        }
        changed.affects_routes |= !before.is_empty();
        changed.peers.extend(before.into_keys());
        self.sessions.insert(node.into(), now);
        changed
    }

    pub fn forget_all_but(&mut self, cache: &Cache) {
        self.sessions.retain(|node, _| cache.nodes.objects.contains_key(node));
    }

    /// Builds a class's route policy. A node that is not Ready still announces: BGP and BFD know
    /// better whether it is alive, and an outage of the API server must not withdraw every route.
    pub fn policy(&self, cache: &Cache, class: &str, bgp: &ClassBgp) -> proto::RoutePolicy {
        let is_selected = |name: &&String| {
            let labels = self.peering.peers[*name].metadata.labels.clone().unwrap_or_default();
            bgp.peers.matches(&labels)
        };
        let peers: Vec<_> = self.peers.keys().filter(is_selected).cloned().collect();
        let with_peers: BTreeSet<_> =
            peers.iter().flat_map(|peer| &self.peers[peer].0.nodes).collect();
        let is_eligible = |name: &&String| {
            cache.inventory.pools[class].nodes.matches(&cache.nodes.objects[*name].labels)
                && cache.nodes.has_datapath(name)
                && !self.newcomers.contains_key(*name)
        };
        let mut nodes: Vec<_> = with_peers.into_iter().filter(is_eligible).cloned().collect();
        // A cordoned or excluded node stops announcing, unless no better node is left.
        let drain_rank = |name: &String| cache.nodes.objects[name].preference();
        let least = nodes.iter().map(drain_rank).min();
        nodes.retain(|name| Some(drain_rank(name)) == least);
        let is_faulty = bgp.policy.is_faulty || !cache.inventory.pools[class].nodes.is_readable();
        proto::RoutePolicy { name: class.into(), nodes, peers, is_faulty, ..bgp.policy.clone() }
    }
}
