//! The state that every plan is computed from.

use std::collections::BTreeMap;
use std::net::IpAddr;

use lodestone_ebpf::{Mac, NodeSlot};
use lodestone_failover::liveness;

use super::NodeId;
use crate::desired::Desired;
use crate::host::Host;

/// A pod's network on this node.
#[derive(Clone, Debug, PartialEq)]
pub struct Sandbox {
    pub pod: lodestone_cni::Attachment,
    /// Whether the pod's link has a TC program that is not ours.
    pub has_other_programs: bool,
    /// The link on which the kernel routes its packets: its own, their bridge, or 0 if unknown.
    pub routed_on: u32,
}

/// This node's pods, by the index of each pod's link.
pub type Sandboxes = BTreeMap<u32, Sandbox>;

/// The incarnations that this node knows; see [`lodestone_failover::succession`].
pub type Incarnations = liveness::Incarnations<NodeId>;

/// A BGP peer that is this node's neighbour.
#[derive(Clone, PartialEq)]
pub struct BgpRouter {
    pub link: u32,
    pub address: IpAddr,
    /// Its MAC, if the kernel knows it.
    pub mac: Option<Mac>,
}

/// The BGP peers that are neighbours, by name.
pub type BgpRouters = BTreeMap<String, BgpRouter>;

pub struct PlanInputs<'a> {
    pub node: &'a str,
    pub desired: &'a Desired,
    /// Only the links that have our programs.
    pub hooked: &'a Host,
    pub sandboxes: &'a Sandboxes,
    pub incarnations: &'a Incarnations,
    /// The slot of each node that the controller lists.
    pub slots: &'a BTreeMap<NodeId, NodeSlot>,
    /// The router's MAC on each link's segment, as learned by any node.
    pub routers: &'a BTreeMap<u32, Mac>,
    pub bgp_routers: &'a BgpRouters,
}

impl PlanInputs<'_> {
    pub fn incarnation_of(&self, node: &str) -> u64 {
        let listed = self.desired.nodes.get(node).map_or(0, |node| node.incarnation);
        self.incarnations
            .get(&NodeId::of(node))
            .map_or(listed, |incarnation| listed.max(*incarnation))
    }

    pub fn slot_of(&self, node: &str) -> Option<NodeSlot> {
        self.slots.get(&NodeId::of(node)).copied()
    }
}
