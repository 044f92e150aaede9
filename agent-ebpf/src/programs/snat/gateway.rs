//! A gateway pod forwards for a private network.
//!
//! On the gateway's link, that network is translated to the pod's own address, so that the CNI polices
//! it as the pod's traffic. The uplink then translates it again, as it does for any pod. The link is
//! the flow's zone, because private networks overlap.

use lodestone_ebpf::{FlowRole, Ip};

use super::shared;
use crate::conntrack;
use crate::maps::{POD_LINKS, get, is_internal, local_pod, this_node};
use crate::packet::parse::{self, Network};
use crate::packet::{Frame, Packet, PacketKind, Skb, Verdict, rewrite};

/// Translates a packet from the gateway to `own`, the pod's address. The pod's own flows come here
/// too, so that none of them shares a port with one that it forwards.
#[inline(always)]
pub fn outbound(skb: Skb, packet: &mut Packet, own: &Ip) -> Verdict {
    packet.tuple.set_zone(skb.link());
    let translation = parse::transport(skb.cold(), packet).and_then(|()| {
        // SAFETY: `outbound` has finished with the entry before it opens a flow.
        let flow = unsafe { conntrack::find(&packet.tuple) };
        shared::outbound(skb, packet, flow, own, 0)
    });
    match translation {
        Ok(()) => Verdict::Pass.if_written(rewrite::translate(skb.cold(), packet)),
        Err(reason) => Verdict::Drop(reason),
    }
}

/// Translates a reply back, on its way into the gateway. Any other packet passes unchanged.
#[inline(always)]
pub fn inbound(skb: Skb, packet: &mut Packet) -> Verdict {
    if parse::addresses(skb, packet) != Network::Ip {
        return Verdict::Pass;
    }
    packet.tuple.set_zone(skb.link());
    if parse::transport(skb.cold(), packet).is_err() || packet.kind == PacketKind::OrphanFragment {
        return Verdict::Pass;
    }
    // SAFETY: no other look-up follows.
    let Some(flow) = (unsafe { conntrack::find(&packet.tuple) }) else { return Verdict::Pass };
    if flow.role != FlowRole::OUTBOUND_REPLY || !conntrack::is_alive(&packet.tuple, &flow) {
        return Verdict::Pass;
    }
    packet.to = flow.to;
    conntrack::update(packet, flow);
    Verdict::Pass.if_written(rewrite::translate(skb.cold(), packet))
}

/// Whether a packet at the uplink must go up the stack, past the CNI's programs. They would redirect
/// it straight into a gateway, and so skip [`inbound`] on the gateway's link.
#[inline(always)]
pub fn needs_the_stack(skb: Skb, packet: &mut Packet) -> bool {
    this_node().is_some_and(|this| this.has_gateway_beside_programs != 0)
        && is_for_a_gateway_beside_programs(skb, packet)
}

#[inline(never)]
fn is_for_a_gateway_beside_programs(skb: Skb, packet: &mut Packet) -> bool {
    if parse::addresses(skb.cold(), packet) != Network::Ip {
        return false;
    }
    let link = local_pod(&packet.tuple.dst).and_then(|pod| get(&POD_LINKS, &pod.link));
    link.is_some_and(|pod| pod.is_gateway != 0 && pod.has_other_programs != 0)
        && !is_internal(&packet.tuple.src)
}
