//! The stream to the controller: finding the leader, and coming back after any failure.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use lodestone_cni::Attachment;
use lodestone_proto::agent::classification::Verdict;
use lodestone_proto::agent::controller_client::ControllerClient;
use lodestone_proto::agent::{Ack, Facts, PodName, PortDemand, Report, Update, report};
use lodestone_proto::discovery;
use prost::Message;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::{ReceiverStream, WatchStream};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_UPDATE_TIMEOUT: Duration = Duration::from_secs(30);
const CLASSIFY_TIMEOUT: Duration = Duration::from_secs(3);
/// No standby takes longer to become the leader.
const CHANGE_OF_LEADER: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const MAX_MESSAGE_BYTES: usize = 64 << 20;

const QUEUED_DEMANDS: usize = 256;

/// A whole update, and the way back to the stream that it came by.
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
        // The programs ask again if the need lasts.
        let _ = self.demands.try_send(demand);
    }
}

/// The way to it, or since when there has been none.
type Leader = Result<Channel, Instant>;

#[derive(Clone)]
pub struct Classifier {
    discovery_dir: PathBuf,
    token_file: PathBuf,
    leader: watch::Receiver<Leader>,
}

impl Classifier {
    /// `None` if no replica can say.
    pub async fn classify(&self, pod: &Attachment) -> Option<Verdict> {
        let complain = |error: &_| tracing::warn!(pod = pod.name, "cannot classify: {error:#}");
        let leader = self.leader.borrow().clone();
        let verdict = match leader {
            Ok(leader) => self.ask(leader, pod).await.inspect_err(complain).ok(),
            // In a longer outage, no pod waits for connections to time out.
            Err(since) if since.elapsed() > CHANGE_OF_LEADER => return None,
            Err(_) => None,
        };
        match verdict {
            None => self.ask_every_replica(pod).await.inspect_err(complain).ok(),
            verdict => verdict,
        }
    }

    /// The answer comes from the API server, so a standby can give it while the leader changes.
    async fn ask_every_replica(&self, pod: &Attachment) -> Result<Verdict> {
        let (ca, addresses) = discover(&self.discovery_dir)?;
        ensure!(!addresses.is_empty(), "no controller is listed");
        let ask = async |address| self.ask(connect(address, ca.clone()).await?, pod).await;
        let mut asking = Vec::new();
        for address in addresses {
            asking.push(Box::pin(ask(address)));
        }
        Ok(futures::future::select_ok(asking).await?.0)
    }

    async fn ask(&self, channel: Channel, pod: &Attachment) -> Result<Verdict> {
        let Attachment { namespace, name, uid, .. } = pod.clone();
        let request = authorized(PodName { namespace, name, uid }, &self.token_file)?;
        let mut client = ControllerClient::new(channel);
        let answer = tokio::time::timeout(CLASSIFY_TIMEOUT, client.classify(request)).await??;
        Ok(answer.get_ref().verdict())
    }
}

pub struct Client {
    discovery_dir: PathBuf,
    token_file: PathBuf,
    facts: watch::Receiver<Facts>,
    deliveries: mpsc::Sender<Delivery>,
    leader: watch::Sender<Leader>,
    /// The highest seen.
    epoch: u64,
    /// Tried too, as the kubelet is slow to refresh the list.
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
        let (mut pause, mut last_failure) = (SHORTEST_PAUSE, String::new());
        loop {
            match self.attempt().await.map_err(|error| format!("{error:#}")) {
                Ok(()) => (pause, last_failure) = (SHORTEST_PAUSE, String::new()),
                Err(failure) if failure == last_failure => {}
                Err(failure) => {
                    tracing::warn!("no controller yet, and traffic carries on: {failure}");
                    last_failure = failure;
                }
            }
            // At random, so that a new leader is not met by every agent at once.
            tokio::time::sleep(pause.mul_f32(0.5 + fastrand::f32())).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Succeeds if a leader was followed, however that ended.
    async fn attempt(&mut self) -> Result<()> {
        let (ca, mut addresses) = discover(&self.discovery_dir)?;
        addresses.extend(self.last_leader.filter(|leader| !addresses.contains(leader)));

        // Connect to all at once, but speak to one at a time: two may be the same replica.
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
        // Facts go first, so that an acknowledgement is never ahead of the hooks it rests on.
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
            let first = whole_update(&mut stream).await?;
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
            match whole_update(&mut stream).await {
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

/// The controller's CA, and where its replicas may be.
fn discover(dir: &Path) -> Result<(Certificate, Vec<SocketAddr>)> {
    let ca = Certificate::from_pem(read(&dir.join(discovery::CA_BUNDLE))?);
    let listed = read(&dir.join(discovery::ENDPOINTS))?;
    Ok((ca, listed.split_whitespace().map(str::parse).collect::<Result<_, _>>()?))
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| path.display().to_string())
}

/// The kubelet renews the token, so it is read each time.
fn authorized<T>(message: T, token_file: &Path) -> Result<tonic::Request<T>> {
    let mut request = tonic::Request::new(message);
    let bearer = format!("Bearer {}", read(token_file)?.trim());
    request.metadata_mut().insert("authorization", bearer.parse()?);
    Ok(request)
}

async fn connect(address: SocketAddr, ca: Certificate) -> Result<Channel> {
    let tls = ClientTlsConfig::new().ca_certificate(ca).domain_name(discovery::SERVER_NAME);
    let endpoint = Endpoint::from_shared(format!("https://{address}"))?
        .tls_config(tls)?
        .http2_keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE);
    Ok(tokio::time::timeout(CONNECT_TIMEOUT, endpoint.connect()).await??)
}

async fn whole_update(stream: &mut tonic::Streaming<Update>) -> Result<Update> {
    let mut whole = Update::default();
    loop {
        let part = stream.message().await.map_err(|status| anyhow!("{}", status.message()))?;
        let part = part.context("the stream ended")?;
        let more = part.more;
        // Protobuf's own merge appends the lists, and keeps the last of each value that is set.
        if whole == Update::default() {
            whole = part;
        } else {
            whole.merge(&part.encode_to_vec()[..])?;
        }
        if !more {
            return Ok(whole);
        }
    }
}
