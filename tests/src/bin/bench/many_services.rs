//! Thousands of claims and Services, half of each family, made through the API as a user would.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use lodestone_api::PublicIPClaim;
use lodestone_tests::manifest::{Manifest, load_balancer};
use lodestone_tests::{
    Class, Exclusive, Family, Host, Netns, Probe, RunningPod, Scenario, eventually,
};
use serde_json::{Value, json};
use tokio::time::sleep;
use xtask::lab::{AGENT, NAMESPACE, Options};
use xtask::progress;

use crate::side_by_side::{self, FRONT, Sides, Targets, Testbed};

pub const RANGES: [&str; 2] = ["198.18.0.0/16", "2001:db8:118::/112"];
const FLOWS_PER_SERVICE: u32 = 100;
/// The ports of every Service: one for each side, with that side's pod behind it.
const PORTS: Sides<u16> = [1, 2];
/// Services are created in batches of this size, so that a stall fails fast and is not taken for
/// slowness.
const BATCH: usize = 500;

pub fn lab(services: u16) -> Options {
    let mut lab = side_by_side::lab();
    // The flow table must hold all the flows of both families.
    lab.set.push(format!("agent.maxFlows={}", 5 * flows(services.into()) / 2));
    // The controller must not depend on kube-proxy, which is stopped for much of the time.
    lab.set.push(xtask::lab::direct_api_server());
    lab
}

pub fn flows(services: usize) -> u32 {
    services as u32 * FLOWS_PER_SERVICE
}

/// Checks the size of the conntrack table. It is a setting of the whole machine, so the user must
/// raise it.
pub fn ensure_conntrack_has_room(services: u16) -> Result<()> {
    let needed = 2 * flows(services.into());
    for name in ["nf_conntrack_max", "nf_conntrack_buckets"] {
        let value = std::fs::read_to_string(format!("/proc/sys/net/netfilter/{name}"))?;
        let has_room = value.trim().parse::<u32>()? >= needed;
        ensure!(has_room, "kube-proxy needs room: run `sysctl net.netfilter.{name}={needed}`");
    }
    Ok(())
}

pub struct ServiceAddresses {
    pub public: IpAddr,
    cluster_ip: IpAddr,
}

/// Creates a claim and a Service for each number, with a UDP port for each list of pods, and waits
/// until they are attracted.
pub async fn create(
    scenario: &Scenario,
    class: &Class,
    numbers: Range<usize>,
    pods: &[&[RunningPod]],
) -> Result<Vec<ServiceAddresses>> {
    let (start, mut services) = (Instant::now(), Vec::new());
    for first in numbers.clone().step_by(BATCH) {
        let create = async |number: usize| {
            let (name, family) = (format!("many-{number}"), Family::BOTH[number % 2]);
            scenario.create(class.claim(&name).spec(json!({"family": name_of(family)}))).await;
            for (port, pods) in PORTS.iter().zip(pods) {
                // Each Service has its own target port, or kube-proxy would run out of source
                // ports.
                let target = 10_000 + number as u16;
                scenario.create(slice(&name, family, (*port, target), pods)).await;
            }
            let spec = selectorless(family, &PORTS[..pods.len()]);
            let service = scenario.create(load_balancer(&name).spec(spec).claiming(&name)).await;
            let cluster_ip = service.spec.and_then(|spec| spec.cluster_ip);
            anyhow::Ok((name, cluster_ip.context("no ClusterIP")?.parse()?))
        };
        let batch = stream::iter(first..numbers.end.min(first + BATCH)).map(create);
        for created in batch.buffered(8).collect::<Vec<_>>().await {
            let (name, cluster_ip) = created?;
            // A claim with a baseline pod never gets Ready, as that pod's node has no agent.
            let is_attracted = |claim: &PublicIPClaim| {
                claim.status.as_ref().is_some_and(|status| !status.nodes.is_empty())
            };
            let claim = scenario.until(&name, "is attracted", is_attracted).await;
            let public = *claim.addresses().first().with_context(|| claim.name_any())?;
            services.push(ServiceAddresses { public, cluster_ip });
        }
        let rate = services.len() as f64 / start.elapsed().as_secs_f64();
        progress::step(format_args!("Services: {}, {rate:.0} a second", services.len()));
    }
    Ok(services)
}

fn name_of(family: Family) -> &'static str {
    side_by_side::FAMILIES[family as usize].1
}

/// Returns the spec of a Service with these UDP ports and no selector.
pub fn selectorless(family: Family, ports: &[u16]) -> Value {
    let port = |port| json!({"name": format!("p{port}"), "port": port, "protocol": "UDP"});
    json!({
        "selector": null,
        "ipFamilyPolicy": "SingleStack",
        "ipFamilies": [name_of(family)],
        "allocateLoadBalancerNodePorts": false,
        "ports": Vec::from_iter(ports.iter().map(port)),
    })
}

/// Returns the EndpointSlice for one port of a [`selectorless`] Service.
pub fn slice(
    service: &str,
    family: Family,
    (port, target): (u16, u16),
    pods: &[RunningPod],
) -> Manifest<EndpointSlice> {
    let endpoint = |pod: &RunningPod| {
        json!({
            "addresses": [pod.address(family)],
            "nodeName": pod.node.to_string(),
        })
    };
    Manifest::new(&format!("{service}-{port}"))
        .labelled("kubernetes.io/service-name", service)
        .with(json!({
            "addressType": name_of(family),
            "ports": [{"name": format!("p{port}"), "port": target, "protocol": "UDP"}],
            "endpoints": Vec::from_iter(pods.iter().map(endpoint)),
        }))
}

/// The address of the lab's only controller.
pub async fn controller_address(scenario: &Scenario) -> Result<IpAddr> {
    let query = ["get", "pods", "-lapp.kubernetes.io/component=controller", "-ojsonpath={..podIP}"];
    Ok(scenario.in_namespace(NAMESPACE).kubectl(&query).await?.parse()?)
}

/// Returns how many API writes the controller has made since it started.
pub async fn api_writes(controller: IpAddr) -> Result<u64> {
    let metrics = Probe::from(Host::Node(1)).get(controller, 9744, "/metrics").await?;
    let writes = metrics.lines().filter(|line| line.contains("_api_writes_total{"));
    writes.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<u64>()?)).sum()
}

pub async fn until_api_is_quiet(scenario: &Scenario, time: Duration) -> Result<()> {
    let controller = controller_address(scenario).await?;
    eventually(&format!("the controller writes nothing for {time:?}"), async || {
        let before = api_writes(controller).await?;
        sleep(time).await;
        let after = api_writes(controller).await?;
        ensure!(before > 0 && after == before, "it went from {before} writes to {after}");
        Ok(())
    })
    .await;
    Ok(())
}

/// Services that both sides serve: Lodestone on the public address, and kube-proxy on the
/// ClusterIP, which takes the same path for a client outside the cluster.
pub struct ManyServices {
    pub class: Class,
    pub pods: Sides<RunningPod>,
    services: Vec<ServiceAddresses>,
}

impl ManyServices {
    /// Creates the Services, and leaves kube-proxy stopped, because four copies of it following
    /// each change would use all the CPU.
    pub async fn create(testbed: &Testbed, services: u16) -> Result<Self> {
        testbed.scenario.disturb(|lab| lab.stop_kube_proxy()).await;
        Netns::from(Host::Router).ip(&format!("route add {} dev eth0", RANGES[0]));
        // Turn off multicast snooping. The bridge queries every ten seconds, and the reports of
        // thousands of groups would be counted as the cost of packets.
        Netns::from(Host::Switch).ip("link set br0 type bridge mcast_snooping 0 mcast_querier 0");
        let class = Class::with_ranges(&testbed.scenario, &RANGES, &FRONT[..1]).await;
        let pods = testbed.back.each_ref().map(|served| served.pod.clone());
        let lists = pods.each_ref().map(std::slice::from_ref);
        let services = create(&testbed.scenario, &class, 0..services.into(), &lists).await?;
        until_api_is_quiet(&testbed.scenario, Duration::from_secs(2)).await?;
        Ok(Self { class, pods, services })
    }

    pub async fn start_kube_proxy(&self, scenario: &Exclusive, nodes: &[Host]) {
        for &node in nodes {
            progress::step(format_args!("Starting kube-proxy on {node}"));
            scenario.disturb(move |lab| lab.start_kube_proxy_on(node)).await;
            let last = self.services.iter().rev().take(2).map(|service| service.cluster_ip);
            for address in last {
                let table = if address.is_ipv4() { "ip" } else { "ip6" };
                let key = format!("{{ {address} . udp . {} }}", PORTS[1]);
                let get = format!("get element {table} kube-proxy service-ips {key}");
                eventually("kube-proxy has written its rules", async || node.nft(&get)).await;
            }
        }
    }

    /// Stops kube-proxy and the agents, but leaves their rules and programs. With so many
    /// addresses, their syncs and announcements would starve the measured threads.
    pub async fn leave_only_datapaths(&self, scenario: &Exclusive) -> Result<()> {
        let agents = ["delete", AGENT, "--cascade=foreground"];
        scenario.in_namespace(NAMESPACE).kubectl(&agents).await?;
        for node in side_by_side::NODES {
            self.start_kube_proxy(scenario, &[node]).await;
            scenario.disturb(move |lab| lab.kill_kube_proxy_on(node)).await;
        }
        Ok(())
    }

    pub fn label(&self) -> String {
        format!("{} Services", self.services.len())
    }

    /// Returns the frame size and the number of flows of each case.
    pub fn cases(&self) -> [(usize, u32); 3] {
        [(64, 1000), (1500, 1000), (64, flows(self.services.len()))]
    }

    pub fn targets(&self, family: Family) -> Targets {
        let services = self.services.iter().filter(|service| Family::of(service.public) == family);
        [0, 1].map(|side| {
            let target = |one: &ServiceAddresses| {
                SocketAddr::new([one.public, one.cluster_ip][side], PORTS[side])
            };
            services.clone().map(target).collect()
        })
    }
}
