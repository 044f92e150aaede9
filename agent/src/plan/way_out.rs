//! How this node's packets reach an address's own network, where its routes would not take them.

use std::net::IpAddr;

use lodestone_ebpf::{Ip, NodeSlot, PublicAddress, mix};
use lodestone_failover::succession::{self, is_lost};

use super::buckets::NodeId;
use super::{World, links};
use crate::desired::Address;

/// The segment on which an address is attracted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    /// This node's.
    pub link: u32,
    /// If the class names one.
    pub gateway: Option<IpAddr>,
}

pub fn segment(world: &World, ip: Ip, address: &Address) -> Option<Segment> {
    let l2 = address.l2.as_ref()?;
    let holder = &world.desired.nodes.get(&l2.holder)?.host;
    let theirs = links::attracting(holder, ip.into(), &l2.interfaces).ok()?;
    let mut ours = world.hooked.links.values();
    let link = ours.find(|ours| links::share_a_segment(theirs, ours))?.index;
    Some(Segment { link, gateway: l2.gateway.parse().ok() })
}

pub fn plan(
    world: &World,
    ip: Ip,
    address: &Address,
    segment: Option<Segment>,
    entry: &mut PublicAddress,
) {
    match segment {
        // With one uplink there is no wrong one.
        Some(segment) if world.hooked.links.len() > 1 => by_link(world, ip, segment, entry),
        Some(_) => {}
        None => {
            let relay = relay(world, ip, address).and_then(|node| world.slot_of(node));
            entry.relay =
                relay.filter(|slot| *slot != NodeSlot::THIS_NODE).unwrap_or(NodeSlot::NONE);
        }
    }
}

fn by_link(world: &World, ip: Ip, segment: Segment, entry: &mut PublicAddress) {
    let Segment { link: index, gateway: named } = segment;
    let link = &world.hooked.links[&index];
    let routes = link.gateways.iter().chain(&link.side_gateways).copied();
    if let Some(gateway) =
        named.into_iter().chain(routes).find(|gateway| gateway.is_ipv4() == ip.is_v4())
    {
        (entry.out_link, entry.gateway) = (index, gateway.into());
    } else if let Some(router) = world.routers.get(&index) {
        (entry.out_link, entry.router) = (index, *router);
    }
}

fn relay<'a>(world: &World<'a>, ip: Ip, address: &'a Address) -> Option<&'a str> {
    let Some(routed) = &address.routed else {
        return succession::holder(address.l2.as_ref()?, |node| world.incarnation_of(node));
    };
    let policy =
        world.desired.route_policies.get(&routed.policy).filter(|policy| policy.filters_sources)?;
    let announcers = policy
        .nodes
        .iter()
        .filter(|node| routed.only_nodes.is_empty() || routed.only_nodes.contains(node));
    let preference = |node: &&String| {
        (
            *node == world.node,
            !is_lost(world.incarnation_of(node)),
            mix(mix(NodeId::of(node).0, ip.0[1]), 0),
        )
    };
    announcers.max_by_key(preference).map(String::as_str)
}
