//! What a new agent makes of the maps that an earlier one left.

use std::fs;
use std::mem::offset_of;
use std::path::PathBuf;

use aya::maps::{HashMap, MapData};
use lodestone_agent::datapath::{Limits, UntypedMap};
use lodestone_ebpf::{DropReason, Flow, LAYOUT_VERSION, Traffic, Tuple};
use lodestone_proto::agent as wire;

use crate::build::{node_mac, tcp};
use crate::flow_tables::ServiceNode;
use crate::rig::{LIMITS, Node, VARIANTS};
use crate::table::{check, from_wire};

#[test]
fn flows_and_counters_carry_on_and_the_snapshot_removes_what_is_stale() {
    let v = VARIANTS[0];
    let mut server = ServiceNode::new(v, LIMITS);
    let (kept, stale) = (server.frontend, (v.public(129), 80).into());
    let kept_service = v.service(kept, 1, &[(1, 2, true)]);
    server.node.serve(&[kept_service.clone(), v.service(stale, 1, &[(3, 2, true)])]);
    server.connect(1);

    server.node = server.node.restarted(LIMITS);
    let syn = tcp(v.client(2), stale, "S");
    let steered = syn.clone().macs(node_mac(1), node_mac(3)).ttl(59);
    check(
        &mut server.node,
        v,
        [from_wire("before the snapshot", syn.clone()).turns_round_as(steered)],
    );
    assert!(server.pod_sends(1, "."));

    server.node.serve(&[kept_service]);
    check(&mut server.node, v, [from_wire("after it", syn).stays_untouched()]);
    assert!(server.pod_sends(1, "."));
    assert_eq!(server.node.traffic(kept.ip()).out_packets, 3);
}

#[test]
fn own_and_shared_counters_count_alike_and_start_again_for_the_next_tenant() {
    let v = VARIANTS[0];
    let mut server = ServiceNode::new(v, LIMITS);
    let frontends = [server.frontend, (v.public(129), 80).into()];
    let services = frontends.map(|frontend| v.service(frontend, 1, &[(1, 2, true)]));
    server.node.serve(&services);
    for (port, frontend) in (1..).zip(frontends) {
        server.frontend = frontend;
        server.connect(port);
    }
    let traffic =
        |server: &ServiceNode| frontends.map(|frontend| server.node.traffic(frontend.ip()));
    let [own, shared] = traffic(&server);
    assert_eq!((own.in_packets, own.out_packets, own), (2, 1, shared));

    server.node.serve(&services.map(|old| wire::Address { claim: "other/web".into(), ..old }));
    assert_eq!(traffic(&server), [Traffic::default(); 2]);
}

#[test]
fn counters_start_again_for_a_tenant_that_came_while_no_agent_ran() {
    let v = VARIANTS[0];
    let mut server = ServiceNode::new(v, LIMITS);
    server.connect(1);
    assert_eq!(server.node.traffic(server.frontend.ip()).in_packets, 2);

    server.node = server.node.restarted(LIMITS);
    let service = v.service(server.frontend, 1, &[(1, 2, true)]);
    server.node.serve(&[wire::Address { claim: "other/web".into(), ..service }]);
    assert_eq!(server.node.traffic(server.frontend.ip()), Traffic::default());
}

#[test]
fn an_address_past_the_limit_is_reported_and_the_rest_are_served() {
    let v = VARIANTS[0];
    let mut node = Node::with_limits(1, v.hook, Limits { max_addresses: 2, ..LIMITS });
    let frontends = [128, 129, 130].map(|host| (v.public(host), 80).into());
    let services = frontends.map(|frontend| v.service(frontend, 1, &[]));
    node.serve(&services);
    assert_eq!(node.problems(), ["the node has room for 2 addresses; raise agent.maxAddresses"]);
    let request = |index: usize| from_wire("call", tcp(v.client(1), frontends[index], "S"));
    check(
        &mut node,
        v,
        [request(1).gets_dropped(DropReason::NoEndpoint), request(2).stays_untouched()],
    );
}

#[test]
fn maps_of_another_size_or_a_later_layout_take_over_flows_counters_and_addresses() {
    let mut server = ServiceNode::new(VARIANTS[0], LIMITS);
    server.connect(1);
    server.client_sends(2, "S");
    for limits in [Limits { max_addresses: 5000, max_flows: 50_000, ..LIMITS }, LIMITS] {
        let earlier = (limits == LIMITS).then(|| make_the_layout_an_earlier_one(&server.node));
        server.node = server.node.restarted(limits);
        assert!(earlier.is_none_or(|maps| !maps.exists()));
        assert!(server.pod_sends(1, ".") && server.pod_sends(2, "S."));
        assert_eq!(server.established_in(0), 1);
    }
    server.node.serve(&[server.v.service(server.frontend, 1, &[(1, 2, true)])]);
    assert_eq!(server.node.traffic(server.frontend.ip()).out_packets, 5);
}

/// Rewrites the pins as an earlier layout, in which a flow lacks its last field and some maps are
/// missing. Returns that layout's directory.
fn make_the_layout_an_earlier_one(node: &Node) -> PathBuf {
    type ShorterFlow = [u8; offset_of!(Flow, is_overflow)];
    let maps = node.programs.maps_dir();
    let earlier = maps.with_file_name(format!("maps-v{}", LAYOUT_VERSION - 1));
    fs::rename(maps, &earlier).unwrap();
    for missing in ["AFFINITY", "COUNTED_FOR"] {
        fs::remove_file(earlier.join(missing)).unwrap();
    }

    let pin = earlier.join("FLOWS");
    let flows = UntypedMap::open(&pin).unwrap();
    fs::remove_file(&pin).unwrap();
    HashMap::<MapData, Tuple, ShorterFlow>::create(16, 0).unwrap().pin(&pin).unwrap();
    let shorter = UntypedMap::open(&pin).unwrap();
    flows.keys().for_each(|key| assert!(shorter.add(&key, flows.get(&key).unwrap())));
    assert_eq!(shorter.keys().count(), 2);
    earlier
}

/// Users' nodes hold maps of this layout. A map may be added, but if one changes, raise the version.
#[test]
fn the_layout_changes_only_with_its_version() {
    let node = Node::new(1, VARIANTS[0].hook);
    let pins = fs::read_dir(node.programs.maps_dir()).unwrap().map(Result::unwrap);
    let describe = |pin: fs::DirEntry| {
        let map = UntypedMap::open(&pin.path()).unwrap().info;
        format!("{} {} {}", pin.file_name().display(), map.key_size(), map.value_size())
    };
    let mut layout: Vec<_> = pins.map(describe).collect();
    layout.sort();
    assert_eq!(
        format!("v{LAYOUT_VERSION}: {}", layout.join(", ")),
        "v1: ADDRESSES 16 64, AFFINITY 40 32, BFD 4 96, BLOCKS 16 272, BONDS 4 4, \
         BUDGETS 4 8, COUNTED_FOR 4 8, DESTINATIONS 28 1, DIRECT 40 4, DROPS 4 8, \
         ESTABLISHED 4 4, FLOWS 40 72, FRAGMENTS 40 4, FRONTENDS 24 532, LINKS 4 8, LISTED 40 1, \
         MAPPINGS 40 8, NAMESPACES 4 4, NAMESPACE_USAGE 4 12, \
         NOTES 0 0, PEERS 4 56, PEER_IPS 16 1, PEER_MACS 6 1, \
         POD_LINKS 4 40, QUICK_INDEX 4 64, QUICK_PORTS 4 560, READY 24 24, RECENT 40 72, \
         SEARCH 24 1032, SHARED_TRAFFIC 4 48, SHORTCUTS 40 88, SIEVE 4 8, SOURCES 28 1, \
         SURGE 40 72, SYNS 40 4, THIS_NODE 4 88, TRAFFIC 4 48, UNOPENED 0 0, USAGE 4 12"
    );
}
