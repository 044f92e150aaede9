//! Tracks what decides whether a node stays tainted until its agent runs: its taints, its agent's
//! pod, and whether any pod could have an identity.

use std::collections::BTreeMap;

use lodestone_api::AGENT_NOT_READY_TAINT;
use serde_json::{Value, json};

use crate::cache::{Affected, Cache};
use crate::collections::{Relation, replace};
use crate::object::Key;
use crate::settings::Settings;
use crate::view::{items, text};

/// The value of a taint that the controller added, as opposed to one that an admin did.
const AUTOMATIC: &str = "automatic";
const EFFECT: &str = "NoSchedule";

#[derive(Default)]
pub struct NewNodes {
    pub taints: BTreeMap<String, Taints>,
    /// Whether the cluster has an EgressIdentity, or a pod that names a claim.
    pub identities_exist: bool,
    /// The node that each agent pod runs on or is meant for.
    agent_pods: BTreeMap<Key, String>,
    agent_pods_by_node: Relation<String, Key>,
}

/// A Node's taints. They are kept out of `NodeView`, because `version` changes with every heartbeat
/// and would make every view differ from the last.
pub struct Taints {
    pub version: String,
    /// The taints with the key `AGENT_NOT_READY_TAINT`.
    pub ours: Vec<Value>,
    pub others: Vec<Value>,
}

impl Taints {
    pub fn read(node: &Value) -> Self {
        let all = items(&node["spec"]["taints"]).cloned();
        let (ours, others) = all.partition(|taint| taint["key"] == AGENT_NOT_READY_TAINT);
        Self { version: text(&node["metadata"]["resourceVersion"]), ours, others }
    }

    pub fn automatic() -> Value {
        json!({"key": AGENT_NOT_READY_TAINT, "value": AUTOMATIC, "effect": EFFECT})
    }

    pub fn is_automatic(&self) -> bool {
        self.ours.iter().any(|taint| taint["value"] == AUTOMATIC)
    }

    pub fn keeps_pods_off(&self) -> bool {
        self.ours.iter().any(|taint| taint["effect"] != "PreferNoSchedule")
    }
}

impl NewNodes {
    /// Whether the agents' DaemonSet has a pod for `node` that tolerates the taint.
    pub fn gets_agent(&self, node: &str) -> bool {
        self.agent_pods_by_node.get(node).next().is_some()
    }

    pub fn set_taints(&mut self, name: &String, new: Option<Taints>, affected: &mut Affected) {
        let old = replace(&mut self.taints, name, new);
        if old.map(|old| old.ours).as_ref() != self.taints.get(name).map(|new| &new.ours) {
            affected.nodes.insert(name.clone());
        }
    }

    pub fn note_agent_pod(
        &mut self,
        settings: &Settings,
        key: &Key,
        pod: Option<&Value>,
        affected: &mut Affected,
    ) {
        // A tenant can give a pod the agent's labels, but cannot create it in Lodestone's
        // namespace.
        if key.namespace != settings.namespace {
            return;
        }
        let new = pod.and_then(node_of_agent);
        let old = replace(&mut self.agent_pods, key, new.clone());
        if old != new {
            affected.nodes.extend(old.iter().chain(&new).cloned());
            self.agent_pods_by_node.relink(key, old, new);
        }
    }

    pub fn refresh(&mut self, cache: &Cache, affected: &mut Affected) {
        let exist = !cache.workloads.identities.is_empty()
            || cache.workloads.pods_by_claim.all().next().is_some();
        if std::mem::replace(&mut self.identities_exist, exist) != exist {
            let taints = self.taints.iter();
            let waiting =
                taints.filter(|(name, own)| !cache.nodes.has_agent(name) || own.is_automatic());
            affected.nodes.extend(waiting.map(|(name, _)| name.clone()));
        }
    }
}

fn node_of_agent(pod: &Value) -> Option<String> {
    let (labels, spec) = (&pod["metadata"]["labels"], &pod["spec"]);
    let is_agent = labels["app.kubernetes.io/name"] == "lodestone"
        && labels["app.kubernetes.io/component"] == "agent";
    if !is_agent || !items(&spec["tolerations"]).any(tolerates) {
        return None;
    }
    // Until it is scheduled, a DaemonSet's pod names its node only in its node affinity.
    let affinity = &spec["affinity"]["nodeAffinity"];
    let terms = &affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
    let mut fields = items(terms).flat_map(|term| items(&term["matchFields"]));
    let named = fields.find(|field| field["key"] == "metadata.name" && field["operator"] == "In");
    spec["nodeName"].as_str().or_else(|| named?["values"][0].as_str()).map(String::from)
}

fn tolerates(toleration: &Value) -> bool {
    let field = |name: &str| toleration[name].as_str().unwrap_or_default();
    matches!(field("key"), "" | AGENT_NOT_READY_TAINT)
        && matches!(field("effect"), "" | EFFECT)
        && (field("operator") == "Exists" || field("value") == AUTOMATIC)
}
