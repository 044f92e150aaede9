//! A simulated cluster: a store, one leader and its agents. It runs until it is idle after each
//! change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use lodestone_api::NodeLink;
use lodestone_api::address::object_name;
use lodestone_proto::agent::{Address, L2, Pod};
use serde_json::{Value, json};

use super::objects::*;
use super::replica::Replica;
use super::store::{Store, key_of};
use crate::fleet::{AgentEvent, RECONNECT_GRACE};
use crate::object::{Key, Kind};

pub struct Cluster {
    pub store: Store,
    pub leader: Replica,
    /// The agents that acknowledge each revision.
    pub answering: BTreeSet<String>,
    pub problems: BTreeMap<String, BTreeMap<IpAddr, String>>,
    /// The other hosts on the segment, with their MACs.
    pub hosts: BTreeMap<IpAddr, String>,
}

impl Cluster {
    pub fn new(addresses: &[&str]) -> Self {
        let mut store = Store::default();
        populate(&mut store);
        store.create(Kind::Class, default_class(addresses));
        let leader = Replica::start(&store, false);
        let (answering, problems, hosts) = Default::default();
        let mut cluster = Self { store, leader, answering, problems, hosts };
        NODES.into_iter().for_each(|node| cluster.connect(node));
        cluster
    }

    pub fn settle(&mut self) {
        let mut acked = 0;
        self.leader.settle(&mut self.store);
        while acked < self.leader.revision {
            acked = self.leader.revision;
            for node in &self.answering {
                let Replica { checks, streamed, .. } = &self.leader;
                let holder = |ip: &IpAddr| Some(&streamed.get(ip)?.l2.as_ref()?.holder);
                let mut rivals = self.hosts.clone();
                rivals.retain(|ip, _| {
                    checks.get(ip).is_some_and(|check| check.node == *node)
                        || holder(ip) == Some(node)
                });
                self.leader.engine.hear(node, AgentEvent::Checked { oldest_pending: None, rivals });
                let problems = self.problems.get(node).cloned().unwrap_or_default();
                self.leader.engine.hear(
                    node,
                    AgentEvent::Acked { revision: acked, problems, taken_over: vec![] },
                );
            }
            self.leader.settle(&mut self.store);
        }
    }

    pub fn hear(&mut self, node: &str, event: AgentEvent) {
        self.leader.engine.hear(&node.into(), event);
        self.settle();
    }

    pub fn connect(&mut self, node: &str) {
        self.answering.insert(node.into());
        self.hear(node, AgentEvent::Joined);
    }

    pub fn disconnect(&mut self, node: &str) {
        self.answering.remove(node);
        self.hear(node, AgentEvent::Left);
    }

    pub fn report(&mut self, node: &str, links: Vec<NodeLink>) {
        self.hear(node, AgentEvent::Links(links));
    }

    pub fn grow(&mut self, node: &str) {
        add_node(&mut self.store, node);
        self.connect(node);
    }

    /// Advances the clock until the disconnected agents are overdue.
    pub fn outlast_reconnect_grace(&mut self) {
        self.leader.now.monotonic += RECONNECT_GRACE;
        self.settle();
    }

    /// Asserts that a new leader writes nothing and sends the same state, both before and after its
    /// agents connect.
    pub fn assert_survives_a_new_leader(&mut self) {
        let state = |Self { store, leader, .. }: &Self| {
            (
                store.version,
                leader.streamed.clone(),
                leader.pods.clone(),
                leader.incarnations.clone(),
            )
        };
        let (before, agents) = (state(self), self.answering.clone());
        self.replace_leader();
        assert_eq!(state(self), before);
        agents.iter().for_each(|node| self.connect(node));
        assert_eq!(state(self), before);
    }

    /// Starts a new leader, to which no agent is connected yet.
    pub fn replace_leader(&mut self) {
        self.leader = Replica::start(&self.store, false);
        self.answering.clear();
        self.settle();
    }

    pub fn create(&mut self, kind: Kind, object: Value) {
        self.store.create(kind, object);
        self.settle();
    }

    pub fn patch(&mut self, kind: Kind, name: &str, patch: Value) {
        self.store.patch(kind, &self.key(kind, name), &patch);
        self.settle();
    }

    pub fn delete(&mut self, kind: Kind, name: &str) {
        self.store.delete(kind, &self.key(kind, name));
        self.settle();
    }

    /// Finds an object by name alone. These tests do not reuse a name across namespaces.
    fn key(&self, kind: Kind, name: &str) -> Key {
        let found = self.store.all(kind).map(key_of).find(|key| key.name == name);
        found.unwrap_or_else(|| panic!("no {kind:?} {name}"))
    }

    pub fn get(&self, kind: Kind, name: &str) -> &Value {
        self.store.get(kind, &self.key(kind, name)).unwrap()
    }

    /// Creates a claim, and returns its first address or the reason why it has none.
    pub fn claim_in(&mut self, namespace: &str, name: &str, spec: Value) -> String {
        self.create(Kind::Claim, object(namespace, name, spec));
        self.outcome(name)
    }

    pub fn claim(&mut self, name: &str) -> String {
        self.claim_in(TENANT, name, json!({}))
    }

    pub fn outcome(&self, claim: &str) -> String {
        let address = self.get(Kind::Claim, claim)["status"]["publicIPs"][0]["address"].as_str();
        address.unwrap_or_else(|| self.reason(claim, "Bound")).into()
    }

    pub fn reason(&self, claim: &str, condition: &str) -> &str {
        self.reason_of(Kind::Claim, claim, condition)
    }

    pub fn reason_of(&self, kind: Kind, name: &str, condition: &str) -> &str {
        let conditions = self.get(kind, name)["status"]["conditions"].as_array().unwrap();
        conditions.iter().find(|c| c["type"] == condition).unwrap()["reason"].as_str().unwrap()
    }

    /// Creates a Service on port 80 that names `claim`, with one ready pod.
    pub fn workload(&mut self, name: &str, claim: &str, pod_ip: &str, node: &str) {
        self.store.create(Kind::Pod, pod(TENANT, pod_ip, node));
        self.store.create(Kind::Slice, slice(name, &[(pod_ip, true)]));
        self.create(Kind::Service, service(name, claim, 80));
    }

    pub fn streamed(&self, address: &str) -> &Address {
        &self.leader.streamed[&address.parse().unwrap()]
    }

    pub fn holder(&self, address: &str) -> &str {
        &self.l2(address).holder
    }

    pub fn l2(&self, address: &str) -> &L2 {
        self.streamed(address).l2.as_ref().unwrap()
    }

    pub fn listed_pod(&self, name: &str) -> Option<&Pod> {
        let uid = self.get(Kind::Pod, name)["metadata"]["uid"].as_str()?;
        self.leader.pods.get(uid).map(|pod| &**pod)
    }

    /// The addresses that a listed pod leaves as. If there are none, its packets are dropped.
    pub fn leaves_as(&self, pod: &str) -> String {
        self.listed_pod(pod).unwrap_or_else(|| panic!("{pod} is not listed")).leaves_as.join(" ")
    }

    /// Lists the endpoints as `port address`, with a `-` before those that take no new flows.
    pub fn endpoints(&self, address: &str) -> Vec<String> {
        let ports = self.streamed(address).ports.iter();
        let all =
            ports.flat_map(|port| port.endpoints.iter().map(|endpoint| (port.port, endpoint)));
        all.map(|(port, e)| format!("{}{port} {}", if e.ready { "" } else { "-" }, e.ip)).collect()
    }

    pub fn has_event(&self, about: &str, reason: &str) -> bool {
        self.store
            .all(Kind::Event)
            .any(|e| e["involvedObject"]["name"] == about && e["reason"] == reason)
    }
}

pub fn name(address: &str) -> String {
    object_name(address.parse().unwrap())
}
