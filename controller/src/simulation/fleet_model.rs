//! A randomised test of failover. Nodes die and return, agents and leaders come and go, tenants
//! edit pods and identities, and writes and reports arrive late. The model knows each node's true
//! incarnation, and checks the controller against it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use fastrand::Rng;
use lodestone_failover::succession::{self, is_lost};
use lodestone_proto::agent::classification::Verdict;
use lodestone_proto::agent::{Address, Standby};
use serde_json::json;

use super::cluster::Cluster;
use super::model::for_each_seed;
use super::objects::*;
use super::replica::Replica;
use crate::agents::classify::verdict;
use crate::fleet::{AgentEvent, RECONNECT_GRACE};
use crate::object::{Key, Kind};
use crate::view::IdentityView;

const ALL_NODES: [&str; 5] = ["node1", "node2", "node3", "node4", "node5"];
const CLAIMS: [&str; 4] = ["c0", "c1", "c2", "c3"];
const STEPS: usize = 600;

struct World {
    random: Rng,
    cluster: Cluster,
    incarnations: BTreeMap<&'static str, u64>,
    /// The addresses that the leader was streaming at the last check.
    seen: BTreeMap<IpAddr, Arc<Address>>,
    /// The nodes whose agents have been overdue, so that the controller may be replacing them.
    overdue: BTreeSet<&'static str>,
    takeovers: usize,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut cluster = Cluster::new(&["203.0.113.128/25"]);
        ALL_NODES[NODES.len()..].iter().for_each(|node| cluster.grow(node));
        for claim in CLAIMS {
            cluster.claim_in(TENANT, claim, json!({"sharing": "Shared"}));
        }
        cluster.workload("web", CLAIMS[0], "10.1.0.1", "node2");
        let (seen, incarnations) =
            (cluster.leader.streamed.clone(), ALL_NODES.map(|node| (node, 0)).into());
        Self {
            random: Rng::with_seed(seed),
            cluster,
            incarnations,
            seen,
            overdue: [].into(),
            takeovers: 0,
        }
    }

    fn attracting<'a>(&self, address: &'a Address) -> Option<&'a str> {
        succession::holder(address.l2.as_ref()?, |node| {
            self.incarnations.get(node).map_or(0, |incarnation| *incarnation)
        })
    }

    fn tell(&mut self, node: &str, event: AgentEvent) {
        self.cluster.leader.engine.hear(&node.into(), event);
    }

    /// Connects the node's agent if needed, and has it acknowledge the latest revision.
    fn report(&mut self, node: &'static str) {
        let is_taken = |address: &Address| {
            self.attracting(address) == Some(node) && address.l2.iter().any(|l2| l2.holder != node)
        };
        let taken_over = self.seen.iter().filter(|(_, a)| is_taken(a)).map(|(ip, _)| *ip).collect();
        let revision = self.cluster.leader.revision;
        self.tell(node, AgentEvent::Incarnation(self.incarnations[node]));
        self.tell(node, AgentEvent::Acked { revision, problems: [].into(), taken_over });
        if self.cluster.answering.insert(node.into()) {
            self.tell(node, AgentEvent::Joined);
        }
    }

    fn revive(&mut self, node: &'static str) {
        if is_lost(self.incarnations[node]) {
            self.incarnations.insert(node, (self.incarnations.values().max().unwrap() | 1) + 1);
        }
    }

    fn step(&mut self) {
        let Self { random, cluster, incarnations, .. } = self;
        let (node, claim) = (random.choice(ALL_NODES).unwrap(), random.choice(CLAIMS).unwrap());
        let name = format!("x{}", random.u8(..5));
        let (key, store) = (Key::new(TENANT, &name), &mut cluster.store);
        let (is_alive, is_connected) =
            (!is_lost(incarnations[node]), cluster.answering.contains(node));
        match random.u8(..100) {
            0..3 if incarnations.values().filter(|incarnation| is_lost(**incarnation)).count()
                < 2 =>
            {
                _ = incarnations.insert(node, incarnations[node] | 1)
            }
            3..9 => self.revive(node),
            9..11 if cluster.answering.remove(node) => self.tell(node, AgentEvent::Left),
            11..13 => {
                _ = store.patch(
                    Kind::Node,
                    &Key::new("", node),
                    &readiness(is_alive && is_connected),
                )
            }
            13 => {
                cluster.leader.now.monotonic += RECONNECT_GRACE;
                self.overdue
                    .extend(ALL_NODES.iter().filter(|node| !cluster.answering.contains(**node)));
            }
            14 => {
                cluster.leader = Replica::start(store, false);
                cluster.answering.clear();
            }
            15..19 => _ = store.create(Kind::Pod, new_pod(&name, node, "")),
            19 => {
                _ = store.patch(
                    Kind::Pod,
                    &key,
                    &naming(random.choice([claim, "", "absent"]).unwrap()),
                )
            }
            20..22 => _ = store.delete(Kind::Pod, &key),
            22 => _ = store.create(Kind::Identity, identity(&name, claim)),
            23 => _ = store.delete(Kind::Identity, &key),
            24..28 => {
                let (ip, blocks) = (*random.choice(self.seen.keys()).unwrap(), random.usize(..200));
                self.tell(node, AgentEvent::PortDemand { ip, blocks });
            }
            28..55 if is_alive => self.report(node),
            _ if cluster.leader.step(store) => {}
            _ => self.overdue.retain(|node| !cluster.answering.contains(*node)),
        }
        self.check();
    }

    /// Checks the change in the streamed addresses since the last check.
    fn check(&mut self) {
        let leader = &self.cluster.leader;
        for (ip, new) in &leader.streamed {
            let old = &self.seen[ip];
            let blocks: Vec<_> = new.grants.iter().flat_map(|grant| &grant.blocks).collect();
            assert_eq!(blocks.iter().collect::<BTreeSet<_>>().len(), blocks.len(), "{new:?}");
            for was in &old.grants {
                let mut now = new.grants.iter().filter(|grant| grant.node == was.node);
                assert!(now.all(|now| now.blocks.starts_with(&was.blocks)), "{old:?}\n{new:?}");
            }
            assert!(new.pod.is_none() || new.ports.is_empty() && new.grants.is_empty(), "{new:?}");

            let announced =
                |address: &Address| address.l2.clone().filter(|l2| !l2.holder.is_empty());
            let Some((was, now)) = announced(old).zip(announced(new)) else { continue };
            if self.incarnations[&*was.holder] == was.holder_incarnation {
                let holders = [&was, &now].map(|l2| (&l2.holder, l2.holder_incarnation));
                assert_eq!(holders[0], holders[1], "{ip} left a node that was never lost");
            }
            // A standby that has taken over must keep the address, if it was listed with its
            // present incarnation.
            let serving = self.attracting(old).unwrap();
            let is_fresh = |s: &&Standby| s.incarnation == self.incarnations[serving];
            if was.standbys.iter().filter(is_fresh).any(|s| s.node == serving)
                && !self.overdue.contains(serving)
            {
                assert_eq!(
                    self.attracting(new),
                    Some(serving),
                    "{:?}\n{was:?}\n{now:?}",
                    self.incarnations
                );
            }
            self.takeovers += usize::from(was.holder != now.holder);
        }
        self.seen = leader.streamed.clone();
    }

    fn heal(&mut self) {
        for node in ALL_NODES {
            self.revive(node);
            self.cluster.store.patch(Kind::Node, &Key::new("", node), &readiness(true));
        }
        ALL_NODES.into_iter().for_each(|node| self.report(node));
        self.cluster.settle();
    }
}

#[test]
fn an_address_moves_only_when_its_node_is_lost_and_every_pod_is_accounted_for() {
    for_each_seed(|seed| {
        let mut world = World::new(seed);
        (0..STEPS).for_each(|_| world.step());
        world.heal();

        let Cluster { store, leader, .. } = &world.cluster;
        for address in leader.streamed.values() {
            let Some(l2) = &address.l2 else { continue };
            assert_eq!((world.attracting(address), l2.standbys.len()), (Some(&*l2.holder), 3));
            assert!(
                l2.standbys
                    .iter()
                    .all(|standby| standby.incarnation == world.incarnations[&*standby.node])
            );
            let senders = leader.pods.values().filter(|pod| pod.leaves_as.contains(&address.ip));
            let granted = address.grants.iter().map(|grant| &grant.node);
            let served: BTreeSet<_> =
                granted.chain(address.pod.iter().map(|pod| &pod.node)).collect();
            assert_eq!(senders.map(|pod| &pod.node).collect::<BTreeSet<_>>(), served);
        }
        let identities: Vec<_> =
            store.typed(Kind::Identity).into_iter().map(IdentityView::new).collect();
        let with_identity = store.all(Kind::Pod).filter_map(|pod| {
            let (node, uid) = (pod["spec"]["nodeName"].as_str()?, pod["metadata"]["uid"].as_str()?);
            (verdict(pod, &identities, node, uid) == Verdict::HasIdentity).then_some(uid)
        });
        assert_eq!(
            with_identity.collect::<BTreeSet<_>>(),
            leader.pods.keys().map(|uid| &**uid).collect()
        );
        world.cluster.assert_survives_a_new_leader();
        world.takeovers
    });
}
