//! Nodes are lost, cut off and drained, under a thousand open connections.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Patch, PatchParams};
use lodestone_tests::manifest::{HTTP, TCP_ECHO, UDP_ECHO, toolbox};
use lodestone_tests::{
    Capture, CapturedFrame, Class, Exclusive, Host, Lab, Metrics, Netns, OpenConnections, Probe,
    Scenario, Workloads, eventually, neighbour, partition, until_held, until_lost,
};
use serde_json::json;
use tokio::net::UdpSocket;
use tokio::time::sleep;
use xtask::lab::API_PORT;
use xtask::process::Run;

const A: Host = Host::Node(1);
const B: Host = Host::Node(2);
/// The node that runs the workloads. No scenario cuts it off.
const PODS: Host = Host::Node(3);
const ALL: [Host; 3] = [A, B, PODS];

/// A lab in which `A` holds every address, with `B` as its standby.
pub struct FailoverSetup {
    pub scenario: Exclusive,
    pub class: Class,
    pub workloads: Workloads,
    addresses: Vec<IpAddr>,
}

impl FailoverSetup {
    pub async fn new() -> (Self, OpenConnections) {
        let scenario = Scenario::exclusive().await;
        let class = Class::on(&scenario, &[A]).await;
        let workloads = Workloads::on(PODS, &scenario, &class).await;
        let (addresses, traffic) = (workloads.addresses(), workloads.open_connections(1000).await);
        let setup = Self { scenario, class, workloads, addresses };
        setup.allow(&[A, B]).await;
        (setup, traffic)
    }

    async fn allow(&self, nodes: &[Host]) {
        self.class.allow(nodes).await;
        self.class.until_agents_know(&ALL).await;
    }

    pub async fn until_held_by(&self, holder: Host, live: &[Host]) {
        until_held(&self.addresses, live, &[holder]).await;
    }

    async fn cut(&self, node: Host) {
        self.scenario.disturb(move |lab| lab.cut(node)).await;
    }

    async fn heal(&self, nodes: &'static [Host]) {
        self.scenario.disturb(|lab| nodes.iter().try_for_each(|node| lab.heal(*node))).await;
        until_lost(0, &ALL).await;
    }
}

#[tokio::test]
async fn connections_outlive_every_sudden_loss() {
    let (setup, mut traffic) = FailoverSetup::new().await;
    let FailoverSetup { scenario, workloads, addresses, .. } = &setup;

    traffic
        .survive_without_loss("every core is busy", keep_cores_busy(Duration::from_secs(3)))
        .await;
    setup.until_held_by(A, &ALL).await;

    traffic.survive_without_loss("the switch forgets MACs", forgetful_switch(A)).await;

    traffic
        .survive_without_loss("the standby is cut off, and returns", async {
            setup.cut(B).await;
            until_lost(1, &[A, PODS]).await;
            setup.heal(&[B]).await;
        })
        .await;
    setup.until_held_by(A, &ALL).await;

    scenario.create(toolbox("doomed").on(A).pods_labelled("serves", "web")).await;
    let doomed = scenario.until_running("doomed").await.remove(0);
    until_serves(workloads, &doomed.name).await;
    let announcements = Capture::of_announcements();
    traffic
        .survive("the holder is cut off", async {
            setup.cut(A).await;
            setup.until_held_by(B, &[B, PODS]).await;
        })
        .await;
    // Kubernetes has not noticed, and still lists the pod on the dead node.
    assert!(is_ready(&scenario.get(&A.to_string()).await));
    assert_eq!(who_serves(workloads).await, [&*workloads.web.pod.name]);
    for &address in addresses {
        let is_it = |frame: &CapturedFrame| (frame.source, frame.sender) == (address, Some(B));
        announcements.until(&format!("{B}'s announcement of {address}"), is_it).await;
    }
    workloads.serves().await.unwrap();

    traffic.survive("it returns, and takes nothing back", setup.heal(&[A])).await;
    setup.until_held_by(B, &ALL).await;
    scenario.delete::<Deployment>("doomed").await;

    traffic
        .survive("the holder and its standby cannot hear each other", async {
            let partition = partition(A, B);
            eventually("one of them is declared lost", async || {
                let lost = Metrics::of(PODS).await.sum("lodestone_lost_nodes", &[]);
                ensure!(lost > 0.0, "neither is");
                Ok(())
            })
            .await;
            drop(partition);
            until_lost(0, &ALL).await;
        })
        .await;
    for (address, holder) in addresses.iter().zip(until_held(addresses, &ALL, &[A, B]).await) {
        assert_eq!(neighbour(*address).await, Some(holder));
    }
    workloads.serves().await.unwrap();
}

#[tokio::test]
async fn failover_needs_no_control_plane_and_losing_it_is_no_failure() {
    let (setup, mut traffic) = FailoverSetup::new().await;
    let FailoverSetup { scenario, workloads, .. } = &setup;
    setup.allow(&ALL).await;

    traffic
        .survive_without_loss("the holder loses only the control plane", async {
            let deny = format!("tcp dport {{ {API_PORT}, 9743 }} drop");
            let chain = format!("chain out {{ type filter hook output priority 0; {deny}; }}");
            let outage = Netns::from(A).add_table("inet outage", &chain);
            // Kubernetes would set this condition itself, but only after about a minute.
            set_ready(scenario, A, "Unknown").await;
            setup.class.until_agents_know(&[B, PODS]).await;
            setup.until_held_by(A, &ALL).await;
            drop(outage);
            set_ready(scenario, A, "True").await;
            setup.class.until_agents_know(&ALL).await;
        })
        .await;
    setup.until_held_by(A, &ALL).await;

    traffic
        .survive_without_loss("the control plane stops", scenario.disturb(Lab::stop_control_plane))
        .await;
    traffic
        .survive("the holder is killed, and its standby is cut off", async {
            scenario.disturb(|lab| lab.cut(B).and_then(|()| lab.power_off(A))).await;
            setup.until_held_by(PODS, &[PODS]).await;
        })
        .await;
    workloads.serves().await.unwrap();

    traffic
        .survive("everything returns, and the controller undoes nothing", async {
            scenario.disturb(|lab| lab.restore()).await;
            until_lost(0, &ALL).await;
            setup.class.until_agents_know(&ALL).await;
        })
        .await;
    setup.until_held_by(PODS, &ALL).await;
}

#[tokio::test]
async fn planned_moves_and_rolling_updates_lose_nothing() {
    const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
    let (setup, mut traffic) = FailoverSetup::new().await;
    let kubectl = async |words: &str| {
        setup.scenario.kubectl(&words.split(' ').collect::<Vec<_>>()).await.unwrap();
    };

    traffic
        .survive_without_loss("the holder is labelled to be left out", async {
            kubectl(&format!("label node {A} {EXCLUDE}=true")).await;
            setup.until_held_by(B, &ALL).await;
            kubectl(&format!("label node {A} {EXCLUDE}-")).await;
        })
        .await;
    traffic
        .survive_without_loss("the class's node selector changes", async {
            setup.allow(&[A]).await;
            setup.until_held_by(A, &ALL).await;
            setup.allow(&[A, B]).await;
        })
        .await;
    traffic
        .survive_without_loss("the holder is cordoned and drained", async {
            kubectl(&format!("drain {A} --ignore-daemonsets --force --grace-period=1")).await;
            setup.until_held_by(B, &ALL).await;
            kubectl(&format!("uncordon {A}")).await;
        })
        .await;

    endpoints_change(&setup, &mut traffic).await;
}

async fn endpoints_change(setup: &FailoverSetup, traffic: &mut OpenConnections) {
    let FailoverSetup { scenario, workloads, .. } = setup;
    let (client, address) = (Probe::from(Host::Client), workloads.web.addresses[0]);
    let open_flows = || [(); 40].map(|()| client.udp(address, UDP_ECHO).unwrap());
    let use_flows = async |flows: &[UdpSocket]| {
        for flow in flows {
            client.ask(flow, b"still there?").await.unwrap();
        }
    };
    let more = || toolbox("more").pods_labelled("serves", "web");
    let old_flows = open_flows();
    use_flows(&old_flows).await;

    traffic
        .survive_without_loss("the Service is scaled up", async {
            scenario.create(more().replicas(4)).await;
            until_serves(workloads, &scenario.until_running("more").await[0].name).await;
        })
        .await;
    let new_flows = open_flows();
    use_flows(&new_flows).await;

    traffic
        .survive("a rolling update, with the holder lost in the middle", async {
            scenario.update(more().replicas(4).pods_labelled("version", "2")).await;
            let is_under_way = |more: &Deployment| {
                let status = more.status.clone().unwrap_or_default();
                status.observed_generation == more.metadata.generation
            };
            scenario.until("more", "is rolling out", is_under_way).await;
            setup.cut(B).await;
            setup.until_held_by(A, &[A, PODS]).await;
            setup.heal(&[B]).await;
            scenario.until_running("more").await;
        })
        .await;

    // The old flows still go to the pod that they had, though most buckets have moved twice.
    let arrivals = Capture::start(&workloads.web.pod, &format!("ip and udp dst port {UDP_ECHO}"));
    use_flows(&old_flows).await;
    for flow in &old_flows {
        let port = flow.local_addr().unwrap().port();
        assert!(arrivals.frames().iter().any(|frame| frame.source_port == Some(port)), "{port}");
    }

    traffic
        .survive("the Service is scaled down", async {
            scenario.update(more().replicas(0)).await;
            scenario.until_running("more").await;
        })
        .await;
    use_flows(&new_flows).await;

    // A terminating pod finishes its connections, and gets no new ones.
    scenario
        .create(toolbox("leaving").on(B).pods_labelled("serves", "web").lingering().pod())
        .await;
    until_serves(workloads, "leaving").await;
    let mut connections = Vec::new();
    for _ in 0..40 {
        connections.push(client.connect(address, TCP_ECHO).await.unwrap());
    }
    scenario.start_deleting::<Pod>("leaving").await;
    eventually("only the other pod gets new connections", async || {
        ensure!(who_serves(workloads).await == [&*workloads.web.pod.name], "both do");
        Ok(())
    })
    .await;
    for connection in &mut connections {
        connection.echo(1000).await.unwrap();
    }
    scenario.finish_terminating("leaving").await;
}

/// Returns the pods that answer forty new connections to the Service, none of which may fail.
async fn who_serves(workloads: &Workloads) -> Vec<String> {
    let mut pods = BTreeSet::new();
    for &address in workloads.web.addresses.iter().cycle().take(40) {
        pods.insert(Probe::from(Host::Client).page(address, HTTP).await.unwrap().pod);
    }
    pods.into_iter().collect()
}

async fn until_serves(workloads: &Workloads, pod: &str) {
    eventually(&format!("{pod} gets connections"), async || {
        ensure!(who_serves(workloads).await.iter().any(|name| name == pod), "it gets none");
        Ok(())
    })
    .await;
}

async fn keep_cores_busy(duration: Duration) {
    let done = Arc::new(AtomicBool::new(false));
    for _ in 0..4 * thread::available_parallelism().unwrap().get() {
        let done = done.clone();
        thread::spawn(move || {
            while !done.load(Ordering::Relaxed) {
                std::hint::spin_loop();
            }
        });
    }
    sleep(duration).await;
    done.store(true, Ordering::Relaxed);
}

/// Checks that `node` keeps its MAC in the table of a switch that ages entries after a second and
/// floods nothing to it.
async fn forgetful_switch(node: Host) {
    let set = |centiseconds: u32, flood: &str| {
        Netns::from(Host::Switch).ip(&format!(
            "link set br0 type bridge ageing_time {centiseconds}\n\
             link set {node} type bridge_slave flood {flood}"
        ));
    };
    set(100, "off");
    sleep(Duration::from_millis(2500)).await;
    let table =
        Host::Switch.command("bridge").args(["fdb", "show", "dev", &node.to_string()]).read();
    set(30_000, "on");
    assert!(table.unwrap().contains(&node.mac()), "the switch has forgotten {node}");
}

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

async fn set_ready(scenario: &Scenario, node: Host, status: &str) {
    let patch = json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
    let (nodes, patch) = (scenario.api::<Node>(), Patch::Strategic(patch));
    nodes.patch_status(&node.to_string(), &PatchParams::default(), &patch).await.unwrap();
}
