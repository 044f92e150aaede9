//! How long an address is dark when the node that attracts it is silently cut off.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use lodestone_tests::kubevirt::{self, Migration};
use lodestone_tests::manifest::{UDP_ECHO, claim, load_balancer, toolbox};
use lodestone_tests::{
    Capture, Class, Exclusive, Host, Lab, Metrics, Netns, Probe, Scenario, UdpStream, eventually,
    routers_next_hop, until_held, until_lost,
};
use serde_json::json;
use tokio::time::sleep;
use xtask::lab::{NAMESPACE, Options};
use xtask::progress;

use crate::keepalived::{Keepalived, Timers};
use crate::many_services::until_api_is_quiet;
use crate::report::Row;

const CANDIDATES: [Host; 4] = [Host::Node(1), Host::Node(2), Host::Node(3), Host::Node(4)];
const PAIR: [Host; 2] = [CANDIDATES[0], CANDIDATES[1]];
/// The node that runs the pod and the controller. It is never cut off.
const PODS: Host = Host::Node(5);
const INTERVAL: Duration = Duration::from_millis(1);
/// The addresses that fail over at once, half of each family. More would not fit in the router's
/// neighbour tables.
const MANY_ADDRESSES: usize = 1000;
const MANY_RANGES: [&str; 2] = ["198.19.0.0/22", "2001:db8:119::/112"];
/// How long to wait for the other addresses' announcements after the first address is back.
const ANNOUNCING: Duration = Duration::from_secs(3);
const FASTEST: &str = "agent.probeIntervalMilliseconds=4";
const MIGRATION_TARGET_MS: f64 = 200.0;

pub fn lab() -> Options {
    // kube-proxy would spend the whole run syncing the many Services.
    Options { no_kube_proxy: true, ..lab_with_controller_on(5) }
}

/// A lab that has one controller, on its last node.
pub fn lab_with_controller_on(nodes: u8) -> Options {
    let controller = format!("controller.nodeSelector.kubernetes\\.io/hostname=node{nodes}");
    Options { nodes, set: vec![controller, "controller.replicas=1".into()], ..Options::default() }
}

pub async fn run(cuts: usize) -> Result<Vec<Row>> {
    let scenario = Scenario::exclusive().await.without_clean_up();
    let few = cuts.div_ceil(4);
    scenario.create(toolbox("web").on(PODS)).await;
    let migrations = migrate(&scenario, few).await?;
    eprintln!("  {migrations:.1?} ms");

    let class = Class::on(&scenario, &CANDIDATES).await;
    scenario.create(class.claim("web")).await;
    scenario.create(load_balancer("web").claiming("web")).await;
    let address = scenario.until_ready("web").await[0];
    class.until_agents_know(&CANDIDATES).await;
    progress::step("Cutting the holder");
    let usual = cut_ours(&scenario, &[address], cuts).await?;
    restart_agents(&scenario, &class, &CANDIDATES).await?;
    progress::step("Cutting the holder, with the control plane stopped");
    scenario.disturb(Lab::stop_control_plane).await;
    let headless = cut_ours(&scenario, &[address], cuts).await?;
    scenario.disturb(Lab::start_control_plane).await;
    progress::step("Cutting the holder, with the fastest timers");
    scenario.helm_upgrade(&[FASTEST]).await;
    class.until_agents_know(&CANDIDATES).await;
    let fastest = cut_ours(&scenario, &[address], cuts).await?;
    let (addresses, [fastest_with_many, with_many]) =
        cut_with_many_addresses(&scenario, few).await?;

    let mut rows = Vec::new();
    for (timers, name) in [(Timers::Default, "keepalived"), (Timers::Fastest, "keepalived, 10 ms")]
    {
        progress::step(format_args!("Cutting the master of {name}"));
        let one = cut_keepalived(&scenario, timers, &["203.0.113.100".parse()?], few).await?;
        let many = cut_keepalived(&scenario, timers, &addresses, few.div_ceil(2)).await?;
        for (case, ours, theirs) in [
            ("failover", &usual, &one),
            ("failover, control plane stopped", &headless, &one),
            ("failover, last of 1,000 addresses", &with_many, &many),
        ] {
            rows.push(Row::new(case.into(), "ms", ours.clone(), name, theirs.clone()));
        }
        for (case, ours, theirs) in [
            ("failover, 4 ms probes", &fastest, &one),
            ("failover, 4 ms probes, last of 1,000 addresses", &fastest_with_many, &many),
        ] {
            let row = Row::new(case.into(), "ms", ours.clone(), name, theirs.clone());
            rows.extend(matches!(timers, Timers::Fastest).then_some(row));
        }
    }
    let target = vec![MIGRATION_TARGET_MS];
    rows.push(Row::new("KubeVirt switch-over".into(), "ms", migrations, "the target", target));
    Ok(rows)
}

async fn cut_ours(scenario: &Exclusive, addresses: &[IpAddr; 1], cuts: usize) -> Result<Vec<f64>> {
    let (udp_stream, mut outages) = (udp_stream_to(addresses[0]).await, Vec::new());
    for _ in 0..cuts {
        // A node that keeps failing is kept out for longer and longer, so one may still be away.
        eventually("the holder has live standbys", async || {
            let lost = Metrics::of(PODS).await.sum("lodestone_lost_nodes", &[]);
            ensure!(lost <= 1.0, "{lost} nodes are lost");
            Ok(())
        })
        .await;
        let holder = until_held(addresses, &CANDIDATES, &CANDIDATES).await[0];
        outages.push(cut(scenario, holder, &udp_stream, addresses).await?.of_all()?);
    }
    Ok(outages)
}

struct Outage {
    /// The time until the last announced address was back.
    millis: f64,
    /// How many addresses no announcement reached the router for.
    unannounced: usize,
}

impl Outage {
    fn of_all(self) -> Result<f64> {
        ensure!(self.unannounced == 0, "{} addresses were not announced", self.unannounced);
        Ok(self.millis)
    }
}

/// Cuts `holder` off until `addresses` are back. The UDP stream times the first address. The others
/// count as back once the router has been told their new node's MAC.
async fn cut(
    scenario: &Exclusive,
    holder: Host,
    udp_stream: &UdpStream,
    addresses: &[IpAddr],
) -> Result<Outage> {
    // The sleep lets the last cut's effects end, and puts this one at a random phase of the timers.
    sleep(Duration::from_millis(fastrand::u64(1000..1500))).await;
    let next_hop = routers_next_hop(addresses[0]).await?;
    ensure!(next_hop == holder, "the router sends to {next_hop}, not to {holder}");
    let announcements = (addresses.len() > 1).then(Capture::of_announcements);
    let mark = udp_stream.mark().await;
    scenario.disturb(move |lab| lab.cut(holder)).await;
    let record = udp_stream.since(mark).await;
    let mut frames = Vec::new();
    if let Some(announcements) = announcements {
        sleep(ANNOUNCING).await;
        frames = announcements.frames();
    }
    scenario.disturb(move |lab| lab.heal(holder)).await;

    let began = record.outage_began.context("the cut lost no datagram")?;
    let mut dark: BTreeSet<_> = addresses[1..].iter().collect();
    frames.retain(|f| f.at > began && f.sender != Some(holder) && dark.remove(&f.source));
    let last = frames.last().map_or(Ok(Duration::ZERO), |last| last.at.duration_since(began))?;
    let outage = Outage { millis: millis(record.outage.max(last)), unannounced: dark.len() };
    eprintln!("  {holder}: {:.1} ms, {} not announced", outage.millis, outage.unannounced);
    Ok(outage)
}

/// Returns the outages with the fastest timers, which must be set already, and then with the default.
async fn cut_with_many_addresses(
    scenario: &Exclusive,
    cuts: usize,
) -> Result<(Vec<IpAddr>, [Vec<f64>; 2])> {
    progress::step(format_args!("Attaching {MANY_ADDRESSES} addresses"));
    let routes = MANY_RANGES.map(|range| format!("route add {range} dev eth0\n"));
    Netns::from(Host::Router).ip(&routes.concat());
    let class = Class::with_ranges(scenario, &MANY_RANGES, &PAIR[..1]).await;
    let attach = async |number| {
        let name = format!("many-{number}");
        let spec = json!({"selector": {"app": "web"}, "allocateLoadBalancerNodePorts": false});
        scenario.create(class.claim(&name)).await;
        scenario.create(load_balancer(&name).spec(spec).claiming(&name)).await;
        scenario.until_ready(&name).await
    };
    let addresses: Vec<IpAddr> =
        stream::iter(0..MANY_ADDRESSES / 2).map(attach).buffered(100).concat().await;
    class.allow(&PAIR).await;
    restart_agents(scenario, &class, &PAIR).await?;
    let fastest = cut_holder_of_all(scenario, &class, &addresses, cuts).await?;
    scenario.helm_upgrade(&[]).await;
    class.until_agents_know(&PAIR).await;
    let outages = [fastest, cut_holder_of_all(scenario, &class, &addresses, cuts).await?];
    // Free the addresses, because keepalived will use the same ones.
    scenario.kubectl(&["delete", "services", "--all", "--wait=false"]).await?;
    eventually("no node attracts an address", async || {
        for node in scenario.nodes() {
            ensure!(Metrics::of(node).await.sum("lodestone_attracted", &[]) == 0.0, "{node} does");
        }
        Ok(())
    })
    .await;
    Ok((addresses, outages))
}

async fn cut_holder_of_all(
    scenario: &Exclusive,
    class: &Class,
    addresses: &[IpAddr],
    cuts: usize,
) -> Result<Vec<f64>> {
    until_api_is_quiet(scenario, Duration::from_secs(10)).await?;
    progress::step("Cutting the holder of them all");
    let (udp_stream, mut outages) = (udp_stream_to(addresses[0]).await, Vec::new());
    for _ in 0..cuts {
        let holder = until_held(&addresses[..1], &PAIR, &PAIR).await[0];
        outages.push(cut(scenario, holder, &udp_stream, addresses).await?.of_all()?);
        let answers = |address| Probe::from(Host::Client).echo_udp(address, UDP_ECHO, 64);
        stream::iter(addresses.to_vec()).map(Ok).try_for_each_concurrent(16, answers).await?;
        until_lost(0, &scenario.nodes()).await;
        class.until_agents_know(&PAIR).await;
        // Here the control plane shares the nodes' cores, and recording a takeover fills them.
        until_api_is_quiet(scenario, Duration::from_secs(1)).await?;
    }
    Ok(outages)
}

/// Restarts the agents. A new agent has no record of having been lost, so it rejoins after its next
/// cut without a back-off.
async fn restart_agents(scenario: &Exclusive, class: &Class, nodes: &[Host]) -> Result<()> {
    let system = scenario.in_namespace(NAMESPACE);
    system.kubectl(&["delete", "pods", "-lapp.kubernetes.io/component=agent"]).await?;
    class.until_agents_know(nodes).await;
    until_lost(0, &scenario.nodes()).await;
    Ok(())
}

async fn cut_keepalived(
    scenario: &Exclusive,
    timers: Timers,
    addresses: &[IpAddr],
    cuts: usize,
) -> Result<Vec<f64>> {
    let keepalived = Keepalived::start(PAIR, timers, addresses)?;
    let (udp_stream, mut outages) = (udp_stream_to(addresses[0]).await, Vec::new());
    // With its fastest timers keepalived can change masters by itself, which spoils a cut.
    for _ in 0..3 * cuts {
        match cut(scenario, keepalived.until_settled().await, &udp_stream, addresses).await {
            // Some of keepalived's announcements get lost in a large burst, and are not counted.
            Ok(outage) => outages.push(outage.millis),
            Err(error) => eprintln!("  not counted: {error:#}"),
        }
        if outages.len() == cuts {
            return Ok(outages);
        }
    }
    bail!("only {} of keepalived's cuts could be measured", outages.len())
}

/// Measures the ms from marking the target launcher until the first datagram reaches it.
async fn migrate(scenario: &Exclusive, times: usize) -> Result<Vec<f64>> {
    progress::step("Migrating a VM");
    scenario.create(claim("vm")).await;
    scenario.create(kubevirt::launcher("vm-0", PAIR[0], "vm")).await;
    let udp_stream = udp_stream_to(scenario.until_ready("vm").await[0]).await;
    let mut delays = Vec::new();
    for number in 1..=times {
        let migration =
            Migration::begin(scenario, &format!("vm-{number}"), PAIR[number % 2], "vm").await;
        let arrivals = Capture::start(&migration.target, &format!("udp dst port {UDP_ECHO}"));
        let marked = SystemTime::now();
        migration.switch_over(scenario).await;
        let first = arrivals.until("a datagram", |_| true).await;
        delays.push(millis(first.at.duration_since(marked)?));
        scenario.delete::<Pod>(&format!("vm-{}", number - 1)).await;
    }
    drop(udp_stream);
    scenario.delete::<Pod>(&format!("vm-{times}")).await;
    Ok(delays)
}

async fn udp_stream_to(address: IpAddr) -> UdpStream {
    UdpStream::start(SocketAddr::new(address, UDP_ECHO), INTERVAL).await
}

fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}
