//! What `doctor` says of the controller and the admission policy.

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::Api;
use kube::api::PostParams;
use serde_json::json;

use crate::agents::{describe_pod, is_ready};
use crate::cluster::{Cluster, describe};
use crate::findings::{CheckState, Findings};

pub fn controller(pods: &[Pod]) -> Result<String, String> {
    match (pods.iter().filter(|pod| is_ready(pod)).count(), pods.first()) {
        (0, None) => Err("It has no pod. Install the chart, or scale up its Deployment.".into()),
        (0, Some(pod)) => Err(format!("No pod is ready. See: {}", describe_pod(pod))),
        (ready, _) => Ok(format!("{ready} of {} pods are ready.", pods.len())),
    }
}

/// Tests the admission policy with a dry run of a Service that chooses its own address. It
/// impersonates a ServiceAccount, which the policy never treats as a cluster admin.
pub async fn admission(cluster: &Cluster, findings: &mut Findings) {
    let mut config = cluster.config.clone();
    config.auth_info.impersonate = Some("system:serviceaccount:default:lodestone-doctor".into());
    config.auth_info.impersonate_groups = Some(vec!["system:masters".into()]);
    let attempt = async {
        let spec = json!({"ports": [{"port": 1}], "externalIPs": ["192.0.2.1"]});
        let service =
            serde_json::from_value(json!({"metadata": {"generateName": "doctor-"}, "spec": spec}))?;
        let api = Api::<Service>::namespaced(config.try_into()?, "default");
        anyhow::Ok(api.create(&PostParams { dry_run: true, field_manager: None }, &service).await?)
    };
    let (state, detail) = match attempt.await.map_err(|error| describe(&error)) {
        Ok(_) => (
            CheckState::Broken,
            "Any tenant can take any address. Set the chart's admission.enabled=true and \
             admission.mode=enforce."
                .into(),
        ),
        Err(refusal) if refusal.contains("lodestone-addresses") => {
            (CheckState::Ok, "The policy refuses a chosen address.".into())
        }
        Err(other) => (CheckState::Unknown, other),
    };
    findings.add("admission", state, detail);
}
