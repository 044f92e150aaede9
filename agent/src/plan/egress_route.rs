//! The egress route: how packets from a public address reach its own network, where the node's
//! routes would send them elsewhere.

use std::net::IpAddr;

use lodestone_ebpf::{Ip, NodeSlot, PublicAddress, mix};
use lodestone_failover::succession::{self, is_lost};

use super::{NodeId, PlanInputs, links};
use crate::desired::DesiredAddress;

/// The segment on which an address is attracted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicSegment {
    /// This node's link to the segment.
    pub link: u32,
    /// The gateway that the class names, if any.
    pub gateway: Option<IpAddr>,
}

pub fn segment(inputs: &PlanInputs, ip: Ip, address: &DesiredAddress) -> Option<PublicSegment> {
    let l2 = address.l2.as_ref()?;
    let holder = &inputs.desired.nodes.get(&l2.holder)?.host;
    let theirs = links::attracting(holder, ip.into(), &l2.interfaces).ok()?;
    let mut ours = inputs.hooked.links.values();
    let link = ours.find(|ours| links::share_a_segment(theirs, ours))?.index;
    Some(PublicSegment { link, gateway: l2.gateway.parse().ok() })
}

pub fn plan(
    inputs: &PlanInputs,
    ip: Ip,
    address: &DesiredAddress,
    segment: Option<PublicSegment>,
    entry: &mut PublicAddress,
) {
    match segment {
        // With a single uplink, the node's own routes cannot choose a wrong one.
        Some(segment) if inputs.hooked.links.len() > 1 => by_link(inputs, ip, segment, entry),
        Some(_) => {}
        None => {
            let relay = relay(inputs, ip, address).and_then(|node| inputs.slot_of(node));
            entry.relay =
                relay.filter(|slot| *slot != NodeSlot::THIS_NODE).unwrap_or(NodeSlot::NONE);
        }
    }
}

fn by_link(inputs: &PlanInputs, ip: Ip, segment: PublicSegment, entry: &mut PublicAddress) {
    let PublicSegment { link: index, gateway: named } = segment;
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
