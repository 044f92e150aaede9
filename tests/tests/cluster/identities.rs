//! What an EgressIdentity applies to, and its source ports.

use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::Context;
use futures::future::{FutureExt, LocalBoxFuture};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use lodestone_api::{AGENT_NOT_READY_TAINT, EgressIdentity};
use lodestone_tests::manifest::{HTTP, claim, identity, load_balancer, toolbox};
use lodestone_tests::{
    Attached, Capture, Family, Host, Metrics, Netns, Probe, Scenario, Server, eventually,
};
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use xtask::lab::NAMESPACE;
use xtask::process::PATIENCE;

#[tokio::test]
async fn destinations_can_be_included_and_excluded() {
    let scenario = Scenario::shared().await;
    let [included, excluded, unlisted] = [(); 3].map(|()| Server::outside());
    let both = |server: &Server| Family::BOTH.map(|family| server.at(family).ip());
    let listed = [both(&included), both(&excluded)].concat();
    let scope = json!({"destinations": listed, "excludedDestinations": both(&excluded)});
    scenario.create(claim("nat").dual()).await;
    scenario.create(identity("nat").spec(scope)).await;
    scenario.create(toolbox("nat")).await;
    let Attached { pod, addresses } = Attached::until_ready(&scenario, "nat").await;

    let (probe, node) = (Probe::from(&pod), Family::BOTH.map(|family| pod.node.address(family)));
    probe.leaves_as(&addresses, &included).await.unwrap();
    probe.leaves_as(&node, &excluded).await.unwrap();
    probe.leaves_as(&node, &unlisted).await.unwrap();
}

#[tokio::test]
async fn a_busy_flow_goes_from_the_identity_to_the_node_and_never_shows_the_pod() {
    let scenario = Scenario::shared().await;
    let [first, second] = [(); 2].map(|()| Server::outside());
    scenario.create(claim("nat").dual()).await;
    scenario.create(identity("nat")).await;
    scenario.create(toolbox("nat")).await;
    let Attached { pod, addresses } = Attached::until_ready(&scenario, "nat").await;
    let [v4, v6] = Family::BOTH.map(|family| pod.address(family));
    let capture = Capture::start(Host::Router, &format!("src host {v4} or src host {v6}"));

    let hand_back = async |server: &Server, change: LocalBoxFuture<'_, ()>| {
        let probe = Probe::from(&pod);
        probe.leaves_as(&addresses, server).await.unwrap();
        let open = |at: SocketAddr| probe.udp(at.ip(), at.port()).unwrap();
        let sockets = Family::BOTH.map(|family| open(server.at(family)));
        // The flows send without a pause, so that they meet each step that the agent takes.
        let keep_sending = async {
            loop {
                for socket in &sockets {
                    socket.send(b"?").await.unwrap();
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let until_masqueraded = async {
            change.await;
            for (family, socket) in Family::BOTH.into_iter().zip(&sockets) {
                let (node, mut reply) = (pod.node.address(family), [0; 64]);
                let is_the_node = async |reply: &mut [u8]| {
                    let length = socket.recv(reply).await.unwrap();
                    let seen = str::from_utf8(&reply[..length]).unwrap().trim();
                    seen.parse::<SocketAddr>().unwrap().ip() == node
                };
                while !is_the_node(&mut reply).await {}
            }
        };
        tokio::select! {
            () = keep_sending => {}
            done = timeout(PATIENCE, until_masqueraded) => done.expect("the flows are masqueraded"),
        }
    };
    let excluded = Family::BOTH.map(|family| first.at(family).ip());
    let narrower = identity("nat").spec(json!({"excludedDestinations": excluded}));
    hand_back(&first, scenario.update(narrower).map(drop).boxed_local()).await;
    hand_back(&second, scenario.start_deleting::<EgressIdentity>("nat").boxed_local()).await;
    assert_eq!(capture.sources(), [] as [IpAddr; 0]);
}

#[tokio::test]
async fn the_oldest_identity_wins_and_a_pods_own_address_beats_them_all() {
    let scenario = Scenario::shared().await;
    let server = Server::outside();
    for name in ["elder", "younger", "own"] {
        scenario.create(claim(name)).await;
    }
    for name in ["elder", "younger"] {
        scenario.create(identity(name).spec(json!({"podSelector": {"matchLabels": null}}))).await;
    }
    scenario.create(toolbox("elder")).await;
    scenario.create(toolbox("own").claiming("own")).await;
    let elder = Attached::until_ready(&scenario, "elder").await;
    for one in [&elder, &Attached::until_ready(&scenario, "own").await] {
        Probe::from(&one.pod).leaves_as(&one.addresses, &server).await.unwrap();
    }
    let says_so = |younger: &EgressIdentity| {
        let mut status = younger.status.iter();
        status.any(|s| (s.selected_pods, s.pods) == (2, 0) && s.overridden_by == ["elder"])
    };
    scenario.until("younger", "says that it is overridden", says_so).await;

    scenario.delete::<EgressIdentity>("elder").await;
    let younger = scenario.until_bound("younger").await;
    let takes_over =
        async || Probe::from(&elder.pod).impatient().leaves_as(&younger, &server).await;
    eventually("the pod leaves as the younger identity", takes_over).await;
}

#[tokio::test]
async fn a_shared_claim_takes_mail_and_sends_it() {
    let scenario = Scenario::shared().await;
    scenario.create(claim("mail").dual().spec(json!({"sharing": "Shared"}))).await;
    scenario.create(load_balancer("mail").claiming("mail")).await;
    scenario.create(identity("mail")).await;
    scenario.create(toolbox("mail")).await;
    let Attached { pod, addresses } = Attached::until_ready(&scenario, "mail").await;

    Probe::from(&pod).leaves_as(&addresses, &Server::outside()).await.unwrap();
    for address in addresses {
        assert_eq!(Probe::from(Host::Client).page(address, HTTP).await.unwrap().pod, pod.name);
    }
}

#[tokio::test]
async fn thousands_of_short_connections_to_one_destination_all_succeed() {
    const CONNECTIONS: usize = 9000;
    const CALLERS: usize = 6;
    let scenario = Scenario::shared().await;
    scenario.create(claim("nat")).await;
    scenario.create(identity("nat")).await;
    scenario.create(toolbox("nat")).await;
    let Attached { pod, addresses } = Attached::until_ready(&scenario, "nat").await;
    let label = [("address", &*addresses[0].to_string())];
    let blocks = async || Metrics::of(pod.node).await.sum("lodestone_port_blocks", &label);
    let (at_first, server, netns) = (blocks().await, Server::outside(), Netns::from(&pod));
    let (outside, address) = (server.at(Family::V4), addresses[0]);

    // Plain threads in the pod's network namespace connect as fast as the machine allows.
    let calls = move || {
        for _ in 0..CONNECTIONS / CALLERS {
            let mut seen = String::new();
            let stream = TcpStream::connect_timeout(&outside, PATIENCE)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            BufReader::new(stream).read_line(&mut seen)?;
            assert_eq!(seen.trim().parse::<SocketAddr>()?.ip(), address);
        }
        anyhow::Ok(())
    };
    let started = Instant::now();
    for caller in [(); CALLERS].map(|()| spawn_blocking(move || netns.within(calls))) {
        caller.await.unwrap().flatten().unwrap();
    }
    println!("{CONNECTIONS} connections took {:?}", started.elapsed());
    assert!(blocks().await > at_first, "the node still has {at_first} blocks");
}

#[tokio::test]
async fn a_selector_that_would_match_nothing_by_mistake_is_refused() {
    let scenario = Scenario::shared().await;
    let tenant = scenario.tenant("tenant").await;
    let selecting = |operator| {
        let expression = json!({"key": "tier", "operator": operator, "values": ["web"]});
        identity("nat").spec(json!({"podSelector": {"matchExpressions": [expression]}}))
    };
    let error = tenant.try_create(selecting("in")).await.unwrap_err().to_string();
    assert!(error.contains("takes In or NotIn"), "{error}");
    tenant.create(selecting("In")).await;
    tenant.until_event("nat", "ClaimNotFound").await;
}

#[tokio::test]
async fn a_node_with_an_agent_loses_the_taint_that_waits_for_one() {
    let scenario = Scenario::shared().await;
    let node = Host::Node(1).to_string();
    // PreferNoSchedule does not keep other scenarios' pods off the node.
    let taint = format!("{AGENT_NOT_READY_TAINT}:PreferNoSchedule");
    scenario.kubectl(&["taint", "node", &node, &taint]).await.unwrap();
    let is_open = |node: &Node| {
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        taints.all(|taint| taint.key != AGENT_NOT_READY_TAINT)
    };
    scenario.until(&node, "has lost the taint", is_open).await;

    // Removing that taint is the only change that the controller's account may make to a node.
    let controller = scenario.in_namespace(NAMESPACE).acting_as("lodestone-controller").await;
    let taints = json!({"spec": {"taints": [{"key": "other", "effect": "PreferNoSchedule"}]}});
    for patch in [json!({"metadata": {"labels": {"other": "label"}}}), taints] {
        // The policy takes a moment to come into force after an install.
        let refusal = eventually("the patch is refused", async || {
            let (nodes, trial) = (controller.api::<Node>(), PatchParams::default().dry_run());
            nodes.patch(&node, &trial, &Patch::Merge(&patch)).await.err().context("it is not")
        });
        assert!(refusal.await.to_string().contains("may only remove the taint"));
    }
}
