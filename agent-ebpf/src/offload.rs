//! Flow offload (`fastPath`): how the kernel's stack last forwarded a flow, so that the programs
//! can do it instead.

use bytemuck::{Pod, Zeroable};

use crate::{Mac, Tick};

/// Keyed by the tuple of the pod's packets, before translation.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct OffloadedFlow {
    pub inbound: OffloadPath,
    pub outbound: OffloadPath,
    /// When the agent was last asked to set `is_open`.
    pub asked: Tick,
    /// Non-zero once both paths are known and, for TCP, conntrack tolerates gaps in the sequence.
    pub is_open: u16,
    pub padding: u16,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct OffloadPath {
    /// After this time in nanoseconds, a packet must pass the stack again. 0 if none has yet.
    pub until: u64,
    /// The links that the packet came in on and left by, and the MACs that it left with.
    pub entrance: u32,
    pub exit: u32,
    pub src: Mac,
    pub dst: Mac,
    /// The size of the largest packet that passed, which stands in for every MTU on the way.
    pub largest: u32,
    /// The last TCP sequence number that conntrack is known to have seen.
    pub sequence: u32,
    pub padding: u32,
}

impl OffloadedFlow {
    /// How long the stack's verdict on one packet counts for those that follow.
    pub const VALID_NANOSECONDS: u64 = 1_000_000_000;
}
