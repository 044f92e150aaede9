//! Translates an endpoint's reply back, so that it comes from the address that the client called.

use lodestone_ebpf::{AddressMode, DropReason, Flow, FlowRole, FrontendKey, Tuple};

use crate::conntrack::{self, FlowEntry};
use crate::maps::{FRONTENDS, cached_frontend, get, public, uplink};
use crate::packet::{Frame, Packet, PacketKind, Skb, Verdict, rewrite};
use crate::report::count;

/// Returns `None` if the packet is not a reply after all, and so may take the pod's identity.
#[inline(never)]
pub fn from_pod(
    skb: Skb,
    packet: &mut Packet,
    mut flow: FlowEntry,
    has_identity: bool,
) -> Option<Verdict> {
    if packet.kind == PacketKind::OrphanFragment {
        return None;
    }
    // The address may have moved on, or the pod's address have gone to another tenant.
    if !is_still_served(packet, &mut flow) {
        if !has_identity {
            return Some(Verdict::Drop(DropReason::EndpointGone));
        }
        conntrack::forget(&packet.tuple, &flow);
        return None;
    }
    Some(send(skb, packet, flow))
}

/// For an endpoint outside the cluster, whose replies arrive at the public address. Returns `None` if
/// the packet is not one.
#[inline(never)]
pub fn from_external<F: Frame>(frame: F, packet: &mut Packet) -> Option<Verdict> {
    // SAFETY: no other look-up follows.
    let mut flow = unsafe { conntrack::find(&packet.tuple) }.filter(|flow| flow.role.is_reply())?;
    Some(if !is_still_served(packet, &mut flow) {
        Verdict::Drop(DropReason::EndpointGone)
    } else if frame.reaches(flow.via_link) {
        send(frame, packet, flow)
    } else {
        Verdict::Pass
    })
}

#[inline(always)]
fn send<F: Frame>(frame: F, packet: &mut Packet, flow: FlowEntry) -> Verdict {
    count::sent(frame, packet);
    packet.to = flow.to;
    let written = rewrite::translate(frame, packet);
    let (role, via_mac) = (flow.role, flow.via_mac);
    packet.target_link = flow.via_link;
    conntrack::update(packet, flow);
    if role == FlowRole::REPLY {
        return Verdict::Pass.if_written(written);
    }
    let link = written.and_then(|()| uplink(packet.target_link));
    let verdict = if role == FlowRole::REPLY_INWARD { Verdict::Enter } else { Verdict::Send };
    verdict.if_written(link.and_then(|link| rewrite::macs(frame, link.mac, via_mac)))
}

/// Whether the endpoint is still behind the flow's public address. Sets [`Packet::counters`].
#[inline(never)]
fn is_still_served(packet: &mut Packet, flow: &mut Flow) -> bool {
    let key = FrontendKey::new(flow.to.src, flow.to.src_port, flow.to.protocol);
    if let Some(port) = cached_frontend(&key).filter(|port| port.frontend.local_set == flow.checked)
    {
        packet.counters = port.counters;
        return true;
    }
    let Some(public) = public(&flow.to.src) else { return false };
    packet.counters = public.counters;
    if public.mode == AddressMode::ONE_TO_ONE {
        return public.pod_link == flow.checked && public.pod.is(&packet.tuple.src);
    }
    get(&FRONTENDS, &key).is_some_and(|frontend| {
        conntrack::is_listed(flow, frontend.local_set, &Tuple::listing(&key, packet.tuple.source()))
    })
}
