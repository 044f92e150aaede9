//! Whole addresses, shared identities and gateways.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use etherparse::IpNumber;

use lodestone_ebpf::DropReason as Why;
use lodestone_proto::agent::{self as wire, pod::Mode};

use crate::build::{Body, Packet, ends_of, node_mac, packet, tcp, too_big, udp};
use crate::network::pod_link;
use crate::rig::{
    LIMITS, NodeWithPods, Outcome, VARIANTS, identity, in_each_variant, reply_to, snapshot,
    with_ports,
};
use crate::table::{check, from_wire};

fn of_every_protocol(src: SocketAddr, dst: SocketAddr) -> Vec<Packet> {
    let others = [IpNumber::GRE, IpNumber::ENCAPSULATING_SECURITY_PAYLOAD];
    with_ports(src, dst)
        .into_iter()
        .chain(others.map(|other| packet(src, dst, Body::Raw(other))))
        .collect()
}

#[test]
fn a_whole_address_takes_and_sends_every_protocol_with_its_ports_unchanged() {
    in_each_variant(|mut s| {
        let (public, pod) = (SocketAddr::new(s.v.public(128), 8080), s.pod(2));
        s.set(
            &[s.one_to_one(128, 1, 2), s.one_to_one(129, 2, 2)],
            vec![identity(2, Mode::OneToOne, &[public.ip()])],
        );
        for sent in of_every_protocol(pod, s.remote) {
            let left = sent.clone().src(public);
            s.leaves_as(2, sent.clone(), left.clone());
            let rows = [
                from_wire("an error", too_big(s.v.public(1), left.clone()))
                    .passes_as(too_big(s.v.public(1), sent.clone())),
                from_wire("its answer", reply_to(&left)).passes_as(reply_to(&sent)),
            ];
            check(&mut s.node, s.v, rows);
        }
        for request in of_every_protocol(s.v.client(40_000), public) {
            let delivered = request.clone().dst(pod);
            let elsewhere = request.clone().dst((s.v.public(129), 8080).into());
            let steered = elsewhere.clone().macs(node_mac(1), node_mac(2)).ttl(59);
            let rows = [
                from_wire("a call", request.clone()).passes_as(delivered.clone()),
                from_wire("for another node's pod", elsewhere).turns_round_as(steered),
            ];
            check(&mut s.node, s.v, rows);
            s.leaves_as(2, reply_to(&delivered), reply_to(&request));
        }
        let tail = Packet {
            payload: vec![7; 100],
            fragment: Some((64, 108)),
            ..udp(s.v.client(5), public)
        };
        check(
            &mut s.node,
            s.v,
            [from_wire("a fragment before its first", tail.clone()).passes_as(tail.dst(pod))],
        );
    });
}

#[test]
fn each_reply_leaves_from_the_address_that_was_called() {
    in_each_variant(|mut s| {
        let [first, second] = [128, 129].map(|host| SocketAddr::new(s.v.public(host), 8080));
        s.set(
            &[s.one_to_one(128, 1, 2), s.one_to_one(129, 1, 2)],
            vec![identity(2, Mode::OneToOne, &[first.ip()])],
        );
        for called in [second, first] {
            for request in
                of_every_protocol(s.v.client(40_000 + u16::from(called == first)), called)
            {
                s.node.receive(&request.bytes());
                s.leaves_as(2, reply_to(&request).src(s.pod(2)), reply_to(&request));
            }
        }
        s.leaves_as(2, tcp(s.pod(2), s.remote, "S"), tcp(first, s.remote, "S"));
    });
}

#[test]
fn a_whole_address_takes_its_connections_to_the_next_pod() {
    in_each_variant(|mut s| {
        let public = SocketAddr::new(s.v.public(128), 8080);
        let segment = tcp(s.remote, public, ".");
        for (holder, other) in [(2, 3), (3, 2)] {
            let pods = vec![
                identity(holder, Mode::OneToOne, &[public.ip()]),
                identity(other, Mode::OneToOne, &[]),
            ];
            s.set(&[s.one_to_one(128, 1, holder)], pods);
            let delivered = segment.clone().dst(s.pod(holder));
            check(
                &mut s.node,
                s.v,
                [from_wire("mid-stream", segment.clone()).passes_as(delivered)],
            );
            s.leaves_as(holder, tcp(s.pod(holder), s.remote, "."), tcp(public, s.remote, "."));
            assert_eq!(s.send(other, &tcp(s.pod(other), s.remote, ".")), Err(Why::NoIdentity));
        }
    });
}

#[test]
fn pods_share_an_address_and_only_answers_come_back() {
    in_each_variant(|mut s| {
        let public = s.v.public(128);
        s.set(&[s.shared(128)], [2, 3].map(|pod| identity(pod, Mode::Shared, &[public])).into());
        for (first, second) in
            with_ports(s.pod(2), s.remote).into_iter().zip(with_ports(s.pod(3), s.remote))
        {
            let sources = [
                s.leaves_on_our_block(2, &first, public),
                s.leaves_on_our_block(3, &second, public),
            ];
            assert_ne!(sources[0], sources[1]);
            let other_host = SocketAddr::new(s.v.public(1), 53);
            assert_eq!(
                s.leaves_on_our_block(2, &first.clone().dst(other_host), public),
                sources[0],
                "RFC 4787 REQ-1"
            );

            for (sent, source) in [first, second].into_iter().zip(sources) {
                let (left, router) = (sent.clone().src(source), s.v.public(1));
                let for_node2 = reply_to(&left).dst((public, 51_200).into());
                let rows = [
                    from_wire("the answer", reply_to(&left)).passes_as(reply_to(&sent)),
                    from_wire("an error", too_big(router, left.clone()))
                        .passes_as(too_big(router, sent)),
                    from_wire("from a stranger", reply_to(&left).src((s.v.public(9), 443).into()))
                        .gets_dropped(Why::Unsolicited),
                    from_wire("for no one's block", reply_to(&left).dst((public, 22).into()))
                        .gets_dropped(Why::Unsolicited),
                    from_wire("for node2's block", for_node2.clone())
                        .turns_round_as(for_node2.macs(node_mac(1), node_mac(2)).ttl(59)),
                ];
                check(&mut s.node, s.v, rows);
            }
        }
        let gre = packet(s.pod(2), s.remote, Body::Raw(IpNumber::GRE));
        assert_eq!(s.send(2, &gre), Err(Why::UnsupportedProtocol));
    });
}

#[test]
fn an_identity_applies_only_to_its_destinations() {
    in_each_variant(|mut s| {
        let (public, pod) = (s.v.public(128), s.pod(2));
        let networks = |networks: &[&str]| networks.iter().map(ToString::to_string).collect();
        let client = ["198.51.100.2/32", "2001:db8:100::2/128"];
        let (its_subnet, elsewhere) =
            (["198.51.100.0/24", "2001:db8:100::/64"], ["192.0.2.0/24", "fd00:9::/64"]);
        let other_family = if s.v.ipv6 { ["0.0.0.0/0"] } else { ["::/0"] };
        for (included, excluded, applies) in [
            (&[][..], &[][..], true),
            (&its_subnet, &elsewhere, true),
            (&[], &other_family, true),
            (&elsewhere, &[], false),
            (&other_family, &[], false),
            (&its_subnet, &client, false),
            (&client, &its_subnet, false),
        ] {
            let (destinations, excluded_destinations) = (networks(included), networks(excluded));
            s.set(
                &[s.shared(128)],
                vec![wire::Pod {
                    destinations,
                    excluded_destinations,
                    ..identity(2, Mode::Shared, &[public])
                }],
            );
            if applies {
                s.leaves_on_our_block(2, &udp(pod, s.remote), public);
            } else {
                s.leaves_as(2, udp(pod, s.remote), udp(pod, s.remote));
            }
            let to_a_pod = udp(pod, s.pod(3));
            assert_eq!(s.send(2, &to_a_pod), Ok((pod_link(3), to_a_pod.ttl(59).network())));
        }
    });
}

#[test]
fn a_destination_that_an_identity_loses_gets_no_more_replies_in() {
    in_each_variant(|mut s| {
        let (sent, public) = (udp(s.pod(2), s.remote), s.v.public(128));
        let pod = identity(2, Mode::Shared, &[public]);
        s.set(&[s.shared(128)], vec![pod.clone()]);
        let reply = udp(s.remote, s.leaves_on_our_block(2, &sent, public)).bytes();
        assert!(!matches!(s.node.receive(&reply), Outcome::Dropped(_)));

        let excluded_destinations = vec![ipnet::IpNet::from(s.remote.ip()).to_string()];
        let pods = vec![wire::Pod { excluded_destinations, ..pod }];
        s.node.programmer.accept(wire::Update { pods, ..snapshot(&[s.shared(128)]) });
        s.node.program();
        assert!(matches!(s.node.receive(&reply), Outcome::Dropped(_)), "while netfilter follows");
        s.node.follow_narrowings();
        assert!(matches!(s.node.receive(&reply), Outcome::Dropped(_)), "afterwards");
        s.leaves_as(2, sent.clone(), sent);
    });
}

#[test]
fn every_port_is_used_before_any_flow_fails_and_more_are_asked_for_early() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _context = runtime.enter();
    let mut s = NodeWithPods::new(VARIANTS[0]);
    let mut pressure =
        lodestone_agent::datapath::notifications(&mut s.node.programs.open_maps().programs)
            .unwrap();
    let public = s.v.public(128);
    s.set(&[s.shared(128)], vec![identity(2, Mode::Shared, &[public])]);
    let request = |s: &NodeWithPods, port| udp((s.pod(2).ip(), port).into(), s.remote);

    let mut used = BTreeSet::new();
    for port in 1..=256 {
        used.insert(s.leaves_on_our_block(2, &request(&s, port), public));
        if port == 200 {
            // An earlier test may have left notifications of other kinds.
            let mut notes = std::iter::from_fn(|| {
                runtime
                    .block_on(tokio::time::timeout(xtask::process::PATIENCE, pressure.recv()))
                    .ok()?
            });
            let asked = notes.find(|note| note.kind == lodestone_ebpf::Notification::PORT_PRESSURE);
            assert_eq!(asked.unwrap().address, public.into());
        }
    }
    assert_eq!(used.len(), 256);
    assert_eq!(s.send(2, &request(&s, 257)), Err(Why::NoFreePort));
    s.leaves_on_our_block(2, &request(&s, 257).dst(s.v.client(444)), public);
}

#[test]
fn no_pod_gains_by_forging_and_no_answer_reaches_the_next_owner_of_an_address() {
    in_each_variant(|mut s| {
        let public = s.v.public(128);
        let others = identity(3, Mode::Shared, &[s.v.public(129)]);
        s.set(&[s.shared(128), s.shared(129)], vec![identity(2, Mode::Shared, &[public]), others]);
        let sent = udp(s.pod(2), s.remote);
        let source = s.leaves_on_our_block(2, &sent, public);
        for forger in [3, 4] {
            for forged in [s.pod(2), source] {
                assert_eq!(s.send(forger, &udp(forged, s.remote)), Err(Why::ForgedSource));
            }
        }

        let link = s.node.local.sandboxes.remove(&pod_link(2)).unwrap();
        s.node.local.links.remove(&pod_link(2));
        s.node.local.sandboxes.get_mut(&pod_link(4)).unwrap().pod.addresses = link.pod.addresses;
        s.node.program();
        check(
            &mut s.node,
            s.v,
            [from_wire("a late answer", udp(s.remote, source)).gets_dropped(Why::EndpointGone)],
        );
    });
}

#[test]
fn a_pod_that_is_no_longer_listed_stays_blocked_until_the_controller_confirms() {
    let mut s = NodeWithPods::new(VARIANTS[0]);
    let (sent, public) = (udp(s.pod(2), s.remote), s.v.public(128));
    s.set(&[s.shared(128)], vec![identity(2, Mode::Shared, &[public])]);
    let source = s.leaves_on_our_block(2, &sent, public);

    s.node = s.node.restarted(LIMITS);
    s.node.program();
    assert_eq!(
        s.leaves_on_our_block(2, &sent, public),
        source,
        "after a restart, with no controller"
    );

    s.set(&[s.shared(128)], vec![]);
    assert_eq!(s.send(2, &sent), Err(Why::NoIdentity));
    let withheld = s.node.programmer.withheld()[0].uid.clone();
    s.node.programmer.release(withheld);
    s.node.program();
    assert_eq!(s.send(2, &sent), Err(Why::NoIdentity), "until the CNI masquerades it");
    s.node.follow_narrowings();
    s.leaves_as(2, sent.clone(), sent);
}

#[test]
fn two_networks_with_the_same_addresses_each_leave_as_their_own() {
    in_each_variant(|mut s| {
        let gateways = [(2, s.v.public(128)), (3, s.v.public(129))];
        s.set(
            &[s.shared(128), s.shared(129)],
            gateways.map(|(pod, public)| identity(pod, Mode::Gateway, &[public])).into(),
        );
        // One private host even has the same address as a pod with an identity.
        let private = s.pod(3);
        let hosts = [private, SocketAddr::new(s.v.pod(7, 7).ip(), private.port()), s.pod(2)];
        for (gateway, public) in gateways {
            let requests = hosts.map(|host| with_ports(host, s.remote)).into_iter().flatten();
            let requests: Vec<_> = requests
                .map(|sent| (s.leaves_on_our_block(gateway, &sent, public), sent))
                .collect();
            for (source, sent) in requests {
                let left = sent.clone().src(source);
                let router = s.v.public(1);
                for (arrives, expected) in [
                    (reply_to(&left), reply_to(&sent)),
                    (too_big(router, left), too_big(router, sent)),
                ] {
                    let Outcome::Passed(routed) = s.node.receive(&arrives.bytes()) else {
                        panic!("{arrives:?}")
                    };
                    if matches!(arrives.body, Body::Udp { .. }) {
                        assert_eq!(
                            ends_of(&routed).1.ip(),
                            s.pod(gateway).ip(),
                            "the CNI sees the gateway"
                        );
                    }
                    assert_eq!(
                        s.node.hand_to_gateway(gateway, &routed),
                        Outcome::Passed(expected.bytes())
                    );
                }
            }
        }
    });
}
