//! Gratuitous ARP (RFC 5227) and unsolicited neighbour advertisements (RFC 4861, 7.2.6), and the
//! questions that find a rival.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::icmpv6::NeighborAdvertisementHeader;
use etherparse::{ArpEthIpv4Packet, ArpOperation, Icmpv6Type, PacketBuilder};
use lodestone_ebpf::Mac;

use crate::host::packet_socket::BROADCAST;

pub fn announcements(ip: IpAddr, mac: Mac) -> Vec<Vec<u8>> {
    match ip {
        // Some routers learn only from requests, and some only from replies.
        IpAddr::V4(ip) => vec![
            arp([ip, ip], mac, ArpOperation::REQUEST, [0; 6]),
            arp([ip, ip], mac, ArpOperation::REPLY, mac.octets()),
        ],
        IpAddr::V6(ip) => vec![advertisement(ip, mac)],
    }
}

/// It teaches no one a MAC for `ip`.
pub fn question(ip: IpAddr, mac: Mac) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => arp([Ipv4Addr::UNSPECIFIED, ip], mac, ArpOperation::REQUEST, [0; 6]),
        IpAddr::V6(ip) => solicitation(ip, mac),
    }
}

fn arp(
    [sender, target]: [Ipv4Addr; 2],
    mac: Mac,
    operation: ArpOperation,
    target_mac: [u8; 6],
) -> Vec<u8> {
    let (sender_mac, sender_ipv4, target_ipv4) = (mac.octets(), sender.octets(), target.octets());
    let arp = ArpEthIpv4Packet { operation, sender_mac, sender_ipv4, target_mac, target_ipv4 };
    let mut frame = Vec::new();
    let builder = PacketBuilder::ethernet2(sender_mac, BROADCAST).arp(arp.into());
    builder.write(&mut frame).expect("a vector takes any write");
    frame
}

fn advertisement(ip: Ipv6Addr, mac: Mac) -> Vec<u8> {
    const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
    const ALL_NODES_MAC: [u8; 6] = [0x33, 0x33, 0, 0, 0, 1];
    const TARGET_MAC_OPTION: [u8; 2] = [2, 1];

    let header = NeighborAdvertisementHeader { router: false, solicited: false, r#override: true };
    let body = [&ip.octets()[..], &TARGET_MAC_OPTION, &mac.octets()].concat();
    ndp(Icmpv6Type::NeighborAdvertisement(header), (ip, mac), (ALL_NODES, ALL_NODES_MAC), &body)
}

/// From the link-local address that the MAC implies. One from `::` would be a claim to `ip`.
fn solicitation(ip: Ipv6Addr, mac: Mac) -> Vec<u8> {
    const SOURCE_MAC_OPTION: [u8; 2] = [1, 1];

    let ([a, b, c, d, e, f], [.., x, y, z]) = (mac.octets(), ip.octets());
    let source = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f];
    let group = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, x, y, z];
    let body = [&ip.octets()[..], &SOURCE_MAC_OPTION, &mac.octets()].concat();
    ndp(
        Icmpv6Type::NeighborSolicitation,
        (source.into(), mac),
        (group.into(), [0x33, 0x33, 0xff, x, y, z]),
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
