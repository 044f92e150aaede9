//! Scenarios that need real Cilium. `cargo xtask test cilium` runs them.

use anyhow::ensure;
use lodestone_api::condition::READY;
use lodestone_tests::manifest::{HTTP, TOOLBOX_HTTP, UDP_ECHO};
use lodestone_tests::{
    Attached, Class, Family, Guest, Host, Namespace, Netns, Probe, Scenario, Workloads, eventually,
};
use serde_json::{Value, json};
use xtask::lab::on_disk;

use crate::outbound::{answered, create_gateway};
use crate::steps::until_reason;

const HOLDER: Host = Host::Node(1);
const PODS: Host = Host::Node(2);

async fn apply(namespace: &Namespace, kind: [&str; 2], spec: Value) {
    let [version, kind] = kind;
    let object =
        json!({"apiVersion": version, "kind": kind, "metadata": {"name": "policy"}, "spec": spec});
    namespace.feed_kubectl(&["apply", "-f-"], &object.to_string()).await.unwrap();
}

#[tokio::test]
async fn network_policy_judges_every_mode_by_the_real_addresses_and_stops_open_flows() {
    let scenario = Scenario::shared().await;
    let class = Class::on(&scenario, &[HOLDER]).await;
    create_gateway(&scenario, &class, PODS).await;
    let workloads = Workloads::on(PODS, &scenario, &class).await;
    let Workloads { web, one_to_one, egress, server } = &workloads;
    let gateway = Attached::until_ready(&scenario, "gateway").await;
    Netns::from(&gateway.pod).forward();
    let (guest, client) = (Guest::behind(&gateway.pod), Probe::from(Host::Client));

    let (mut inbound, mut outbound) = (Vec::new(), Vec::new());
    for family in Family::BOTH {
        let outside = server.at(family);
        let call = |one: &Attached| client.udp(one.addresses[family as usize], UDP_ECHO).unwrap();
        inbound.extend([web, one_to_one].map(call));
        let callers =
            [Probe::from(&one_to_one.pod), Probe::from(&egress.pod), guest.netns().into()];
        outbound.extend(callers.map(|probe| probe.udp(outside.ip(), outside.port()).unwrap()));
    }
    let host =
        |ip: std::net::IpAddr| json!({"ipBlock": {"cidr": ipnet::IpNet::from(ip).to_string()}});
    let from_the_client = json!([{"from": Family::BOTH.map(|f| host(Host::Client.address(f)))}]);
    let to_the_server = json!([{"to": Family::BOTH.map(|f| host(server.at(f).ip()))}]);
    let (all, none) = ((inbound.len(), outbound.len()), json!([]));
    for (ingress, egress, expected) in [
        (&from_the_client, &to_the_server, all),
        (&none, &to_the_server, (0, all.1)),
        (&from_the_client, &none, (all.0, 0)),
    ] {
        let types = ["Ingress", "Egress"];
        let spec =
            json!({"podSelector": {}, "policyTypes": types, "ingress": ingress, "egress": egress});
        apply(&scenario, ["networking.k8s.io/v1", "NetworkPolicy"], spec).await;
        eventually(&format!("{expected:?} flows are answered"), async || {
            let patience = client.impatient();
            let found = tokio::join!(answered(&inbound, patience), answered(&outbound, patience));
            ensure!(found == expected, "{found:?} are");
            Ok(())
        })
        .await;
    }
    for (one, port) in [(web, HTTP), (one_to_one, TOOLBOX_HTTP)] {
        client.page(one.addresses[0], port).await.unwrap();
    }
}

#[tokio::test]
async fn ciliums_proxy_never_sends_a_pods_traffic_as_the_node() {
    let scenario = Scenario::shared().await;
    let workloads = Workloads::on(PODS, &scenario, &Class::on(&scenario, &[HOLDER]).await).await;
    let (Attached { pod, addresses }, server) = (&workloads.egress, &workloads.server);
    let (outside, capture) = (server.at(Family::V4), server.capture());
    let ports = json!([{"port": outside.port().to_string(), "protocol": "UDP"}]);
    let through_the_proxy = json!([{"ports": ports, "rules": {"dns": [{"matchPattern": "*"}]}}]);
    let spec = json!({
        "endpointSelector": {"matchLabels": {"app": "egress"}},
        "egress": [{"toEntities": ["world"], "toPorts": through_the_proxy}],
    });
    apply(&scenario, ["cilium.io/v2", "CiliumNetworkPolicy"], spec).await;

    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x07example\x03com\0\0\x01\0\x01";
    let ask = eventually::<()>("the claim says why", async || {
        Probe::from(pod).udp(outside.ip(), outside.port())?.send(query).await?;
        anyhow::bail!("it does not")
    });
    let message = tokio::select! {
        message = until_reason(&scenario, "egress", READY, "NodeProblem") => message,
        () = ask => unreachable!("it only gives up"),
    };
    assert!(message.contains("taken by a proxy"), "{message}");
    assert!(capture.sources().iter().all(|source| addresses.contains(source)));
}

#[tokio::test]
async fn connections_outlive_ciliums_agent_and_its_configuration_is_left_alone() {
    let scenario = Scenario::exclusive().await;
    let workloads = Workloads::on(PODS, &scenario, &Class::on(&scenario, &[HOLDER]).await).await;
    let restart = scenario.disturb(|lab| lab.restart_cni_agent(PODS));
    workloads.open_connections(20).await.survive("Cilium's agent restarts", restart).await;
    workloads.serves().await.unwrap();

    let files = std::fs::read_dir(on_disk(PODS, "/etc/cni/net.d")).unwrap();
    let names: Vec<_> = files.map(|file| file.unwrap().file_name()).collect();
    assert_eq!(names, ["05-cilium.conflist"]);
    let report = scenario.publicip("doctor").await.stdout;
    assert!(report.contains("cilium") && report.contains("kube-proxy replacement"), "{report}");
}
