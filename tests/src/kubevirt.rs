//! Launcher pods, marked as KubeVirt marks them in a live migration.

use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use crate::manifest::{Manifest, toolbox};
use crate::{Host, Namespace, RunningPod};

/// The label with the UID of the VirtualMachineInstance, on each of its launchers.
const CREATED_BY: &str = "kubevirt.io/created-by";
/// The label with the node that the guest runs on.
const NODE_NAME: &str = "kubevirt.io/nodeName";
/// The label of a launcher that was created as the target of a migration.
const MIGRATION: &str = "kubevirt.io/migrationJobUID";
/// The annotation that the target gets once the guest runs there.
const TARGET_STARTED: &str = "kubevirt.io/migration-target-start-timestamp";

/// The launcher pod in which a VM that names `claim` first starts.
pub fn launcher(name: &str, node: Host, claim: &str) -> Manifest<Pod> {
    any_launcher(name, node, claim).labelled(NODE_NAME, &node.to_string())
}

fn any_launcher(name: &str, node: Host, claim: &str) -> Manifest<Pod> {
    let pod = toolbox(name).on(node).claiming(claim).pod();
    pod.labelled("kubevirt.io", "virt-launcher").labelled(CREATED_BY, claim)
}

pub struct Migration {
    pub target: RunningPod,
}

impl Migration {
    /// Starts a second launcher, which has no guest yet.
    pub async fn begin(namespace: &Namespace, name: &str, node: Host, claim: &str) -> Self {
        namespace.create(any_launcher(name, node, claim).labelled(MIGRATION, name)).await;
        Self { target: namespace.until_pod(name).await }
    }

    pub async fn switch_over(&self, namespace: &Namespace) {
        let now = k8s_openapi::jiff::Timestamp::now().to_string();
        let patch = json!({"metadata": {"annotations": {TARGET_STARTED: now}}});
        namespace.patch::<Pod>(&self.target.name, patch).await;
    }
}
