//! Keeps pods off a new node until its agent runs, since they would leave as the node.
//!
//! The taint cannot hold up its own removal: the controller tolerates it, and it goes only on a
//! node whose agent does too.

use kube::api::ObjectMeta;
use serde_json::Value;

use crate::cache::Cache;
use crate::fleet::{Fleet, Taints};
use crate::write::Write;

/// `is_between_agents`: the node's agent pod has only just gone, and another may replace it.
pub fn decide(cache: &Cache, fleet: &Fleet, name: &str, is_between_agents: bool) -> Option<Write> {
    let (nodes, is_connected) = (&fleet.new_nodes, fleet.is_connected(name));
    let taints = nodes.taints.get(name)?;
    let is_needed = nodes.identities_exist && (nodes.gets_agent(name) || is_between_agents);
    let write = |ours: Option<Value>| {
        let resource_version = Some(taints.version.clone());
        let meta = ObjectMeta { name: Some(name.into()), resource_version, ..Default::default() };
        Write::taints(&meta, &Vec::from_iter(taints.others.iter().cloned().chain(ours)))
    };
    // An admin's taint is there before the agent's pod is, so only the agent lifts it.
    if is_connected && !taints.ours.is_empty() || !is_needed && taints.is_automatic() {
        Some(write(None))
    } else if is_needed && !is_connected && !cache.nodes.has_agent(name) && !taints.keeps_pods_off()
    {
        Some(write(Some(Taints::automatic())))
    } else {
        None
    }
}
