//! The router's routes in the `bgp` fabric, from its kernel's own table.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use xtask::process::Run;

use crate::wait::unblock;
use crate::{Host, eventually};

/// Returns the router's next hops for exactly this address or prefix.
pub async fn next_hops(prefix: impl ToString) -> Result<Vec<Host>> {
    let prefix = prefix.to_string();
    let mut ip = Host::Router.command("ip");
    ip.args([if prefix.contains(':') { "-6" } else { "-4" }, "route", "show", "exact", &prefix]);
    let route = unblock(move || ip.read()).await?;
    let racks = route.split_whitespace().filter_map(|word| word.strip_prefix("rack")?.parse().ok());
    let mut nodes: Vec<_> = racks.map(Host::Node).collect();
    nodes.sort();
    Ok(nodes)
}

pub async fn until_routed(prefixes: &[impl ToString], nodes: &[Host]) {
    for prefix in prefixes.iter().map(ToString::to_string) {
        eventually(&format!("the router sends {prefix} to {nodes:?}"), async || {
            let found = next_hops(&prefix).await?;
            ensure!(found == nodes, "it sends it to {found:?}");
            Ok(())
        })
        .await;
    }
}

/// Returns BIRD's description of its routes to an address.
pub fn route_details(address: IpAddr) -> String {
    xtask::lab::bird::birdc(&format!("show route all for {address}")).unwrap_or_default()
}
