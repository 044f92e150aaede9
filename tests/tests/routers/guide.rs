//! The routers' configurations in `docs/bgp.md` work as they are written.

use anyhow::{Context, Result};
use lodestone_tests::routers::*;
use xtask::process::Run;

use crate::{ADDRESSES, PREFIXES, until_routes};

against!([bird Bird, frr Frr]: the_routes_reach_the_kernel);

fn the_routes_reach_the_kernel(kind: RouterKind) -> Result<()> {
    let fence = format!("```{kind:?}\n").to_lowercase();
    let block = include_str!("../../../docs/bgp.md").split_once(&fence).context("no such block")?.1;
    let cable = Cable::new(true)?;
    let router = Router::configured(kind, &cable, block.split("```").next().unwrap_or(block), 179)?;
    let node = &mut RoutingNode::new(&cable, IngressHook::Xdp)?;
    let peers = vec![peer(&Neighbour { bfd: true, ..Default::default() })];
    node.snapshot(peers, policy(), &[ADDRESSES[0], ADDRESSES[1], "198.51.100.1"])?;

    let session = node.until_session(|session| session.routes == 3 && session.bfd == "Up");
    assert!(session.graceful_restart);
    until_routes(node, &router, &PREFIXES);
    let kernel = |_: &mut _| cable.on_router("ip").args(["route", "show", "table", "all"]).read();
    node.until(kernel, |routes| ADDRESSES.iter().all(|address| routes.contains(address)));
    Ok(())
}
