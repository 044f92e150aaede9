//! Steering, delivery and replies, one packet at a time.

use std::net::SocketAddr;

use etherparse::IpNumber;
use lodestone_ebpf::{DropReason as Why, Traffic};
use lodestone_proto::agent as wire;

use crate::build::{Body, Packet, ROUTER, ends_of, node_mac, packet, tcp, too_big, udp};
use crate::rig::{Node, Outcome, VARIANTS, Variant};
use crate::table::{check, from_pod, from_wire};

/// What node1 serves.
struct Services {
    node: Node,
    /// A Service whose pod is on node1.
    here: SocketAddr,
    /// The same pod, behind another address.
    alias: SocketAddr,
    /// A Service whose pod is on node2.
    elsewhere: SocketAddr,
    empty: SocketAddr,
    unready: SocketAddr,
    held: SocketAddr,
    pod: SocketAddr,
    client: SocketAddr,
}

fn in_each_variant(test: impl Fn(Variant, Services)) {
    for v in VARIANTS {
        let [here, alias, elsewhere, empty, unready, held] =
            [128, 129, 130, 131, 132, 133].map(|host| (v.public(host), 80).into());
        let mut node = Node::new(1, v.hook);
        node.serve(&[
            v.service(here, 1, &[(1, 2, true)]),
            v.service(alias, 1, &[(1, 2, true)]),
            v.service(elsewhere, 1, &[(2, 2, true)]),
            v.service(empty, 1, &[]),
            v.service(unready, 1, &[(1, 3, false)]),
            wire::Address { ports: vec![], l2: None, ..v.service(held, 1, &[]) },
        ]);
        let (pod, client) = (v.pod(1, 2), v.client(40_000));
        test(v, Services { node, here, alias, elsewhere, empty, unready, held, pod, client });
    }
}

fn to_node2(packet: Packet) -> Packet {
    packet.macs(node_mac(1), node_mac(2)).ttl(59)
}

#[test]
fn steers_to_the_pods_node() {
    in_each_variant(|v, Services { mut node, elsewhere, client, .. }| {
        let (syn, datagram) = (tcp(client, elsewhere, "S"), udp(client, elsewhere));
        let error = too_big(v.public(1), tcp(elsewhere, client, "."));
        let rows = [
            from_wire("TCP", syn.clone()).turns_round_as(to_node2(syn.clone())),
            from_wire("UDP", datagram.clone()).turns_round_as(to_node2(datagram)),
            from_wire("an ICMP error", error.clone()).turns_round_as(to_node2(error)),
            from_pod("from inside", syn.clone().outbound()).passes_as(to_node2(syn.clone())),
            from_wire("last hop", syn.clone().ttl(1)).gets_dropped(Why::TtlExpired),
            from_wire("flooded, for another node", syn.macs(ROUTER, node_mac(3))).stays_untouched(),
        ];
        check(&mut node, v, rows);
        let expected = Traffic { steered_packets: 4, dropped_packets: 1, ..Traffic::default() };
        assert_eq!(node.traffic(elsewhere.ip()), expected);
    });
}

#[test]
fn delivers_with_the_clients_address_and_replies_as_the_public_one() {
    in_each_variant(|v, Services { mut node, here, pod, client, .. }| {
        let shapes: [fn(Packet) -> Packet; 6] = [
            |segment| segment,
            |segment| Packet { options: true, ..segment },
            |segment| Packet { payload: vec![0xff; 1400], ..segment },
            |segment| Packet { body: Body::Udp { checksum: true }, ..segment },
            |segment| Packet { body: Body::Udp { checksum: true }, options: true, ..segment },
            |segment| Packet { body: Body::Udp { checksum: false }, ..segment },
        ];
        let mut bytes = 0;
        for shape in shapes {
            let request = shape(tcp(client, here, "S"));
            let reply = shape(tcp(pod, client, "S.")).outbound();
            bytes += request.bytes().len() as u64 - 14;
            let rows = [
                from_wire("request", request.clone()).passes_as(request.dst(pod)),
                from_pod("reply", reply.clone()).passes_as(reply.src(here)),
            ];
            check(&mut node, v, rows);
        }
        let counted = node.traffic(here.ip());
        assert_eq!([counted.in_packets, counted.out_packets], [6, 6]);
        assert_eq!([counted.in_bytes, counted.out_bytes], [bytes, bytes]);
    });
}

/// Two payload bytes take a checksum through every value, zero included.
#[test]
fn keeps_checksums_right_at_their_edge_values() {
    in_each_variant(|v, Services { mut node, here, pod, client, .. }| {
        for (template, offset) in [(udp(client, here), 6), (tcp(client, here, "."), 16)] {
            let with =
                |word: u16| Packet { payload: word.to_be_bytes().into(), ..template.clone() };
            let at = 14 + if v.ipv6 { 40 } else { 20 } + offset;
            let checksum =
                |packet: Packet| u16::from_be_bytes([at, at + 1].map(|i| packet.bytes()[i]));
            // A payload equal to the checksum without it makes the checksum zero.
            for zeroing in [checksum(with(0)), checksum(with(0).dst(pod))] {
                let words = [zeroing.wrapping_sub(1), zeroing, zeroing.wrapping_add(1)];
                check(
                    &mut node,
                    v,
                    words.map(|w| from_wire("edge", with(w)).passes_as(with(w).dst(pod))),
                );
            }
        }
    });
}

#[test]
fn translates_icmp_errors_both_ways() {
    in_each_variant(|v, Services { mut node, here, pod, client, .. }| {
        let (router, this_node) = (v.public(1), v.public(11));
        for request in [tcp(client, here, "S"), udp(client, here)] {
            let delivered = request.clone().dst(pod);
            let reply = request.clone().src(pod).dst(client);
            let about_reply = too_big(router, reply.clone().src(here));
            let about_request = too_big(here.ip(), request.clone()).outbound();
            let rows = [
                from_wire("no flow yet", about_reply.clone()).gets_dropped(Why::OrphanIcmpError),
                from_wire("request", request).passes_as(delivered.clone()),
                from_wire("from a router", about_reply.clone()).passes_as(too_big(router, reply)),
                from_pod("from the pod", too_big(pod.ip(), delivered.clone()).outbound())
                    .passes_as(about_request.clone()),
                from_pod("from the node", too_big(this_node, delivered).outbound())
                    .passes_as(about_request),
                from_wire("quoting another address", about_reply.dst((v.public(129), 0).into()))
                    .gets_dropped(Why::OrphanIcmpError),
            ];
            check(&mut node, v, rows);
        }
    });
}

#[test]
fn follows_fragments_by_their_first() {
    in_each_variant(|v, Services { mut node, here, elsewhere, pod, client, .. }| {
        let halves = |whole: Packet| {
            let half =
                |range| Packet { payload: vec![7; 100], fragment: Some(range), ..whole.clone() };
            [half((0, 64)), half((64, 108))]
        };
        let [_, orphan] = halves(udp(client, here));
        check(
            &mut node,
            v,
            [from_wire("before its first", orphan).gets_dropped(Why::OrphanFragment)],
        );
        let steered = halves(udp(client, elsewhere));
        check(
            &mut node,
            v,
            steered.map(|p| from_wire("steered", p.clone()).turns_round_as(to_node2(p))),
        );
        let requests = halves(udp(client, here));
        check(
            &mut node,
            v,
            requests.map(|p| from_wire("request", p.clone()).passes_as(p.dst(pod))),
        );
        let replies = halves(udp(pod, client).outbound());
        check(&mut node, v, replies.map(|p| from_pod("reply", p.clone()).passes_as(p.src(here))));
    });
}

#[test]
fn answers_ping_only_while_attached() {
    in_each_variant(|v, Services { mut node, empty, held, client, .. }| {
        let ping = |dst| packet(client, dst, Body::Echo { reply: false });
        let pong = packet(empty, client, Body::Echo { reply: true }).ttl(64);
        let rows = [
            from_wire("attached", ping(empty)).turns_round_as(pong.clone().outbound()),
            from_pod("from inside", ping(empty).outbound()).turns_round_as(pong),
            from_wire("held", ping(held)).gets_dropped(Why::Unattached),
        ];
        check(&mut node, v, rows);
    });
}

#[test]
fn drops_and_counts_what_it_cannot_serve() {
    in_each_variant(|v, Services { mut node, here, empty, unready, held, client, .. }| {
        let mut truncated = tcp(client, here, "S").bytes();
        truncated.pop();
        let headless =
            Packet { payload: vec![0; 19], ..packet(client, here, Body::Raw(IpNumber::TCP)) };
        let rows = [
            from_wire("held", tcp(client, held, "S")).gets_dropped(Why::Unattached),
            from_pod("held, from inside", udp(client, held).outbound())
                .gets_dropped(Why::Unattached),
            from_wire("the node's own port", tcp(client, (here.ip(), 22).into(), "S"))
                .gets_dropped(Why::ClosedPort),
            from_wire("no pods", tcp(client, empty, "S")).gets_dropped(Why::NoEndpoint),
            from_wire("no ready pods", tcp(client, unready, "S")).gets_dropped(Why::NoEndpoint),
            from_wire("no ready pods, UDP", udp(client, unready)).gets_dropped(Why::NoEndpoint),
            from_wire("GRE", packet(client, here, Body::Raw(IpNumber::GRE)))
                .gets_dropped(Why::UnsupportedProtocol),
            from_wire("shorter than it says", truncated).gets_dropped(Why::Malformed),
            from_wire("short of a TCP header", headless).gets_dropped(Why::Malformed),
            from_pod("posing as an address", udp(here, client).outbound())
                .gets_dropped(Why::ForgedSource),
            from_pod("posing as a held one", udp(held, client).outbound())
                .gets_dropped(Why::ForgedSource),
        ];
        check(&mut node, v, rows);
    });
}

#[test]
fn leaves_other_traffic_alone() {
    in_each_variant(|v, Services { mut node, here, pod, client, .. }| {
        let kubelet = (v.public(11), 10_250).into();
        let mut other_ether_type = tcp(client, here, "S").bytes();
        other_ether_type[12..14].copy_from_slice(&[0x88, 0xcc]);
        let rows = [
            from_wire("to the node", tcp(client, kubelet, "S")).stays_untouched(),
            from_pod("from the node", tcp(kubelet, client, "S.").outbound()).stays_untouched(),
            from_wire("to the pod itself", tcp(client, pod, "S")).stays_untouched(),
            from_pod("from the pod itself", tcp(pod, client, "S.").outbound()).stays_untouched(),
            from_pod("an error", too_big(kubelet.ip(), udp(client, kubelet)).outbound())
                .stays_untouched(),
            from_wire("not IP", other_ether_type).stays_untouched(),
        ];
        check(&mut node, v, rows);
    });
}

#[test]
fn an_old_flow_does_not_capture_a_direct_connection() {
    in_each_variant(|v, Services { mut node, here, pod, client, .. }| {
        for request in [tcp(client, here, "S"), udp(client, here)] {
            let direct = request.clone().dst(pod);
            let rows = [
                from_wire("by the public address", request).passes_as(direct.clone()),
                from_wire("then directly", direct.clone()).stays_untouched(),
                from_pod("its reply", direct.src(pod).dst(client).outbound()).stays_untouched(),
            ];
            check(&mut node, v, rows);
        }
    });
}

#[test]
fn one_client_port_reaches_one_pod_by_two_addresses() {
    in_each_variant(|v, Services { mut node, here, alias, pod, client, .. }| {
        node.receive(&tcp(client, here, "S").bytes());
        let Outcome::Passed(second) = node.receive(&tcp(client, alias, "S").bytes()) else {
            panic!()
        };
        let (remapped, _) = ends_of(&second);
        assert_eq!(remapped.ip(), client.ip());
        assert_ne!(remapped.port(), client.port());
        assert_eq!(second, tcp(remapped, pod, "S").bytes());

        let reply = |src, dst| tcp(src, dst, "S.").outbound();
        let rows = [
            from_pod("to the first", reply(pod, client)).passes_as(reply(here, client)),
            from_pod("to the second", reply(pod, remapped)).passes_as(reply(alias, client)),
        ];
        check(&mut node, v, rows);
    });
}

#[test]
fn a_client_that_the_reply_would_reach_past_us_is_source_translated() {
    in_each_variant(|v, Services { mut node, here, pod, .. }| {
        let own = node_mac(1);
        let neighbour = SocketAddr::new(v.pod(1, 9).ip(), 40_001);
        let as_seen = SocketAddr::new(here.ip(), 40_001);
        let local_pod = [
            from_pod("request", tcp(neighbour, here, "S").outbound())
                .turns_round_as(tcp(as_seen, pod, "S").macs(own, own)),
            from_pod("reply", tcp(pod, as_seen, "S.").macs(own, own))
                .turns_round_as(tcp(here, neighbour, "S.").macs(own, own)),
        ];
        check(&mut node, v, local_pod);

        let overlay_pod = SocketAddr::new(v.pod(2, 9).ip(), 40_002);
        let as_seen = SocketAddr::new(here.ip(), 40_002);
        let through_node2 = [
            from_wire("request", tcp(overlay_pod, here, "S").macs(node_mac(2), own))
                .passes_as(tcp(as_seen, pod, "S").macs(node_mac(2), own)),
            from_pod("reply", tcp(pod, as_seen, "S.").macs(own, own))
                .passes_as(tcp(here, overlay_pod, "S.").macs(own, node_mac(2))),
        ];
        check(&mut node, v, through_node2);
    });
}

#[test]
fn a_detached_address_sends_nothing_more() {
    in_each_variant(|v, Services { mut node, here, alias, pod, client, .. }| {
        node.receive(&udp(client, here).bytes());
        let held = wire::Address { ports: vec![], l2: None, ..v.service(here, 1, &[]) };
        node.serve(&[held, v.service(alias, 1, &[(1, 2, true)])]);
        let rows = [
            from_pod("reply", udp(pod, client).outbound()).gets_dropped(Why::EndpointGone),
            from_wire("request", udp(client, here)).gets_dropped(Why::Unattached),
        ];
        check(&mut node, v, rows);
    });
}
