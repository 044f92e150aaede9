//! Port translation, which puts many sources behind one address.
//!
//! An identity's pods share its public address, on this node's port blocks. A
//! [gateway](super::gateway) uses the same code to put its network behind its own address.

use lodestone_ebpf::{Blocks, DropReason, FlowRole, Ip, LocalPod, Port, Tuple};

use super::identity;
use crate::conntrack::{self, FlowEntry};
use crate::maps::{BLOCKS, MAPPINGS, borrow_mut, copied, local_pod};
use crate::packet::{Frame, Packet, PacketKind, Ports, Skb};

/// Sets [`Packet::to`] to have `source`, from the packet's entry `flow` or for a new flow.
///
/// If the tuple has a zone, `source` is a gateway's own address, and any port may be used.
#[inline(never)]
pub fn outbound(
    skb: Skb,
    packet: &mut Packet,
    flow: Option<FlowEntry>,
    source: &Ip,
    grant: u32,
) -> Result<(), DropReason> {
    if let Some(reason) = packet.lacks_ports() {
        return Err(reason);
    }
    if let Some(flow) = flow
        && flow.role == FlowRole::OUTBOUND
        && conntrack::continues(packet, &flow, flow.checked == grant && flow.to.src.is(source))
    {
        packet.to = flow.to;
        conntrack::update(packet, flow);
        return Ok(());
    }
    match (packet.kind, packet.ports) {
        (PacketKind::IcmpError, _) => Err(DropReason::OrphanIcmpError),
        (PacketKind::LaterFragment, _) => Err(DropReason::OrphanFragment),
        (_, Ports::EchoReply) => Err(DropReason::Unsolicited),
        _ => open(skb, packet, source, grant),
    }
}

#[inline(always)]
fn open(skb: Skb, packet: &mut Packet, source: &Ip, grant: u32) -> Result<(), DropReason> {
    conntrack::begin(packet, FlowRole::OUTBOUND_REPLY, grant);
    (packet.to.src, packet.new_entry.via_link) = (*source, skb.link());
    let blocks = if packet.tuple.zone() == 0 {
        // SAFETY: only this function borrows an address's blocks.
        let blocks = unsafe { borrow_mut(BLOCKS.get_ptr_mut(source)) };
        let blocks = blocks.ok_or(DropReason::NoFreePort)?;
        packet.to.src_port = mapped_port(&packet.tuple, blocks, grant);
        Some(blocks)
    } else {
        None
    };
    conntrack::open(packet, blocks)
}

/// A pod's port gets the same public port for every destination, where that is free (RFC 4787).
#[inline(never)]
fn mapped_port(tuple: &Tuple, blocks: &Blocks, grant: u32) -> Port {
    let mut key = *tuple;
    (key.dst, key.dst_port) = (Ip::default(), Port(0));
    match copied(&MAPPINGS, &key) {
        Some([port, granted_by]) if granted_by == grant => Port(port as u16),
        _ => {
            let port = conntrack::random_port(blocks);
            // If this fails, the next destination only gets another port.
            let _ = MAPPINGS.insert(&key, &[port.0.into(), grant], 0);
            port
        }
    }
}

/// Sets [`Packet::to`] for a reply from outside, which has come to one of this node's ports.
#[inline(always)]
pub fn inbound(packet: &mut Packet) -> Result<(), DropReason> {
    // SAFETY: no other look-up follows.
    let flow = unsafe { conntrack::find(&packet.tuple) }
        .filter(|flow| flow.role == FlowRole::OUTBOUND_REPLY)
        .ok_or(DropReason::Unsolicited)?;
    // The pod may have lost the identity, or its address may be another tenant's by now.
    let is_the_originator =
        |pod: &LocalPod| pod.grant == flow.checked && pod.leaves_as.is(&packet.tuple.dst);
    let pod = local_pod(&flow.to.dst).filter(|pod| is_the_originator(pod));
    let pod = pod.ok_or(DropReason::EndpointGone)?;
    // The pod's answer would be neither translated nor masqueraded.
    if pod.has_destinations != 0 && identity::excludes(pod, &flow.to.src) {
        return Err(DropReason::Unsolicited);
    }
    if !conntrack::is_alive(&packet.tuple, &flow) {
        return Err(DropReason::Unsolicited);
    }
    (packet.to, packet.target_link) = (flow.to, flow.via_link);
    conntrack::update(packet, flow);
    Ok(())
}
