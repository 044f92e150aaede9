//! What one tenant does, or what fails for it, changes nothing for another.

use std::net::{IpAddr, SocketAddr};

use lodestone_agent::datapath::{self, Limits, UntypedMap};
use lodestone_ebpf::{DropReason as Why, Ip};
use lodestone_proto::agent::pod::Mode;
use lodestone_proto::{agent as wire, pod_digest};

use crate::build::{tcp, udp};
use crate::network::pod_link;
use crate::rig::{LIMITS, NodeWithPods, Outcome, VARIANTS, Variant, identity, snapshot};
use crate::table::{check, from_wire};

const TINY: Limits = Limits { entries: Some(64), ..LIMITS };

fn networks(count: u8) -> Vec<String> {
    (0..count).map(|number| format!("192.0.2.{}/32", 2 * number)).collect()
}

/// A Service whose three ports share one source filter, with the client and `others` more networks.
fn restricted(v: Variant, host: u8, others: u8) -> wire::Address {
    let mut address = v.service((v.public(host), 80).into(), 1, &[(1, 2, true)]);
    address.ports.iter_mut().for_each(|port| (port.restricted, port.source_list) = (true, 7));
    address.ports[0].source_ranges = networks(others);
    address.ports[0].source_ranges.push(ipnet::IpNet::from(v.client(1).ip()).to_string());
    address
}

/// A Service with the UDP ports `1..=count`.
fn with_udp_ports(v: Variant, host: u8, count: u32) -> wire::Address {
    let mut address = v.service((v.public(host), 80).into(), 1, &[(1, 2, true)]);
    let udp = address.ports.iter().find(|port| port.protocol == 17).unwrap().clone();
    address.ports = (1..=count).map(|port| wire::Port { port, ..udp.clone() }).collect();
    address
}

#[test]
fn a_small_address_overtakes_a_large_one_whose_write_may_start_again_at_any_point() {
    let v = VARIANTS[0];
    let mut s = NodeWithPods::with_limits(v, LIMITS);
    let is_served = |s: &mut NodeWithPods, host, port| {
        let request = udp(v.client(1), (v.public(host), port).into());
        !matches!(s.node.receive(&request.bytes()), Outcome::Dropped(_))
    };
    for (turns, small_ports) in [1, 4, 6, 7, 8].into_iter().zip(1..) {
        let addresses =
            |large| [with_udp_ports(v, 128, large), with_udp_ports(v, 129, small_ports)];
        s.set(&[with_udp_ports(v, 128, 1)], vec![]);
        s.node.programmer.accept(snapshot(&addresses(1500)));
        for _ in 0..turns {
            s.node.programmer.program(s.node.local.clone(), datapath::now());
        }
        assert!(is_served(&mut s, 129, small_ports as u16) && !s.node.programmer.is_idle());

        s.set(&addresses(1000), vec![]);
        let served = Vec::from_iter((1..=1500).filter(|port| is_served(&mut s, 128, *port)));
        assert_eq!(served, Vec::from_iter(1..=1000), "after {turns} turns");
    }
}

#[test]
fn a_filter_that_does_not_fit_closes_its_own_address_and_no_other() {
    for v in VARIANTS {
        let mut s = NodeWithPods::with_limits(v, TINY);
        let [greedy, modest] = [128, 129].map(|host| SocketAddr::new(v.public(host), 80));
        let open = [greedy, modest].map(|frontend| v.service(frontend, 1, &[(1, 2, true)]));
        s.set(&open, vec![]);
        s.set(&[restricted(v, 128, 100), restricted(v, 129, 40)], vec![]);
        let problems = Vec::from_iter(s.node.programmer.problems());
        let [(ip, why)] = problems[..] else { panic!("{problems:?}") };
        assert!(*ip == greedy.ip().into() && why.contains("its ports are closed"), "{why}");

        let (client, stranger) = (v.client(1), SocketAddr::new(v.public(9), 1));
        let rows = [
            from_wire("the full filter", udp(stranger, greedy)).gets_dropped(Why::ClosedPort),
            from_wire("a stranger", udp(stranger, modest)).gets_dropped(Why::SourceNotAllowed),
            from_wire("a client", udp(client, modest)).passes_as(udp(client, s.pod(2))),
        ];
        check(&mut s.node, v, rows);

        s.set(&[restricted(v, 128, 10), restricted(v, 129, 40)], vec![]);
        assert_eq!(s.node.problems(), [""; 0]);
    }
}

#[test]
fn destinations_are_kept_once_and_those_that_do_not_fit_fail_only_their_own_pod() {
    let mut s = NodeWithPods::with_limits(VARIANTS[0], TINY);
    let (public, client) = (s.v.public(128), format!("{}/32", s.remote.ip()));
    let excluding = |pod, others| wire::Pod {
        excluded_destinations: [networks(others), vec![client.clone()]].concat(),
        ..identity(pod, Mode::Shared, &[public])
    };
    s.set(&[s.shared(128)], vec![excluding(2, 100), excluding(3, 40), excluding(4, 40)]);
    let failed: Vec<_> = s.node.programmer.failures().map(|(link, _)| link).collect();
    assert_eq!(failed, [Some(pod_link(2))]);
    for _ in ["as written", "after a restart"] {
        s.leaves_on_our_block(2, &udp(s.pod(2), s.remote), public);
        for pod in [3, 4] {
            s.leaves_as(pod, udp(s.pod(pod), s.remote), udp(s.pod(pod), s.remote));
        }
        s.node = s.node.restarted(TINY);
        s.node.program();
    }
}

/// Serves pod 2, which a client has called.
fn serving_pod_2(v: Variant) -> (NodeWithPods, wire::Address, SocketAddr) {
    let (mut s, frontend) = (NodeWithPods::with_limits(v, LIMITS), (v.public(128), 80).into());
    let mut address = v.service(frontend, 1, &[(1, 2, true)]);
    address.ports.iter_mut().for_each(|port| port.endpoints[0].pod = pod_digest("pod2"));
    s.set(&[address.clone()], vec![]);
    let request = udp(v.client(1), frontend);
    check(
        &mut s.node,
        v,
        [from_wire("a call", request.clone()).passes_as(request.dst(v.pod(1, 2)))],
    );
    (s, address, frontend)
}

fn give_its_address_to_pod_3(s: &mut NodeWithPods) {
    let old = s.node.local.sandboxes.remove(&pod_link(2)).unwrap();
    s.node.local.sandboxes.get_mut(&pod_link(3)).unwrap().pod.addresses = old.pod.addresses;
}

#[track_caller]
fn nothing_is_delivered(s: &mut NodeWithPods, frontend: SocketAddr) {
    for packet in [udp(s.v.client(1), frontend), tcp(s.v.client(2), frontend, "S")] {
        let outcome = s.node.receive(&packet.bytes());
        assert!(matches!(outcome, Outcome::Dropped(_)), "{outcome:?}");
    }
}

fn remove_as_the_hook_does(s: &NodeWithPods, pod: IpAddr) {
    let addresses = UntypedMap::open(&s.node.programs.maps_dir().join("ADDRESSES")).unwrap();
    assert!(addresses.remove(bytemuck::bytes_of(&Ip::from(pod))));
}

#[test]
fn the_next_pod_with_an_endpoints_address_gets_none_of_its_packets() {
    for v in VARIANTS {
        for has_a_controller in [true, false] {
            let (mut s, address, frontend) = serving_pod_2(v);
            if !has_a_controller {
                s.node = s.node.restarted(LIMITS);
            }
            give_its_address_to_pod_3(&mut s);
            s.node.program();
            nothing_is_delivered(&mut s, frontend);
            s.set(&[address], vec![]);
            nothing_is_delivered(&mut s, frontend);
        }

        let (mut s, _, frontend) = serving_pod_2(v);
        remove_as_the_hook_does(&s, s.pod(2).ip());
        nothing_is_delivered(&mut s, frontend);
        s.node = s.node.restarted(LIMITS);
        give_its_address_to_pod_3(&mut s);
        s.node.program();
        nothing_is_delivered(&mut s, frontend);
    }
}

#[test]
fn an_entry_that_has_gone_behind_the_agents_back_is_no_failure() {
    let (mut s, ..) = serving_pod_2(VARIANTS[0]);
    remove_as_the_hook_does(&s, s.pod(2).ip());
    s.set(&[], vec![]);
    assert_eq!(s.node.problems(), [""; 0]);
}
