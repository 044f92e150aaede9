//! Removes the `agent-not-ready` taint on uninstall, when no agent will come to lift it.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use lodestone_api::AGENT_NOT_READY_TAINT;
use serde_json::json;

use super::in_time;

/// Retries until no node has the taint.
pub async fn remove_all(client: &Client) {
    while let Err(error) = in_time(sweep(&Api::all(client.clone()))).await {
        tracing::warn!("cannot remove the taint {AGENT_NOT_READY_TAINT}: {error:#}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

async fn sweep(nodes: &Api<Node>) -> Result<()> {
    let mut page = ListParams::default().limit(100);
    loop {
        let listed = nodes.list(&page).await?;
        for node in &listed {
            let all = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
            let (ours, others): (Vec<_>, Vec<_>) =
                all.partition(|taint| taint.key == AGENT_NOT_READY_TAINT);
            if !ours.is_empty() {
                let patch = json!({
                    "metadata": {"resourceVersion": node.resource_version()},
                    "spec": {"taints": others},
                });
                nodes
                    .patch(&node.name_any(), &PatchParams::default(), &Patch::Merge(patch))
                    .await?;
            }
        }
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(());
        }
    }
}
