//! What a hook is to do with a packet.

use lodestone_ebpf::DropReason;

/// The verifier lets a function that it checks by itself return only a number. So a verdict is one
/// byte, and its link and gateway are in the [`Packet`](super::Packet).
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// Let the packet go on its way, changed or not.
    Pass,
    /// Send it out of `target_link`, with the Ethernet header that it has.
    Send,
    /// Send it out of `target_link`, to `gateway`.
    SendByGateway,
    /// Give it to the node's stack, as if it had come in on `target_link`.
    Enter,
    /// Send it back the way it came: to the wire from ingress, or into the node from egress.
    Reflect,
    /// It was a message for the programs, and ends here.
    Consume,
    Drop(DropReason),
}

impl Verdict {
    /// This verdict, or a drop if the frame could not be written.
    #[inline(always)]
    pub fn if_written(self, written: Option<()>) -> Self {
        if written.is_some() { self } else { Self::Drop(DropReason::NoMemory) }
    }
}
