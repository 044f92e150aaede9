//! How this node reaches each peer, given its own links.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use lodestone_bgp::{Config, NextHops};

use super::peer::Peer;
use super::speaker::Order;
use super::trouble::Trouble;
use super::wanted::Wanted;
use crate::NodeId;
use crate::host::{Host, HostLink};

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub peer: Peer,
    /// `None` for a peer beyond a router.
    pub link: Option<u32>,
    /// That link's.
    pub mac: [u8; 6],
    /// `None` leaves it to the kernel.
    pub source: Option<IpAddr>,
    router_id: Ipv4Addr,
    /// For the family that the connection is not of.
    next_hops: NextHops,
}

impl Plan {
    pub fn for_all<'a>(wanted: &'a Wanted, hooked: &Host) -> Vec<(&'a String, Order)> {
        let mut owners = BTreeMap::new();
        let plan = |(name, peer): (&'a String, &'a Peer)| {
            // A router would take the second connection for a restart of the first, for ever.
            let owner = *owners.entry((peer.address, &peer.interface, peer.source)).or_insert(name);
            if owner != name {
                let message = format!("{owner} names the same router for this node: delete one");
                return (name, Err(Trouble::new("Duplicate", message)));
            }
            (name, Self::new(peer, wanted.node(), wanted.node_addresses(), hooked))
        };
        wanted.peers().iter().map(plan).collect()
    }

    fn new(peer: &Peer, node: &str, internal: &[IpAddr], hooked: &Host) -> Order {
        let links = || hooked.links.values().filter(|link| link.is_usable());
        let link = links().find(|link| peer.is_on(link));
        if link.is_none() && (!peer.may_be_far() || links().next().is_none()) {
            return Err(Trouble::new("NoLink", no_link(peer)));
        }
        let addresses_of = |link: &HostLink| link.addresses.iter().map(|a| a.addr()).collect();
        let mut own: Vec<IpAddr> = match link {
            Some(link) => addresses_of(link),
            None => internal.to_vec(),
        };
        // Of a link's addresses, an InternalIP is the least likely to change.
        own.sort_by_key(|ip| !internal.contains(ip));

        let source = peer.source.map(|network| {
            let known = own.iter().chain(internal).copied().chain(links().flat_map(addresses_of));
            let exact = (network.prefix_len() == network.max_prefix_len()).then(|| network.addr());
            known.chain(exact).find(|ip| network.contains(ip)).ok_or_else(|| {
                Trouble::new("NoSourceAddress", format!("this node has no address in {network}"))
            })
        });
        let mut next_hops = NextHops::default();
        own.iter().rev().for_each(|ip| note(&mut next_hops, *ip));
        Ok(Self {
            peer: peer.clone(),
            link: link.map(|link| link.index),
            mac: link.map_or([0; 6], |link| link.mac.octets()),
            source: source.transpose()?,
            router_id: router_id(node, internal),
            next_hops,
        })
    }

    pub fn session(&self, local: SocketAddr, restarted: bool) -> Config {
        let mut next_hops = self.next_hops;
        note(&mut next_hops, local.ip());
        Config {
            local_asn: self.peer.local_asn,
            peer_asn: self.peer.peer_asn,
            router_id: self.router_id,
            hold_seconds: self.peer.hold_seconds,
            restart_seconds: self.peer.restart_seconds,
            restarted,
            over_ipv6: local.is_ipv6(),
            next_hops,
        }
    }

    /// Whether a connection made for `other` serves this plan too.
    pub fn connects_as(&self, other: &Self) -> bool {
        *self == Self { peer: Peer { bfd: self.peer.bfd, ..other.peer.clone() }, ..other.clone() }
    }

    /// Whether the router will take a connection made for `other` as the same neighbour's.
    pub fn is_same_neighbour(&self, other: &Self) -> bool {
        let identity = |Self { peer, link, source, .. }: &Self| {
            (peer.address, peer.port, peer.local_asn, peer.peer_asn, *link, *source)
        };
        identity(self) == identity(other)
    }
}

fn note(next_hops: &mut NextHops, ip: IpAddr) {
    match ip {
        IpAddr::V4(ip) => next_hops.v4 = Some(ip),
        IpAddr::V6(ip) if ip.is_unicast_link_local() => next_hops.link_local = Some(ip),
        IpAddr::V6(ip) => next_hops.v6 = Some(ip),
    }
}

fn no_link(peer: &Peer) -> String {
    match (&peer.interface, peer.address) {
        (None, Some(ip)) if !peer.may_be_far() => format!(
            "no link with the datapath is up on the subnet of {ip}; \
             for a router further away, set multihop and leave out bfd"
        ),
        (Some(name), _) => format!("this node has no link {name} that is up and has the datapath"),
        _ => "no link has the datapath".into(),
    }
}

/// A node with no IPv4 address gets one made from its name, in the range of unicast addresses,
/// which older routers insist on.
fn router_id(node: &str, internal: &[IpAddr]) -> Ipv4Addr {
    let v4 = internal.iter().find_map(|ip| if let IpAddr::V4(ip) = ip { Some(*ip) } else { None });
    let [first, second, third, fourth, ..] = NodeId::of(node).0.to_be_bytes();
    v4.unwrap_or(Ipv4Addr::new(1 + first % 126, second, third, fourth))
}
