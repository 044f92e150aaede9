//! The announcing node and the pod's node are in different subnets.

use std::net::{IpAddr, SocketAddr};

use anyhow::ensure;
use etherparse::PacketBuilder;
use k8s_openapi::api::core::v1::Secret;
use lodestone_ebpf::{ProbeKey, tunnel};
use lodestone_tests::manifest::{HTTP, TCP_ECHO, UDP_ECHO, toolbox};
use lodestone_tests::{
    Class, Family, Host, Metrics, Netns, Probe, Scenario, Workloads, eventually, until_routed,
};
use serde_json::json;
use xtask::lab::NAMESPACE;

use crate::{NODES, serve};

const ANNOUNCER: Host = NODES[0];
const PODS: Host = NODES[2];

#[tokio::test]
async fn full_size_packets_get_through() {
    let scenario = Scenario::shared().await;
    let class = Class::routed(&scenario, &[ANNOUNCER]).await;
    let client = Probe::from(Host::Client);
    // Each protocol has its own address, so that neither finds the path MTU already cached.
    let over_tcp = serve(&scenario, &class, PODS).await;
    let second = scenario.another_namespace("udp").await;
    let over_udp = serve(&second, &class, PODS).await;

    for address in over_tcp.addresses {
        client.connect(address, TCP_ECHO).await.unwrap().echo(1_000_000).await.unwrap();
    }
    for (address, size) in over_udp.addresses.into_iter().zip([1472, 1452]) {
        // The first datagram draws the ICMP error that makes the client fragment.
        let echo = async || client.impatient().echo_udp(address, UDP_ECHO, size).await;
        eventually(&format!("a full-size datagram to {address} comes back"), echo).await;
        client.echo_udp(address, UDP_ECHO, 5000).await.unwrap();
    }
}

#[tokio::test]
async fn a_masqueraded_pod_cannot_use_the_tunnel() {
    let scenario = Scenario::shared().await;
    scenario.create(toolbox("other").on(ANNOUNCER)).await;
    let web = serve(&scenario, &Class::routed(&scenario, &[ANNOUNCER]).await, PODS).await;
    let other = scenario.until_running("other").await.remove(0);
    let secret: Secret = scenario.in_namespace(NAMESPACE).get("lodestone-probe-key").await;
    let key: ProbeKey = bytemuck::pod_read_unaligned(&secret.data.unwrap()["key"].0);

    // Each packet is the client's datagram to the Service, encapsulated as a node would do it.
    let client = Probe::from(Host::Client).udp(web.addresses[0], UDP_ECHO).unwrap();
    let (SocketAddr::V4(from), IpAddr::V4(to)) = (client.local_addr().unwrap(), web.addresses[0])
    else {
        panic!("IPv4 comes first");
    };
    let send = async |sender: Probe, cookie: u64, text: &str| {
        let mut wrapped = cookie.to_ne_bytes().to_vec();
        let inner = PacketBuilder::ipv4(from.ip().octets(), to.octets(), 64);
        inner.udp(from.port(), UDP_ECHO).write(&mut wrapped, text.as_bytes()).unwrap();
        let socket = sender.udp(PODS.address(Family::V4), tunnel::PORT).unwrap();
        socket.send(&wrapped).await.unwrap();
    };
    let refused = async || {
        Metrics::of(PODS).await.sum("lodestone_drops_total", &[("reason", "tunnel_refused")])
    };

    // Masquerading gives the pod its node's address, but the pod cannot know the tunnel's cookie.
    let (cookie, before) = (key.tunnel_cookie(), refused().await);
    Probe::from(&other).page(web.addresses[0], HTTP).await.unwrap();
    send(Probe::from(&other), !cookie, "pod").await;
    send(Probe::from(Host::Control), cookie, "stranger").await;
    eventually("the stranger's packet is counted", async || {
        ensure!(refused().await > before, "it is not");
        Ok(())
    })
    .await;
    send(Probe::from(ANNOUNCER), cookie, "node").await;
    let mut echo = [0; 16];
    let first = tokio::time::timeout(xtask::process::PATIENCE, client.recv(&mut echo)).await;
    assert_eq!(&echo[..first.unwrap().unwrap()], b"node");
}

#[tokio::test]
async fn where_the_router_filters_sources_packets_leave_through_an_announcer() {
    let scenario = Scenario::shared().await;
    let class = Class::routed(&scenario, &[ANNOUNCER]).await;
    let workloads = Workloads::on(PODS, &scenario, &class).await;
    until_routed(&workloads.addresses(), &[ANNOUNCER]).await;

    let rule = |address: IpAddr| {
        let family = if address.is_ipv4() { "ip" } else { "ip6" };
        format!("{family} saddr {address} fib saddr . iif oif missing drop; ")
    };
    let rules: String = workloads.addresses().into_iter().map(rule).collect();
    let chain = format!("chain strict {{ type filter hook prerouting priority 0; {rules}}}");
    let _filter = Netns::from(Host::Router).add_table("inet sources", &chain);
    let client = Probe::from(Host::Client);
    client.impatient().page(workloads.web.addresses[0], HTTP).await.unwrap_err();

    class.edit_bgp(json!({"fabricFiltersSources": true})).await;
    eventually("every kind of connection works", async || workloads.serves().await).await;
    for &address in &workloads.web.addresses {
        client.connect(address, TCP_ECHO).await.unwrap().echo(1_000_000).await.unwrap();
    }
}
