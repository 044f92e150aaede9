//! What the programs leave to the agent, at a limited rate.

use core::mem::offset_of;

use lodestone_ebpf::{DropReason, Ip, Notification, PUNT_ETHER_TYPE, Punt};
use network_types::eth::EthHdr;

use crate::flows;
use crate::frame::Frame;
use crate::maps::{BUDGETS, NOTES, entry, uplink};
use crate::packet::{Macs, Packet, Verdict};

/// For each reason, on each CPU.
const ERRANDS_PER_TICK: u32 = 1000;
const VISITORS_PER_TICK: u32 = 10;
const VISITOR_BUDGET: u32 = DropReason::SLOTS - 1;
const CIRCLES_PER_TICK: u32 = 1000;
const CIRCLE_BUDGET: u32 = DropReason::SLOTS - 2;
const UNTRANSLATED_PER_TICK: u32 = 100;
const UNTRANSLATED_BUDGET: u32 = DropReason::SLOTS - 3;

#[inline(always)]
fn spend(budget: u32, limit: u32) -> bool {
    let Some([tick, spent]) = entry(BUDGETS.get_ptr_mut(budget)) else { return false };
    let now = flows::now().0;
    *spent = if *tick == now { spent.saturating_add(1) } else { 1 };
    *tick = now;
    *spent <= limit
}

/// Ends a loop that no TTL does.
#[inline(always)]
pub fn may_circle() -> bool {
    spend(CIRCLE_BUDGET, CIRCLES_PER_TICK)
}

/// Whether the frame has been made an errand, which must now go up the stack.
#[inline(never)]
pub fn hand_over<F: Frame>(frame: F, packet: &Packet, reason: DropReason) -> bool {
    let write = || {
        let errand = Punt { reason: reason as u16, mtu: packet.mtu, padding: 0 };
        let dst = uplink(frame.link())?.mac;
        frame.store(0, Macs { dst, src: bytemuck::must_cast(errand) })?;
        frame.store(offset_of!(EthHdr, ether_type) as u32, PUNT_ETHER_TYPE.to_be())
    };
    reason.is_punted() && spend(reason as u32, ERRANDS_PER_TICK) && write().is_some()
}

#[inline(never)]
pub fn note_visitor<F: Frame>(frame: F, packet: &Packet) {
    if spend(VISITOR_BUDGET, VISITORS_PER_TICK)
        && let Some(macs) = frame.load::<Macs>(0)
    {
        let (address, from) = (packet.tuple.dst, packet.tuple.src);
        note(&Notification {
            address,
            from,
            link: frame.link(),
            mac: macs.src,
            kind: Notification::UNKNOWN_ROUTER,
            reason: 0,
        });
    }
}

#[inline(never)]
pub fn note_port_pressure(address: &Ip) {
    note(&Notification {
        address: *address,
        kind: Notification::PORT_PRESSURE,
        ..bytemuck::Zeroable::zeroed()
    });
}

/// Drops a packet that cannot wear its identity, and tells the agent which link it came in on.
#[inline(always)]
pub fn refuse_untranslated(link: u32, reason: DropReason) -> Verdict {
    note_untranslated(link, reason);
    Verdict::Drop(reason)
}

#[inline(never)]
fn note_untranslated(link: u32, reason: DropReason) {
    if spend(UNTRANSLATED_BUDGET, UNTRANSLATED_PER_TICK) {
        let (kind, reason) = (Notification::UNTRANSLATED, reason as u32);
        note(&Notification { link, kind, reason, ..bytemuck::Zeroable::zeroed() });
    }
}

#[inline(always)]
fn note(note: &Notification) {
    // If the ring is full the agent is away, and will be told again.
    let _ = NOTES.output::<Notification>(note, 0);
}
