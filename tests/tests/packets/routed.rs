//! The tunnel to nodes in other subnets.

use std::net::SocketAddr;

use lodestone_agent::NodeId;
use lodestone_ebpf::{DropReason as Why, Probe, ProbeKey, tunnel};
use lodestone_proto::agent as wire;

use crate::build::{Body, Packet, ROUTER, ends_of, node_mac, packet, tcp, udp};
use crate::rig::{
    NODES as FAR, Node, Outcome, PROBE_KEY, VARIANTS, Variant, node_addresses, snapshot,
};
use crate::table::{check, from_pod, from_wire};

const KEY: ProbeKey = bytemuck::must_cast(PROBE_KEY);

fn end(v: Variant, node: u8, port: u16) -> SocketAddr {
    (node_addresses(node)[usize::from(v.ipv6)], port).into()
}

/// Encapsulates `inner`, as it is when it reaches the node `to`.
fn wrapped(v: Variant, from: SocketAddr, to: u8, inner: &Packet) -> Packet {
    let cookie = KEY.sign(&[u64::from_le_bytes(*b"LODEv1 >")]).to_ne_bytes();
    let outer = packet(from, end(v, to, tunnel::PORT), Body::Udp { checksum: false });
    Packet { payload: [&cookie[..], &inner.network()].concat(), ..outer }.macs(ROUTER, node_mac(to))
}

/// Checks what a node has sent into the tunnel, and returns it as the router hands it on.
#[track_caller]
fn through_the_router(
    v: Variant,
    outcome: Outcome,
    (from, to): (u8, u8),
    inner: &Packet,
) -> Vec<u8> {
    let (Outcome::Turned(mut frame) | Outcome::Passed(mut frame)) = outcome else {
        panic!("{outcome:?}")
    };
    let expected = wrapped(v, end(v, from, ends_of(&frame).0.port()), to, inner);
    let mut expected = Packet { class: inner.class & 0xfc, ..expected }.ttl(64).outbound().bytes();
    if !v.ipv6 {
        let mut header = etherparse::Ipv4Header::from_slice(&expected[14..]).unwrap().0;
        (header.identification, header.dont_fragment) = (0, true);
        header.header_checksum = header.calc_header_checksum();
        expected[14..34].copy_from_slice(&header.to_bytes());
    }
    assert_eq!(frame, expected, "{v:?}");
    frame[..12].copy_from_slice(&[node_mac(to), ROUTER].concat());
    frame
}

fn near_and_far(v: Variant) -> (Node, Node, SocketAddr) {
    let frontend = (v.public(128), 80).into();
    let [near, far] = [1, FAR].map(|number| {
        let mut node = Node::new(number, v.hook);
        node.serve(&[v.service(frontend, 1, &[(FAR, 2, true)])]);
        node
    });
    (near, far, frontend)
}

#[test]
fn a_request_goes_through_the_tunnel_and_its_reply_comes_back_by_the_holder() {
    for v in VARIANTS {
        let (mut near, mut far, frontend) = near_and_far(v);
        let (client, pod) = (v.client(40_000), v.pod(FAR, 2));
        let request = Packet { class: 0xb9, ..tcp(client, frontend, ".") };
        let steered = request.clone().ttl(59);
        let arriving = through_the_router(v, near.receive(&request.bytes()), (1, FAR), &steered);
        let delivered = steered.dst(pod).macs(tunnel::mac().octets(), node_mac(FAR));
        check(&mut far, v, [from_wire("out of the tunnel", arriving).passes_as(delivered)]);

        let reply = tcp(pod, client, ".").outbound();
        let left = reply.clone().src(frontend);
        let arriving = through_the_router(v, far.transmit(&reply.bytes()), (FAR, 1), &left);
        check(&mut near, v, [from_wire("relayed", arriving).turns_round_as(left)]);
    }
}

#[test]
fn under_bgp_a_reply_is_relayed_only_if_routers_would_filter_it() {
    for v in VARIANTS {
        let (_, mut far, frontend) = near_and_far(v);
        let routed =
            Some(wire::Routed { policy: "class".into(), announce: true, only_nodes: vec![] });
        let address =
            wire::Address { l2: None, routed, ..v.service(frontend, 1, &[(FAR, 2, true)]) };
        for (announcer, filters_sources, relayed) in
            [(2, false, false), (2, true, true), (FAR, true, false)]
        {
            let nodes = vec![format!("node{announcer}")];
            #[allow(clippy::needless_update, reason = "the policy has other fields")]
            let policy = wire::RoutePolicy {
                name: "class".into(),
                nodes,
                filters_sources,
                ..Default::default()
            };
            far.programmer.accept(wire::Update {
                route_policies: vec![policy],
                ..snapshot(std::slice::from_ref(&address))
            });
            far.program();
            far.receive(&udp(v.client(1), frontend).macs(ROUTER, node_mac(FAR)).bytes());
            let reply = udp(v.pod(FAR, 2), v.client(1)).outbound();
            let (outcome, left) = (far.transmit(&reply.bytes()), reply.src(frontend));
            if relayed {
                through_the_router(v, outcome, (FAR, announcer), &left);
            } else {
                assert_eq!(outcome, Outcome::Passed(left.bytes()));
            }
        }
    }
}

#[test]
fn the_tunnel_takes_only_nodes_packets_of_our_addresses() {
    for v in VARIANTS {
        let (_, mut far, frontend) = near_and_far(v);
        let (peer, request) = (end(v, 1, 50_000), udp(v.client(1), frontend));
        let mut no_cookie = wrapped(v, peer, FAR, &request);
        no_cookie.payload[0] ^= 1;
        let rows = [
            from_wire("from a masqueraded pod", no_cookie).stays_untouched(),
            from_wire("from no node", wrapped(v, v.client(1), FAR, &request))
                .gets_dropped(Why::TunnelRefused),
            from_wire("for a pod", wrapped(v, peer, FAR, &udp(v.client(1), v.pod(FAR, 2))))
                .gets_dropped(Why::TunnelRefused),
            from_wire("for the node", wrapped(v, peer, FAR, &udp(v.client(1), end(v, FAR, 22))))
                .gets_dropped(Why::TunnelRefused),
        ];
        check(&mut far, v, rows);
    }
}

#[test]
fn what_would_not_fit_goes_to_the_agent_and_handshakes_ask_for_less() {
    for v in VARIANTS {
        let (mut near, _, frontend) = near_and_far(v);
        let (fits, headers) =
            (1500 - tunnel::overhead(v.ipv6) as usize, if v.ipv6 { 48 } else { 28 });
        let of_size =
            |size: usize| Packet { payload: vec![7; size - headers], ..udp(v.client(1), frontend) };
        through_the_router(
            v,
            near.receive(&of_size(fits).bytes()),
            (1, FAR),
            &of_size(fits).ttl(59),
        );
        check(
            &mut near,
            v,
            [from_wire("one byte more", of_size(fits + 1)).gets_dropped(Why::TooBig)],
        );
        assert_eq!(near.last_punt, Some((fits as u16, of_size(fits + 1).network())));

        // With a local pod nothing is tunnelled, but the MSS is clamped anyway, because after a
        // failover the requests may be.
        near.serve(&[v.service(frontend, 1, &[(1, 2, true)])]);
        near.receive(&tcp(v.client(1), frontend, "S").bytes());
        let offering =
            |src, mss: u16| Packet { mss: Some(mss), ..tcp(src, v.client(1), "S.").outbound() };
        let limit = 1500 - tunnel::overhead(true) as u16 - if v.ipv6 { 60 } else { 40 };
        let rows = [
            from_pod("too large", offering(v.pod(1, 2), 1460)).passes_as(offering(frontend, limit)),
            from_pod("small enough", offering(v.pod(1, 2), 1200))
                .passes_as(offering(frontend, 1200)),
        ];
        check(&mut near, v, rows);
    }
}

#[test]
fn probes_are_answered_across_routers() {
    for v in VARIANTS {
        let (mut near, ..) = near_and_far(v);
        let (asker, asked) = (end(v, FAR, tunnel::PORT), end(v, 1, tunnel::PORT));
        let probe = |src, dst, kind| {
            let probe = Probe::signed(&KEY, kind, NodeId::of("node1").0, 77);
            Packet { payload: bytemuck::bytes_of(&probe).into(), ..udp(src, dst) }
        };
        let answer = probe(asked, asker, Probe::ANSWER).outbound().ttl(64);
        check(
            &mut near,
            v,
            [from_wire("a question", probe(asker, asked, Probe::QUESTION)).turns_round_as(answer)],
        );
    }
}
