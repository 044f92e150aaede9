//! Keeps a [`Host`] current from rtnetlink.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt};
use netlink_packet_route::RouteNetlinkMessage as Event;
use netlink_packet_route::route::RouteHeader;
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::{Handle, MulticastGroup};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::Host;
use super::netlink_events::{apply, default_gateways, update_route};
use super::nexthops::{self, Nexthops};

/// Runs for ever. Publishes nothing until it has read the whole state once.
pub async fn follow(published: watch::Sender<Host>) {
    loop {
        if let Err(error) = follow_until_overrun(&published).await {
            tracing::warn!("reading the node's network again: {error:#}");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

async fn follow_until_overrun(published: &watch::Sender<Host>) -> Result<()> {
    use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link, Neigh};
    // Subscribe before reading, so that no change falls between the two.
    let groups = [Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route, Neigh];
    let (listener, _listening, events) = rtnetlink::new_multicast_connection(&groups)?;
    let (connection, handle, _) = rtnetlink::new_connection()?;
    let _tasks = [tokio::spawn(listener), tokio::spawn(connection)].map(AbortOnDropHandle::new);

    let mut nexthop_changes = nexthops::changes()?;

    let (mut host, mut nexthops) = read(&handle).await?;
    published.send_replace(host.clone());
    let mut batches = events.ready_chunks(1024);
    loop {
        let (batch, mut routes_changed) = tokio::select! {
            Some(batch) = batches.next() => (batch, false),
            Some(()) = nexthop_changes.next() => (Vec::new(), true),
            else => bail!("the netlink sockets closed"),
        };
        for received in batch {
            match received?.0.payload {
                NetlinkPayload::InnerMessage(event) => {
                    routes_changed |= apply(&mut host, &nexthops, event);
                }
                NetlinkPayload::Overrun(_) => bail!("the kernel dropped events"),
                _ => {}
            }
        }
        if routes_changed {
            nexthops = read_routes(&handle, &mut host).await?;
        }
        if *published.borrow() != host {
            published.send_replace(host.clone());
        }
    }
}

pub async fn read_once() -> Result<Host> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    let _task = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(read(&handle).await?.0)
}

async fn read(handle: &Handle) -> Result<(Host, Nexthops)> {
    // The dumps run in turn, as a socket allows only one at a time.
    let links: Vec<_> = handle.link().dump().execute().try_collect().await?;
    let addresses: Vec<_> = handle.address().dump().execute().try_collect().await?;
    let neighbours: Vec<_> = handle.neighbour().dump().execute().try_collect().await?;
    let events = (links.into_iter().map(Event::NewLink))
        .chain(addresses.into_iter().map(Event::NewAddress))
        .chain(neighbours.into_iter().map(Event::NewNeighbour));
    let mut host = Host::default();
    for event in events {
        apply(&mut host, &Nexthops::default(), event);
    }
    let nexthops = read_routes(handle, &mut host).await?;
    Ok((host, nexthops))
}

/// Reads every route afresh, because the kernel removes some IPv4 routes without an event.
async fn read_routes(handle: &Handle, host: &mut Host) -> Result<Nexthops> {
    let nexthops = Nexthops::read().await?;
    for link in host.links.values_mut() {
        (link.gateways, link.side_gateways) = Default::default();
    }
    host.routes = Arc::default();
    let mut routes = std::pin::pin!(handle.route().dump().execute());
    while let Some(route) = routes.try_next().await? {
        update_route(host, &nexthops, &route, true);
        for (index, gateway) in default_gateways(&route, &nexthops) {
            if let Some(link) = host.links.get_mut(&index) {
                let is_main = route.header.table == RouteHeader::RT_TABLE_MAIN;
                if is_main { &mut link.gateways } else { &mut link.side_gateways }.insert(gateway);
            }
        }
    }
    Ok(nexthops)
}
