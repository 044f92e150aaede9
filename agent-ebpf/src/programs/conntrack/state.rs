//! The state machine of a flow: opening, established, closed.
//!
//! A packet can be forged by anyone who knows the flow's addresses and ports. So a flow changes state
//! only on TCP numbers that the other side has used, or has acknowledged.

use lodestone_ebpf::{Ending, Flow, FlowState, Protocol};

use super::table::{self, FlowEntry};
use crate::packet::{Packet, PacketKind};
use crate::{kernel, verifier};

/// How far a number may be from the expected one, as packets in flight have moved it on.
const WINDOW: u32 = 1 << 16;

/// Updates the packet's entry, which may then move to another table.
#[inline(always)]
pub fn update(packet: &Packet, mut flow: FlowEntry) {
    if packet.kind == PacketKind::IcmpError {
        return;
    }
    let is_steady = flow.state == FlowState::ESTABLISHED && flow.ending == Ending::NONE;
    if is_steady && !packet.tcp.ends() {
        refresh(packet, &mut flow);
    } else {
        verifier::expose(packet);
        // SAFETY: the packet is exposed, and `flow`, the only entry in use, ends here.
        unsafe { follow_state(flow.is_a_copy().into()) };
    }
}

/// The slow part of [`update`]. It is exported, so that the verifier checks it once, and so it takes
/// and returns only a number.
///
/// # Safety
/// The caller must have exposed the packet, and have finished with its [`FlowEntry`].
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn follow_state(is_a_copy: u32) -> u32 {
    // SAFETY: the caller vouches for it.
    let Some(packet) = (unsafe { Packet::exposed() }) else { return 0 };
    // SAFETY: the caller vouches for it.
    let Some(flow) = (unsafe { table::find_again(&packet.tuple, is_a_copy != 0) }) else {
        return 0;
    };
    match flow.state {
        FlowState::ESTABLISHED | FlowState::EVICTABLE => while_open(packet, flow),
        _ if flow.role.is_original() => original_while_opening(packet, flow),
        _ => reply_while_opening(packet, flow),
    }
    1
}

#[inline(always)]
fn refresh(packet: &Packet, flow: &mut Flow) {
    flow.seen = kernel::now();
    if packet.tcp.acknowledges() {
        flow.expected = packet.acknowledged;
    }
}

#[inline(always)]
fn reply_while_opening(packet: &Packet, reply: &mut Flow) {
    if packet.tcp.ends() {
        let original_key = reply.to.reversed();
        // SAFETY: no other look-up follows.
        if let Some(original) = unsafe { table::find_reverse(&packet.tuple, &original_key) } {
            table::close(&original_key, original);
        }
        return table::close(&packet.tuple, reply);
    }
    let before = (reply.seen, reply.state, reply.expected);
    reply.seen = kernel::now();
    // A handshake that goes on shows that the reset before it was forged.
    if reply.state != FlowState::CLOSED || packet.tcp.synchronizes() {
        reply.state = FlowState::REPLIED;
    }
    if packet.tcp.acknowledges() {
        reply.expected = packet.sequence;
    }
    if before != (reply.seen, reply.state, reply.expected) {
        table::save(&packet.tuple, reply);
    }
}

/// Establishes the flow once the originator has shown that it got a reply.
#[inline(always)]
fn original_while_opening(packet: &Packet, original: &mut Flow) {
    let (key, reply_key) = (&packet.tuple, original.to.reversed());
    let is_a_new_tick = core::mem::replace(&mut original.seen, kernel::now()) != original.seen;
    let is_proven = |reply: &&mut Flow| {
        let distance = packet.acknowledged.wrapping_sub(reply.expected).wrapping_add(WINDOW);
        reply.state == FlowState::REPLIED
            && (key.protocol != Protocol::TCP
                || packet.tcp.only_acknowledges() && distance <= 2 * WINDOW)
    };
    // SAFETY: no other look-up follows.
    if let Some(reply) = unsafe { table::find_reverse(key, &reply_key) }.filter(is_proven) {
        (original.expected, reply.expected) = (packet.acknowledged, packet.sequence);
        if !table::establish(key, original, &reply_key, reply) {
            table::save(&reply_key, reply);
            table::save(key, original);
        }
    } else if is_a_new_tick {
        table::save(key, original);
    }
}

/// For a flow that is ending, or that waits for room among the established ones.
#[inline(always)]
fn while_open(packet: &Packet, flow: &mut Flow) {
    let (key, reverse_key) = (&packet.tuple, flow.to.reversed());
    // SAFETY: no other look-up follows.
    let Some(reverse) = (unsafe { table::find_reverse(key, &reverse_key) }) else { return };
    let before = (reverse.state, reverse.ending, reverse.fin);
    let has_ended = match packet.tcp.resets() {
        true => follow_reset(packet, flow, reverse),
        false => follow_fins(packet, flow, reverse),
    };
    if has_ended {
        table::close(&reverse_key, reverse);
        return table::close(key, flow);
    }
    if flow.state != FlowState::EVICTABLE {
        return;
    }
    let may_move = flow.role.is_original() && reverse.state != FlowState::ESTABLISHED;
    if may_move && table::establish(key, flow, &reverse_key, reverse) {
        return;
    }
    if before != (reverse.state, reverse.ending, reverse.fin) {
        table::save(&reverse_key, reverse);
    }
    table::save(key, flow);
}

/// Returns whether the connection is over. Its other end takes only a reset with exactly the next
/// sequence number, and answers one that is near it with an acknowledgement (RFC 5961).
#[inline(always)]
fn follow_reset(packet: &Packet, flow: &mut Flow, reverse: &mut Flow) -> bool {
    let is_tcp = packet.tuple.protocol == Protocol::TCP;
    let ahead = packet.sequence.wrapping_sub(reverse.expected);
    if !is_tcp || ahead <= WINDOW {
        (flow.seen, flow.ending, reverse.ending) = (kernel::now(), Ending::RESET, Ending::RESET);
    }
    is_tcp && ahead == 0
}

/// Returns whether each side has acknowledged the other's FIN.
#[inline(always)]
fn follow_fins(packet: &Packet, flow: &mut Flow, reverse: &mut Flow) -> bool {
    refresh(packet, flow);
    // Traffic after a reset shows that it was refused. A SYN starts a new connection on these ports.
    if flow.ending == Ending::RESET || packet.tcp.synchronizes() {
        (flow.ending, reverse.ending) = (Ending::NONE, Ending::NONE);
    }
    let is_for_the_fin = packet.tcp.acknowledges() && packet.acknowledged as u16 == flow.fin;
    if flow.ending == Ending::FIN_SEEN && is_for_the_fin {
        flow.ending = Ending::FIN_ACKNOWLEDGED;
    }
    if packet.tcp.finishes() && reverse.ending != Ending::FIN_ACKNOWLEDGED {
        (reverse.ending, reverse.fin) = (Ending::FIN_SEEN, packet.past_its_fin() as u16);
    }
    (flow.ending, reverse.ending) == (Ending::FIN_ACKNOWLEDGED, Ending::FIN_ACKNOWLEDGED)
}
