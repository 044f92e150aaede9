//! The frontend cache: the programs use it, and it never differs from the hash maps.

use std::net::SocketAddr;

use lodestone_agent::datapath::UntypedMap;
use lodestone_ebpf::DropReason;
use lodestone_proto::agent as wire;

use crate::build::{node_mac, tcp};
use crate::rig::{LIMITS, Node, VARIANTS, Variant};
use crate::table::{Row, check, from_wire};

fn goes_to(node: u8, v: Variant, frontend: SocketAddr) -> Row {
    let syn = tcp(v.client(1), frontend, "S");
    from_wire("a call", syn.clone()).turns_round_as(syn.macs(node_mac(1), node_mac(node)).ttl(59))
}

#[test]
fn steering_needs_no_hash_map_and_a_new_agent_drops_stale_cache_entries() {
    for v in VARIANTS {
        let (mut node, frontend) = (Node::new(1, v.hook), (v.public(128), 80).into());
        let mut service = v.service(frontend, 1, &[(3, 2, true)]);
        service.ports.truncate(1);
        node.serve(&[service]);
        let empty = |node: &Node, name| {
            let map = UntypedMap::open(&node.programs.maps_dir().join(name)).unwrap();
            Vec::from_iter(map.keys()).iter().for_each(|key| assert!(map.remove(key)));
        };

        node = node.restarted(LIMITS);
        empty(&node, "FRONTENDS");
        check(&mut node, v, [goes_to(3, v, frontend)]);

        node = node.restarted(LIMITS);
        let request = from_wire("a call", tcp(v.client(1), frontend, "S"));
        check(&mut node, v, [request.gets_dropped(DropReason::ClosedPort)]);
    }
}

/// There are more ports than cache entries, and many collide in the cache's index.
#[test]
fn ports_with_and_without_a_cache_entry_follow_every_change() {
    const PORTS: u16 = 100;
    for v in &VARIANTS[..2] {
        let mut node = Node::new(1, v.hook);
        let frontend = |port| SocketAddr::new(v.public(128), port);
        for round in 0..4 {
            // Node 2 stands for a closed port.
            let owner = |port| 2 + ((port + round) % 3) as u8;
            let one = |port| v.service(frontend(port), 1, &[(owner(port), 2, true)]);
            let open = (1..=PORTS).filter(|port| owner(*port) != 2);
            let ports = open.flat_map(|port| one(port).ports).collect();
            node.serve(&[wire::Address { ports, ..one(1) }]);
            let row = |port| match owner(port) {
                2 => from_wire("a closed port", tcp(v.client(1), frontend(port), "S"))
                    .gets_dropped(DropReason::ClosedPort),
                other => goes_to(other, *v, frontend(port)),
            };
            check(&mut node, *v, (1..=PORTS).map(row));
        }
    }
}
