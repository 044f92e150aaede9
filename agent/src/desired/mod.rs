//! What the controller wants, parsed, and what each update changes.

mod destinations;
mod parse;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use ipnet::IpNet;
use lodestone_cni::guard::Selector;
use lodestone_ebpf::{Endpoint, Ip, Port, ProbeKey, Protocol, SourceList};
use lodestone_proto::agent as wire;

pub use self::destinations::Destinations;
use crate::host::Host;

#[derive(Default)]
pub struct Desired {
    pub nodes: BTreeMap<String, Node>,
    pub addresses: BTreeMap<Ip, Address>,
    /// This node's pods that have an identity, by UID.
    pub pods: BTreeMap<String, Pod>,
    pub internal_networks: BTreeMap<IpNet, ()>,
    /// With the selectors of their EgressIdentities.
    pub guarded_namespaces: BTreeMap<String, Vec<Selector>>,
    pub route_policies: BTreeMap<String, wire::RoutePolicy>,
    pub probe_key: Option<ProbeKey>,
}

#[derive(PartialEq)]
pub struct Node {
    /// Its hooked links.
    pub host: Host,
    pub incarnation: u64,
    /// Its ends of the tunnel.
    pub addresses: Vec<Ip>,
    pub runtime: String,
}

#[derive(PartialEq)]
pub struct Address {
    pub claim: String,
    pub ports: Vec<ServicePort>,
    pub l2: Option<wire::L2>,
    pub routed: Option<wire::Routed>,
    pub pod: Option<wire::OneToOnePod>,
    /// Each node's port blocks.
    pub grants: Vec<(String, Vec<u8>)>,
    pub has_fast_path: bool,
}

#[derive(PartialEq)]
pub struct ServicePort {
    pub protocol: Protocol,
    pub port: Port,
    pub backends: Vec<Backend>,
    pub local: bool,
    pub is_delegated: bool,
    pub affinity_seconds: u32,
    pub sources: SourceList,
    /// Empty if another port has them.
    pub source_ranges: Vec<IpNet>,
}

#[derive(PartialEq)]
pub struct Backend {
    pub endpoint: Endpoint,
    pub node: String,
    pub ready: bool,
    /// Its [`pod_digest`](lodestone_proto::pod_digest), or 0.
    pub pod: u64,
}

#[derive(PartialEq)]
pub struct Pod {
    pub mode: wire::pod::Mode,
    pub leaves_as: Vec<Ip>,
    /// `None` if the identity applies everywhere.
    pub destinations: Option<Arc<Destinations>>,
}

#[derive(Default)]
pub struct Changes {
    pub nodes: BTreeSet<String>,
    pub addresses: BTreeSet<Ip>,
    pub pods: BTreeSet<String>,
    pub internal_networks: BTreeSet<IpNet>,
    pub guarded_namespaces: BTreeSet<String>,
    pub route_policies: BTreeSet<String>,
}

impl Address {
    pub fn is_attached(&self) -> bool {
        self.l2.is_some() || self.routed.is_some()
    }

    pub fn is_announced(&self) -> bool {
        self.l2.as_ref().is_some_and(|l2| !l2.holder.is_empty())
            || self.routed.as_ref().is_some_and(|routed| routed.announce)
    }

    /// Whether the CNI serves all of it.
    pub fn is_delegated(&self) -> bool {
        !self.ports.is_empty() && self.ports.iter().all(|port| port.is_delegated)
    }

    pub fn backends(&self) -> impl Iterator<Item = &Backend> {
        self.ports.iter().flat_map(|port| &port.backends)
    }

    /// The nodes that its packets may be steered to.
    pub fn serving_nodes(&self) -> impl Iterator<Item = &String> {
        let with_pods = self.backends().map(|backend| &backend.node);
        let with_blocks = self.grants.iter().map(|(node, _)| node);
        with_pods.chain(with_blocks).chain(self.pod.iter().map(|pod| &pod.node))
    }

    pub fn blocks_of(&self, node: &str) -> &[u8] {
        self.grants.iter().find(|(owner, _)| owner == node).map_or(&[], |(_, blocks)| blocks)
    }
}

impl Desired {
    /// An entry that does not parse keeps its last value, and holds up no other.
    pub fn apply(&mut self, update: wire::Update, this_node: &str, changes: &mut Changes) {
        let whole = update.snapshot;
        let nodes = update.nodes.iter().map(|node| (node.name.clone(), parse::node(node)));
        merge(&mut self.nodes, nodes, update.removed_nodes, whole, &mut changes.nodes);

        let addresses = update.addresses.into_iter().filter_map(|entry| {
            let ip = parse::ip(&entry.ip).inspect_err(refuse).ok()?;
            Some((ip, parse::address(ip, entry).with_context(|| format!("address {ip:?}"))))
        });
        let removed = update.removed_addresses.iter().filter_map(|ip| parse::ip(ip).ok()).collect();
        merge(&mut self.addresses, addresses, removed, whole, &mut changes.addresses);

        let pods = update.pods.iter().filter(|pod| pod.node == this_node);
        let mut lists = BTreeMap::new();
        let pods = pods.map(|pod| (pod.uid.clone(), Ok(parse::pod(pod, &mut lists))));
        merge(&mut self.pods, pods, update.removed_pods, whole, &mut changes.pods);

        let networks = |texts: &[String]| -> Vec<_> {
            texts.iter().filter_map(|text| parse::network(text).inspect_err(refuse).ok()).collect()
        };
        let added =
            networks(&update.internal_networks).into_iter().map(|network| (network, Ok(())));
        let removed = networks(&update.removed_internal_networks);
        merge(&mut self.internal_networks, added, removed, whole, &mut changes.internal_networks);

        let mut selectors: BTreeMap<_, _> =
            update.selectors.into_iter().map(parse::selectors).collect();
        let added = update.guarded_namespaces.into_iter().map(|name| {
            let select_all = || vec![Selector::new()];
            let selectors = selectors.remove(&name).unwrap_or_else(select_all);
            (name, Ok(selectors))
        });
        let removed = update.removed_guarded_namespaces;
        merge(&mut self.guarded_namespaces, added, removed, whole, &mut changes.guarded_namespaces);

        let policies =
            update.route_policies.into_iter().map(|policy| (policy.name.clone(), Ok(policy)));
        let removed = update.removed_route_policies;
        merge(&mut self.route_policies, policies, removed, whole, &mut changes.route_policies);

        if let Ok(key) = bytemuck::try_pod_read_unaligned(&update.probe_key) {
            self.probe_key = Some(key);
        }
    }
}

fn merge<K: Ord + Clone, V: PartialEq>(
    current: &mut BTreeMap<K, V>,
    entries: impl Iterator<Item = (K, Result<V>)>,
    removed: Vec<K>,
    snapshot: bool,
    changed: &mut BTreeSet<K>,
) {
    let mut gone: BTreeSet<K> = removed.into_iter().collect();
    if snapshot {
        gone.extend(current.keys().cloned());
    }
    for (key, value) in entries {
        gone.remove(&key);
        if let Ok(value) = value.inspect_err(refuse)
            && current.get(&key) != Some(&value)
        {
            current.insert(key.clone(), value);
            changed.insert(key);
        }
    }
    changed.extend(gone.into_iter().filter(|key| current.remove(key).is_some()));
}

fn refuse(error: &anyhow::Error) {
    tracing::error!("ignoring a bad entry from the controller: {error:#}");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(ip: &str, port: u32) -> wire::Address {
        let ports = vec![wire::Port { protocol: 6, port, ..Default::default() }];
        wire::Address { ip: ip.into(), ports, ..Default::default() }
    }

    fn snapshot(desired: &mut Desired, addresses: Vec<wire::Address>) -> String {
        let mut changes = Changes::default();
        desired.apply(
            wire::Update { snapshot: true, addresses, ..Default::default() },
            "node1",
            &mut changes,
        );
        format!("{:?}", changes.addresses)
    }

    #[test]
    fn a_snapshot_changes_only_what_differs() {
        let mut desired = Desired::default();
        snapshot(&mut desired, vec![entry("192.0.2.1", 80), entry("192.0.2.2", 80)]);
        let changed = snapshot(&mut desired, vec![entry("192.0.2.1", 80), entry("192.0.2.3", 80)]);
        assert_eq!(changed, "{192.0.2.2, 192.0.2.3}");
        assert_eq!(desired.addresses.len(), 2);
    }

    #[test]
    fn a_bad_entry_keeps_its_last_value_and_stalls_no_other() {
        let mut desired = Desired::default();
        snapshot(&mut desired, vec![entry("192.0.2.1", 80)]);
        let entries =
            vec![entry("192.0.2.1", 70_000), entry("nonsense", 80), entry("192.0.2.2", 80)];
        assert_eq!(snapshot(&mut desired, entries), "{192.0.2.2}");
        assert_eq!(desired.addresses[&Ip::v4([192, 0, 2, 1])].ports[0].port, Port::new(80));
    }
}
