//! A packet for a port whose flows may be on this node: deliver it, or send it on.

use lodestone_ebpf::{DropReason, Flow, FlowRole, Tuple};

use super::affinity::{self, Known};
use super::decision::Decision;
use super::{daisy_chain, deliver};
use crate::maps::{READY, get};
use crate::packet::{Frame, Packet, PacketKind};
use crate::{conntrack, kernel};

verified_once! {
    pub fn decide_by_flow<F: Frame>(frame: F, packet: &mut Packet) -> Decision {
        let Some(packet) = packet.looked_up() else { return Decision::drop(DropReason::NoMemory) };
        // SAFETY: the entry is used only in this block, which makes no other look-up.
        if let Some(mut flow) = unsafe { conntrack::find(&packet.tuple) } {
            if flow.role == FlowRole::CHAINED {
                packet.bucket.was_chained = !flow.is_idle(flow.seen, kernel::now());
            } else if flow.role == FlowRole::REQUEST {
                let listed = is_listed(packet, &mut flow);
                if conntrack::continues(packet, &flow, listed) {
                    return deliver::on_flow(packet, flow);
                }
            }
        }

        let is_sticky = packet.bucket.affinity_seconds != 0 && packet.starts_a_flow();
        let known = if is_sticky { affinity::recall(packet) } else { Known::No };
        if known != Known::Here {
            packet.bucket.client_is_elsewhere = known == Known::Elsewhere;
            match daisy_chain::next_step(frame, packet) {
                Decision::Deliver => {}
                elsewhere => return elsewhere,
            }
            if packet.kind == PacketKind::IcmpError {
                return Decision::drop(DropReason::OrphanIcmpError);
            }
            if !choose_pod(packet) {
                return Decision::drop(DropReason::NoEndpoint);
            }
        }
        if is_sticky {
            affinity::remember(packet, Some(&packet.pod));
        }
        deliver::on_new_flow(frame, packet, packet.bucket.local_set)
    }
}

#[inline(never)]
fn is_listed(packet: &Packet, flow: &mut Flow) -> bool {
    let (public, pod) = (packet.tuple.destination(), flow.to.destination());
    conntrack::is_listed(
        flow,
        packet.bucket.local_set,
        &Tuple::new(public, pod, packet.tuple.protocol),
    )
}

#[inline(never)]
fn choose_pod(Packet { bucket, pod, .. }: &mut Packet) -> bool {
    // The hash's low bits have chosen this node, so the high bits choose the pod.
    let choice = ((bucket.hash >> 32) * u64::from(bucket.local_ready)) >> 32;
    let ready = get(&READY, &bucket.key.at(choice as u32))
        .filter(|_| bucket.local_ready > 0 || bucket.is_last_resort);
    ready.inspect(|ready| *pod = **ready).is_some()
}
