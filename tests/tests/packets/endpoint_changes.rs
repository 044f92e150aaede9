//! Several nodes on one segment, while endpoints come and go.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use fastrand::Rng;
use lodestone_agent::{NodeId, datapath};
use lodestone_ebpf::{DropReason, Flow, Tick};

use crate::build::{Packet, ROUTER, node_mac, tcp, udp};
use crate::rig::{Node, Outcome, VARIANTS, Variant, carry, carry_past};

fn segment(v: Variant, size: u8) -> (Vec<Node>, SocketAddr) {
    ((1..=size).map(|number| Node::new(number, v.hook)).collect(), (v.public(128), 80).into())
}

#[test]
fn new_flows_spread_evenly_over_ready_pods() {
    for v in VARIANTS {
        let (mut nodes, frontend) = segment(v, 3);
        let pods =
            [(1, 2, true), (2, 2, true), (2, 3, true), (2, 4, true), (2, 5, false), (3, 2, false)];
        nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, &pods)]));
        let mut counts = BTreeMap::<_, usize>::new();
        for port in 10_000..12_000 {
            let delivery = carry(&mut nodes, &tcp(v.client(port), frontend, "S")).unwrap();
            assert_eq!(delivery.hops, usize::from(delivery.node != 1));
            *counts.entry(delivery.pod).or_default() += 1;
        }
        let ready = [v.pod(1, 2), v.pod(2, 2), v.pod(2, 3), v.pod(2, 4)];
        assert_eq!(Vec::from_iter(counts.keys().copied()), ready);
        assert!(counts.values().all(|count| (430..570).contains(count)), "{counts:?}");
    }
}

#[test]
fn a_port_with_many_pages_of_buckets_uses_all_its_pods() {
    let v = VARIANTS[0];
    let (mut nodes, frontend) = segment(v, 3);
    let pods: Vec<_> = (2..42).flat_map(|pod| [(2, pod, true), (3, pod, true)]).collect();
    nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, &pods)]));
    let reached =
        (10_000..12_000).map(|port| carry(&mut nodes, &udp(v.client(port), frontend)).unwrap().pod);
    assert_eq!(reached.collect::<std::collections::BTreeSet<_>>().len(), pods.len());
}

#[test]
fn new_udp_flows_follow_the_daisy_chain_only_while_an_old_one_could_be_alive() {
    let v = VARIANTS[0];
    let long_ago = Tick(datapath::now().0.saturating_sub(Flow::UDP_IDLE_SECONDS + 2));
    // On a machine that has just booted no time is old enough, so the daisy chain still applies.
    let still_open = long_ago.after(Flow::UDP_IDLE_SECONDS) >= datapath::now();
    for (changed_at, is_chained) in [(datapath::now(), true), (long_ago, still_open)] {
        let (mut nodes, frontend) = segment(v, 3);
        for pods in [&[(2, 2, true)][..], &[(2, 2, false), (3, 2, true)]] {
            nodes
                .iter_mut()
                .for_each(|node| node.serve_at(&[v.service(frontend, 1, pods)], changed_at));
        }
        let mut hops = || carry(&mut nodes, &udp(v.client(1), frontend)).unwrap().hops;
        assert_eq!([hops(), hops()], [if is_chained { 3 } else { 1 }, 1]);
    }
}

/// Pods start, turn unready and go, and packets enter at any node.
#[test]
fn flows_stay_with_their_pod_through_any_run_of_changes() {
    const SIZE: u8 = 5;
    for (seed, v) in (0..).zip(VARIANTS) {
        let mut rng = Rng::with_seed(seed);
        let (mut nodes, frontend) = segment(v, SIZE);
        let mut pods = vec![(2, 1, true)];
        let mut flows: Vec<(Packet, SocketAddr)> = Vec::new();
        let mut chained = 0;
        for step in 2..60 {
            let chosen = rng.usize(..pods.len());
            let others_ready = pods.iter().filter(|pod| pod.2).count() > 1;
            match (rng.u8(..5), pods[chosen].2) {
                (0..2, _) => pods.push((rng.u8(1..=SIZE), step, true)),
                (_, true) if others_ready => pods[chosen].2 = false,
                (2.., false) => drop(pods.swap_remove(chosen)),
                _ => {}
            }
            nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, &pods)]));
            let state_of = |address| pods.iter().find(|p| v.pod(p.0, p.1) == address).map(|p| p.2);
            let mut enter = |packet: &Packet| {
                let entering = packet.clone().macs(ROUTER, node_mac(rng.u8(1..=SIZE)));
                carry(&mut nodes, &entering).unwrap()
            };

            for (packet, pod) in &mut flows {
                let delivery = enter(packet);
                chained += usize::from(delivery.hops > 1);
                match state_of(*pod) {
                    Some(_) => {
                        assert_eq!(delivery.pod, *pod, "seed {seed}, step {step}: {packet:?}")
                    }
                    None => assert_eq!(state_of(delivery.pod), Some(true), "the pod is gone"),
                }
                *pod = delivery.pod;
            }
            for port in (0..3).map(|n| 1000 + u16::from(step) * 10 + n) {
                let client = v.client(port);
                let (syn, ack) = (tcp(client, frontend, "S"), tcp(client, frontend, "."));
                for (first, later) in [(syn, ack), (udp(client, frontend), udp(client, frontend))] {
                    let pod = enter(&first).pod;
                    assert_eq!(state_of(pod), Some(true), "a new flow goes to a ready pod");
                    flows.push((later, pod));
                }
            }
        }
        assert!(chained > 100, "only {chained} packets used the daisy chain");
    }
}

/// Several pods start at once, and each node has heard of some.
#[test]
fn an_open_flow_keeps_its_pod_while_nodes_hear_of_new_ones() {
    const SIZE: u8 = 5;
    let (v, mut rng) = (VARIANTS[0], Rng::with_seed(1));
    let (mut nodes, frontend) = segment(v, SIZE);
    let mut pods = Vec::from_iter((1..=SIZE).map(|node| (node, 2, true)));
    for round in 0..20 {
        rng.shuffle(&mut pods);
        nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, &pods[..2])]));
        let mut flows = Vec::new();
        for client in (0..20).map(|n| v.client(1000 + round * 20 + n)) {
            let (syn, ack) = (tcp(client, frontend, "S"), tcp(client, frontend, "."));
            for (first, later) in [(syn, ack), (udp(client, frontend), udp(client, frontend))] {
                flows.push((later, carry(&mut nodes, &first).unwrap().pod));
            }
        }

        let mut heard = [2; SIZE as usize];
        while heard.iter().any(|count| *count < pods.len()) {
            let node = rng.usize(..heard.len());
            heard[node] = rng.usize(heard[node]..=pods.len());
            nodes[node].serve(&[v.service(frontend, 1, &pods[..heard[node]])]);
            for (packet, pod) in &flows {
                let entering = packet.clone().macs(ROUTER, node_mac(rng.u8(1..=SIZE)));
                let reached = carry(&mut nodes, &entering).map(|delivery| delivery.pod);
                assert_eq!(reached, Ok(*pod), "{pods:?}, of which the nodes know {heard:?}");
            }
        }
    }
}

/// One update stops the old pod and starts the new one, as in a cutover.
#[test]
fn no_new_flow_is_lost_while_nodes_hear_of_a_change_of_pods() {
    let v = VARIANTS[0];
    let (mut nodes, frontend) = segment(v, 3);
    let (before, after) = (&[(2, 2, true)][..], &[(2, 2, false), (3, 2, true)][..]);
    for have_heard in 0..8 {
        nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, before)]));
        let up_to_date = nodes.iter_mut().filter(|node| have_heard >> (node.number - 1) & 1 == 1);
        up_to_date.for_each(|node| node.serve(&[v.service(frontend, 1, after)]));
        for entrance in 1..=3 {
            let client = v.client(1000 + 10 * have_heard + u16::from(entrance));
            for first in [tcp(client, frontend, "S"), udp(client, frontend)] {
                let reached = carry(&mut nodes, &first.macs(ROUTER, node_mac(entrance)));
                let is_right = |node| node == 3 || have_heard != 7;
                assert!(reached.is_ok_and(|to| is_right(to.node)), "{have_heard:03b}, {entrance}");
            }
        }
    }
}

/// Two nodes are declared lost in a partition, and found again, though all can reach them.
#[test]
fn a_connection_keeps_its_pod_while_nodes_hear_of_losses() {
    const SIZE: u8 = 5;
    let (v, mut rng) = (VARIANTS[0], Rng::with_seed(1));
    let (mut nodes, frontend) = segment(v, SIZE);
    let pods = Vec::from_iter((1..=SIZE).map(|node| (node, 2, true)));
    let mut flows = Vec::new();
    // Pods are added one at a time, so that most flows are no longer on their bucket's owner.
    for count in 1..=pods.len() {
        nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, &pods[..count])]));
        for client in (0..20).map(|n| v.client(1000 * count as u16 + n)) {
            let opened = carry(&mut nodes, &tcp(client, frontend, "S")).unwrap();
            flows.push((tcp(client, frontend, "."), opened));
        }
    }

    for round in 0..20 {
        let (doubted, all_agree) = ([rng.u8(1..=SIZE), rng.u8(1..=SIZE)], round % 4 == 0);
        for node in &mut nodes {
            let lost = doubted.iter().filter(|_| all_agree || rng.bool());
            node.local.incarnations = lost.map(|n| (NodeId::of(&format!("node{n}")), 1)).collect();
            node.program();
        }
        for (packet, opened) in
            flows.iter().filter(|(_, o)| all_agree || !doubted.contains(&o.node))
        {
            let entering = packet.clone().macs(ROUTER, node_mac(rng.u8(1..=SIZE)));
            let reached = carry(&mut nodes, &entering).map(|delivery| delivery.pod);
            assert_eq!(reached, Ok(opened.pod), "round {round}, with {doubted:?} in doubt");
        }
    }
}

/// node2 has rebooted, so it has no programs and forwards packets as a router would.
#[test]
fn a_node_without_programs_may_lose_a_packet_but_breaks_no_daisy_chain() {
    let v = VARIANTS[0];
    let (mut nodes, frontend) = segment(v, 4);
    let pods = [(4, 2, true), (2, 2, true), (3, 2, true)];
    nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, &pods[..1])]));
    let clients = (1000..1200).map(|port| v.client(port));
    clients.clone().for_each(|from| _ = carry(&mut nodes, &tcp(from, frontend, "S")).unwrap());
    nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, &pods)]));

    for incarnation in [0, 1] {
        for node in &mut nodes {
            node.local.incarnations.insert(NodeId::of("node2"), incarnation);
            node.program();
        }
        for client in clients.clone() {
            let reached = carry_past(&mut nodes, Some(2), &tcp(client, frontend, "."));
            assert!(reached.map_or(incarnation == 0, |delivery| delivery.node == 4), "{client}");
        }
        // No node has this flow, so the packet reaches the end of the daisy chain and must stop.
        assert!(carry_past(&mut nodes, Some(2), &tcp(v.client(1), frontend, ".")).is_err());
    }
}

#[test]
fn a_chained_packet_that_comes_back_by_a_router_is_limited_and_no_client_is() {
    for v in VARIANTS {
        let (mut nodes, frontend) = segment(v, 3);
        let mut serve =
            |pods| nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, pods)]));
        serve(&[(2, 2, true)]);
        let segment = tcp(v.client(1), frontend, ".");
        carry(&mut nodes, &tcp(v.client(1), frontend, "S")).unwrap();
        // After this change, the flow is found only through the daisy chain.
        let pods = [(2, 2, false), (3, 2, true)];
        nodes.iter_mut().for_each(|node| node.serve(&[v.service(frontend, 1, &pods)]));

        let steered = segment.clone().macs(node_mac(1), node_mac(3));
        let Outcome::Turned(mut chained) = nodes[2].receive(&steered.bytes()) else { panic!() };
        let delivered = segment.clone().macs(node_mac(3), node_mac(2)).dst(v.pod(2, 2)).ttl(64);
        assert_eq!(nodes[1].receive(&chained), Outcome::Passed(delivered.bytes()));

        chained[..12].copy_from_slice(&[node_mac(1), ROUTER].concat());
        let dropped = Outcome::Dropped(DropReason::NodeUnreachable);
        assert_ne!(nodes[0].receive(&chained), dropped);
        assert!((0..1_000_000).any(|_| nodes[0].receive(&chained) == dropped));
        for ttl in 120..=255 {
            let reached = carry(&mut nodes, &segment.clone().ttl(ttl));
            assert_eq!(reached.map(|delivery| delivery.pod), Ok(v.pod(2, 2)), "TTL {ttl}");
        }
    }
}

/// Each node has a view of its own, as in the middle of several updates.
#[test]
fn no_packet_circles_for_ever_while_nodes_disagree() {
    let v = VARIANTS[0];
    let mut rng = Rng::with_seed(1);
    let (mut nodes, frontend) = segment(v, 4);
    for round in 0..50 {
        for node in &mut nodes {
            let mut pod =
                |node| rng.choice([None, Some(false), Some(true)])?.map(|ready| (node, 2, ready));
            node.serve(&[v.service(frontend, 1, &Vec::from_iter((1..=4).filter_map(&mut pod)))]);
        }
        for client in (0..10).map(|n| v.client(1000 + round * 10 + n)) {
            for packet in
                [tcp(client, frontend, "S"), tcp(client, frontend, "."), udp(client, frontend)]
            {
                // `carry` fails the test if the packet goes on and on.
                if let Ok(delivery) = carry(&mut nodes, &packet) {
                    assert_eq!(delivery.pod, v.pod(delivery.node, 2));
                }
            }
        }
    }
}
