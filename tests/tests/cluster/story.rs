//! The main story: an address outlives the workloads that it serves.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Service;
use lodestone_api::PublicIPClaim;
use lodestone_api::condition::ATTACHED;
use lodestone_tests::manifest::{HTTP, TCP_ECHO, UDP_ECHO, claim, load_balancer, toolbox};
use lodestone_tests::{
    Family, Host, Lab, Metrics, Page, Probe, RunningPod, Scenario, eventually, neighbour,
    until_routed,
};
use xtask::lab::ALL_AT_ONCE;
use xtask::lab::Fabric;
use xtask::process::Run;

use crate::steps::ingress;

#[tokio::test]
async fn in_xdp_with_kube_proxy() {
    let scenario = Scenario::shared().await;
    an_address_outlives_its_workload(&scenario, "xdp").await;
    assert!(Lab::attach().unwrap().has_kube_proxy_rules());
}

#[tokio::test]
async fn in_xdp_without_kube_proxy() {
    let scenario = Scenario::exclusive().await;
    scenario.disturb(Lab::stop_kube_proxy).await;
    scenario.helm_upgrade(&[]).await;
    an_address_outlives_its_workload(&scenario, "xdp").await;
    crate::inside::reach_from_inside(&scenario).await;
    assert!(!Lab::attach().unwrap().has_kube_proxy_rules());
}

#[tokio::test]
async fn in_tc_with_kube_proxy() {
    let scenario = Scenario::exclusive().await;
    scenario.helm_upgrade(&["agent.hook=tc", ALL_AT_ONCE]).await;
    an_address_outlives_its_workload(&scenario, "tc").await;
    assert!(Lab::attach().unwrap().has_kube_proxy_rules());
}

#[tokio::test]
async fn in_tc_without_kube_proxy() {
    let scenario = Scenario::exclusive().await;
    scenario.disturb(Lab::stop_kube_proxy).await;
    scenario.helm_upgrade(&["agent.hook=tc", ALL_AT_ONCE]).await;
    an_address_outlives_its_workload(&scenario, "tc").await;
    assert!(!Lab::attach().unwrap().has_kube_proxy_rules());
}

async fn an_address_outlives_its_workload(scenario: &Scenario, hook: &str) {
    let tenant = scenario.tenant("tenant").await;

    // A claim binds an address of each family.
    tenant.create(claim("web").dual()).await;
    let held = tenant.until_bound("web").await;
    assert_eq!(held.iter().map(|address| Family::of(*address)).collect::<Vec<_>>(), Family::BOTH);

    // A Service names the claim. Once the claim is Ready, the first attempt must be served.
    tenant.create(toolbox("blue")).await;
    tenant.create(load_balancer("blue").claiming("web")).await;
    tenant.until_ready("web").await;
    let blue = tenant.until_running("blue").await.remove(0);
    serves(&held, &blue, Probe::from(Host::Client)).await.unwrap();
    tenant.until("blue", "shows the addresses", |service| ingress(service) == held).await;
    for node in scenario.nodes() {
        assert_takes_packets_in(hook, node).await;
    }

    // The pod moves, if possible to a node that attracts neither address, so packets are steered.
    let attracting = attracting_nodes(scenario, &held).await;
    let drawbacks = |node: &Host| (attracting.concat().contains(node), *node == blue.node);
    let elsewhere = scenario.nodes().into_iter().min_by_key(drawbacks).unwrap();
    tenant.update(toolbox("blue").on(elsewhere)).await;
    let blue = tenant.until_running("blue").await.remove(0);
    assert_eq!(blue.node, elsewhere);
    let moved = async || serves(&held, &blue, Probe::from(Host::Client).impatient()).await;
    eventually("the moved pod is served", moved).await;
    assert_eq!(attracting_nodes(scenario, &held).await, attracting);
    for (&address, nodes) in held.iter().zip(attracting) {
        let node = nodes.into_iter().find(|node| *node != elsewhere).unwrap();
        eventually(&format!("{node} has steered packets for {address}"), async || {
            Probe::from(Host::Client).page(address, HTTP).await?;
            let steered = [("address", &*address.to_string()), ("direction", "steered")];
            ensure!(Metrics::of(node).await.sum("lodestone_packets_total", &steered) > 0.0);
            Ok(())
        })
        .await;
    }

    // With the Service gone, the addresses are still held, and silent.
    tenant.delete::<Service>("blue").await;
    tenant.until_condition("web", ATTACHED, false).await;
    tokio::join!(until_silent(held[0]), until_silent(held[1]));
    assert_eq!(tenant.until_bound("web").await, held);

    // A different workload takes the claim, and the same addresses answer.
    tenant.create(toolbox("green")).await;
    tenant.create(load_balancer("green").claiming("web")).await;
    tenant.until_ready("web").await;
    let green = tenant.until_running("green").await.remove(0);
    serves(&held, &green, Probe::from(Host::Client)).await.unwrap();
    assert_eq!(tenant.get::<PublicIPClaim>("web").await.addresses(), held);
}

/// Checks that each address reaches `pod` over TCP and UDP, with the client's own source address.
async fn serves(addresses: &[IpAddr], pod: &RunningPod, client: Probe) -> Result<()> {
    for &address in addresses {
        let expected =
            Page { pod: pod.name.clone(), client: Host::Client.address(Family::of(address)) };
        let page = client.page(address, HTTP).await?;
        ensure!(page == expected, "{address} gave {page:?}, not {expected:?}");
        client.echo_udp(address, UDP_ECHO, 1200).await?;
        client.connect(address, TCP_ECHO).await?.echo(200_000).await?;
    }
    Ok(())
}

/// Returns the nodes that attract each address: the one that answers ARP or NDP, or all with BGP.
async fn attracting_nodes(scenario: &Scenario, addresses: &[IpAddr]) -> Vec<Vec<Host>> {
    if Fabric::current() == Fabric::Bgp {
        until_routed(addresses, &scenario.nodes()).await;
        return vec![scenario.nodes(); addresses.len()];
    }
    let mut nodes = Vec::new();
    for &address in addresses {
        let node = neighbour(address).await;
        nodes.push(vec![node.unwrap_or_else(|| panic!("no node answers for {address}"))]);
    }
    nodes
}

/// Waits until no node announces the address or answers ARP or NDP for it, and no node serves a
/// packet that the router still sends to a cached MAC.
async fn until_silent(address: IpAddr) {
    until_routed(&[address], &[]).await;
    eventually(&format!("{address} is silent"), async || {
        let answering = neighbour(address).await;
        ensure!(answering.is_none(), "{answering:?} answers for it");
        let client = Probe::from(Host::Client).impatient();
        let (tcp, udp) =
            tokio::join!(client.connect(address, HTTP), client.echo_udp(address, UDP_ECHO, 64));
        ensure!(tcp.is_err() && udp.is_err(), "it is still served");
        Ok(())
    })
    .await;
}

/// Asserts that the agent's metrics and the kernel both show `hook` on the node's uplink.
async fn assert_takes_packets_in(hook: &str, node: Host) {
    let metrics = Metrics::of(node).await;
    assert_eq!(metrics.sum("lodestone_hook", &[("link", "eth0"), ("hook", hook)]), 1.0, "{node}");
    let link = node.command("ip").args(["link", "show", "eth0"]).read().unwrap();
    assert_eq!(link.contains(" xdp "), hook == "xdp", "{node}: {link}");
}
