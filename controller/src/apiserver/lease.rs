//! Leader election. Every write to the Lease is a compare-and-swap, and every wait is measured on
//! this process's monotonic clock, so the replicas' clocks need not agree.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::within;

const NAME: &str = "lodestone-controller";
const EPOCH_ANNOTATION: &str = "network.cozystack.io/epoch";
/// A standby takes over a Lease that has not changed for this long.
const DURATION: Duration = Duration::from_secs(12);
/// A leader that has not renewed for this long stops, well before a standby starts.
const VALIDITY: Duration = Duration::from_secs(9);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_secs(1);
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Candidate {
    api: Api<Lease>,
    /// This pod's name. A restarted container takes its own Lease back at once, since the process
    /// that held it is dead.
    identity: String,
}

pub struct Term {
    pub epoch: u64,
    /// The leader must stop acting at this time, unless a renewal moves it.
    pub valid_until: watch::Sender<Instant>,
}

/// The Lease's last version, and when it was first seen.
type LastSeen = Option<(Option<String>, Instant)>;

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

fn epoch(lease: &Lease) -> u64 {
    lease.annotations().get(EPOCH_ANNOTATION).and_then(|text| text.parse().ok()).unwrap_or(0)
}

impl Candidate {
    pub fn new(api: Api<Lease>, identity: String) -> Self {
        Self { api, identity }
    }

    pub async fn acquire(&self) -> Term {
        let mut last_seen = None;
        loop {
            match within(ATTEMPT_TIMEOUT, self.try_acquire(&mut last_seen)).await {
                Ok(Some(term)) => return term,
                Ok(None) => {}
                Err(error) => tracing::warn!("cannot take the Lease: {error:#}"),
            }
            sleep(POLL_EVERY).await;
        }
    }

    async fn try_acquire(&self, last_seen: &mut LastSeen) -> Result<Option<Term>> {
        let mut lease = self.api.get_opt(NAME).await?.unwrap_or_default();
        let version = lease.resource_version();
        last_seen.take_if(|(seen, _)| *seen != version);
        let (_, since) = last_seen.get_or_insert((version.clone(), Instant::now()));
        if !["", &self.identity].contains(&holder(&lease)) && since.elapsed() < DURATION {
            return Ok(None);
        }
        // The epoch is at least the time, so it still rises after the Lease is deleted or restored.
        let now = Timestamp::now();
        let epoch = epoch(&lease).saturating_add(1).max(now.as_millisecond().unsigned_abs());
        lease.metadata.name = Some(NAME.into());
        lease.annotations_mut().insert(EPOCH_ANNOTATION.into(), epoch.to_string());
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |n| n.saturating_add(1)));
        (spec.acquire_time, spec.renew_time) = (Some(MicroTime(now)), Some(MicroTime(now)));
        let sent = Instant::now();
        match version {
            Some(_) => self.api.replace(NAME, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(Some(Term { epoch, valid_until: watch::Sender::new(sent + VALIDITY) }))
    }

    /// Renews the Lease, and returns when the term is over.
    pub async fn hold(&self, term: &Term) {
        loop {
            let deadline = *term.valid_until.borrow();
            let renewal = async {
                sleep(RENEW_EVERY).await;
                let sent = Instant::now();
                (
                    sent,
                    within(ATTEMPT_TIMEOUT, self.rewrite(term, Some(self.identity.clone()))).await,
                )
            };
            match timeout_at(deadline, renewal).await {
                Ok((sent, Ok(true))) => _ = term.valid_until.send_replace(sent + VALIDITY),
                Ok((_, Err(error))) => tracing::warn!("cannot renew the Lease: {error:#}"),
                Ok((_, Ok(false))) | Err(_) => return,
            }
        }
    }

    /// Lets a standby take over without waiting.
    pub async fn resign(&self, term: &Term) {
        if let Err(error) = within(ATTEMPT_TIMEOUT, self.rewrite(term, None)).await {
            tracing::warn!("cannot give up the Lease: {error:#}");
        }
    }

    /// Renews the Lease or clears its holder. Returns false if the Lease is no longer this term's.
    async fn rewrite(&self, term: &Term, holder_identity: Option<String>) -> Result<bool> {
        let ours = |lease: &Lease| holder(lease) == self.identity && epoch(lease) == term.epoch;
        let Some(mut lease) = self.api.get_opt(NAME).await?.filter(ours) else { return Ok(false) };
        let spec = lease.spec.get_or_insert_default();
        spec.holder_identity = holder_identity;
        spec.renew_time = Some(MicroTime(Timestamp::now()));
        self.api.replace(NAME, &PostParams::default(), &lease).await?;
        Ok(true)
    }
}
