//! The desired-state cache, which every agent's stream reads.
//!
//! A stream remembers only the last revision that it sent. A slow agent therefore costs no memory:
//! it gets the latest state of whatever has changed since.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_proto::EncodedUpdate;
use lodestone_proto::agent::{Address, Update};
use prost::Message;
use prost::bytes::Bytes;
use prost::encoding::{WireType, encode_key, encode_varint, message};

use crate::desired::{Changes, ListedPod};

/// An agent that has missed more removals than this gets a snapshot.
const MAX_REMOVALS: usize = 4096;
/// Updates are split into messages of about this size, because each stream keeps a buffer as large
/// as its largest message.
const CHUNK_BYTES: usize = 12 * 1024;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    Node(String),
    Address(IpAddr),
    Check(IpAddr),
    Pod { node: String, uid: String },
    Network(IpNet),
    Guarded(String),
    Peer(String),
    Policy(String),
}

impl Name {
    fn removal(&self) -> Bytes {
        encode(|update| match self {
            Self::Node(name) => update.removed_nodes.push(name.clone()),
            Self::Address(ip) => update.removed_addresses.push(ip.to_string()),
            Self::Check(ip) => update.removed_checks.push(ip.to_string()),
            Self::Pod { uid, .. } => update.removed_pods.push(uid.clone()),
            Self::Network(network) => update.removed_internal_networks.push(network.to_string()),
            Self::Guarded(namespace) => update.removed_guarded_namespaces.push(namespace.clone()),
            Self::Peer(name) => update.removed_peers.push(name.clone()),
            Self::Policy(name) => update.removed_route_policies.push(name.clone()),
        })
    }
}

fn encode(fill: impl FnOnce(&mut Update)) -> Bytes {
    let mut update = Update::default();
    fill(&mut update);
    update.encode_to_vec().into()
}

/// Encodes an update with only this address, which may be too large to copy into one.
fn encode_address(address: &Address) -> Bytes {
    const ADDRESSES_FIELD: u32 = 6;
    let mut bytes = Vec::new();
    message::encode(ADDRESSES_FIELD, address, &mut bytes);
    bytes.into()
}

/// Encodes an update with only this pod, leaving off its destinations. The length counts them, so
/// that the identity's shared bytes can follow without being copied.
fn encode_pod(ListedPod { pod, destinations }: &ListedPod) -> Bytes {
    const PODS_FIELD: u32 = 9;
    let mut bytes = Vec::new();
    encode_key(PODS_FIELD, WireType::LengthDelimited, &mut bytes);
    encode_varint((pod.encoded_len() + destinations.len()) as u64, &mut bytes);
    bytes.extend(pod.encode_to_vec());
    bytes.into()
}

struct Entry {
    /// An update that has only this entry, or `None` once it is removed.
    encoded: Option<Bytes>,
    /// The last bytes of that update, kept apart when other entries share them.
    rest: Bytes,
    /// If set, only these nodes get the entry. This keeps a peer's password from other nodes.
    only_for: Option<Vec<String>>,
}

#[derive(Default)]
pub struct DesiredStateCache {
    epoch: u64,
    probe_key: Vec<u8>,
    pub revision: u64,
    /// The revision at which each name last changed.
    revisions: BTreeMap<Name, u64>,
    log: BTreeMap<u64, BTreeMap<Name, Entry>>,
    removals: BTreeSet<(u64, Name)>,
    /// Removals up to this revision are forgotten, so an agent that is further behind needs a
    /// snapshot.
    horizon: u64,
}

impl DesiredStateCache {
    pub fn new(epoch: u64, probe_key: Vec<u8>) -> Self {
        Self { epoch, probe_key, ..Self::default() }
    }

    pub fn apply(&mut self, changes: Changes) {
        self.revision = changes.revision;
        for (name, node) in changes.nodes {
            self.set(Name::Node(name), node, |update| &mut update.nodes);
        }
        for (ip, address) in changes.addresses {
            self.store(Name::Address(ip), address.as_deref().map(encode_address));
        }
        for (ip, check) in changes.checks {
            let node = check.as_ref().map(|check| vec![check.node.clone()]);
            self.set(Name::Check(ip), check, |update| &mut update.checks).only_for = node;
        }
        for (entry, listed) in changes.pods {
            let name = Name::Pod { node: entry.pod.node.clone(), uid: entry.pod.uid.clone() };
            let stored = self.store(name, listed.then(|| encode_pod(&entry)));
            stored.rest = if listed { entry.destinations.clone() } else { Bytes::new() };
        }
        for (network, listed) in changes.networks {
            let text = listed.then(|| network.to_string());
            self.set(Name::Network(network), text, |update| &mut update.internal_networks);
        }
        for (namespace, selectors) in changes.guarded {
            // A namespace and its selectors are one entry, so that no message has one alone.
            let encoded = selectors.map(|selectors| {
                encode(|update| {
                    update.guarded_namespaces.push(namespace.clone());
                    update.selectors.push(selectors);
                })
            });
            self.store(Name::Guarded(namespace), encoded);
        }
        for (name, peer) in changes.peers {
            let nodes = peer.as_ref().map(|peer| peer.nodes.clone());
            let peer = peer.map(Arc::unwrap_or_clone);
            self.set(Name::Peer(name), peer, |update| &mut update.peers).only_for = nodes;
        }
        for (name, policy) in changes.policies {
            let policy = policy.map(Arc::unwrap_or_clone);
            self.set(Name::Policy(name), policy, |update| &mut update.route_policies);
        }
        while self.removals.len() > MAX_REMOVALS
            && let Some((revision, name)) = self.removals.pop_first()
        {
            self.horizon = revision;
            self.erase(&name);
        }
    }

    fn set<T>(
        &mut self,
        name: Name,
        value: Option<T>,
        list: fn(&mut Update) -> &mut Vec<T>,
    ) -> &mut Entry {
        self.store(name, value.map(|value| encode(|update| list(update).push(value))))
    }

    fn store(&mut self, name: Name, encoded: Option<Bytes>) -> &mut Entry {
        self.erase(&name);
        if encoded.is_none() {
            self.removals.insert((self.revision, name.clone()));
        }
        self.revisions.insert(name.clone(), self.revision);
        let entries = self.log.entry(self.revision).or_default();
        entries.entry(name).or_insert(Entry { encoded, rest: Bytes::new(), only_for: None })
    }

    fn erase(&mut self, name: &Name) {
        let Some(revision) = self.revisions.remove(name) else { return };
        self.removals.remove(&(revision, name.clone()));
        let entries = self.log.entry(revision).or_default();
        entries.remove(name);
        if entries.is_empty() {
            self.log.remove(&revision);
        }
    }

    pub fn needs_snapshot(&self, sent: u64) -> bool {
        sent == 0 || sent < self.horizon
    }

    /// The messages that bring an agent up to date from `sent`, which is 0 for a new stream.
    pub fn since(&self, sent: u64, agent: &str) -> impl Iterator<Item = EncodedUpdate> + use<> {
        let (epoch, revision, snapshot) = (self.epoch, self.revision, self.needs_snapshot(sent));
        let changed = self.log.range(if snapshot { 0 } else { sent + 1 }..);
        let part = |(name, entry): (&Name, &Entry)| {
            if matches!(name, Name::Pod { node, .. } if node != agent) {
                return None;
            }
            let is_for_it =
                entry.only_for.as_ref().is_none_or(|all| all.iter().any(|n| n == agent));
            let listed = entry.encoded.clone().filter(|_| is_for_it);
            Some([listed.or_else(|| (!snapshot).then(|| name.removal()))?, entry.rest.clone()])
        };
        let parts = changed.flat_map(|(_, entries)| entries).filter_map(part);
        let mut parts = parts.collect::<Vec<_>>().into_iter();
        let probe_key = if snapshot { self.probe_key.clone() } else { Vec::new() };
        let mut next = Some(Update { epoch, revision, snapshot, probe_key, ..Update::default() });
        std::iter::from_fn(move || {
            let (heading, mut chunk, mut bytes) = (next.take()?, Vec::new(), 0);
            while bytes < CHUNK_BYTES
                && let Some(part) = parts.next()
            {
                bytes += part.iter().map(Bytes::len).sum::<usize>();
                chunk.extend(part);
            }
            let more = parts.len() > 0;
            next = more.then(|| Update { epoch, revision, ..Update::default() });
            chunk.push(Update { more, ..heading }.encode_to_vec().into());
            Some(EncodedUpdate(chunk))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use lodestone_proto::agent::{Address, Peer, Pod, Selector, Selectors};

    use super::*;

    fn told(desired: &DesiredStateCache, sent: u64, agent: &str) -> impl Iterator<Item = Update> {
        desired.since(sent, agent).map(|update| Update::decode(&*update.encode_to_vec()).unwrap())
    }

    fn change(desired: &mut DesiredStateCache, numbers: std::ops::Range<u32>, claim: Option<&str>) {
        let addresses = numbers.map(|number| {
            let ip = IpAddr::from(Ipv4Addr::from(number));
            let address = |claim: &str| Address {
                ip: ip.to_string(),
                claim: claim.into(),
                ..Default::default()
            };
            (ip, claim.map(address).map(Arc::new))
        });
        let addresses = addresses.collect();
        desired.apply(Changes { revision: desired.revision + 1, addresses, ..Changes::default() });
    }

    #[test]
    fn a_slow_agent_gets_only_the_latest_of_what_changed() {
        let mut desired = DesiredStateCache::new(7, vec![1; 16]);
        change(&mut desired, 1..4, Some("first"));
        change(&mut desired, 1..2, Some("second"));
        change(&mut desired, 1..2, Some("third"));
        change(&mut desired, 2..3, None);
        let [update] = &told(&desired, 1, "node1").collect::<Vec<_>>()[..] else {
            panic!("not one message")
        };
        assert_eq!(
            (update.epoch, update.revision, update.snapshot, update.more),
            (7, 4, false, false)
        );
        assert_eq!(update.addresses.iter().map(|a| &a.claim).collect::<Vec<_>>(), ["third"]);
        assert_eq!(update.removed_addresses, ["0.0.0.2"]);
    }

    #[test]
    fn an_agent_hears_only_of_its_own_pods() {
        let mut desired = DesiredStateCache::new(1, vec![]);
        let pods = |listed| {
            let lists = Pod { destinations: vec!["192.0.2.0/24".into()], ..Pod::default() };
            let pod = |node: &str| ListedPod {
                pod: Pod { uid: format!("on-{node}"), node: node.into(), ..Pod::default() },
                destinations: lists.encode_to_vec().into(),
            };
            ["node1", "node2"].map(|node| (Arc::new(pod(node)), listed)).into()
        };
        desired.apply(Changes { revision: 1, pods: pods(true), ..Changes::default() });
        let listed = told(&desired, 0, "node2").next().unwrap().pods;
        assert_eq!(listed.iter().map(|pod| &pod.uid).collect::<Vec<_>>(), ["on-node2"]);
        assert_eq!(listed[0].destinations, ["192.0.2.0/24"]);
        desired.apply(Changes { revision: 2, pods: pods(false), ..Changes::default() });
        assert_eq!(told(&desired, 1, "node1").next().unwrap().removed_pods, ["on-node1"]);
    }

    #[test]
    fn a_guarded_namespace_comes_with_its_selectors() {
        let mut desired = DesiredStateCache::new(1, vec![]);
        let selectors = |count| Selectors {
            namespace: "shop".into(),
            selectors: vec![Selector::default(); count],
        };
        for (revision, count) in [(1, 0), (2, 1)] {
            let guarded = vec![("shop".into(), Some(selectors(count)))];
            desired.apply(Changes { revision, guarded, ..Changes::default() });
        }
        for sent in [0, 1] {
            let update = told(&desired, sent, "node1").next().unwrap();
            assert_eq!(update.guarded_namespaces, ["shop"]);
            assert_eq!(update.selectors, [selectors(1)]);
        }
    }

    #[test]
    fn a_peer_goes_only_to_its_own_nodes() {
        let mut desired = DesiredStateCache::new(1, vec![]);
        for (revision, node) in [(1, "node1"), (2, "node2")] {
            let peer = Peer { name: "tor".into(), nodes: vec![node.into()], ..Default::default() };
            let peers = vec![("tor".into(), Some(peer.into()))];
            desired.apply(Changes { revision, peers, ..Changes::default() });
        }
        let counts = |sent, agent| {
            let update = told(&desired, sent, agent).next().unwrap();
            (update.peers.len(), update.removed_peers.len())
        };
        assert_eq!(
            [counts(0, "node1"), counts(1, "node1"), counts(1, "node2")],
            [(0, 0), (0, 1), (1, 0)]
        );
    }

    #[test]
    fn a_large_snapshot_is_split() {
        let mut desired = DesiredStateCache::new(1, vec![1; 16]);
        change(&mut desired, 0..10_000, Some(&"x".repeat(100)));
        let updates: Vec<_> = told(&desired, 0, "node1").collect();
        assert!(updates.iter().all(|update| update.encoded_len() < 2 * CHUNK_BYTES));
        assert_eq!(updates.iter().map(|update| update.addresses.len()).sum::<usize>(), 10_000);
        for (n, update) in updates.iter().enumerate() {
            assert_eq!((update.snapshot, update.more), (n == 0, n + 1 < updates.len()));
            assert_eq!(update.probe_key.len(), if n == 0 { 16 } else { 0 });
        }
    }

    #[test]
    fn an_agent_that_missed_forgotten_removals_gets_a_snapshot() {
        let mut desired = DesiredStateCache::new(1, vec![1; 16]);
        change(&mut desired, 0..5_000, Some("a"));
        change(&mut desired, 1..5_000, None);
        assert_eq!(desired.revisions.len(), 1 + MAX_REMOVALS);
        let update = told(&desired, 1, "node1").next().unwrap();
        assert_eq!((update.snapshot, update.addresses.len()), (true, 1));
        assert!(!told(&desired, 2, "node1").next().unwrap().snapshot);
    }
}
