//! `run`: starts the agent's parts, and feeds their events to it in one loop.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use lodestone_failover::liveness::Timers;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use super::preflight;
use crate::agent::{Agent, HookChoice, Observed, Uplinks};
use crate::attract::Announcer;
use crate::conflicts::ConflictDetector;
use crate::controller::Client;
use crate::datapath::{self, Datapath, Fill, Hooks, Limits};
use crate::host::{Host, netlink};
use crate::offload::FlowOffload;
use crate::pods::{self, Pods};
use crate::programmer::Programmer;
use crate::routing::{BfdOffload, Routing};
use crate::source_filter::SourceFilters;
use crate::status::{Status, http};
use crate::{liveness, slow_path};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_OVERTAKING: Duration = Duration::from_secs(1);
const QUEUED_UPDATES: usize = 64;
const QUEUED_POD_EVENTS: usize = 1024;

#[derive(clap::Args)]
pub struct RunOptions {
    /// This node's name in Kubernetes.
    #[arg(long, env = "NODE_NAME")]
    node_name: String,
    /// Where the ConfigMap lodestone-discovery is mounted.
    #[arg(long)]
    discovery_dir: PathBuf,
    /// A projected ServiceAccount token with the audience "lodestone".
    #[arg(long)]
    token_file: PathBuf,
    #[arg(long, value_enum, default_value = "auto", ignore_case = true)]
    hook: HookChoice,
    /// How many milliseconds pass between liveness probes. An address is dark for about twice that.
    #[arg(long, default_value_t = millis(Timers::DEFAULT), value_parser = probe_intervals())]
    probe_interval_ms: u64,
    /// Where to serve /metrics, /readyz and /healthz.
    #[arg(long, default_value = "127.0.0.1:9745")]
    listen: SocketAddr,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    pods: pods::PodOptions,
}

fn millis(timers: Timers) -> u64 {
    timers.interval.as_millis() as u64
}

fn probe_intervals() -> RangedU64ValueParser {
    (millis(Timers::FASTEST)..=millis(Timers::SLOWEST)).into()
}

// The loop has the main thread to itself, so its system calls hold up no stream.
#[tokio::main(worker_threads = 1)]
pub async fn run(options: RunOptions, pin_dir: &Path) -> Result<()> {
    preflight::check()?;
    let _lock = options.pods.lock_node()?;
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = tokio::net::TcpListener::bind(options.listen)
        .await
        .with_context(|| format!("cannot listen on {}", options.listen))?;

    let debug_log = tracing::enabled!(target: "datapath", tracing::Level::DEBUG);
    let mut datapath = Datapath::open(pin_dir, options.limits, debug_log)?;
    datapath.load()?;
    if debug_log {
        datapath.forward_log()?;
    }
    let mut notifications = datapath::notifications(&mut datapath.programs)?;
    let routing = Routing::new(&options.node_name, BfdOffload::open(pin_dir)?)?;
    let offload = FlowOffload::new(&mut datapath.programs, options.limits.offloaded_flows())?;
    let Datapath { programs, tables, counters, sweeper, migration } = datapath;
    let status = Arc::new(Status::new(counters));
    tokio::spawn(http::serve(listener, status.clone(), routing.sessions()));
    slow_path::start(status.clone())?;
    offload.start(status.clone())?;

    let (published, mut hosts) = watch::channel(Host::default());
    tokio::spawn(netlink::follow(published));
    let (facts, configs) = (watch::Sender::default(), watch::Sender::default());
    let timers = Timers { interval: Duration::from_millis(options.probe_interval_ms) };
    let mut views = liveness::start(&options.node_name, timers, configs.subscribe())?;
    let (deliveries, mut delivered) = mpsc::channel(QUEUED_UPDATES);
    let client =
        Client::new(options.discovery_dir, options.token_file, facts.subscribe(), deliveries);
    let (pod_sender, mut pod_events) = mpsc::channel(QUEUED_POD_EVENTS);
    let hooks = Hooks::new(programs, pin_dir)?;
    let programmer = Programmer::new(options.node_name.clone(), tables);
    let mut agent = Agent {
        uplinks: Uplinks::new(&hooks, options.hook, programmer.needs_tc())?,
        source_filters: SourceFilters::new(programmer.tunnelled_links())?,
        hooks,
        pods: Pods::start(&options.pods, pin_dir, client.classifier(), pod_sender)?,
        programmer,
        routing,
        node: options.node_name,
        announcer: Announcer::new()?,
        conflicts: ConflictDetector::default(),
        status: status.clone(),
        facts,
        liveness: configs,
        observed: Observed::default(),
    };

    // The new programs are attached at once, whether or not the controller is reachable.
    hosts.changed().await?;
    agent.on_host(hosts.borrow_and_update().clone());
    agent.check();
    agent.reconcile()?;
    migration.finish()?;
    std::thread::spawn(move || {
        sweeper.run(|used| status.set_fill(Fill::of_flows("FLOWS", used, options.limits.max_flows)))
    });
    tokio::spawn(client.run());

    let mut check = tokio::time::interval(CHECK_INTERVAL);
    let (mut batch, mut has_worked) = (Vec::new(), true);
    let mut busy_since: Option<Instant> = None;
    loop {
        agent.status.record_turn();
        let announce_at = agent.next_announcement().unwrap_or(Instant::now() + CHECK_INTERVAL);
        let is_idle = agent.programmer.is_idle();
        busy_since = (!is_idle).then(|| busy_since.unwrap_or_else(Instant::now));
        // Updates overtake the writes of large addresses, but not for ever, or a busy stream would
        // starve the acknowledgements.
        let may_overtake = agent.programmer.has_begun_everything()
            && !delivered.is_empty()
            && busy_since.is_some_and(|then| then.elapsed() < LONGEST_OVERTAKING);
        tokio::select! {
            biased;
            _ = terminate.recv() => return Ok(()),
            changed = views.changed() => {
                changed.context("the liveness thread stopped")?;
                agent.on_view(views.borrow_and_update().clone());
            }
            changed = hosts.changed() => {
                changed.context("the netlink reader stopped")?;
                agent.on_host(hosts.borrow_and_update().clone());
            }
            Some(notification) = notifications.recv() => if !agent.on_notification(&notification) {
                continue;
            },
            () = tokio::time::sleep_until(agent.source_filters.due().into()) => {
                if !agent.test_source_filters() {
                    continue;
                }
            }
            () = std::future::ready(()), if !is_idle && !may_overtake => {}
            Some(event) = pod_events.recv() => agent.on_pod_event(event),
            _ = check.tick() => {
                agent.check();
                if std::mem::take(&mut has_worked) {
                    trim_heap();
                }
            }
            count = delivered.recv_many(&mut batch, QUEUED_UPDATES) => {
                ensure!(count > 0, "the controller's client stopped");
                has_worked = true;
                batch.drain(..).for_each(|delivery| agent.on_delivery(delivery));
            }
            () = agent.conflicts.finish_batch(agent.programmer.desired()) => {}
            () = agent.routing.changed() => {}
            () = tokio::time::sleep_until(announce_at.into()) => {
                agent.announce();
                continue;
            }
        }
        agent.reconcile()?;
    }
}

/// Returns freed memory to the kernel. Loading the programs and reading a snapshot each free
/// megabytes that the allocator would otherwise keep.
fn trim_heap() {
    // SAFETY: `malloc_trim` touches only free memory.
    unsafe { libc::malloc_trim(0) };
}
