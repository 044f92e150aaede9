//! Waits for a DaemonSet, which Helm cannot do for a hook.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};

/// Returns once the DaemonSet has a ready pod on each of its nodes.
pub async fn finished(client: Client, name: &str) {
    let sets = Api::<DaemonSet>::default_namespaced(client);
    loop {
        match sets.get(name).await.map(|set| set.status.unwrap_or_default()) {
            Ok(status) if status.observed_generation.is_none() => {}
            Ok(status) if status.number_ready >= status.desired_number_scheduled => return,
            Ok(status) => {
                let nodes = status.desired_number_scheduled - status.number_ready;
                tracing::info!(nodes, "waiting for {name}");
            }
            Err(error) => tracing::warn!("cannot read the DaemonSet {name}: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
