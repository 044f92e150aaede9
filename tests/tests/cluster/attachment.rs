//! A claim moves between Services, is shared by them, and follows their changes.

use std::cell::Cell;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use lodestone_api::condition::{ATTACHED, READY};
use lodestone_api::{LOAD_BALANCER_CLASS, PublicIPClaim};
use lodestone_tests::manifest::{
    HTTP, Manifest, TCP_ECHO, TOOLBOX_HTTP, UDP_ECHO, claim, load_balancer, toolbox,
};
use lodestone_tests::{Family, Host, Probe, Scenario, eventually, neighbour};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use xtask::process::PATIENCE;

use crate::steps::*;

fn http_on(port: u16) -> Value {
    json!({"ports": [{"name": "http", "port": port, "targetPort": TOOLBOX_HTTP}]})
}

async fn until_closed(address: IpAddr, port: u16) {
    eventually(&format!("{address} does not serve port {port}"), async || {
        let outcome = Probe::from(Host::Client).impatient().connect(address, port).await;
        ensure!(outcome.is_err(), "it does");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn a_claim_moves_with_one_edit_on_each_service_in_either_order() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    tenant.create(claim("web")).await;
    let (blue, green) = tokio::join!(deploy(&tenant, "blue", ""), deploy(&tenant, "green", "web"));
    let address = tenant.until_ready("web").await[0];

    // Annotate the new Service first. Green keeps the claim until its annotation is removed.
    annotate(&tenant, "blue", Some("web")).await;
    let event = until_unattached(&tenant, "blue", "ClaimInUse").await;
    assert!(event.contains("green") && event.contains("activeTarget"), "{event}");
    assert_eq!(Probe::from(Host::Client).page(address, HTTP).await.unwrap().pod, green);
    annotate(&tenant, "green", None).await;
    until_served(address, &blue).await;
    until_ingress(&tenant, "green", &[]).await;
    let status = until_ingress(&tenant, "blue", &[address]).await.status.unwrap();
    assert_eq!(status.load_balancer.unwrap().ingress.unwrap()[0].ip_mode.as_deref(), Some("Proxy"));

    // Remove the old Service's annotation first.
    annotate(&tenant, "blue", None).await;
    until_reason(&tenant, "web", ATTACHED, "Unattached").await;
    annotate(&tenant, "green", Some("web")).await;
    until_served(address, &green).await;
    until_ingress(&tenant, "blue", &[]).await;
}

#[tokio::test]
async fn active_target_cuts_over_with_no_gap_while_old_connections_drain() {
    let scenario = Scenario::shared().await;
    let (tenant, client) = (scenario.tenant("tenant").await, Probe::from(Host::Client));
    tenant.create(claim("web")).await;
    let blue = deploy(&tenant, "blue", "web").await;
    let address = tenant.until_ready("web").await[0];
    let mut old = client.connect(address, TCP_ECHO).await.unwrap();

    let done = Cell::new(false);
    let requests = async {
        while !done.get() {
            // The requests use UDP, because TCP would hide a gap by retransmitting.
            let socket = client.udp(address, UDP_ECHO).unwrap();
            socket.send(b"once").await.unwrap();
            timeout(PATIENCE, socket.recv(&mut [0; 4]))
                .await
                .expect("no datagram is lost")
                .unwrap();
            sleep(Duration::from_millis(2)).await;
        }
    };
    let cutover = async {
        tenant.create(load_balancer("green").claiming("web")).await;
        tenant.update(claim("web").spec(json!({"activeTarget": {"name": "green"}}))).await;
        until_reason(&tenant, "web", ATTACHED, "CutoverPending").await;
        assert_eq!(client.page(address, HTTP).await.unwrap().pod, blue);
        tenant.create(toolbox("green")).await;
        until_reason(&tenant, "web", ATTACHED, "Attached").await;
        tenant.until_ready("web").await;
        let green = tenant.until_running("green").await.remove(0).name;
        assert_eq!(client.page(address, HTTP).await.unwrap().pod, green);
        done.set(true);
    };
    tokio::join!(requests, cutover);
    old.echo(100_000).await.unwrap();
    until_unattached(&tenant, "blue", "ClaimInUse").await;
}

#[tokio::test]
async fn a_shared_claim_serves_disjoint_ports_and_only_in_its_own_namespace() {
    let scenario = Scenario::shared().await;
    let (tenant, client) = (scenario.tenant("tenant").await, Probe::from(Host::Client));
    tenant.create(claim("shared").spec(json!({"sharing": "Shared"}))).await;
    let (web, mail) = tokio::join!(deploy(&tenant, "web", "shared"), deploy(&tenant, "mail", ""));
    let address = tenant.until_ready("shared").await[0];

    annotate(&tenant, "mail", Some("shared")).await;
    assert!(until_unattached(&tenant, "mail", "PortInUse").await.contains("TCP/80"));
    tenant.update(load_balancer("mail").spec(http_on(25))).await;
    until_ingress(&tenant, "mail", &[address]).await;
    let has_both = |claim: &PublicIPClaim| claim.status.iter().any(|s| s.attached_to.len() == 2);
    tenant.until("shared", "has both Services", has_both).await;
    tenant.until_ready("shared").await;
    assert_eq!(client.page(address, HTTP).await.unwrap().pod, web);
    assert_eq!(client.page(address, 25).await.unwrap().pod, mail);

    let rival = scenario.another_namespace("rival").await.tenant("tenant").await;
    for (service, claim) in [("a", "shared".into()), ("b", format!("{}/shared", tenant.name()))] {
        rival.create(load_balancer(service).claiming(&claim).spec(http_on(443))).await;
        until_unattached(&rival, service, "ClaimNotFound").await;
    }
}

#[tokio::test]
async fn a_service_is_followed_through_changes_of_ports_families_type_and_class() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    let edit = async |spec| tenant.patch::<Service>("web", json!({"spec": spec})).await;
    tenant.create(claim("web").dual()).await;
    let pod = deploy(&tenant, "web", "web").await;
    let held = tenant.until_ready("web").await;

    edit(http_on(81)).await;
    until_closed(held[0], HTTP).await;
    assert_eq!(Probe::from(Host::Client).page(held[0], 81).await.unwrap().pod, pod);
    edit(http_on(HTTP)).await;

    edit(json!({"ipFamilyPolicy": "SingleStack"})).await;
    until_ingress(&tenant, "web", &held[..1]).await;
    until_closed(held[1], HTTP).await;
    until_served(held[0], &pod).await;
    edit(json!({"ipFamilyPolicy": "RequireDualStack"})).await;
    until_served(held[1], &pod).await;

    edit(json!({"type": "ClusterIP"})).await;
    tenant.until_event("web", "NotALoadBalancer").await;
    until_closed(held[0], HTTP).await;
    edit(json!({"type": "LoadBalancer", "loadBalancerClass": "example.com/other"})).await;
    tenant.until_event("web", "OtherLoadBalancerClass").await;
    until_reason(&tenant, "web", ATTACHED, "OtherLoadBalancerClass").await;
    edit(json!({"type": "ClusterIP", "loadBalancerClass": null})).await;
    edit(json!({"type": "LoadBalancer", "loadBalancerClass": LOAD_BALANCER_CLASS})).await;
    until_ingress(&tenant, "web", &held).await;
    until_served(held[0], &pod).await;
}

#[tokio::test]
async fn services_that_are_not_ours_are_never_written_to() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web")).await;
    scenario.until_bound("web").await;
    let other = json!({"loadBalancerClass": "example.com/other"});
    let other = scenario.create(load_balancer("other").claiming("web").spec(other)).await;
    let bare = scenario.create(load_balancer("bare")).await;

    scenario.until_event("other", "OtherLoadBalancerClass").await;
    assert!(scenario.until_event("bare", "NoClaim").await.contains("Create a PublicIPClaim"));
    assert_eq!(scenario.get::<Service>("other").await, other);
    assert_eq!(scenario.get::<Service>("bare").await, bare);
}

#[tokio::test]
async fn a_status_that_another_load_balancer_rewrites_is_reported_and_not_fought_over() {
    let scenario = Scenario::shared().await;
    let pool = Pool::new(&scenario, 1, json!({})).await;
    let (ours, theirs) = (pool.bind(&scenario, "web").await, pool.address(99));
    scenario.create(load_balancer("web").claiming("web")).await;
    for _ in 0..3 {
        until_ingress(&scenario, "web", &[ours]).await;
        write_ingress(&scenario, "web", &[theirs]).await;
    }
    assert!(scenario.until_event("web", "StatusContested").await.contains(LOAD_BALANCER_CLASS));
    assert_eq!(ingress(&scenario.get("web").await), [theirs]);

    // On detaching, the controller removes only the status that it wrote itself.
    annotate(&scenario, "web", None).await;
    let is_left =
        |service: &Service| service.status.iter().all(|status| status.conditions.is_none());
    assert_eq!(
        ingress(&scenario.until("web", "has no condition of ours", is_left).await),
        [theirs]
    );
}

#[tokio::test]
async fn a_hand_written_endpoint_reaches_only_pods_of_its_own_namespace() {
    let scenario = Scenario::shared().await;
    let victim = scenario.another_namespace("victim").await;
    victim.create(toolbox("app")).await;
    scenario.create(toolbox("app")).await;
    scenario.create(claim("web")).await;
    scenario
        .create(load_balancer("web").claiming("web").spec(json!({
            "selector": null,
            "ipFamilyPolicy": "SingleStack",
            "ports": http_on(HTTP)["ports"],
        })))
        .await;
    let (theirs, own) = tokio::join!(victim.until_running("app"), scenario.until_running("app"));
    let slice = |ips: &[IpAddr]| {
        let endpoints: Vec<_> = ips.iter().map(|ip| json!({"addresses": [ip]})).collect();
        Manifest::<EndpointSlice>::new("web").labelled("kubernetes.io/service-name", "web").with(
            json!({
                "addressType": "IPv4",
                "ports": [{"name": "http", "port": TOOLBOX_HTTP}],
                "endpoints": endpoints,
            }),
        )
    };

    let mut listed = vec![theirs[0].address(Family::V4), Host::Node(1).address(Family::V4)];
    scenario.create(slice(&listed)).await;
    scenario.until_event("web", "EndpointIgnored").await;
    until_reason(&scenario, "web", READY, "NoReadyEndpoints").await;

    listed.push(own[0].address(Family::V4));
    scenario.update(slice(&listed)).await;
    let address = scenario.until_ready("web").await[0];
    for _ in 0..20 {
        assert_eq!(Probe::from(Host::Client).page(address, HTTP).await.unwrap().pod, own[0].name);
    }
}

#[tokio::test]
async fn under_the_local_policy_the_address_follows_its_pod() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("web")).await;
    let local = json!({"externalTrafficPolicy": "Local"});
    scenario.create(load_balancer("web").claiming("web").spec(local)).await;
    scenario.create(toolbox("web").on(Host::Node(3))).await;
    let address = scenario.until_bound("web").await[0];
    for node in [Host::Node(3), Host::Node(2)] {
        scenario.update(toolbox("web").on(node)).await;
        let pod = scenario.until_running("web").await.remove(0).name;
        let is_there =
            |claim: &PublicIPClaim| claim.status.iter().any(|s| s.nodes == [node.to_string()]);
        scenario.until("web", &format!("is on {node}"), is_there).await;
        scenario.until_ready("web").await;
        assert_eq!(neighbour(address).await, Some(node));
        until_served(address, &pod).await;
    }
}
