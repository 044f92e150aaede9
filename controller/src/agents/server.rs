//! The gRPC service for agents.
//!
//! Each agent has a few updates in flight, and gets more as it acknowledges those. Changes
//! meanwhile gather in the desired-state cache, so there is no queue to grow.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use kube::Client;
use lodestone_proto::EncodedUpdate;
use lodestone_proto::agent::controller_server::{Controller, ControllerServer};
use lodestone_proto::agent::{Classification, Facts, PodName, Report, report};
use prometheus_client::metrics::histogram::Histogram;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::{Instant, timeout_at};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Server;
use tonic::{Request, Response, Status, Streaming};

use super::auth::Authenticator;
use super::classify::classify;
use super::desired_state::DesiredStateCache;
use super::tls;
use crate::apiserver::in_time;
use crate::fleet::{AgentEvent, NodeState, link_from_proto};
use crate::health::Metrics;

const KEEPALIVE_EVERY: Duration = Duration::from_secs(5);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);
/// An agent that takes longer to acknowledge is disconnected, because announcements wait for every
/// connected agent.
const ACK_TIMEOUT: Duration = Duration::from_secs(30);
/// More than one, so that a small change need not wait for an agent to write a large one.
const MAX_IN_FLIGHT: usize = 16;
/// A node's links must fit in its PublicIPNode.
const MAX_LINKS: usize = 1024;
/// The most calls on one connection: the agent's stream, and one `Classify` for each starting pod.
const MAX_CALLS: u32 = 32;

/// Limits the snapshots being sent at once. Every agent needs one from a new leader, and each takes
/// memory until it is sent.
static SNAPSHOTS_AT_ONCE: Semaphore = Semaphore::const_new(32);

/// The channels to the running engine. They close when its term ends.
#[derive(Clone)]
pub struct Leader {
    pub desired: watch::Receiver<DesiredStateCache>,
    pub events: mpsc::Sender<(String, AgentEvent)>,
}

struct Service {
    client: Client,
    authenticator: Authenticator,
    leader: watch::Receiver<Option<Leader>>,
    metrics: Metrics,
}

pub async fn serve(
    listener: TcpListener,
    keys: Arc<tls::Keys>,
    client: &Client,
    leader: watch::Receiver<Option<Leader>>,
    metrics: Metrics,
) -> Result<()> {
    let service = Service {
        client: client.clone(),
        authenticator: Authenticator::new(client),
        leader,
        metrics,
    };
    Server::builder()
        .http2_keepalive_interval(Some(KEEPALIVE_EVERY))
        .http2_keepalive_timeout(Some(KEEPALIVE_TIMEOUT))
        .max_concurrent_streams(MAX_CALLS)
        .serve_with_incoming(ControllerServer::new(service), tls::incoming(listener, keys)?)
        .await?;
    Ok(())
}

fn not_leading() -> Status {
    Status::unavailable("this replica is not leading")
}

#[tonic::async_trait]
impl Controller for Service {
    type SyncStream = ReceiverStream<Result<EncodedUpdate, Status>>;

    async fn classify(
        &self,
        request: Request<PodName>,
    ) -> Result<Response<Classification>, Status> {
        let node = self.authenticator.node(request.metadata(), request.remote_addr()).await?;
        let verdict = in_time(classify(&self.client, &node, request.get_ref())).await;
        let verdict = verdict.map_err(|error| {
            tracing::warn!(node, "cannot classify a pod: {error:#}");
            Status::unavailable("the API server cannot say what the pod is now")
        })?;
        Ok(Response::new(Classification { verdict: verdict.into() }))
    }

    async fn sync(
        &self,
        request: Request<Streaming<Report>>,
    ) -> Result<Response<Self::SyncStream>, Status> {
        let leader = self.leader.borrow().clone();
        let leader = leader.filter(|leader| !leader.events.is_closed()).ok_or_else(not_leading)?;
        let source = request.remote_addr();
        let (metadata, _, reports) = request.into_parts();
        let node = self.authenticator.node(&metadata, source).await?;
        let (updates, stream) = mpsc::channel(2);
        let session = AgentStream {
            node,
            leader,
            updates,
            sent: 0.into(),
            acked: watch::Sender::new(0),
            programming: self.metrics.programming.clone(),
        };
        let streams = self.metrics.agents.clone();
        tokio::spawn(async move {
            streams.inc();
            session.run(reports).await;
            streams.dec();
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

#[derive(Clone, Copy)]
struct SentUpdate {
    revision: u64,
    is_snapshot: bool,
    at: Instant,
}

struct AgentStream {
    node: String,
    leader: Leader,
    updates: mpsc::Sender<Result<EncodedUpdate, Status>>,
    sent: AtomicU64,
    acked: watch::Sender<u64>,
    programming: Histogram,
}

impl AgentStream {
    async fn run(self, reports: Streaming<Report>) {
        tracing::info!(node = self.node, "an agent connected");
        let Err(end) = tokio::select! {
            biased;
            () = self.leader.events.closed() => Err(not_leading()),
            end = self.receive(reports) => end,
            end = self.send() => end,
        };
        tracing::info!(node = self.node, reason = end.message(), "an agent's stream ended");
        if *self.acked.borrow() > 0 {
            _ = self.tell(AgentEvent::Left).await;
        }
        _ = self.updates.try_send(Err(end));
    }

    async fn tell(&self, event: AgentEvent) -> Result<(), Status> {
        self.leader.events.send((self.node.clone(), event)).await.map_err(|_| not_leading())
    }

    async fn tell_facts(&self, facts: &Facts) -> Result<(), Status> {
        let links = facts.links.iter().cloned().map(link_from_proto).collect();
        self.tell(AgentEvent::Incarnation(facts.incarnation)).await?;
        self.tell(AgentEvent::Links(links)).await?;
        self.tell(AgentEvent::PodRanges(
            facts.pod_ranges.iter().flat_map(|text| text.parse()).collect(),
        ))
        .await?;
        let state = NodeState {
            pod_network: facts.pod_network.clone(),
            faults: facts.faults.iter().cloned().collect(),
            full_maps: facts.full_maps.iter().cloned().collect(),
        };
        self.tell(AgentEvent::State(state)).await
    }

    async fn send(&self) -> Result<Infallible, Status> {
        let (mut desired, mut acked) = (self.leader.desired.clone(), self.acked.subscribe());
        let mut in_flight = VecDeque::<SentUpdate>::new();
        loop {
            let (sent, oldest) = (self.sent.load(Relaxed), in_flight.front().copied());
            let has_room = in_flight.len() < MAX_IN_FLIGHT
                && in_flight.back().is_none_or(|update| !update.is_snapshot);
            let newer = async {
                let newer = desired.wait_for(|desired| desired.revision > sent).await;
                newer.map(|desired| desired.needs_snapshot(sent))
            };
            let oldest_is_acked = async {
                let Some(oldest) = oldest else { return std::future::pending().await };
                let is_acked = acked.wait_for(|acked| *acked >= oldest.revision);
                let is_acked = timeout_at(oldest.at + ACK_TIMEOUT, is_acked).await;
                is_acked.map_err(|_| overdue())?.map(|_| oldest).map_err(|_| hung_up())
            };
            tokio::select! {
                biased;
                update = oldest_is_acked => {
                    let update = update?;
                    in_flight.pop_front();
                    if !update.is_snapshot {
                        self.programming.observe(update.at.elapsed().as_secs_f64());
                    }
                }
                is_snapshot = newer, if has_room => {
                    let is_snapshot = is_snapshot.map_err(|_| not_leading())?;
                    in_flight.push_back(self.send_since(sent, is_snapshot).await?);
                }
            }
        }
    }

    async fn send_since(&self, sent: u64, is_snapshot: bool) -> Result<SentUpdate, Status> {
        let _permit = if is_snapshot { SNAPSHOTS_AT_ONCE.acquire().await.ok() } else { None };
        let (revision, messages) = {
            let desired = self.leader.desired.borrow();
            (desired.revision, desired.since(sent, &self.node))
        };
        self.sent.store(revision, Relaxed);
        let at = Instant::now();
        for message in messages {
            let queued = timeout_at(at + ACK_TIMEOUT, self.updates.send(Ok(message))).await;
            queued.map_err(|_| overdue())?.map_err(|_| hung_up())?;
        }
        Ok(SentUpdate { revision, is_snapshot, at })
    }

    async fn receive(&self, mut reports: Streaming<Report>) -> Result<Infallible, Status> {
        let mut latest = None;
        loop {
            match reports.message().await?.ok_or_else(hung_up)?.report {
                Some(report::Report::Facts(facts)) if facts.links.len() > MAX_LINKS => {
                    let message = format!("a node can have at most {MAX_LINKS} links");
                    return Err(Status::invalid_argument(message));
                }
                Some(report::Report::Facts(facts)) => {
                    self.tell_facts(latest.insert(facts)).await?;
                }
                Some(report::Report::PortDemand(demand)) => {
                    if let Ok(ip) = demand.ip.parse() {
                        self.tell(AgentEvent::PortDemand { ip, blocks: demand.blocks as usize })
                            .await?;
                    }
                }
                Some(report::Report::Ack(ack))
                    if (1..=self.sent.load(Relaxed)).contains(&ack.revision) =>
                {
                    let problems = ack.problems.into_iter();
                    let problems = problems.filter_map(|p| Some((p.ip.parse().ok()?, p.message)));
                    let (revision, problems) = (ack.revision, problems.collect());
                    let taken_over = ack.taken_over.iter().flat_map(|ip| ip.parse()).collect();
                    self.tell(AgentEvent::Sessions(ack.sessions)).await?;
                    self.tell(AgentEvent::Unheard(ack.unheard_nodes)).await?;
                    let rivals = ack.rivals.into_iter();
                    let rivals = rivals.filter_map(|one| Some((one.ip.parse().ok()?, one.mac)));
                    let oldest_pending = NonZero::new(ack.oldest_pending_check);
                    self.tell(AgentEvent::Checked { oldest_pending, rivals: rivals.collect() })
                        .await?;
                    self.tell(AgentEvent::Acked { revision, problems, taken_over }).await?;
                    if *self.acked.borrow() == 0 {
                        self.tell(AgentEvent::Joined).await?;
                        // The engine drops the facts of an agent that has not joined if it has not
                        // seen its Node either, so they are sent again.
                        if let Some(facts) = &latest {
                            self.tell_facts(facts).await?;
                        }
                    }
                    self.acked.send_replace(revision);
                }
                // Ignores an acknowledgement of what another stream sent, and any kind of report
                // that only newer agents know.
                _ => {}
            }
        }
    }
}

fn overdue() -> Status {
    Status::deadline_exceeded("an update was not acknowledged in time")
}

fn hung_up() -> Status {
    Status::cancelled("the agent hung up")
}
