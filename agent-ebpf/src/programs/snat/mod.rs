//! Source NAT for pods with an outbound identity.
//!
//! The uplink translates, as only there is a packet's final destination known.

pub mod direct;
pub mod gateway;
pub mod identity;
pub mod shared;

use lodestone_ebpf::{DropReason, LocalPod, SnatMode};

use crate::conntrack::FlowEntry;
use crate::packet::{Packet, Skb, Verdict, rewrite};
use crate::report::count;

/// Gives a pod's packet the source of its identity. `flow` is the packet's entry, if it has one.
#[inline(always)]
pub fn translate(
    skb: Skb,
    packet: &mut Packet,
    pod: &LocalPod,
    flow: Option<FlowEntry>,
) -> Verdict {
    match pod.snat {
        SnatMode::ONE_TO_ONE => {
            packet.to = packet.tuple;
            packet.to.src = pod.leaves_as;
        }
        SnatMode::SHARED => {
            if let Err(reason) = shared::outbound(skb, packet, flow, &pod.leaves_as, pod.grant) {
                return Verdict::Drop(reason);
            }
        }
        _ => return Verdict::Drop(DropReason::NoIdentity),
    }
    count::sent(skb, packet);
    Verdict::Pass.if_written(rewrite::translate(skb, packet))
}
