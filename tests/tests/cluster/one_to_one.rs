//! Which pod has a whole address (one-to-one NAT), as pods come and go.

use anyhow::ensure;
use k8s_openapi::api::core::v1::Pod;
use lodestone_api::CLAIM_ANNOTATION;
use lodestone_tests::kubevirt::{self, Migration};
use lodestone_tests::manifest::{TCP_ECHO, TOOLBOX_HTTP, UDP_ECHO, claim, identity, toolbox};
use lodestone_tests::{
    Family, Guest, Host, Namespace, Netns, Probe, RunningPod, Scenario, Server, eventually,
};
use serde_json::json;

async fn annotate(user: &Namespace, pod: &str, claims: Option<&str>) {
    user.patch::<Pod>(pod, json!({"metadata": {"annotations": {CLAIM_ANNOTATION: claims}}})).await;
}

/// Waits until the claim's addresses reach `pod`, and are the source of its outbound traffic.
async fn until_has(user: &Namespace, claim: &str, pod: &RunningPod, server: &Server) {
    let addresses = user.until_bound(claim).await;
    eventually(&format!("{} has {claim}", pod.name), async || {
        for &address in &addresses {
            let page = Probe::from(Host::Client).impatient().page(address, TOOLBOX_HTTP).await?;
            ensure!(page.pod == pod.name, "{} has it", page.pod);
        }
        Probe::from(pod).impatient().leaves_as(&addresses, server).await
    })
    .await;
}

#[tokio::test]
async fn an_address_moves_between_pods_and_returns_to_a_rebuilt_one() {
    let scenario = Scenario::shared().await;
    let (tenant, server) = (scenario.tenant("tenant").await, Server::outside());
    let green_pod = || toolbox("green").on(Host::Node(2));
    tenant.create(claim("vm").dual()).await;
    tenant.create(toolbox("blue").on(Host::Node(1)).claiming("vm").pod()).await;
    tenant.create(green_pod().pod()).await;
    let (blue, green) = tokio::join!(tenant.until_pod("blue"), tenant.until_pod("green"));
    until_has(&tenant, "vm", &blue, &server).await;

    // One edit on each pod moves the address, and even an open UDP flow takes the new source.
    let (outside, probe) = (server.at(Family::V4), Probe::from(&green));
    let flow = probe.udp(outside.ip(), outside.port()).unwrap();
    assert_eq!(probe.seen_over_udp(&flow).await.unwrap().ip(), green.node.address(Family::V4));
    annotate(&tenant, "blue", None).await;
    annotate(&tenant, "green", Some("vm")).await;
    until_has(&tenant, "vm", &green, &server).await;
    let addresses = tenant.until_bound("vm").await;
    assert_eq!(probe.seen_over_udp(&flow).await.unwrap().ip(), addresses[0]);
    let as_its_node = Family::BOTH.map(|family| blue.node.address(family));
    let is_ordinary =
        async || Probe::from(&blue).impatient().leaves_as(&as_its_node, &server).await;
    eventually("blue leaves as its node again", is_ordinary).await;

    tenant.delete::<Pod>("green").await;
    tenant.create(green_pod().claiming("vm").lingering().pod()).await;
    let green = tenant.until_pod("green").await;
    until_has(&tenant, "vm", &green, &server).await;

    // When two pods name a claim, the one that has it keeps it, even if younger and terminating.
    annotate(&tenant, "blue", Some("vm")).await;
    tenant.start_deleting::<Pod>("green").await;
    let is_blocked = async || {
        ensure!(
            Probe::from(&blue).impatient().connect_to_server(outside).await.is_err(),
            "it gets out"
        );
        Ok(())
    };
    eventually("blue has no way out", is_blocked).await;
    until_has(&tenant, "vm", &green, &server).await;
    tenant.finish_terminating("green").await;
    until_has(&tenant, "vm", &blue, &server).await;
}

#[tokio::test]
async fn a_pod_with_several_addresses_answers_from_the_one_that_was_called() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("first").dual()).await;
    scenario.create(claim("second").dual()).await;
    scenario.create(toolbox("vm").claiming("first,second")).await;
    let pod = scenario.until_running("vm").await.remove(0);
    let (first, second) =
        tokio::join!(scenario.until_ready("first"), scenario.until_ready("second"));

    // Both datagrams come from one port, so their tuples are identical after translation.
    for (family, called) in Family::BOTH.into_iter().zip(first.iter().zip(&second)) {
        let client = Probe::from(Host::Client);
        for &address in [called.0, called.1] {
            client.connect(address, TCP_ECHO).await.unwrap().echo(10_000).await.unwrap();
            let one_port = client.bound_to((Host::Client.address(family), 7001).into());
            one_port.echo_udp(address, UDP_ECHO, 64).await.unwrap();
        }
    }
    Probe::from(&pod).leaves_as(&first, &Server::outside()).await.unwrap();
}

#[tokio::test]
async fn host_network_pods_are_refused() {
    let scenario = Scenario::shared().await;
    let on_the_host = |name: &str| {
        let idle = json!({"command": ["sleep", "600"], "readinessProbe": null});
        let spec = json!({"hostNetwork": true, "terminationGracePeriodSeconds": 1});
        toolbox(name).on(Host::Node(1)).container(idle).pod_spec(spec)
    };
    scenario.create(claim("one-to-one")).await;
    scenario.create(claim("nat")).await;
    scenario.create(identity("nat")).await;
    scenario.create(on_the_host("one-to-one").claiming("one-to-one").pod()).await;
    scenario.create(on_the_host("nat").pod()).await;

    let server = Server::outside();
    for name in ["one-to-one", "nat"] {
        assert!(scenario.until_event(name, "HostNetwork").await.contains("hostNetwork"));
        let pod = scenario.until_pod(name).await;
        Probe::from(&pod).leaves_as(&[pod.node.address(Family::V4)], &server).await.unwrap();
    }
    let address = scenario.until_bound("one-to-one").await[0];
    assert_eq!(lodestone_tests::neighbour(address).await, None);
}

#[tokio::test]
async fn the_address_follows_a_kubevirt_live_migration_with_its_connections() {
    let scenario = Scenario::shared().await;
    let server = Server::outside();
    scenario.create(claim("vm")).await;
    scenario.create(kubevirt::launcher("source", Host::Node(1), "vm")).await;
    let source = scenario.until_pod("source").await;
    let address = scenario.until_ready("vm").await[0];
    let (guest, _nat) = (Guest::behind(&source), masquerade_binding(&source));
    let (mut open, seen) =
        Probe::from(guest.netns()).connect_to_server(server.at(Family::V4)).await.unwrap();
    assert_eq!(seen.ip(), address);

    // While the guest's memory is copied, both launchers run and the source has the address.
    let migration = Migration::begin(&scenario, "target", Host::Node(2), "vm").await;
    let _nat = masquerade_binding(&migration.target);
    until_has(&scenario, "vm", &source, &server).await;
    open.echo(1000).await.unwrap();

    guest.plug_into(&migration.target);
    migration.switch_over(&scenario).await;
    until_has(&scenario, "vm", &migration.target, &server).await;
    open.echo(100_000).await.unwrap();
}

/// Forwards and masquerades, as a launcher does for a guest with KubeVirt's `masquerade` binding.
fn masquerade_binding(launcher: &RunningPod) -> lodestone_tests::TemporaryChange {
    let launcher = Netns::from(launcher);
    launcher.forward();
    launcher.masquerade()
}
