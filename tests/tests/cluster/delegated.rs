//! Services whose packets the CNI serves. Here kube-proxy stands in for its datapath.

use std::net::IpAddr;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use lodestone_api::DATAPATH_ANNOTATION;
use lodestone_api::condition::READY;
use lodestone_tests::manifest::{HTTP, Manifest, TOOLBOX_HTTP, claim, load_balancer, toolbox};
use lodestone_tests::{Family, Host, Probe, Scenario};
use serde_json::json;

use crate::leaks::drops;
use crate::steps::{until_reason, until_served, until_unattached};

const CLOSED_PORT: u16 = 81;
const GATEWAY: &str = "cilium-gateway-shop";

fn slice(name: &str, address: IpAddr, port: (&str, u16)) -> Manifest<EndpointSlice> {
    Manifest::new(name).labelled("kubernetes.io/service-name", GATEWAY).with(json!({
        "addressType": "IPv4",
        "ports": [{"name": port.0, "port": port.1}],
        "endpoints": [{"addresses": [address], "conditions": {"ready": true}}],
    }))
}

async fn closed_port_drops() -> f64 {
    let nodes = (1..=3).map(|number| drops(Host::Node(number), "closed_port"));
    futures::future::join_all(nodes).await.iter().sum()
}

#[tokio::test]
async fn an_annotated_service_is_served_by_the_cni_and_its_closed_ports_are_dropped() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    tenant.create(claim("web").dual()).await;
    tenant.create(toolbox("web")).await;
    tenant.create(load_balancer("web").claiming("web").annotated(DATAPATH_ANNOTATION, "cni")).await;
    let pod = tenant.until_running("web").await.remove(0);
    let message = until_reason(&tenant, "web", READY, "Serving").await;
    assert!(message.contains("The CNI serves"), "{message}");

    let client = Probe::from(Host::Client);
    for address in tenant.until_ready("web").await {
        until_served(address, &pod.name).await;
        // kube-proxy masquerades the client, which our own datapath never does.
        let seen = client.page(address, HTTP).await.unwrap().client;
        assert_ne!(seen, Host::Client.address(Family::of(address)));
        // A packet for a closed port must be dropped, or the node would route it back to the
        // router.
        let before = closed_port_drops().await;
        client.impatient().connect(address, CLOSED_PORT).await.map(drop).unwrap_err();
        assert!(closed_port_drops().await > before);
    }
    let report = tenant.publicip("explain web").await;
    assert!(report.status == Some(0) && report.stdout.contains("served by the CNI"), "{report:?}");
}

#[tokio::test]
async fn a_service_like_ciliums_gateway_is_delegated_unasked_and_reaches_only_its_own_pods() {
    let scenario = Scenario::shared().await;
    let rival = scenario.another_namespace("rival").await;
    for namespace in [&*scenario, &rival] {
        namespace.create(toolbox("web")).await;
    }
    scenario.create(claim("web")).await;
    // The placeholder's port has no name, so kube-proxy sends nothing to it.
    scenario.create(slice("placeholder", [192; 4].into(), ("", 9999))).await;
    let ports = json!([{"name": "port-80", "port": HTTP}]);
    let gateway = load_balancer(GATEWAY)
        .labelled("io.cilium.gateway/owning-gateway", "shop")
        .spec(json!({"selector": null, "ipFamilyPolicy": "SingleStack", "ports": ports}));
    scenario.create(gateway.claiming("web")).await;
    let message = until_reason(&scenario, "web", READY, "Serving").await;
    assert!(message.contains("The CNI serves"), "{message}");

    // A pod stands in for Cilium's proxy.
    let (pod, target) = (scenario.until_running("web").await.remove(0), ("port-80", TOOLBOX_HTTP));
    scenario.create(slice("own", pod.address(Family::V4), target)).await;
    until_served(scenario.until_ready("web").await[0], &pod.name).await;

    let theirs = rival.until_running("web").await[0].address(Family::V4);
    scenario.create(slice("theirs", theirs, target)).await;
    let message = until_unattached(&scenario, GATEWAY, "EndpointNotAllowed").await;
    assert!(message.contains(&theirs.to_string()), "{message}");
}
