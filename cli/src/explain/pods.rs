//! What `explain` says of the pods behind a workload.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Pod, Service, ServicePort, ServiceSpec, ServiceStatus};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::core::Selector;
use lodestone_api::condition::{SERVICE_ATTACHED, find};
use lodestone_api::{EgressIdentity, Reason, TargetKind};

use crate::agents::is_ready;
use crate::cluster::{Cluster, select};
use crate::output::join;
use crate::workload::Workload;

/// A description of a workload's pods, worded to follow the workload's name. `Err` marks a likely
/// mistake.
pub type PodSummary = Result<String, String>;

pub async fn behind(cluster: &Cluster, workload: &Workload) -> Result<PodSummary> {
    match workload.kind {
        TargetKind::Service => of_service(cluster, &workload.name).await,
        TargetKind::EgressIdentity => of_identity(cluster.api().get(&workload.name).await?),
        TargetKind::Pod => Ok(Ok("has the whole address".into())),
    }
}

fn of_identity(EgressIdentity { spec, status, .. }: EgressIdentity) -> Result<PodSummary> {
    let (selector, status) = (Selector::try_from(spec.pod_selector)?, status.unwrap_or_default());
    let share = format!("is used by {} of {} selected pods", status.pods, status.selected_pods);
    Ok(match &status.overridden_by[..] {
        _ if status.selected_pods == 0 => Err(format!("selects {selector}, which no pod has")),
        [] => Ok(share),
        others => Err(format!("{share}: the rest have {}", join(others))),
    })
}

async fn of_service(cluster: &Cluster, name: &str) -> Result<PodSummary> {
    let Service { spec, status, .. } = cluster.api().get(name).await?;
    let summary = of_endpoints(cluster, name, spec.unwrap_or_default()).await?;
    Ok(with_datapath(summary, status.unwrap_or_default()))
}

fn with_datapath(summary: PodSummary, status: ServiceStatus) -> PodSummary {
    let attached = find(status.conditions.iter().flatten(), SERVICE_ATTACHED, None);
    if attached.is_none_or(|attached| attached.reason != Reason::Delegated) {
        return summary;
    }
    let tell =
        |words| format!("is served by the CNI, whose drops are not counted here. It {words}");
    summary.map(tell).map_err(tell)
}

async fn of_endpoints(cluster: &Cluster, name: &str, spec: ServiceSpec) -> Result<PodSummary> {
    let Some(selector) = spec.selector else {
        let its_own = ListParams::default().labels(&format!("kubernetes.io/service-name={name}"));
        let slices = select(&cluster.api::<EndpointSlice>(), its_own).await?;
        return Ok(Ok(format!("has no selector, and {} EndpointSlices", slices.len())));
    };
    let labels = join(selector.iter().map(|(key, value)| format!("{key}={value}")));
    let pods = select(&cluster.api::<Pod>(), ListParams::default().labels(&labels)).await?;
    let ready = pods.iter().filter(|pod| is_ready(pod)).count();
    let share = format!("has {ready} of {} pods ready", pods.len());
    Ok(match pods.iter().find(|pod| !is_ready(pod)) {
        _ if pods.is_empty() => Err(format!("selects {labels}, which no pod has")),
        Some(pod) => Err(format!("{share}: see kubectl describe pod {}", pod.name_any())),
        None => ports(&spec.ports.unwrap_or_default(), &pods)
            .map(|ports| format!("{share}, and {ports}")),
    })
}

const PORTS_SHOWN: usize = 8;

/// Describes the Service's ports, and flags a target port that its pods do not declare. Pods need
/// not declare ports, so this is flagged only if they declare some.
fn ports(ports: &[ServicePort], pods: &[Pod]) -> PodSummary {
    let containers = pods.iter().flat_map(|pod| &pod.spec).flat_map(|spec| &spec.containers);
    let declared = containers.flat_map(|container| container.ports.iter().flatten());
    let declared: BTreeSet<_> = declared.map(|port| port.container_port).collect();
    let describe = |ServicePort { port, target_port, .. }: &ServicePort| match target_port {
        Some(IntOrString::Int(target)) if !declared.is_empty() && !declared.contains(target) => {
            let declared = join(&declared);
            Err(format!("sends port {port} to {target}, and its pods declare only {declared}"))
        }
        Some(IntOrString::Int(target)) => Ok(format!("{port} to {target}")),
        Some(IntOrString::String(target)) => Ok(format!("{port} to {target}")),
        None => Ok(format!("{port} to {port}")),
    };
    let all: Vec<_> = ports.iter().map(describe).collect::<Result<_, _>>()?;
    let (shown, others) = all.split_at(all.len().min(PORTS_SHOWN));
    let others = (!others.is_empty()).then(|| format!(", and {} more", others.len()));
    Ok(format!("sends port {}{}", shown.join(", "), others.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_delegated_service_is_said_to_be_served_by_the_cni() {
        let told = |reason| {
            let conditions = json!([{
                "type": SERVICE_ATTACHED,
                "status": "True",
                "reason": reason,
                "message": "",
                "lastTransitionTime": "2027-01-01T00:00:00Z",
            }]);
            let status = serde_json::from_value(json!({"conditions": conditions})).unwrap();
            with_datapath(Err("has no pod".into()), status).unwrap_err()
        };
        assert_eq!(told("Attached"), "has no pod");
        assert!(told("Delegated").starts_with("is served by the CNI"));
    }
}
