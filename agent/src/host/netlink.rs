//! Keeps a [`Host`] current from rtnetlink.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt};
use ipnet::IpNet;
use lodestone_ebpf::Mac;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::RouteNetlinkMessage as Event;
use netlink_packet_route::address::{AddressAttribute, AddressMessage, AddressScope};
use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteNextHopAttribute, RouteType,
    RouteVia,
};
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::{Handle, MulticastGroup};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{Host, HostLink, NextHop};

/// Routes only help to find pod ranges, so a node with a full BGP table keeps part of it.
const MAX_ROUTES: usize = 1 << 16;

/// Publishes nothing until the first full reading.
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

    let mut host = read(&handle).await?;
    published.send_replace(host.clone());
    let mut batches = events.ready_chunks(1024);
    while let Some(batch) = batches.next().await {
        let mut routes_changed = false;
        for received in batch {
            match received?.0.payload {
                NetlinkPayload::InnerMessage(event) => routes_changed |= apply(&mut host, event),
                NetlinkPayload::Overrun(_) => bail!("the kernel dropped events"),
                _ => {}
            }
        }
        if routes_changed {
            read_routes(&handle, &mut host).await?;
        }
        if *published.borrow() != host {
            published.send_replace(host.clone());
        }
    }
    bail!("the netlink socket closed")
}

pub async fn read_once() -> Result<Host> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    let _task = AbortOnDropHandle::new(tokio::spawn(connection));
    read(&handle).await
}

async fn read(handle: &Handle) -> Result<Host> {
    // One at a time: a socket runs only one dump.
    let links: Vec<_> = handle.link().dump().execute().try_collect().await?;
    let addresses: Vec<_> = handle.address().dump().execute().try_collect().await?;
    let neighbours: Vec<_> = handle.neighbour().dump().execute().try_collect().await?;
    let events = (links.into_iter().map(Event::NewLink))
        .chain(addresses.into_iter().map(Event::NewAddress))
        .chain(neighbours.into_iter().map(Event::NewNeighbour));
    let mut host = Host::default();
    for event in events {
        apply(&mut host, event);
    }
    read_routes(handle, &mut host).await?;
    Ok(host)
}

/// Read whole, because the kernel removes IPv4 routes without an event.
async fn read_routes(handle: &Handle, host: &mut Host) -> Result<()> {
    for link in host.links.values_mut() {
        (link.gateways, link.side_gateways) = Default::default();
    }
    host.routes = Arc::default();
    let mut routes = std::pin::pin!(handle.route().dump().execute());
    while let Some(route) = routes.try_next().await? {
        update_route(host, &route, true);
        for (index, gateway) in default_gateways(&route) {
            if let Some(link) = host.links.get_mut(&index) {
                let is_main = route.header.table == RouteHeader::RT_TABLE_MAIN;
                if is_main { &mut link.gateways } else { &mut link.side_gateways }.insert(gateway);
            }
        }
    }
    Ok(())
}

/// Returns whether the routes must be read again.
fn apply(host: &mut Host, event: Event) -> bool {
    let has_routes = |host: &Host, index| {
        let has_gateway =
            |link: &HostLink| !link.gateways.is_empty() || !link.side_gateways.is_empty();
        host.links.get(&index).is_some_and(has_gateway)
            || host.routes.values().any(|hop| hop.link == index)
    };
    match event {
        // A bridge reports its ports under its own family, with few of their attributes.
        Event::NewLink(message) | Event::DelLink(message)
            if message.header.interface_family == AddressFamily::Bridge => {}
        Event::NewLink(message) => {
            update_link(host, &message);
            return has_routes(host, message.header.index);
        }
        Event::DelLink(message) => {
            host.links.remove(&message.header.index);
            host.neighbours.retain(|(link, _), _| *link != message.header.index);
            return has_routes(host, message.header.index);
        }
        Event::NewAddress(message) => {
            if let Some((link, address)) = link_address(host, &message) {
                link.addresses.insert(address);
            }
        }
        Event::DelAddress(message) => {
            if let Some((link, address)) = link_address(host, &message) {
                link.addresses.remove(&address);
            }
            return has_routes(host, message.header.index);
        }
        Event::NewNeighbour(message) => update_neighbour(host, &message, true),
        Event::DelNeighbour(message) => update_neighbour(host, &message, false),
        Event::NewRoute(route) | Event::DelRoute(route) if is_default(&route) => return true,
        Event::NewRoute(route) => update_route(host, &route, true),
        Event::DelRoute(route) => update_route(host, &route, false),
        _ => {}
    }
    false
}

fn update_link(host: &mut Host, message: &LinkMessage) {
    let header = &message.header;
    if header.link_layer_type != LinkLayerType::Ether {
        return;
    }
    let link = host.links.entry(header.index).or_default();
    link.index = header.index;
    link.up = header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp);
    link.master = None;
    let (mut parent, mut is_vlan) = (None, false);
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name.clone_from(name),
            LinkAttribute::Address(bytes) => link.mac = mac(bytes).unwrap_or_default(),
            LinkAttribute::Controller(master) => link.master = Some(*master).filter(|m| *m != 0),
            LinkAttribute::Mtu(mtu) => link.mtu = *mtu,
            LinkAttribute::Link(index) => parent = Some(*index),
            LinkAttribute::LinkInfo(info) => {
                let is = |kind| info.contains(&LinkInfo::Kind(kind));
                link.paired = is(InfoKind::Veth) || is(InfoKind::Netkit);
                link.is_bridge = is(InfoKind::Bridge);
                link.is_overlay =
                    is(InfoKind::Vxlan) || is(InfoKind::Geneve) || is("openvswitch".into());
                is_vlan = is(InfoKind::Vlan);
            }
            _ => {}
        }
    }
    link.vlan_parent = parent.filter(|_| is_vlan);
}

fn mac(bytes: &[u8]) -> Option<Mac> {
    bytes.try_into().ok().map(Mac::new)
}

fn link_address<'a>(
    host: &'a mut Host,
    message: &AddressMessage,
) -> Option<(&'a mut HostLink, IpNet)> {
    // On a point-to-point link `Address` is the other end, and `Local` follows it.
    let ip = message.attributes.iter().rev().find_map(|attribute| match attribute {
        AddressAttribute::Local(ip) | AddressAttribute::Address(ip) => Some(*ip),
        _ => None,
    })?;
    let global = message.header.scope == AddressScope::Universe;
    let link = host.links.get_mut(&message.header.index).filter(|_| global)?;
    Some((link, IpNet::new(ip, message.header.prefix_len).ok()?))
}

fn update_neighbour(host: &mut Host, message: &NeighbourMessage, present: bool) {
    let (mut ip, mut resolved) = (None, None);
    for attribute in &message.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(v4)) => ip = Some((*v4).into()),
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(v6)) => ip = Some((*v6).into()),
            // The kernel sends it only for an entry that it would use.
            NeighbourAttribute::LinkLayerAddress(bytes) => resolved = mac(bytes),
            _ => {}
        }
    }
    let index = message.header.ifindex;
    let Some(ip) = ip else { return };
    let on_link = host.links.get(&index).is_some_and(|link| link.is_on_subnet_of(ip));
    match resolved.filter(|_| present && on_link) {
        Some(mac) => host.neighbours.insert((index, ip), mac),
        None => host.neighbours.remove(&(index, ip)),
    };
}

fn update_route(host: &mut Host, route: &RouteMessage, present: bool) {
    let (mut destination, mut metric) = (None, 0);
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(ip) => destination = route_address(ip),
            RouteAttribute::Priority(priority) => metric = *priority,
            _ => {}
        }
    }
    // Each link has one for its link-local addresses, and each pod one for itself.
    let is_a_network = |network: &IpNet| match network {
        IpNet::V6(network) if network.addr().is_unicast_link_local() => false,
        _ => network.prefix_len() < network.max_prefix_len(),
    };
    let network =
        destination.and_then(|ip| IpNet::new(ip, route.header.destination_prefix_length).ok());
    let is_main = route.header.table == RouteHeader::RT_TABLE_MAIN;
    let Some(network) = network.filter(is_a_network).filter(|_| is_main) else { return };
    let hop = match route.header.kind {
        RouteType::BlackHole => Some(NextHop::default()),
        RouteType::Unicast => {
            next_hops(route).first().map(|&(link, gateway)| NextHop { link, gateway })
        }
        _ => None,
    };
    match hop.filter(|_| present && host.routes.len() < MAX_ROUTES) {
        Some(hop) => Arc::make_mut(&mut host.routes).insert((network, metric), hop),
        None => Arc::make_mut(&mut host.routes).remove(&(network, metric)),
    };
}

fn route_address(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some(IpAddr::from(*ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::from(*ip)),
        _ => None,
    }
}

fn is_default(route: &RouteMessage) -> bool {
    route.header.destination_prefix_length == 0
}

fn default_gateways(route: &RouteMessage) -> Vec<(u32, IpAddr)> {
    let hops = next_hops(route).into_iter().filter(|_| is_default(route));
    hops.filter_map(|(link, gateway)| Some((link, gateway?))).collect()
}

/// Each link of a route, and the gateway there.
fn next_hops(route: &RouteMessage) -> Vec<(u32, Option<IpAddr>)> {
    let via = |via: &RouteVia| match via {
        RouteVia::Inet(ip) => Some(IpAddr::from(*ip)),
        RouteVia::Inet6(ip) => Some(IpAddr::from(*ip)),
        _ => None,
    };
    let (mut link, mut gateway, mut hops) = (None, None, Vec::new());
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Oif(index) => link = Some(*index),
            RouteAttribute::Gateway(ip) => gateway = route_address(ip),
            RouteAttribute::Via(ip) => gateway = via(ip),
            RouteAttribute::MultiPath(paths) => hops.extend(paths.iter().map(|path| {
                let gateway = path.attributes.iter().find_map(|attribute| match attribute {
                    RouteNextHopAttribute::Gateway(ip) => route_address(ip),
                    RouteNextHopAttribute::Via(ip) => via(ip),
                    _ => None,
                });
                (path.interface_index, gateway)
            })),
            _ => {}
        }
    }
    hops.extend(link.map(|link| (link, gateway)));
    hops
}
