//! The Service API as the Kubernetes docs define it, on real packets. SCTP is in the packet tests.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use lodestone_api::address::object_name;
use lodestone_api::condition::READY;
use lodestone_api::{PublicIP, PublicIPClass};
use lodestone_tests::manifest::{
    HTTP, Manifest, TCP_ECHO, TOOLBOX_HTTP, UDP_ECHO, claim, class, load_balancer, toolbox,
};
use lodestone_tests::{Class, Family, Host, Namespace, Probe, Scenario, eventually, until_held};
use serde_json::{Value, json};
use tokio::net::TcpSocket;
use xtask::process::Run;

use crate::steps::{deploy, until_ingress, until_reason, until_served};

/// Enough connections that the chance of missing one of two pods is one in a billion.
const CONNECTIONS: usize = 31;
/// A port below the ephemeral range, so that no other scenario's connection uses it.
const CLIENT_PORT: u16 = 20_053;

async fn pods_behind(address: IpAddr) -> Result<BTreeSet<String>> {
    let mut pods = BTreeSet::new();
    for _ in 0..CONNECTIONS {
        pods.insert(Probe::from(Host::Client).page(address, HTTP).await?.pod);
    }
    Ok(pods)
}

async fn until_spread_over(address: IpAddr, count: usize) {
    eventually(&format!("{address} reaches {count} pods"), async || {
        let pods = pods_behind(address).await?;
        ensure!(pods.len() == count, "it reaches {pods:?}");
        Ok(())
    })
    .await;
}

async fn edit(user: &Namespace, spec: Value) {
    user.patch::<Service>("web", json!({"spec": spec})).await;
}

fn selectorless() -> Manifest<Service> {
    let ports = json!([{"name": "http", "port": HTTP}]);
    load_balancer("web")
        .claiming("web")
        .spec(json!({"selector": null, "ipFamilyPolicy": "SingleStack", "ports": ports}))
}

fn slice(name: &str, port: u16, address: IpAddr, conditions: Value) -> Manifest<EndpointSlice> {
    Manifest::new(name).labelled("kubernetes.io/service-name", "web").with(json!({
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": port}],
        "endpoints": [{"addresses": [address], "conditions": conditions}],
    }))
}

#[tokio::test]
async fn named_ports_and_mixed_protocols_are_served_with_no_node_ports() {
    let scenario = Scenario::shared().await;
    let mut app = toolbox("web");
    let mut containers = scenario
        .create(app.clone().replicas(0))
        .await
        .spec
        .unwrap()
        .template
        .spec
        .unwrap()
        .containers;
    containers[0].ports =
        serde_json::from_value(json!([{"name": "page", "containerPort": TOOLBOX_HTTP}])).unwrap();
    app = app.pod_spec(json!({"containers": containers}));
    scenario.update(app).await;
    scenario.create(claim("web").dual()).await;
    let spec = json!({
        "allocateLoadBalancerNodePorts": false,
        "ipFamilyPolicy": "SingleStack",
        "ports": [
            {"name": "tcp", "port": 53, "targetPort": "page"},
            {"name": "udp", "port": 53, "targetPort": UDP_ECHO, "protocol": "UDP"},
        ],
    });
    scenario.create(load_balancer("web").claiming("web").spec(spec)).await;
    let addresses = scenario.until_ready("web").await;
    until_ingress(&scenario, "web", &addresses[..1]).await;

    edit(&scenario, json!({"ipFamilyPolicy": "PreferDualStack"})).await;
    until_ingress(&scenario, "web", &addresses).await;
    for address in addresses {
        let client = Probe::from(Host::Client);
        let page =
            eventually("the page is served", async || client.impatient().page(address, 53).await);
        assert_eq!(page.await.client, Host::Client.address(Family::of(address)));
        client.echo_udp(address, 53, 512).await.unwrap();
    }
}

#[tokio::test]
async fn affinity_and_the_local_policy_each_keep_a_client_on_one_pod() {
    let scenario = Scenario::shared().await;
    let class = Class::on(&scenario, &[Host::Node(1)]).await;
    scenario.create(class.claim("web")).await;
    for (name, node) in [("left", Host::Node(2)), ("right", Host::Node(3))] {
        let labels = json!({"template": {"metadata": {"labels": {"tier": "web"}}}});
        scenario.create(toolbox(name).on(node).spec(labels)).await;
    }
    let selector = json!({"selector": {"app": null, "tier": "web"}});
    scenario.create(load_balancer("web").claiming("web").spec(selector)).await;
    let address = scenario.until_ready("web").await[0];
    until_spread_over(address, 2).await;

    edit(&scenario, json!({"sessionAffinity": "ClientIP"})).await;
    until_spread_over(address, 1).await;
    // Affinity does not depend on which node attracts the address.
    let chosen = pods_behind(address).await.unwrap();
    for node in [Host::Node(2), Host::Node(3)] {
        class.allow(&[node]).await;
        until_held(&[address], &scenario.nodes(), &[node]).await;
        assert_eq!(pods_behind(address).await.unwrap(), chosen);
    }
    edit(&scenario, json!({"sessionAffinity": "None"})).await;
    until_spread_over(address, 2).await;

    edit(&scenario, json!({"externalTrafficPolicy": "Local"})).await;
    let pods =
        [scenario.until_running("left").await, scenario.until_running("right").await].concat();
    eventually("only the attracting node's pod is reached", async || {
        let nodes = scenario.get::<PublicIP>(&object_name(address)).await.status.unwrap().nodes;
        let local = pods.iter().filter(|pod| nodes.contains(&pod.node.to_string()));
        let reached = pods_behind(address).await?;
        ensure!(
            reached == local.map(|pod| pod.name.clone()).collect(),
            "{nodes:?} reach {reached:?}"
        );
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn source_ranges_admit_only_the_clients_that_they_name() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web").dual()).await;
    scenario.create(toolbox("web")).await;
    let ranges = json!({"loadBalancerSourceRanges": [" 198.51.100.0/24", "2001:db8:100::/64 "]});
    scenario.create(load_balancer("web").claiming("web").spec(ranges)).await;
    for address in scenario.until_ready("web").await {
        Probe::from(Host::Client).page(address, HTTP).await.unwrap();
        Probe::from(Host::Control).impatient().connect(address, HTTP).await.unwrap_err();
    }
    edit(&scenario, json!({"loadBalancerSourceRanges": null})).await;
    for address in scenario.until_ready("web").await {
        let other = Probe::from(Host::Control).impatient();
        eventually("anyone is admitted", async || other.page(address, HTTP).await).await;
    }
}

#[tokio::test]
async fn an_address_with_no_endpoint_refuses_connections_and_answers_ping() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web").dual()).await;
    scenario.create(load_balancer("web").claiming("web")).await;
    until_reason(&scenario, "web", READY, "NoReadyEndpoints").await;
    let client = Probe::from(Host::Client).impatient();
    for address in scenario.until_bound("web").await {
        eventually("TCP and UDP are refused", async || {
            let tcp = client.connect(address, HTTP).await.map(drop);
            for outcome in [tcp, client.echo_udp(address, UDP_ECHO, 64).await] {
                let error =
                    outcome.as_ref().err().and_then(|error| error.downcast_ref::<std::io::Error>());
                ensure!(
                    error.is_some_and(|e| e.kind() == ErrorKind::ConnectionRefused),
                    "{outcome:?}"
                );
            }
            Ok(())
        })
        .await;
        let ping = ["ping", "-c1", "-W1", &address.to_string()];
        eventually("ping is answered", async || Host::Client.command("busybox").args(ping).read())
            .await;
    }
}

#[tokio::test]
async fn one_client_port_calls_one_pod_at_two_addresses() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web")).await;
    scenario.create(claim("other")).await;
    scenario
        .create(load_balancer("other").claiming("other").spec(json!({"selector": {"app": "web"}})))
        .await;
    deploy(&scenario, "web", "web").await;
    let addresses = [scenario.until_ready("web").await[0], scenario.until_ready("other").await[0]];

    let call = async |address| {
        let client = Probe::from(Host::Client)
            .bound_to(SocketAddr::new(Host::Client.address(Family::V4), CLIENT_PORT));
        client.connect(address, TCP_ECHO).await.unwrap()
    };
    let (mut first, mut second) = (call(addresses[0]).await, call(addresses[1]).await);
    for size in [1, 100_000] {
        tokio::try_join!(first.echo(size), second.echo(size + 1)).unwrap();
    }
}

#[tokio::test]
async fn a_pod_that_is_not_ready_is_served_if_the_service_publishes_it() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web")).await;
    let never_ready = json!({"readinessGates": [{"conditionType": "lodestone.test/never"}]});
    scenario.create(toolbox("web").pod_spec(never_ready)).await;
    scenario.create(load_balancer("web").claiming("web")).await;
    eventually("the pod is an endpoint", async || {
        let slices = scenario.api::<EndpointSlice>().list(&ListParams::default()).await?;
        ensure!(slices.iter().any(|slice| !slice.endpoints.is_empty()), "it has no address");
        Ok(())
    })
    .await;
    until_reason(&scenario, "web", READY, "NoReadyEndpoints").await;
    edit(&scenario, json!({"publishNotReadyAddresses": true})).await;
    let address = scenario.until_ready("web").await[0];
    let client = Probe::from(Host::Client).impatient();
    eventually("the pod is served", async || client.page(address, HTTP).await).await;
}

#[tokio::test]
async fn slices_add_up_and_a_terminating_endpoint_is_the_last_resort() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web")).await;
    scenario.create(selectorless()).await;
    scenario.create(toolbox("app").replicas(2)).await;
    let pods = scenario.until_running("app").await;
    let of = |n: usize, conditions| {
        slice(&pods[n].name, TOOLBOX_HTTP, pods[n].address(Family::V4), conditions)
    };
    scenario.create(of(0, json!({"ready": true}))).await;
    scenario.create(of(1, json!({"ready": true}))).await;
    let address = scenario.until_ready("web").await[0];
    until_spread_over(address, 2).await;

    scenario.update(of(0, json!({"ready": false, "serving": true, "terminating": true}))).await;
    until_spread_over(address, 1).await;
    until_served(address, &pods[1].name).await;
    scenario.update(of(1, json!({"ready": false}))).await;
    until_served(address, &pods[0].name).await;
}

#[tokio::test]
async fn a_host_network_pod_is_served_on_its_services_ports_alone() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web").dual()).await;
    scenario.create(toolbox("web").on(Host::Node(3)).pod_spec(json!({"hostNetwork": true}))).await;
    scenario.create(load_balancer("web").claiming("web")).await;
    let client = Probe::from(Host::Client);
    for address in scenario.until_ready("web").await {
        let page = client.page(address, HTTP).await.unwrap();
        assert_eq!(page.client, Host::Client.address(Family::of(address)));
        client.echo_udp(address, UDP_ECHO, 512).await.unwrap();
        client.impatient().connect(address, TOOLBOX_HTTP).await.unwrap_err();
    }
}

#[tokio::test]
async fn an_endpoint_outside_the_cluster_is_served_once_the_class_allows_it() {
    let scenario = Scenario::shared().await;
    let name = scenario.unique("outside");
    scenario.create(class(&name, &["203.0.113.30"])).await;
    let outside = Host::Client.address(Family::V4);
    let socket = Host::Client.within(TcpSocket::new_v4).unwrap().unwrap();
    socket.bind(SocketAddr::new(outside, 0)).unwrap();
    let server = socket.listen(1).unwrap();
    scenario.create(claim("web").class(&name)).await;
    scenario.create(selectorless()).await;
    scenario.create(slice("web", server.local_addr().unwrap().port(), outside, json!({}))).await;
    scenario.until_event("web", "EndpointIgnored").await;

    let allowed = json!({"spec": {"parameters": {"externalEndpoints": [outside]}}});
    scenario.patch::<PublicIPClass>(&name, allowed).await;
    let address = scenario.until_ready("web").await[0];
    let mut connection = Probe::from(Host::Control).connect(address, HTTP).await.unwrap();
    let echo = async {
        let (mut stream, peer) = server.accept().await.unwrap();
        assert_eq!(peer.ip(), address);
        let (mut reader, mut writer) = stream.split();
        tokio::io::copy(&mut reader, &mut writer).await
    };
    tokio::select! {
        echoed = connection.echo(100_000) => echoed.unwrap(),
        end = echo => panic!("the connection ended: {end:?}"),
    }
}
