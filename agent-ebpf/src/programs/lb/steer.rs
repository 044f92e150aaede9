//! Steering: sending a packet on to another node, untranslated and with no state.

use lodestone_ebpf::{DropReason, NodeSlot};

use super::decision::Decision;
use crate::forward::tunnel;
use crate::maps::{PEER_MACS, PEERS, get};
use crate::packet::{Frame, Macs, Packet, Verdict, rewrite};
use crate::report::count;

/// Decides to steer to `node`. The TTL falls as at a router, so that no loop lasts.
#[inline(always)]
pub fn to(packet: &mut Packet, node: NodeSlot) -> Decision {
    as_a_router(packet, node, packet.ttl)
}

/// As [`to`], for a packet that is treated as having arrived with `ttl`.
#[inline(always)]
pub fn as_a_router(packet: &mut Packet, node: NodeSlot, ttl: u8) -> Decision {
    match ttl {
        0 | 1 => Decision::drop(DropReason::TtlExpired),
        ttl => with_ttl(packet, node, ttl - 1),
    }
}

#[inline(always)]
pub fn with_ttl(packet: &mut Packet, node: NodeSlot, ttl: u8) -> Decision {
    (packet.target_node, packet.steered_ttl) = (node, ttl);
    if node == NodeSlot::NONE { Decision::drop(DropReason::NoEndpoint) } else { Decision::Steer }
}

/// Carries out [`Decision::Steer`]: by MAC to a neighbour, and otherwise through the tunnel.
#[inline(always)]
pub fn send<F: Frame>(frame: F, packet: &mut Packet) -> Verdict {
    let Some(peer) = PEERS.get(packet.target_node.0.into()) else {
        return Verdict::Drop(DropReason::NodeUnreachable);
    };
    let verdict = if peer.needs_the_tunnel() {
        tunnel::encapsulate(frame, packet, peer, packet.steered_ttl)
    } else if frame.reaches(peer.link) {
        packet.target_link = peer.link;
        let written = rewrite::macs(frame, peer.own_mac, peer.mac)
            .and_then(|()| rewrite::ttl(frame, packet, packet.steered_ttl));
        Verdict::Send.if_written(written)
    } else {
        // TC runs behind XDP, and can reach any link.
        Verdict::Pass
    };
    if verdict == Verdict::Send {
        count::steered(frame, packet);
    }
    verdict
}

/// Whether another node has steered the packet here.
#[inline(always)]
pub fn is_from_a_peer<F: Frame>(frame: F, packet: &Packet) -> bool {
    !packet.from_inside && frame.load::<Macs>(0).is_some_and(|m| get(&PEER_MACS, &m.src).is_some())
}
