//! The stream to the controller: finding the leader, and reconnecting after any failure.

mod classifier;
mod connection;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use lodestone_proto::agent::controller_client::ControllerClient;
use lodestone_proto::agent::{Ack, Facts, PortDemand, Report, Update, report};
use prost::Message;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::transport::Channel;

pub use self::classifier::Classifier;
use self::classifier::LeaderChannel;
use self::connection::{authorized, connect, discover};
use crate::util::Backoff;

const FIRST_UPDATE_TIMEOUT: Duration = Duration::from_secs(30);
/// The jitter is wide, so that the agents do not all reach a new leader at once.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1), 0.5..1.5);
const MAX_MESSAGE_BYTES: usize = 64 << 20;

const QUEUED_DEMANDS: usize = 256;

/// A complete update, and the means to answer on the stream that it came by.
pub struct Delivery {
    pub update: Update,
    pub replies: Replies,
}

#[derive(Clone)]
pub struct Replies {
    pub acks: watch::Sender<Option<Ack>>,
    demands: mpsc::Sender<PortDemand>,
}

impl Replies {
    pub fn demand(&self, demand: PortDemand) {
        // If the queue is full, the programs ask again for as long as they need more ports.
        let _ = self.demands.try_send(demand);
    }
}

pub struct Client {
    discovery_dir: PathBuf,
    token_file: PathBuf,
    facts: watch::Receiver<Facts>,
    deliveries: mpsc::Sender<Delivery>,
    leader: watch::Sender<LeaderChannel>,
    /// The highest epoch seen, by which a deposed leader is recognised.
    epoch: u64,
    /// Tried along with the listed replicas, as the kubelet is slow to refresh that list.
    last_leader: Option<SocketAddr>,
}

impl Client {
    pub fn new(
        discovery_dir: PathBuf,
        token_file: PathBuf,
        facts: watch::Receiver<Facts>,
        deliveries: mpsc::Sender<Delivery>,
    ) -> Self {
        let leader = watch::Sender::new(Err(Instant::now()));
        Self { discovery_dir, token_file, facts, deliveries, leader, epoch: 0, last_leader: None }
    }

    pub fn classifier(&self) -> Classifier {
        Classifier {
            discovery_dir: self.discovery_dir.clone(),
            token_file: self.token_file.clone(),
            leader: self.leader.subscribe(),
        }
    }

    pub async fn run(mut self) {
        let (mut backoff, mut last_failure) = (BACKOFF, String::new());
        loop {
            match self.attempt().await.map_err(|error| format!("{error:#}")) {
                Ok(()) => {
                    backoff.reset();
                    last_failure.clear();
                }
                Err(failure) if failure == last_failure => {}
                Err(failure) => {
                    tracing::warn!("no controller yet, and traffic carries on: {failure}");
                    last_failure = failure;
                }
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
    }

    /// Returns `Ok` if a leader accepted the stream, however the stream then ended.
    async fn attempt(&mut self) -> Result<()> {
        let (ca, mut addresses) = discover(&self.discovery_dir)?;
        addresses.extend(self.last_leader.filter(|leader| !addresses.contains(leader)));

        // All addresses are dialled at once, but only one gets a stream at a time, as two addresses
        // may lead to the same replica.
        let connect = |address| {
            let connecting = tokio::spawn(connect(address, ca.clone()));
            async move { (address, connecting.await.map_err(anyhow::Error::from).flatten()) }
        };
        let mut connections: FuturesUnordered<_> = addresses.into_iter().map(connect).collect();
        let mut failures = Vec::new();
        while let Some((address, channel)) = connections.next().await {
            match async { self.follow(address, channel?).await }.await {
                Ok(()) => return Ok(()),
                Err(error) => failures.push(format!("{address}: {}", error.root_cause())),
            }
        }
        failures.sort();
        bail!("{}", failures.join("; "))
    }

    async fn follow(&mut self, address: SocketAddr, channel: Channel) -> Result<()> {
        let (acks, acked) = watch::channel(None);
        let facts = WatchStream::new(self.facts.clone()).map(report::Report::Facts);
        let acked = WatchStream::new(acked).filter_map(std::future::ready).map(report::Report::Ack);
        // Facts have priority, so that the controller hears of a hook before an ack that relies on
        // it.
        let reports = futures::stream::select_with_strategy(facts, acked, |(): &mut ()| {
            futures::stream::PollNext::Left
        });
        let (demands, demanded) = mpsc::channel(QUEUED_DEMANDS);
        let demanded = ReceiverStream::new(demanded).map(report::Report::PortDemand);
        let reports = futures::stream::select(reports, demanded);
        let request =
            authorized(reports.map(|report| Report { report: Some(report) }), &self.token_file)?;
        let replies = Replies { acks, demands };

        let refused = |status: tonic::Status| anyhow!("{}: {}", status.code(), status.message());
        let mut client =
            ControllerClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (mut stream, mut next) = tokio::time::timeout(FIRST_UPDATE_TIMEOUT, async {
            let mut stream = client.sync(request).await.map_err(refused)?.into_inner();
            let first = complete_update(&mut stream).await?;
            anyhow::Ok((stream, first))
        })
        .await??;
        ensure!(next.snapshot, "the stream did not open with a snapshot");
        ensure!(next.epoch >= self.epoch, "a deposed leader, of epoch {}", next.epoch);
        tracing::info!(%address, epoch = next.epoch, "following the controller");
        (self.epoch, self.last_leader) = (next.epoch, Some(address));
        drop(self.leader.send_replace(Ok(channel)));

        loop {
            self.deliveries.send(Delivery { update: next, replies: replies.clone() }).await?;
            match complete_update(&mut stream).await {
                Ok(update) => next = update,
                Err(error) => {
                    tracing::info!("lost the controller, and traffic carries on: {error}");
                    drop(self.leader.send_replace(Err(Instant::now())));
                    return Ok(());
                }
            }
        }
    }
}

async fn complete_update(stream: &mut tonic::Streaming<Update>) -> Result<Update> {
    let mut merged = Update::default();
    loop {
        let part = stream.message().await.map_err(|status| anyhow!("{}", status.message()))?;
        let part = part.context("the stream ended")?;
        let more = part.more;
        // Protobuf's merge appends the lists, and keeps the last of each scalar that is set.
        if merged == Update::default() {
            merged = part;
        } else {
            merged.merge(&part.encode_to_vec()[..])?;
        }
        if !more {
            return Ok(merged);
        }
    }
}
