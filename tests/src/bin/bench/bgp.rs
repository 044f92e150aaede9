//! How fast routes reach a router, and how fast it stops using a node that is silently cut off.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::join_all;
use lodestone_api::PublicIPPeer;
use lodestone_proto::agent::Update;
use lodestone_tests::manifest::{UDP_ECHO, load_balancer, toolbox};
use lodestone_tests::routers::{
    self, Cable, IngressHook, Neighbour, RUN, Router, RouterKind, RoutingNode,
};
use lodestone_tests::{
    Class, Exclusive, Host, Metrics, Scenario, UdpStream, eventually, until_routed,
};
use serde_json::{Value, json};
use xtask::lab::{Fabric, Options};
use xtask::process::{PATIENCE, command, wait_until};
use xtask::progress;

use crate::report::Row;

const ROUTES: u32 = 10_000;
const ROUNDS: usize = 15;
const CUTS: usize = 15;
const ANNOUNCERS: [Host; 2] = [Host::Node(1), Host::Node(2)];
const PODS: Host = Host::Node(3);
/// The number of UDP streams. The router hashes each to one of the two announcers.
const FLOWS: usize = 12;
const INTERVAL: Duration = Duration::from_millis(2);

pub fn lab() -> Options {
    let controller = format!("controller.nodeSelector.kubernetes\\.io/hostname={PODS}");
    let set = vec![controller, "controller.replicas=1".into()];
    Options { fabric: Fabric::Bgp, no_kube_proxy: true, set, ..Options::default() }
}

/// Measures the time from giving the routes to a speaker with an open session until the router has
/// them all. Lodestone and BIRD take turns as the speaker, each with a fresh BIRD as the router.
pub fn announce() -> Result<Row> {
    progress::step(format_args!("Announcing {ROUTES} routes"));
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        for (samples, speaker) in [(&mut ours, lodestone as fn(&_) -> _), (&mut theirs, bird)] {
            // Each round needs its own thread, because it moves the thread into new namespaces.
            let round = thread::spawn(move || {
                let cable = Cable::new(true)?;
                let _router = Router::start(RouterKind::Bird, &cable, &Neighbour::default())?;
                speaker(&cable)
            });
            samples.push(round.join().map_err(|_| anyhow!("the round failed"))??);
        }
    }
    Ok(Row::new("announce 10,000 routes".into(), "ms", ours, "BIRD", theirs))
}

fn addresses() -> impl Iterator<Item = Ipv4Addr> {
    (0..ROUTES).map(|number| Ipv4Addr::from(u32::from(Ipv4Addr::new(100, 64, 0, 0)) + number))
}

fn lodestone(cable: &Cable) -> Result<f64> {
    let mut node = RoutingNode::new(cable, IngressHook::Xdp)?;
    node.snapshot(vec![routers::peer(&Neighbour::default())], routers::policy(), &[])?;
    let addresses = addresses().map(|ip| routers::announced(&ip.to_string())).collect();
    let update = Update { addresses, ..Default::default() };
    time_arrival(|| {
        node.apply(update);
        Ok(())
    })
}

fn bird(_: &Cable) -> Result<f64> {
    let routes: String = addresses().map(|ip| format!("route {ip}/32 blackhole;\n")).collect();
    let (file, socket) = (format!("{RUN}/speaker.conf"), format!("{RUN}/speaker.ctl"));
    let configuration = format!(
        "router id 192.0.2.11;
         protocol device {{}}
         protocol static many {{ disabled; ipv4; {routes} }}
         protocol bgp {{
             local as 64512; neighbor 192.0.2.1 as 64500; ttl security on; connect delay time 1;
             ipv4 {{ import none; export all; }};
         }}"
    );
    fs::write(&file, configuration)?;
    let _speaker = routers::start("speaker", command("bird").args(["-fc", &file, "-s", &socket]))?;
    wait_until("BIRD listens", || Ok(UnixStream::connect(&socket).is_ok()))?;
    let mut speaker = Console::open(&socket)?;
    time_arrival(|| speaker.ask("enable many").map(drop))
}

fn time_arrival(announce: impl FnOnce() -> Result<()>) -> Result<f64> {
    let mut router = Console::open(&format!("{RUN}/bird.ctl"))?;
    let mut says = |text: &str| Ok(router.ask("show protocols all node")?.contains(text));
    wait_until("the session is up", || says("Established"))?;
    thread::sleep(Duration::from_millis(200));
    let (all, start) = (format!(" {ROUTES} imported"), Instant::now());
    announce()?;
    while !says(&all)? {
        ensure!(start.elapsed() < PATIENCE, "the routes did not arrive");
        thread::sleep(Duration::from_micros(300));
    }
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// BIRD's control socket. Starting `birdc` would take as long as what is measured.
struct Console(BufReader<UnixStream>);

impl Console {
    fn open(path: &str) -> Result<Self> {
        let mut console = Self(BufReader::new(UnixStream::connect(path)?));
        console.answer()?;
        Ok(console)
    }

    fn ask(&mut self, question: &str) -> Result<String> {
        self.0.get_mut().write_all(format!("{question}\n").as_bytes())?;
        self.answer()
    }

    /// Reads one reply. The last line of a reply starts with four digits and a space.
    fn answer(&mut self) -> Result<String> {
        let mut answer = String::new();
        loop {
            let start = answer.len();
            ensure!(self.0.read_line(&mut answer)? > 0, "BIRD hung up");
            if let [b'0'..=b'9', _, _, _, b' ', ..] = answer.as_bytes()[start..] {
                return Ok(answer);
            }
        }
    }
}

pub async fn cut() -> Result<Vec<Row>> {
    let scenario = Scenario::exclusive().await;
    scenario.create(Class::routed(&scenario, &ANNOUNCERS).await.claim("web")).await;
    scenario.create(toolbox("web").on(PODS)).await;
    scenario.create(load_balancer("web").claiming("web")).await;

    progress::step("Cutting an announcer, with BFD at 50 ms x 3");
    let bfd = json!({"bfd": {"intervalMilliseconds": 50, "multiplier": 3}});
    let with_bfd = outages(&scenario, bfd, CUTS).await?;
    progress::step("Cutting an announcer, with no BFD and the shortest hold time");
    let without = outages(&scenario, json!({"bfd": null, "holdTimeSeconds": 3}), 3).await?;
    let name = "silent cut, BFD at 50 ms x 3".into();
    Ok(vec![Row::new(name, "ms", with_bfd, "a hold time of 3 s", without)])
}

/// Returns, for each cut, the longest time in ms that any flow went unanswered.
async fn outages(scenario: &Exclusive, spec: Value, cuts: usize) -> Result<Vec<f64>> {
    let (node, has_bfd) = (ANNOUNCERS[0], !spec["bfd"].is_null());
    scenario.patch::<PublicIPPeer>("rack1", json!({"spec": spec})).await;
    let address = scenario.until_ready("web").await[0];
    let start = |_| UdpStream::start((address, UDP_ECHO).into(), INTERVAL);
    let (udp_streams, mut outages) = (join_all((0..FLOWS).map(start)).await, Vec::new());
    for _ in 0..cuts {
        let is_back = async || {
            // The sleep lets the timers settle, and puts the cut at a random phase of them.
            tokio::time::sleep(Duration::from_millis(fastrand::u64(2000..3000))).await;
            let metrics = Metrics::of(node).await;
            ensure!(metrics.sum("lodestone_bgp_up", &[]) == 1.0, "BGP is down");
            ensure!((metrics.sum("lodestone_bfd_up", &[]) == 1.0) == has_bfd, "BFD is not as set");
            Ok(())
        };
        eventually("the node's session is back", is_back).await;
        until_routed(&[address], &ANNOUNCERS).await;
        let marks = join_all(udp_streams.iter().map(UdpStream::mark)).await;
        scenario.disturb(move |lab| lab.cut(node)).await;
        let records = join_all(
            udp_streams.iter().zip(marks).map(|(udp_stream, mark)| udp_stream.since(mark)),
        )
        .await;
        let hit = records.iter().filter(|record| record.lost > 0).map(|record| record.outage);
        let outage = hit.max().context("no flow went through the node")?.as_secs_f64() * 1e3;
        eprintln!("  {node}: {outage:.1} ms");
        outages.push(outage);
        scenario.disturb(move |lab| lab.heal(node)).await;
    }
    Ok(outages)
}
