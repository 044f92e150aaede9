//! The last stage for a packet that leaves as a public address.
//!
//! Such a packet normally follows the node's routes. If its address belongs to another network, it
//! takes the address's egress route, or goes through the tunnel to a node that can send it.

use lodestone_ebpf::{DropReason, NodeSlot, Port, Protocol, PublicAddress};

use super::fib::{NextHop, Route};
use super::tunnel;
use crate::maps::{PEERS, is_internal, public, this_node, uplink};
use crate::packet::checksum::{Delta, Field};
use crate::packet::{Frame, Packet, Skb, Verdict, parse, rewrite};

#[inline(always)]
pub fn apply(skb: Skb, packet: &mut Packet) -> Verdict {
    let Some(this) = this_node() else { return Verdict::Pass };
    if this.tunnel_mtu != 0 && packet.tcp.synchronizes() {
        clamp_mss(skb, packet, this.tunnel_mtu);
    }
    if this.has_egress_routes == 0 { Verdict::Pass } else { reroute(skb, packet) }
}

/// Asks the other end for segments that will fit the tunnel, as many networks drop the ICMP that
/// would tell it later. Every stack puts the MSS option first.
#[inline(never)]
fn clamp_mss(skb: Skb, packet: &Packet, mtu: u32) -> Option<()> {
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
fn reroute(skb: Skb, packet: &mut Packet) -> Verdict {
    // The tuple is still the one from before translation.
    parse::addresses(skb, packet);
    let Some(public) = public(&packet.tuple.src) else { return Verdict::Pass };
    let stays =
        public.relay == NodeSlot::NONE && (public.out_link == 0 || public.out_link == skb.link());
    if stays || is_internal(&packet.tuple.dst) {
        return Verdict::Pass;
    }
    if public.relay == NodeSlot::NONE {
        return to_its_router(skb, packet, public);
    }
    let Some(relay) = PEERS.get(public.relay.0.into()) else { return Verdict::Pass };
    tunnel::encapsulate(skb, packet, relay, packet.ttl)
}

#[inline(always)]
fn to_its_router<F: Frame>(frame: F, packet: &mut Packet, public: &PublicAddress) -> Verdict {
    packet.target_link = public.out_link;
    if !public.gateway.is_unset() {
        packet.gateway = public.gateway;
        return Verdict::SendByGateway;
    }
    let link = uplink(public.out_link);
    Verdict::Send.if_written(link.and_then(|link| rewrite::macs(frame, link.mac, public.router)))
}

/// Sends a packet that has come through the tunnel, from a node that cannot send it itself.
#[inline(never)]
pub fn relay<F: Frame>(frame: F, packet: &mut Packet) -> Verdict {
    let Some(public) = public(&packet.tuple.src) else {
        return Verdict::Drop(DropReason::TunnelRefused);
    };
    packet.counters = public.counters;
    if public.out_link != 0 {
        // XDP can neither resolve a gateway nor, always, reach another link.
        return if F::IS_XDP { Verdict::Pass } else { to_its_router(frame, packet, public) };
    }
    let mut hop = NextHop::default();
    match hop.find(frame, [&packet.tuple.src, &packet.tuple.dst], Port(0), packet.length) {
        Route::Found if frame.reaches(hop.link) => {
            packet.target_link = hop.link;
            Verdict::Send.if_written(frame.store(0, hop.macs))
        }
        // The kernel resolves the neighbour, or says what is wrong.
        _ => Verdict::Pass,
    }
}
