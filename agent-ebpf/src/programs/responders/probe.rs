//! Answers the liveness probes of other nodes.

use core::mem::offset_of;

use lodestone_ebpf::{Ip, Port, Probe};
use network_types::udp::UdpHdr;

use crate::maps::this_node;
use crate::packet::checksum::{Delta, Field};
use crate::packet::{Frame, IP_HEADER, Macs, Packet, Verdict, rewrite};
use crate::report::notify;

static NO_ADDRESS: Ip = Ip([0; 2]);

/// For a probe in an Ethernet frame. Gossip, and answers to this node's probes, pass on to the agent.
#[inline(always)]
pub fn answer<F: Frame>(frame: F) -> Verdict {
    if !write_probe_answer(frame, &mut Delta::default(), IP_HEADER) {
        return take_source_test(frame, IP_HEADER, &NO_ADDRESS);
    }
    Verdict::Reflect
        .if_written(frame.load(0).and_then(|Macs { dst, src }| rewrite::macs(frame, dst, src)))
}

/// Takes the answer to this node's own test of its switch, if that is what the frame has at `at`.
#[inline(always)]
pub fn take_source_test<F: Frame>(frame: F, at: u32, to: &Ip) -> Verdict {
    let Some([Probe::ANSWER, _, Probe::SOURCE_TEST]) = frame.load::<[u64; 3]>(at) else {
        return Verdict::Pass;
    };
    notify::source_test(frame.link(), to);
    Verdict::Consume
}

/// For a probe on the tunnel's port. Anything else goes to the agent, which takes only what is signed.
#[inline(never)]
pub fn answer_by_udp<F: Frame>(frame: F, packet: &Packet) -> Verdict {
    let (at, mut change) = (packet.transport, Delta::default());
    if !write_probe_answer(frame, &mut change, at + UdpHdr::LEN as u32) {
        return Verdict::Pass;
    }
    let write = || {
        let [src, dst]: [Port; 2] = frame.load(at)?;
        frame.store(at, [dst, src])?;
        let checksum = Field { offset: at + offset_of!(UdpHdr, check) as u32, optional: true };
        frame.adjust_checksum(checksum, Delta::NONE, change)?;
        rewrite::return_to_sender(frame, packet)
    };
    Verdict::Reflect.if_written(write())
}

verified_once! {
    /// Replaces a probe for this node at `at` with its answer, and returns whether there was one.
    fn write_probe_answer<F: Frame>(frame: F, change: &mut Delta; at: u32) -> bool {
        let frame = frame.cold();
        let Some(question) = frame.load::<Probe>(at) else { return false };
        let Some(this) = this_node() else { return false };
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
