//! BFD outlives the agent, and dies with the node.

use std::net::UdpSocket;

use anyhow::Result;
use lodestone_proto::agent::Peer;
use lodestone_tests::routers::*;
use xtask::process::Run;

use crate::{ADDRESSES, PREFIXES, until_routes};

against!([bird Bird, frr Frr]: in_xdp_over_ipv4, in_tc_over_ipv6, a_cut_ends_the_session_at_both_ends);
against!([bird Bird]: in_xdp_over_ipv6, in_tc_over_ipv4);

fn in_xdp_over_ipv4(kind: RouterKind) -> Result<()> {
    outlives_the_agent_and_not_the_datapath(kind, IngressHook::Xdp, "192.0.2.11")
}

fn in_xdp_over_ipv6(kind: RouterKind) -> Result<()> {
    outlives_the_agent_and_not_the_datapath(kind, IngressHook::Xdp, "2001:db8::11")
}

fn in_tc_over_ipv4(kind: RouterKind) -> Result<()> {
    outlives_the_agent_and_not_the_datapath(kind, IngressHook::Tc, "192.0.2.11")
}

fn in_tc_over_ipv6(kind: RouterKind) -> Result<()> {
    outlives_the_agent_and_not_the_datapath(kind, IngressHook::Tc, "2001:db8::11")
}

/// Returns once BFD is up at both ends, and the router has the routes.
fn connect<'a>(
    kind: RouterKind,
    hook: IngressHook,
    cable: &'a Cable,
    address: &'static str,
) -> Result<(RoutingNode, Router<'a>, Peer)> {
    let counter = "table inet bfd { chain input { type filter hook input priority 0; \
                   udp dport 3784 counter; }; }";
    cable.on_router("nft").args(["-f", "-"]).feed(counter)?;
    let neighbour = Neighbour { address, bfd: true, ..Default::default() };
    let router = Router::start(kind, cable, &neighbour)?;
    let mut node = RoutingNode::new(cable, hook)?;
    node.snapshot(vec![peer(&neighbour)], policy(), &ADDRESSES)?;
    node.until_session(|session| session.bfd == "Up");
    until_routes(&mut node, &router, &PREFIXES);
    until_more_packets(&mut node, cable, 3)?;
    Ok((node, router, peer(&neighbour)))
}

/// Waits until the router has received `more` control packets. Four last one detection time.
fn until_more_packets(node: &mut RoutingNode, cable: &Cable, more: u64) -> Result<()> {
    let count = |_: &mut RoutingNode| -> Result<u64> {
        let rules = cable.on_router("nft").args(["list", "table", "inet", "bfd"]).read()?;
        let mut words = rules.split_whitespace().skip_while(|word| *word != "packets");
        Ok(words.nth(1).unwrap_or_default().parse()?)
    };
    let start = count(node)?;
    node.until(count, |now| *now >= start + more);
    Ok(())
}

fn outlives_the_agent_and_not_the_datapath(
    kind: RouterKind,
    hook: IngressHook,
    address: &'static str,
) -> Result<()> {
    let cable = Cable::new(true)?;
    let (mut node, router, peer) = connect(kind, hook, &cable, address)?;
    let before = (router.table()?, Some(0));

    node.agent = None;
    until_more_packets(&mut node, &cable, 10)?;
    assert_eq!((router.table()?, router.bfd_failures()?), before);

    node.snapshot(vec![peer], policy(), &ADDRESSES)?;
    node.until_session(|session| session.routes == 2 && session.bfd == "Up");
    until_more_packets(&mut node, &cable, 6)?;
    assert_eq!((router.table()?, router.bfd_failures()?), before);

    // The node dies in the middle of a restart. FRR notices, but still waits for the restart.
    (node.agent, node.programs) = (None, None);
    node.until(|_| router.bfd_failures(), Option::is_none);
    if kind == RouterKind::Bird {
        until_routes(&mut node, &router, &[]);
    }
    Ok(())
}

fn a_cut_ends_the_session_at_both_ends(kind: RouterKind) -> Result<()> {
    let cable = Cable::new(true)?;
    let (mut node, router, peer) = connect(kind, IngressHook::Xdp, &cable, "192.0.2.11")?;
    let cut =
        "table inet cut { chain output { type filter hook output priority 0; oif wire drop; }; }";
    cable.on_router("nft").args(["-f", "-"]).feed(cut)?;
    node.until_session(|session| session.reason == "BFDDown");
    until_routes(&mut node, &router, &[]);

    cable.on_router("nft").args(["delete", "table", "inet", "cut"]).read()?;
    node.until_session(|session| session.bfd == "Up" && session.routes == 2);
    node.until(|_| router.bfd_failures(), Option::is_some);

    // BGP needs no BFD, even where the router is set up for it.
    node.set_peer(Peer { bfd: None, ..peer });
    node.until(|_| router.bfd_failures(), Option::is_none);
    until_routes(&mut node, &router, &PREFIXES);
    Ok(())
}

#[test]
fn a_packet_that_was_forwarded_is_ignored() -> Result<()> {
    let cable = Cable::new(true)?;
    let router = cable.within_router(|| Ok(UdpSocket::bind("192.0.2.1:3784")?))?;
    router.set_read_timeout(Some(xtask::process::PATIENCE))?;
    let mut node = RoutingNode::new(&cable, IngressHook::Xdp)?;
    node.snapshot(vec![peer(&Neighbour { bfd: true, ..Default::default() })], policy(), &[])?;
    let mut heard = [0; 24];
    router.recv(&mut heard)?;

    // Init would bring the session up, and Down only moves it to Init.
    for (ttl, flags, sender) in [(254, 0x80, 1), (255, 0x40, 2)] {
        let (header, second) =
            ([0x20, flags, 255, 24, 0, 0, 0, sender], 1_000_000u32.to_be_bytes());
        router.set_ttl(ttl)?;
        let packet = [&header, &heard[4..8], &second, &second, &[0; 4]].concat();
        router.send_to(&packet, "192.0.2.11:3784")?;
    }
    while heard[11] == 0 {
        router.recv(&mut heard)?;
    }
    assert_eq!(
        (heard[1] >> 6, heard[11], heard[0] & 0x1f),
        (2, 2, 0),
        "Init, for the second sender"
    );
    Ok(())
}
