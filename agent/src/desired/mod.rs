//! The desired state that the controller streams, and which parts of it each update changes.

mod destinations;
mod merge;
mod model;
mod parse;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use ipnet::IpNet;
use lodestone_cni::guard::Selector;
use lodestone_ebpf::{Ip, ProbeKey};
use lodestone_proto::agent as wire;

pub use self::destinations::Destinations;
pub use self::merge::{Listed, merge};
pub use self::model::{DesiredAddress, DesiredNode, IdentityPod, ServiceBackend, ServicePort};
use self::parse::log_bad_entry;

#[derive(Default)]
pub struct Desired {
    pub nodes: BTreeMap<String, DesiredNode>,
    pub addresses: BTreeMap<Ip, DesiredAddress>,
    /// The addresses that this node must check for conflicts.
    pub checks: BTreeMap<Ip, wire::Check>,
    /// This node's pods that have an identity, by UID.
    pub pods: BTreeMap<String, IdentityPod>,
    pub internal_networks: BTreeMap<IpNet, ()>,
    /// The namespaces whose new pods may have an identity, with their EgressIdentities' selectors.
    pub guarded_namespaces: BTreeMap<String, Vec<Selector>>,
    pub route_policies: BTreeMap<String, wire::RoutePolicy>,
    pub probe_key: Option<ProbeKey>,
}

#[derive(Default)]
pub struct Changes {
    pub nodes: BTreeSet<String>,
    pub addresses: BTreeSet<Ip>,
    pub checks: BTreeSet<Ip>,
    pub pods: BTreeSet<String>,
    pub internal_networks: BTreeSet<IpNet>,
    pub guarded_namespaces: BTreeSet<String>,
    pub route_policies: BTreeSet<String>,
}

impl Desired {
    /// A node's InternalIPs, or none if the node is not listed.
    pub fn internal_ips(&self, node: &str) -> &[Ip] {
        self.nodes.get(node).map_or(&[], |node| &node.addresses)
    }

    /// Merges an update. An entry that does not parse keeps its last value, and does not block
    /// others.
    pub fn apply(&mut self, update: wire::Update, this_node: &str, changes: &mut Changes) {
        let is_snapshot = update.snapshot;
        let nodes =
            update.nodes.iter().map(|node| (node.name.clone(), or_unusable(parse::node(node))));
        merge(
            &mut self.nodes,
            nodes,
            update.removed_nodes,
            is_snapshot,
            record_in(&mut changes.nodes),
        );

        let addresses = update.addresses.into_iter().filter_map(|entry| {
            let ip = parse::ip(&entry.ip).inspect_err(log_bad_entry).ok()?;
            Some((
                ip,
                or_unusable(parse::address(ip, entry).with_context(|| format!("address {ip:?}"))),
            ))
        });
        let removed = update.removed_addresses.iter().filter_map(|ip| parse::ip(ip).ok());
        merge(
            &mut self.addresses,
            addresses,
            removed,
            is_snapshot,
            record_in(&mut changes.addresses),
        );

        let checks = update.checks.into_iter().filter_map(|check| {
            Some((parse::ip(&check.ip).inspect_err(log_bad_entry).ok()?, Listed::Value(check)))
        });
        let removed = update.removed_checks.iter().filter_map(|ip| parse::ip(ip).ok());
        merge(&mut self.checks, checks, removed, is_snapshot, record_in(&mut changes.checks));

        let pods = update.pods.iter().filter(|pod| pod.node == this_node);
        let mut lists = BTreeMap::new();
        let pods = pods.map(|pod| (pod.uid.clone(), Listed::Value(parse::pod(pod, &mut lists))));
        merge(&mut self.pods, pods, update.removed_pods, is_snapshot, record_in(&mut changes.pods));

        let networks = |texts: &[String]| -> Vec<_> {
            texts
                .iter()
                .filter_map(|text| parse::network(text).inspect_err(log_bad_entry).ok())
                .collect()
        };
        let added = networks(&update.internal_networks)
            .into_iter()
            .map(|network| (network, Listed::Value(())));
        let removed = networks(&update.removed_internal_networks);
        merge(
            &mut self.internal_networks,
            added,
            removed,
            is_snapshot,
            record_in(&mut changes.internal_networks),
        );

        let mut selectors: BTreeMap<_, _> =
            update.selectors.into_iter().map(parse::selectors).collect();
        let added = update.guarded_namespaces.into_iter().map(|name| {
            // Without its selectors, any pod of the namespace may have an identity.
            let select_all = || vec![Selector::new()];
            let selectors = selectors.remove(&name).unwrap_or_else(select_all);
            (name, Listed::Value(selectors))
        });
        let removed = update.removed_guarded_namespaces;
        merge(
            &mut self.guarded_namespaces,
            added,
            removed,
            is_snapshot,
            record_in(&mut changes.guarded_namespaces),
        );

        let policies = update
            .route_policies
            .into_iter()
            .map(|policy| (policy.name.clone(), Listed::Value(policy)));
        let removed = update.removed_route_policies;
        merge(
            &mut self.route_policies,
            policies,
            removed,
            is_snapshot,
            record_in(&mut changes.route_policies),
        );

        if let Ok(key) = bytemuck::try_pod_read_unaligned(&update.probe_key) {
            self.probe_key = Some(key);
        }
    }
}

fn or_unusable<V>(parsed: Result<V>) -> Listed<V> {
    parsed.inspect_err(log_bad_entry).map_or(Listed::Unusable, Listed::Value)
}

fn record_in<K: Ord, V>(changed: &mut BTreeSet<K>) -> impl FnMut(K, Option<V>) {
    |key, _| _ = changed.insert(key)
}

#[cfg(test)]
mod tests {
    use lodestone_ebpf::Port;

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
