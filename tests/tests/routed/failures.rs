//! Agents, controllers and nodes come and go.

use std::fs;
use std::time::Duration;

use anyhow::ensure;
use futures::future::join_all;
use k8s_openapi::api::core::v1::Node;
use lodestone_tests::manifest::UDP_ECHO;
use lodestone_tests::{
    Class, Host, Lab, Metrics, Scenario, UdpStream, Workloads, eventually, next_hops, until_routed,
};
use serde_json::json;
use xtask::lab::{CONTROLLER, NAMESPACE, bird};

use crate::{NODES, serve};

/// How many routes BIRD has added, replaced and removed, and how often BFD has gone down.
fn changes_at_the_router() -> [usize; 4] {
    let log = fs::read_to_string(Host::Router.dir().join("bird.log")).unwrap();
    ["> added", "> replaced", "> removed", "from Up to"].map(|event| log.matches(event).count())
}

async fn until_sessions_have(routes: usize) {
    eventually("every node has sent its routes", async || {
        for node in NODES {
            let sent = Metrics::of(node).await.sum("lodestone_bgp_routes", &[]);
            ensure!(sent == routes as f64, "{node} has sent {sent}");
        }
        let protocols = bird::birdc("show protocols")?;
        ensure!(protocols.matches("Established").count() == NODES.len(), "{protocols}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn upgrades_change_no_route_and_a_dead_node_is_withdrawn() {
    let scenario = Scenario::exclusive().await;
    let workloads =
        Workloads::on(NODES[2], &scenario, &Class::routed(&scenario, &NODES).await).await;
    let addresses = workloads.addresses();
    until_routed(&addresses, &NODES).await;
    until_sessions_have(addresses.len()).await;
    let (mut traffic, before) = (workloads.open_connections(24).await, changes_at_the_router());
    assert!(before[0] >= NODES.len() * addresses.len(), "BIRD logs its routes");

    traffic
        .survive_without_loss("agents and controllers are upgraded", async {
            scenario
                .helm_upgrade(&[
                    "agent.logLevel=info\\,aya=warn",
                    "controller.logLevel=info\\,kube=warn",
                ])
                .await;
            until_sessions_have(addresses.len()).await;
        })
        .await;
    assert_eq!(changes_at_the_router(), before);

    let cordon = async |is_on: bool| {
        scenario.patch::<Node>("node2", json!({"spec": {"unschedulable": is_on}})).await;
    };
    traffic
        .survive("a node is cordoned", async {
            cordon(true).await;
            until_routed(&addresses, &[NODES[0], NODES[2]]).await;
            cordon(false).await;
            until_routed(&addresses, &NODES).await;
        })
        .await;

    traffic
        .survive("a node is cut off, with the control plane stopped", async {
            scenario.disturb(|lab| lab.stop_control_plane().and(lab.cut(NODES[0]))).await;
            until_routed(&addresses, &NODES[1..]).await;
            workloads.serves().await.unwrap();
        })
        .await;
    assert!(changes_at_the_router()[3] > before[3], "it was BFD that noticed");
    traffic
        .survive("it returns", async {
            scenario.disturb(|lab| lab.heal(NODES[0])).await;
            until_routed(&addresses, &NODES).await;
        })
        .await;
    scenario.disturb(Lab::start_control_plane).await;
}

#[tokio::test]
async fn a_rebooted_node_announces_nothing_until_it_can_serve() {
    const REBOOTED: Host = NODES[0];
    let scenario = Scenario::exclusive().await;
    let web = serve(&scenario, &Class::routed(&scenario, &NODES[..2]).await, NODES[2]).await;
    until_routed(&web.addresses, &NODES[..2]).await;
    let system = scenario.in_namespace(NAMESPACE);
    let scale = async |replicas| system.kubectl(&["scale", CONTROLLER, replicas]).await.unwrap();
    scale("--replicas=0").await;
    let controllers = "--selector=app.kubernetes.io/component=controller";
    system.kubectl(&["wait", "--for=delete", "pods", controllers, "--timeout=180s"]).await.unwrap();

    // The rebooted agent attaches its programs but has no state. The other node keeps its routes.
    scenario.disturb(|lab| lab.reboot(REBOOTED)).await;
    until_routed(&web.addresses, &NODES[1..2]).await;
    eventually("the agent has started", async || {
        ensure!(Metrics::of(REBOOTED).await.sum("lodestone_hook", &[]) > 0.0, "it has no hook");
        Ok(())
    })
    .await;
    assert_eq!(Metrics::of(REBOOTED).await.sum("lodestone_bgp_establishments_total", &[]), 0.0);
    assert_eq!(next_hops(web.addresses[0]).await.unwrap(), NODES[1..2]);

    // With this many flows, the router hashes some to the node as soon as it has a route.
    let target = (web.addresses[0], UDP_ECHO).into();
    let udp_streams =
        join_all((0..24).map(|_| UdpStream::start(target, Duration::from_millis(20)))).await;
    let marks = join_all(udp_streams.iter().map(UdpStream::mark)).await;
    scale("--replicas=1").await;
    until_routed(&web.addresses, &NODES[..2]).await;
    for (udp_stream, mark) in udp_streams.iter().zip(marks) {
        assert_eq!(udp_stream.since(mark).await.lost, 0);
    }
    let steered = [("direction", "steered")];
    assert!(Metrics::of(REBOOTED).await.sum("lodestone_packets_total", &steered) > 0.0);
}
