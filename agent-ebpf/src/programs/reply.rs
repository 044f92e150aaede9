//! A pod's reply: it leaves as the address that the client called.

use lodestone_ebpf::{AddressMode, DropReason, Flow, FlowRole, FrontendKey, Tuple};

use crate::frame::{Frame, Skb};
use crate::maps::{FRONTENDS, get, public, quick_port, uplink};
use crate::packet::{Kind, Packet, Verdict};
use crate::{connection, count, flows, rewrite};

/// `None` for a packet that is no reply after all.
#[inline(never)]
pub fn handle(
    skb: Skb,
    packet: &mut Packet,
    flow: &mut Flow,
    has_identity: bool,
) -> Option<Verdict> {
    if packet.kind == Kind::Stray {
        return None;
    }
    // The address may have moved on, or the pod's address have gone to another tenant.
    if !is_still_served(packet, flow) {
        if !has_identity {
            return Some(Verdict::Drop(DropReason::EndpointGone));
        }
        flows::forget(&packet.tuple, flow);
        return None;
    }
    Some(send(skb, packet, flow))
}

/// The same for a server outside the cluster, which replies to the public address.
#[inline(never)]
pub fn from_external<F: Frame>(frame: F, packet: &mut Packet) -> Option<Verdict> {
    let flow = flows::find(&packet.tuple).filter(|flow| flow.role.is_reply())?;
    Some(if !is_still_served(packet, flow) {
        Verdict::Drop(DropReason::EndpointGone)
    } else if frame.reaches(flow.via_link) {
        send(frame, packet, flow)
    } else {
        Verdict::Pass
    })
}

#[inline(always)]
fn send<F: Frame>(frame: F, packet: &mut Packet, flow: &mut Flow) -> Verdict {
    count::sent(frame, packet);
    packet.to = flow.to;
    let written = rewrite::translate(frame, packet);
    let (role, via_mac) = (flow.role, flow.via_mac);
    packet.out_link = flow.via_link;
    connection::note(packet, flow);
    if role == FlowRole::REPLY {
        return Verdict::Pass.once(written);
    }
    let link = written.and_then(|()| uplink(packet.out_link));
    let verdict = if role == FlowRole::REPLY_INWARD { Verdict::Enter } else { Verdict::Send };
    verdict.once(link.and_then(|link| rewrite::macs(frame, link.mac, via_mac)))
}

#[inline(never)]
fn is_still_served(packet: &mut Packet, flow: &mut Flow) -> bool {
    let key = FrontendKey::new(flow.to.src, flow.to.src_port, flow.to.protocol);
    if let Some(port) = quick_port(&key).filter(|port| port.frontend.local_set == flow.checked) {
        packet.counters = port.counters;
        return true;
    }
    let Some(public) = public(&flow.to.src) else { return false };
    packet.counters = public.counters;
    if public.mode == AddressMode::ONE_TO_ONE {
        return public.pod_link == flow.checked && public.pod.is(&packet.tuple.src);
    }
    get(&FRONTENDS, &key).is_some_and(|frontend| {
        flows::is_listed(flow, frontend.local_set, &Tuple::listing(&key, packet.tuple.source()))
    })
}
