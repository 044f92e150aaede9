//! Applies rtnetlink's messages to a [`Host`]. It does no I/O.

use std::net::IpAddr;
use std::sync::Arc;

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

use super::nexthops::Nexthops;
use super::{Host, HostLink, NextHop};

/// Caps the routes kept on a node with a full BGP table. They serve only to find pod ranges.
const MAX_ROUTES: usize = 1 << 16;

/// Returns whether the routes must be read again.
pub fn apply(host: &mut Host, nexthops: &Nexthops, event: Event) -> bool {
    let has_routes = |host: &Host, index| {
        let has_gateway = |link: &HostLink| link.all_gateways().next().is_some();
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
        Event::NewRoute(route) => update_route(host, nexthops, &route, true),
        Event::DelRoute(route) => update_route(host, nexthops, &route, false),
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
            // The kernel includes the MAC only for an entry that it would use.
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

pub fn update_route(host: &mut Host, nexthops: &Nexthops, route: &RouteMessage, present: bool) {
    let (mut destination, mut metric) = (None, 0);
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(ip) => destination = route_address(ip),
            RouteAttribute::Priority(priority) => metric = *priority,
            _ => {}
        }
    }
    // Link-local routes and the host routes of single pods are of no use for finding ranges.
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
            next_hops(route, nexthops).first().map(|&(link, gateway)| NextHop { link, gateway })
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

pub fn default_gateways(route: &RouteMessage, nexthops: &Nexthops) -> Vec<(u32, IpAddr)> {
    let hops = next_hops(route, nexthops).into_iter().filter(|_| is_default(route));
    hops.filter_map(|(link, gateway)| Some((link, gateway?))).collect()
}

/// Each link of a route, and the gateway there.
fn next_hops(route: &RouteMessage, nexthops: &Nexthops) -> Vec<(u32, Option<IpAddr>)> {
    let via = |via: &RouteVia| match via {
        RouteVia::Inet(ip) => Some(IpAddr::from(*ip)),
        RouteVia::Inet6(ip) => Some(IpAddr::from(*ip)),
        _ => None,
    };
    let (mut link, mut gateway, mut hops) = (None, None, Vec::new());
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::NhId(id) => hops.extend(nexthops.resolve(*id)),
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
