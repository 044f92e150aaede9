//! Each kind of session, and what its routes carry.

use anyhow::Result;
use lodestone_proto::agent::{Aggregate, Peer, RouteAttributes, RoutePolicy, Update};
use lodestone_tests::routers::*;
use xtask::process::{Run, command};

use crate::{ADDRESSES, PREFIXES, until_routes};

against!([bird Bird, frr Frr, gobgp GoBgp]:
    external_with_four_byte_asns,
    internal_with_ipv4_over_ipv6,
    unnumbered,
    multihop_from_a_loopback_to_another_port,
    a_restart_keeps_routes_until_end_of_rib,
);

fn with_attributes() -> RoutePolicy {
    let attributes = RouteAttributes {
        communities: vec![64500 << 16 | 7],
        large_communities: vec![4_200_000_000, 1, 2],
        local_preference: Some(250),
    };
    RoutePolicy { attributes: Some(attributes), ..policy() }
}

fn route(next_hop: &str, path: &str, communities: &str, local_preference: u64) -> LearnedRoute {
    let [next_hop, path, communities] = [next_hop, path, communities].map(String::from);
    LearnedRoute { next_hop, path, communities, local_preference }
}

const COMMUNITIES: &str = "64500:7 4200000000:1:2";

fn external_with_four_byte_asns(kind: RouterKind) -> Result<()> {
    let cable = Cable::new(true)?;
    let neighbour =
        Neighbour { node_asn: 4_200_000_011, router_asn: 4_200_000_001, ..Default::default() };
    let router = Router::start(kind, &cable, &neighbour)?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    let aggregates = vec![Aggregate { prefix: "203.0.113.0/24".into(), attributes: None }];
    node.snapshot(
        vec![peer(&neighbour)],
        RoutePolicy { aggregates, ..with_attributes() },
        &ADDRESSES,
    )?;

    let table = until_routes(node, &router, &[PREFIXES[0], PREFIXES[1], "203.0.113.0/24"]);
    assert_eq!(table[PREFIXES[0]], route("192.0.2.11", "4200000011", COMMUNITIES, 100));
    assert_eq!(table[PREFIXES[1]], route("2001:db8::11", "4200000011", COMMUNITIES, 100));
    assert_eq!(table["203.0.113.0/24"], route("192.0.2.11", "4200000011", "", 100));
    node.until_session(|session| (session.routes, session.revision) == (3, 1));

    node.apply(Update { removed_addresses: vec![ADDRESSES[0].into()], ..Default::default() });
    until_routes(node, &router, &PREFIXES[1..]);
    node.apply(Update { route_policies: vec![policy()], ..Default::default() });
    node.until(
        |_| router.table(),
        |table| table.values().any(|route| route.communities.is_empty()),
    );
    assert_eq!(node.session().establishments, 1);
    // BIRD offers this route, which the node must not install.
    assert_eq!(command("ip").args(["route", "show", "198.18.0.0/15"]).read()?, "");

    // Removing the peer withdraws the routes at once, without the ten minutes of graceful restart.
    node.apply(Update { removed_peers: vec!["router".into()], ..Default::default() });
    until_routes(node, &router, &[]);
    Ok(())
}

fn internal_with_ipv4_over_ipv6(kind: RouterKind) -> Result<()> {
    let cable = Cable::new(true)?;
    let neighbour = Neighbour { address: "2001:db8::11", node_asn: 64500, ..Default::default() };
    let router = Router::start(kind, &cable, &neighbour)?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    node.snapshot(vec![peer(&neighbour)], with_attributes(), &ADDRESSES)?;

    for learned in until_routes(node, &router, &PREFIXES).into_values() {
        assert_eq!(learned, route("2001:db8::11", "", COMMUNITIES, 250));
    }
    node.apply(Update {
        removed_addresses: ADDRESSES.map(Into::into).into(),
        ..Default::default()
    });
    until_routes(node, &router, &[]);
    Ok(())
}

fn unnumbered(kind: RouterKind) -> Result<()> {
    let cable = Cable::new(false)?;
    let has_bfd = kind != RouterKind::GoBgp;
    let neighbour =
        Neighbour { address: Neighbour::LINK_LOCAL, bfd: has_bfd, ..Default::default() };
    let router = Router::start(kind, &cable, &neighbour)?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    // GoBGP sends no router advertisements.
    let address = if kind == RouterKind::GoBgp { "fe80::ff:fe00:1" } else { "" };
    node.snapshot(
        vec![Peer { address: address.into(), ..peer(&neighbour) }],
        policy(),
        &ADDRESSES,
    )?;

    for learned in until_routes(node, &router, &PREFIXES).into_values() {
        assert_eq!(learned, route(Neighbour::LINK_LOCAL, "64512", "", 100));
    }
    let session = node.until_session(|session| !has_bfd || session.bfd == "Up");
    assert_eq!(session.address, "fe80::ff:fe00:1");
    assert_eq!(cable.on_router("ip").args(["-6", "route", "show", "default"]).read()?, "");
    Ok(())
}

fn multihop_from_a_loopback_to_another_port(kind: RouterKind) -> Result<()> {
    let cable = Cable::new(true)?;
    let loopback = |own: u8, other: u8| {
        format!("address add 10.0.0.{own} dev lo\nroute add 10.0.0.{other} via 192.0.2.{other}")
    };
    command("ip").args(["-batch", "-"]).feed(&loopback(11, 1))?;
    cable.on_router("ip").args(["-batch", "-"]).feed(&loopback(1, 11))?;
    let neighbour =
        Neighbour { address: "10.0.0.11", multihop: true, port: 1179, ..Default::default() };
    let router = Router::start(kind, &cable, &neighbour)?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    let far =
        Peer { address: "10.0.0.1".into(), source: "10.0.0.11/32".into(), ..peer(&neighbour) };

    node.snapshot(vec![Peer { multihop: false, ..far.clone() }], policy(), &ADDRESSES[..1])?;
    node.until_session(|session| session.reason == "NoLink");
    node.set_peer(far);
    assert_eq!(until_routes(node, &router, &PREFIXES[..1])[PREFIXES[0]].next_hop, "10.0.0.11");
    Ok(())
}

fn a_restart_keeps_routes_until_end_of_rib(kind: RouterKind) -> Result<()> {
    let (cable, neighbour) = (Cable::new(true)?, Neighbour::default());
    let router = Router::start(kind, &cable, &neighbour)?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    node.snapshot(vec![peer(&neighbour)], policy(), &ADDRESSES)?;
    let before = until_routes(node, &router, &PREFIXES);
    assert!(node.session().graceful_restart);

    node.agent = None;
    let open = ["-Htn", "state", "established", "state", "close-wait", "sport = :179"];
    let connections = |_: &mut _| cable.on_router("ss").args(open).read();
    node.until(connections, String::is_empty);
    assert_eq!(router.table()?, before);

    // One address has gone meanwhile.
    node.snapshot(vec![peer(&neighbour)], policy(), &ADDRESSES[..1])?;
    until_routes(node, &router, &PREFIXES[..1]);
    Ok(())
}
