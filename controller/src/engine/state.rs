//! Everything that decisions read, and the routing of each change to the parts that index it.

use std::mem;

use lodestone_api::address::from_object_name;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::attachment::Selections;
use crate::cache::{Affected, Cache, Workloads};
use crate::collections::changes;
use crate::fleet::{AgentEvent, Fleet, Taints, peering};
use crate::ipam::AllocationIndex;
use crate::object::{Key, Kind};
use crate::placement::Placements;
use crate::view::{IdentityView, NodeView, PodView, ServiceView, SliceView, json, quota};

#[derive(Default)]
pub struct State {
    pub cache: Cache,
    pub allocations: AllocationIndex,
    pub selections: Selections,
    pub fleet: Fleet,
    pub placements: Placements,
}

fn typed<T: DeserializeOwned>(object: Option<&Value>) -> serde_json::Result<Option<T>> {
    object.map(T::deserialize).transpose()
}

impl State {
    /// Stores one version of an object, or removes the object if it is `None`. If the version
    /// cannot be read, the last readable one stays.
    pub fn apply(
        &mut self,
        kind: Kind,
        key: &Key,
        object: Option<&Value>,
        affected: &mut Affected,
    ) -> serde_json::Result<()> {
        let Self { cache, allocations, selections, fleet, .. } = self;
        let Cache { settings, inventory, workloads, nodes, networks, conflicts } = cache;
        let (name, peering) = (&key.name, &mut fleet.speakers.peering);
        match kind {
            Kind::Class => inventory.set_class(name, typed(object)?, affected),
            Kind::Claim => {
                for ip in inventory.set_claim(key, typed(object)?, affected) {
                    allocations.follow_address(inventory, ip);
                    affected.checks.insert(ip);
                }
                allocations.follow_claim(inventory, key);
            }
            Kind::PublicIP => {
                let ip = from_object_name(name)
                    .ok_or_else(|| serde::de::Error::custom("its name is not an address's"))?;
                // The address must count as taken even if the object cannot be read.
                inventory.taken.set(ip, object.is_some());
                allocations.follow_address(inventory, ip);
                let old = inventory.set_public_ip(ip, typed(object)?, affected);
                allocations.follow_public_ip(inventory, ip, old.as_ref());
                // A rival that an earlier leader has recorded stays until a check clears it.
                let status = inventory.public_ips.get(&ip).and_then(|new| new.status.as_ref());
                let recorded = status.filter(|_| old.is_none()).and_then(|s| s.rival_mac.clone());
                conflicts.rivals.extend(recorded.map(|mac| (ip, mac)));
            }
            Kind::Service => workloads.set_service(
                key,
                typed(object)?.map(ServiceView::new),
                inventory,
                affected,
            ),
            Kind::Slice => workloads.set_slice(key, object.and_then(SliceView::read), affected),
            Kind::Pod => {
                fleet.new_nodes.note_agent_pod(settings, key, object, affected);
                if workloads.set_pod(key, object.and_then(PodView::read), affected) {
                    selections.follow_pod(workloads, key, affected);
                }
            }
            Kind::Identity => {
                if workloads.set_identity(key, typed(object)?.map(IdentityView::new), affected) {
                    selections.follow_identity(workloads, key, affected);
                    for other in workloads.share_destinations(&key.namespace) {
                        affected.pods.extend(selections.pods_by_selector.get(&other).cloned());
                        affected.identities.insert(other);
                    }
                }
            }
            Kind::Peer => peering.set_peer(name, typed(object)?, affected),
            Kind::Secret => {
                let password = object.and_then(peering::password);
                affected.peerings |= changes(&mut peering.passwords, name, password);
            }
            Kind::ServiceCidr => {
                let cidrs = object.map(|object| json::networks(&object["spec"]["cidrs"]));
                networks.set_service_cidr(name, cidrs, affected);
            }
            Kind::PublicIPNode => nodes.set_stored(name, typed(object)?, affected),
            Kind::Node => {
                fleet.new_nodes.set_taints(name, object.map(Taints::read), affected);
                nodes.set_node(name, object.map(NodeView::read), affected);
            }
            Kind::Namespace => {
                if changes(&mut inventory.namespaces, name, object.map(json::labels)) {
                    touch_namespace(workloads, name, affected);
                }
            }
            Kind::Quota => {
                if changes(&mut allocations.quotas, key, object.and_then(quota::claim_quota)) {
                    touch_namespace(workloads, &key.namespace, affected);
                }
            }
            Kind::Event => {}
        }
        Ok(())
    }

    /// Stores what the agent of `node` has reported.
    pub fn hear(&mut self, node: &String, event: AgentEvent, affected: &mut Affected) {
        let Self { cache, fleet, placements, .. } = self;
        match event {
            AgentEvent::Links(links) => cache.nodes.report_links(node, Some(links), affected),
            AgentEvent::Incarnation(incarnation) => {
                cache.nodes.raise_incarnation(node, incarnation, affected)
            }
            AgentEvent::PodRanges(ranges) => {
                cache.networks.report_pod_ranges(node, ranges, affected)
            }
            AgentEvent::Sessions(sessions) => {
                let changed = fleet.speakers.hear(node, sessions);
                affected.peers.extend(changed.peers);
                if changed.affects_routes {
                    let classes = fleet.speakers.policies.keys();
                    affected
                        .plans
                        .extend(classes.flat_map(|c| cache.inventory.addresses_by_class.get(c)));
                }
            }
            AgentEvent::State(state) => {
                fleet.set_state(node, state);
                affected.nodes.insert(node.clone());
            }
            AgentEvent::Unheard(nodes) => affected.elections |= fleet.set_unheard(node, nodes),
            AgentEvent::Checked { oldest_pending, rivals } => {
                for (ip, mac) in fleet.set_checked(node, oldest_pending, rivals) {
                    cache.add_rival(node, ip, mac, affected);
                }
            }
            AgentEvent::Acked { revision, problems, taken_over } => {
                affected.checks.extend(cache.conflicts.asked_of(node));
                affected.plans.extend(fleet.ack(node, revision, problems));
                affected.plans.extend(placements.waiting.get(node));
                let lost = taken_over
                    .into_iter()
                    .filter_map(|ip| placements.lost_before(ip, node, revision));
                for (lost, incarnation) in lost.flatten() {
                    cache.nodes.raise_incarnation(&lost, incarnation, affected);
                }
            }
            AgentEvent::PortDemand { ip, blocks } => {
                placements.set_demand(ip, node, blocks);
                affected.plans.insert(ip);
            }
            AgentEvent::Joined => {
                fleet.join(node);
                affected.nodes.insert(node.clone());
                affected.elections = true;
            }
            AgentEvent::Left => {
                fleet.leave(node);
                affected.nodes.insert(node.clone());
                affected.elections = true;
            }
        }
    }

    /// Ends a batch of changes: rebuilds what depends on many objects, and widens `affected` to
    /// everything that depends on what is in it.
    pub fn settle(&mut self, affected: &mut Affected) {
        let Self { cache, allocations, fleet, placements, .. } = self;
        cache.refresh(affected);
        fleet.new_nodes.refresh(cache, affected);
        if affected.class_specs || affected.elections {
            affected.peerings = true;
            affected.checks.extend(cache.conflicts.checks.keys());
            placements.refresh_candidates(cache);
        }
        if mem::take(&mut affected.class_specs) {
            affected.services.extend(cache.workloads.services_by_claim.all().cloned());
        }
        if mem::take(&mut affected.elections) {
            affected.plans.extend(cache.inventory.public_ips.keys());
        }
        for claim in &affected.claims {
            affected.addresses.extend(cache.inventory.addresses_by_claim.get(claim));
            affected.services.extend(cache.workloads.services_by_claim.get(claim).cloned());
        }
        if mem::take(&mut affected.waiting_claims) {
            affected.claims.extend(allocations.unbound.iter().cloned());
        }
    }

    /// Drops what was reported of `node`, once its Node is deleted and its agent has disconnected.
    pub fn forget_if_gone(&mut self, node: &String, affected: &mut Affected) {
        if !self.cache.nodes.objects.contains_key(node) && !self.fleet.is_connected(node) {
            self.fleet.forget(node);
            self.cache.nodes.forget(node);
            self.cache.networks.report_pod_ranges(node, Vec::new(), affected);
        }
    }
}

/// Notes that a namespace's labels or quota changed, so that it may be allowed other claims.
fn touch_namespace(workloads: &Workloads, namespace: &str, affected: &mut Affected) {
    affected.waiting_claims = true;
    affected.services.extend(workloads.services_by_claim.range(Key::all_in(namespace)).cloned());
}
