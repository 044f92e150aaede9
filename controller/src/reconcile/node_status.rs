//! Writes the status of a PublicIPNode from its agent's report.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::condition::{HAS_ROOM, HEALTHY};
use lodestone_api::{PublicIPNode, PublicIPNodeStatus, Reason};

use super::conditions::Conditions;
use crate::cause::Cause;
use crate::fleet::NodeState;
use crate::object::Kind;
use crate::write::Write;

const MAX_POD_NETWORK_BYTES: usize = 256;

pub fn decide(stored: &PublicIPNode, state: &NodeState, now: Timestamp) -> Option<Write> {
    let has_room = match summary(&state.full_maps) {
        None => Ok(Cause::new(Reason::HasRoom, "No map is nearly full.")),
        Some(message) => Err(Cause::new(Reason::MapFull, message)),
    };
    let healthy = match summary(&state.faults) {
        None => Ok(Cause::new(Reason::Healthy, "The agent has found no fault.")),
        Some(message) => Err(Cause::new(Reason::NodeFault, message)),
    };
    let old = stored.status.as_ref();
    // An agent that has just started may not have seen a pod yet, so the old value is kept.
    let pod_network = match state.pod_network.as_str() {
        "" => old.map_or("", |old| &old.pod_network),
        seen => &seen[..seen.floor_char_boundary(MAX_POD_NETWORK_BYTES)],
    };
    // These conditions have no generation, because the spec changes with every incarnation and they
    // do not depend on it.
    let conditions =
        Conditions { old: old.map_or(&[], |status| &status.conditions), generation: None, now };
    let status = PublicIPNodeStatus {
        pod_network: pod_network.into(),
        conditions: vec![conditions.make(HAS_ROOM, &has_room), conditions.make(HEALTHY, &healthy)],
    };
    Write::status(Kind::PublicIPNode, &stored.metadata, old, &status)
}

/// Joins as many complete sentences as fit in a condition, so that none is cut off before its fix.
fn summary(sentences: &BTreeSet<String>) -> Option<String> {
    const ROOM: usize = Cause::MAX_BYTES - " And 1000000 more.".len();
    let mut rest = sentences.iter();
    let mut message = rest.next()?.clone();
    while let Some(sentence) = rest.next() {
        if message.len() + 1 + sentence.len() > ROOM {
            return Some(format!("{message} And {} more.", 1 + rest.len()));
        }
        message = format!("{message} {sentence}");
    }
    Some(message)
}
