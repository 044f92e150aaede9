//! Where the load balancer sends a packet.

use lodestone_ebpf::DropReason;

use crate::packet::Verdict;

/// Like a [`Verdict`], it is one byte, and its data is in the [`Packet`](crate::packet::Packet).
#[derive(Clone, Copy, PartialEq)]
pub enum Decision {
    /// To `target_node`, with the TTL `steered_ttl`.
    Steer,
    /// To a pod on this node, with the tuple `to`. It enters the stack by `target_link`.
    Deliver,
    /// Nothing is left to do but this.
    Done(Verdict),
}

impl Decision {
    #[inline(always)]
    pub const fn drop(reason: DropReason) -> Self {
        Self::Done(Verdict::Drop(reason))
    }

    /// `Deliver`, unless the translation has failed.
    #[inline(always)]
    pub fn deliver(translation: Result<(), DropReason>) -> Self {
        translation.map_or_else(Self::drop, |()| Self::Deliver)
    }

    /// This decision, or a drop if the frame could not be written.
    #[inline(always)]
    pub fn if_written(self, written: Option<()>) -> Self {
        if written.is_some() { self } else { Self::drop(DropReason::NoMemory) }
    }
}
