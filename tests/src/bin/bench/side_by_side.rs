//! Nodes with Lodestone and nodes without, measured in turns so that both meet the same noise.

use std::net::{IpAddr, SocketAddr};
use std::process::Stdio;

use anyhow::{Result, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, Service};
use kube::api::{Patch, PatchParams};
use lodestone_tests::manifest::{Manifest, TCP_ECHO, UDP_ECHO, load_balancer, toolbox};
use lodestone_tests::{Class, Exclusive, Family, Host, RunningPod, Scenario, eventually};
use serde_json::json;
use xtask::lab::{ALL_AT_ONCE, Options};
use xtask::process::Run;

use crate::report::Row;
use crate::wire::{BURST, Load, Wire};

/// A value for Lodestone's side and then for the baseline's, whose nodes run no agent and so pay
/// for none of its programs.
pub type Sides<T> = [T; 2];

/// The nodes that take packets from the router.
pub const FRONT: Sides<Host> = [Host::Node(1), Host::Node(2)];
pub const BACK: Sides<Host> = [Host::Node(3), Host::Node(4)];
pub const NODES: [Host; 4] = [FRONT[0], FRONT[1], BACK[0], BACK[1]];
const OURS: [Host; 2] = [FRONT[0], BACK[0]];

pub const KUBE_PROXY: &str = "kube-proxy (nftables)";
pub const FAMILIES: [(Family, &str); 2] = [(Family::V4, "IPv4"), (Family::V6, "IPv6")];
/// A port of each Service on which the toolbox does not listen.
pub const SPARE_PORT: u16 = 5201;

/// The frame size and the number of flows of each case. There are no more flows because kube-proxy
/// gives each one a source port of its node, and drops some as those run out.
pub const CASES: [(usize, u32); 3] = [(64, 1000), (1500, 1000), (64, 40_000)];
/// After this many packets of each flow, nearly every flow is offloaded.
pub const UNTIL_OFFLOADED: u32 = 40;

const BURSTS_PER_ROUND: u32 = 100;
const ROUNDS: u32 = 9;

pub fn lab() -> Options {
    let set = ["agent.nodeSelector.agent=wanted", "controller.replicas=1", ALL_AT_ONCE];
    Options { nodes: 4, set: set.map(String::from).into(), ..Options::default() }
}

pub struct Testbed {
    /// A class whose addresses only Lodestone's front node attracts.
    pub class: Class,
    /// Services whose pods are on the front nodes, and on the back nodes.
    pub front: Sides<Served>,
    pub back: Sides<Served>,
    pub scenario: Exclusive,
}

/// A Service's one pod, and its addresses, IPv4 first.
pub struct Served {
    pub pod: RunningPod,
    pub addresses: Vec<IpAddr>,
}

/// The addresses and ports that each side's clients send to.
pub type Targets = Sides<Vec<SocketAddr>>;

pub fn targets(served: &Sides<Served>, family: Family, port: u16) -> Targets {
    served.each_ref().map(|one| vec![SocketAddr::new(one.addresses[family as usize], port)])
}

impl Testbed {
    pub async fn new() -> Result<Self> {
        let scenario = Scenario::exclusive().await.without_clean_up();
        for node in OURS {
            let label = json!({"metadata": {"labels": {"agent": "wanted"}}});
            scenario.patch::<Node>(&node.to_string(), label).await;
        }
        let class = Class::on(&scenario, &FRONT[..1]).await;
        let (front, back) =
            tokio::try_join!(serve(&scenario, &class, FRONT), serve(&scenario, &class, BACK))?;
        for node in NODES {
            // No flow may expire while the others are opened.
            let timeouts = ["timeout", "timeout_stream"]
                .map(|name| format!("net.netfilter.nf_conntrack_udp_{name}=600"));
            node.sysctl(&timeouts.each_ref().map(String::as_str))?;
        }
        Ok(Self { scenario, class, front, back })
    }

    pub async fn set_fast_path(&self, is_on: bool) {
        self.class.edit(json!({"fastPath": is_on})).await;
        self.class.until_agents_know(&OURS).await;
    }

    pub async fn set_hook(&self, hook: &str) {
        self.scenario.helm_upgrade(&[&format!("agent.hook={hook}")]).await;
    }
}

async fn serve(scenario: &Scenario, class: &Class, on: Sides<Host>) -> Result<Sides<Served>> {
    let [ours, theirs] = on.map(|node| format!("on-{node}"));
    let service = |name| {
        load_balancer(name).spec(json!({"ports": [
            {"name": "udp-echo", "port": UDP_ECHO, "protocol": "UDP"},
            {"name": "tcp-echo", "port": TCP_ECHO},
            {"name": "spare", "port": SPARE_PORT},
        ]}))
    };
    scenario.create(reflector(&ours).on(on[0])).await;
    scenario.create(reflector(&theirs).on(on[1])).await;
    scenario.create(class.claim(&ours)).await;
    scenario.create(service(&ours).claiming(&ours)).await;
    let pod = async |name| scenario.until_running(name).await.remove(0);
    let ours = Served { pod: pod(&ours).await, addresses: scenario.until_ready(&ours).await };

    scenario.create(service(&theirs).spec(of_the_baseline())).await;
    let last = if on == FRONT { 20 } else { 21 };
    let addresses =
        [format!("203.0.113.{last}").parse()?, format!("2001:db8:113::{last}").parse()?];
    addresses.into_iter().try_for_each(route_to_the_baseline)?;
    give_to_kube_proxy(scenario, &theirs, &addresses).await?;
    let pod = pod(&theirs).await;
    eventually("kube-proxy serves the addresses", async || {
        let rules = FRONT[1].command("nft").args(["list", "ruleset"]).read()?;
        let has = |ip| rules.contains(&format!("{ip} . udp . {UDP_ECHO} : goto external-"));
        ensure!(addresses.iter().all(has), "no rule yet");
        Ok(())
    })
    .await;
    Ok([ours, Served { pod, addresses: addresses.into() }])
}

/// A toolbox with no readiness probe, which would fail while the pod reflects every packet.
pub fn reflector(name: &str) -> Manifest<Deployment> {
    toolbox(name).container(json!({"readinessProbe": null}))
}

pub fn of_the_baseline() -> serde_json::Value {
    json!({"loadBalancerClass": "lodestone.test/baseline"})
}

pub fn route_to_the_baseline(address: IpAddr) -> Result<()> {
    let node = FRONT[1].address(Family::of(address));
    Host::Router.ip(&format!("route replace {address} via {node}"))
}

/// Writes the addresses in the Service's status, as MetalLB would.
pub async fn give_to_kube_proxy(scenario: &Scenario, name: &str, all: &[IpAddr]) -> Result<()> {
    let ingress: Vec<_> = all.iter().map(|ip| json!({"ip": ip})).collect();
    let status = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": ingress}}}));
    scenario.api::<Service>().patch_status(name, &PatchParams::default(), &status).await?;
    Ok(())
}

/// Flushes the benchmark's conntrack entries, so that one case does not fill the table for the
/// next.
pub fn forget_connections() {
    for node in NODES {
        for filter in ["--proto=udp".into(), format!("--proto=tcp --orig-port-dst={TCP_ECHO}")] {
            // conntrack fails if no entry matches.
            let mut conntrack = node.command("conntrack");
            conntrack.arg("--delete").args(filter.split(' ')).stdout(Stdio::null()).output().ok();
        }
    }
}

pub struct Measurement {
    pub name: String,
    pub unit: &'static str,
    pub baseline: &'static str,
    /// How many frames are sent first, uncounted. Each goes twice, which establishes its UDP flow.
    pub warm_up: u32,
    pub frames_per_unit: u32,
}

impl Measurement {
    pub fn take(self, wire: &mut Wire, loads: &Sides<Load>) -> Result<Row> {
        let opening = (0..self.warm_up.div_ceil(BURST)).flat_map(|burst| [burst; 2]);
        for load in loads {
            wire.cost(load, opening.clone().chain(0..BURSTS_PER_ROUND))?;
        }
        let mut samples = [Vec::new(), Vec::new()];
        for start in (1..=ROUNDS).map(|round| round * BURSTS_PER_ROUND) {
            for (load, samples) in loads.iter().zip(&mut samples) {
                let cost = wire.cost(load, start..start + BURSTS_PER_ROUND)?;
                samples.push(cost * f64::from(self.frames_per_unit));
            }
        }
        let [ours, baseline] = samples;
        Ok(Row::new(self.name, self.unit, ours, self.baseline, baseline))
    }
}
