//! Fills in a [`Packet`] from a frame's headers. Packets that are not ours cost only [`addresses`].

use core::mem::offset_of;

use lodestone_ebpf::{DropReason, Ip, PUNT_ETHER_TYPE, Port, Probe, Protocol, Tuple};
use network_types::eth::{EthHdr, EtherType};
use network_types::icmp::Icmpv4Hdr;
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::udp::UdpHdr;

use super::context::{ECHO_PORT, Packet, PacketKind, Ports};
use super::frame::{Frame, IP_HEADER, MAX_OFFSET, Wire};
use super::tcp::TcpFlags;
use crate::maps::{FRAGMENTS, copied};
use crate::verifier::family;

pub const ICMP_HEADER: u32 = size_of::<Icmpv4Hdr>() as u32;
/// The types in ICMP and in ICMPv6.
pub const ECHO_REQUEST: [u8; 2] = [8, 128];
pub const ECHO_REPLY: [u8; 2] = [0, 129];
/// The offset of the identifier in an echo's header.
pub const ECHO_ID: u32 = 4;
const SCTP_HEADER: u32 = 12;
const TCP_HEADER: u32 = 20;
const MAX_EXTENSION_HEADERS: usize = 4;

type Parsed<T = ()> = Result<T, DropReason>;

#[derive(PartialEq)]
pub enum Network {
    Ip,
    Arp,
    Probe,
    Punt,
    Other,
}

/// Reads the Ethernet type and, for IP, the addresses, protocol and TTL.
#[inline(always)]
pub fn addresses<F: Frame>(frame: F, packet: &mut Packet) -> Network {
    const IPV4: u16 = EtherType::Ipv4 as u16;
    const IPV6: u16 = EtherType::Ipv6 as u16;
    const ARP: u16 = EtherType::Arp as u16;
    const PUNT: u16 = PUNT_ETHER_TYPE.to_be();
    const PROBE: u16 = Probe::ETHER_TYPE.to_be();
    match frame.load(offset_of!(EthHdr, ether_type) as u32) {
        Some(IPV4) => packet.ipv6 = false,
        Some(IPV6) => packet.ipv6 = true,
        Some(ARP) => return Network::Arp,
        Some(PUNT) => return Network::Punt,
        Some(PROBE) => return Network::Probe,
        _ => return Network::Other,
    }
    if ip_header(frame, IP_HEADER, packet).is_some() { Network::Ip } else { Network::Other }
}

#[inline(always)]
pub fn ip_header<F: Frame>(frame: F, at: u32, packet: &mut Packet) -> Option<()> {
    let tuple = &mut packet.tuple;
    if packet.ipv6 {
        let ip: Ipv6Hdr = frame.load(at)?;
        (tuple.src, tuple.dst) = (Ip::v6(ip.src_addr), Ip::v6(ip.dst_addr));
        (tuple.protocol, packet.ttl) = (Protocol(ip.next_hdr), ip.hop_limit);
        packet.length = u32::from(ip.payload_len()) + Ipv6Hdr::LEN as u32;
        packet.transport = at + Ipv6Hdr::LEN as u32;
        // An IPv6 packet must not pass for IPv4.
        (!tuple.src.is_v4() && !tuple.dst.is_v4()).then_some(())
    } else {
        let ip: Ipv4Hdr = frame.load(at)?;
        (tuple.src, tuple.dst) = (Ip::v4(ip.src_addr), Ip::v4(ip.dst_addr));
        (tuple.protocol, packet.ttl) = (Protocol(ip.proto), ip.ttl);
        packet.length = ip.tot_len().into();
        packet.transport = at + u32::from(ip.vihl & 0xf) * 4;
        Some(())
    }
}

/// Reads the rest: the ports, and what kind of packet this is.
#[inline(always)]
pub fn transport<F: Frame>(frame: F, packet: &mut Packet) -> Parsed {
    let fragment = skip_to_transport(frame, IP_HEADER, packet)?;
    // Segmentation offload leaves the length at zero above 64 KiB.
    let oversized = frame.segments() > 1 && packet.length <= Ipv6Hdr::LEN as u32;
    let end = if oversized { u32::MAX } else { IP_HEADER + packet.length };
    if !oversized && !frame.holds(end) {
        return Err(DropReason::Malformed);
    }
    if fragment.offset != 0 {
        return later_fragment(packet, fragment.id, fragment.offset);
    }

    let at = packet.transport;
    match packet.tuple.protocol {
        Protocol::TCP if at + TCP_HEADER > end => return Err(DropReason::Malformed),
        Protocol::UDP if at + UdpHdr::LEN as u32 > end => return Err(DropReason::Malformed),
        Protocol::TCP => tcp(frame, packet)?,
        Protocol::SCTP if at + SCTP_HEADER >= end => return Err(DropReason::Malformed),
        Protocol::SCTP => packet.tcp = TcpFlags::of_sctp_chunk(load(frame, at + SCTP_HEADER)?),
        _ if packet.is_icmp() && is_error(packet.ipv6, load(frame, at)?) => {
            return parse_quoted(frame.cold(), packet);
        }
        _ => {}
    }
    ports(frame, packet)?;
    if fragment.more {
        remember_ports(packet, fragment.id);
    }
    Ok(())
}

/// Whether it is a whole TCP or UDP packet with nothing between its headers.
#[inline(always)]
pub fn is_plain<F: Frame>(frame: F, packet: &Packet) -> bool {
    const FRAGMENT_BITS: u16 = 0x3fff_u16.to_be();
    let has_plain_header = if packet.ipv6 {
        packet.transport == IP_HEADER + Ipv6Hdr::LEN as u32
    } else {
        packet.transport == IP_HEADER + Ipv4Hdr::LEN as u32
            && frame.load(IP_HEADER + 6).is_some_and(|field: u16| field & FRAGMENT_BITS == 0)
    };
    has_plain_header
        && packet.kind == PacketKind::Headers
        && matches!(packet.tuple.protocol, Protocol::TCP | Protocol::UDP)
}

#[inline(always)]
pub fn plain_ports<F: Frame>(frame: F, packet: &mut Packet) -> Option<()> {
    is_plain(frame, packet).then_some(())?;
    [packet.tuple.src_port, packet.tuple.dst_port] = frame.load(packet.transport)?;
    Some(())
}

/// A cheaper [`transport`] for a packet that [`is_plain`]. [`transport`] may still follow it.
#[inline(always)]
pub fn plain_transport<F: Frame>(frame: F, packet: &mut Packet) -> Option<()> {
    plain_ports(frame, packet)?;
    if packet.tuple.protocol == Protocol::TCP { tcp(frame, packet).ok() } else { Some(()) }
}

#[inline(always)]
fn tcp<F: Frame>(frame: F, packet: &mut Packet) -> Parsed {
    let [sequence, acknowledged, flags]: [u32; 3] = load(frame, packet.transport + 4)?;
    packet.sequence = u32::from_be(sequence);
    packet.acknowledged = u32::from_be(acknowledged);
    let [words, flags, ..] = flags.to_ne_bytes();
    (packet.tcp, packet.tcp_header) = (TcpFlags(flags), u32::from(words >> 4) * 4);
    Ok(())
}

/// The packet's size or, if it stands for several segments, the size of each.
#[inline(always)]
pub fn size_on_the_wire<F: Frame>(frame: F, packet: &Packet) -> u32 {
    let segment = frame.segment_size();
    if segment == 0 {
        return packet.length;
    }
    let is_tcp = packet.tuple.protocol == Protocol::TCP;
    let words: Option<u8> = if is_tcp { frame.load(packet.transport + 12) } else { None };
    packet.transport - IP_HEADER
        + words.map_or(UdpHdr::LEN as u32, |words| u32::from(words >> 4) * 4)
        + segment
}

/// Whether the type is unreachable, too big, time exceeded or parameter problem.
#[inline(always)]
fn is_error(ipv6: bool, icmp_type: u8) -> bool {
    matches!((ipv6, icmp_type), (false, 3 | 11 | 12) | (true, 1..=4))
}

#[inline(always)]
fn ports<F: Frame>(frame: F, packet: &mut Packet) -> Parsed {
    let (kind, [src, dst]) =
        if matches!(packet.tuple.protocol, Protocol::TCP | Protocol::UDP | Protocol::SCTP) {
            (Ports::Pair, load(frame, packet.transport)?)
        } else if packet.is_icmp() {
            let [first, _, id, _]: [u16; 4] = load(frame, packet.transport)?;
            let family = family(packet.ipv6);
            match first.to_ne_bytes()[0] {
                kind if kind == ECHO_REQUEST[family] => (Ports::EchoRequest, [Port(id), ECHO_PORT]),
                kind if kind == ECHO_REPLY[family] => (Ports::EchoReply, [ECHO_PORT, Port(id)]),
                _ => return Ok(()),
            }
        } else {
            return Ok(());
        };
    (packet.ports, packet.tuple.src_port, packet.tuple.dst_port) = (kind, src, dst);
    Ok(())
}

#[inline(always)]
fn load<F: Frame, T: Wire>(frame: F, at: u32) -> Parsed<T> {
    frame.load(at).ok_or(DropReason::Malformed)
}

#[derive(Default)]
struct Fragment {
    id: u32,
    /// In units of eight bytes.
    offset: u16,
    more: bool,
}

#[inline(always)]
fn skip_to_transport<F: Frame>(frame: F, at: u32, packet: &mut Packet) -> Parsed<Fragment> {
    const HOP_BY_HOP: u8 = 0;
    const ROUTING: u8 = 43;
    const FRAGMENT: u8 = 44;
    const DESTINATION: u8 = 60;

    if !packet.ipv6 {
        let [first, _, id, field]: [u16; 4] = load(frame, at)?;
        if !matches!(first.to_ne_bytes()[0], 0x45..=0x4f) {
            return Err(DropReason::Malformed);
        }
        let field = u16::from_be(field);
        return Ok(Fragment { id: id.into(), offset: field & 0x1fff, more: field & 0x2000 != 0 });
    }

    let mut fragment = Fragment::default();
    for _ in 0..MAX_EXTENSION_HEADERS {
        let kind = packet.tuple.protocol.0;
        if !matches!(kind, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION) || fragment.offset != 0 {
            break;
        }
        let [first, id]: [u32; 2] = load(frame, packet.transport)?;
        let [next, units, high, low] = first.to_ne_bytes();
        packet.tuple.protocol = Protocol(next);
        if kind == FRAGMENT {
            let field = u16::from_be_bytes([high, low]);
            fragment = Fragment { id, offset: field >> 3, more: field & 1 != 0 };
            packet.transport += 8;
        } else {
            packet.transport += 8 + 8 * u32::from(units);
        }
        // With segments left, the packet is only passing through this address.
        if (kind == ROUTING && low != 0) || packet.transport > MAX_OFFSET / 2 {
            return Err(DropReason::UnsupportedProtocol);
        }
    }
    Ok(fragment)
}

#[inline(always)]
fn fragment_key(packet: &Packet, id: u32) -> Tuple {
    let mut key = packet.tuple;
    (key.src_port, key.dst_port) = (Port(id as u16), Port((id >> 16) as u16));
    key
}

#[inline(never)]
fn remember_ports(packet: &Packet, id: u32) {
    let ports = [packet.tuple.src_port, packet.tuple.dst_port];
    // If this fails, the later fragments are orphans.
    let _ = FRAGMENTS.insert(&fragment_key(packet, id), &ports, 0);
}

#[inline(never)]
fn later_fragment(packet: &mut Packet, id: u32, offset: u16) -> Parsed {
    // Such a fragment would overwrite the checksum that we adjust in the first (RFC 1858).
    if packet.tuple.protocol == Protocol::TCP && u32::from(offset) * 8 < TCP_HEADER {
        return Err(DropReason::Malformed);
    }
    let Some([src, dst]) = copied(&FRAGMENTS, &fragment_key(packet, id)) else {
        packet.kind = PacketKind::OrphanFragment;
        return Ok(());
    };
    (packet.kind, packet.tuple.src_port, packet.tuple.dst_port) =
        (PacketKind::LaterFragment, src, dst);
    packet.ports = match packet.tuple.protocol {
        Protocol::TCP | Protocol::UDP | Protocol::SCTP => Ports::Pair,
        _ if dst == ECHO_PORT => Ports::EchoRequest,
        _ if src == ECHO_PORT => Ports::EchoReply,
        _ => Ports::None,
    };
    Ok(())
}

verified_once! {
    /// Gives an ICMP error the tuple of a reply to the packet that it quotes.
    fn parse_quoted<F: Frame>(frame: F, packet: &mut Packet) -> Parsed {
        let frame = frame.cold();
        let at = packet.transport + ICMP_HEADER;
        // SAFETY: only the two functions for ICMP errors use it, and neither calls the other.
        let inner = unsafe { Packet::spare() }.ok_or(DropReason::NoMemory)?;
        inner.ipv6 = packet.ipv6;
        inner.tuple.set_zone(packet.tuple.zone());
        ip_header(frame, at, inner).ok_or(DropReason::Malformed)?;
        let fragment = skip_to_transport(frame, at, inner)?;
        if !inner.tuple.src.is(&packet.tuple.dst) {
            return Err(DropReason::OrphanIcmpError);
        }
        if fragment.offset == 0 {
            ports(frame, inner)?;
            packet.quoted_transport = inner.transport;
        }
        (packet.kind, packet.ports, packet.tuple) = (PacketKind::IcmpError, inner.ports, inner.tuple.reversed());
        Ok(())
    }
}
