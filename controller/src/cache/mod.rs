//! The watched objects, with the look-ups that more than one kind of decision needs.
//!
//! Each part updates itself, and records in [`Affected`] what has to be decided again. Decisions
//! only read the cache.

mod affected;
mod conflicts;
mod departed;
mod inventory;
mod networks;
mod nodes;
mod workloads;

use std::net::IpAddr;

use ipnet::IpNet;

pub use self::affected::Affected;
pub use self::conflicts::{Check, Conflicts, Verdict};
pub use self::inventory::Inventory;
use self::networks::Networks;
pub use self::nodes::Nodes;
pub use self::workloads::Workloads;
use crate::object::Key;
use crate::settings::Settings;
use crate::view::pool;

#[derive(Default)]
pub struct Cache {
    pub settings: Settings,
    pub inventory: Inventory,
    pub workloads: Workloads,
    pub nodes: Nodes,
    pub networks: Networks,
    pub conflicts: Conflicts,
}

impl Cache {
    /// Whether agents should list `network` as internal: it is one of the cluster's networks, or
    /// the address of a pod that is in none of them.
    pub fn is_internal_network(&self, network: &IpNet) -> bool {
        let ip = network.addr();
        self.networks.internal.contains(network)
            || *network == ip.into()
                && !self.networks.internal_addresses.contains(ip)
                && self.workloads.is_pod_address(ip)
    }

    /// Whether `ip` is outside the cluster: no pod, Service, node, gateway or PublicIP has it.
    pub fn is_outside(&self, ip: IpAddr) -> bool {
        let inside = [
            &self.networks.internal_addresses,
            &self.networks.infrastructure,
            &self.inventory.taken,
        ];
        !inside.iter().any(|set| set.contains(ip)) && !self.workloads.is_pod_address(ip)
    }

    /// Whether a node, a gateway, a pod or a Service has `ip`, or could be given it.
    pub fn is_cluster_address(&self, ip: IpAddr) -> bool {
        self.networks.infrastructure.contains(ip)
            || self.networks.cluster_ranges.contains(ip)
            || self.workloads.is_in_pod_network(ip)
    }

    /// Whether the cluster uses `ip`, or a Service has it from something other than Lodestone.
    pub fn is_used_elsewhere(&self, ip: IpAddr) -> bool {
        self.is_cluster_address(ip)
            || self.workloads.services_by_foreign_address.get(&ip).next().is_some()
    }

    /// Records that `node` has heard another host answer for `ip`.
    pub fn add_rival(&mut self, node: &str, ip: IpAddr, mac: String, affected: &mut Affected) {
        let check = self.conflicts.checks.get_mut(&ip);
        if check.is_none() && !self.inventory.public_ips.contains_key(&ip) {
            return;
        }
        // What another node has found so far is older than this, so it is asked again.
        if let Some(check) = check {
            check.is_outdated |= check.request.as_ref().is_some_and(|asked| asked.node != node);
        }
        self.conflicts.rivals.insert(ip, mac);
        affected.checks.insert(ip);
        self.touch_users_of(ip, affected);
    }

    /// Notes that another host has begun or ceased to use `ip`.
    pub fn touch_users_of(&self, ip: IpAddr, affected: &mut Affected) {
        let inventory = &self.inventory;
        affected.addresses.extend(inventory.public_ips.contains_key(&ip).then_some(ip));
        affected.claims.extend(inventory.claims_by_address.get(&ip).cloned());
        let covering = inventory.pools.iter().filter(|(_, pool)| pool.usable.contains(ip));
        affected.classes.extend(covering.map(|(name, _)| name.clone()));
    }

    /// Whether a pod of `namespace` could have an identity. New pods there must not start until the
    /// controller has said which address they leave as.
    pub fn is_guarded(&self, namespace: &str) -> bool {
        let all = || Key::all_in(namespace);
        namespace != self.settings.namespace
            && (self.inventory.claims.range(all()).next().is_some()
                || self.workloads.identities.range(all()).next().is_some()
                || self.workloads.pods_by_claim.range(all()).next().is_some())
    }

    /// Rebuilds the networks and the pools, which depend on many objects, once after a batch of
    /// changes.
    pub fn refresh(&mut self, affected: &mut Affected) {
        let Self { settings, inventory, workloads, nodes, networks, .. } = self;
        nodes.refresh_links(affected);
        let network_changed = affected.elections
            && (networks.refresh_infrastructure(nodes, workloads)
                | networks.refresh_internal(nodes, workloads, settings, affected));
        if affected.class_specs || network_changed {
            let used = [&networks.infrastructure, &networks.cluster_ranges];
            inventory.pools = pool::pools(&inventory.classes, used);
            affected.classes.extend(inventory.classes.keys().cloned());
            affected.addresses.extend(inventory.public_ips.keys());
            affected.waiting_claims = true;
        }
    }
}
