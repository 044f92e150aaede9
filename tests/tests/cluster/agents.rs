//! Agents are killed, upgraded, flooded and uninstalled.

use std::fs;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::ensure;
use etherparse::PacketBuilder;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use lodestone_api::PublicIPNode;
use lodestone_tests::manifest::{HTTP, TOOLBOX_HTTP, UDP_ECHO, claim, identity, toolbox};
use lodestone_tests::{
    Attached, Family, Host, Lab, Metrics, Namespace, Probe, Scenario, Server, eventually,
};
use serde_json::json;
use xtask::dist;
use xtask::lab::AGENT;
use xtask::lab::{NAMESPACE, on_disk};
use xtask::process::Run;

use crate::failover::FailoverSetup;

const HOLDER: Host = Host::Node(1);
const MAX_FLOWS: u32 = 2048;

#[tokio::test]
async fn restarts_upgrades_and_floods_lose_no_packet_and_no_flow() {
    let (setup, mut traffic) = FailoverSetup::new().await;
    let FailoverSetup { scenario, workloads, .. } = &setup;
    let (system, nodes) = (scenario.in_namespace(NAMESPACE), scenario.nodes());

    traffic
        .survive_without_loss("every agent is killed", async {
            scenario.disturb(|lab| lab.nodes().try_for_each(|node| lab.kill_agent(node))).await;
            workloads.serves().await.unwrap();
            setup.class.until_agents_know(&nodes).await;
        })
        .await;

    traffic
        .survive_without_loss("a new agent cannot load its programs", async {
            let capabilities = json!({"capabilities": {"add": ["NET_ADMIN", "NET_RAW"]}});
            let container = json!({"name": "agent", "securityContext": capabilities});
            let patch = json!({"spec": {"template": {"spec": {"containers": [container]}}}});
            let (agents, patch) = (system.api::<DaemonSet>(), Patch::Strategic(patch));
            agents.patch("lodestone-agent", &PatchParams::default(), &patch).await.unwrap();
            until_agents_log(&system, "lacks the capabilities").await;
            let is_held_up = |agents: &DaemonSet| {
                let status = agents.status.clone().unwrap_or_default();
                status.observed_generation == agents.metadata.generation
                    && status.updated_number_scheduled.is_some()
                    && status.updated_number_scheduled == status.number_unavailable
            };
            system.until("lodestone-agent", "has no new pod that is Ready", is_held_up).await;
            workloads.serves().await.unwrap();
        })
        .await;

    let settings =
        [&*format!("agent.maxFlows={MAX_FLOWS}"), "agent.logLevel=info\\,datapath=debug"];
    traffic
        .survive_without_loss(
            "an upgrade resizes the flow tables",
            scenario.helm_upgrade(&settings),
        )
        .await;
    setup.until_held_by(HOLDER, &nodes).await;
    let limit =
        Metrics::of(workloads.web.pod.node).await.sum("lodestone_map_room", &[("map", "FLOWS")]);
    assert_eq!(limit, f64::from(MAX_FLOWS));

    Probe::from(Host::Client)
        .impatient()
        .connect(workloads.web.addresses[0], 81)
        .await
        .unwrap_err();
    until_agents_log(&system, "dropped protocol 6").await;

    // The Service's address is flooded. The other claims get new connections all the while.
    let (client, flooded) = (Probe::from(Host::Client), workloads.web.addresses[0]);
    let others_are_served = async || {
        client.page(workloads.one_to_one.addresses[0], TOOLBOX_HTTP).await.unwrap();
        let caller = Probe::from(&workloads.egress.pod);
        caller.leaves_as(&workloads.egress.addresses, &workloads.server).await.unwrap();
    };
    traffic
        .survive("more flows are opened than the table holds", async {
            let flows = (0..2 * MAX_FLOWS).map(|_| client.udp(flooded, UDP_ECHO).unwrap());
            for flow in flows.collect::<Vec<_>>() {
                // A second request after the reply makes the flow established.
                client.ask(&flow, b"one").await.unwrap();
                client.ask(&flow, b"two").await.unwrap();
            }
            others_are_served().await;
        })
        .await;
    traffic
        .survive("a SYN flood from random sources", async {
            let arrived = async || {
                let labels = [("address", &*flooded.to_string()), ("direction", "in")];
                Metrics::of(workloads.web.pod.node).await.sum("lodestone_packets_total", &labels)
            };
            let (before, done) = (arrived().await, Arc::new(AtomicBool::new(false)));
            let flood = syn_flood(flooded.to_string().parse().unwrap(), done.clone());
            while !done.load(Ordering::Relaxed) {
                others_are_served().await;
            }
            flood.join().unwrap();
            assert!(arrived().await - before > f64::from(SYNS / 2));
        })
        .await;

    let says_full = |node: &PublicIPNode| {
        let mut conditions = node.status.iter().flat_map(|status| &status.conditions);
        conditions.any(|one| one.status == "False" && one.message.contains("raise agent.maxFlows"))
    };
    scenario.until(&workloads.web.pod.node.to_string(), "says that a map is full", says_full).await;
}

/// The size of the flood, which is many times the size of the tables of unconfirmed flows.
const SYNS: u32 = 60_000;

/// Sends SYNs from the router, with sources to which it has no route.
fn syn_flood(target: Ipv4Addr, done: Arc<AtomicBool>) -> std::thread::JoinHandle<()> {
    let socket = Probe::from(Host::Router).raw(Family::V4, 255).unwrap().into_std().unwrap();
    std::thread::spawn(move || {
        for number in 0..SYNS {
            let source = [198, 18, fastrand::u8(..), fastrand::u8(..)];
            let syn = PacketBuilder::ipv4(source, target.octets(), 64)
                .tcp(fastrand::u16(1024..), HTTP, fastrand::u32(..), 1024)
                .syn();
            let mut packet = Vec::new();
            syn.write(&mut packet, &[]).unwrap();
            // A send fails if the link's queue is full. The caller checks how many arrived.
            socket.send_to(&packet, (target, 0)).ok();
            if number % 64 == 0 {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        done.store(true, Ordering::Relaxed);
    })
}

async fn until_agents_log(system: &Namespace, text: &str) {
    eventually(&format!("an agent logs {text:?}"), async || {
        let agents = "--selector=app.kubernetes.io/component=agent";
        let log = system.kubectl(&["logs", agents, "--tail=-1"]).await?;
        ensure!(log.contains(text), "they log:\n{log}");
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn uninstalling_leaves_each_node_as_it_was_found_and_keeps_the_inventory() {
    let scenario = Scenario::exclusive().await;
    scenario.create(claim("nat")).await;
    scenario.create(identity("nat")).await;
    scenario.create(toolbox("nat")).await;
    let Attached { pod, addresses } = Attached::until_ready(&scenario, "nat").await;
    assert_eq!(traces_on(pod.node).len(), 6, "{:?}", traces_on(pod.node));

    scenario.disturb(Lab::helm_uninstall).await;
    for node in scenario.nodes() {
        assert_eq!(traces_on(node), [""; 0], "{node}");
    }
    // A new pod starts without waiting for the hook, and the old pod's link has no program left.
    scenario.create(toolbox("late").on(pod.node)).await;
    let server = Server::outside();
    for pod in [&pod, &scenario.until_running("late").await[0]] {
        Probe::from(pod).leaves_as(&[pod.node.address(Family::V4)], &server).await.unwrap();
    }

    scenario.in_namespace(NAMESPACE).until_gone::<ConfigMap>("lodestone-discovery").await;
    // The plain manifests are reproducible, apply in reverse order, and then show no drift.
    let (manifests, system) = (dist::manifests().unwrap(), scenario.in_namespace(NAMESPACE));
    assert_eq!(manifests, dist::manifests().unwrap());
    let backwards = manifests.rsplit("\n---\n").collect::<Vec<_>>().join("\n---\n");
    system.feed_kubectl(&["apply", "--server-side", "-f-"], &backwards).await.unwrap();
    system.kubectl(&["rollout", "status", AGENT]).await.unwrap();
    system.feed_kubectl(&["diff", "--server-side", "-f-"], &manifests).await.unwrap();
    assert_eq!(scenario.until_ready("nat").await, addresses);
    let caller = Probe::from(&pod).impatient();
    eventually("the pod has its identity again", async || {
        caller.leaves_as(&addresses, &server).await
    })
    .await;

    // Uninstall without Helm, by the steps in the docs.
    let kinds = "deploy,ds,svc,pdb,sa,role,rolebinding,clusterrole,clusterrolebinding,validatingadmissionpolicy,validatingadmissionpolicybinding";
    system.kubectl(&["delete", kinds, "-l", "app.kubernetes.io/name=lodestone"]).await.unwrap();
    let cleanup = dist::cleanup_manifests().unwrap();
    system.feed_kubectl(&["apply", "-f-"], &cleanup).await.unwrap();
    system
        .kubectl(&["wait", "job/lodestone-cleanup", "--for=condition=Complete", "--timeout=3m"])
        .await
        .unwrap();
    system.feed_kubectl(&["delete", "-f-"], &cleanup).await.unwrap();
    for node in scenario.nodes() {
        assert_eq!(traces_on(node), [""; 0], "{node}");
    }
    system.until_gone::<ConfigMap>("lodestone-discovery").await;
    scenario.helm_upgrade(&[]).await;
    assert_eq!(scenario.until_ready("nat").await, addresses);
}

fn traces_on(node: Host) -> Vec<&'static str> {
    let prints = |program: &str, args: &[&str], text: &str| {
        node.command(program).args(args).read().unwrap().contains(text)
    };
    let has_file = |dir: &str, name: &str| {
        let mut files = fs::read_dir(on_disk(node, dir)).unwrap().flatten();
        files.any(|file| file.file_name().to_string_lossy().contains(name))
    };
    let traces = [
        ("pins", prints("ls", &["/sys/fs/bpf"], "lodestone")),
        ("an XDP program", prints("ip", &["link", "show", "eth0"], "xdp")),
        ("an nftables table", prints("nft", &["list", "tables"], "lodestone")),
        (
            "the hook's configuration",
            has_file("/etc/nri", "") || has_file("/etc/cni/net.d", "lodestone"),
        ),
        ("the hook", has_file("/opt/nri/bin", "") || has_file("/opt/cni/bin", "lodestone")),
        ("state", has_file("/var/lib/lodestone", "")),
    ];
    traces.into_iter().filter(|(_, is_there)| *is_there).map(|(trace, _)| trace).collect()
}
