//! Sessions that fail say why, and hold up no other.

use std::io::Write;
use std::net::TcpListener;

use anyhow::Result;
use lodestone_api::BgpRole;
use lodestone_proto::agent::{Password, Peer, RoutePolicy, Update};
use lodestone_tests::routers::*;
use xtask::process::{Run, command};

use crate::{ADDRESSES, PREFIXES, until_routes};

against!([bird Bird, frr Frr, gobgp GoBgp]: wrong_asns_are_named, a_password_is_checked_and_rotated);

against!([bird Bird, frr Frr]: a_router_that_requires_a_role_takes_only_the_right_one);

fn a_router_that_requires_a_role_takes_only_the_right_one(kind: RouterKind) -> Result<()> {
    for (theirs, ours) in [("provider", BgpRole::Customer), ("customer", BgpRole::Provider)] {
        let (cable, neighbour) =
            (Cable::new(true)?, Neighbour { role: Some(theirs), ..Default::default() });
        let router = Router::start(kind, &cable, &neighbour)?;
        let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
        let with = |role: BgpRole| Peer { role: Some(role as u32), ..peer(&neighbour) };
        node.snapshot(vec![with(BgpRole::Peer)], policy(), &ADDRESSES)?;
        node.until_session(|session| session.reason == "RoleMismatch");
        node.set_peer(with(ours));
        until_routes(node, &router, &PREFIXES);
    }
    Ok(())
}

fn wrong_asns_are_named(kind: RouterKind) -> Result<()> {
    let (cable, neighbour) = (Cable::new(true)?, Neighbour::default());
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    node.snapshot(vec![Peer { peer_asn: 64501, ..peer(&neighbour) }], policy(), &ADDRESSES)?;
    node.until_session(|session| session.reason == "ConnectionRefused");

    let router = Router::start(kind, &cable, &neighbour)?;
    let session = node.until_session(|session| session.reason == "WrongPeerASN");
    assert_eq!(session.message, "the router is in AS 64500, not 64501: correct peerASN");
    node.set_peer(Peer { local_asn: 64513, ..peer(&neighbour) });
    node.until_session(|session| session.reason == "WrongLocalASN");
    node.set_peer(peer(&neighbour));
    until_routes(node, &router, &PREFIXES);
    Ok(())
}

fn a_password_is_checked_and_rotated(kind: RouterKind) -> Result<()> {
    let cable = Cable::new(true)?;
    let [old, new] = ["old-secret", "new-secret"]
        .map(|key| Neighbour { password: Some(key), ..Default::default() });
    let router = Router::start(kind, &cable, &old)?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    node.snapshot(vec![peer(&old)], policy(), &ADDRESSES)?;
    let before = until_routes(node, &router, &PREFIXES);

    // The router keeps the routes while only the node has the new password.
    node.set_peer(peer(&new));
    node.until_session(|session| session.reason == "PasswordRejected");
    assert_eq!(router.table()?, before);
    drop(router);
    until_routes(node, &Router::start(kind, &cable, &new)?, &PREFIXES);

    assert_eq!(format!("{:?}", Password { key: "secret".into() }), "Password { .. }");
    Ok(())
}

#[test]
fn an_absent_router_is_told_from_one_that_wants_a_password() -> Result<()> {
    let (cable, neighbour) = (Cable::new(true)?, Neighbour::default());
    let guarded = Neighbour { password: Some("secret"), ..Default::default() };
    let _router = Router::start(RouterKind::Bird, &cable, &guarded)?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    node.snapshot(vec![Peer { address: "192.0.2.99".into(), ..peer(&guarded) }], policy(), &[])?;
    node.until_session(|session| session.reason == "Unreachable");
    node.set_peer(peer(&neighbour));
    node.until_session(|session| session.reason == "NoAnswer");
    Ok(())
}

#[test]
fn a_peer_that_sends_a_full_table_and_never_reads_delays_no_other() -> Result<()> {
    let message = |kind: u8, body: &[u8]| {
        [&[0xff; 16][..], &(19 + body.len() as u16).to_be_bytes(), &[kind], body].concat()
    };
    let (cable, neighbour) = (Cable::new(true)?, Neighbour::default());
    let router = Router::start(RouterKind::Bird, &cable, &neighbour)?;
    let small_buffers = ["--write", "net.ipv4.tcp_wmem=4096 16384 65536"];
    command("sysctl").args(small_buffers).read()?;
    let listener = cable.within_router(|| Ok(TcpListener::bind("[2001:db8::1]:2179")?))?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    let (name, address) = ("deaf".into(), "2001:db8::1".into());
    let deaf = Peer { name, address, port: 2179, ..peer(&neighbour) };
    let both = RoutePolicy { peers: vec!["deaf".into(), "router".into()], ..policy() };
    node.snapshot(vec![deaf, peer(&neighbour)], both, &[])?;

    let (mut stream, _) = listener.accept()?;
    let open = message(1, &[4, 0xfb, 0xf4, 0, 0, 192, 0, 2, 1, 8, 2, 6, 1, 4, 0, 2, 0, 1]);
    stream.write_all(&[open, message(4, &[])].concat())?;
    // A million routes.
    let update = message(2, &[&[0; 4][..], &[24, 10, 1, 2].repeat(1_000)].concat());
    (0..1_000).try_for_each(|_| stream.write_all(&update))?;

    // The peer that never reads gets more routes than its connection can buffer.
    let only_deaf = RoutePolicy { name: "bulk".into(), peers: vec!["deaf".into()], ..policy() };
    let bulk = (0..40_000u16).map(|number| {
        let mut address = announced(&format!("2001:db8:1::{number:x}"));
        address.routed.iter_mut().for_each(|routed| routed.policy = "bulk".into());
        address
    });
    node.apply(Update {
        route_policies: vec![only_deaf],
        addresses: bulk.collect(),
        ..Default::default()
    });
    node.apply(Update { addresses: ADDRESSES.map(announced).into(), ..Default::default() });
    until_routes(node, &router, &PREFIXES);
    let stuck = node.session();
    assert!(stuck.established_at != 0 && stuck.revision < 2, "{stuck:?}");

    stream.write_all(&message(9, &[]))?;
    node.until_session(|session| session.message.contains("bad message type (1/3)"));
    Ok(())
}
