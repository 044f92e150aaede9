//! Flow offload (`fastPath`): a flow that the CNI admits in both directions skips the kernel's stack.
//!
//! ```text
//! tc_ingress ─┬─▶ stack ─▶ tc_to_pod: learn_inbound ─▶ pod
//!             └─── forward_inbound ──────────────────▶ pod
//! ```
//!
//! The other direction is alike, from `tc_from_pod` to `tc_egress`. Only the stack is skipped: each
//! packet is still translated, checked and counted. One packet a second goes through the stack. If
//! the CNI drops it, the offload lapses, and the CNI sees every packet again.

use aya_ebpf::bindings::BPF_NOEXIST;
use lodestone_ebpf::{OffloadPath, OffloadedFlow, Protocol, Tick, Tuple};

use crate::kernel;
use crate::maps::{OFFLOAD_REQUESTS, OFFLOADS, borrow_mut, local_pod, public, this_node};
use crate::packet::parse::{self, Network};
use crate::packet::{Frame, Macs, Mark, Packet, Skb, rewrite};

/// One packet in this many starts an offload, so that few short flows pay for one.
const SAMPLING: u32 = 8;
/// Conntrack takes a reset for invalid once the sequence is 2³¹ past the last that it has seen.
const MAX_UNSEEN_BYTES: u32 = 1 << 30;

// SAFETY: it is all numbers.
static EMPTY: OffloadedFlow = unsafe { core::mem::zeroed() };

#[inline(always)]
pub fn is_in_use() -> bool {
    this_node().is_some_and(|this| this.has_fast_path != 0)
}

/// Forwards a packet that would enter the stack from an uplink. Returns the pod's link.
#[inline(never)]
pub fn forward_inbound(skb: Skb, packet: &mut Packet) -> Option<u32> {
    parse_inbound_key(skb, packet)?;
    // SAFETY: a flow is borrowed only by this module's public functions, and none calls another.
    let flow = unsafe { find(&packet.offload_key) }?;
    let is_expected = flow.inbound.entrance == skb.link() && skb.is_for_this_host();
    (is_expected && may_skip_the_stack(skb, packet, flow, true)).then_some(())?;
    skb.set_mark(Mark::Finished);
    forward(skb, packet, &flow.inbound)
}

/// Forwards a packet from a pod, whose addresses have been parsed. Returns the uplink.
#[inline(always)]
pub fn forward_outbound(skb: Skb, packet: &mut Packet) -> Option<u32> {
    parse::plain_transport(skb, packet)?;
    packet.offload_key = packet.tuple;
    // SAFETY: as in `forward_inbound`.
    let flow = unsafe { find(&packet.offload_key) }?;
    (flow.inbound.exit == skb.link() && may_skip_the_stack(skb, packet, flow, false))
        .then_some(())?;
    let exit = forward(skb, packet, &flow.outbound)?;
    skb.set_mark(Mark::Offloaded);
    Some(exit)
}

#[inline(always)]
fn parse_inbound_key(skb: Skb, packet: &mut Packet) -> Option<()> {
    (parse::addresses(skb, packet) == Network::Ip).then_some(())?;
    parse::plain_transport(skb, packet)?;
    packet.offload_key = packet.tuple.reversed();
    Some(())
}

/// # Safety
/// No earlier result may be in use.
#[inline(always)]
unsafe fn find<'a>(key: &Tuple) -> Option<&'a mut OffloadedFlow> {
    // SAFETY: the caller vouches for it.
    unsafe { borrow_mut(OFFLOADS.get_ptr_mut(key)) }
}

#[inline(always)]
fn may_skip_the_stack(
    skb: Skb,
    packet: &Packet,
    flow: &mut OffloadedFlow,
    is_inbound: bool,
) -> bool {
    // Conntrack must see a connection open and close.
    if packet.tcp.synchronizes() || packet.tcp.ends() {
        end(&packet.offload_key);
        return false;
    }
    let path = if is_inbound { &flow.inbound } else { &flow.outbound };
    if flow.is_open == 0 || kernel::nanoseconds() >= path.until {
        return false;
    }
    let distance = packet.sequence.wrapping_sub(path.sequence).wrapping_add(MAX_UNSEEN_BYTES);
    if packet.tuple.protocol == Protocol::TCP && distance > 2 * MAX_UNSEEN_BYTES {
        (flow.is_open, flow.asked) = (0, Tick(0));
        return false;
    }
    packet.ttl > 1 && parse::size_on_the_wire(skb, packet) <= path.largest
}

#[inline(always)]
fn forward(skb: Skb, packet: &Packet, path: &OffloadPath) -> Option<u32> {
    rewrite::ttl(skb, packet, packet.ttl - 1)?;
    rewrite::macs(skb, path.src, path.dst).map(|()| path.exit)
}

#[inline(always)]
pub fn end(key: &Tuple) {
    let _ = OFFLOADS.remove(key);
}

/// Records how the stack has forwarded this packet to a pod's link.
#[inline(never)]
pub fn learn_inbound(skb: Skb, packet: &mut Packet) -> Option<()> {
    parse_inbound_key(skb, packet)?;
    // SAFETY: as in `forward_inbound`.
    let flow = unsafe { find(&packet.offload_key) }?;
    // A bridge floods a frame to other pods too.
    (local_pod(&packet.tuple.dst)?.link == skb.link()).then_some(())?;
    renew(skb, packet, &mut flow.inbound, flow.is_open != 0)?;
    open(&packet.offload_key, flow);
    Some(())
}

/// Records how the stack has forwarded this packet from a pod. It has just been translated.
#[inline(never)]
pub fn learn_outbound(skb: Skb, packet: &Packet) -> Option<()> {
    let key = &packet.tuple;
    let is_plain = parse::is_plain(skb, packet) && !packet.tcp.synchronizes() && !packet.tcp.ends();
    (is_plain && skb.came_from() != 0).then_some(())?;
    // SAFETY: as in `forward_inbound`.
    let known = unsafe { find(key) };
    if known.is_none() && !kernel::random().is_multiple_of(SAMPLING) {
        return None;
    }
    if public(&packet.to.src)?.has_fast_path == 0 {
        return known.map(|_| end(key));
    }
    let flow = known.or_else(|| {
        // If there is no room, the flow stays on the stack. The agent reports that.
        OFFLOADS.insert(key, &EMPTY, BPF_NOEXIST.into()).ok()?;
        // SAFETY: the first look-up found nothing.
        unsafe { find(key) }
    })?;
    renew(skb, packet, &mut flow.outbound, flow.is_open != 0)?;
    open(key, flow);
    Some(())
}

#[inline(always)]
fn renew(skb: Skb, packet: &Packet, path: &mut OffloadPath, is_open: bool) -> Option<()> {
    let (Macs { dst, src }, now) = (skb.load(0)?, kernel::nanoseconds());
    (path.entrance, path.exit, path.src, path.dst) = (skb.came_from(), skb.link(), src, dst);
    if !is_open {
        path.sequence = packet.sequence;
    }
    if now >= path.until {
        (path.largest, path.until) = (0, now + OffloadedFlow::VALID_NANOSECONDS);
    }
    path.largest = path.largest.max(parse::size_on_the_wire(skb, packet));
    Some(())
}

/// Opens the offload once both paths are known. For TCP, the agent must first make conntrack
/// tolerate the gaps.
#[inline(always)]
fn open(key: &Tuple, flow: &mut OffloadedFlow) {
    if flow.is_open != 0 || flow.inbound.until == 0 || flow.outbound.until == 0 {
        return;
    }
    if key.protocol == Protocol::UDP {
        flow.is_open = 1;
        return;
    }
    let now = kernel::now();
    if flow.asked != now {
        flow.asked = now;
        // If the ring is full, the next tick asks again.
        let _ = OFFLOAD_REQUESTS.output::<Tuple>(key, 0);
    }
}
