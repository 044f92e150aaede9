//! Builds the resets, ICMP errors and fragments that the slow path sends. It does no I/O.

use std::net::IpAddr;

use etherparse::icmpv4::{DestUnreachableHeader, TimeExceededCode};
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpFragOffset, IpHeaders, IpNumber, Ipv4Header, LaxIpSlice,
    PacketBuilder, PacketBuilderStep, TcpHeaderSlice, icmpv6,
};
use lodestone_ebpf::DropReason;

const TTL: u8 = 64;
/// How much of a packet an ICMP error quotes. The error must stay within 576 bytes for IPv4 (RFC
/// 1812), and 1,280 for IPv6 (RFC 4443).
const QUOTED_V4: usize = 576 - 28;
const QUOTED_V6: usize = 1280 - 48;

pub fn ends(packet: &[u8]) -> Option<(IpAddr, IpAddr)> {
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    Some((ip.source_addr(), ip.destination_addr()))
}

/// A reset or an ICMP error, from the address that the packet was for.
pub fn refusal(reason: DropReason, mtu: u16, packet: &[u8]) -> Option<Vec<u8>> {
    let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
    let (builder, offset) = match &ip {
        LaxIpSlice::Ipv4(ip) => {
            let header = ip.header();
            let builder = PacketBuilder::ipv4(header.destination(), header.source(), TTL);
            (builder, header.fragments_offset().value())
        }
        LaxIpSlice::Ipv6(ip) => {
            let mut extensions = ip.extensions().clone().into_iter();
            let offset = extensions.find_map(|extension| match extension {
                etherparse::Ipv6ExtensionSlice::Fragment(header) => {
                    Some(header.fragment_offset().value())
                }
                _ => None,
            });
            (
                PacketBuilder::ipv6(ip.header().destination(), ip.header().source(), TTL),
                offset.unwrap_or(0),
            )
        }
    };
    let (payload, source) = (ip.payload(), ip.source_addr());
    let is_an_error = match payload.ip_number {
        IpNumber::ICMP => !matches!(payload.payload.first(), Some(0 | 8)),
        IpNumber::IPV6_ICMP => payload.payload.first().is_none_or(|kind| *kind < 128),
        _ => false,
    };
    let names_one_host =
        !source.is_multicast() && !source.is_unspecified() && !source.is_loopback();
    if offset != 0 || is_an_error || !names_one_host {
        return None;
    }
    if reason == DropReason::NoEndpoint && payload.ip_number == IpNumber::TCP {
        return reset(builder, payload.payload);
    }

    let (v4, v6) = match reason {
        DropReason::NoEndpoint => (
            Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::Port),
            Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port),
        ),
        DropReason::TtlExpired => (
            Icmpv4Type::TimeExceeded(TimeExceededCode::TtlExceededInTransit),
            Icmpv6Type::TimeExceeded(icmpv6::TimeExceededCode::HopLimitExceeded),
        ),
        DropReason::TooBig => (
            Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FragmentationNeeded {
                next_hop_mtu: mtu,
            }),
            Icmpv6Type::PacketTooBig { mtu: mtu.into() },
        ),
        _ => return None,
    };
    let mut error = Vec::new();
    let quote = |limit: usize| &packet[..packet.len().min(limit)];
    if source.is_ipv4() {
        builder.icmpv4(v4).write(&mut error, quote(QUOTED_V4)).ok()?;
    } else {
        builder.icmpv6(v6).write(&mut error, quote(QUOTED_V6)).ok()?;
    }
    Some(error)
}

/// Builds the reset that RFC 9293 prescribes for a closed port.
fn reset(builder: PacketBuilderStep<IpHeaders>, segment: &[u8]) -> Option<Vec<u8>> {
    let tcp = TcpHeaderSlice::from_slice(segment).ok().filter(|tcp| !tcp.rst())?;
    let sequence = if tcp.ack() { tcp.acknowledgment_number() } else { 0 };
    let mut builder = builder.tcp(tcp.destination_port(), tcp.source_port(), sequence, 0).rst();
    if !tcp.ack() {
        let length = (segment.len() - tcp.slice().len()) as u32
            + u32::from(tcp.syn())
            + u32::from(tcp.fin());
        builder = builder.ack(tcp.sequence_number().wrapping_add(length));
    }
    let mut reset = Vec::new();
    builder.write(&mut reset, &[]).ok().map(|()| reset)
}

/// Returns `None` unless the packet is IPv4 and allows fragmentation.
pub fn fragments(packet: &[u8], mtu: u16) -> Option<Vec<Vec<u8>>> {
    let (original, rest) =
        Ipv4Header::from_slice(packet).ok().filter(|(ip, _)| !ip.dont_fragment)?;
    let payload = rest.get(..original.payload_len().ok()?.into())?;
    let units = Some(usize::from(mtu).checked_sub(original.header_len())? / 8)
        .filter(|units| *units >= 8)?;
    let pieces = payload.chunks(8 * units).enumerate().map(|(index, piece)| {
        let mut header = original.clone();
        let offset = usize::from(original.fragment_offset.value()) + index * units;
        header.fragment_offset = IpFragOffset::try_new(offset.try_into().ok()?).ok()?;
        header.more_fragments |= (index + 1) * 8 * units < payload.len();
        header.set_payload_len(piece.len()).ok()?;
        header.header_checksum = header.calc_header_checksum();
        Some([&header.to_bytes(), piece].concat())
    });
    pieces.collect()
}

#[cfg(test)]
mod tests {
    use etherparse::{SlicedPacket, TransportSlice};

    use super::*;

    fn from_client() -> PacketBuilderStep<IpHeaders> {
        PacketBuilder::ipv4([198, 51, 100, 2], [203, 0, 113, 128], 9)
    }

    fn datagram(size: usize) -> Vec<u8> {
        let mut packet = Vec::new();
        from_client().udp(1, 2).write(&mut packet, &vec![7; size]).unwrap();
        packet
    }

    #[test]
    fn a_syn_is_reset_and_no_answer_is_answered() {
        let mut syn = Vec::new();
        from_client().tcp(4000, 80, u32::MAX, 100).syn().write(&mut syn, &[]).unwrap();
        let reset = refusal(DropReason::NoEndpoint, 0, &syn).unwrap();
        let Some(TransportSlice::Tcp(tcp)) = SlicedPacket::from_ip(&reset).unwrap().transport
        else {
            panic!()
        };
        assert!(tcp.rst() && tcp.ack());
        assert_eq!((tcp.destination_port(), tcp.acknowledgment_number()), (4000, 0));

        let error = refusal(DropReason::TtlExpired, 0, &datagram(1400)).unwrap();
        assert_eq!(error.len(), 576);
        assert_eq!(
            [reset, error].map(|answer| refusal(DropReason::NoEndpoint, 0, &answer)),
            [None, None]
        );
    }

    #[test]
    fn fragments_fit_and_add_up() {
        let mut packet = datagram(1472);
        assert_eq!(fragments(&packet, 600), None, "it says not to");
        packet[6] = 0;
        let pieces = fragments(&packet, 600).unwrap();
        let mut payload = Vec::<u8>::new();
        for (index, piece) in pieces.iter().enumerate() {
            let (header, rest) = Ipv4Header::from_slice(piece).unwrap();
            assert!(piece.len() <= 600);
            assert_eq!(usize::from(header.fragment_offset.value()) * 8, payload.len());
            assert_eq!(header.more_fragments, index + 1 < pieces.len());
            payload.extend(rest);
        }
        assert_eq!(payload, packet[20..]);
        assert_eq!(refusal(DropReason::TtlExpired, 0, &pieces[1]), None);
    }

    #[test]
    fn no_mangled_packet_is_answered_with_more_than_it_and_a_header() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut packet = datagram(60);
            (0..random.u8(..6)).for_each(|_| packet[random.usize(..28)] = random.u8(..));
            packet.truncate(random.usize(..100));
            let reason = random.choice(DropReason::ALL).unwrap();
            assert!(
                refusal(*reason, random.u16(..), &packet).unwrap_or_default().len()
                    <= packet.len() + 48
            );
            assert!(fragments(&packet, random.u16(..200)).unwrap_or_default().len() <= 2);
        }
    }
}
