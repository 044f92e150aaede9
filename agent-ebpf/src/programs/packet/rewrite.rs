//! Changing headers, and the checksums that cover them.

use core::mem::offset_of;

use lodestone_ebpf::{Ip, Mac, Port, Protocol, Tuple};
use network_types::eth::{EthHdr, EtherType};
use network_types::icmp::Icmpv4Hdr;
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};
use network_types::tcp::TcpHdr;
use network_types::udp::UdpHdr;

use super::checksum::{Delta, Field, crc32c_change};
use super::context::{Packet, PacketKind, Ports};
use super::frame::{Frame, IP_HEADER, Macs};
use super::parse::{self, ECHO_ID, ECHO_REPLY, ECHO_REQUEST, ICMP_HEADER};
use crate::verifier::family;

pub const DEFAULT_TTL: u8 = 64;

#[inline(always)]
pub fn macs<F: Frame>(frame: F, src: Mac, dst: Mac) -> Option<()> {
    frame.store(0, Macs { dst, src })
}

#[inline(always)]
pub fn ether_type<F: Frame>(frame: F, ipv6: bool) -> Option<()> {
    let ether_type = if ipv6 { EtherType::Ipv6 } else { EtherType::Ipv4 };
    frame.store(offset_of!(EthHdr, ether_type) as u32, ether_type as u16)
}

#[inline(always)]
pub fn ttl<F: Frame>(frame: F, packet: &Packet, ttl: u8) -> Option<()> {
    if packet.ipv6 {
        let at = IP_HEADER + offset_of!(Ipv6Hdr, next_hdr) as u32;
        let next_header: u8 = frame.load(at)?;
        frame.store_summed(at, u16::from_ne_bytes([next_header, ttl]))
    } else {
        let at = IP_HEADER + offset_of!(Ipv4Hdr, ttl) as u32;
        let [old, checksum]: [u16; 2] = frame.load(at)?;
        let new = u16::from_ne_bytes([ttl, old.to_ne_bytes()[1]]);
        frame.store(at, [new, Delta::word(old, new).applied_to(checksum)])
    }
}

// The daisy chain's flag is IPv4's reserved flag, or this flow label in IPv6. Routers pass both on,
// and ordinary clients send neither.
const RESERVED_FLAG: u16 = 0x8000_u16.to_be();
const FLOW_LABEL: u32 = 0x000a_10de_u32.to_be();
const FLOW_LABEL_BITS: u32 = 0x000f_ffff_u32.to_be();
const IPV4_FLAGS: u32 = IP_HEADER + 6;

#[inline(always)]
pub fn has_chain_flag<F: Frame>(frame: F, packet: &Packet) -> bool {
    match packet.ipv6 {
        true => frame.load(IP_HEADER).is_some_and(|word: u32| word & FLOW_LABEL_BITS == FLOW_LABEL),
        false => frame.load(IPV4_FLAGS).is_some_and(|flags: u16| flags & RESERVED_FLAG != 0),
    }
}

#[inline(always)]
pub fn chain_flag<F: Frame>(frame: F, packet: &Packet, is_set: bool) -> Option<()> {
    if packet.ipv6 {
        let rest = frame.load::<u32>(IP_HEADER)? & !FLOW_LABEL_BITS;
        return frame.store_summed(IP_HEADER, if is_set { rest | FLOW_LABEL } else { rest });
    }
    let [old, ttl_and_protocol, checksum]: [u16; 3] = frame.load(IPV4_FLAGS)?;
    let new = if is_set { old | RESERVED_FLAG } else { old & !RESERVED_FLAG };
    frame.store(IPV4_FLAGS, [new, ttl_and_protocol, Delta::word(old, new).applied_to(checksum)])
}

verified_once! {
    /// Rewrites the packet's addresses and ports to [`Packet::to`].
    pub fn translate<F: Frame>(frame: F, packet: &Packet) -> Option<()> {
        if packet.kind == PacketKind::IcmpError {
            // Two calls, as one would take more stack than Linux 6.1 allows.
            translate_quoted(frame.cold(), packet)?;
            translate_error(frame.cold(), packet)
        } else {
            translate_headers(frame, packet)
        }
    }
}

#[inline(always)]
fn translate_headers<F: Frame>(frame: F, packet: &Packet) -> Option<()> {
    let (from, to) = (&packet.tuple, &packet.to);
    let addresses = address_delta(from, to);
    write_addresses(frame, IP_HEADER, &to.src, &to.dst, addresses)?;
    if packet.kind != PacketKind::Headers {
        return Some(());
    }
    if from.protocol == Protocol::SCTP {
        frame.store_summed(packet.transport, [to.src_port, to.dst_port])?;
        return adjust_crc(frame, packet, to);
    }
    write_ports(frame, packet.transport, packet.ports, [to.src_port, to.dst_port])?;
    let Some(checksum) = checksum_field(packet.transport, from.protocol) else { return Some(()) };
    frame.adjust_checksum(checksum, pseudo_header(from.protocol, addresses), port_delta(from, to))
}

#[inline(always)]
fn adjust_crc<F: Frame>(frame: F, packet: &Packet, to: &Tuple) -> Option<()> {
    let (from, at) = (&packet.tuple, packet.transport + 8);
    let change = u32::from(from.src_port.0 ^ to.src_port.0)
        | u32::from(from.dst_port.0 ^ to.dst_port.0) << 16;
    let crc: u32 = frame.load(at)?;
    // A CRC of zero has been left for the NIC to compute.
    if change == 0 || crc == 0 {
        return Some(());
    }
    frame
        .store_summed(at, crc ^ crc32c_change(change, IP_HEADER + packet.length - packet.transport))
}

/// The quoted packet went the other way, and so becomes `to` reversed.
#[inline(never)]
fn translate_quoted<F: Frame>(frame: F, packet: &Packet) -> Option<()> {
    let (from, to) = (&packet.tuple, &packet.to);
    let (addresses, ports) = (address_delta(from, to), port_delta(from, to));
    write_addresses(frame, packet.transport + ICMP_HEADER, &to.dst, &to.src, addresses)?;
    write_ports(frame, packet.quoted_transport, packet.ports, [to.dst_port, to.src_port])?;
    // An IPv4 header's own checksum has made up for its addresses.
    let mut content = if packet.ipv6 { addresses + ports } else { ports };

    if let Some(quoted) = checksum_field(packet.quoted_transport, from.protocol)
        && packet.quoted_transport != 0
        && quoted.offset + 2 <= IP_HEADER + packet.length
    {
        let old = frame.load(quoted.offset)?;
        let new = quoted.adjusted(old, pseudo_header(from.protocol, addresses) + ports);
        frame.store(quoted.offset, new)?;
        content = content + Delta::word(old, new);
    }
    frame.adjust_checksum(icmp_checksum(packet.transport), Delta::NONE, content)
}

/// Translates an ICMP error's own IP header.
#[inline(never)]
fn translate_error<F: Frame>(frame: F, packet: &Packet) -> Option<()> {
    let (from, to) = (&packet.tuple, &packet.to);
    // SAFETY: only the two functions for ICMP errors use it, and neither calls the other.
    let outer = unsafe { Packet::spare() }?;
    outer.ipv6 = packet.ipv6;
    parse::ip_header(frame, IP_HEADER, outer)?;
    // The router that sent the error keeps its address, unless it is on the translated side.
    let src = if to.src.is(&from.src) { &outer.tuple.src } else { &to.src };
    let outer = Delta::ip(&outer.tuple.src, src) + Delta::ip(&from.dst, &to.dst);
    write_addresses(frame, IP_HEADER, src, &to.dst, outer)?;
    let outer = if packet.ipv6 { outer } else { Delta::NONE };
    frame.adjust_checksum(icmp_checksum(packet.transport), outer, Delta::NONE)
}

#[inline(never)]
pub fn return_to_sender<F: Frame>(frame: F, packet: &Packet) -> Option<()> {
    swap_addresses(frame, packet)?;
    ttl(frame, packet, DEFAULT_TTL)
}

/// Swaps the MACs and the addresses, which changes no checksum.
#[inline(always)]
pub fn swap_addresses<F: Frame>(frame: F, packet: &Packet) -> Option<()> {
    let Macs { dst, src } = frame.load(0)?;
    macs(frame, dst, src)?;
    write_addresses(frame, IP_HEADER, &packet.tuple.dst, &packet.tuple.src, Delta::NONE)
}

/// Turns an echo request into its reply.
#[inline(never)]
pub fn answer_ping<F: Frame>(frame: F, packet: &Packet) -> Option<()> {
    return_to_sender(frame, packet)?;
    if packet.kind != PacketKind::Headers {
        return Some(());
    }
    let word = |types: [u8; 2]| u16::from_ne_bytes([types[family(packet.ipv6)], 0]);
    frame.store(packet.transport, word(ECHO_REPLY).to_ne_bytes()[0])?;
    let content = Delta::word(word(ECHO_REQUEST), word(ECHO_REPLY));
    frame.adjust_checksum(icmp_checksum(packet.transport), Delta::NONE, content)
}

#[inline(always)]
fn write_addresses<F: Frame>(frame: F, at: u32, src: &Ip, dst: &Ip, delta: Delta) -> Option<()> {
    if dst.is_v4() {
        let checksum = at + offset_of!(Ipv4Hdr, check) as u32;
        frame.store(checksum, delta.applied_to(frame.load(checksum)?))?;
        let addresses = [src.v4_octets(), dst.v4_octets()].map(u32::from_ne_bytes);
        return frame.store(at + offset_of!(Ipv4Hdr, src_addr) as u32, addresses);
    }
    let addresses = at + offset_of!(Ipv6Hdr, src_addr) as u32;
    if at == IP_HEADER {
        frame.store_summed(addresses, [*src, *dst])
    } else {
        frame.store(addresses, [*src, *dst])
    }
}

#[inline(always)]
fn write_ports<F: Frame>(frame: F, at: u32, ports: Ports, [src, dst]: [Port; 2]) -> Option<()> {
    match ports {
        Ports::Pair => frame.store(at, [src, dst]),
        Ports::EchoRequest => frame.store(at + ECHO_ID, src),
        Ports::EchoReply => frame.store(at + ECHO_ID, dst),
        Ports::None => Some(()),
    }
}

#[inline(always)]
fn address_delta(from: &Tuple, to: &Tuple) -> Delta {
    Delta::ip(&from.src, &to.src) + Delta::ip(&from.dst, &to.dst)
}

#[inline(always)]
fn port_delta(from: &Tuple, to: &Tuple) -> Delta {
    Delta::port(from.src_port, to.src_port) + Delta::port(from.dst_port, to.dst_port)
}

/// `None` for the protocols whose checksums, if any, cover nothing that we change.
#[inline(always)]
fn checksum_field(transport: u32, protocol: Protocol) -> Option<Field> {
    const DCCP: Protocol = Protocol(33);
    const UDP_LITE: Protocol = Protocol(136);
    let at = |offset: usize, optional| Some(Field { offset: transport + offset as u32, optional });
    match protocol {
        Protocol::TCP => at(offset_of!(TcpHdr, check), false),
        Protocol::UDP | UDP_LITE => at(offset_of!(UdpHdr, check), true),
        DCCP => at(offset_of!(UdpHdr, check), false),
        Protocol::ICMP | Protocol::ICMPV6 => Some(icmp_checksum(transport)),
        _ => None,
    }
}

#[inline(always)]
fn pseudo_header(protocol: Protocol, addresses: Delta) -> Delta {
    if protocol == Protocol::ICMP { Delta::NONE } else { addresses }
}

#[inline(always)]
fn icmp_checksum(transport: u32) -> Field {
    Field { offset: transport + offset_of!(Icmpv4Hdr, check) as u32, optional: false }
}
