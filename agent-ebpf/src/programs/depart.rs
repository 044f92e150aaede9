//! The last step for a packet that leaves as a public address. It normally goes the way that the
//! node has routed it, but the address's own network may be another way.

use lodestone_ebpf::{DropReason, NodeSlot, Port, Protocol, PublicAddress};

use crate::checksum::{Delta, Field};
use crate::frame::{Frame, Skb};
use crate::maps::{PEERS, THIS_NODE, public, uplink};
use crate::packet::{Packet, Verdict};
use crate::route::{Hop, Route};
use crate::{identity, parse, rewrite, tunnel};

#[inline(always)]
pub fn from_this_node(skb: Skb, packet: &mut Packet) -> Verdict {
    let Some(this) = THIS_NODE.get(0) else { return Verdict::Pass };
    if this.tunnel_mtu != 0 && packet.tcp.synchronizes() {
        clamp_segments(skb, packet, this.tunnel_mtu);
    }
    if this.has_egress_routes == 0 { Verdict::Pass } else { detour(skb, packet) }
}

/// Asks the other end for segments that will fit the tunnel, as many networks drop the ICMP that
/// would tell it later. Every stack puts the option first.
#[inline(never)]
fn clamp_segments(skb: Skb, packet: &Packet, mtu: u32) -> Option<()> {
    const MSS_OPTION: u16 = u16::from_ne_bytes([2, 4]);
    let (at, words): (_, u8) = (packet.transport + 20, skb.load(packet.transport + 12)?);
    let [option, old]: [u16; 2] = skb.load(at)?;
    let limit = mtu.saturating_sub(if packet.ipv6 { 60 } else { 40 }) as u16;
    let is_mss = packet.tuple.protocol == Protocol::TCP && words >> 4 > 5 && option == MSS_OPTION;
    if is_mss && u16::from_be(old) > limit {
        skb.store(at + 2, limit.to_be())?;
        let checksum = Field { offset: packet.transport + 16, optional: false };
        skb.adjust_checksum(checksum, Delta::NONE, Delta::word(old, limit.to_be()))?;
    }
    Some(())
}

#[inline(always)]
fn detour(skb: Skb, packet: &mut Packet) -> Verdict {
    parse::addresses(skb, packet);
    let Some(public) = public(&packet.tuple.src) else { return Verdict::Pass };
    let stays =
        public.relay == NodeSlot::NONE && (public.out_link == 0 || public.out_link == skb.link());
    if stays || identity::is_internal(&packet.tuple.dst) {
        return Verdict::Pass;
    }
    if public.relay == NodeSlot::NONE {
        return to_its_router(skb, packet, public);
    }
    let Some(relay) = PEERS.get(public.relay.0.into()) else { return Verdict::Pass };
    tunnel::send(skb, packet, relay, packet.ttl)
}

#[inline(always)]
fn to_its_router<F: Frame>(frame: F, packet: &mut Packet, public: &PublicAddress) -> Verdict {
    packet.out_link = public.out_link;
    if !public.gateway.is_unset() {
        packet.tuple.dst = public.gateway;
        return Verdict::SendByGateway;
    }
    let link = uplink(public.out_link);
    Verdict::Send.once(link.and_then(|link| rewrite::macs(frame, link.mac, public.router)))
}

/// A packet out of the tunnel, from a node that cannot send it itself.
#[inline(never)]
pub fn for_another_node<F: Frame>(frame: F, packet: &mut Packet) -> Verdict {
    let Some(public) = public(&packet.tuple.src) else {
        return Verdict::Drop(DropReason::TunnelRefused);
    };
    packet.counters = public.counters;
    if public.out_link != 0 {
        // XDP can neither resolve a gateway nor, always, reach another link.
        return if F::IS_XDP { Verdict::Pass } else { to_its_router(frame, packet, public) };
    }
    let mut hop = Hop::default();
    match hop.find(frame, [&packet.tuple.src, &packet.tuple.dst], Port(0), packet.length) {
        Route::Found if frame.reaches(hop.link) => {
            packet.out_link = hop.link;
            Verdict::Send.once(frame.store(0, hop.macs))
        }
        // The kernel resolves the neighbour, or says what is wrong.
        _ => Verdict::Pass,
    }
}
