//! The tunnel between nodes that cannot steer by MAC: IP, UDP and a cookie around the packet.

use lodestone_ebpf::{DropReason, Ip, Peer, Port, Protocol, ThisNode, mix, tunnel};
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::udp::UdpHdr;

use super::fib::{NextHop, Route};
use crate::maps::{PEER_IPS, get, this_node};
use crate::packet::checksum::Delta;
use crate::packet::{Frame, IP_HEADER, Macs, Packet, Verdict, parse, rewrite};
use crate::verifier::family;

const UDP: u32 = UdpHdr::LEN as u32;

verified_once! {
    /// Wraps the packet for `peer`. The inner packet gets the TTL `ttl`.
    pub fn encapsulate<F: Frame>(frame: F, packet: &mut Packet, peer: &Peer; ttl: u8) -> Verdict {
        let Some(this) = this_node() else { return Verdict::Drop(DropReason::NodeUnreachable) };
        // The tunnel uses the packet's own family if it can, as older kernels unwrap no other.
        let ipv6 =
            if packet.ipv6 { !peer.addresses[1].is_unset() } else { peer.addresses[0].is_unset() };
        let (src, dst) = (&this.addresses[family(ipv6)], &peer.addresses[family(ipv6)]);
        if dst.is_unset() {
            return Verdict::Drop(DropReason::NodeUnreachable);
        }
        let overhead = tunnel::overhead(ipv6);
        // Routers spread flows over their paths by this port.
        let port = Port::new(0xc000 | mix(packet.tuple.hash(), 1) as u16);

        let mut hop = NextHop::default();
        match hop.find_cached(frame, [src, dst], port, parse::size_on_the_wire(frame, packet) + overhead) {
            Route::Found => {}
            // The kernel may have had no reason to resolve a neighbour.
            Route::Unresolved if peer.link != 0 => {
                hop.link = peer.shared_link();
                hop.macs = Macs { dst: peer.mac, src: peer.own_mac };
            }
            Route::TooBig => {
                packet.mtu = hop.mtu.saturating_sub(overhead as u16);
                return Verdict::Drop(DropReason::TooBig);
            }
            _ => return Verdict::Drop(DropReason::NodeUnreachable),
        }
        if !frame.reaches(hop.link) {
            return Verdict::Pass;
        }
        packet.target_link = hop.link;
        let written =
            rewrite::ttl(frame, packet, ttl).and_then(|()| write_headers(frame, packet, this, dst, port));
        Verdict::Send.if_written(written.and_then(|()| frame.store(0, hop.macs)))
    }
}

#[inline(never)]
fn write_headers<F: Frame>(
    frame: F,
    packet: &Packet,
    this: &ThisNode,
    dst: &Ip,
    port: Port,
) -> Option<()> {
    const DONT_FRAGMENT: u8 = 0x40;
    let ipv6 = !dst.is_v4();
    let overhead = tunnel::overhead(ipv6);
    // The DSCP is copied. ECN is not, as the far end would have to copy it back (RFC 6040).
    let first = u16::from_be(frame.load(IP_HEADER)?);
    let class = (if packet.ipv6 { first >> 4 } else { first }) as u8 & 0xfc;
    frame.grow(overhead, ipv6)?;

    let udp_length = (packet.length + UDP + 8) as u16;
    let (protocol, ttl) = (Protocol::UDP.0, rewrite::DEFAULT_TTL);
    if ipv6 {
        let [high, low] = udp_length.to_be_bytes();
        let first = [0x60 | class >> 4, class << 4, 0, 0, high, low, protocol, ttl];
        frame.store(IP_HEADER, u64::from_ne_bytes(first))?;
        frame.store(IP_HEADER + 8, [this.addresses[1], *dst])?;
    } else {
        let [high, low] = (udp_length + Ipv4Hdr::LEN as u16).to_be_bytes();
        let ends = [this.addresses[0].v4_octets(), dst.v4_octets()].map(u32::from_ne_bytes);
        let head = [[0x45, class, high, low], [0, 0, DONT_FRAGMENT, 0], [ttl, protocol, 0, 0]];
        let [a, b, c] = head.map(u32::from_ne_bytes);
        let sum = Delta::of(
            u64::from(a) + u64::from(b) + u64::from(c) + u64::from(ends[0]) + u64::from(ends[1]),
        );
        frame.store(IP_HEADER, [a, b, c, ends[0], ends[1]])?;
        frame.store(IP_HEADER + 10, !sum.folded())?;
    }
    // The UDP header has no checksum (RFC 6935), as the inner packet has its own.
    let at = IP_HEADER + overhead - UDP - 8;
    frame.store(at, [port, Port::new(tunnel::PORT), Port::new(udp_length), Port(0)])?;
    frame.store(at + UDP, this.cookie)?;
    rewrite::ether_type(frame, ipv6)
}

/// A test that is cheap enough for every packet.
#[inline(always)]
pub fn has_our_port<F: Frame>(frame: F, packet: &Packet) -> bool {
    packet.tuple.protocol == Protocol::UDP
        && frame.load(packet.transport + 2) == Some(Port::new(tunnel::PORT))
}

/// What a datagram to the tunnel's port turns out to be.
pub enum Received {
    /// It is not for this node's end of the tunnel.
    NotOurs,
    /// It lacks the cookie, and so may be a liveness probe.
    NoCookie,
    /// The frame is now the packet that was inside.
    Decapsulated,
    Refused(DropReason),
}

#[inline(never)]
pub fn decapsulate<F: Frame>(frame: F, packet: &Packet) -> Received {
    let Some(this) = this_node() else { return Received::NotOurs };
    let header = if packet.ipv6 { Ipv6Hdr::LEN } else { Ipv4Hdr::LEN } as u32;
    let is_for_us = packet.tuple.dst.is(&this.addresses[family(packet.ipv6)]);
    if !is_for_us || this.id == 0 || packet.transport != IP_HEADER + header {
        return Received::NotOurs;
    }
    if frame.load(packet.transport + UDP) != Some(this.cookie) {
        return Received::NoCookie;
    }
    if get(&PEER_IPS, &packet.tuple.src).is_none() {
        return Received::Refused(DropReason::TunnelRefused);
    }
    let remove_headers = || {
        let overhead = tunnel::overhead(packet.ipv6);
        let (Macs { dst, .. }, version): (_, u8) =
            (frame.load(0)?, frame.load(IP_HEADER + overhead)?);
        let ipv6 = version >> 4 == 6;
        frame.shrink(overhead, (ipv6 != packet.ipv6).then_some(ipv6))?;
        rewrite::macs(frame, tunnel::mac(), dst)?;
        rewrite::ether_type(frame, ipv6)
    };
    remove_headers().map_or(Received::Refused(DropReason::Malformed), |()| Received::Decapsulated)
}
