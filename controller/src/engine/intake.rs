//! What the engine is told: changes to objects, and the reports of agents and provisioners.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use kube::api::ObjectMeta;
use kube::runtime::watcher::Event;
use lodestone_api::Link;
use lodestone_api::Reason;
use lodestone_proto::agent::Session;
use serde::Deserialize;
use serde_json::Value;

use super::{Engine, Now};
use crate::decide::Cause;
use crate::decide::node_status::NodeState;
use crate::index::Backend;
use crate::object::{Key, Kind};

pub enum AgentEvent {
    /// A stream has acknowledged its snapshot.
    Joined,
    /// A stream that had joined has ended.
    Left,
    Links(Vec<Link>),
    Life(u64),
    PodRanges(Vec<IpNet>),
    Sessions(Vec<Session>),
    /// The nodes that answer none of its probes.
    Unheard(Vec<String>),
    State(NodeState),
    Acked {
        revision: u64,
        problems: BTreeMap<IpAddr, String>,
        /// The addresses that the node attracts as a standby.
        taken_over: Vec<IpAddr>,
    },
    PortDemand {
        ip: IpAddr,
        blocks: usize,
    },
}

/// An object's key and resource version.
fn identify(object: &Value) -> (Key, u64) {
    let field = |name: &str| object["metadata"][name].as_str().unwrap_or_default();
    (Key::new(field("namespace"), field("name")), field("resourceVersion").parse().unwrap_or(0))
}

impl Engine {
    pub fn observe(&mut self, kind: Kind, event: Event<Value>, now: Now) {
        let versions = self.versions.entry(kind).or_default();
        match event {
            Event::Init => versions.begin_list(),
            Event::InitDone => {
                versions.end_list().into_iter().for_each(|key| self.take_in(kind, key, None, now));
            }
            Event::InitApply(object) | Event::Apply(object) => {
                let (key, version) = identify(&object);
                if versions.seen(&key, version) {
                    self.take_in(kind, key, Some(object), now);
                }
            }
            Event::Delete(object) => {
                let (key, version) = identify(&object);
                if versions.seen_deleted(&key, version) {
                    self.take_in(kind, key, None, now);
                }
            }
        }
    }

    /// Takes in the result of our own write without waiting for the watch, if it is news.
    pub(super) fn remember(&mut self, kind: Kind, object: &Value, created: bool, now: Now) {
        let (key, version) = identify(object);
        if self.versions.get_mut(&kind).is_some_and(|v| v.written(&key, version, created)) {
            self.pacing.supersede(kind, &key);
            self.store(kind, &key, Some(object), now);
        }
    }

    fn take_in(&mut self, kind: Kind, key: Key, object: Option<Value>, now: Now) {
        if let Some((kind, key, object)) = self.pacing.admit((kind, key, object), now.monotonic) {
            self.store(kind, &key, object.as_ref(), now);
        }
    }

    /// Takes in the changes that have waited, until they reach a second claim of their namespace.
    pub(super) fn end_pauses(&mut self, now: Now) {
        for namespace in self.pacing.due(now.monotonic) {
            while self.affected.claims.range(Key::all_in(&namespace)).nth(1).is_none()
                && let Some((kind, key, object)) = self.pacing.release(&namespace)
            {
                self.store(kind, &key, object.as_ref(), now);
            }
        }
    }

    fn store(&mut self, kind: Kind, key: &Key, object: Option<&Value>, now: Now) {
        match (kind, object) {
            (Kind::Claim, Some(_)) => self.line.arrive(key),
            (Kind::Claim, None) => self.line.depart(key),
            (Kind::Service, None) => self.contests.forget(key),
            _ => {}
        }
        if let Err(error) = self.index.apply(kind, key, object, &mut self.affected) {
            tracing::warn!(?kind, %key, %error, "ignoring an object that cannot be read");
            let meta = object.and_then(|object| ObjectMeta::deserialize(&object["metadata"]).ok());
            let message = format!("Lodestone ignores this version of it. Fix this: {error}");
            let cause = Cause::new(Reason::Unreadable, message);
            self.events.emit(kind, &meta.unwrap_or_default(), "Warning", &cause, now.wall);
        }
    }

    pub fn hear_backend(&mut self, class: &String, backend: Backend) {
        self.index.set_backend(class, backend, &mut self.affected);
    }

    pub fn hear(&mut self, node: &String, event: AgentEvent) {
        match event {
            AgentEvent::Links(links) => {
                self.index.report_links(node, Some(links), &mut self.affected)
            }
            AgentEvent::Life(life) => self.index.raise_life(node, life, &mut self.affected),
            AgentEvent::PodRanges(ranges) => {
                self.index.report_pod_ranges(node, ranges, &mut self.affected)
            }
            AgentEvent::Sessions(sessions) => self.hear_sessions(node, sessions),
            AgentEvent::State(state) => {
                self.fleet.set_state(node, state);
                self.affected.nodes.insert(node.clone());
            }
            AgentEvent::Unheard(nodes) => {
                self.affected.elections |= self.fleet.set_unheard(node, nodes)
            }
            AgentEvent::Acked { revision, problems, taken_over } => {
                self.affected.plans.extend(self.fleet.ack(node, revision, problems));
                let lost = taken_over
                    .into_iter()
                    .filter_map(|ip| self.fleet.passed_over(ip, node, revision));
                for (lost, life) in lost.flatten() {
                    self.index.raise_life(&lost, life, &mut self.affected);
                }
            }
            AgentEvent::PortDemand { ip, blocks } => {
                self.fleet.set_demand(ip, node, blocks);
                self.affected.plans.insert(ip);
            }
            AgentEvent::Joined => {
                self.fleet.join(node);
                self.affected.nodes.insert(node.clone());
                self.affected.elections = true;
            }
            AgentEvent::Left => {
                self.fleet.leave(node);
                self.affected.nodes.insert(node.clone());
                self.affected.elections = true;
            }
        }
    }
}
