//! What each packet shows of its flow: that it is open, or that it ends.
//!
//! A packet can be forged by anyone who knows the flow's addresses and ports. So a flow changes state
//! only on TCP numbers that the other side has used, or has acknowledged.

use lodestone_ebpf::{Ending, Flow, FlowState, Protocol};

use crate::flows;
use crate::packet::{Kind, Packet};

/// How far a number may be from the expected one, as packets in flight have moved it on.
const WINDOW: u32 = 1 << 16;

/// For a packet of either direction. `flow` must not be used afterwards.
#[inline(always)]
pub fn note(packet: &Packet, flow: &mut Flow) {
    if packet.kind == Kind::Error {
        return;
    }
    let is_steady = flow.state == FlowState::ESTABLISHED && flow.ending == Ending::NONE;
    if is_steady && !packet.tcp.ends() {
        refresh(packet, flow);
    } else {
        follow_state(flows::is_a_copy(flow).into());
    }
}

/// Exported, so that the verifier checks it once. It must return a number.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn follow_state(is_a_copy: u32) -> u32 {
    let Some(packet) = Packet::again() else { return 0 };
    let Some(flow) = flows::found(&packet.tuple, is_a_copy != 0) else { return 0 };
    match flow.state {
        FlowState::ESTABLISHED | FlowState::EVICTABLE => while_open(packet, flow),
        _ if flow.role.is_original() => call_while_opening(packet, flow),
        _ => answer_while_opening(packet, flow),
    }
    1
}

#[inline(always)]
fn refresh(packet: &Packet, flow: &mut Flow) {
    flow.seen = flows::now();
    if packet.tcp.acknowledges() {
        flow.expected = packet.acknowledged;
    }
}

#[inline(always)]
fn answer_while_opening(packet: &Packet, answer: &mut Flow) {
    if packet.tcp.ends() {
        let call_key = answer.to.reversed();
        if let Some(call) = flows::find_twin(&packet.tuple, &call_key) {
            flows::close(&call_key, call);
        }
        return flows::close(&packet.tuple, answer);
    }
    let before = (answer.seen, answer.state, answer.expected);
    answer.seen = flows::now();
    // A handshake that goes on shows that the reset before it was forged.
    if answer.state != FlowState::CLOSED || packet.tcp.synchronizes() {
        answer.state = FlowState::REPLIED;
    }
    if packet.tcp.acknowledges() {
        answer.expected = packet.sequence;
    }
    if before != (answer.seen, answer.state, answer.expected) {
        flows::save(&packet.tuple, answer);
    }
}

/// Establishes the flow once the caller has shown that it got an answer.
#[inline(always)]
fn call_while_opening(packet: &Packet, call: &mut Flow) {
    let (key, answer_key) = (&packet.tuple, call.to.reversed());
    let is_news = core::mem::replace(&mut call.seen, flows::now()) != call.seen;
    let is_proven = |answer: &&mut Flow| {
        let distance = packet.acknowledged.wrapping_sub(answer.expected).wrapping_add(WINDOW);
        answer.state == FlowState::REPLIED
            && (key.protocol != Protocol::TCP
                || packet.tcp.only_acknowledges() && distance <= 2 * WINDOW)
    };
    if let Some(answer) = flows::find_twin(key, &answer_key).filter(is_proven) {
        (call.expected, answer.expected) = (packet.acknowledged, packet.sequence);
        if !flows::establish(key, call, &answer_key, answer) {
            flows::save(&answer_key, answer);
            flows::save(key, call);
        }
    } else if is_news {
        flows::save(key, call);
    }
}

/// For a flow that is ending, or that waits for room among the established ones.
#[inline(always)]
fn while_open(packet: &Packet, flow: &mut Flow) {
    let (key, twin_key) = (&packet.tuple, flow.to.reversed());
    let Some(twin) = flows::find_twin(key, &twin_key) else { return };
    let before = (twin.state, twin.ending, twin.fin);
    let has_ended = match packet.tcp.resets() {
        true => follow_reset(packet, flow, twin),
        false => follow_fins(packet, flow, twin),
    };
    if has_ended {
        flows::close(&twin_key, twin);
        return flows::close(key, flow);
    }
    if flow.state != FlowState::EVICTABLE {
        return;
    }
    let may_move = flow.role.is_original() && twin.state != FlowState::ESTABLISHED;
    if may_move && flows::establish(key, flow, &twin_key, twin) {
        return;
    }
    if before != (twin.state, twin.ending, twin.fin) {
        flows::save(&twin_key, twin);
    }
    flows::save(key, flow);
}

/// Returns whether the connection is over. Its other end takes only a reset with exactly the next
/// sequence number, and answers one that is near it with an acknowledgement (RFC 5961).
#[inline(always)]
fn follow_reset(packet: &Packet, flow: &mut Flow, twin: &mut Flow) -> bool {
    let is_tcp = packet.tuple.protocol == Protocol::TCP;
    let ahead = packet.sequence.wrapping_sub(twin.expected);
    if !is_tcp || ahead <= WINDOW {
        (flow.seen, flow.ending, twin.ending) = (flows::now(), Ending::RESET, Ending::RESET);
    }
    is_tcp && ahead == 0
}

/// Returns whether each side has acknowledged the other's FIN.
#[inline(always)]
fn follow_fins(packet: &Packet, flow: &mut Flow, twin: &mut Flow) -> bool {
    refresh(packet, flow);
    // After a handshake, it is a new connection on the old one's ports.
    if flow.ending == Ending::RESET || packet.tcp.synchronizes() {
        (flow.ending, twin.ending) = (Ending::NONE, Ending::NONE);
    }
    let is_for_the_fin = packet.tcp.acknowledges() && packet.acknowledged as u16 == flow.fin;
    if flow.ending == Ending::FIN_SEEN && is_for_the_fin {
        flow.ending = Ending::FIN_ACKNOWLEDGED;
    }
    if packet.tcp.finishes() && twin.ending != Ending::FIN_ACKNOWLEDGED {
        (twin.ending, twin.fin) = (Ending::FIN_SEEN, packet.past_its_fin() as u16);
    }
    (flow.ending, twin.ending) == (Ending::FIN_ACKNOWLEDGED, Ending::FIN_ACKNOWLEDGED)
}
