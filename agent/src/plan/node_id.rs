//! Fixed-size identifiers for names, as the maps and probes carry them.

use lodestone_ebpf::mix;

/// The [`digest`] of a node's name, which is the same on every node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(pub u64);

impl NodeId {
    pub fn of(name: &str) -> Self {
        Self(digest(name))
    }
}

/// The hash that represents a name in the maps. It is never zero, which marks a free slot.
pub fn digest(name: &str) -> u64 {
    name.bytes().fold(1, |hash, byte| mix(hash, byte.into())) | 1
}
