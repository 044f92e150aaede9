//! Building and parsing ARP and NDP frames.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::icmpv6::NeighborAdvertisementHeader;
use etherparse::{
    ArpEthIpv4Packet, ArpOperation, ArpPacket, Icmpv6Type, PacketBuilder, SlicedPacket,
    TransportSlice,
};
use lodestone_ebpf::Mac;

use super::packet_socket::BROADCAST;

pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// The type and length of NDP's source link-layer address option.
pub const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];

/// Gratuitous ARP (RFC 5227), or an unsolicited neighbour advertisement (RFC 4861, 7.2.6).
pub fn announcements(ip: IpAddr, mac: Mac) -> Vec<Vec<u8>> {
    match ip {
        // Some routers learn only from requests, and some only from replies.
        IpAddr::V4(ip) => vec![
            arp_request((ip, mac), ip, BROADCAST),
            arp(ArpOperation::REPLY, (ip, mac), (ip, mac.octets()), BROADCAST),
        ],
        IpAddr::V6(ip) => vec![advertisement(ip, mac)],
    }
}

/// Asks who has `ip`, without making any neighbour learn a MAC for it.
pub fn probe(ip: IpAddr, mac: Mac) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => arp_request((Ipv4Addr::UNSPECIFIED, mac), ip, BROADCAST),
        IpAddr::V6(ip) => solicitation(ip, mac),
    }
}

pub fn arp_request(sender: (Ipv4Addr, Mac), target: Ipv4Addr, to: [u8; 6]) -> Vec<u8> {
    arp(ArpOperation::REQUEST, sender, (target, [0; 6]), to)
}

/// The address that an ARP reply speaks for. `packet` starts after the Ethernet header.
pub fn parse_arp_reply(packet: &[u8]) -> Option<IpAddr> {
    let arp = ArpPacket::from_slice(packet).ok()?.try_eth_ipv4().ok()?;
    (arp.operation == ArpOperation::REPLY).then(|| arp.sender_ipv4.into())
}

/// The address that a neighbour advertisement speaks for. `packet` starts at the IPv6 header.
pub fn parse_advertisement(packet: &[u8]) -> Option<IpAddr> {
    let TransportSlice::Icmpv6(icmp) = SlicedPacket::from_ip(packet).ok()?.transport? else {
        return None;
    };
    let target = Ipv6Addr::from(*icmp.payload().first_chunk::<16>()?);
    matches!(icmp.icmp_type(), Icmpv6Type::NeighborAdvertisement(_)).then_some(target.into())
}

/// The multicast group to which solicitations for `ip` are sent (RFC 4291, 2.7.1).
pub fn solicited_node_group(ip: Ipv6Addr) -> Ipv6Addr {
    const PREFIX: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(PREFIX.to_bits() | ip.to_bits() & 0xff_ffff)
}

fn arp(
    operation: ArpOperation,
    (sender, mac): (Ipv4Addr, Mac),
    (target, target_mac): (Ipv4Addr, [u8; 6]),
    to: [u8; 6],
) -> Vec<u8> {
    let (sender_mac, sender_ipv4, target_ipv4) = (mac.octets(), sender.octets(), target.octets());
    let arp = ArpEthIpv4Packet { operation, sender_mac, sender_ipv4, target_mac, target_ipv4 };
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2(sender_mac, to).arp(arp.into());
    builder.write(&mut frame).expect("a vector takes any write");
    frame
}

fn advertisement(ip: Ipv6Addr, mac: Mac) -> Vec<u8> {
    const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];
    const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

    let header = NeighborAdvertisementHeader { router: false, solicited: false, r#override: true };
    let body = [&ip.octets()[..], &TARGET_MAC_OPTION, &mac.octets()].concat();
    ndp(Icmpv6Type::NeighborAdvertisement(header), (ip, mac), (ALL_NODES, ALL_NODES_MAC), &body)
}

/// The source is the link-local address that the MAC implies. A solicitation from `::` would be
/// duplicate address detection, and so a claim to `ip`.
fn solicitation(ip: Ipv6Addr, mac: Mac) -> Vec<u8> {
    let ([a, b, c, d, e, f], [.., x, y, z]) = (mac.octets(), ip.octets());
    let source = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f];
    let body = [&ip.octets()[..], &SOURCE_MAC_OPTION, &mac.octets()].concat();
    ndp(
        Icmpv6Type::NeighborSolicitation,
        (source.into(), mac),
        (solicited_node_group(ip), [0x33, 0x33, 0xff, x, y, z]),
        &body,
    )
}

fn ndp(
    message: Icmpv6Type,
    from: (Ipv6Addr, Mac),
    to: (Ipv6Addr, [u8; 6]),
    body: &[u8],
) -> Vec<u8> {
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(from.1.octets(), to.1)
        .ipv6(from.0.octets(), to.0.octets(), 255)
        .icmpv6(message)
        .write(&mut frame, body)
        .expect("a vector takes any write");
    frame
}
