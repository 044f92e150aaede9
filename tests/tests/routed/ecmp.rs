//! Many nodes announce one address.

use k8s_openapi::api::core::v1::Service;
use lodestone_api::PublicIPClaim;
use lodestone_tests::manifest::{HTTP, TCP_ECHO, toolbox};
use lodestone_tests::{Class, Host, Metrics, Probe, Scenario, Workloads, until_routed};
use serde_json::json;

use crate::{NODES, serve};

#[tokio::test]
async fn every_kind_of_connection_survives_the_router_rehashing() {
    let scenario = Scenario::shared().await;
    let class = Class::routed(&scenario, &NODES).await;
    let workloads = Workloads::on(NODES[2], &scenario, &class).await;
    workloads.serves().await.unwrap();
    until_routed(&workloads.addresses(), &NODES).await;
    let lists_all = |claim: &PublicIPClaim| claim.status.iter().any(|s| s.nodes.len() == 3);
    scenario.until("web", "lists every node", lists_all).await;
    let mut traffic = workloads.open_connections(48).await;

    // Whichever node a connection began on, one of these steps moves it to a node new to it.
    for nodes in [&NODES[..1], &NODES[1..2], &NODES[2..], &NODES] {
        traffic
            .survive(&format!("{nodes:?} announce"), async {
                class.allow(nodes).await;
                until_routed(&workloads.addresses(), nodes).await;
            })
            .await;
        workloads.serves().await.unwrap();
    }
    for node in &NODES[..2] {
        let metrics = Metrics::of(*node).await;
        for address in workloads.addresses() {
            let steered = [("address", &*address.to_string()), ("direction", "steered")];
            assert!(metrics.sum("lodestone_packets_total", &steered) > 0.0, "{node}, {address}");
        }
    }
}

#[tokio::test]
async fn under_local_only_nodes_with_ready_pods_announce() {
    let scenario = Scenario::shared().await;
    let web = serve(&scenario, &Class::routed(&scenario, &NODES).await, NODES[0]).await;
    let client = Probe::from(Host::Client);
    let mut connection = client.connect(web.addresses[0], TCP_ECHO).await.unwrap();
    scenario.patch::<Service>("web", json!({"spec": {"externalTrafficPolicy": "Local"}})).await;
    until_routed(&web.addresses, &NODES[..1]).await;
    connection.echo(64).await.unwrap();

    scenario.update(toolbox("web").on(NODES[1])).await;
    until_routed(&web.addresses, &NODES[1..2]).await;
    let moved = scenario.until_running("web").await.remove(0);
    assert_eq!(client.page(web.addresses[1], HTTP).await.unwrap().pod, moved.name);

    // With no pod the route is withdrawn, so another site that announces it can take the traffic.
    scenario.update(toolbox("web").replicas(0)).await;
    until_routed(&web.addresses, &[]).await;
}
