//! Sends a packet to the agent's slow path, which answers it with an ICMP error or tries it again.

use core::mem::offset_of;

use lodestone_ebpf::{DropReason, PUNT_ETHER_TYPE, Punt};
use network_types::eth::EthHdr;

use super::rate_limit::RateLimit;
use crate::maps::uplink;
use crate::packet::{Frame, Macs, Packet};

/// Addresses the frame to the agent's socket, if the agent can do something about `reason`. Returns
/// whether it has, in which case the frame must go up the stack.
#[inline(never)]
pub fn prepare<F: Frame>(frame: F, packet: &Packet, reason: DropReason) -> bool {
    let write = || {
        let punt = Punt { reason: reason as u16, mtu: packet.mtu, padding: 0 };
        let dst = uplink(frame.link())?.mac;
        frame.store(0, Macs { dst, src: bytemuck::must_cast(punt) })?;
        frame.store(offset_of!(EthHdr, ether_type) as u32, PUNT_ETHER_TYPE.to_be())
    };
    reason.is_punted() && RateLimit::of_punts(reason).allows() && write().is_some()
}
