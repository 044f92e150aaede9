//! Which pod each client of a port had last. It is kept on the pod's node, so it outlives the
//! attracting node. A bucket's new owner notes which clients it has had to search for.

use lodestone_ebpf::{Affinity, Endpoint, Ip, Port, Tuple};

use crate::flows;
use crate::maps::{AFFINITY, LISTED, copied, get};
use crate::packet::Packet;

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

/// With [`Known::Here`], [`Packet::pod`] is the client's.
#[inline(never)]
pub fn recall(packet: &mut Packet) -> Known {
    let Some(known) = copied(&AFFINITY, &key(packet)) else { return Known::No };
    if flows::now() > known.seen.after(packet.bucket.affinity_seconds) {
        return Known::No;
    }
    if known.pod.ip.is_unset() {
        return Known::Elsewhere;
    }
    packet.pod = known.pod;
    let listing = Tuple::new(packet.tuple.destination(), packet.pod, packet.tuple.protocol);
    if get(&LISTED, &listing).is_some_and(|ready| *ready != 0) { Known::Here } else { Known::No }
}

/// With no pod, notes that the client's is on another node.
#[inline(never)]
pub fn remember(packet: &Packet, pod: Option<&Endpoint>) {
    let pod = pod.copied().unwrap_or(Endpoint::new(Ip::default(), Port(0)));
    // If this fails, the client's hash still leads to the same pod until the endpoints change.
    let _ = AFFINITY.insert(&key(packet), &Affinity { pod, seen: flows::now(), padding: 0 }, 0);
}
