//! Lodestone's controller.
//!
//! The modules are layers. Each imports only from those listed before it:
//!
//! | Layer | Its job |
//! | --- | --- |
//! | `collections`, `object`, `settings`, `cause`, `write`, `audit` | Types that every layer uses |
//! | `view` | Parses each object into the fields that decisions read |
//! | `cache` | Stores the views, and notes what each change affects |
//! | `provisioning` | Serves classes through other backends, such as MetalLB |
//! | `ipam` | Gives addresses to claims, and takes them back |
//! | `attachment` | Decides which workloads have each claim |
//! | `fleet` | Tracks the agents and their BGP sessions |
//! | `placement` | Plans each address's ports, and the nodes that announce it |
//! | `desired` | Builds the desired state that agents are sent |
//! | `reconcile` | Decides each object's next write, usually of its status |
//! | `engine` | Feeds changes through the layers above, and schedules the writes |
//! | `apiserver`, `health`, `agents`, `provisioner_client` | Do the I/O |
//! | `leader` | Connects the engine to the I/O for one term of leadership |
//!
//! `ipam`, `attachment`, `fleet` and `placement` each own the indexes that they add to the cache.
//! No layer down to `engine` does I/O or reads a clock, so `simulation` tests them without a
//! cluster.

mod agents;
mod apiserver;

mod attachment;
mod audit;
mod cache;
mod cause;
mod collections;
mod desired;
mod engine;
mod fleet;
mod health;
mod ipam;
mod placement;
mod provisioner_client;
mod provisioning;
mod reconcile;
mod settings;
mod view;

mod leader;
mod object;
#[cfg(test)]
mod simulation;
mod write;

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;
use ipnet::IpNet;
use kube::{Api, Client};
use lodestone_api::address::{RangeError, parse_networks, parse_ranges};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::agents::tls::Keys;
use crate::apiserver::lease::Candidate;
use crate::apiserver::{default_class, in_time};
use crate::health::Metrics;
use crate::leader::LeaderTask;
use crate::settings::Settings;

/// Binds claims to public addresses, elects the nodes that announce them, and sends the agents
/// their desired state. Its Lease, Secrets and ConfigMap are in the namespace that it runs in.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// This replica's name in the leader election. No two running replicas may share one.
    #[arg(long, env = "POD_NAME")]
    identity: String,
    /// A range of the default class, `public`. Repeat it for more. With none, no class is made.
    #[arg(long = "address", value_name = "RANGE", value_parser = range)]
    addresses: Vec<String>,
    /// Makes the default class give a claim to every LoadBalancer Service that names none.
    #[arg(long, requires = "addresses")]
    auto_claim: bool,
    /// Makes the default class use BGP in place of ARP and NDP.
    #[arg(long, requires = "addresses")]
    bgp: bool,
    /// Hands out no addresses, as during a restore.
    #[arg(long)]
    pause_allocation: bool,
    /// A network of pods, Services or nodes that the API does not show, as with a CNI that has its
    /// own IPAM. Traffic to it never leaves as a public address. Repeat it for more.
    #[arg(long = "internal-network", value_name = "RANGE", value_parser = networks)]
    internal_networks: Vec<Networks>,
    /// The agents' own `--max-addresses`, by which they size their tables.
    #[arg(long)]
    max_addresses: Option<u32>,
    /// The percentage of those tables that one namespace may use, beyond each address's reserve.
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=100))]
    namespace_share_percent: Option<u8>,
    /// The port that agents connect to.
    #[arg(long, default_value_t = 9743)]
    grpc_port: u16,
    /// The port of /healthz, /readyz and /metrics.
    #[arg(long, default_value_t = 9744)]
    http_port: u16,
    /// The directory in which other provisioners have their sockets.
    #[arg(long, default_value = lodestone_proto::provisioner::SOCKET_DIR)]
    provisioner_dir: PathBuf,
    #[command(flatten)]
    log: lodestone_telemetry::log::LogOptions,
    /// Only finishes an uninstall: removes the taint that waits for an agent from every node, and
    /// waits until this DaemonSet is ready on all its nodes.
    #[arg(long, value_name = "DAEMON_SET")]
    finish_uninstall: Option<String>,
}

type Networks = Vec<IpNet>;

fn networks(text: &str) -> Result<Networks, RangeError> {
    parse_networks(text).collect()
}

fn range(text: &str) -> Result<String, RangeError> {
    parse_ranges(text).try_for_each(|range| range.map(drop))?;
    Ok(text.trim().into())
}

/// The runtime has two threads, so that a long pass of the engine cannot delay the Lease's renewal.
#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let args = Args::parse();
    args.log.start();
    let client = Client::try_default().await.context("cannot configure the Kubernetes client")?;
    if let Some(name) = &args.finish_uninstall {
        apiserver::taints::remove_all(&client).await;
        apiserver::rollout::finished(client, name).await;
        return Ok(());
    }
    let (grpc, http) = (listen(args.grpc_port).await?, listen(args.http_port).await?);

    let (keys, installed) = (Arc::new(Keys::default()), Arc::new(OnceLock::new()));
    let is_ready = {
        let (keys, installed) = (keys.clone(), installed.clone());
        move || match (installed.get(), keys.is_loaded()) {
            (None, _) => Err("the default class is not applied yet"),
            (_, false) => Err("the certificates are not loaded yet"),
            _ => Ok(()),
        }
    };
    let (leader, leading) = watch::channel(None);
    let metrics = Metrics::new();
    let settings = Settings {
        paused: args.pause_allocation,
        namespace: client.default_namespace().into(),
        internal_networks: args.internal_networks.concat(),
        max_addresses: args.max_addresses,
        share_percent: args.namespace_share_percent,
    };
    let task = LeaderTask {
        client: client.clone(),
        settings,
        metrics: metrics.clone(),
        provisioner_dir: args.provisioner_dir.clone(),
        leader,
    };
    let mut terminate = signal(SignalKind::terminate())?;
    let work = async {
        tokio::select! {
            () = install(&client, &args) => {}
            _ = terminate.recv() => return Ok(()),
        }
        installed.get_or_init(|| ());
        let candidate =
            Candidate::new(Api::default_namespaced(client.clone()), args.identity.clone());
        campaign(&candidate, &task, terminate.recv()).await
    };
    tokio::select! {
        end = work => end,
        end = agents::server::serve(grpc, keys.clone(), &client, leading, metrics.clone()) => end,
        end = health::serve(http, metrics, is_ready) => end,
        () = keys.follow(&client) => bail!("the watch of the certificates ended"),
    }
}

/// Listens on both families, or on IPv4 alone if the kernel has no IPv6.
async fn listen(port: u16) -> Result<TcpListener> {
    let everywhere = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&everywhere[..])
        .await
        .with_context(|| format!("cannot listen on port {port}"))
}

/// Applies the default class. It retries, since Helm may start the pod before the CRDs and roles
/// take effect.
async fn install(client: &Client, args: &Args) {
    while !args.addresses.is_empty()
        && let Err(error) =
            in_time(default_class::apply(client, &args.addresses, args.auto_claim, args.bgp)).await
    {
        tracing::warn!("cannot apply the default class: {error:#}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Competes for the Lease and leads while it has it, until `stop` completes.
async fn campaign(candidate: &Candidate, task: &LeaderTask, stop: impl Future) -> Result<()> {
    let mut stop = std::pin::pin!(stop);
    loop {
        let term = tokio::select! {
            term = candidate.acquire() => term,
            _ = &mut stop => return Ok(()),
        };
        tracing::info!(epoch = term.epoch, "elected leader");
        let mut work = JoinSet::new();
        work.spawn(task.clone().lead(term.epoch, term.valid_until.subscribe()));
        let stopping = tokio::select! {
            () = candidate.hold(&term) => false,
            Some(end) = work.join_next() => end.map(|()| false).context("the leader's task failed")?,
            _ = &mut stop => true,
        };
        work.shutdown().await;
        task.leader.send_replace(None);
        task.metrics.leader.set(0);
        tracing::info!(epoch = term.epoch, "no longer leading");
        if stopping {
            candidate.resign(&term).await;
            return Ok(());
        }
    }
}
