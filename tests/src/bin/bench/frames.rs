//! The frames that benchmarks send, and those that they expect back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use lodestone_tests::{Family, Host};
use macaddr::MacAddr6;
use xtask::lab::Subnet;

/// The start of a frame, and a mask of the bits that must match.
pub type Pattern = [[u8; 56]; 2];

/// The client's frames in a short connection: SYN, request, FIN and the last ACK.
pub const SEGMENTS: u32 = 4;

pub fn mac(host: Host) -> [u8; 6] {
    mac_in(Subnet::Public, host)
}

pub fn mac_in(subnet: Subnet, host: Host) -> [u8; 6] {
    subnet.mac(host).parse::<MacAddr6>().expect("the lab's MACs are valid").into_array()
}

/// Builds the headers of a frame that the router sends to `node`.
fn headers(node: Host, src: IpAddr, dst: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let ethernet = PacketBuilder::ethernet2(mac(Host::Router), mac(node));
    match (src, dst) {
        (IpAddr::V4(src), IpAddr::V4(dst)) => ethernet.ipv4(src.octets(), dst.octets(), 63),
        (IpAddr::V6(src), IpAddr::V6(dst)) => ethernet.ipv6(src.octets(), dst.octets(), 63),
        _ => unreachable!("one family at a time"),
    }
}

/// A UDP frame of `size` bytes.
pub fn datagram(node: Host, src: SocketAddr, dst: SocketAddr, size: usize) -> Vec<u8> {
    let builder = headers(node, src.ip(), dst.ip()).udp(src.port(), dst.port());
    let (payload, mut frame) = (vec![0x5a; size - builder.size(0)], Vec::new());
    builder.write(&mut frame, &payload).expect("a vector takes any write");
    frame
}

/// A datagram of the flow with this number. Flows take the targets in turn.
pub fn request(node: Host, targets: &[SocketAddr], flow: u32, size: usize) -> Vec<u8> {
    let target = targets[flow as usize % targets.len()];
    datagram(node, client(Family::of(target.ip()), flow), target, size)
}

/// The frame at `step` of a connection to a server that echoes.
pub fn segment(node: Host, src: SocketAddr, dst: SocketAddr, step: u32) -> Vec<u8> {
    const REQUEST: [u8; 32] = [0x5a; 32];
    let tcp = |at| headers(node, src.ip(), dst.ip()).tcp(src.port(), dst.port(), at, u16::MAX);
    let end = 1 + REQUEST.len() as u32;
    let (builder, payload) = match step {
        0 => (tcp(0).syn(), &[][..]),
        1 => (tcp(1).ack(1), &REQUEST[..]),
        2 => (tcp(end).ack(end).fin(), &[][..]),
        _ => (tcp(end + 1).ack(end + 1), &[][..]),
    };
    let mut frame = Vec::new();
    builder.write(&mut frame, payload).expect("a vector takes any write");
    // A NIC pads a short frame.
    frame.resize(frame.len().max(60), 0);
    frame
}

/// Returns a distinct client address and port beyond the router for each number.
pub fn client(family: Family, number: u32) -> SocketAddr {
    const PORTS: u32 = 1 << 14;
    let ip: IpAddr = match Host::Client.address(family) {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() + number / PORTS).into(),
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() + u128::from(number / PORTS)).into(),
    };
    SocketAddr::new(ip, (20_000 + number % PORTS) as u16)
}

/// A pattern for a datagram of this size, sent to `mac` and to one of `dst`.
pub fn arriving_at(mac: [u8; 6], dst: &[IpAddr], size: usize) -> Pattern {
    let fields = if dst[0].is_ipv4() { [12..18, 23..24, 30..34] } else { [12..14, 18..21, 38..54] };
    like(mac, &Vec::from_iter(dst.iter().map(|ip| SocketAddr::new(*ip, 0))), size, fields)
}

/// A pattern for a packet that is sent to the router from one of `src`.
pub fn reply_from(src: &[SocketAddr]) -> Pattern {
    let fields = if src[0].is_ipv4() { [12..14, 26..30, 34..36] } else { [12..14, 22..38, 54..56] };
    like(mac(Host::Router), src, 64, fields)
}

/// Builds a pattern that matches `mac`, and the bits of `fields` that all `ends` have in common.
fn like(mac: [u8; 6], ends: &[SocketAddr], size: usize, fields: [Range<usize>; 3]) -> Pattern {
    let mut examples = ends.iter().map(|end| datagram(Host::Router, *end, *end, size));
    let first = examples.next().expect("there is an end");
    let matters = |at| at < 6 || fields.iter().any(|field| field.contains(&at));
    let mut mask: [u8; _] = std::array::from_fn(|at| 0xff * u8::from(matters(at)));
    for example in examples {
        (0..mask.len()).for_each(|at| mask[at] &= !(first[at] ^ example[at]));
    }
    [std::array::from_fn(|at| *mac.get(at).unwrap_or(&first[at])), mask]
}
