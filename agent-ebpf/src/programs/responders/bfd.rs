//! Answers each BFD control packet of a session that is up. The router thus sees whether the
//! datapath is alive, and a busy or restarting agent costs no route. Any packet that would change
//! the session's state goes on to the agent.

use core::mem::offset_of;

use lodestone_ebpf::{BfdPacket, Port, Protocol};
use network_types::udp::UdpHdr;

use crate::kernel;
use crate::maps::{BFD, borrow_mut};
use crate::packet::checksum::{Delta, Field};
use crate::packet::{Frame, IP_HEADER, Packet, Verdict, rewrite};

const PORT: Port = Port::new(3784);
const LENGTH: u32 = size_of::<BfdPacket>() as u32;

// Bits of a packet's first word, which holds the version, the flags, the multiplier, the length
// and the sender's discriminator.
const POLL: u64 = word([0, 0x20, 0, 0], 0);
const FINAL: u64 = word([0, 0x10, 0, 0], 0);
const MULTIPLIER: u64 = word([0, 0, 0xff, 0], 0);
/// The bits that stay the same in a session that is up.
/// They are all but the diagnostic, the multiplier, and the Poll and Control Plane Independent flags.
const STEADY: u64 = word([0xe0, 0xd7, 0, 0xff], u32::MAX);
const UP: u64 = word([0x20, 0xc0, 0, LENGTH as u8], 0);

const fn word(header: [u8; 4], discriminator: u32) -> u64 {
    u32::from_le_bytes(header) as u64 | (discriminator as u64) << 32
}

/// A test that is cheap enough for every packet.
#[inline(always)]
pub fn may_be_control(packet: &Packet) -> bool {
    packet.ttl == u8::MAX && packet.tuple.protocol == Protocol::UDP
}

#[inline(never)]
pub fn answer<F: Frame>(frame: F, packet: &Packet) -> Verdict {
    let at = packet.transport;
    let Some(PORT) = frame.load(at + 2) else { return Verdict::Pass };
    let Some(from) = frame.load(at) else { return Verdict::Pass };
    let Some(heard) = frame.load::<BfdPacket>(at + UdpHdr::LEN as u32) else {
        return Verdict::Pass;
    };
    let ours = u32::from_be(heard[1] as u32);
    // SAFETY: only this function borrows a session.
    let Some(session) = (unsafe { borrow_mut(BFD.get_ptr_mut(&ours)) }) else {
        return Verdict::Pass;
    };
    let is_steady = heard[0] & STEADY == UP | word([0; 4], session.answer[1] as u32)
        && heard[0] & MULTIPLIER != 0
        && IP_HEADER + packet.length == at + UdpHdr::LEN as u32 + LENGTH
        && session.link == frame.link()
        && session.remote.is(&packet.tuple.src)
        && session.local.is(&packet.tuple.dst);
    if !is_steady {
        return Verdict::Pass;
    }
    session.heard = heard;
    session.heard_at = kernel::exact_nanoseconds();

    let mut answer = session.answer;
    if heard[0] & POLL != 0 {
        answer[0] = answer[0] & !POLL | FINAL;
    }
    let mut change = Delta::port(from, session.source_port);
    for index in 0..answer.len() {
        change = change + Delta::of(!heard[index]) + Delta::of(answer[index]);
    }
    let checksum = Field { offset: at + offset_of!(UdpHdr, check) as u32, optional: true };
    let written = (frame.store(at + UdpHdr::LEN as u32, answer))
        .and_then(|()| frame.store(at, session.source_port))
        .and_then(|()| frame.adjust_checksum(checksum, Delta::NONE, change))
        .and_then(|()| rewrite::swap_addresses(frame, packet));
    Verdict::Reflect.if_written(written)
}
