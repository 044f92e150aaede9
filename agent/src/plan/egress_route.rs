//! The egress route: how packets from a public address reach its own network, where the node's
//! routes would send them elsewhere.

use std::net::IpAddr;

use lodestone_ebpf::{Ip, NodeSlot, PublicAddress, mix};
use lodestone_failover::succession::{self, is_lost};

use super::{BgpRouter, NodeId, PlanInputs, links};
use crate::desired::DesiredAddress;

/// The segment on which an address is attracted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicSegment {
    /// This node's link to the segment.
    pub link: u32,
    /// The gateway that the class names, if any.
    pub gateway: Option<IpAddr>,
    /// The class's `l2.tunnel`.
    pub forces_the_tunnel: bool,
}

pub fn segment(inputs: &PlanInputs, ip: Ip, address: &DesiredAddress) -> Option<PublicSegment> {
    let l2 = address.l2.as_ref()?;
    let holder = &inputs.desired.nodes.get(&l2.holder)?.host;
    let theirs = links::attracting(holder, ip.into(), &l2.interfaces).ok()?;
    let mut ours = inputs.hooked.links.values();
    let link = ours.find(|ours| links::share_a_segment(theirs, ours))?.index;
    Some(PublicSegment { link, gateway: l2.gateway.parse().ok(), forces_the_tunnel: l2.tunnel })
}

pub fn plan(
    inputs: &PlanInputs,
    ip: Ip,
    address: &DesiredAddress,
    segment: Option<PublicSegment>,
    entry: &mut PublicAddress,
) {
    // A port that filters by source may carry the address only while it attracts it.
    let is_filtered = |segment: PublicSegment| {
        segment.forces_the_tunnel || inputs.hooked.links[&segment.link].filters_sources
    };
    if segment.is_none_or(is_filtered) {
        let relay = relay(inputs, ip, address).and_then(|node| inputs.slot_of(node));
        entry.relay = relay.filter(|slot| *slot != NodeSlot::THIS_NODE).unwrap_or(NodeSlot::NONE);
    }
    // With a single uplink, the node's own routes cannot choose a wrong one.
    if entry.relay == NodeSlot::NONE && inputs.hooked.links.len() > 1 {
        match segment {
            Some(segment) => by_link(inputs, ip, segment, entry),
            None => _ = by_bgp_router(inputs, ip, address, entry),
        }
    }
}

/// Sends by a router that the address is announced to, unless a default route leads to one anyway.
fn by_bgp_router(
    inputs: &PlanInputs,
    ip: Ip,
    address: &DesiredAddress,
    entry: &mut PublicAddress,
) -> Option<()> {
    let policy = inputs.desired.route_policies.get(&address.routed.as_ref()?.policy)?;
    let routers = || policy.peers.iter().filter_map(|peer| inputs.bgp_routers.get(peer));
    let is_same_family = |other: &IpAddr| other.is_ipv4() == ip.is_v4();
    let has_default_route =
        |router: &BgpRouter| inputs.hooked.links[&router.link].gateways.iter().any(is_same_family);
    if routers().any(has_default_route) {
        return None;
    }
    if let Some(router) = routers().find(|router| is_same_family(&router.address)) {
        (entry.out_link, entry.gateway) = (router.link, router.address.into());
    } else {
        (entry.out_link, entry.router) =
            routers().find_map(|router| Some((router.link, router.mac?)))?;
    }
    Some(())
}

fn by_link(inputs: &PlanInputs, ip: Ip, segment: PublicSegment, entry: &mut PublicAddress) {
    let PublicSegment { link: index, gateway: named, .. } = segment;
    let link = &inputs.hooked.links[&index];
    let routes = link.all_gateways();
    if let Some(gateway) =
        named.into_iter().chain(routes).find(|gateway| gateway.is_ipv4() == ip.is_v4())
    {
        (entry.out_link, entry.gateway) = (index, gateway.into());
    } else if let Some(router) = inputs.routers.get(&index) {
        (entry.out_link, entry.router) = (index, *router);
    }
}

fn relay<'a>(inputs: &PlanInputs<'a>, ip: Ip, address: &'a DesiredAddress) -> Option<&'a str> {
    let Some(routed) = &address.routed else {
        return succession::holder(address.l2.as_ref()?, |node| inputs.incarnation_of(node));
    };
    let policy = inputs
        .desired
        .route_policies
        .get(&routed.policy)
        .filter(|policy| policy.filters_sources)?;
    let announcers = policy
        .nodes
        .iter()
        .filter(|node| routed.only_nodes.is_empty() || routed.only_nodes.contains(node));
    let preference = |node: &&String| {
        (
            *node == inputs.node,
            !is_lost(inputs.incarnation_of(node)),
            mix(mix(NodeId::of(node).0, ip.0[1]), 0),
        )
    };
    announcers.max_by_key(preference).map(String::as_str)
}
