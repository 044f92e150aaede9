//! Choosing links: which to hook, which to answer ARP and NDP on, and which reaches another node.

use std::collections::BTreeSet;
use std::net::IpAddr;

use lodestone_ebpf::{Ip, Peer};

use super::{AddressProblem, NodeId};
use crate::desired::DesiredAddress;
use crate::host::{Host, HostLink};

/// Whether `link` may carry the packets of `ip`. Links with a default route are hooked anyway.
pub fn may_carry(link: &HostLink, ip: IpAddr, address: &DesiredAddress) -> bool {
    link.is_on_subnet_of(ip) || address.l2.iter().any(|l2| l2.interfaces.contains(&link.name))
}

/// The one link on which to answer for `ip`: its own subnet's, else one that the class names,
/// else one with a default route of its family.
pub fn attracting<'a>(
    hooked: &'a Host,
    ip: IpAddr,
    named: &[String],
) -> Result<&'a HostLink, AddressProblem> {
    let usable = || hooked.usable_links();
    let on_subnet = |link: &&HostLink| link.is_on_subnet_of(ip);
    if named.is_empty() {
        let has_gateway =
            |link: &&HostLink| link.gateways.iter().any(|g| g.is_ipv4() == ip.is_ipv4());
        return usable()
            .find(on_subnet)
            .or_else(|| usable().find(has_gateway))
            .ok_or(AddressProblem::NoLink(ip));
    }
    let candidates = || named.iter().filter_map(|name| usable().find(|link| link.name == *name));
    candidates()
        .find(on_subnet)
        .or_else(|| candidates().next())
        .ok_or_else(|| AddressProblem::NoNamedLink(named.into()))
}

/// The direct paths to a node, over segments that both nodes have hooked. The kernel's neighbour
/// entry is preferred to the MAC that the node reported, as it stays current while the controller
/// is down.
pub fn paths_to<'a>(hooked: &'a Host, id: NodeId, peer: &'a Host) -> impl Iterator<Item = Peer> {
    hooked.usable_links().filter_map(move |link| {
        let theirs = peer.links.values().find(|theirs| share_a_segment(theirs, link))?;
        let known =
            address_near(theirs, link).and_then(|ip| hooked.neighbours.get(&(link.index, ip)));
        let mac = *known.unwrap_or(&theirs.mac);
        Some(Peer {
            id: id.0,
            mac,
            own_mac: link.mac,
            link: link.index,
            addresses: Default::default(),
        })
    })
}

pub fn is_neighbour(hooked: &Host, id: NodeId, peer: &Host) -> bool {
    paths_to(hooked, id, peer).next().is_some()
}

/// Links are matched by subnet or, if one has no address, by name.
pub fn share_a_segment(theirs: &HostLink, ours: &HostLink) -> bool {
    let has_no_address = theirs.addresses.is_empty() || ours.addresses.is_empty();
    let is_routed = !theirs.gateways.is_empty() && !ours.gateways.is_empty();
    address_near(theirs, ours).is_some()
        || (has_no_address && !is_routed && theirs.name == ours.name)
}

fn address_near(theirs: &HostLink, ours: &HostLink) -> Option<IpAddr> {
    theirs.addresses.iter().map(|network| network.addr()).find(|ip| ours.is_on_subnet_of(*ip))
}

/// The first of `theirs` in each family that `ours` has too: IPv4, then IPv6.
pub fn tunnel_addresses(ours: &[Ip], theirs: &[Ip]) -> [Ip; 2] {
    [true, false].map(|v4| {
        let first = |addresses: &[Ip]| addresses.iter().find(|ip| ip.is_v4() == v4).copied();
        first(ours).and(first(theirs)).unwrap_or_default()
    })
}

/// Prefers a `public` link: XDP can send straight back out of it, and probes watch it.
pub fn best_path_to(hooked: &Host, id: NodeId, peer: &Host, public: &BTreeSet<u32>) -> Peer {
    let best = paths_to(hooked, id, peer).min_by_key(|path| !public.contains(&path.link));
    best.unwrap_or(Peer { id: id.0, ..bytemuck::Zeroable::zeroed() })
}

#[cfg(test)]
mod tests {
    use lodestone_ebpf::Mac;

    use super::*;

    fn host() -> Host {
        let link = |index, name: &str, address: &str, gateways: &[&str]| {
            let link = HostLink {
                index,
                name: name.into(),
                up: true,
                addresses: [address.parse().unwrap()].into(),
                gateways: gateways.iter().map(|ip| ip.parse().unwrap()).collect(),
                ..HostLink::default()
            };
            (index, link)
        };
        let links =
            [link(2, "mgmt", "10.0.0.2/24", &["10.0.0.1"]), link(3, "pub", "192.0.2.2/24", &[])];
        Host { links: links.into(), ..Host::default() }
    }

    #[test]
    fn the_attracting_link_follows_names_then_subnets_then_routes() {
        let host = host();
        let choice = |ip: &str, named: &[&str]| {
            let named: Vec<_> = named.iter().map(ToString::to_string).collect();
            attracting(&host, ip.parse().unwrap(), &named).map(|link| link.name.as_str()).ok()
        };
        assert_eq!(choice("192.0.2.9", &[]), Some("pub"));
        assert_eq!(choice("198.51.100.9", &[]), Some("mgmt"));
        assert_eq!(choice("198.51.100.9", &["eth7", "pub", "mgmt"]), Some("pub"));
        assert_eq!(choice("192.0.2.9", &["mgmt", "pub"]), Some("pub"));
        assert_eq!(choice("192.0.2.9", &["eth7"]), None);
        assert_eq!(choice("2001:db8::9", &[]), None);
    }

    #[test]
    fn a_peer_is_reached_on_a_shared_subnet_at_the_kernels_mac() {
        let (reported, learned) = (Mac::new([2, 0, 0, 0, 0, 1]), Mac::new([2, 0, 0, 0, 0, 2]));
        let path = |host: &Host, address: &str| {
            let link = HostLink {
                mac: reported,
                addresses: [address.parse().unwrap()].into(),
                ..HostLink::default()
            };
            let theirs = Host { links: [(1, link)].into(), ..Host::default() };
            let peer = best_path_to(host, NodeId::of("peer"), &theirs, &BTreeSet::new());
            (peer.link, peer.mac)
        };
        let mut host = host();
        assert_eq!(path(&host, "192.0.2.3/24"), (3, reported));
        assert_eq!(path(&host, "10.0.1.3/24").0, 0);
        host.neighbours.insert((3, "192.0.2.3".parse().unwrap()), learned);
        assert_eq!(path(&host, "192.0.2.3/24"), (3, learned));
    }
}
