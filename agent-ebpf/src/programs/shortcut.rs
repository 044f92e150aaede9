//! `fastPath`: a flow that the CNI admits in both directions skips the kernel's stack.
//!
//! ```text
//! tc_ingress ─ inward ──▶ stack ─▶ admit_inward ─ tc_to_pod
//!                └──── shortcut ──────────────────▶
//! ```
//!
//! The other direction is alike, from `tc_from_pod` to `tc_egress`. Only the stack is skipped: each
//! packet is translated, checked and counted as ever. One a second goes the long way, and unless
//! it arrives, so do all that follow.

use aya_ebpf::bindings::BPF_NOEXIST;
use lodestone_ebpf::{OffloadPath, OffloadedFlow, Protocol, Tick, Tuple};

use crate::frame::{Frame, Mark, Skb};
use crate::maps::{SHORTCUTS, THIS_NODE, UNOPENED, entry, local_pod, public};
use crate::packet::{Macs, Packet};
use crate::parse::{self, Network};
use crate::{flows, ports, rewrite};

/// One packet in so many starts a shortcut, so that few short flows pay for one.
const SAMPLING: u32 = 8;
/// Conntrack takes a reset for invalid once the sequence is 2³¹ past the last that it has seen.
const UNSEEN_BYTES: u32 = 1 << 30;

// SAFETY: it is all numbers.
static UNKNOWN: OffloadedFlow = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn are_in_use() -> bool {
    THIS_NODE.get(0).is_some_and(|this| this.has_fast_path != 0)
}

/// For a packet that is about to enter the stack from an uplink. Returns the pod's link.
#[inline(never)]
pub fn inward(skb: Skb, packet: &mut Packet) -> Option<u32> {
    let shortcut = find_inward(skb, packet)?;
    let is_expected = shortcut.inbound.entrance == skb.link() && skb.is_for_this_host();
    (is_expected && is_passable(skb, packet, shortcut, true)).then_some(())?;
    skb.set_mark(Mark::Finished);
    forward(skb, packet, &shortcut.inbound)
}

/// For a packet from a pod, whose addresses have been read. Returns the uplink.
#[inline(always)]
pub fn outward(skb: Skb, packet: &mut Packet) -> Option<u32> {
    parse::plain_transport(skb, packet)?;
    packet.shortcut = packet.tuple;
    let shortcut = entry(SHORTCUTS.get_ptr_mut(&packet.shortcut))?;
    (shortcut.inbound.exit == skb.link() && is_passable(skb, packet, shortcut, false))
        .then_some(())?;
    let exit = forward(skb, packet, &shortcut.outbound)?;
    skb.set_mark(Mark::Shortcut);
    Some(exit)
}

#[inline(always)]
fn find_inward(skb: Skb, packet: &mut Packet) -> Option<&'static mut OffloadedFlow> {
    (parse::addresses(skb, packet) == Network::Ip).then_some(())?;
    parse::plain_transport(skb, packet)?;
    packet.shortcut = packet.tuple.reversed();
    entry(SHORTCUTS.get_ptr_mut(&packet.shortcut))
}

#[inline(always)]
fn is_passable(skb: Skb, packet: &Packet, shortcut: &mut OffloadedFlow, is_inward: bool) -> bool {
    // Conntrack must see a connection open and close.
    if packet.tcp.synchronizes() || packet.tcp.ends() {
        end(&packet.shortcut);
        return false;
    }
    let way = if is_inward { &shortcut.inbound } else { &shortcut.outbound };
    if shortcut.is_open == 0 || flows::nanoseconds() >= way.until {
        return false;
    }
    let distance = packet.sequence.wrapping_sub(way.sequence).wrapping_add(UNSEEN_BYTES);
    if packet.tuple.protocol == Protocol::TCP && distance > 2 * UNSEEN_BYTES {
        (shortcut.is_open, shortcut.asked) = (0, Tick(0));
        return false;
    }
    packet.ttl > 1 && parse::size_on_the_wire(skb, packet) <= way.largest
}

#[inline(always)]
fn forward(skb: Skb, packet: &Packet, way: &OffloadPath) -> Option<u32> {
    rewrite::ttl(skb, packet, packet.ttl - 1)?;
    rewrite::macs(skb, way.src, way.dst).map(|()| way.exit)
}

#[inline(always)]
pub fn end(key: &Tuple) {
    let _ = SHORTCUTS.remove(key);
}

/// The stack has brought this packet to a pod's link.
#[inline(never)]
pub fn admit_inward(skb: Skb, packet: &mut Packet) -> Option<()> {
    let shortcut = find_inward(skb, packet)?;
    // A bridge floods a frame to other pods too.
    (local_pod(&packet.tuple.dst)?.link == skb.link()).then_some(())?;
    renew(skb, packet, &mut shortcut.inbound, shortcut.is_open != 0)?;
    open(&packet.shortcut, shortcut);
    Some(())
}

/// The stack has brought this packet from a pod to an uplink, where it has just been translated.
#[inline(never)]
pub fn admit_outward(skb: Skb, packet: &Packet) -> Option<()> {
    let key = &packet.tuple;
    let is_plain = parse::is_plain(skb, packet) && !packet.tcp.synchronizes() && !packet.tcp.ends();
    (is_plain && skb.came_from() != 0).then_some(())?;
    let known = entry(SHORTCUTS.get_ptr_mut(key));
    if known.is_none() && !ports::random().is_multiple_of(SAMPLING) {
        return None;
    }
    if public(&packet.to.src)?.has_fast_path == 0 {
        return known.map(|_| end(key));
    }
    let shortcut = known.or_else(|| {
        // The flow stays on the long way if there is no room. The agent reports that.
        SHORTCUTS.insert(key, &UNKNOWN, BPF_NOEXIST.into()).ok()?;
        entry(SHORTCUTS.get_ptr_mut(key))
    })?;
    renew(skb, packet, &mut shortcut.outbound, shortcut.is_open != 0)?;
    open(key, shortcut);
    Some(())
}

#[inline(always)]
fn renew(skb: Skb, packet: &Packet, way: &mut OffloadPath, is_open: bool) -> Option<()> {
    let (Macs { dst, src }, now) = (skb.load(0)?, flows::nanoseconds());
    (way.entrance, way.exit, way.src, way.dst) = (skb.came_from(), skb.link(), src, dst);
    if !is_open {
        way.sequence = packet.sequence;
    }
    if now >= way.until {
        (way.largest, way.until) = (0, now + OffloadedFlow::VALID_NANOSECONDS);
    }
    way.largest = way.largest.max(parse::size_on_the_wire(skb, packet));
    Some(())
}

#[inline(always)]
fn open(key: &Tuple, shortcut: &mut OffloadedFlow) {
    if shortcut.is_open != 0 || shortcut.inbound.until == 0 || shortcut.outbound.until == 0 {
        return;
    }
    if key.protocol == Protocol::UDP {
        shortcut.is_open = 1;
        return;
    }
    let now = flows::now();
    if shortcut.asked != now {
        shortcut.asked = now;
        // If the ring is full, the next tick asks again.
        let _ = UNOPENED.output::<Tuple>(key, 0);
    }
}
