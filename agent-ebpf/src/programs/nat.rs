//! Many sources behind one address.
//!
//! An identity's pods share its public address at the uplink, on this node's port blocks. A
//! gateway's private network first shares the gateway's own address at the gateway's link, so the
//! CNI polices it as the gateway's traffic.

use lodestone_ebpf::{Blocks, DropReason, Flow, FlowRole, Ip, LocalPod, Port, Tuple};

use crate::frame::{Frame, Skb};
use crate::maps::{BLOCKS, MAPPINGS, copied, entry, local_pod};
use crate::packet::{Kind, Packet, Ports, Verdict};
use crate::{connection, flows, ports, rewrite};

/// With a zone in the tuple, `source` is a gateway's own address, and any port may be used.
/// `flow` is what the tuple has. `Pass` leaves the translation to the caller.
#[inline(never)]
pub fn outbound(
    skb: Skb,
    packet: &mut Packet,
    flow: Option<&mut Flow>,
    source: &Ip,
    grant: u32,
) -> Verdict {
    if let Some(reason) = packet.lacks_ports() {
        return Verdict::Drop(reason);
    }
    if let Some(flow) = flow
        && flow.role == FlowRole::OUTBOUND
        && flows::continues(packet, flow, flow.checked == grant && flow.to.src.is(source))
    {
        packet.to = flow.to;
        connection::note(packet, flow);
        return Verdict::Pass;
    }
    match (packet.kind, packet.ports) {
        (Kind::Error, _) => Verdict::Drop(DropReason::OrphanIcmpError),
        (Kind::Tail, _) => Verdict::Drop(DropReason::OrphanFragment),
        (_, Ports::EchoReply) => Verdict::Drop(DropReason::Unsolicited),
        _ => open(skb, packet, source, grant),
    }
}

#[inline(always)]
fn open(skb: Skb, packet: &mut Packet, source: &Ip, grant: u32) -> Verdict {
    flows::begin(packet, FlowRole::OUTBOUND_REPLY, grant);
    (packet.to.src, packet.opening.via_link) = (*source, skb.link());
    let blocks = if packet.tuple.zone() == 0 {
        let Some(blocks) = entry(BLOCKS.get_ptr_mut(source)) else {
            return Verdict::Drop(DropReason::NoFreePort);
        };
        packet.to.src_port = usual_port(&packet.tuple, blocks, grant);
        Some(blocks)
    } else {
        None
    };
    flows::open(packet, blocks).map_or_else(Verdict::Drop, |()| Verdict::Pass)
}

/// A pod's port gets the same public port for every destination, where that is free (RFC 4787).
#[inline(never)]
fn usual_port(tuple: &Tuple, blocks: &Blocks, grant: u32) -> Port {
    let mut key = *tuple;
    (key.dst, key.dst_port) = (Ip::default(), Port(0));
    match copied(&MAPPINGS, &key) {
        Some([port, granted_by]) if granted_by == grant => Port(port as u16),
        _ => {
            let port = ports::at_random(blocks);
            // If this fails, the next destination only gets another port.
            let _ = MAPPINGS.insert(&key, &[port.0.into(), grant], 0);
            port
        }
    }
}

/// An answer from outside, on one of this node's ports.
#[inline(always)]
pub fn inbound(packet: &mut Packet) -> Verdict {
    let Some(flow) =
        flows::find(&packet.tuple).filter(|flow| flow.role == FlowRole::OUTBOUND_REPLY)
    else {
        return Verdict::Drop(DropReason::Unsolicited);
    };
    // The pod may have lost the identity, or its address may be another tenant's by now.
    let is_the_caller =
        |pod: &LocalPod| pod.grant == flow.checked && pod.leaves_as.is(&packet.tuple.dst);
    if !local_pod(&flow.to.dst).is_some_and(is_the_caller) {
        return Verdict::Drop(DropReason::EndpointGone);
    }
    if !flows::is_alive(&packet.tuple, flow) {
        return Verdict::Drop(DropReason::Unsolicited);
    }
    (packet.to, packet.out_link) = (flow.to, flow.via_link);
    connection::note(packet, flow);
    Verdict::Deliver
}

/// An answer on its way into a gateway.
#[inline(always)]
pub fn into_gateway(skb: Skb, packet: &mut Packet) -> Verdict {
    let Some(flow) =
        flows::find(&packet.tuple).filter(|flow| flow.role == FlowRole::OUTBOUND_REPLY)
    else {
        return Verdict::Pass;
    };
    if !flows::is_alive(&packet.tuple, flow) {
        return Verdict::Pass;
    }
    packet.to = flow.to;
    connection::note(packet, flow);
    Verdict::Pass.once(rewrite::translate(skb.cold(), packet))
}
