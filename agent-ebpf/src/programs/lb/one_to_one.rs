//! One-to-one NAT, for an address that one pod has whole. This runs on the pod's node.
//!
//! A flow only records which of its addresses the pod was called on. A packet with no flow is still
//! translated, so connections follow the address to another node.

use lodestone_ebpf::{DropReason, Endpoint, FlowRole, PublicAddress};

use super::decision::Decision;
use super::deliver;
use crate::conntrack;
use crate::maps::local_pod;
use crate::packet::{Frame, Packet, PacketKind, parse};

verified_once! {
    pub fn decide_for_one_pod<F: Frame>(frame: F, packet: &mut Packet, public: &PublicAddress) -> Decision {
        let Some(packet) = packet.looked_up() else { return Decision::drop(DropReason::NoMemory) };
        // The pod's address may have gone to another pod while no agent ran.
        if local_pod(&{ public.pod }).is_none_or(|pod| pod.link != public.pod_link) {
            return Decision::drop(DropReason::NoEndpoint);
        }
        if let Err(reason) = parse::transport(frame, packet) {
            return Decision::drop(reason);
        }
        if packet.kind != PacketKind::OrphanFragment
            // SAFETY: the entry is used only in this statement, which makes no other look-up.
            && let Some(flow) = unsafe { conntrack::find(&packet.tuple) }
            && flow.role == FlowRole::REQUEST
            && conntrack::continues(
                packet,
                &flow,
                flow.checked == public.pod_link && flow.to.dst.is(&public.pod),
            )
        {
            return deliver::on_flow(packet, flow);
        }
        if packet.kind == PacketKind::Headers {
            packet.pod = Endpoint::new(public.pod, packet.tuple.dst_port);
            return deliver::on_new_flow(frame, packet, public.pod_link);
        }
        (packet.to, packet.target_link) = (packet.tuple, frame.link());
        packet.to.dst = public.pod;
        Decision::Deliver
    }
}
