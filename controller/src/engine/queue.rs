//! The work queue, which orders the objects to reconcile. Each has at most one write in flight.
//!
//! Namespaces are served round-robin, so thousands of objects waiting in one namespace delay
//! another namespace by one write.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

use super::subject::Subject;

const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(40);
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(FIRST_RETRY)
    .with_max_delay(SLOWEST_RETRY)
    .without_max_times();
/// Changes to a class are batched, because its status takes a pass over all its addresses.
const CLASS_DELAY: Duration = Duration::from_millis(250);
/// Changes to an identity are batched, because its status takes a pass over all its pods.
const IDENTITY_DELAY: Duration = Duration::from_millis(50);
/// Changes to a peer are batched, because its route counts change with every address.
const PEER_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Packets are dropped, or may leave from the wrong address, until the write is done.
    Urgent,
    Normal,
    /// The address is served without the write, and a node's loss may queue thousands at once.
    Background,
}

/// The sort key of a queued subject: its urgency, its round, and its order of arrival.
type Position = (Urgency, u64, u64);

#[derive(Default)]
pub struct Queue {
    ready: BTreeMap<Position, Subject>,
    queued: BTreeMap<Subject, Position>,
    tickets: u64,
    /// The round that is being served.
    round: u64,
    /// The last round in which each namespace has a subject queued.
    rounds: BTreeMap<String, u64>,
    busy: BTreeSet<Subject>,
    timers: BTreeSet<(Instant, Subject)>,
    due: BTreeMap<Subject, Instant>,
    backoffs: BTreeMap<Subject, ExponentialBackoff>,
}

impl Queue {
    pub fn wake(&mut self, subject: Subject, now: Instant) {
        match subject {
            Subject::Class(_) => self.wake_at(subject, now + CLASS_DELAY),
            Subject::Peer(_) => self.wake_at(subject, now + PEER_DELAY),
            Subject::Identity(_) => self.wake_at(subject, now + IDENTITY_DELAY),
            _ => self.push(subject, Urgency::Normal),
        }
    }

    /// Queues `subject` at `time`, unless it already has an earlier timer.
    pub fn wake_at(&mut self, subject: Subject, time: Instant) {
        if self.due.get(&subject).is_none_or(|due| time < *due) {
            if let Some(later) = self.due.insert(subject.clone(), time) {
                self.timers.remove(&(later, subject.clone()));
            }
            self.timers.insert((time, subject));
        }
    }

    pub fn push(&mut self, subject: Subject, urgency: Urgency) {
        if self.queued.get(&subject).is_none_or(|(queued, ..)| urgency < *queued) {
            self.tickets += 1;
            let position = (urgency, self.next_round(&subject), self.tickets);
            if let Some(earlier) = self.queued.insert(subject.clone(), position) {
                self.ready.remove(&earlier);
            }
            self.ready.insert(position, subject);
        }
    }

    fn next_round(&mut self, subject: &Subject) -> u64 {
        use Subject::{Claim, Identity, Pod, Service};
        let (Claim(key) | Service(key) | Identity(key) | Pod(key)) = subject else {
            return self.round + 1;
        };
        let last = self.rounds.entry(key.namespace.clone()).or_default();
        *last = self.round.max(*last) + 1;
        *last
    }

    /// Returns the next subject. One with a write in flight is skipped, and is queued again when
    /// that write ends.
    pub fn pop(&mut self, now: Instant) -> Option<Subject> {
        while self.next_due().is_some_and(|due| due <= now) {
            let (_, subject) = self.timers.pop_first()?;
            self.due.remove(&subject);
            self.push(subject, Urgency::Normal);
        }
        loop {
            let Some(((urgency, round, _), subject)) = self.ready.pop_first() else {
                self.rounds.clear();
                return None;
            };
            if urgency == Urgency::Normal {
                self.round = round;
            }
            self.queued.remove(&subject);
            if !self.is_busy(&subject) {
                return Some(subject);
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.timers.first().map(|(time, _)| *time)
    }

    pub fn is_busy(&self, subject: &Subject) -> bool {
        self.busy.contains(subject)
    }

    pub fn start(&mut self, subject: Subject) {
        self.busy.insert(subject);
    }

    pub fn reset_backoff(&mut self, subject: &Subject) {
        self.backoffs.remove(subject);
    }

    pub fn succeed(&mut self, subject: Subject, now: Instant) {
        self.busy.remove(&subject);
        self.reset_backoff(&subject);
        self.wake(subject, now);
    }

    pub fn retry(&mut self, subject: Subject, now: Instant) {
        self.busy.remove(&subject);
        let backoff = self.backoffs.entry(subject.clone()).or_insert_with(|| RETRIES.build());
        let delay = backoff.next().unwrap_or(SLOWEST_RETRY);
        self.wake_at(subject, now + delay);
    }
}
