//! Probes, and what the programs do once a node is known to be lost.

use lodestone_agent::NodeId;
use lodestone_ebpf::{Probe, ProbeKey};
use lodestone_proto::agent as wire;

use crate::build::{ROUTER, node_mac, tcp, udp};
use crate::neighbours::question;
use crate::rig::{Node, Outcome, PROBE_KEY, VARIANTS, carry};
use crate::table::{check, from_wire};

fn probe(from: u8, to: u8, probe: Probe) -> Vec<u8> {
    let ether_type = Probe::ETHER_TYPE.to_be_bytes();
    [&node_mac(to)[..], &node_mac(from), &ether_type, bytemuck::bytes_of(&probe)].concat()
}

#[test]
fn only_a_signed_question_for_this_node_is_answered_and_only_once_it_has_state() {
    let (key, this) = (bytemuck::cast(PROBE_KEY), NodeId::of("node1").0);
    let ask = |key: &ProbeKey, node| probe(2, 1, Probe::signed(key, Probe::QUESTION, node, 77));
    let answer = Probe::signed(&key, Probe::ANSWER, this, 77);
    for v in VARIANTS.into_iter().filter(|v| !v.ipv6) {
        let mut node = Node::new(1, v.hook);
        let rebooted = [ask(&key, this), ask(&ProbeKey::default(), 0)];
        check(
            &mut node,
            v,
            rebooted.map(|frame| from_wire("after a reboot", frame).stays_untouched()),
        );
        node.serve(&[]);
        let rows = [
            from_wire("signed", ask(&key, this)).turns_round_as(probe(1, 2, answer)),
            from_wire("forged", ask(&ProbeKey([1, 2]), this)).stays_untouched(),
            from_wire("for another node", ask(&key, NodeId::of("node3").0)).stays_untouched(),
            from_wire("an answer", probe(2, 1, answer)).stays_untouched(),
        ];
        check(&mut node, v, rows);
    }
}

#[test]
fn a_standby_answers_while_the_holder_is_lost_unless_it_is_cut_off_itself() {
    for v in VARIANTS {
        let mut address = v.service((v.public(128), 80).into(), 2, &[]);
        address
            .l2
            .as_mut()
            .unwrap()
            .standbys
            .push(wire::Standby { node: "node1".into(), incarnation: 0 });
        let mut node = Node::new(1, v.hook);
        node.serve(&[address]);
        for (holders_incarnation, isolated, answers) in
            [(0, false, false), (1, false, true), (1, true, false), (2, false, true)]
        {
            node.local.incarnations.insert(NodeId::of("node2"), holders_incarnation);
            node.local.isolated = isolated;
            node.program();
            let outcome = node.receive(&question((ROUTER, v.public(1)), v.public(128)));
            assert_eq!(matches!(outcome, Outcome::Turned(_)), answers);
            assert_eq!(node.programmer.taken_over().len(), usize::from(holders_incarnation > 0));
        }
    }
}

#[test]
fn a_lost_node_gets_no_new_flows_and_keeps_its_connections() {
    let v = VARIANTS[0];
    let frontend = (v.public(128), 80).into();
    let mut nodes = [1, 2, 3].map(|number| Node::new(number, v.hook));
    nodes
        .iter_mut()
        .for_each(|node| node.serve(&[v.service(frontend, 1, &[(2, 2, true), (3, 2, true)])]));
    let node_of = |nodes: &mut [Node], packet| carry(nodes, &packet).unwrap().node;
    let before: Vec<_> =
        (1..50).map(|port| node_of(&mut nodes, tcp(v.client(port), frontend, "S"))).collect();
    assert!(before.contains(&2) && before.contains(&3));

    for node in &mut nodes {
        node.local.incarnations.insert(NodeId::of("node2"), 1);
        node.program();
    }
    for port in 100..150 {
        // node2 is left off the segment, so that a packet sent to it fails the test.
        nodes.swap(1, 2);
        assert_eq!(node_of(&mut nodes[..2], tcp(v.client(port), frontend, "S")), 3);
        assert_eq!(node_of(&mut nodes[..2], udp(v.client(port), frontend)), 3);
        nodes.swap(1, 2);
    }
    let after: Vec<_> =
        (1..50).map(|port| node_of(&mut nodes, tcp(v.client(port), frontend, "."))).collect();
    assert_eq!(after, before);
}
