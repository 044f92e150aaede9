//! Connections from outside that reach a pod with an identity past our translation: at its own
//! address, or through a NodePort that the CNI translates after us. The pod's replies must stay as
//! they are.
//!
//! A TCP connection counts once the pod acknowledges a SYN that this node has seen. Other protocols
//! offer no such proof, so they count only if they were sent to the pod's own address.

use lodestone_ebpf::{Flow, Ip, Port, Protocol, Tuple};

use crate::kernel;
use crate::maps::{DIRECT, SYNS, copied};
use crate::packet::{Frame, Packet, PacketKind, parse};

/// The data that a SYN may carry, and its answer acknowledge.
const MAX_SYN_DATA: u32 = 1500;

/// Remembers the sequence number of a SYN. The packet's addresses must have been parsed.
#[inline(never)]
pub fn note_syn<F: Frame>(frame: F, packet: &mut Packet) {
    if parse::plain_transport(frame.cold(), packet).is_some() && packet.tcp.opens() {
        // If this fails, the client's next SYN is recorded.
        let _ = SYNS.insert(&client(&packet.tuple.src, packet.tuple.src_port), &packet.sequence, 0);
    }
}

/// Remembers a packet other than TCP that was sent to the pod's own address.
#[inline(never)]
pub fn note_datagram(packet: &Packet) {
    let key = packet.tuple.reversed();
    if copied(&DIRECT, &key) != Some(kernel::now()) {
        // If this fails, the reply leaves as the identity.
        let _ = DIRECT.insert(&key, &kernel::now(), 0);
    }
}

/// Whether a packet from the pod belongs to such a connection.
#[inline(never)]
pub fn is_reply(packet: &Packet) -> bool {
    let (key, now) = (&packet.tuple, kernel::now());
    let is_tcp = key.protocol == Protocol::TCP;
    if packet.tcp.opens() {
        let _ = DIRECT.remove(key);
        return false;
    }
    if is_tcp && (packet.tcp.synchronizes() || packet.tcp.resets()) && answers_a_syn(packet) {
        return packet.tcp.resets() || DIRECT.insert(key, &now, 0).is_ok();
    }
    let Some(seen) = copied(&DIRECT, key) else { return false };
    let idle_seconds = if is_tcp { Flow::TCP_IDLE_SECONDS } else { Flow::UDP_IDLE_SECONDS };
    let is_open = now <= seen.after(idle_seconds);
    // The client's later packets are not recorded, so the pod's keep a TCP connection alive.
    if is_open && is_tcp && packet.kind != PacketKind::IcmpError && seen != now {
        let _ = DIRECT.insert(key, &now, 0);
    }
    is_open
}

#[inline(never)]
fn answers_a_syn(packet: &Packet) -> bool {
    let syn = copied(&SYNS, &client(&packet.tuple.dst, packet.tuple.dst_port));
    syn.is_some_and(|syn| packet.acknowledged.wrapping_sub(syn).wrapping_sub(1) <= MAX_SYN_DATA)
}

#[inline(always)]
fn client(ip: &Ip, port: Port) -> Tuple {
    let mut key = Tuple::default();
    (key.src, key.src_port) = (*ip, port);
    key
}
