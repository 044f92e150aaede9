//! Writes the status of a PublicIPPeer from the sessions that agents report.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use lodestone_api::condition::READY;
use lodestone_api::{PeerSession, PublicIPPeerStatus, Reason, SessionState};
use lodestone_proto::reasons::BfdState;

use super::conditions::Conditions;
use super::decision::Decision;
use crate::cache::Cache;
use crate::cause::Cause;
use crate::fleet::Fleet;
use crate::object::Kind;
use crate::write::Write;

const MAX_LISTED_SESSIONS: usize = 256;

pub fn decide(cache: &Cache, fleet: &Fleet, name: &str, now: Timestamp) -> Decision {
    let Some((object, (peer, error))) =
        fleet.speakers.peering.peers.get(name).zip(fleet.speakers.peers.get(name))
    else {
        return Decision::default();
    };
    let old = object.status.as_ref();
    let nodes = peer.nodes.iter().filter(|node| cache.nodes.links.contains_key(*node));
    let mut sessions: Vec<_> = nodes.map(|node| session(cache, fleet, name, node, old)).collect();
    sessions.sort_by_key(is_healthy);
    let established = sessions.iter().filter(|s| s.state == SessionState::Established).count();
    let selected = sessions.len();

    let ready = match (error, sessions.first()) {
        (Some(error), _) => Err(Cause::new(
            Reason::InvalidPeer,
            format!("Nodes keep the sessions that they had until this is fixed: {error}."),
        )),
        (None, None) => {
            Err(Cause::new(Reason::NoNodes, "The nodeSelector matches no node with an agent."))
        }
        (None, Some(worst)) if is_healthy(worst) => {
            Ok(Cause::new(Reason::Established, "Every selected node has its session."))
        }
        (None, Some(worst)) => Err(session_problem(worst)),
    };
    sessions.truncate(MAX_LISTED_SESSIONS);
    let conditions = Conditions {
        old: old.map_or(&[], |status| &status.conditions),
        generation: object.metadata.generation,
        now,
    };
    let status = PublicIPPeerStatus {
        selected_nodes: selected as u32,
        established: established as u32,
        sessions,
        conditions: vec![conditions.make(READY, &ready)],
    };
    Decision {
        write: Write::status(Kind::Peer, &object.metadata, old, &status),
        warnings: ready
            .err()
            .into_iter()
            .filter(|cause| cause.reason != Reason::Connecting)
            .collect(),
        hint: None,
    }
}

fn is_healthy(session: &PeerSession) -> bool {
    session.state == SessionState::Established
        && (session.bfd.is_empty() || session.bfd == BfdState::Up.as_str())
}

fn session_problem(session: &PeerSession) -> Cause {
    let (reason, text) = match session.state {
        SessionState::Unknown => (Reason::AgentAway, "its agent does not report"),
        SessionState::Established => (Reason::BFDDown, "BFD is not up. Turn it on at the router"),
        SessionState::Connecting if session.last_error.is_empty() => {
            (Reason::Connecting, "it is connecting")
        }
        SessionState::Connecting => (Reason::SessionDown, &*session.last_error),
    };
    Cause::new(reason, format!("Node {}: {text}.", session.node))
}

fn session(
    cache: &Cache,
    fleet: &Fleet,
    peer: &str,
    node: &str,
    old: Option<&PublicIPPeerStatus>,
) -> PeerSession {
    let blank = PeerSession { node: node.into(), ..PeerSession::default() };
    if fleet.is_overdue(node)
        || lodestone_failover::succession::is_lost(cache.nodes.incarnation(node))
    {
        return blank;
    }
    let Some(session) = fleet.speakers.session(node, peer) else {
        // Until the agent reports to this leader, the entry that the last leader wrote is kept.
        let recorded = old.and_then(|status| status.sessions.iter().find(|s| s.node == node));
        return recorded
            .cloned()
            .unwrap_or(PeerSession { state: SessionState::Connecting, ..blank });
    };
    let since = Timestamp::from_second(session.established_at as i64).ok();
    let since = since.filter(|_| session.established_at != 0).map(Time);
    let is_graceful = since.is_some() && session.graceful_restart;
    let agreed = [("IPv4", session.ipv4), ("IPv6", session.ipv6), ("GracefulRestart", is_graceful)];
    PeerSession {
        state: if since.is_some() { SessionState::Established } else { SessionState::Connecting },
        since,
        address: bounded(&session.address),
        routes: session.routes,
        capabilities: agreed.iter().filter(|(_, is)| *is).map(|(name, _)| (*name).into()).collect(),
        bfd: bounded(&session.bfd),
        last_error_reason: bounded(&session.reason),
        last_error: bounded(&session.message),
        ..blank
    }
}

/// Truncates an agent's text, so that no one agent can make the status too large to store.
fn bounded(text: &str) -> String {
    text[..text.floor_char_boundary(512)].into()
}
