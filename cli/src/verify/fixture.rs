//! The objects that `verify` creates in a namespace of its own, and their removal.

use anyhow::Result;
use k8s_openapi::api::core::v1::{Namespace, Pod, Service};
use kube::core::NamespaceResourceScope;
use kube::{Resource, ResourceExt};
use lodestone_api::address::object_name;
use lodestone_api::condition::READY;
use lodestone_api::{
    CLAIM_ANNOTATION, EgressIdentity, Family, LOAD_BALANCER_CLASS, PublicIP, PublicIPClaim,
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::agents::{AGENT, is_ready, node_of};
use crate::cluster::{Cluster, KubeObject, merge};
use crate::wait;

/// The name of the claim, the Service, the identity and the policy.
pub const NAME: &str = "verify";
pub const PORT: u16 = 8080;

/// Starts the workload. Returns the server pod, which also has the identity, and a second pod.
pub async fn start_workload(cluster: &Cluster, agent: &Pod, family: Family) -> Result<[Pod; 2]> {
    let selector = json!({"app": "server"});
    create::<EgressIdentity>(
        cluster,
        NAME,
        json!({}),
        json!({"claimName": NAME, "podSelector": {"matchLabels": selector}}),
    )
    .await?;
    let service = json!({
        "type": "LoadBalancer",
        "loadBalancerClass": LOAD_BALANCER_CLASS,
        "allocateLoadBalancerNodePorts": false,
        "ipFamilies": [family],
        "selector": selector,
        "ports": [{"port": PORT}],
    });
    create::<Service>(cluster, NAME, json!({"annotations": {CLAIM_ANNOTATION: NAME}}), service)
        .await?;
    let accounts = cluster.api::<k8s_openapi::api::core::v1::ServiceAccount>();
    cluster
        .until("the namespace takes pods", async || {
            Ok(wait::unless(accounts.get_opt("default").await?.is_some(), ""))
        })
        .await?;
    let image = agent
        .spec
        .iter()
        .flat_map(|spec| &spec.containers)
        .find_map(|container| container.image.as_ref());
    for name in ["server", "neighbour"] {
        // The pods use the agent's image, which their node already has.
        let spec = json!({
            "nodeName": node_of(agent),
            "dnsPolicy": "Default",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 0,
            "tolerations": [{"operator": "Exists"}],
            "containers": [{
                "name": "verify",
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "command": [AGENT, "verify", "serve", PORT.to_string()],
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": 65532,
                    "allowPrivilegeEscalation": false,
                    "capabilities": {"drop": ["ALL"]},
                    "seccompProfile": {"type": "RuntimeDefault"},
                },
            }],
        });
        create::<Pod>(cluster, name, json!({"labels": {"app": name}}), spec).await?;
    }
    let running = async |name: &str| {
        cluster
            .until(&format!("pod {name} runs"), async || {
                let pod: Pod = cluster.api().get(name).await?;
                Ok(wait::unless(
                    is_ready(&pod),
                    format!("See: kubectl describe pod -n {} {name}", cluster.namespace),
                )
                .map(|()| pod))
            })
            .await
    };
    let pods = [running("server").await?, running("neighbour").await?];
    cluster
        .until_claim(NAME, "is Ready", |claim| {
            Ok(wait::condition(claim, READY)
                .and(wait::unless(claim.attachments().len() == 2, "It is being attached.")))
        })
        .await?;
    Ok(pods)
}

pub async fn create<K>(cluster: &Cluster, name: &str, mut metadata: Value, spec: Value) -> Result<K>
where
    K: KubeObject + Serialize + Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    metadata["name"] = name.into();
    let object = json!({
        "apiVersion": K::api_version(&()),
        "kind": K::kind(&()),
        "metadata": metadata,
        "spec": spec,
    });
    Ok(cluster.api().create(&Default::default(), &serde_json::from_value(object)?).await?)
}

/// Removes all that `verify` created. A PublicIP that existed before becomes Available again, and
/// an address from a range returns to it.
pub async fn clean_up(cluster: &Cluster, existing: &[PublicIP]) -> Result<()> {
    let (claims, public_ips) = (cluster.api::<PublicIPClaim>(), cluster.all::<PublicIP>());
    let addresses = claims.get_opt(NAME).await?.map(|claim| claim.addresses()).unwrap_or_default();
    let before = |name: &String| existing.iter().find(|one| one.name_any() == *name);
    for name in addresses.iter().copied().map(object_name) {
        let policy = if before(&name).is_some() { "Retain" } else { "Delete" };
        merge(&public_ips, &name, json!({"spec": {"reclaimPolicy": policy}})).await?;
    }
    // Detach and delete the claim directly, because deleting a namespace starts only after some
    // seconds.
    for workload in crate::workload::naming(cluster, NAME).await? {
        workload.drop_claim(cluster, NAME).await?;
    }
    claims.delete_collection(&Default::default(), &Default::default()).await?;
    cluster.all::<Namespace>().delete(&cluster.namespace, &Default::default()).await?;
    cluster
        .until("the claim is gone", async || {
            Ok(wait::unless(claims.get_opt(NAME).await?.is_none(), ""))
        })
        .await?;
    for was in addresses.iter().filter_map(|ip| before(&object_name(*ip))) {
        let spec = json!({"claimRef": null, "reclaimPolicy": was.spec.reclaim_policy});
        merge(&public_ips, &was.name_any(), json!({"spec": spec})).await?;
    }
    Ok(())
}
