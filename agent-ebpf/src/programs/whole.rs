//! An address that one pod has whole, on that pod's node.
//!
//! Flows only say which of its addresses a pod was called on. Without one a packet is still
//! translated, so connections follow the address to another node.

use lodestone_ebpf::{DropReason, Endpoint, FlowRole, PublicAddress};

use crate::frame::Frame;
use crate::maps::local_pod;
use crate::packet::{Kind, Packet, Verdict};
use crate::{deliver, flows, parse};

verified_once! {
    pub fn inbound<F: Frame>(frame: F, public: &PublicAddress) -> Verdict {
        let Some(packet) = Packet::again() else { return Verdict::Drop(DropReason::NoMemory) };
        // The pod's address may have gone to another while no agent ran.
        if local_pod(&{ public.pod }).is_none_or(|pod| pod.link != public.pod_link) {
            return Verdict::Drop(DropReason::NoEndpoint);
        }
        if let Err(reason) = parse::transport(frame, packet) {
            return Verdict::Drop(reason);
        }
        if packet.kind != Kind::Stray
            && let Some(flow) = flows::find(&packet.tuple)
            && flow.role == FlowRole::REQUEST
            && flows::continues(
                packet,
                flow,
                flow.checked == public.pod_link && flow.to.dst.is(&public.pod),
            )
        {
            return deliver::on_flow(packet, flow);
        }
        if packet.kind == Kind::Segment {
            packet.pod = Endpoint::new(public.pod, packet.tuple.dst_port);
            return deliver::on_new_flow(frame, packet, public.pod_link);
        }
        (packet.to, packet.out_link) = (packet.tuple, frame.link());
        packet.to.dst = public.pod;
        Verdict::Deliver
    }
}
