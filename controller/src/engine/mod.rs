//! The leader's mind, with no socket and no clock.
//!
//! ```text
//! watch events ──observe──▶ ┌────────┐ ──plan──────▶ changes for agents
//! reports ───────hear─────▶ │ Engine │ ──next_job──▶ writes for the API server
//! outcomes ──────finish───▶ └────────┘ ──take_orders▶ calls to provisioners
//! ```

mod census;
mod contests;
mod events;
mod intake;
mod line;
mod outbound;
mod pacing;
mod queue;
mod routing;
mod vacancies;
mod versions;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use ipnet::IpNet;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use lodestone_api::Reason;
use lodestone_api::condition::READY;
use lodestone_proto::agent as proto;
use serde_json::Value;

use self::contests::Contests;
use self::events::Events;
pub use self::intake::AgentEvent;
use self::line::Line;
use self::outbound::Outbound;
use self::pacing::Pacing;
use self::queue::{Queue, Subject, Urgency};
use self::vacancies::Vacancies;
use self::versions::Versions;
use crate::decide::backend::Order;
use crate::decide::fleet::Fleet;
use crate::decide::plan::Plan;
use crate::decide::pod::ListedPod;
use crate::decide::{self, Cause, Decision};
use crate::index::{Affected, Index, PublicIPExt, Settings};
use crate::object::{Kind, MetaExt};
use crate::write::{Op, Outcome, Role, Write};

#[derive(Clone, Copy)]
pub struct Now {
    pub wall: Timestamp,
    pub monotonic: Instant,
}

/// One revision of what agents are told. `None` removes.
#[derive(Default)]
pub struct Changes {
    pub revision: u64,
    pub nodes: Vec<(String, Option<proto::Node>)>,
    pub addresses: Vec<(IpAddr, Option<Arc<proto::Address>>)>,
    pub peers: Vec<(String, Option<Arc<proto::Peer>>)>,
    pub policies: Vec<(String, Option<Arc<proto::RoutePolicy>>)>,
    pub guarded: Vec<(String, Option<proto::Selectors>)>,
    /// Each of these comes with whether it is listed now.
    pub pods: Vec<(Arc<ListedPod>, bool)>,
    pub networks: Vec<(IpNet, bool)>,
}

impl Changes {
    fn is_empty(&self) -> bool {
        self.nodes.is_empty()
            && self.addresses.is_empty()
            && self.peers.is_empty()
            && self.policies.is_empty()
            && self.pods.is_empty()
            && self.networks.is_empty()
            && self.guarded.is_empty()
    }
}

#[derive(Debug)]
pub struct Job {
    pub write: Write,
    /// Absent for an Event, which is not retried.
    subject: Option<Subject>,
}

#[derive(Default)]
pub struct Engine {
    index: Index,
    fleet: Fleet,
    versions: BTreeMap<Kind, Versions>,
    affected: Affected,
    listed_nodes: BTreeMap<String, proto::Node>,
    outbound: Outbound,
    revision: u64,
    queue: Queue,
    pacing: Pacing,
    line: Line,
    contests: Contests,
    vacancies: Vacancies,
    /// Why the API server refused a subject's last write.
    refusals: BTreeMap<Subject, Cause>,
    events: Events,
    /// By class. `None` ends the calls for it.
    orders: BTreeMap<String, Option<Order>>,
    /// How many addresses standbys have taken over in this term.
    takeovers: u64,
}

impl Engine {
    pub fn new(settings: Settings) -> Self {
        let mut engine = Self::default();
        engine.index.settings = settings;
        engine
    }

    fn is_synced(&self) -> bool {
        Kind::WATCHED.iter().all(|kind| self.versions.get(kind).is_some_and(|kind| kind.synced))
    }

    /// Takes in all that happened since the last call, and must come before `next_job`. The first
    /// revision comes when every kind has been listed, even if it is empty.
    pub fn plan(&mut self, now: Now) -> Option<Changes> {
        if !self.is_synced() {
            return None;
        }
        self.end_pauses(now);
        let mut affected = mem::take(&mut self.affected);
        if self.revision == 0 {
            self.index.nodes.keys().for_each(|node| self.fleet.expect(node));
        }
        affected.elections |= self.fleet.tick(now.monotonic);
        self.index.settle(&mut affected);
        let mut changes = Changes { revision: self.revision + 1, ..Changes::default() };
        for name in &affected.nodes {
            self.plan_node(name, &mut changes);
        }
        self.plan_routing(&mut affected, &mut changes);
        self.plan_addresses(&mut affected, &mut changes, now);
        for key in &affected.claims {
            affected.pods.extend(self.index.pods_by_claim.get(key).cloned());
            affected.identities.extend(self.index.identities_by_claim.get(key).cloned());
            if self.index.unbound.contains(key) && !self.index.choosing.contains(key) {
                self.line.join(&self.index, key);
            }
        }
        self.outbound.plan(&self.index, &self.fleet, &affected, &mut changes);
        (affected.addresses.into_iter().map(Subject::Address))
            .chain(affected.claims.into_iter().map(Subject::Claim))
            .chain(affected.services.into_iter().map(Subject::Service))
            .chain(affected.classes.into_iter().map(Subject::Class))
            .chain(affected.nodes.into_iter().map(Subject::Node))
            .chain(affected.identities.into_iter().map(Subject::Identity))
            .chain(affected.peers.into_iter().map(Subject::Peer))
            .chain(affected.pods.into_iter().map(Subject::Pod))
            .for_each(|subject| self.queue.wake(subject, now.monotonic));

        let news = self.revision == 0 || !changes.is_empty();
        self.revision += u64::from(news);
        news.then_some(changes)
    }

    fn plan_node(&mut self, name: &String, changes: &mut Changes) {
        if !self.index.nodes.contains_key(name) && !self.fleet.is_connected(name) {
            self.fleet.forget(name);
            self.index.reported_links.remove(name);
            self.index.lives.remove(name);
            self.index.report_pod_ranges(name, Vec::new(), &mut self.affected);
        }
        // Its taint races the scheduler.
        if !self.index.has_agent(name) {
            self.queue.push(Subject::Node(name.clone()), Urgency::Urgent);
        }
        let node = decide::node::for_agents(&self.index, name);
        if self.revision > 0 && node.is_some() && !self.listed_nodes.contains_key(name) {
            self.fleet.speakers.newcomers.insert(name.clone(), changes.revision);
        }
        if self.listed_nodes.remove(name) != node {
            changes.nodes.push((name.clone(), node.clone()));
        }
        self.listed_nodes.extend(node.map(|node| (name.clone(), node)));
    }

    fn plan_addresses(&mut self, affected: &mut Affected, changes: &mut Changes, now: Now) {
        let mut addresses = Vec::from_iter(&affected.plans | &affected.addresses);
        if self.revision == 0 {
            // What the last leader had found room for gets it again.
            let claim = |ip: &IpAddr| self.index.claim_of(self.index.public_ips.get(ip)?);
            addresses.sort_by_cached_key(|ip| !claim(ip).is_some_and(|claim| claim.is(READY)));
        }
        let mut waiting = BTreeSet::new();
        for ip in addresses {
            let draw = |fleet: &Fleet| fleet.plans.get(&ip).and_then(Plan::draw).cloned();
            let (before, is_changed) = (draw(&self.fleet), affected.addresses.contains(&ip));
            self.plan_address(ip, affected, changes, now);
            let after = draw(&self.fleet).unwrap_or_default();
            if is_changed && self.revision > 0 {
                self.pacing.charge(&after.namespace, after.load, now.monotonic);
            }
            if let Some(before) =
                before.filter(|before| before.load.least(after.load) != before.load)
            {
                waiting.extend(self.fleet.shares.waiting(&before.namespace));
            }
        }
        waiting.into_iter().for_each(|ip| self.plan_address(ip, affected, changes, now));
    }

    fn plan_address(
        &mut self,
        ip: IpAddr,
        affected: &mut Affected,
        changes: &mut Changes,
        now: Now,
    ) {
        /// What statuses show of the address, apart from a change of holder or standbys.
        fn shown(plan: Option<&Plan>) -> impl PartialEq {
            let serving = plan.and_then(|plan| plan.serving.as_ref());
            serving.map(|s| (&s.workloads, s.elected.is_some(), &s.blocks, &s.unready, &s.shortage))
        }
        let plan = decide::plan::plan(&self.index, &self.fleet, ip, changes.revision);
        let old = self.fleet.set_plan(ip, plan);
        let (old, new) = (old.as_ref(), self.fleet.plans.get(&ip));
        let [before, after] = [old, new].map(|plan| plan.map(|plan| &plan.address));
        let milestone = new.and_then(|plan| plan.serving.as_ref()).map(|serving| serving.milestone);
        if before != after || milestone == Some(changes.revision) {
            changes.addresses.push((ip, after.cloned()));
        }
        outbound::touch_pods(&self.index, [old, new], affected);
        let Some(public_ip) = self.index.public_ips.get(&ip) else { return };
        if shown(old) != shown(new) {
            affected.addresses.insert(ip);
            affected.claims.extend(public_ip.claim_key());
        }
        let Some(serving) = new.and_then(|plan| plan.serving.as_ref()) else { return };
        if serving.blocks.as_ref() != public_ip.port_blocks() {
            self.queue.push(Subject::Address(ip), Urgency::Urgent);
        } else if old
            .and_then(|old| old.serving.as_ref())
            .map(|old| (&old.elected, &old.announcers))
            != Some((&serving.elected, &serving.announcers))
        {
            self.queue.push(Subject::Address(ip), Urgency::Background);
        }
        if let Some((cause, claim)) = serving.takeover.as_ref().zip(self.index.claim_of(public_ip))
        {
            self.takeovers += 1;
            self.events.emit(Kind::Claim, &claim.metadata, "Warning", cause, now.wall);
        }
    }

    /// What provisioners are to be told, as of the classes that `next_job` has looked at.
    pub fn take_orders(&mut self) -> BTreeMap<String, Option<Order>> {
        mem::take(&mut self.orders)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.queue.next_due().into_iter().chain(self.pacing.next_due()).min()
    }

    pub fn next_job(&mut self, now: Now) -> Option<Job> {
        if self.revision == 0 {
            return None;
        }
        loop {
            if let Some(job) = self.serve_line(now) {
                return Some(job);
            }
            let Some(subject) = self.queue.pop(now.monotonic) else {
                return self.events.pop().map(|write| Job { write, subject: None });
            };
            match (self.decide(&subject, now), &subject) {
                (Some(write), Subject::Claim(key)) if write.role == Role::Allocation => {
                    self.line.join(&self.index, key);
                }
                (Some(write), _) => return Some(self.start(subject, write)),
                (None, _) => {}
            }
        }
    }

    fn serve_line(&mut self, now: Now) -> Option<Job> {
        loop {
            let key = self.line.first()?.clone();
            let subject = Subject::Claim(key.clone());
            if self.queue.is_busy(&subject) {
                return None;
            }
            let write = self.decide(&subject, now);
            // A new claim keeps its place while it gets its finalizer.
            let is_new = self.index.claims.get(&key).is_some_and(|c| !c.metadata.is_protected());
            if write.is_none() || !is_new {
                self.line.pop();
            }
            if let Some(write) = write {
                self.line.serving = write.role == Role::Allocation;
                return Some(self.start(subject, write));
            }
        }
    }

    fn start(&mut self, subject: Subject, write: Write) -> Job {
        self.queue.start(subject.clone());
        Job { write, subject: Some(subject) }
    }

    fn decide(&mut self, subject: &Subject, now: Now) -> Option<Write> {
        let (index, fleet) = (&self.index, &self.fleet);
        let mut decision: Decision = match subject {
            Subject::Class(name) => {
                self.orders.insert(name.clone(), decide::backend::order(index, name));
                decide::class::decide(index, name, now.wall)
            }
            Subject::Claim(key) => decide::claim::decide(index, fleet, key, now.wall),
            Subject::Address(ip) => decide::public_ip::decide(index, fleet, *ip, now.wall),
            Subject::Service(key) => decide::service::decide(index, key, now.wall),
            Subject::Node(name) => {
                let deadline = self.vacancies.wait(index, name, now.monotonic);
                deadline.into_iter().for_each(|due| self.queue.wake_at(subject.clone(), due));
                let taint = decide::taint::decide(index, fleet, name, deadline.is_some());
                taint.or_else(|| decide::node::decide(index, fleet, name, now.wall)).into()
            }
            Subject::Identity(key) => decide::identity::decide(index, fleet, key, now.wall),
            Subject::Peer(name) => decide::peer::decide(index, fleet, name, now.wall),
            Subject::Pod(key) => decide::pod::decide(index, fleet, key),
        };
        if let Some(Write { key, role: Role::Contestable(content), .. }) = &decision.write
            && let Some((until, cause)) = self.contests.truce(key, *content, now.monotonic)
        {
            self.queue.wake_at(subject.clone(), until);
            decision.warnings.push(cause);
            decision.write = None;
        }
        if decision.write.is_none() {
            self.queue.rest(subject);
            self.refusals.remove(subject);
        }
        decision.warnings.extend(self.refusals.get(subject).cloned());
        let about = object(index, subject);
        self.events.update(
            subject,
            about.as_ref().map(|(kind, meta)| (*kind, &**meta)),
            &decision,
            now.wall,
        );
        decision.write
    }

    pub fn finish(&mut self, Job { write, subject }: Job, outcome: Outcome, now: Now) {
        let Some(subject) = subject else { return };
        if write.role == Role::Allocation {
            self.line.serving = false;
        }
        if let Outcome::Refused(message) = &outcome {
            let what = format!("{} {}", write.kind.resource().kind, write.key);
            let message = format!("The API server refused to write {what}: {message}");
            self.refusals.insert(subject.clone(), Cause::new(Reason::WriteRefused, message));
        }
        let Outcome::Done(stored) = outcome else {
            if self.line.first().is_some_and(|first| subject == Subject::Claim(first.clone())) {
                self.line.pop();
            }
            return self.queue.retry(subject, now.monotonic);
        };
        self.refusals.remove(&subject);
        if let Role::Contestable(content) = &write.role {
            self.contests.record(&write.key, *content, now.monotonic);
        }
        let created = matches!(write.op, Op::Create(_));
        stored.iter().for_each(|stored| self.remember(write.kind, stored, created, now));
        if stored.is_some_and(|stored| !is_gone(&stored)) {
            self.queue.succeed(subject, now.monotonic);
        } else {
            // The object is gone, and the watch will say so.
            self.queue.retry(subject, now.monotonic);
        }
    }
}

/// The object that a subject's Events are about.
fn object<'a>(index: &'a Index, subject: &Subject) -> Option<(Kind, Cow<'a, ObjectMeta>)> {
    let (kind, meta) = match subject {
        Subject::Class(name) => (Kind::Class, &index.classes.get(name)?.metadata),
        Subject::Claim(key) => (Kind::Claim, &index.claims.get(key)?.metadata),
        Subject::Address(ip) => (Kind::PublicIP, &index.public_ips.get(ip)?.metadata),
        Subject::Service(key) => (Kind::Service, &index.services.get(key)?.metadata),
        Subject::Node(name) => (Kind::PublicIPNode, &index.stored_links.get(name)?.metadata),
        Subject::Identity(key) => (Kind::Identity, &index.identities.get(key)?.object.metadata),
        Subject::Peer(name) => (Kind::Peer, &index.peering.peers.get(name)?.metadata),
        Subject::Pod(key) => {
            let (namespace, name) = (Some(key.namespace.clone()), Some(key.name.clone()));
            let uid = Some(index.pods.get(key)?.uid.clone());
            return Some((
                Kind::Pod,
                Cow::Owned(ObjectMeta { namespace, name, uid, ..Default::default() }),
            ));
        }
    };
    Some((kind, Cow::Borrowed(meta)))
}

fn is_gone(stored: &Value) -> bool {
    let meta = &stored["metadata"];
    meta["deletionTimestamp"].is_string() && meta["finalizers"][0].is_null()
}
