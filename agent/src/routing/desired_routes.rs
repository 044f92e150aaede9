//! The peers that this node should have, and the routes to announce to each.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use lodestone_bgp::Attributes;
use lodestone_proto::agent as wire;

use super::peer::PeerConfig;
use crate::desired::{Listed, merge};

#[derive(Default)]
pub struct DesiredRoutes {
    node: String,
    node_addresses: Vec<IpAddr>,
    is_synced: bool,
    /// The peers that list this node.
    peers: BTreeMap<String, PeerConfig>,
    policies: BTreeMap<String, ParsedPolicy>,
    /// The policy of each address that this node is to announce.
    addresses: BTreeMap<IpAddr, Arc<str>>,
    /// The part of `addresses` whose policy lists this node, and that is in the maps.
    announced: BTreeMap<IpAddr, Arc<str>>,
    /// The addresses and aggregates whose routes may have changed since [`Self::take_changes`].
    dirty_addresses: Vec<IpAddr>,
    dirty_aggregates: BTreeSet<IpNet>,
}

#[derive(PartialEq)]
struct ParsedPolicy {
    peers: BTreeSet<String>,
    attributes: Arc<Attributes>,
    aggregates: BTreeMap<IpNet, Arc<Attributes>>,
}

impl DesiredRoutes {
    pub fn new(node: &str) -> Self {
        Self { node: node.into(), ..Self::default() }
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn node_addresses(&self) -> &[IpAddr] {
        &self.node_addresses
    }

    pub fn is_synced(&self) -> bool {
        self.is_synced
    }

    pub fn peers(&self) -> &BTreeMap<String, PeerConfig> {
        &self.peers
    }

    pub fn review(&mut self, ip: IpAddr) {
        self.dirty_addresses.extend(self.addresses.contains_key(&ip).then_some(ip));
    }

    pub fn apply(&mut self, update: &wire::Update) {
        self.is_synced |= update.snapshot;
        if let Some(this) = update.nodes.iter().find(|node| node.name == self.node) {
            self.node_addresses = this.addresses.iter().filter_map(|ip| ip.parse().ok()).collect();
        }
        let has_new_peer = self.apply_peers(update);
        let has_other_policies = self.apply_policies(update);
        if has_new_peer || has_other_policies || update.snapshot {
            self.dirty_addresses.extend(self.addresses.keys());
        }
        self.apply_addresses(update);
    }

    /// Returns whether a peer is new. A peer that cannot be used keeps its last value, so that a
    /// mistake in an edit ends no session.
    fn apply_peers(&mut self, update: &wire::Update) -> bool {
        let listed = update.peers.iter().map(|peer| {
            let entry = match PeerConfig::parse(peer) {
                Ok(parsed) if peer.nodes.contains(&self.node) => Listed::Value(parsed),
                Ok(_) => Listed::ForOtherNodes,
                Err(error) => {
                    tracing::warn!(peer = peer.name, "ignoring a change: {error:#}");
                    Listed::Unusable
                }
            };
            (peer.name.clone(), entry)
        });
        let (removed, mut has_new) = (update.removed_peers.iter().cloned(), false);
        merge(&mut self.peers, listed, removed, update.snapshot, |_, previous| {
            has_new |= previous.is_none();
        });
        has_new
    }

    /// Returns whether a policy has changed.
    fn apply_policies(&mut self, update: &wire::Update) -> bool {
        let listed = update.route_policies.iter().map(|policy| {
            let entry = if policy.is_faulty {
                Listed::Unusable
            } else if policy.nodes.contains(&self.node) {
                Listed::Value(ParsedPolicy::parse(policy))
            } else {
                Listed::ForOtherNodes
            };
            (policy.name.clone(), entry)
        });
        let (removed, mut has_changes) = (update.removed_route_policies.iter().cloned(), false);
        merge(&mut self.policies, listed, removed, update.snapshot, |_, previous| {
            self.dirty_aggregates.extend(previous.iter().flat_map(|old| old.aggregates.keys()));
            has_changes = true;
        });
        has_changes
    }

    fn apply_addresses(&mut self, update: &wire::Update) {
        let is_ours = |routed: &&wire::Routed| {
            let only = &routed.only_nodes;
            routed.announce && (only.is_empty() || only.contains(&self.node))
        };
        let listed = update.addresses.iter().filter_map(|address| {
            let entry = match address.routed.as_ref().filter(is_ours) {
                Some(routed) => Listed::Value(routed.policy.as_str().into()),
                None => Listed::ForOtherNodes,
            };
            Some((address.ip.parse().ok()?, entry))
        });
        let removed = update.removed_addresses.iter().filter_map(|ip| ip.parse().ok());
        merge(&mut self.addresses, listed, removed, update.snapshot, |ip, _| {
            self.dirty_addresses.push(ip);
        });
    }

    /// The prefixes whose routes may have changed.
    pub fn take_changes(&mut self, is_programmed: impl Fn(IpAddr) -> bool) -> Vec<IpNet> {
        let mut addresses = mem::take(&mut self.dirty_addresses);
        addresses.sort();
        addresses.dedup();
        let mut aggregates = mem::take(&mut self.dirty_aggregates);
        for &ip in &addresses {
            let now = self.addresses.get(&ip).filter(|name| self.policies.contains_key(&***name));
            let now = now.filter(|_| is_programmed(ip));
            let before = match now {
                Some(name) => self.announced.insert(ip, name.clone()),
                None => self.announced.remove(&ip),
            };
            let policies = before.iter().chain(now).filter_map(|name| self.policies.get(&**name));
            let around = policies.flat_map(|policy| policy.aggregates.keys());
            aggregates.extend(around.filter(|aggregate| aggregate.contains(&ip)));
        }
        addresses.into_iter().map(IpNet::from).chain(aggregates).collect()
    }

    /// An aggregate is announced along with any host route of its own policy within it.
    pub fn route(&self, prefix: &IpNet, peer: &str) -> Option<Arc<Attributes>> {
        let mut within = self.announced.range(prefix.network()..=prefix.broadcast());
        within.find_map(|(ip, name)| {
            let policy = self.policies.get(&**name).filter(|policy| policy.peers.contains(peer))?;
            let is_host_route = IpNet::from(*ip) == *prefix;
            is_host_route.then_some(&policy.attributes).or(policy.aggregates.get(prefix)).cloned()
        })
    }
}

impl ParsedPolicy {
    fn parse(policy: &wire::RoutePolicy) -> Self {
        let aggregate = |aggregate: &wire::Aggregate| {
            let prefix: IpNet = aggregate.prefix.parse().ok()?;
            Some((prefix.trunc(), attributes(aggregate.attributes.as_ref())))
        };
        Self {
            peers: policy.peers.iter().cloned().collect(),
            attributes: attributes(policy.attributes.as_ref()),
            aggregates: policy.aggregates.iter().filter_map(aggregate).collect(),
        }
    }
}

fn attributes(given: Option<&wire::RouteAttributes>) -> Arc<Attributes> {
    let parse = |given: &wire::RouteAttributes| Attributes {
        communities: given.communities.clone(),
        large_communities: given.large_communities.as_chunks().0.to_vec(),
        local_preference: given.local_preference,
    };
    Arc::new(given.map(parse).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the peer `tor` has been told.
    #[derive(Default)]
    struct RouterView(BTreeSet<IpNet>);

    impl RouterView {
        fn after(
            &mut self,
            desired: &mut DesiredRoutes,
            update: wire::Update,
            in_maps: bool,
        ) -> String {
            desired.apply(&update);
            for prefix in desired.take_changes(|_| in_maps) {
                self.0.remove(&prefix);
                self.0.extend(desired.route(&prefix, "tor").map(|_| prefix));
            }
            format!("{:?}", self.0)
        }
    }

    fn address(ip: &str, announce: bool, only_nodes: &[&str]) -> wire::Address {
        let only_nodes = only_nodes.iter().map(ToString::to_string).collect();
        let routed = Some(wire::Routed { policy: "public".into(), announce, only_nodes });
        wire::Address { ip: ip.into(), routed, ..Default::default() }
    }

    fn policy(node: &str, peer: &str, aggregates: &[&str]) -> wire::Update {
        let aggregate =
            |prefix: &&str| wire::Aggregate { prefix: (*prefix).into(), attributes: None };
        let policy = wire::RoutePolicy {
            name: "public".into(),
            nodes: vec![node.into()],
            peers: vec![peer.into()],
            aggregates: aggregates.iter().map(aggregate).collect(),
            ..Default::default()
        };
        wire::Update { route_policies: vec![policy], ..Default::default() }
    }

    fn listing(addresses: Vec<wire::Address>) -> wire::Update {
        wire::Update { addresses, ..Default::default() }
    }

    #[test]
    fn a_route_needs_the_controllers_word_the_maps_and_this_nodes_name() {
        let (mut router, desired) = (RouterView::default(), &mut DesiredRoutes::new("node1"));
        let addresses = vec![
            address("192.0.2.1", true, &[]),
            address("192.0.2.2", false, &[]),
            address("192.0.2.3", true, &["node2"]),
            address("192.0.2.4", true, &["node1", "node2"]),
        ];
        let update = wire::Update { addresses, ..policy("node1", "tor", &[]) };
        assert_eq!(router.after(desired, update, false), "{}");

        (1..=4).for_each(|last| desired.review([192, 0, 2, last].into()));
        assert_eq!(router.after(desired, listing(vec![]), true), "{192.0.2.1/32, 192.0.2.4/32}");
        assert_eq!(router.after(desired, policy("node2", "tor", &[]), true), "{}");
        assert_eq!(router.after(desired, policy("node1", "another", &[]), true), "{}");
        assert_ne!(router.after(desired, policy("node1", "tor", &[]), true), "{}");

        let addresses = vec![address("192.0.2.4", true, &[])];
        let snapshot = wire::Update { snapshot: true, addresses, ..policy("node1", "tor", &[]) };
        assert_eq!(router.after(desired, snapshot, true), "{192.0.2.4/32}");
    }

    #[test]
    fn an_aggregate_lasts_as_long_as_an_address_within_it() {
        let (mut router, desired) = (RouterView::default(), &mut DesiredRoutes::new("node1"));
        let aggregates = ["192.0.2.0/25", "192.0.2.128/25"];
        assert_eq!(router.after(desired, policy("node1", "tor", &aggregates), true), "{}");
        let set = |ip, announce| listing(vec![address(ip, announce, &[])]);
        router.after(desired, set("192.0.2.1", true), true);
        router.after(desired, set("192.0.2.2", true), true);
        assert_eq!(
            router.after(desired, set("192.0.2.1", false), true),
            "{192.0.2.0/25, 192.0.2.2/32}"
        );
        let wider = policy("node1", "tor", &["192.0.2.0/24"]);
        assert_eq!(router.after(desired, wider, true), "{192.0.2.0/24, 192.0.2.2/32}");
        assert_eq!(router.after(desired, set("192.0.2.2", false), true), "{}");
    }
}
