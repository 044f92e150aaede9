//! A packet for a port that may have its flow on this node: deliver it, or send it on.

use lodestone_ebpf::{DropReason, Flow, FlowRole, Tuple};

use crate::affinity::{self, Known};
use crate::frame::Frame;
use crate::maps::{READY, get};
use crate::packet::{Kind, Packet, Verdict};
use crate::{deliver, flows, search};

verified_once! {
    pub fn handle<F: Frame>(frame: F) -> Verdict {
        let Some(packet) = Packet::again() else { return Verdict::Drop(DropReason::NoMemory) };
        if let Some(flow) = flows::find(&packet.tuple) {
            if flow.role == FlowRole::CHAINED {
                packet.bucket.asked = !flow.is_idle(flow.seen, flows::now());
            } else if flow.role == FlowRole::REQUEST {
                let listed = is_listed(packet, flow);
                if flows::continues(packet, flow, listed) {
                    return deliver::on_flow(packet, flow);
                }
            }
        }

        let is_sticky = packet.bucket.affinity_seconds != 0 && packet.starts_a_flow();
        let known = if is_sticky { affinity::recall(packet) } else { Known::No };
        if known != Known::Here {
            packet.bucket.client_is_elsewhere = known == Known::Elsewhere;
            match search::next_step(frame, packet) {
                Verdict::Deliver => {}
                elsewhere => return elsewhere,
            }
            if packet.kind == Kind::Error {
                return Verdict::Drop(DropReason::OrphanIcmpError);
            }
            if !choose(packet) {
                return Verdict::Drop(DropReason::NoEndpoint);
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
    flows::is_listed(flow, packet.bucket.local_set, &Tuple::new(public, pod, packet.tuple.protocol))
}

#[inline(never)]
fn choose(Packet { bucket, pod, .. }: &mut Packet) -> bool {
    // The hash's low bits are spent: they chose this node.
    let choice = ((bucket.hash >> 32) * u64::from(bucket.local_ready)) >> 32;
    let ready = get(&READY, &bucket.key.at(choice as u32))
        .filter(|_| bucket.local_ready > 0 || bucket.is_last_resort);
    ready.inspect(|ready| *pod = **ready).is_some()
}
