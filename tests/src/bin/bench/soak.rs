//! Random faults under traffic, with the promises checked after each, and memory watched.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use lodestone_tests::manifest::{claim, toolbox};
use lodestone_tests::{
    Capture, Class, Exclusive, Family, Host, Lab, Scenario, Workloads, neighbour, partition,
    until_held, until_lost,
};
use tokio::time::sleep;
use xtask::lab::Options;

use crate::report::Row;
use crate::usage;

const CANDIDATES: [Host; 3] = [Host::Node(1), Host::Node(2), Host::Node(3)];
/// The node that runs the workloads and the controller. Its processes are the ones measured, so no
/// fault ends them.
const PODS: Host = Host::Node(4);
/// How much a process may grow from the second quarter of the run to the last.
const ALLOWED_GROWTH: f64 = 1.2;

#[derive(Clone, Copy, Debug)]
enum InjectedFault {
    Cut(Host),
    CutWithoutControlPlane(Host),
    Partition(Host, Host),
    Reboot(Host),
    KillAgent(Host),
    Cordon(Host),
    RollOut { replicas: u32, version: u32 },
}

pub fn lab() -> Options {
    crate::failover::lab_with_controller_on(4)
}

pub async fn run(duration: Duration, seed: u64) -> Result<Vec<Row>> {
    eprintln!("The same faults come again with --seed {seed}");
    let (scenario, mut random) = (Scenario::exclusive().await, Rng::with_seed(seed));
    let class = Class::on(&scenario, &CANDIDATES).await;
    let workloads = Workloads::on(PODS, &scenario, &class).await;
    scenario.create(claim("idle")).await;
    scenario.create(toolbox("more").replicas(0).pods_labelled("serves", "web")).await;
    let (idle, addresses) = (scenario.until_bound("idle").await[0], workloads.addresses());
    let (leaks, mut traffic) = (leaks_from(&workloads), workloads.open_connections(1000).await);
    let processes = [
        scenario.disturb(|lab| lab.agent_process(PODS)).await.to_string(),
        usage::controller()?.to_string(),
    ];

    let (end, mut memory) = (Instant::now() + duration, [Vec::new(), Vec::new()]);
    while Instant::now() < end || memory[0].len() < 4 {
        let holder = until_held(&addresses, &scenario.nodes(), &CANDIDATES).await;
        let fault = InjectedFault::any(&mut random, &holder);
        let event = async {
            fault.happen(&scenario, &addresses).await;
            until_lost(0, &scenario.nodes()).await;
            class.until_agents_know(&CANDIDATES).await;
        };
        match fault {
            InjectedFault::KillAgent(_) | InjectedFault::Cordon(_) => {
                traffic.survive_without_loss(&format!("{fault:?}"), event).await;
            }
            _ => traffic.survive(&format!("{fault:?}"), event).await,
        }
        workloads.serves().await?;
        ensure!(leaks.frames().is_empty(), "a pod left as another: {:?}", leaks.frames());
        for (samples, process) in memory.iter_mut().zip(&processes) {
            samples.push(usage::megabytes(process, "RssAnon")?);
        }
    }
    ensure!(leaks.finish().is_empty(), "a pod left as another");
    ensure!(neighbour(idle).await.is_none(), "a node answers for the unattached {idle}");
    let mut now = Vec::new();
    for name in ["web", "one-to-one", "egress"] {
        now.extend(scenario.until_ready(name).await);
    }
    ensure!(now == addresses, "the claims have {now:?}, and had {addresses:?}");
    ["agent", "controller"].into_iter().zip(memory).map(growth).collect()
}

impl InjectedFault {
    fn any(random: &mut Rng, holders: &[Host]) -> Self {
        let mut nodes = CANDIDATES;
        random.shuffle(&mut nodes);
        let holder = holders[random.usize(..holders.len())];
        match random.u8(..8) {
            0 => Self::Cut(holder),
            1 => Self::Cut(nodes[0]),
            2 => Self::CutWithoutControlPlane(holder),
            3 => Self::Partition(nodes[0], nodes[1]),
            4 => Self::Reboot(nodes[0]),
            5 => Self::KillAgent(nodes[0]),
            6 => Self::Cordon(holder),
            _ => Self::RollOut { replicas: random.u32(..5), version: random.u32(..) },
        }
    }

    /// Causes the fault, waits for its effect, and undoes it.
    async fn happen(self, scenario: &Exclusive, addresses: &[IpAddr]) {
        let until_off = async |node: Host, is_live: bool| {
            let others: Vec<_> = CANDIDATES.into_iter().filter(|other| *other != node).collect();
            until_held(addresses, if is_live { &CANDIDATES } else { &others }, &others).await;
        };
        let cut = async |node| {
            scenario.disturb(move |lab| lab.cut(node)).await;
            until_lost(1, &[PODS]).await;
            until_off(node, false).await;
            scenario.disturb(move |lab| lab.heal(node)).await;
        };
        match self {
            Self::Cut(node) => cut(node).await,
            Self::CutWithoutControlPlane(node) => {
                scenario.disturb(Lab::stop_control_plane).await;
                cut(node).await;
                scenario.disturb(Lab::start_control_plane).await;
            }
            Self::Partition(one, other) => {
                let _rules = partition(one, other);
                sleep(Duration::from_secs(2)).await;
            }
            Self::Reboot(node) => {
                scenario.disturb(move |lab| lab.power_off(node)).await;
                until_off(node, false).await;
                scenario.disturb(move |lab| lab.power_on(node)).await;
            }
            Self::KillAgent(node) => scenario.disturb(move |lab| lab.kill_agent(node)).await,
            Self::Cordon(node) => {
                scenario.kubectl(&["cordon", &node.to_string()]).await.expect("it is cordoned");
                until_off(node, true).await;
                scenario.kubectl(&["uncordon", &node.to_string()]).await.expect("it is uncordoned");
            }
            Self::RollOut { replicas, version } => {
                let more = toolbox("more").replicas(replicas);
                scenario.update(more.pods_labelled("version", &version.to_string())).await;
                scenario.until_running("more").await;
            }
        }
    }
}

/// Captures packets to the workloads' server whose source is not one of the pods' identities.
fn leaks_from(workloads: &Workloads) -> Capture {
    let [v4, v6] = Family::BOTH.map(|family| workloads.server.at(family).ip());
    let identities = workloads.one_to_one.addresses.iter().chain(&workloads.egress.addresses);
    let others: String = identities.map(|address| format!(" and not src host {address}")).collect();
    Capture::start(Host::Router, &format!("(dst host {v4} or dst host {v6}){others}"))
}

fn growth((process, samples): (&str, Vec<f64>)) -> Result<Row> {
    let quarter = samples.len() / 4;
    let (early, late) = (&samples[quarter..2 * quarter], &samples[samples.len() - quarter..]);
    let most = |samples: &[f64]| samples.iter().copied().fold(0.0, f64::max);
    ensure!(most(late) <= most(early) * ALLOWED_GROWTH + 1.0, "the {process} grew: {samples:.1?}");
    let name = format!("soak, {process}'s heap after {} faults", samples.len());
    Ok(Row::new(name, "MB", late.into(), "the second quarter", early.into()))
}
