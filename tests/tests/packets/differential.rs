//! Generated packets through the programs, and through a model that shares no code with them.

use std::collections::HashSet;
use std::net::SocketAddr;

use etherparse::IpNumber;
use fastrand::Rng;
use lodestone_ebpf::DropReason as Why;
use lodestone_proto::agent as wire;

use crate::build::{Body, Packet, node_mac, packet, too_big};
use crate::rig::{Node, Outcome, VARIANTS, Variant};

const PACKETS: usize = 3000;
const HERE: u8 = 128;
const ELSEWHERE: u8 = 129;
const EMPTY: u8 = 130;
const HELD: u8 = 131;
const NOT_OURS: u8 = 20;

fn node(v: Variant) -> Node {
    let service = |host, pods: &[_]| v.service((v.public(host), 80).into(), 1, pods);
    let held = wire::Address { ports: vec![], l2: None, ..service(HELD, &[]) };
    let mut node = Node::new(1, v.hook);
    node.serve(&[
        service(HERE, &[(1, 2, true)]),
        service(ELSEWHERE, &[(2, 2, true)]),
        service(EMPTY, &[]),
        held,
    ]);
    node
}

fn generate(v: Variant, random: &mut Rng) -> (u8, Packet) {
    let host = random.choice([HERE, HERE, HERE, ELSEWHERE, EMPTY, HELD, NOT_OURS]).unwrap();
    let dst = SocketAddr::new(v.public(host), random.choice([80, 80, 80, 22]).unwrap());
    let flags = random.choice(["S", ".", "F.", "R"]).unwrap();
    let body = match random.u8(..8) {
        0..3 => Body::Tcp { flags, sequence: random.u32(..), acknowledged: random.u32(..) },
        3..5 => Body::Udp { checksum: v.ipv6 || random.bool() },
        5 => Body::Sctp(random.u8(..2)),
        6 => Body::Echo { reply: false },
        _ => Body::Raw(IpNumber::GRE),
    };
    let packet = Packet {
        ttl: random.choice([1, 2, 64, 255]).unwrap(),
        class: random.u8(..),
        payload: (0..random.choice([3, 4, 100, 1399]).unwrap()).map(|_| random.u8(..)).collect(),
        options: random.u8(..4) == 0,
        ..packet(v.client(random.u16(1..40)), dst, body)
    };
    (host, packet)
}

/// Predicts the fate of a packet from the wire: a drop, or whether it is sent back out and as what.
fn model(v: Variant, host: u8, packet: &Packet) -> Result<(bool, Packet), Why> {
    let sent = packet.clone();
    match (host, &packet.body, packet.dst.port()) {
        (NOT_OURS, ..) => Ok((false, sent)),
        (HELD, ..) => Err(Why::Unattached),
        (_, Body::Raw(_), _) => Err(Why::UnsupportedProtocol),
        (_, Body::Echo { .. }, _) => {
            let pong =
                Packet { src: sent.dst, dst: sent.src, body: Body::Echo { reply: true }, ..sent };
            Ok((true, pong.outbound().ttl(64)))
        }
        (_, _, 22) => Err(Why::ClosedPort),
        (HERE, ..) => Ok((false, sent.dst(v.pod(1, 2)))),
        _ if packet.ttl == 1 => Err(Why::TtlExpired),
        (EMPTY, ..) => Err(Why::NoEndpoint),
        _ => Ok((true, sent.macs(node_mac(1), node_mac(2)).ttl(packet.ttl.min(129) - 1))),
    }
}

#[test]
fn the_programs_agree_with_the_model() {
    for (seed, v) in (0..).zip(VARIANTS) {
        let (mut random, mut node) = (Rng::with_seed(seed), node(v));
        let mut outcomes = HashSet::new();
        for _ in 0..PACKETS {
            let (host, sent) = generate(v, &mut random);
            let expected = match model(v, host, &sent) {
                Ok((false, packet)) => Outcome::Passed(packet.bytes()),
                Ok((true, packet)) => Outcome::Turned(packet.bytes()),
                Err(reason) => Outcome::Dropped(reason),
            };
            assert_eq!(node.receive(&sent.bytes()), expected, "seed {seed}: {sent:?}");
            outcomes.insert(format!("{expected:?}").split(['[', ')']).next().map(String::from));

            if host == HERE && matches!(expected, Outcome::Passed(_)) {
                let reply = Packet { src: v.pod(1, 2), dst: sent.src, ..sent.clone() }.outbound();
                let left = reply.clone().src(sent.dst);
                assert_eq!(
                    node.transmit(&reply.bytes()),
                    Outcome::Passed(left.bytes()),
                    "{reply:?}"
                );
                // SCTP is skipped: a quoted packet keeps its old CRC, which no receiver can check.
                if !matches!(sent.body, Body::Sctp(_)) && sent.payload.len() <= 100 {
                    let [error, delivered] =
                        [left, reply].map(|quoted| too_big(v.public(1), quoted).bytes());
                    assert_eq!(node.receive(&error), Outcome::Passed(delivered));
                }
            }
        }
        assert_eq!(outcomes.len(), 7, "{outcomes:?}");
    }
}

#[test]
fn no_mangled_packet_for_a_public_address_reaches_the_node_itself() {
    for (seed, v) in (0..).zip(VARIANTS) {
        let (mut random, mut node) = (Rng::with_seed(seed), node(v));
        let (destination, header_end) = if v.ipv6 { (38..54, 54) } else { (30..34, 34) };
        let mut dropped = 0;
        for _ in 0..PACKETS {
            let (host, sent) = generate(v, &mut random);
            let mut frame = sent.bytes();
            for at in (0..random.u8(..4))
                .map(|_| random.usize(14..frame.len().min(80)))
                .collect::<Vec<_>>()
            {
                frame[at] = if destination.contains(&at) { frame[at] } else { random.u8(..) };
            }
            if random.bool() {
                frame.truncate(random.usize(header_end..=frame.len()));
            }
            match node.receive(&frame) {
                Outcome::Passed(out) if host == NOT_OURS => assert_eq!(out, frame),
                Outcome::Passed(out) => {
                    assert_ne!(out[destination.clone()], frame[destination.clone()], "{frame:02x?}")
                }
                outcome => {
                    assert_ne!(host, NOT_OURS);
                    dropped += usize::from(outcome == Outcome::Dropped(Why::Malformed));
                }
            }
        }
        assert!(dropped > PACKETS / 10);
    }
}
