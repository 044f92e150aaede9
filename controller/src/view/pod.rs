//! What the controller keeps of a Pod.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use lodestone_api::CLAIM_ANNOTATION;
use lodestone_api::address::parts;
use serde_json::Value;

use super::json::{Labels, ip, items, labels, text};

pub const MAX_CLAIMS_OF_A_POD: usize = 64;
/// Marks the API server's copy of a static pod. The value is the UID that its node knows the pod
/// by.
pub const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";

const VM_UID_LABEL: &str = "kubevirt.io/created-by";
const VM_NODE_LABEL: &str = "kubevirt.io/nodeName";
const VM_ARRIVED_ANNOTATION: &str = "kubevirt.io/migration-target-start-timestamp";

#[derive(PartialEq)]
pub struct PodView {
    pub uid: String,
    /// The pod's node, which is empty until it is scheduled.
    pub node: String,
    pub addresses: Vec<IpAddr>,
    pub labels: Labels,
    /// The claims that the pod names, in order.
    pub claims: Vec<String>,
    pub created: Option<Timestamp>,
    pub terminating: bool,
    pub host_network: bool,
    pub is_static: bool,
    /// When a live migration brought the VM to this pod, from KubeVirt's annotation.
    pub vm_arrived: Option<String>,
}

impl PodView {
    /// Returns `None` for a finished pod, because it still lists addresses that another pod may
    /// have by now.
    pub fn read(pod: &Value) -> Option<Self> {
        let (meta, spec, status) = (&pod["metadata"], &pod["spec"], &pod["status"]);
        let annotation = |name: &str| meta["annotations"][name].as_str();
        let claims = parts(annotation(CLAIM_ANNOTATION).unwrap_or_default());
        let claims = claims.flat_map(str::split_whitespace).take(MAX_CLAIMS_OF_A_POD);
        (status["phase"] != "Succeeded" && status["phase"] != "Failed").then(|| Self {
            uid: text(&meta["uid"]),
            node: text(&spec["nodeName"]),
            addresses: items(&status["podIPs"]).filter_map(|entry| ip(&entry["ip"])).collect(),
            labels: labels(pod),
            claims: claims.map(String::from).collect(),
            created: meta["creationTimestamp"].as_str().and_then(|time| time.parse().ok()),
            terminating: meta["deletionTimestamp"].is_string(),
            host_network: spec["hostNetwork"] == true,
            is_static: annotation(MIRROR_ANNOTATION).is_some(),
            vm_arrived: annotation(VM_ARRIVED_ANNOTATION)
                .filter(|time| !time.is_empty())
                .map(String::from),
        })
    }

    pub fn is_scheduled(&self) -> bool {
        !self.node.is_empty()
    }

    pub fn can_have_identity(&self) -> bool {
        self.is_scheduled() && !self.host_network && !self.is_static
    }

    /// The UID of the KubeVirt VM that this pod is a launcher for.
    pub fn vm(&self) -> Option<&String> {
        self.labels.get(VM_UID_LABEL)
    }

    /// Whether the VM runs in this pod, or did until it migrated away.
    pub fn has_run_its_vm(&self) -> bool {
        self.vm_arrived.is_some() || self.labels.get(VM_NODE_LABEL) == Some(&self.node)
    }
}
