//! What other pod networks do to packets before and after our programs. In these tests, packets
//! reach the uplink without our mark, as if another program had erased it.

use std::net::SocketAddr;

use lodestone_ebpf::DropReason as Why;
use lodestone_proto::agent::{self as wire, pod::Mode};
use xtask::process::{Run, command};

use crate::build::{Body, Packet, node_mac, tcp, udp};
use crate::network::{UPLINK, pod_link};
use crate::rig::{
    NodeWithPods, Outcome, identity, in_each_variant, node_addresses, reply_to, with_ports,
};
use crate::table::{check, from_pod, from_wire};

/// Gives pod 2 a whole address, and returns that with the pod's port.
fn give_pod_2_an_address(s: &mut NodeWithPods) -> SocketAddr {
    let public = s.v.public(128);
    s.set(&[s.one_to_one(128, 1, 2)], vec![identity(2, Mode::OneToOne, &[public])]);
    (public, s.pod(2).port()).into()
}

fn node(s: &NodeWithPods, number: u8, port: u16) -> SocketAddr {
    (node_addresses(number)[usize::from(s.v.ipv6)], port).into()
}

#[test]
fn a_packet_gets_its_identity_with_no_mark_and_is_dropped_if_it_was_masqueraded() {
    in_each_variant(|mut s| {
        let public = give_pod_2_an_address(&mut s);
        for sent in with_ports(s.pod(2), s.remote) {
            let masqueraded = sent.clone().src(node(&s, 1, 40_000));
            let rows = [
                from_pod("as it was sent", sent.clone()).passes_as(sent.src(public)),
                from_pod("masqueraded", masqueraded.clone()).gets_dropped(Why::Masqueraded),
            ];
            check(&mut s.node, s.v, rows);
            for link in [0, pod_link(3)] {
                let frame = masqueraded.bytes();
                let of_another = s.node.transmit_from(link, &frame);
                assert_eq!(of_another, Outcome::Passed(frame), "from link {link}");
            }
        }
    });
}

#[test]
fn only_the_pod_itself_or_the_node_can_send_with_its_source() {
    const BRIDGE: u32 = 77;
    in_each_variant(|mut s| {
        let sent = udp(s.pod(2), s.remote);
        for (routed_on, has_other_programs, came_from, is_authentic) in [
            (pod_link(2), false, 0, true),
            (pod_link(2), false, pod_link(3), false),
            (BRIDGE, false, BRIDGE, false),
            (BRIDGE, true, BRIDGE, true),
            (0, false, BRIDGE, true),
            (0, false, UPLINK, false),
        ] {
            let sandbox = s.node.local.sandboxes.get_mut(&pod_link(2)).unwrap();
            (sandbox.routed_on, sandbox.has_other_programs) = (routed_on, has_other_programs);
            let left = sent.clone().src(give_pod_2_an_address(&mut s)).bytes();
            let expected = if is_authentic {
                Outcome::Passed(left)
            } else {
                Outcome::Dropped(Why::ForgedSource)
            };
            let outcome = s.node.transmit_from(came_from, &sent.bytes());
            assert_eq!(outcome, expected, "routed on {routed_on}, from {came_from}");
        }
    });
}

#[test]
fn a_request_to_the_pods_own_address_is_answered_from_that_address() {
    in_each_variant(|mut s| {
        let (public, pod) = (give_pod_2_an_address(&mut s), s.pod(2));
        for request in with_ports(s.remote, pod) {
            let reply = reply_to(&request);
            let rows = [
                from_pod("before any call", reply.clone()).passes_as(reply.clone().src(public)),
                from_wire("the call", request).stays_untouched(),
                from_pod("the answer", reply).stays_untouched(),
            ];
            check(&mut s.node, s.v, rows);
        }
        let (other, [data, syn]) = (s.v.client(444), [".", "S"].map(|f| tcp(pod, s.remote, f)));
        let forged = udp(other, pod).macs(node_mac(2), node_mac(1));
        let rows = [
            from_pod("the connection goes on", data.clone()).stays_untouched(),
            from_pod("the pod's own call", syn.clone()).passes_as(syn.src(public)),
            from_pod("and its data", data.clone()).passes_as(data.src(public)),
            from_wire("a datagram from another node's pod", forged).stays_untouched(),
            from_pod("it has gained nothing", udp(pod, other)).passes_as(udp(public, other)),
        ];
        check(&mut s.node, s.v, rows);
    });
}

#[test]
fn a_node_port_that_the_cni_translates_after_us_is_answered_if_the_pod_acknowledges_its_syn() {
    in_each_variant(|mut s| {
        let (public, pod) = (give_pod_2_an_address(&mut s), s.pod(2));
        let reply = tcp(pod, s.remote, "S.");
        let body = Body::Tcp { flags: "S.", sequence: 1, acknowledged: 1 };
        let unrelated = Packet { body, ..reply.clone() };
        let rows = [
            from_wire("the call", tcp(s.remote, node(&s, 1, 30_080), "S")).stays_untouched(),
            from_pod("another's answer", unrelated.clone()).passes_as(unrelated.src(public)),
            from_pod("its answer", reply).stays_untouched(),
            from_pod("its data", tcp(pod, s.remote, ".")).stays_untouched(),
        ];
        check(&mut s.node, s.v, rows);
    });
}

#[test]
fn beside_a_cnis_program_a_route_out_of_an_unhooked_link_is_refused_at_the_pods_link() {
    in_each_variant(|mut s| {
        s.node.local.sandboxes.get_mut(&pod_link(2)).unwrap().has_other_programs = true;
        let (public, sent) = (give_pod_2_an_address(&mut s), udp(s.pod(2), s.remote));
        s.leaves_as(2, sent.clone(), sent.clone().src(public));
        let route = |verb| {
            let remote = s.remote.ip().to_string();
            command("ip").args(["route", verb, &remote, "dev", "pod3"]).read().unwrap()
        };
        route("add");
        assert_eq!(s.node.forward(2, &sent.bytes()), Err(Why::UnhookedLink));
        route("delete");
    });
}

#[test]
fn a_node_that_calls_a_pod_in_open_vswitch_is_source_translated() {
    in_each_variant(|mut s| {
        let (public, pod) = (SocketAddr::new(s.v.public(128), 80), s.pod(2));
        for (routed_on, port) in [(pod_link(2), 40_000), (0, 40_001)] {
            s.node.local.sandboxes.get_mut(&pod_link(2)).unwrap().routed_on = routed_on;
            s.set(&[s.v.service(public, 1, &[(1, 2, true)])], vec![]);
            let (caller, client) = (node(&s, 2, port), s.v.client(port));
            let seen = if routed_on == 0 { (public.ip(), port).into() } else { caller };
            let rows = [
                from_wire("a node", tcp(caller, public, "S")).passes_as(tcp(seen, pod, "S")),
                from_wire("a client", tcp(client, public, "S")).passes_as(tcp(client, pod, "S")),
            ];
            check(&mut s.node, s.v, rows);
        }
    });
}

#[test]
fn a_delegated_port_is_left_to_the_cni_and_gives_no_pod_its_address() {
    in_each_variant(|mut s| {
        let public = SocketAddr::new(s.v.public(128), 80);
        let mut address = s.v.service(public, 1, &[]);
        let delegate = |port| wire::Port { delegated: true, ..port };
        address.ports = address.ports.into_iter().map(delegate).collect();
        s.set(&[address], vec![]);
        let (request, closed) = (tcp(s.remote, public, "S"), SocketAddr::new(public.ip(), 22));
        let rows = [
            from_wire("a call", request.clone()).stays_untouched(),
            from_pod("the CNI's answer", reply_to(&request)).stays_untouched(),
            from_wire("a closed port", request.clone().dst(closed)).gets_dropped(Why::ClosedPort),
            from_pod("from that port", reply_to(&request).src(closed))
                .gets_dropped(Why::ForgedSource),
            from_pod("a call that the CNI did not take", request.clone())
                .gets_dropped(Why::NoEndpoint),
        ];
        check(&mut s.node, s.v, rows);
        assert_eq!(s.send(2, &reply_to(&request)), Err(Why::ForgedSource), "on the pod's own link");
    });
}
