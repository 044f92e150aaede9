//! One term of leadership: connects the engine to the watches, the writer, the agents and the
//! provisioners.
//!
//! The watches start with the term, so a new leader acts on lists that are newer than its election.

use std::path::PathBuf;

use futures::StreamExt;
use futures::stream::{self, FuturesUnordered};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use lodestone_telemetry::log::AUDIT;
use tokio::sync::{mpsc, watch};
use tokio::time::{Duration, Instant, sleep_until};

use crate::agents::desired_state::DesiredStateCache;
use crate::agents::server::Leader;
use crate::agents::{discovery, probe_key};
use crate::apiserver::{self, writer};
use crate::engine::{Engine, Job, Now};
use crate::health::{Metrics, Question};
use crate::object::Kind;
use crate::provisioner_client::ProvisionerClients;
use crate::settings::Settings;
use crate::write::{Outcome, Record, Write};

const MAX_WRITES_AT_ONCE: usize = 16;
/// Inputs that are already waiting are planned together, up to this many.
const BATCH: usize = 256;
/// The engine looks at the clock at least this often, to see which agents are overdue.
const TICK: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct LeaderTask {
    pub client: Client,
    pub settings: Settings,
    pub metrics: Metrics,
    pub provisioner_dir: PathBuf,
    /// Holds the running engine's channels, without which the gRPC service turns agents away.
    pub leader: watch::Sender<Option<Leader>>,
}

fn now() -> Now {
    Now { wall: Timestamp::now(), monotonic: std::time::Instant::now() }
}

impl LeaderTask {
    /// Runs the engine, and returns when `valid_until` has passed.
    pub async fn lead(self, epoch: u64, valid_until: watch::Receiver<Instant>) {
        tokio::select! {
            biased;
            () = self.run_engine(epoch, valid_until) => {}
            () = discovery::maintain(self.client.clone()) => {}
        }
    }

    async fn run_engine(&self, epoch: u64, valid_until: watch::Receiver<Instant>) {
        let mut engine = Engine::new(self.settings.clone());
        let watches = Kind::WATCHED.map(|kind| apiserver::watch::all(&self.client, kind));
        let mut watches = stream::select_all(watches).ready_chunks(BATCH);
        let mut writes = FuturesUnordered::new();
        let desired = watch::Sender::new(DesiredStateCache::new(
            epoch,
            probe_key::obtain(&self.client).await,
        ));
        let (events, mut inbox) = mpsc::channel(BATCH);
        // Agents may connect before the first revision, and wait on their streams. Turning them
        // away would cost a TLS handshake from each, every second.
        self.leader.send_replace(Some(Leader { desired: desired.subscribe(), events }));
        let mut reports = Vec::new();
        let (mut provisioners, mut answers) =
            ProvisionerClients::new(&self.client, &self.provisioner_dir);
        let mut questions = self.metrics.take_questions();
        // The time is checked on every pass, because a suspended process may have lost the Lease.
        while Instant::now() < *valid_until.borrow() {
            if let Some(changes) = engine.plan(now()) {
                let is_first = desired.borrow().revision == 0;
                desired.send_modify(|desired| desired.apply(changes));
                if is_first {
                    tracing::info!(epoch, "synced, and steering agents");
                    self.metrics.leader.set(1);
                }
            }
            while writes.len() < MAX_WRITES_AT_ONCE
                && let Some(job) = engine.next_job(now())
            {
                writes.push(self.perform(job));
            }
            engine
                .take_requests()
                .into_iter()
                .for_each(|(class, request)| provisioners.send(class, request));
            let due = engine.next_due().filter(|_| writes.len() < MAX_WRITES_AT_ONCE);
            let due = due.map_or(Instant::now() + TICK, Instant::from).min(Instant::now() + TICK);
            tokio::select! {
                Some(batch) = watches.next() => {
                    batch.into_iter().for_each(|(kind, event)| engine.observe(kind, event, now()));
                }
                Some((job, outcome)) = writes.next() => engine.finish(job, outcome, now()),
                1.. = inbox.recv_many(&mut reports, BATCH) => {
                    reports.drain(..).for_each(|(node, event)| engine.hear(&node, event));
                }
                Some((class, answer)) = answers.recv() => engine.hear_provisioner(&class, answer),
                Some(Question { wants_inventory, answer }) = questions.recv() => {
                    _ = answer.send(if wants_inventory { engine.inventory_metrics() } else { Vec::new() });
                }
                () = sleep_until(due) => {}
            }
        }
    }

    async fn perform(&self, job: Job) -> (Job, Outcome) {
        let outcome = writer::perform(&self.client, &job.write).await;
        let Write { kind, key, records, .. } = &job.write;
        let label = match &outcome {
            Outcome::Done(_) => {
                records.iter().for_each(log);
                "done"
            }
            Outcome::Stale => "stale",
            Outcome::Refused(error) | Outcome::Failed(error) => {
                tracing::warn!(?kind, %key, error, "a write failed");
                "failed"
            }
        };
        tracing::debug!(?kind, %key, op = ?job.write.op, outcome = label, "wrote");
        let labels = [("kind", kind.resource().kind), ("outcome", label.into())];
        self.metrics.writes.get_or_create(&labels).inc();
        (job, outcome)
    }
}

fn log(record: &Record) {
    let Record { event, address, class, namespace, claim, claim_uid, workload, node, ports } =
        record;
    tracing::info!(target: AUDIT, event, address, class, namespace, claim, claim_uid, workload, node, ports);
}
