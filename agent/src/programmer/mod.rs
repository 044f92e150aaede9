//! Brings the maps to the desired state, doing work only for what changed.
//!
//! ```text
//! desired ─▶ plan ─▶ tables ─▶ maps
//!                      └─▶ failures, each kept for the address, pod or node that it is about
//! ```
//!
//! No failure ends the agent or holds up anything else. Each is reported, and tried again.

mod address_write;
mod addresses;
mod nodes;
mod pods;
mod records;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use lodestone_ebpf::{Ip, Mac, NodeSlot, Tick};
use lodestone_proto::agent as wire;

pub(crate) use self::pods::PodState;
pub use self::records::Programmed;
use self::records::{AddressRecords, AddressWrite, PodRecords};
use crate::datapath::{Fill, Tables};
use crate::desired::{Changes, Desired, DesiredAddress};
use crate::host::{self, Host, Routes};
use crate::plan::NodeId;
use crate::plan::egress_route::PublicSegment;
use crate::plan::{BgpRouters, Incarnations, Sandboxes, links};

/// The state that comes from the node itself, and not from the controller.
#[derive(Clone, Default, PartialEq)]
pub struct LocalState {
    /// Only the links that have our programs.
    pub hooked: Host,
    pub with_xdp: BTreeSet<u32>,
    /// Each member of a bond that has XDP, mapped to that bond.
    pub bonds: BTreeMap<u32, u32>,
    /// Every link that exists, and every address that the node has.
    pub links: BTreeSet<u32>,
    pub own_addresses: BTreeSet<IpAddr>,
    pub routes: Arc<Routes>,
    /// The Ethernet links that are not overlays. Any other link that a route names counts as an
    /// overlay.
    pub plain_links: BTreeSet<u32>,
    pub sandboxes: Sandboxes,
    pub bgp_routers: BgpRouters,
    pub incarnations: Incarnations,
    pub isolated: bool,
}

/// Each address that was written, or `None` for one that was removed.
pub type Written = Vec<(Ip, Option<Programmed>)>;

pub struct Programmer {
    node: String,
    tables: Tables,
    desired: Desired,
    pending: Changes,
    /// The writes of large addresses, which take several turns.
    under_way: VecDeque<AddressWrite>,
    /// Until a snapshot comes, the maps hold what an earlier agent wrote, and are left alone.
    synced: bool,
    local: LocalState,
    slots: BTreeMap<NodeId, NodeSlot>,
    routers: BTreeMap<u32, Mac>,
    addresses: AddressRecords,
    /// The public segments as they were when the paths to peers were last chosen.
    segments: BTreeSet<PublicSegment>,
    peers_changed: bool,
    pods: PodRecords,
    internal_is_stale: bool,
    /// The error from writing state that all addresses share, if that has failed.
    failure: Option<String>,
}

/// Borrows the plans' inputs field by field. A method would borrow the tables too, and block
/// writes.
macro_rules! plan_inputs {
    ($self:ident) => {
        $crate::plan::PlanInputs {
            node: &$self.node,
            desired: &$self.desired,
            hooked: &$self.local.hooked,
            sandboxes: &$self.local.sandboxes,
            incarnations: &$self.local.incarnations,
            slots: &$self.slots,
            routers: &$self.routers,
            bgp_routers: &$self.local.bgp_routers,
        }
    };
}
use plan_inputs;

impl Programmer {
    pub fn new(node: String, tables: Tables) -> Self {
        Self {
            node,
            tables,
            desired: Desired::default(),
            pending: Changes::default(),
            under_way: VecDeque::new(),
            synced: false,
            local: LocalState::default(),
            slots: BTreeMap::new(),
            routers: BTreeMap::new(),
            addresses: AddressRecords::default(),
            segments: BTreeSet::new(),
            peers_changed: false,
            pods: PodRecords::default(),
            failure: None,
            internal_is_stale: true,
        }
    }

    pub fn is_synced(&self) -> bool {
        self.synced
    }

    /// Whether every accepted update is in the maps.
    pub fn is_idle(&self) -> bool {
        self.has_begun_everything()
            && self.under_way.is_empty()
            && self.segments.iter().eq(self.addresses.segments.keys())
    }

    /// Whether every changed address is written, or at least being written.
    pub fn has_begun_everything(&self) -> bool {
        self.pending.addresses.is_empty()
    }

    pub(crate) fn has_fast_path(&self) -> bool {
        self.tables.peers.this_node().has_fast_path != 0
    }

    /// Whether some packets need our TC program on the uplinks, even behind XDP.
    pub(crate) fn needs_tc(&self) -> bool {
        self.has_fast_path() || self.tables.peers.this_node().has_gateway_beside_programs != 0
    }

    pub(crate) fn tunnelled_links(&self) -> BTreeSet<u32> {
        self.tables.peers.tunnelled_links()
    }

    pub(crate) fn fill(&self) -> Vec<Fill> {
        self.tables.fill()
    }

    pub(crate) fn desired(&self) -> &Desired {
        &self.desired
    }

    /// The segments on which addresses are attracted.
    pub(crate) fn segments(&self) -> &BTreeSet<PublicSegment> {
        &self.segments
    }

    pub fn accept(&mut self, update: wire::Update) {
        self.peers_changed |= update.snapshot;
        if update.snapshot && !mem::replace(&mut self.synced, true) {
            self.pending.addresses.extend(self.tables.public_addresses());
            self.pending.nodes.insert(self.node.clone());
        }
        self.desired.apply(update, &self.node, &mut self.pending);
    }

    /// The namespaces that have become guarded, stopped being so, or have other selectors.
    pub(crate) fn take_guard_changes(&mut self) -> BTreeSet<String> {
        mem::take(&mut self.pending.guarded_namespaces)
    }

    pub(crate) fn take_check_changes(&mut self) -> BTreeSet<Ip> {
        mem::take(&mut self.pending.checks)
    }

    /// Whether the nodes, or the paths to them, have changed since the last call.
    pub(crate) fn take_peers_changed(&mut self) -> bool {
        mem::take(&mut self.peers_changed)
    }

    /// Whether a changed address needs this link hooked. With `all`, every address is considered.
    pub(crate) fn needs(&self, link: &host::HostLink, all: bool) -> bool {
        let needs = |ip: &Ip| {
            let address = self.desired.addresses.get(ip);
            address.is_some_and(|address| links::may_carry(link, (*ip).into(), address))
        };
        if all {
            self.desired.addresses.keys().any(needs)
        } else {
            self.pending.addresses.iter().any(needs)
        }
    }

    /// The write errors: `None` for the node as a whole, or the link of the pod concerned.
    pub fn failures(&self) -> impl Iterator<Item = (Option<u32>, &String)> {
        let of_pods = self.pods.failures.iter().map(|(link, why)| (Some(*link), why));
        self.failure.iter().map(|why| (None, why)).chain(of_pods)
    }

    /// Queues everything that has failed to be written again.
    pub fn retry(&mut self) {
        self.pending.addresses.extend(self.addresses.problems.keys());
        self.pods.retry();
        if self.failure.take().is_some() {
            self.pending.nodes.insert(self.node.clone());
        }
    }

    fn attempt(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = step(self) {
            let why = format!("{error:#}");
            self.failure.get_or_insert_with(|| {
                tracing::error!("{why}");
                why
            });
        }
    }

    /// Does a bounded amount of work. Call it again until [`Self::is_idle`].
    pub fn program(&mut self, local: LocalState, now: Tick) -> Written {
        let before = mem::replace(&mut self.local, local);
        self.attempt(Self::write_node);
        if before.sandboxes != self.local.sandboxes {
            self.attempt(|this| this.follow_sandboxes(before.links.is_empty()));
        }
        self.internal_is_stale |= before.own_addresses != self.local.own_addresses
            || before.routes != self.local.routes
            || before.sandboxes != self.local.sandboxes
            || !self.pending.nodes.is_empty();
        if !self.synced {
            self.attempt(Self::carry_pods_over);
            return Vec::new();
        }

        if !self.pending.route_policies.is_empty() || !self.pending.nodes.is_empty() {
            self.attempt(Self::write_aggregates);
        }
        let mut changed_nodes = mem::take(&mut self.pending.nodes);
        let segments: BTreeSet<_> = self.addresses.segments.keys().copied().collect();
        if !changed_nodes.is_empty()
            || before.hooked != self.local.hooked
            || segments != self.segments
        {
            (self.segments, self.peers_changed) = (segments, true);
            self.attempt(Self::write_peers);
        }
        if before.incarnations != self.local.incarnations {
            let incarnation =
                |incarnations: &Incarnations, name| incarnations.get(&NodeId::of(name)).copied();
            let names = self.desired.nodes.keys();
            let changed = names.filter(|name| {
                incarnation(&before.incarnations, name)
                    != incarnation(&self.local.incarnations, name)
            });
            changed_nodes.extend(changed.cloned());
        }
        // Takeovers come before all else, and do not wait for buckets.
        let mut written =
            if changed_nodes.is_empty() { Vec::new() } else { self.move_attraction() };
        self.queue_affected(&before, &changed_nodes);

        if written.is_empty() {
            written = self.write_pending(now);
        }
        self.attempt(Self::write_node);
        if self.pending.addresses.is_empty() && self.under_way.is_empty() {
            // A removed node keeps its slot until here, when no bucket refers to it any more.
            let left: Vec<_> =
                self.tables.peers.ids().filter(|id| !self.slots.contains_key(id)).collect();
            self.attempt(|this| left.into_iter().try_for_each(|id| this.tables.peers.remove(id)));
            self.attempt(Self::write_internal_networks);
            self.attempt(Self::write_pods);
            self.attempt(Self::answer_probes);
        }
        written
    }

    fn queue_affected(&mut self, before: &LocalState, changed_nodes: &BTreeSet<String>) {
        let addresses = self.desired.addresses.iter();
        if before.hooked.links != self.local.hooked.links
            || before.bgp_routers != self.local.bgp_routers
        {
            self.pending.addresses.extend(addresses.map(|(ip, _)| ip));
        } else if !changed_nodes.is_empty() {
            let is_affected = |address: &DesiredAddress| {
                let holder = address.l2.iter().map(|l2| &l2.holder);
                address.serving_nodes().chain(holder).any(|node| changed_nodes.contains(node))
            };
            self.pending
                .addresses
                .extend(addresses.filter(|(_, a)| is_affected(a)).map(|(ip, _)| ip));
        }
        let policies = mem::take(&mut self.pending.route_policies);
        if !policies.is_empty() {
            self.peers_changed = true;
            let follows = |address: &DesiredAddress| {
                address.routed.as_ref().is_some_and(|r| policies.contains(&r.policy))
            };
            self.pending.addresses.extend(
                self.desired.addresses.iter().filter(|(_, a)| follows(a)).map(|(ip, _)| ip),
            );
        }
        if !changed_nodes.is_empty() {
            self.pending.addresses.extend(&self.addresses.with_egress_route);
        }
        if before.sandboxes != self.local.sandboxes {
            self.pending.addresses.extend(&self.addresses.tied_to_pods);
        }
    }
}
