//! Client affinity: which pod each client of a port had last.
//!
//! The record is kept on the pod's node, so it outlives the attracting node. A bucket's new owner
//! records which clients it has had to send down the daisy chain.

use lodestone_ebpf::{Affinity, Endpoint, Ip, Port, Tuple};

use crate::kernel;
use crate::maps::{AFFINITY, LISTED, copied, get};
use crate::packet::Packet;

/// Where a client's pod is known to be.
#[derive(Clone, Copy, PartialEq)]
pub enum Known {
    No,
    Here,
    Elsewhere,
}

#[inline(always)]
fn key(packet: &Packet) -> Tuple {
    let mut key = packet.tuple;
    key.src_port = Port(0);
    key
}

/// Looks up the client. With [`Known::Here`], it has set [`Packet::pod`].
#[inline(never)]
pub fn recall(packet: &mut Packet) -> Known {
    let Some(known) = copied(&AFFINITY, &key(packet)) else { return Known::No };
    if kernel::now() > known.seen.after(packet.bucket.affinity_seconds) {
        return Known::No;
    }
    if known.pod.ip.is_unset() {
        return Known::Elsewhere;
    }
    packet.pod = known.pod;
    let listing = Tuple::new(packet.tuple.destination(), packet.pod, packet.tuple.protocol);
    if get(&LISTED, &listing).is_some_and(|ready| *ready != 0) { Known::Here } else { Known::No }
}

/// Records the client's pod or, given none, that it is on another node.
#[inline(never)]
pub fn remember(packet: &Packet, pod: Option<&Endpoint>) {
    let pod = pod.copied().unwrap_or(Endpoint::new(Ip::default(), Port(0)));
    // If this fails, the client's hash still leads to the same pod until the endpoints change.
    let _ = AFFINITY.insert(&key(packet), &Affinity { pod, seen: kernel::now(), padding: 0 }, 0);
}
