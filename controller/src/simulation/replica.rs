//! One leader: an engine, its watches, its clock, and what its agents have been told.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;
use kube::runtime::watcher::Event;
use lodestone_proto::agent::{Address, Check, Peer, Pod, RoutePolicy, Selectors};
use prost::Message;

use super::objects::NODES;
use super::store::Store;
use crate::desired::Changes;
use crate::engine::{Engine, Job, Now};
use crate::fleet::AgentEvent;
use crate::object::Kind;
use crate::settings::Settings;
use crate::write::Outcome;

pub const OWN_NAMESPACE: &str = "lodestone-system";
pub const CONFIGURED_NETWORK: &str = "172.16.0.0/12";
const PROMPT_AGENT: &str = NODES[0];
/// A timer further off than this counts as idle. It is longer than any retry's back-off.
const QUIET: Duration = Duration::from_secs(60);

pub struct Replica {
    pub engine: Engine,
    pub now: Now,
    pub revision: u64,
    pub streamed: BTreeMap<IpAddr, Arc<Address>>,
    /// Every version of every address that has been sent.
    pub sent: Vec<Arc<Address>>,
    pub checks: BTreeMap<IpAddr, Check>,
    /// The listed pods, by UID.
    pub pods: BTreeMap<String, Arc<Pod>>,
    pub peers: BTreeMap<String, Arc<Peer>>,
    pub policies: BTreeMap<String, Arc<RoutePolicy>>,
    pub incarnations: BTreeMap<String, u64>,
    pub networks: BTreeSet<String>,
    pub guarded: BTreeMap<String, Selectors>,
    watched: BTreeMap<Kind, usize>,
    has_an_agent: bool,
}

impl Replica {
    pub fn unsynced(paused: bool) -> Self {
        Self {
            engine: Engine::new(Settings {
                paused,
                namespace: OWN_NAMESPACE.into(),
                internal_networks: vec![CONFIGURED_NETWORK.parse().unwrap()],
                ..Settings::default()
            }),
            now: Now { wall: Timestamp::UNIX_EPOCH, monotonic: Instant::now() },
            revision: 0,
            streamed: BTreeMap::new(),
            sent: Vec::new(),
            checks: BTreeMap::new(),
            pods: BTreeMap::new(),
            peers: BTreeMap::new(),
            policies: BTreeMap::new(),
            incarnations: BTreeMap::new(),
            networks: BTreeSet::new(),
            guarded: BTreeMap::new(),
            watched: BTreeMap::new(),
            has_an_agent: false,
        }
    }

    pub fn start(store: &Store, paused: bool) -> Self {
        let mut replica = Self::unsynced(paused);
        Kind::WATCHED.into_iter().for_each(|kind| replica.list(store, kind));
        replica.plan();
        replica
    }

    pub fn list(&mut self, store: &Store, kind: Kind) {
        let objects = store.all(kind).cloned().map(Event::InitApply);
        for event in [Event::Init].into_iter().chain(objects).chain([Event::InitDone]) {
            self.engine.observe(kind, event, self.now);
        }
        self.watched.insert(kind, store.history.get(&kind).map_or(0, Vec::len));
    }

    /// Delivers up to `most` events, and returns how many.
    pub fn watch(&mut self, store: &Store, kind: Kind, most: usize) -> usize {
        let seen = self.watched.entry(kind).or_default();
        let unseen = store.history.get(&kind).map_or(&[][..], |history| &history[*seen..]);
        let events = &unseen[..most.min(unseen.len())];
        *seen += events.len();
        events.iter().for_each(|event| self.engine.observe(kind, event.clone(), self.now));
        events.len()
    }

    /// Gives the leader one agent, which acknowledges at once and finds no conflict.
    pub fn with_an_agent(mut self) -> Self {
        self.engine.hear(&PROMPT_AGENT.into(), AgentEvent::Joined);
        self.has_an_agent = true;
        self
    }

    pub fn plan(&mut self) {
        while let Some(changes) = self.engine.plan(self.now) {
            self.record(changes);
            if !self.has_an_agent {
                break;
            }
            let (revision, problems, taken_over) = (self.revision, [].into(), Vec::new());
            self.engine
                .hear(&PROMPT_AGENT.into(), AgentEvent::Acked { revision, problems, taken_over });
        }
    }

    fn record(&mut self, changes: Changes) {
        self.revision = changes.revision;
        for (ip, address) in changes.addresses {
            self.sent.extend(address.clone());
            self.streamed.remove(&ip);
            self.streamed.extend(address.map(|address| (ip, address)));
        }
        for (ip, check) in changes.checks {
            self.checks.remove(&ip);
            self.checks.extend(check.map(|check| (ip, check)));
        }
        for (entry, listed) in changes.pods {
            let mut pod = entry.pod.clone();
            pod.merge(entry.destinations.clone()).unwrap();
            self.pods.remove(&pod.uid);
            self.pods.extend(listed.then(|| (pod.uid.clone(), pod.into())));
        }
        self.peers.extend(changes.peers.into_iter().filter_map(|(name, peer)| Some((name, peer?))));
        self.policies
            .extend(changes.policies.into_iter().filter_map(|(name, new)| Some((name, new?))));
        self.incarnations.extend(
            changes.nodes.into_iter().filter_map(|(name, node)| Some((name, node?.incarnation))),
        );
        for (network, listed) in changes.networks {
            let (set, network) = (&mut self.networks, network.to_string());
            let is_changed = if listed { set.insert(network) } else { set.remove(&network) };
            assert!(is_changed, "it is no change");
        }
        for (namespace, selectors) in changes.guarded {
            assert_ne!(self.guarded.remove(&namespace), selectors, "it is no change");
            self.guarded.extend(selectors.map(|selectors| (namespace, selectors)));
        }
    }

    pub fn next_job(&mut self) -> Option<Job> {
        self.plan();
        self.engine.next_job(self.now)
    }

    /// Makes one write, or moves the clock to the next timer. Returns false if there is nothing to
    /// do.
    pub fn step(&mut self, store: &mut Store) -> bool {
        Kind::WATCHED.into_iter().for_each(|kind| _ = self.watch(store, kind, usize::MAX));
        if let Some(job) = self.next_job() {
            let outcome =
                if store.permits(&job.write) { store.perform(&job.write) } else { Outcome::Stale };
            self.engine.finish(job, outcome, self.now);
            return true;
        }
        let due = self.engine.next_due().filter(|due| *due < self.now.monotonic + QUIET);
        due.inspect(|due| self.now.monotonic = self.now.monotonic.max(*due)).is_some()
    }

    pub fn settle(&mut self, store: &mut Store) {
        assert!((0..200_000).any(|_| !self.step(store)), "the engine never comes to rest");
    }
}
