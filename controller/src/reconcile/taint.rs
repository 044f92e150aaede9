//! Taints a new node until its agent runs, because pods that start earlier would leave from the
//! node's address.
//!
//! The taint cannot block its own removal. The controller tolerates it, and it is added only to a
//! node whose agent pod tolerates it too.

use kube::api::ObjectMeta;
use serde_json::Value;

use crate::cache::Cache;
use crate::fleet::{Fleet, Taints};
use crate::write::Write;

/// Adds or removes the taint. `is_between_agents` means that the node's agent pod has only just
/// gone, and a replacement may follow.
pub fn decide(cache: &Cache, fleet: &Fleet, name: &str, is_between_agents: bool) -> Option<Write> {
    let (nodes, is_connected) = (&fleet.new_nodes, fleet.is_connected(name));
    let taints = nodes.taints.get(name)?;
    let is_needed = nodes.identities_exist && (nodes.gets_agent(name) || is_between_agents);
    let write = |ours: Option<Value>| {
        let resource_version = Some(taints.version.clone());
        let meta = ObjectMeta { name: Some(name.into()), resource_version, ..Default::default() };
        Write::taints(&meta, &Vec::from_iter(taints.others.iter().cloned().chain(ours)))
    };
    // A taint that the node registered with predates the agent's pod, so it is removed only when
    // the agent connects.
    if is_connected && !taints.ours.is_empty() || !is_needed && taints.is_automatic() {
        Some(write(None))
    } else if is_needed && !is_connected && !cache.nodes.has_agent(name) && !taints.keeps_pods_off()
    {
        Some(write(Some(Taints::automatic())))
    } else {
        None
    }
}
