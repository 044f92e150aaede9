//! Address conflict detection (RFC 5227): finding out whether another host has an address.
//!
//! The controller asks for a check before it hands out or announces an address. Those addresses,
//! and the ones that this node attracts, are then watched: probed again every so often.

mod batch;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, Instant};

use futures::future::select_all;
use lodestone_ebpf::{Ip, Mac};
use tokio::sync::oneshot;

use self::batch::Batch;
use crate::attract::AnnouncingLink;
use crate::desired::Desired;
use crate::host::Host;
use crate::host::prober::Answers;

const BATCH_SIZE: usize = 128;
/// One batch of the watched addresses is probed this often, which bounds the broadcasts of a node.
const WATCH_EVERY: Duration = Duration::from_secs(10);
/// The time between a check's probes, and after the last. RFC 5227 waits for seconds, as it is for a
/// host that has only just been plugged in. A node's link is up already, and the watch finds a
/// host that answers later than this.
const PAUSE: Duration = Duration::from_millis(20);
const BRIEF_PAUSE: Duration = Duration::from_millis(4);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ConflictDetector {
    /// The checks that have yet to end, each with the revision that asked for it.
    pending: BTreeMap<Ip, u64>,
    rivals: BTreeMap<Ip, Mac>,
    running: Vec<Running>,
    /// The last address that was watched, and when.
    watched: Option<(Ip, Instant)>,
    failed_at: Option<Instant>,
}

struct Running {
    batch: Batch,
    /// The part of `pending` that the batch covers.
    checks: BTreeMap<Ip, u64>,
    answers: oneshot::Receiver<io::Result<Answers>>,
}

pub struct Inputs<'a> {
    pub desired: &'a Desired,
    pub host: &'a Host,
    pub attracted: &'a BTreeMap<Ip, AnnouncingLink>,
}

impl Inputs<'_> {
    fn link_for(&self, ip: &Ip) -> Option<u32> {
        match self.desired.checks.get(ip) {
            Some(check) => Some(self.host.usable_links().find(|l| l.name == check.link)?.index),
            None => Some(self.attracted.get(ip)?.link),
        }
    }
}

impl ConflictDetector {
    /// The other hosts that have answered, by address.
    pub fn rivals(&self) -> &BTreeMap<Ip, Mac> {
        &self.rivals
    }

    /// The lowest revision that has asked for a check which has yet to end.
    pub fn oldest_pending(&self) -> Option<u64> {
        self.pending.values().min().copied()
    }

    /// Takes in the checks that have `changed`, and starts the next batch if one is due.
    pub fn update(&mut self, changed: BTreeSet<Ip>, inputs: &Inputs, now: Instant) {
        for ip in changed {
            self.pending.remove(&ip);
            self.pending.extend(inputs.desired.checks.get(&ip).map(|check| (ip, check.revision)));
        }
        self.rivals.retain(|ip, _| inputs.link_for(ip).is_some());
        if self.failed_at.is_some_and(|then| now < then + RETRY_AFTER) {
            return;
        }
        // The watch has a batch of its own, so that no check waits for it.
        if self.running.iter().all(|running| running.checks.is_empty()) {
            let pending = self.pending.iter().filter(|(ip, _)| inputs.link_for(ip).is_some());
            let mut oldest = Vec::from_iter(pending.map(|(ip, revision)| (*ip, *revision)));
            oldest.sort_by_key(|(_, revision)| *revision);
            let checks = BTreeMap::from_iter(oldest.into_iter().take(BATCH_SIZE));
            self.start(checks.keys().copied().collect(), checks, inputs);
        }
        let watched = self.take_watched(inputs, now);
        self.start(watched, BTreeMap::new(), inputs);
    }

    fn start(&mut self, addresses: Vec<Ip>, checks: BTreeMap<Ip, u64>, inputs: &Inputs) {
        // A workload waits for the check of an address that was checked when it was handed out.
        let is_awaited =
            |ip| inputs.desired.addresses.contains_key(ip) && !self.rivals.contains_key(ip);
        let is_brief = !checks.is_empty() && checks.keys().all(is_awaited);
        let mut batch = Batch::new(if is_brief { BRIEF_PAUSE } else { PAUSE });
        for ip in addresses {
            // One lost frame must neither pass a check nor clear a rival.
            let is_repeated = checks.contains_key(&ip) || self.rivals.contains_key(&ip);
            if let Some(link) = inputs.link_for(&ip).and_then(|link| inputs.host.links.get(&link)) {
                batch.add(link, ip.into(), is_repeated);
            }
        }
        if !batch.is_empty() {
            self.running.push(Running { answers: batch.start(), batch, checks });
        }
    }

    fn take_watched(&mut self, inputs: &Inputs, now: Instant) -> Vec<Ip> {
        let (last, then) = *self.watched.get_or_insert((Ip::default(), now));
        if now < then + WATCH_EVERY {
            return Vec::new();
        }
        let rest = (Excluded(last), Unbounded);
        let checked = inputs.desired.checks.range(rest).map(|(ip, _)| *ip).take(BATCH_SIZE);
        let attracted = inputs.attracted.range(rest).map(|(ip, _)| *ip).take(BATCH_SIZE);
        let next = BTreeSet::from_iter(checked.chain(attracted));
        let next = Vec::from_iter(next.into_iter().take(BATCH_SIZE));
        self.watched = Some((next.get(BATCH_SIZE - 1).copied().unwrap_or_default(), now));
        next
    }

    /// Waits for a running batch to end, and records what it has found. It is safe to cancel.
    pub async fn finish_batch(&mut self, desired: &Desired) {
        if self.running.is_empty() {
            return std::future::pending().await;
        }
        let (answers, index, _) =
            select_all(self.running.iter_mut().map(|one| &mut one.answers)).await;
        let Running { batch, checks, .. } = self.running.swap_remove(index);
        let answers = match answers.map_err(io::Error::other).flatten() {
            Ok(answers) => answers,
            Err(error) => {
                tracing::warn!("cannot probe for other hosts that have our addresses: {error}");
                self.failed_at = Some(Instant::now());
                return;
            }
        };
        self.pending.retain(|ip, revision| checks.get(ip) != Some(revision));
        // Two nodes may answer for a moment during a move, which does no harm.
        let links = || desired.nodes.values().flat_map(|node| node.host.links.values());
        for (ip, rival) in batch.rivals(&answers, |mac| links().any(|link| link.mac == mac)) {
            let known = self.rivals.remove(&ip.into());
            if let Some(mac) = rival {
                if known != rival {
                    tracing::warn!(address = %ip, %mac, "another host answers for an address");
                }
                self.rivals.insert(ip.into(), mac);
            }
        }
    }
}
