//! The leader's state machine. It has no sockets and no clock, so simulations can drive it.
//!
//! ```text
//! watch events ──observe──▶ ┌────────┐ ──plan───────────▶ changes for agents
//! reports ───────hear─────▶ │ Engine │ ──next_job───────▶ writes for the API server
//! outcomes ──────finish───▶ └────────┘ ──take_requests──▶ calls to provisioners
//! ```

mod addresses;
mod agent_grace;
mod allocation_queue;
mod checks;
mod events;
mod intake;
mod metrics;
mod now;
mod pacing;
mod queue;
mod scheduler;
mod state;
mod subject;
mod versions;
mod write_conflicts;

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

use kube::api::ObjectMeta;
use kube::runtime::watcher::Event;
use lodestone_api::Reason;
use lodestone_telemetry::metrics::MetricFamily;
use serde::Deserialize;
use serde_json::Value;

use self::addresses::AddressPass;
use self::intake::Intake;
pub use self::now::Now;
use self::pacing::Change;
use self::queue::Urgency;
pub use self::scheduler::Job;
use self::scheduler::Scheduler;
use self::state::State;
use self::subject::Subject;
use crate::cache::Affected;
use crate::cause::Cause;
use crate::desired::{Changes, ListedNodes, Outbound, routing};
use crate::fleet::AgentEvent;
use crate::object::{Key, Kind};
use crate::provisioning::ClassRequest;
use crate::settings::Settings;
use crate::view::ProvisionerState;
use crate::write::Outcome;

#[derive(Default)]
pub struct Engine {
    intake: Intake,
    state: State,
    /// What has changed since the last call of `plan`.
    affected: Affected,
    /// The last revision that agents were sent. It is 0 until every kind has been listed.
    revision: u64,
    listed_nodes: ListedNodes,
    outbound: Outbound,
    scheduler: Scheduler,
    /// How many addresses standbys have taken over in this term.
    takeovers: u64,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        let mut engine = Self::default();
        engine.state.cache.settings = settings;
        engine
    }

    pub fn observe(&mut self, kind: Kind, event: Event<Value>, now: Now) {
        for change in self.intake.observe(kind, event, now.monotonic) {
            self.store(change, now);
        }
    }

    pub fn hear(&mut self, node: &String, event: AgentEvent) {
        self.state.hear(node, event, &mut self.affected);
    }

    pub fn hear_provisioner(&mut self, class: &String, answers: ProvisionerState) {
        self.state.cache.inventory.set_provisioner(class, answers, &mut self.affected);
    }

    /// Processes everything that has happened since the last call, and returns the next revision if
    /// agents need one. Call it before `next_job`. The first revision comes once every kind has
    /// been listed, even if it is empty.
    pub fn plan(&mut self, now: Now) -> Option<Changes> {
        if !self.intake.is_synced() {
            return None;
        }
        self.end_pauses(now);
        let mut affected = mem::take(&mut self.affected);
        if self.revision == 0 {
            self.state.cache.nodes.objects.keys().for_each(|node| self.state.fleet.expect(node));
        }
        affected.elections |= self.state.fleet.tick(now.monotonic);
        self.state.settle(&mut affected);

        let mut changes = Changes { revision: self.revision + 1, ..Changes::default() };
        affected.nodes.iter().for_each(|name| self.plan_node(name, &mut changes));
        let Self { state, scheduler, takeovers, .. } = self;
        routing::update(
            &state.cache,
            &mut state.fleet,
            &self.listed_nodes,
            &mut affected,
            &mut changes,
        );
        AddressPass { state, scheduler, pacing: &mut self.intake.pacing, takeovers }.run(
            &mut affected,
            &mut changes,
            now,
        );

        let State { cache, allocations, selections, placements, .. } = &self.state;
        for key in &affected.claims {
            affected.pods.extend(cache.workloads.pods_by_claim.get(key).cloned());
            affected.identities.extend(cache.workloads.identities_by_claim.get(key).cloned());
            if allocations.unbound.contains(key) && !allocations.choosing.contains(key) {
                self.scheduler.allocation_queue.join(cache, key);
            }
        }
        self.outbound.plan(cache, selections, placements, &affected, &mut changes);
        self.scheduler.wake(affected, now);

        let is_needed = self.revision == 0 || !changes.is_empty();
        self.revision += u64::from(is_needed);
        is_needed.then_some(changes)
    }

    pub fn next_job(&mut self, now: Now) -> Option<Job> {
        if self.revision == 0 {
            return None;
        }
        self.scheduler.next_job(&self.state, now)
    }

    /// Takes the outcome of a job. The written object is stored at once, without waiting for its
    /// watch.
    pub fn finish(&mut self, job: Job, outcome: Outcome, now: Now) {
        self.scheduler.finish(&job, &outcome, now);
        if let Outcome::Done(Some(object)) = outcome
            && let Some(change) = self.intake.written(&job.write, object)
        {
            self.store(change, now);
        }
    }

    /// What to send to the provisioners of the classes that `next_job` has looked at.
    pub fn take_requests(&mut self) -> BTreeMap<String, Option<ClassRequest>> {
        mem::take(&mut self.scheduler.requests)
    }

    /// When the engine next has work to do, if nothing else happens.
    pub fn next_due(&self) -> Option<Instant> {
        self.scheduler.queue.next_due().into_iter().chain(self.intake.pacing.next_due()).min()
    }

    /// Empty until every kind has been listed, because partial counts would look like a real drop.
    pub fn inventory_metrics(&self) -> Vec<MetricFamily> {
        if self.revision == 0 {
            return Vec::new();
        }
        metrics::families(&self.state.cache.inventory, self.takeovers)
    }

    fn store(&mut self, (kind, key, object): Change, now: Now) {
        let (key, object) = (&key, object.as_ref());
        match (kind, object) {
            (Kind::Claim, Some(_)) => self.scheduler.allocation_queue.arrive(key),
            (Kind::Claim, None) => self.scheduler.allocation_queue.forget(key),
            (Kind::Service, None) => self.scheduler.conflicts.forget(key),
            _ => {}
        }
        if let Err(error) = self.state.apply(kind, key, object, &mut self.affected) {
            tracing::warn!(?kind, %key, %error, "ignoring an object that cannot be read");
            let meta = object.and_then(|object| ObjectMeta::deserialize(&object["metadata"]).ok());
            let message = format!("Lodestone ignores this version of it. Fix this: {error}");
            let cause = Cause::new(Reason::Unreadable, message);
            self.scheduler.events.emit(
                kind,
                &meta.unwrap_or_default(),
                "Warning",
                &cause,
                now.wall,
            );
        }
    }

    /// Stores the changes of namespaces whose pause is over. It stops once two claims of a
    /// namespace are affected, so that the namespace can be paused again before the rest.
    fn end_pauses(&mut self, now: Now) {
        for namespace in self.intake.pacing.due(now.monotonic) {
            while self.affected.claims.range(Key::all_in(&namespace)).nth(1).is_none()
                && let Some(change) = self.intake.pacing.release(&namespace)
            {
                self.store(change, now);
            }
        }
    }

    fn plan_node(&mut self, name: &String, changes: &mut Changes) {
        self.state.forget_if_gone(name, &mut self.affected);
        // A new node must be tainted before Kubernetes schedules pods onto it.
        if !self.state.cache.nodes.has_agent(name) {
            self.scheduler.queue.push(Subject::Node(name.clone()), Urgency::Urgent);
        }
        if self.listed_nodes.update(&self.state.cache, name, changes) && self.revision > 0 {
            self.state.fleet.speakers.newcomers.insert(name.clone(), changes.revision);
        }
    }
}
