//! The hook as a plugin of NRI 0.1, which containerd runs whatever the CNI is, and with no restart.

use std::fs;

use anyhow::Result;
use lodestone_cni::guard::Labels;
use lodestone_cni::{Attachment, Interface, PLUGIN, POD_LINK, RESULTS_DIR, Record, Settings};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admit::StartingPod;

#[derive(Deserialize)]
struct NriRequest {
    id: String,
    conf: Settings,
    #[serde(default)]
    labels: Labels,
}

/// containerd also calls for each container and each host-network pod, the agent's among them.
/// Those calls must never fail.
pub fn invoke(request: Value) -> Value {
    let version = request["version"].clone();
    let starts_a_pod_network = request["state"] == "create"
        && request["id"] == request["sandboxID"]
        && request["spec"]["namespaces"].get("network").is_some();
    let refusal = starts_a_pod_network.then(|| admit(request).err()).flatten();
    let error = refusal.map(|error| format!("Lodestone: {error:#}")).unwrap_or_default();
    json!({"plugin": PLUGIN, "version": version, "error": error})
}

fn admit(request: Value) -> Result<()> {
    let NriRequest { id, conf, labels } = serde_json::from_value(request)?;
    let record = find_record(&id).unwrap_or_default();
    // With no record the agent finds no link, and refuses only a pod that has an identity.
    let attachment = record.attachment().unwrap_or_else(|| {
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|key| {
            labels.get(&format!("io.kubernetes.pod.{key}")).cloned().unwrap_or_default()
        });
        Attachment { namespace, name, uid, ..Attachment::default() }
    });
    if attachment.namespace.is_empty() {
        return Ok(());
    }
    let annotations = record.capability_args.of_pod;
    StartingPod { sandbox: id, attachment, labels: Some(labels), annotations }
        .admit(Interface::Nri, &conf)
}

fn find_record(sandbox: &str) -> Option<Record> {
    let ending = format!("-{sandbox}-{POD_LINK}");
    let mut files = fs::read_dir(RESULTS_DIR).ok()?.flatten();
    let file = files.find(|file| file.file_name().to_string_lossy().ends_with(&ending))?;
    Record::read(&file.path()).ok()
}
