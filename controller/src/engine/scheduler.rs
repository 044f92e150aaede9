//! Chooses the next object to reconcile, and follows each write to its outcome.

use std::collections::BTreeMap;

use lodestone_api::Reason;
use serde_json::Value;

use super::agent_grace::AgentGrace;
use super::allocation_queue::AllocationQueue;
use super::events::Events;
use super::now::Now;
use super::queue::Queue;
use super::state::State;
use super::subject::{self, Subject};
use super::write_conflicts::WriteConflicts;
use crate::cache::Affected;
use crate::cause::Cause;
use crate::object::MetaExt;
use crate::provisioning::{ClassRequest, request};
use crate::reconcile::{self, Decision};
use crate::write::{Outcome, Role, Write};

#[derive(Debug)]
pub struct Job {
    pub write: Write,
    /// The object that the write is for. An Event has none, because it is not retried.
    subject: Option<Subject>,
}

#[derive(Default)]
pub struct Scheduler {
    pub queue: Queue,
    pub allocation_queue: AllocationQueue,
    pub conflicts: WriteConflicts,
    pub events: Events,
    /// What to send to each class's provisioner. `None` ends the calls for that class.
    pub requests: BTreeMap<String, Option<ClassRequest>>,
    agent_grace: AgentGrace,
    /// Why the API server refused a subject's last write.
    refusals: BTreeMap<Subject, Cause>,
}

impl Scheduler {
    /// Queues every object in `affected`.
    pub fn wake(&mut self, affected: Affected, now: Now) {
        (affected.addresses.into_iter().map(Subject::Address))
            .chain(affected.claims.into_iter().map(Subject::Claim))
            .chain(affected.services.into_iter().map(Subject::Service))
            .chain(affected.classes.into_iter().map(Subject::Class))
            .chain(affected.nodes.into_iter().map(Subject::Node))
            .chain(affected.identities.into_iter().map(Subject::Identity))
            .chain(affected.peers.into_iter().map(Subject::Peer))
            .chain(affected.pods.into_iter().map(Subject::Pod))
            .for_each(|subject| self.queue.wake(subject, now.monotonic));
    }

    pub fn next_job(&mut self, state: &State, now: Now) -> Option<Job> {
        loop {
            if let Some(job) = self.next_allocation(state, now) {
                return Some(job);
            }
            let Some(subject) = self.queue.pop(now.monotonic) else {
                return self.events.pop().map(|write| Job { write, subject: None });
            };
            match (self.decide(state, &subject, now), &subject) {
                (Some(write), Subject::Claim(key)) if write.role == Role::Allocation => {
                    self.allocation_queue.join(&state.cache, key);
                }
                (Some(write), _) => return Some(self.start(subject, write)),
                (None, _) => {}
            }
        }
    }

    fn next_allocation(&mut self, state: &State, now: Now) -> Option<Job> {
        loop {
            let key = self.allocation_queue.first()?.clone();
            let subject = Subject::Claim(key.clone());
            if self.queue.is_busy(&subject) {
                return None;
            }
            let write = self.decide(state, &subject, now);
            // A new claim stays at the head of the queue while its finalizer is written.
            let is_new =
                state.cache.inventory.claims.get(&key).is_some_and(|c| !c.metadata.is_protected());
            if write.is_none() || !is_new {
                self.allocation_queue.pop();
            }
            if let Some(write) = write {
                self.allocation_queue.is_writing = write.role == Role::Allocation;
                return Some(self.start(subject, write));
            }
        }
    }

    fn start(&mut self, subject: Subject, write: Write) -> Job {
        self.queue.start(subject.clone());
        Job { write, subject: Some(subject) }
    }

    fn decide(&mut self, state: &State, subject: &Subject, now: Now) -> Option<Write> {
        let State { cache, allocations, selections, fleet, placements } = state;
        let mut decision: Decision = match subject {
            Subject::Class(name) => {
                self.requests.insert(name.clone(), request::for_class(cache, name));
                reconcile::class::decide(cache, name, now.wall)
            }
            Subject::Claim(key) => {
                reconcile::claim::decide(cache, allocations, placements, key, now.wall)
            }
            Subject::Address(ip) => reconcile::public_ip::decide(cache, placements, *ip, now.wall),
            Subject::Service(key) => reconcile::service::decide(cache, key, now.wall),
            Subject::Node(name) => {
                let deadline = self.agent_grace.wait(&fleet.new_nodes, name, now.monotonic);
                deadline.into_iter().for_each(|due| self.queue.wake_at(subject.clone(), due));
                let taint = reconcile::taint::decide(cache, fleet, name, deadline.is_some());
                taint.or_else(|| reconcile::node::decide(cache, fleet, name, now.wall)).into()
            }
            Subject::Identity(key) => {
                reconcile::identity::decide(cache, selections, placements, key, now.wall)
            }
            Subject::Peer(name) => reconcile::peer::decide(cache, fleet, name, now.wall),
            Subject::Pod(key) => reconcile::pod::decide(cache, selections, placements, key),
        };
        if let Some(Write { key, role: Role::Contestable(content), .. }) = &decision.write
            && let Some((until, cause)) = self.conflicts.paused_until(key, *content, now.monotonic)
        {
            self.queue.wake_at(subject.clone(), until);
            decision.warnings.push(cause);
            decision.write = None;
        }
        if decision.write.is_none() {
            self.queue.reset_backoff(subject);
            self.refusals.remove(subject);
        }
        decision.warnings.extend(self.refusals.get(subject).cloned());
        let about = subject::metadata(state, subject);
        self.events.update(
            subject,
            about.as_ref().map(|(kind, meta)| (*kind, &**meta)),
            &decision,
            now.wall,
        );
        decision.write
    }

    /// Queues the subject again: at once if its write succeeded, and otherwise after a back-off.
    pub fn finish(&mut self, Job { write, subject }: &Job, outcome: &Outcome, now: Now) {
        let Some(subject) = subject.clone() else { return };
        if write.role == Role::Allocation {
            self.allocation_queue.is_writing = false;
        }
        if let Outcome::Refused(message) = outcome {
            let what = format!("{} {}", write.kind.resource().kind, write.key);
            let message = format!("The API server refused to write {what}: {message}");
            self.refusals.insert(subject.clone(), Cause::new(Reason::WriteRefused, message));
        }
        let Outcome::Done(stored) = outcome else {
            if self
                .allocation_queue
                .first()
                .is_some_and(|first| subject == Subject::Claim(first.clone()))
            {
                self.allocation_queue.pop();
            }
            return self.queue.retry(subject, now.monotonic);
        };
        self.refusals.remove(&subject);
        if let Role::Contestable(content) = &write.role {
            self.conflicts.record(&write.key, *content, now.monotonic);
        }
        if stored.as_ref().is_some_and(|stored| !is_gone(stored)) {
            self.queue.succeed(subject, now.monotonic);
        } else {
            // The object is gone, but the cache has it until the watch says so. Back off until
            // then.
            self.queue.retry(subject, now.monotonic);
        }
    }
}

fn is_gone(stored: &Value) -> bool {
    let meta = &stored["metadata"];
    meta["deletionTimestamp"].is_string() && meta["finalizers"][0].is_null()
}
