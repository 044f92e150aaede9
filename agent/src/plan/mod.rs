//! Decisions: from the desired state and the host to what the maps should hold. No I/O.

pub mod address;
pub mod buckets;
pub mod links;
pub mod pod_ranges;
pub mod pods;
pub mod ports;
pub mod slots;
pub mod way_out;

use std::collections::BTreeMap;

use lodestone_ebpf::{Mac, NodeSlot, mix};

use self::buckets::NodeId;
use crate::desired::Desired;
use crate::host::Host;

/// Stands for a name in the maps. Never zero, which marks a free slot.
pub fn digest(name: &str) -> u64 {
    name.bytes().fold(1, |hash, byte| mix(hash, byte.into())) | 1
}

/// A pod's network on this node.
#[derive(Clone, Debug, PartialEq)]
pub struct Sandbox {
    pub pod: lodestone_cni::Attachment,
    /// Whether its link has another's TC program.
    pub has_other_programs: bool,
    /// The link on which the kernel routes its packets: its own, their bridge, or 0 if unknown.
    pub routed_on: u32,
}

/// By the index of the pod's link.
pub type Sandboxes = BTreeMap<u32, Sandbox>;

/// What this node knows of the lives of all; see [`lodestone_failover::succession`].
pub type Incarnations = BTreeMap<NodeId, u64>;

/// All that plans are made from.
pub struct World<'a> {
    pub node: &'a str,
    pub desired: &'a Desired,
    /// Only the links that have our programs.
    pub hooked: &'a Host,
    pub sandboxes: &'a Sandboxes,
    pub incarnations: &'a Incarnations,
    /// The nodes that the controller lists.
    pub slots: &'a BTreeMap<NodeId, NodeSlot>,
    /// The router that any node has seen on each link's segment.
    pub routers: &'a BTreeMap<u32, Mac>,
}

impl World<'_> {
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
