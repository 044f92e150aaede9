//! The pod network beside Lodestone. `cargo xtask test` runs these in a lab for each CNI.

use std::net::SocketAddr;

use anyhow::Context;
use k8s_openapi::api::core::v1::Service;
use lodestone_tests::manifest::{HTTP, TOOLBOX_HTTP, service, toolbox};
use lodestone_tests::{Family, Host, Page, Probe, RunningPod, Scenario, eventually};
use tokio::net::TcpListener;
use xtask::lab::Lab;

#[tokio::test]
async fn pods_on_different_nodes_see_each_others_addresses() {
    let scenario = Scenario::shared().await;
    scenario.create(toolbox("left").on(Host::Node(1))).await;
    scenario.create(toolbox("right").on(Host::Node(2))).await;
    let left = scenario.until_running("left").await.remove(0);
    let right = scenario.until_running("right").await.remove(0);

    for family in Family::BOTH {
        let page = wget(&scenario, &left, (right.address(family), TOOLBOX_HTTP).into()).await;
        let page = page.unwrap();
        assert_eq!((&page.pod, page.client), (&right.name, left.address(family)));
    }
}

#[tokio::test]
async fn a_pod_leaves_the_cluster_as_its_node() {
    let scenario = Scenario::shared().await;
    scenario.create(toolbox("app")).await;
    let pod = scenario.until_running("app").await.remove(0);

    for family in Family::BOTH {
        let bind = || std::net::TcpListener::bind((Host::Client.address(family), 0));
        let server = Host::Client.within(bind).unwrap().unwrap();
        server.set_nonblocking(true).unwrap();
        let server = TcpListener::from_std(server).unwrap();
        let source = tokio::select! {
            biased;
            accepted = server.accept() => accepted.unwrap().1.ip(),
            failed = wget(&scenario, &pod, server.local_addr().unwrap()) => panic!("{failed:?}"),
        };
        assert_eq!(source, pod.node.address(family));
    }
}

#[tokio::test]
async fn cluster_ips_still_work() {
    let scenario = Scenario::shared().await;
    scenario.create(toolbox("app").on(Host::Node(1))).await;
    let created: Service = scenario.create(service("app")).await;
    let pod = scenario.until_running("app").await.remove(0);

    let cluster_ips = created.spec.unwrap().cluster_ips.unwrap();
    assert_eq!(cluster_ips.len(), 2);
    // Without kube-proxy, Cilium serves the sockets in the node's cgroup, and a probe is outside it.
    let mut caller = None;
    if Lab::attach().unwrap().options().no_kube_proxy {
        scenario.create(toolbox("client").on(Host::Node(2))).await;
        caller = scenario.until_running("client").await.pop();
    }
    for address in cluster_ips {
        let address: std::net::IpAddr = address.parse().unwrap();
        let fetch = async || match &caller {
            None => Ok(Probe::from(Host::Node(2)).impatient().page(address, HTTP).await?.pod),
            Some(caller) => anyhow::Ok(wget(&scenario, caller, (address, HTTP).into()).await?.pod),
        };
        assert_eq!(eventually("the ClusterIP is served", fetch).await, pod.name);
    }
}

/// Fetches a page from the pod's own cgroup, because a CNI may translate ClusterIPs and NodePorts
/// there.
pub async fn wget(
    scenario: &Scenario,
    pod: &RunningPod,
    server: SocketAddr,
) -> anyhow::Result<Page> {
    let url = format!("http://{server}/");
    let page =
        scenario.kubectl(&["exec", &pod.name, "--", "timeout", "5", "wget", "-qO-", &url]).await?;
    let (pod, client) = page.trim().split_once(' ').context("the page has no client")?;
    Ok(Page { pod: pod.into(), client: client.parse()? })
}
