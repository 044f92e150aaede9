//! Answers to ARP (RFC 826) and NDP (RFC 4861).
//!
//! The wire gets an answer only from the node that attracts the address. The node's own
//! requests are answered on their way out, as no node hears its own broadcasts.

use lodestone_ebpf::{AddressMode, Ip, Mac, Protocol};
use network_types::arp::ArpHdr;
use network_types::ip::Ipv6Hdr;

use crate::maps::{public, this_node, uplink};
use crate::packet::checksum::Delta;
use crate::packet::{Frame, IP_HEADER, Macs, Packet, Verdict, rewrite};

const NDP: u32 = IP_HEADER + Ipv6Hdr::LEN as u32;
const NDP_HOP_LIMIT: u8 = 255;

/// The MAC to answer with, if this node answers for `target`.
#[inline(always)]
fn our_answer<F: Frame>(frame: F, packet: &Packet, target: &Ip) -> Option<Mac> {
    let address = public(target).filter(|_| !frame.is_ahead_of_a_bond())?;
    let answers = if packet.from_inside {
        address.mode != AddressMode::UNATTACHED
    } else {
        address.attracted_on == frame.link() && this_node()?.isolated == 0
    };
    answers.then(|| uplink(frame.link())).flatten().map(|link| link.mac)
}

#[inline(never)]
pub fn answer_arp<F: Frame>(frame: F, packet: &Packet) -> Verdict {
    /// The fixed start of a request: Ethernet, IPv4, their address sizes, and the operation.
    const REQUEST: u64 = u64::from_ne_bytes([0, 1, 8, 0, 6, 4, 0, 1]);
    const REPLY: [u8; 2] = [0, 2];

    let Some(REQUEST) = frame.load(IP_HEADER) else { return Verdict::Pass };
    let Some(arp) = frame.load::<ArpHdr>(IP_HEADER) else { return Verdict::Pass };
    let target = Ip::v4(arp.tpa);
    // A gratuitous ARP is not a request. Answering another node's would take the address back.
    if target.is(&Ip::v4(arp.spa)) {
        return Verdict::Pass;
    }
    let Some(mac) = our_answer(frame, packet, &target) else { return Verdict::Pass };
    let reply =
        ArpHdr { oper: REPLY, sha: mac.octets(), spa: arp.tpa, tha: arp.sha, tpa: arp.spa, ..arp };
    let written = frame.store(IP_HEADER, reply);
    Verdict::Reflect.if_written(written.and(rewrite::macs(frame, mac, Mac::new(arp.sha))))
}

#[inline(always)]
pub fn may_be_ndp(packet: &Packet) -> bool {
    packet.ttl == NDP_HOP_LIMIT && packet.ipv6 && packet.tuple.protocol == Protocol::ICMPV6
}

verified_once! {
    /// Returns `Pass` unless the packet is a solicitation for an address that this node answers for.
    pub fn answer_ndp<F: Frame>(frame: F, packet: &Packet) -> Verdict {
        let frame = frame.cold();
        const SOLICITATION: u16 = u16::from_ne_bytes([135, 0]);

        let Some(SOLICITATION) = frame.load(NDP) else { return Verdict::Pass };
        let Some(target) = frame.load::<Ip>(NDP + 8) else { return Verdict::Pass };
        match our_answer(frame, packet, &target) {
            Some(mac) if !target.is_v4() => Verdict::Reflect.if_written(advertise(frame, packet, &target, mac)),
            _ => Verdict::Pass,
        }
    }
}

#[inline(always)]
fn advertise<F: Frame>(frame: F, packet: &Packet, target: &Ip, mac: Mac) -> Option<()> {
    const SIZE: u8 = 32;
    const SOLICITED: u8 = 0x40;
    const OVERRIDE: u8 = 0x20;
    const ALL_NODES: Ip = Ip([(0xff02u64 << 48).to_be(), 1u64.to_be()]);

    // Duplicate address detection asks from no address, and is answered to all.
    let (dst, dst_mac, flags) = if packet.tuple.src.is_unset() {
        (ALL_NODES, Mac::new([0x33, 0x33, 0, 0, 0, 1]), OVERRIDE)
    } else {
        (packet.tuple.src, frame.load::<Macs>(0)?.src, SOLICITED | OVERRIDE)
    };
    let ip = u64::from_ne_bytes([0x60, 0, 0, 0, 0, SIZE, Protocol::ICMPV6.0, NDP_HOP_LIMIT]);
    let head = u64::from_ne_bytes([136, 0, 0, 0, flags, 0, 0, 0]);
    let [a, b, c, d, e, f] = mac.octets();
    let option = u64::from_ne_bytes([2, 1, a, b, c, d, e, f]);

    let pseudo_header = u64::from_ne_bytes([0, 0, 0, SIZE, 0, 0, 0, Protocol::ICMPV6.0]);
    let sum_of = |ip: &Ip| Delta::of(ip.0[0]) + Delta::of(ip.0[1]);
    let sum = sum_of(target) + sum_of(&dst) + Delta::of(pseudo_header);
    let sum = sum + Delta::of(head) + sum_of(target) + Delta::of(option);

    frame.resize(NDP + u32::from(SIZE))?;
    rewrite::macs(frame, mac, dst_mac)?;
    frame.store(IP_HEADER, [ip, target.0[0], target.0[1], dst.0[0], dst.0[1]])?;
    frame.store(NDP, [head, target.0[0], target.0[1], option])?;
    frame.store(NDP + 2, !sum.folded())
}
