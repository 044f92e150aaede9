//! How this node reaches each peer, given its own links.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use lodestone_bgp::{Config, NextHops};
use lodestone_proto::reasons::SessionReason;

use super::desired_routes::DesiredRoutes;
use super::peer::PeerConfig;
use super::session_error::SessionError;
use crate::host::{Host, HostLink};
use crate::plan::NodeId;

/// How to reach a peer, or why this node cannot.
pub type PlanOrError = Result<PeerPlan, SessionError>;

#[derive(Clone, Debug, PartialEq)]
pub struct PeerPlan {
    pub peer: PeerConfig,
    /// The link to the peer, or `None` for a peer beyond a router.
    pub link: Option<u32>,
    /// The MAC of `link`.
    pub mac: [u8; 6],
    /// The source address, or `None` to let the kernel choose.
    pub source: Option<IpAddr>,
    router_id: Ipv4Addr,
    /// Next hops for the families other than the connection's own.
    next_hops: NextHops,
}

impl PeerPlan {
    pub fn for_all<'a>(
        desired: &'a DesiredRoutes,
        hooked: &Host,
    ) -> Vec<(&'a String, PlanOrError)> {
        let mut owners = BTreeMap::new();
        let plan = |(name, peer): (&'a String, &'a PeerConfig)| {
            // A router would take the second connection for a restart of the first, for ever.
            let owner = *owners.entry((peer.address, &peer.interface, peer.source)).or_insert(name);
            if owner != name {
                let message = format!("{owner} names the same router for this node: delete one");
                return (name, Err(SessionError::new(SessionReason::Duplicate, message)));
            }
            (name, Self::new(peer, desired.node(), desired.node_addresses(), hooked))
        };
        desired.peers().iter().map(plan).collect()
    }

    fn new(peer: &PeerConfig, node: &str, internal: &[IpAddr], hooked: &Host) -> PlanOrError {
        let links = || hooked.usable_links();
        let link = links().find(|link| peer.is_on(link));
        if link.is_none() && (!peer.may_be_far() || links().next().is_none()) {
            return Err(SessionError::new(SessionReason::NoLink, no_link(peer)));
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
                SessionError::new(
                    SessionReason::NoSourceAddress,
                    format!("this node has no address in {network}"),
                )
            })
        });
        let mut next_hops = NextHops::default();
        own.iter().rev().for_each(|ip| set_next_hop(&mut next_hops, *ip));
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
        set_next_hop(&mut next_hops, local.ip());
        Config {
            local_asn: self.peer.local_asn,
            peer_asn: self.peer.peer_asn,
            router_id: self.router_id,
            role: self.peer.role,
            hold_seconds: self.peer.hold_seconds,
            restart_seconds: self.peer.restart_seconds,
            restarted,
            over_ipv6: local.is_ipv6(),
            next_hops,
        }
    }

    /// Whether a connection made for `other` serves this plan too.
    pub fn connects_as(&self, other: &Self) -> bool {
        *self
            == Self {
                peer: PeerConfig { bfd: self.peer.bfd, ..other.peer.clone() },
                ..other.clone()
            }
    }

    /// Whether the router will take a connection made for `other` as the same neighbour's.
    pub fn is_same_neighbour(&self, other: &Self) -> bool {
        let identity = |Self { peer, link, source, .. }: &Self| {
            (peer.address, peer.port, peer.local_asn, peer.peer_asn, *link, *source)
        };
        identity(self) == identity(other)
    }
}

fn set_next_hop(next_hops: &mut NextHops, ip: IpAddr) {
    match ip {
        IpAddr::V4(ip) => next_hops.v4 = Some(ip),
        IpAddr::V6(ip) if ip.is_unicast_link_local() => next_hops.link_local = Some(ip),
        IpAddr::V6(ip) => next_hops.v6 = Some(ip),
    }
}

fn no_link(peer: &PeerConfig) -> String {
    match (&peer.interface, peer.address) {
        (None, Some(ip)) if !peer.may_be_far() => format!(
            "no link with the datapath is up on the subnet of {ip}; \
             for a router further away, set multihop and leave out bfd"
        ),
        (Some(name), _) => format!("this node has no link {name} that is up and has the datapath"),
        _ => "no link has the datapath".into(),
    }
}

/// The node's IPv4 InternalIP or, if it has none, an ID made from its name. That looks like a
/// unicast address, which older routers insist on.
fn router_id(node: &str, internal: &[IpAddr]) -> Ipv4Addr {
    let v4 = internal.iter().find_map(|ip| if let IpAddr::V4(ip) = ip { Some(*ip) } else { None });
    let [first, second, third, fourth, ..] = NodeId::of(node).0.to_be_bytes();
    v4.unwrap_or(Ipv4Addr::new(1 + first % 126, second, third, fourth))
}
