//! A pod with an identity never sends with another source address, as a capture on the router
//! shows.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::ensure;
use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use lodestone_tests::manifest::{Manifest, TOOLBOX_HTTP, claim, identity, toolbox};
use lodestone_tests::{
    Attached, Exclusive, Family, Host, Metrics, Namespace, Netns, Probe, RunningPod, Scenario,
    Server, eventually, neighbour, until_held,
};
use serde_json::{Value, json};
use xtask::image::Image;
use xtask::lab::{NAMESPACE, on_disk};

const NODE: Host = Host::Node(2);

/// A container that connects to `server` in both families as soon as it starts, and fails unless it
/// gets replies.
fn calling_at_once(server: &Server) -> Value {
    let [v4, v6] = Family::BOTH.map(|family| {
        let server = server.at(family);
        format!("nc -w 120 {} {} </dev/null | grep -q :", server.ip(), server.port())
    });
    json!({
        "name": "caller",
        "image": Image::Toolbox.reference(),
        "imagePullPolicy": "IfNotPresent",
        "command": ["sh", "-c", format!("{v4} & {v6} && wait $!")],
    })
}

/// A toolbox pod on [`NODE`] that calls `server` from an init container.
fn early_caller(name: &str, server: &Server) -> Manifest<Deployment> {
    toolbox(name).on(NODE).pod_spec(json!({"initContainers": [calling_at_once(server)]}))
}

pub async fn drops(node: Host, reason: &str) -> f64 {
    Metrics::of(node).await.sum("lodestone_drops_total", &[("reason", reason)])
}

#[tokio::test]
async fn two_hundred_pods_that_connect_at_once_never_leave_as_their_node() {
    const PODS: usize = 200;
    let scenario = Scenario::exclusive().await;
    let (server, nodes) = (Server::outside(), scenario.nodes());
    scenario.create(claim("nat").dual()).await;
    scenario.create(identity("nat")).await;
    let (addresses, capture) = (scenario.until_bound("nat").await, server.capture());

    let run = async |number: usize| {
        let name = format!("pod-{number}");
        let spec = json!({"containers": [calling_at_once(&server)], "restartPolicy": "Never"});
        let pod = toolbox(&name).on(nodes[number % nodes.len()]).pod_spec(spec);
        scenario.create(pod.pods_labelled("app", "nat").pod()).await;
        let phase = |pod: &Pod| pod.status.clone().and_then(|s| s.phase).unwrap_or_default();
        let has_ended = |pod: &Pod| ["Succeeded", "Failed"].contains(&&*phase(pod));
        assert_eq!(phase(&scenario.until(&name, "has ended", has_ended).await), "Succeeded");
    };
    stream::iter(0..PODS).for_each_concurrent(24, run).await;

    assert!(capture.frames().len() >= 2 * PODS);
    assert_eq!(capture.sources(), addresses);
}

#[tokio::test]
async fn a_pod_whose_claim_is_absent_or_pending_gets_nothing_out() {
    let scenario = Scenario::shared().await;
    let server = Server::outside();
    let capture = server.capture();
    scenario.create(claim("pending").class("no-such-class")).await;
    scenario.create(identity("pending")).await;
    scenario.create(identity("absent")).await;
    scenario.create(toolbox("pending").on(NODE)).await;
    scenario.create(toolbox("absent").on(NODE)).await;
    scenario.create(toolbox("one-to-one").on(NODE).claiming("one-to-one")).await;

    let before = drops(NODE, "no_identity").await;
    let is_blocked = async |name: &str, family| {
        let pod = scenario.until_running(name).await.remove(0);
        Probe::from(&pod).impatient().connect_to_server(server.at(family)).await.unwrap_err();
    };
    let all =
        ["pending", "absent", "one-to-one"].map(|name| Family::BOTH.map(|f| is_blocked(name, f)));
    futures::future::join_all(all.into_iter().flatten()).await;
    assert!(drops(NODE, "no_identity").await >= before + 6.0);
    assert!(capture.frames().is_empty());

    // The claims are created for IPv4 only, so IPv6 stays blocked.
    let mut claimed = Vec::new();
    for name in ["absent", "one-to-one"] {
        scenario.create(claim(name)).await;
        let Attached { pod, addresses } = Attached::until_ready(&scenario, name).await;
        Probe::from(&pod).leaves_as(&addresses, &server).await.unwrap();
        is_blocked(name, Family::V6).await;
        claimed.extend(addresses);
    }
    claimed.sort();
    assert_eq!(capture.sources(), claimed);
}

#[tokio::test]
async fn nothing_leaks_while_the_agent_the_controller_or_the_node_is_away() {
    let scenario = Scenario::exclusive().await;
    let (plain, system) =
        (scenario.another_namespace("plain").await, scenario.in_namespace(NAMESPACE));
    let (server, elsewhere) = (Server::outside(), Server::outside());
    let capture = server.capture();
    let selected = |name: &str| early_caller(name, &server).pods_labelled("app", "nat").pod();
    scenario.create(claim("nat").dual()).await;
    scenario.create(claim("one-to-one").dual()).await;
    scenario.create(identity("nat")).await;
    scenario.create(selected("first")).await;
    scenario.create(early_caller("one-to-one", &server).claiming("one-to-one").pod()).await;
    let (first, one_to_one) =
        tokio::join!(scenario.until_pod("first"), scenario.until_pod("one-to-one"));
    let (nat, own) = tokio::join!(scenario.until_ready("nat"), scenario.until_ready("one-to-one"));

    // With no agent, pods that run keep their identity, and a new one waits.
    stop_agents(&scenario).await;
    Probe::from(&first).leaves_as(&nat, &server).await.unwrap();
    scenario.create(selected("second")).await;
    until_held_back(&scenario, "second", "waits for the agent").await;

    // Another tenant's pod starts, at the address of one that has gone, and inherits nothing.
    scenario.delete::<Pod>("one-to-one").await;
    let heir = start_at(&plain, "heir", one_to_one.address(Family::V4)).await;
    inherits_nothing(&heir, own[0], &elsewhere).await;

    scenario.helm_upgrade(&[]).await;
    scenario.until_pod("second").await;
    inherits_nothing(&heir, own[0], &elsewhere).await;

    // With no controller, only the pods that may have an identity must wait.
    let controller = "lodestone-controller";
    system.patch::<Deployment>(controller, json!({"spec": {"replicas": 0}})).await;
    until_no_pods(&system, "controller").await;
    scenario.create(selected("third")).await;
    plain.create(early_caller("free", &elsewhere).pod()).await;
    scenario.create(early_caller("unselected", &elsewhere).pod()).await;
    tokio::join!(plain.until_pod("free"), scenario.until_pod("unselected"));
    until_held_back(&scenario, "third", "the controller cannot be reached").await;

    // Without a controller the node gets no more port blocks. Once its ports run out, new flows are
    // dropped and counted.
    let (before, outside) = (drops(NODE, "no_free_port").await, server.at(Family::V4));
    let flood = || {
        let open = |port| std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port));
        (10_000..14_000).try_for_each(|port| open(port)?.send_to(&[], outside).map(drop))
    };
    Netns::from(&first).within(flood).unwrap().unwrap();
    assert!(drops(NODE, "no_free_port").await > before);

    // A rebooted node is silent, and holds its pods back, until it has fresh state.
    scenario.disturb(|lab| lab.reboot(NODE)).await;
    until_held_back(&scenario, "first", "Lodestone").await;
    assert_eq!(Metrics::of(NODE).await.sum("lodestone_attracted", &[]), 0.0);
    assert_ne!(neighbour(nat[0]).await, Some(NODE));

    // The hook must let Lodestone's own pods start, even while it holds others back.
    scenario.helm_upgrade(&[]).await;
    for name in ["first", "second", "third"] {
        Probe::from(&scenario.until_pod(name).await).leaves_as(&nat, &server).await.unwrap();
    }
    until_held(&nat, &scenario.nodes(), &scenario.nodes()).await;
    let mut claimed = [nat, own].concat();
    claimed.sort();
    assert_eq!(capture.sources(), claimed);
}

async fn stop_agents(scenario: &Exclusive) {
    let system = scenario.in_namespace(NAMESPACE);
    let nowhere = json!({"spec": {"template": {"spec": {"nodeSelector": {"no-such": "node"}}}}});
    system.patch::<DaemonSet>("lodestone-agent", nowhere).await;
    until_no_pods(&system, "agent").await;
}

async fn until_no_pods(system: &Namespace, component: &str) {
    let pods = ListParams::default().labels(&format!("app.kubernetes.io/component={component}"));
    eventually(&format!("no {component} runs"), async || {
        ensure!(system.api::<Pod>().list(&pods).await?.items.is_empty(), "one does");
        Ok(())
    })
    .await;
}

async fn until_held_back(user: &Namespace, pod: &str, why: &str) {
    eventually(&format!("{pod} is held back"), async || {
        let message = user.until_event(pod, "FailedCreatePodSandBox").await;
        ensure!(message.contains(why), "{message}");
        Ok(())
    })
    .await;
}

/// Starts a pod on [`NODE`] with the given address, by winding back the CNI's allocator.
async fn start_at(namespace: &Namespace, name: &str, address: IpAddr) -> RunningPod {
    let IpAddr::V4(wanted) = address else { panic!("only IPv4's allocator is wound back") };
    let cursor = on_disk(NODE, "/var/lib/cni/networks/lab/last_reserved_ip.0");
    // A pod that is being held back takes an address at each try, and may get there first.
    eventually(&format!("{name} has {address}"), async || {
        fs::write(&cursor, Ipv4Addr::from_bits(wanted.to_bits() - 1).to_string())?;
        namespace.create(toolbox(name).on(NODE).pod()).await;
        let pod = namespace.until_pod(name).await;
        if pod.address(Family::V4) == address {
            return Ok(pod);
        }
        namespace.delete::<Pod>(name).await;
        anyhow::bail!("it has {:?}", pod.addresses)
    })
    .await
}

async fn inherits_nothing(heir: &RunningPod, public: IpAddr, server: &Server) {
    Probe::from(heir).leaves_as(&[NODE.address(Family::V4)], server).await.unwrap();
    Probe::from(Host::Client).impatient().page(public, TOOLBOX_HTTP).await.unwrap_err();
}
