//! Each kind of outbound identity, with the pod, the attracting node and the client on different
//! hosts. `cargo xtask test` runs these scenarios in a lab for each CNI.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Service;
use lodestone_api::PublicIPClaim;
use lodestone_tests::manifest::{
    HTTP, TCP_ECHO, TOOLBOX_HTTP, UDP_ECHO, claim, identity, service, toolbox,
};
use lodestone_tests::{
    Attached, Capture, Class, Family, Guest, Host, Lab, Namespace, Netns, Probe, RunningPod,
    Scenario, Server, Workloads, eventually, until_held,
};
use serde_json::json;
use tokio::net::UdpSocket;
use tokio::time::timeout;
use xtask::lab::Cni;
use xtask::workspace;

use crate::pod_network::wget;

const HOLDER: Host = Host::Node(1);
const PODS: Host = Host::Node(2);
const GRE: i32 = 47;
const ESP: i32 = 50;

#[tokio::test]
async fn a_pod_has_a_whole_address_in_and_out() {
    let scenario = Scenario::shared().await;
    let (tenant, server) = (scenario.tenant("tenant").await, Server::outside());
    tenant.create(Class::on(&scenario, &[HOLDER]).await.claim("vm")).await;
    tenant.create(toolbox("vm").on(PODS).claiming("vm")).await;
    let vm = Attached::until_ready(&tenant, "vm").await;
    let (client, pod, capture) =
        (Probe::from(Host::Client), Probe::from(&vm.pod), server.capture());

    for (family, &address) in Family::BOTH.into_iter().zip(&vm.addresses) {
        let page = client.page(address, TOOLBOX_HTTP).await.unwrap();
        assert_eq!((&page.pod, page.client), (&vm.pod.name, Host::Client.address(family)));
        client.connect(address, TCP_ECHO).await.unwrap().echo(200_000).await.unwrap();
        client.echo_udp(address, UDP_ECHO, 1200).await.unwrap();
        client.ping(address).await.unwrap();

        let (outside, own_port) = (server.at(family), SocketAddr::new(vm.pod.address(family), 500));
        let pod_500 = pod.bound_to(own_port);
        let socket = pod_500.udp(outside.ip(), outside.port()).unwrap();
        assert_eq!(pod_500.connect_to_server(outside).await.unwrap().1, (address, 500).into());
        assert_eq!(pod_500.seen_over_udp(&socket).await.unwrap(), (address, 500).into());
        pod.ping(outside.ip()).await.unwrap();
    }
    assert_eq!(capture.sources(), vm.addresses);
    until_held(&vm.addresses, &scenario.nodes(), &[HOLDER]).await;
}

#[tokio::test]
async fn a_whole_address_carries_gre_and_esp() {
    let scenario = Scenario::shared().await;
    scenario.create(Class::on(&scenario, &[HOLDER]).await.claim("vm")).await;
    scenario.create(toolbox("vm").on(PODS).claiming("vm")).await;
    let vm = Attached::until_ready(&scenario, "vm").await;
    for (family, &address) in Family::BOTH.into_iter().zip(&vm.addresses) {
        for protocol in [GRE, ESP] {
            let ends = [Probe::from(&vm.pod), Probe::from(Host::Client)];
            let [inner, outer] = ends.map(|end| end.raw(family, protocol).unwrap());
            let client = Host::Client.address(family);
            assert_eq!(pass(&outer, address, &inner).await, client);
            assert_eq!(pass(&inner, client, &outer).await, address);
        }
    }
}

/// Sends a raw packet until it arrives, and returns the source that it arrives with.
async fn pass(sender: &UdpSocket, to: IpAddr, receiver: &UdpSocket) -> IpAddr {
    let payload = format!("a tunnel's packet for {to}");
    eventually(&format!("{payload} arrives"), async || {
        sender.send_to(payload.as_bytes(), (to, 0)).await?;
        let mut packet = [0; 256];
        let (length, from) =
            timeout(Duration::from_secs(1), receiver.recv_from(&mut packet)).await??;
        ensure!(packet[..length].ends_with(payload.as_bytes()), "another arrived");
        Ok(from.ip())
    })
    .await
}

#[tokio::test]
async fn pods_leave_as_one_address_straight_from_their_nodes() {
    let scenario = Scenario::shared().await;
    let (tenant, server) = (scenario.tenant("tenant").await, Server::outside());
    tenant.create(Class::on(&scenario, &[HOLDER]).await.claim("nat")).await;
    tenant.create(identity("nat").spec(json!({"podSelector": {"matchLabels": null}}))).await;
    tenant.create(toolbox("nat").on(PODS)).await;
    let Attached { pod: first, addresses } = Attached::until_ready(&tenant, "nat").await;
    let (mut open, _) = Probe::from(&first).connect_to_server(server.at(Family::V4)).await.unwrap();

    // A pod on another node joins, and the open connection does not notice.
    tenant.create(toolbox("second").on(Host::Node(3))).await;
    let second = tenant.until_running("second").await.remove(0);
    for pod in [&first, &second] {
        let capture = server.capture();
        Probe::from(pod).leaves_as(&addresses, &server).await.unwrap();
        for family in Family::BOTH {
            Probe::from(pod).ping(server.at(family).ip()).await.unwrap();
        }
        let frames = capture.finish();
        assert!(!frames.is_empty());
        for frame in frames {
            assert!(addresses.contains(&frame.source), "{frame:?}");
            // The tail of the first pod's connections may still be on its way.
            assert!([Some(first.node), Some(pod.node)].contains(&frame.sender), "{frame:?}");
        }
    }
    until_held(&addresses, &scenario.nodes(), &[HOLDER]).await;
    stays_as_it_is_inside(&scenario, &first, &second).await;

    // Only the server that the pod contacted can reach it, even on a port that is in use.
    let (outside, pod) = (server.at(Family::V4), Probe::from(&first));
    let socket = pod.udp(outside.ip(), outside.port()).unwrap();
    let port = pod.seen_over_udp(&socket).await.unwrap().port();
    let arrivals =
        Capture::start(&first, &format!("src host {}", Host::Client.address(Family::V4)));
    let stranger = Probe::from(Host::Client).impatient();
    let (udp, tcp) = tokio::join!(
        stranger.echo_udp(addresses[0], port, 64),
        stranger.connect(addresses[0], TOOLBOX_HTTP)
    );
    assert!(udp.is_err() && tcp.is_err());
    assert!(arrivals.finish().is_empty());

    tenant.delete::<Deployment>("second").await;
    open.echo(1000).await.unwrap();
}

/// Checks that pods, nodes, ClusterIPs and NodePorts see `pod` as they would without an identity.
async fn stays_as_it_is_inside(scenario: &Scenario, pod: &RunningPod, peer: &RunningPod) {
    let node_port = json!({"type": "NodePort"});
    let to_peer: Service = scenario.create(service("second").spec(node_port.clone())).await;
    let to_pod: Service = scenario.create(service("nat").spec(node_port)).await;
    let [to_peer, to_pod] = [to_peer, to_pod].map(|service| service.spec.unwrap());
    let [peers_port, pods_port] =
        [&to_peer, &to_pod].map(|spec| spec.ports.as_ref().unwrap()[0].node_port.unwrap() as u16);
    let (caller, client) = (Probe::from(pod).impatient(), Probe::from(Host::Client).impatient());
    let call = async |address: IpAddr, port| {
        eventually("it is served", async || wget(scenario, pod, (address, port).into()).await).await
    };

    for (family, cluster_ip) in Family::BOTH.into_iter().zip(to_peer.cluster_ips.unwrap()) {
        let (own, cluster_ip) = (pod.address(family), cluster_ip.parse().unwrap());
        for (address, port) in [(peer.address(family), TOOLBOX_HTTP), (cluster_ip, HTTP)] {
            let page = call(address, port).await;
            assert_eq!(page.client, own);
        }
        for node in scenario.nodes() {
            let node = node.address(family);
            let out = call(node, peers_port).await;
            let back =
                eventually("it is called", async || client.page(node, pods_port).await).await;
            assert_eq!([&out.pod, &back.pod], [&peer.name, &pod.name]);
        }
        // The CNI masquerades a packet to another node, unless it routes natively.
        let node = Host::Node(3).address(family);
        let filter = format!("dst host {node} and udp dst port 7009");
        let at_node = Capture::start(Host::Node(3), &filter);
        caller.udp(node, 7009).unwrap().send(&[]).await.unwrap();
        let source = at_node.until("the datagram", |_| true).await.source;
        assert!([pod.node.address(family), own].contains(&source), "{source}");
    }
}

#[tokio::test]
async fn vpcs_with_the_same_addresses_leave_as_their_own() {
    let scenario = Scenario::shared().await;
    let (class, server) = (Class::on(&scenario, &scenario.nodes()).await, Server::outside());
    let other = scenario.another_namespace("other").await;
    let ((ours, our_gateways), (theirs, their_gateways)) =
        tokio::join!(apply_example(&scenario, &class), apply_example(&other, &class));

    // Four replicas on three nodes: one node has a gateway of each tenant.
    let beside = |pod: &RunningPod| their_gateways.iter().find(|other| other.node == pod.node);
    let shared = our_gateways.iter().find_map(|pod| Some([pod, beside(pod)?])).unwrap();
    let elsewhere: Vec<_> = scenario.nodes().into_iter().filter(|n| *n != shared[0].node).collect();
    class.allow(&elsewhere).await;
    until_held(&[&ours[..], &theirs].concat(), &scenario.nodes(), &elsewhere).await;

    let (guests, capture) = (shared.map(Guest::behind), server.capture());
    for (family, private) in Family::BOTH.into_iter().zip(Guest::ADDRESSES) {
        let (outside, source) =
            (server.at(family), SocketAddr::new(private.parse().unwrap(), 5000));
        let mut open = Vec::new();
        for (guest, addresses) in guests.iter().zip([&ours, &theirs]) {
            let probe = Probe::from(guest.netns()).bound_to(source);
            let socket = probe.udp(outside.ip(), outside.port()).unwrap();
            let (connection, seen) = probe.connect_to_server(outside).await.unwrap();
            assert_eq!(seen.ip(), addresses[family as usize]);
            probe.ping(outside.ip()).await.unwrap();
            open.push((probe, socket, connection, seen.ip()));
        }
        for (probe, socket, connection, address) in &mut open {
            connection.echo(100_000).await.unwrap();
            assert_eq!(probe.seen_over_udp(socket).await.unwrap().ip(), *address);
        }
    }

    // The other replica serves too, and so does a gateway that masquerades first.
    let replica = our_gateways.iter().find(|pod| pod.node != shared[0].node).unwrap();
    let _nat = Netns::from(replica).masquerade();
    Probe::from(Guest::behind(replica).netns()).leaves_as(&ours, &server).await.unwrap();
    Probe::from(replica).leaves_as(&ours, &server).await.unwrap();

    let mut claimed = [ours, theirs].concat();
    claimed.sort();
    assert_eq!(capture.sources(), claimed);

    // A private source gets no answer from the other tenant's pod.
    let guest = Probe::from(guests[0].netns()).impatient();
    guest.page(shared[1].address(Family::V4), TOOLBOX_HTTP).await.unwrap_err();
}

/// Applies the VPC example unchanged. Its claim is created first, so that it is in `class`.
async fn apply_example(namespace: &Namespace, class: &Class) -> (Vec<IpAddr>, Vec<RunningPod>) {
    namespace.create::<PublicIPClaim>(class.claim("vpc")).await;
    if Lab::attach().unwrap().options().cni == Cni::Multus {
        let config = json!({"cniVersion": "1.0.0", "type": "bridge", "bridge": "vpc"}).to_string();
        let network = json!({
            "apiVersion": "k8s.cni.cncf.io/v1",
            "kind": "NetworkAttachmentDefinition",
            "metadata": {"name": "vpc"},
            "spec": {"config": config},
        });
        namespace.feed_kubectl(&["apply", "-f-"], &network.to_string()).await.unwrap();
    }
    let example = workspace::root().join("deploy/examples/vpc-gateway.yaml");
    namespace.kubectl(&["apply", "-f", example.to_str().unwrap()]).await.unwrap();
    let gateways = namespace.until_running("gateway").await;
    (namespace.until_ready("vpc").await, gateways)
}

#[tokio::test]
async fn a_forward_chain_deny_rule_blocks_every_mode_in_both_directions() {
    let scenario = Scenario::shared().await;
    let class = Class::on(&scenario, &[HOLDER]).await;
    create_gateway(&scenario, &class, PODS).await;
    let Workloads { web, one_to_one, egress, server } =
        &Workloads::on(PODS, &scenario, &class).await;
    let gateway = Attached::until_ready(&scenario, "gateway").await;
    Netns::from(&gateway.pod).forward();
    let guest = Guest::behind(&gateway.pod);

    let mut sockets = Vec::new();
    for family in Family::BOTH {
        let (client, outside) = (Probe::from(Host::Client), server.at(family));
        let called =
            [web, one_to_one].map(|one| client.udp(one.addresses[family as usize], UDP_ECHO));
        let callers =
            [Probe::from(&one_to_one.pod), Probe::from(&egress.pod), guest.netns().into()];
        let calling = callers.map(|probe| probe.udp(outside.ip(), outside.port()));
        sockets.extend(called.into_iter().chain(calling).map(Result::unwrap));
    }
    // Flows that are open already are policed too.
    assert_eq!(answered(&sockets, Probe::from(Host::Client)).await, sockets.len());

    let pods = [web, one_to_one, egress, &gateway];
    let [v4, v6] =
        Family::BOTH.map(|family| pods.map(|one| one.pod.address(family).to_string()).join(","));
    for end in ["saddr", "daddr"] {
        let deny = format!(
            "chain deny {{ type filter hook forward priority filter
                ip {end} {{ {v4} }} meta l4proto udp drop
                ip6 {end} {{ {v6} }} meta l4proto udp drop
            }}"
        );
        let policy = Netns::from(PODS).add_table("inet network_policy", &deny);
        assert_eq!(answered(&sockets, Probe::from(Host::Client).impatient()).await, 0, "{end}");
        drop(policy);
        assert_eq!(answered(&sockets, Probe::from(Host::Client)).await, sockets.len(), "{end}");
    }
}

/// Creates a claim, a gateway identity and its pod, all called `gateway`.
pub async fn create_gateway(namespace: &Namespace, class: &Class, node: Host) {
    namespace.create(class.claim("gateway")).await;
    namespace.create(identity("gateway").spec(json!({"mode": "Gateway"}))).await;
    namespace.create(toolbox("gateway").on(node)).await;
}

/// Sends a datagram on each socket, and counts those that get a reply.
pub async fn answered(sockets: &[UdpSocket], patience: Probe) -> usize {
    let answers = sockets.iter().map(async |socket| {
        // Discard late replies to earlier requests, which would be taken for this one's.
        while socket.try_recv(&mut [0; 64]).is_ok() {}
        patience.ask(socket, b"anyone?").await
    });
    futures::future::join_all(answers).await.into_iter().flatten().count()
}

#[tokio::test]
async fn a_pod_that_forges_another_tenants_source_gains_nothing() {
    let scenario = Scenario::shared().await;
    let (other, server) = (scenario.another_namespace("other").await, Server::outside());
    for (namespace, name) in [(&*scenario, "victim"), (&other, "tenant")] {
        namespace.create(claim(name).dual()).await;
        namespace.create(identity(name)).await;
        namespace.create(toolbox(name).on(PODS)).await;
    }
    other.create(toolbox("near").on(PODS)).await;
    other.create(toolbox("far").on(Host::Node(3))).await;
    let victim = Attached::until_ready(&scenario, "victim").await;
    other.until_ready("tenant").await;

    let capture = server.capture();
    for name in ["tenant", "near", "far"] {
        let forger = Netns::from(&other.until_running(name).await[0]);
        for &source in victim.addresses.iter().chain(&victim.pod.addresses) {
            forger.send_forged(source, server.at(Family::of(source))).unwrap();
        }
        // Genuine packets take the same path, so once they pass, the forged ones have been handled.
        for family in Family::BOTH {
            Probe::from(forger).connect_to_server(server.at(family)).await.unwrap();
        }
    }
    let sources = capture.sources();
    assert!(victim.addresses.iter().all(|address| !sources.contains(address)), "{sources:?}");
    Probe::from(&victim.pod).leaves_as(&victim.addresses, &server).await.unwrap();
}
