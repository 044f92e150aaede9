//! One tenant's reaction time and packets, while another sits at its limits and rewrites its objects
//! as fast as the API server answers.

use std::cell::Cell;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use lodestone_api::EgressIdentity;
use lodestone_proto::limits::{PORTS_OF_A_CLAIM, SOURCE_RANGES_OF_A_SERVICE};
use lodestone_tests::manifest::{
    Manifest, TOOLBOX_HTTP, UDP_ECHO, claim, identity, load_balancer, toolbox,
};
use lodestone_tests::oversized::{source_ranges, tcp_ports, wide_ranges};
use lodestone_tests::{Exclusive, Family, Host, Namespace, RunningPod, Scenario, UdpStream};
use serde_json::{Value, json};
use tokio::time::sleep;
use xtask::lab::Options;
use xtask::progress;

use crate::many_services::{selectorless, slice};
use crate::react::{self, P99_TARGET_MS};
use crate::report::Row;
use crate::side_by_side::SPARE_PORT;
use crate::usage;

const SAMPLES: usize = 200;
const PAUSE: Duration = Duration::from_millis(100);
const PORT: u16 = 80;
/// This many large Services, and as many identities, fill a namespace's share of the maps.
const OBJECTS: usize = 3;
const PODS: usize = 4;
/// The chart's default memory limit.
const MEMORY_LIMIT_MB: f64 = 2147.0;

pub fn lab() -> Options {
    let set = ["controller.replicas=1".into(), xtask::lab::direct_api_server()];
    // kube-proxy would spend both cores on the large Services.
    Options { no_kube_proxy: true, set: set.into(), ..Options::default() }
}

pub async fn run() -> Result<Vec<Row>> {
    let scenario = Scenario::exclusive().await.without_clean_up();
    let modest = Modest::start(&scenario).await;
    let greedy = scenario.another_namespace("greedy").await;
    greedy.create(toolbox("greedy").replicas(PODS as u32)).await;
    let pods = greedy.until_running("greedy").await;
    let alone = modest.react(&scenario).await?;

    let udp_stream =
        UdpStream::start((modest.steady, UDP_ECHO).into(), Duration::from_millis(5)).await;
    let mark = udp_stream.mark().await;
    let mut measured = Vec::new();
    for tenths in [1, 10] {
        let tenant = Greedy { namespace: &greedy, pods: &pods, tenths };
        let programming = tenant.fill(tenths == 1).await;
        let (is_done, writes) = (Cell::new(false), Cell::new(0));
        let rewrite = async {
            while !is_done.get() {
                tenant.rewrite(writes.replace(writes.get() + 1)).await;
            }
        };
        let react = async {
            let samples = modest.react(&scenario).await;
            is_done.set(true);
            samples
        };
        let ((), samples) = tokio::join!(rewrite, react);
        progress::step(format_args!("The other tenant wrote {} times", writes.get()));
        measured.push((samples?, programming, memory(&scenario).await?));
    }
    let lost = udp_stream.since(mark).await.lost as f64;

    let [(_, small_time, small), (samples, time, memory)] = &measured[..] else { unreachable!() };
    let p99 = react::p99(&samples.packets);
    let alone_after_writes = react::p99(&alone.after_writes());
    let mut rows = vec![
        Row::against_target("neighbour, endpoint change, p99", "ms", p99, P99_TARGET_MS),
        Row::new(
            "neighbour, endpoint change".into(),
            "ms",
            samples.packets.clone(),
            "alone",
            alone.packets,
        ),
        Row::new(
            "neighbour, the API write in that change, p99".into(),
            "ms",
            vec![react::p99(&samples.writes)],
            "alone",
            vec![react::p99(&alone.writes)],
        ),
        Row::new(
            "neighbour, from that write's answer to the packet, p99".into(),
            "ms",
            vec![react::p99(&samples.after_writes())],
            "alone",
            vec![alone_after_writes],
        ),
        Row::against_target("neighbour, lost", "packets", lost, 0.0),
    ];
    let growth = |name: &str, unit, full: f64, tenth: f64| {
        Row::new(format!("neighbour, {name}"), unit, vec![full], "a tenth of the size", vec![tenth])
    };
    rows.push(growth("the large objects are served", "ms", *time, *small_time));
    for ((name, full), tenth) in ["controller", "agent"].iter().zip(memory).zip(small) {
        let limit = format!("neighbour, {name}'s peak memory, against its limit");
        rows.push(Row::against_target(&limit, "MB", *full, MEMORY_LIMIT_MB));
        rows.push(growth(&format!("{name}'s peak memory"), "MB", *full, *tenth));
    }
    Ok(rows)
}

/// Returns the peak memory of the controller and of one agent, in MB.
async fn memory(scenario: &Exclusive) -> Result<[f64; 2]> {
    let agent = scenario.disturb(|lab| lab.agent_process(Host::Node(1))).await;
    Ok([usage::megabytes(usage::controller()?, "VmHWM")?, usage::megabytes(agent, "VmHWM")?])
}

/// Milliseconds from the start of each write.
#[derive(Default)]
struct Reactions {
    /// Until the API server has answered.
    writes: Vec<f64>,
    /// Until a packet has reached the new endpoint.
    packets: Vec<f64>,
}

impl Reactions {
    fn after_writes(&self) -> Vec<f64> {
        let both = self.packets.iter().zip(&self.writes);
        both.map(|(packet, write)| (packet - write).max(0.0)).collect()
    }
}

struct Modest {
    /// The address of the Service whose endpoint keeps changing.
    moving: IpAddr,
    steady: IpAddr,
    pods: Vec<RunningPod>,
}

impl Modest {
    async fn start(namespace: &Namespace) -> Self {
        namespace.create(toolbox("steady").replicas(2)).await;
        let pods = namespace.until_running("steady").await;
        namespace.create(load_balancer("steady").claiming("steady")).await;
        namespace.create(slice("moving", Family::V4, (PORT, SPARE_PORT), &pods[..1])).await;
        let spec = selectorless(Family::V4, &[PORT]);
        namespace.create(load_balancer("moving").claiming("moving").spec(spec)).await;
        let ready = async |name| {
            namespace.create(claim(name)).await;
            namespace.until_ready(name).await[0]
        };
        Self { moving: ready("moving").await, steady: ready("steady").await, pods }
    }

    async fn react(&self, namespace: &Namespace) -> Result<Reactions> {
        let mut samples = Reactions::default();
        for pod in self.pods.chunks(1).rev().cycle().take(SAMPLES) {
            sleep(PAUSE).await;
            let change = async {
                let start = Instant::now();
                namespace.update(slice("moving", Family::V4, (PORT, SPARE_PORT), pod)).await;
                samples.writes.push(start.elapsed().as_secs_f64() * 1000.0);
                Ok(())
            };
            samples.packets.push(react::time(change, self.moving, &pod[0]).await?);
        }
        Ok(samples)
    }
}

struct Greedy<'a> {
    namespace: &'a Namespace,
    pods: &'a [RunningPod],
    /// The size of the tenant's objects, in tenths of each limit.
    tenths: usize,
}

impl Greedy<'_> {
    fn part(&self, limit: usize) -> usize {
        limit * self.tenths / 10
    }

    /// Returns a Service patch. Like the slice and the identity below, it changes with each round.
    fn service(&self, round: usize) -> Value {
        let ranges = source_ranges(Family::V4, self.part(SOURCE_RANGES_OF_A_SERVICE) - round % 2);
        let ports = tcp_ports(self.part(PORTS_OF_A_CLAIM), TOOLBOX_HTTP);
        json!({"spec": {"ports": ports, "loadBalancerSourceRanges": ranges}})
    }

    fn slice(&self, round: usize) -> Value {
        let port = |n| json!({"name": format!("p{n}"), "port": TOOLBOX_HTTP});
        let pods = self.pods[round % 2..].iter();
        let endpoints = pods.map(|pod| json!({"addresses": [pod.address(Family::V4)]}));
        let ports = Vec::from_iter((1..=self.part(PORTS_OF_A_CLAIM)).map(port));
        json!({"addressType": "IPv4", "ports": ports, "endpoints": Vec::from_iter(endpoints)})
    }

    fn identity(&self, round: usize) -> Value {
        let ranges = wide_ranges(self.part(12) + 1);
        json!({"spec": {"excludedDestinations": ranges[round % 2..][..self.part(12)]}})
    }

    /// Returns the milliseconds until every Service is served with all its ports.
    async fn fill(&self, is_new: bool) -> f64 {
        let (namespace, start) = (self.namespace, Instant::now());
        for name in (0..OBJECTS).map(|number| format!("large-{number}")).filter(|_| is_new) {
            let selector = json!({"podSelector": {"matchLabels": {"app": "greedy"}}});
            let nat = format!("{name}-nat");
            namespace.create(identity(&name).spec(selector).spec(json!({"claimName": nat}))).await;
            let slice = Manifest::<EndpointSlice>::new(&name).with(self.slice(0));
            namespace.create(slice.labelled("kubernetes.io/service-name", &name)).await;
            let spec = selectorless(Family::V4, &[PORT]);
            namespace.create(load_balancer(&name).claiming(&name).spec(spec)).await;
            for name in [name, nat] {
                namespace.create(claim(&name)).await;
            }
        }
        for write in 0..3 * OBJECTS {
            self.rewrite(write).await;
        }
        for name in (0..OBJECTS).map(|number| format!("large-{number}")) {
            let has_all = |claim: &lodestone_api::PublicIPClaim| {
                claim.attachments().iter().any(|one| one.ports.len() == self.part(PORTS_OF_A_CLAIM))
            };
            namespace.until(&name, "has all its ports", has_all).await;
            namespace.until_ready(&name).await;
        }
        start.elapsed().as_secs_f64() * 1000.0
    }

    async fn rewrite(&self, write: usize) {
        let (name, round) = (format!("large-{}", write / 3 % OBJECTS), write / 3 / OBJECTS);
        match write % 3 {
            0 => drop(self.namespace.patch::<EndpointSlice>(&name, self.slice(round)).await),
            1 => drop(self.namespace.patch::<Service>(&name, self.service(round)).await),
            _ => drop(self.namespace.patch::<EgressIdentity>(&name, self.identity(round)).await),
        }
    }
}
