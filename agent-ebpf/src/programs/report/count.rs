//! Counters, and the debug log.

use aya_ebpf::EbpfContext;
use aya_log_ebpf::debug;
use lodestone_ebpf::{DropReason, Traffic};

use crate::maps::{DROPS, SHARED_TRAFFIC, TRAFFIC, borrow_mut};
use crate::packet::{Frame, Packet};

/// Adds to the counters of the packet's address.
#[inline(always)]
fn add(packet: &Packet, amounts: impl Fn(&mut Traffic, fn(&mut u64, u32))) {
    // SAFETY: only this function borrows these values, and only until it returns.
    if let Some(own) = unsafe { borrow_mut(TRAFFIC.get_ptr_mut(packet.counters)) } {
        return amounts(own, |count, amount| *count += u64::from(amount));
    }
    // SAFETY: as above.
    if let Some(shared) = unsafe { borrow_mut(SHARED_TRAFFIC.get_ptr_mut(packet.counters)) } {
        amounts(shared, add_atomically);
    }
}

#[inline(always)]
fn add_atomically(count: &mut u64, amount: u32) {
    let (count, amount) = (core::ptr::from_mut(count), u64::from(amount));
    // SAFETY: it writes only to `count`. `core` has no atomic addition for this target.
    unsafe { core::arch::asm!("lock *(u64 *)({} + 0) += {}", in(reg) count, in(reg) amount) };
}

#[inline(always)]
pub fn steered<F: Frame>(frame: F, packet: &Packet) {
    add(packet, |traffic, add| add(&mut traffic.steered_packets, frame.segments()));
}

#[inline(always)]
pub fn delivered<F: Frame>(frame: F, packet: &Packet) {
    add(packet, |traffic, add| {
        add(&mut traffic.in_packets, frame.segments());
        add(&mut traffic.in_bytes, packet.length);
    });
}

#[inline(always)]
pub fn sent<F: Frame>(frame: F, packet: &Packet) {
    add(packet, |traffic, add| {
        add(&mut traffic.out_packets, frame.segments());
        add(&mut traffic.out_bytes, packet.length);
    });
}

/// With debug logging off, the verifier removes the log call as dead code.
#[inline(never)]
pub fn dropped<C: EbpfContext>(ctx: &C, packet: &Packet, reason: DropReason) {
    // SAFETY: only this function borrows the value.
    if let Some(count) = unsafe { borrow_mut(DROPS.get_ptr_mut(reason as u32)) } {
        *count += 1;
    }
    add(packet, |traffic, add| add(&mut traffic.dropped_packets, 1));
    let tuple = &packet.tuple;
    debug!(
        ctx,
        "dropped protocol {} from [{:i}]:{} to [{:i}]:{}, reason {}",
        tuple.protocol.0,
        tuple.src.octets(),
        tuple.src_port.number(),
        tuple.dst.octets(),
        tuple.dst_port.number(),
        reason as u8
    );
}
