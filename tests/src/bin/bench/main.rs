//! `cargo xtask bench`: Lodestone beside its baselines, in one run. See `docs/performance.md`.

mod bgp;
mod bulk;
mod busy;
mod bystander;
mod chart;
mod deliver;
mod egress;
mod failover;
mod frames;
mod idle;
mod keepalived;
mod large;
mod many_services;
mod napi;
mod neighbour;
mod plugin;
mod react;
mod report;
mod scale;
mod side_by_side;
mod simulated;
mod soak;
mod steer;
mod switch;
mod usage;
mod wire;

use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand, ValueEnum};
use lodestone_tests::Lab;
use lodestone_tests::generator::Stream;
use xtask::lab::{Fabric, Options};

use crate::many_services::ManyServices;
use crate::report::Report;
use crate::side_by_side::Testbed;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench", args_conflicts_with_subcommands = true)]
struct BenchArguments {
    /// Without any, all but the `large` ones, `neighbour`, `busy` and `soak`.
    #[arg(ignore_case = true)]
    names: Vec<Benchmark>,
    #[arg(long)]
    json: bool,
    /// Writes the tables and charts of `docs/performance.md`.
    #[arg(long)]
    record: bool,
    /// How many Services `react`, `plugin`, `scale` and the `large` ones have.
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u16).range(100..=30_000))]
    services: u16,
    /// How often `failover` cuts the holder in each case.
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u8).range(1..))]
    cuts: u8,
    /// How long `busy` and `soak` run.
    #[arg(long, default_value_t = 20)]
    minutes: u16,
    /// Picks the faults of `soak`.
    #[arg(long)]
    seed: Option<u64>,
    #[command(subcommand)]
    tool: Option<Tool>,
}

/// Tools for measuring between real machines.
#[derive(Subcommand)]
enum Tool {
    /// Sends a stream of datagrams, with pktgen if the kernel has it
    Send(Stream),
    /// Prints how many nanoseconds this machine's CPUs are busy for in the coming seconds
    Busy { seconds: u16 },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Benchmark {
    /// CPU per packet on the attracting node, with the pod elsewhere
    Steer,
    /// CPU per request and its reply, over all nodes
    Deliver,
    /// CPU per outbound packet and its answer
    Egress,
    /// CPU per short connection, over all nodes
    Connect,
    /// CPU per gigabyte of TCP, and the latency of a request
    Bulk,
    /// CPU per packet that is not ours, and the node's own TCP
    Bystander,
    /// An idle agent's memory and CPU
    Idle,
    /// `steer` between nodes in different subnets
    Tunnel,
    /// From an API write to the first right packet, among many Services
    React,
    /// The packet benchmarks and `idle` with many Services, and a hundred flows to each
    Large,
    /// `tunnel` with as many
    LargeTunnel,
    /// `egress` with as many flows
    LargeEgress,
    /// Each verb of `kubectl publicip`, among few addresses and among many
    Plugin,
    /// The controller with many claims, endpoints and agents
    Scale,
    /// How long an address is dark when its node is cut off
    Failover,
    /// How fast routes reach a router, and how long a silent cut lasts with BFD
    Bgp,
    /// How long an address is dark while it is switched between backends
    Switch,
    /// One tenant's reaction time, while another sits at every limit and rewrites its objects
    Neighbour,
    /// False takeovers while every core is busy
    Busy,
    /// Random faults under traffic
    Soak,
}

fn main() -> Result<()> {
    let arguments = BenchArguments::parse();
    match arguments.tool {
        Some(Tool::Send(stream)) => println!("Sent with {:?}", stream.send()?),
        Some(Tool::Busy { seconds }) => {
            let clock = usage::Clock::start()?;
            std::thread::sleep(Duration::from_secs(seconds.into()));
            println!("{}", clock.busy()?.as_nanos());
        }
        None => {
            let mut report = Report::new(arguments.record);
            let outcome = run(&arguments, &mut report);
            report.print(arguments.json).and(outcome)?;
        }
    }
    Ok(())
}

fn run(arguments: &BenchArguments, report: &mut Report) -> Result<()> {
    use Benchmark::*;
    let BenchArguments { names, services, cuts, minutes, seed, .. } = arguments;
    let wants = |one| {
        names.contains(&one)
            || names.is_empty()
                && !matches!(one, Large | LargeTunnel | LargeEgress | Neighbour | Busy | Soak)
    };

    if [Large, LargeTunnel, LargeEgress].into_iter().any(wants) {
        many_services::ensure_conntrack_has_room(*services)?;
    }
    let side_by_side = [Steer, Deliver, Egress, Connect, Bulk, Bystander, Idle];
    if side_by_side.into_iter().any(wants) {
        in_lab(side_by_side::lab(), async || {
            let testbed = Testbed::new().await?;
            for benchmark in side_by_side.into_iter().filter(|one| wants(*one)) {
                let rows = match benchmark {
                    Steer => steer::run(&testbed).await,
                    Deliver => deliver::established(&testbed).await,
                    Egress => {
                        egress::EgressPods::start(&testbed).await.in_both_modes(&testbed).await
                    }
                    Connect => deliver::connections(&testbed),
                    Bulk => bulk::run(&testbed).await,
                    Bystander => bystander::run(),
                    _ => idle::run(&testbed).await,
                };
                report.add(benchmark, rows?)?;
            }
            Ok(())
        })?;
    }
    if wants(Tunnel) {
        let lab = Options { fabric: Fabric::Bgp, ..side_by_side::lab() };
        in_lab(lab, async || report.add(Tunnel, steer::tunnelled(&Testbed::new().await?)?))?;
    }
    if wants(React) || wants(Large) || wants(Plugin) {
        in_lab(many_services::lab(*services), async || {
            let testbed = Testbed::new().await?;
            plugin::prepare(&testbed.scenario).await;
            let few =
                if wants(Plugin) { Some(plugin::time(&testbed.scenario).await?) } else { None };
            let many = ManyServices::create(&testbed, *services).await?;
            if let Some(few) = few {
                report.add(
                    Plugin,
                    plugin::rows(few, plugin::time(&testbed.scenario).await?, *services),
                )?;
            }
            if wants(React) {
                report.add(React, react::run(&testbed, &many).await?)?;
            }
            if wants(Large) {
                report.add(Large, large::run(&testbed, &many).await?)?;
            }
            Ok(())
        })?;
    }
    if wants(LargeTunnel) {
        in_lab(Options { fabric: Fabric::Bgp, ..many_services::lab(*services) }, async || {
            report.add(LargeTunnel, large::tunnelled(&Testbed::new().await?, *services).await?)
        })?;
    }
    if wants(LargeEgress) {
        in_lab(many_services::lab(*services), async || {
            report.add(LargeEgress, large::outbound(&Testbed::new().await?, *services).await?)
        })?;
    }
    if wants(Scale) {
        in_lab(scale::lab(), async || report.add(Scale, scale::run(*services).await?))?;
    }
    if wants(Failover) {
        in_lab(failover::lab(), async || {
            report.add(Failover, failover::run((*cuts).into()).await?)
        })?;
    }
    if wants(Bgp) {
        let announcing = bgp::announce()?;
        in_lab(bgp::lab(), async || {
            report.add(Bgp, [announcing].into_iter().chain(bgp::cut().await?).collect())
        })?;
    }
    if wants(Switch) {
        let mut rows = Vec::new();
        for fabric in [Fabric::L2, Fabric::Bgp] {
            in_lab(switch::lab(fabric), async || {
                switch::run(fabric).await.map(|more| rows.extend(more))
            })?;
        }
        report.add(Switch, rows)?;
    }
    if wants(Neighbour) {
        in_lab(neighbour::lab(), async || report.add(Neighbour, neighbour::run().await?))?;
    }
    if wants(Busy) {
        in_lab(Options::default(), async || report.add(Busy, busy::run(*minutes).await?))?;
    }
    if wants(Soak) {
        let duration = Duration::from_mins((*minutes).into());
        let seed = seed.unwrap_or_else(|| fastrand::u64(..));
        in_lab(soak::lab(), async || report.add(Soak, soak::run(duration, seed).await?))?;
    }
    Ok(())
}

fn in_lab(options: Options, run: impl AsyncFnOnce() -> Result<()> + Send) -> Result<()> {
    Lab::up(&Options { release: !cfg!(debug_assertions), ..options })?;
    // The benchmark gets its own thread, because a scenario moves its thread into the lab's
    // network.
    let outcome = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("bench".into()).spawn_scoped(scope, || {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run())
        });
        thread?.join().unwrap_or_else(|_| anyhow::bail!("the benchmark failed"))
    });
    Lab::down().and(outcome)
}
