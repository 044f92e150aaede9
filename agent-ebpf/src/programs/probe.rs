//! Answers another node's question whether this one is alive.

use core::mem::offset_of;

use lodestone_ebpf::{Port, Probe};
use network_types::udp::UdpHdr;

use crate::checksum::{Delta, Field};
use crate::frame::Frame;
use crate::maps::THIS_NODE;
use crate::packet::{Macs, NETWORK, Packet, Verdict};
use crate::rewrite;

/// Answers to our own questions, and news, pass on to the agent.
#[inline(always)]
pub fn answer<F: Frame>(frame: F) -> Verdict {
    if !turn_round(frame, &mut Delta::default(), NETWORK) {
        return Verdict::Pass;
    }
    Verdict::Back.once(frame.load(0).and_then(|Macs { dst, src }| rewrite::macs(frame, dst, src)))
}

#[inline(never)]
pub fn answer_by_udp<F: Frame>(frame: F, packet: &Packet) -> Verdict {
    let (at, mut change) = (packet.transport, Delta::default());
    if !turn_round(frame, &mut change, at + UdpHdr::LEN as u32) {
        return Verdict::Pass;
    }
    let write = || {
        let [src, dst]: [Port; 2] = frame.load(at)?;
        frame.store(at, [dst, src])?;
        let checksum = Field { offset: at + offset_of!(UdpHdr, check) as u32, optional: true };
        frame.adjust_checksum(checksum, Delta::NONE, change)?;
        rewrite::return_to_sender(frame, packet)
    };
    Verdict::Back.once(write())
}

verified_once! {
    /// Whether there was a question for us at `at`, which is now its answer.
    fn turn_round<F: Frame>(frame: F, change: &mut Delta; at: u32) -> bool {
        let frame = frame.cold();
        let Some(question) = frame.load::<Probe>(at) else { return false };
        let Some(this) = THIS_NODE.get(0) else { return false };
        let is_for_us = question.kind == Probe::QUESTION && question.node == this.id;
        if !is_for_us || this.id == 0 || !question.is_signed(&this.key) {
            return false;
        }
        let answer = Probe::signed(&this.key, Probe::ANSWER, question.node, question.nonce);
        *change = Delta::of(!question.kind) + Delta::of(answer.kind);
        *change = *change + Delta::of(!question.signature) + Delta::of(answer.signature);
        frame.store(at, answer).is_some()
    }
}
