//! The load balancer's stages, for a packet whose destination is a public address.

use lodestone_ebpf::{AddressMode, DropReason, NodeSlot, PublicAddress, SourceList};

use super::decision::Decision;
use super::{daisy_chain, deliver, frontend, local, one_to_one, reply, steer};
use crate::maps::{local_pod, uplink};
use crate::packet::{Frame, FrontendMatch, Packet, PacketKind, Ports, Verdict, parse, rewrite};
use crate::report::count;
use crate::snat;

/// `public` may be left out if [`frontend::look_up_cached`] has found the packet's port.
#[inline(always)]
pub fn serve<F: Frame>(frame: F, packet: &mut Packet, public: Option<&PublicAddress>) -> Verdict {
    packet.counters = public.map_or(packet.counters, |public| public.counters);
    let decision = match public {
        Some(public @ PublicAddress { mode: AddressMode::ONE_TO_ONE, .. }) => match public.node {
            NodeSlot::THIS_NODE => one_to_one::decide_for_one_pod(frame, packet, public),
            node => steer::to(packet, node),
        },
        Some(public) if public.mode != AddressMode::PORTS => Decision::drop(DropReason::Unattached),
        _ => decide_by_port(frame, packet, public.is_some_and(|public| public.has_external != 0)),
    };
    match decision {
        Decision::Steer => steer::send(frame, packet),
        Decision::Deliver => deliver::finish(frame, packet),
        Decision::Done(verdict) => verdict,
    }
}

#[inline(always)]
fn decide_by_port<F: Frame>(frame: F, packet: &mut Packet, has_external: bool) -> Decision {
    if let Some(reason) = parse::transport(frame, packet).err().or_else(|| packet.lacks_ports()) {
        return Decision::drop(reason);
    }
    if packet.ports == Ports::EchoRequest && packet.kind != PacketKind::IcmpError {
        let written = rewrite::answer_ping(frame.cold(), packet);
        return Decision::Done(Verdict::Reflect.if_written(written));
    }
    if has_external && let Some(verdict) = reply::from_external(frame, packet) {
        return Decision::Done(verdict);
    }
    if packet.matched == FrontendMatch::Nothing {
        frontend::look_up(packet);
    }
    match packet.matched {
        FrontendMatch::Nothing => Decision::drop(DropReason::ClosedPort),
        FrontendMatch::Block => decide_by_block(packet),
        FrontendMatch::Bucket => decide_by_bucket(frame, packet),
    }
}

/// A reply to an outbound identity goes to the node that owns its port.
#[inline(never)]
fn decide_by_block(packet: &mut Packet) -> Decision {
    match packet.bucket.owner {
        NodeSlot::NONE => Decision::drop(DropReason::Unsolicited),
        NodeSlot::THIS_NODE => Decision::deliver(snat::shared::inbound(packet)),
        owner => steer::to(packet, owner),
    }
}

#[inline(always)]
fn decide_by_bucket<F: Frame>(frame: F, packet: &mut Packet) -> Decision {
    if packet.bucket.sources != SourceList::ANYONE && !frontend::allows_source(packet) {
        return Decision::drop(DropReason::SourceNotAllowed);
    }
    if packet.bucket.is_delegated != 0 {
        return Decision::Done(delegate(frame, packet));
    }
    // A node with no endpoint of the port has none of its flows, and so steers with no state.
    if packet.bucket.local_set == 0 && packet.ttl <= daisy_chain::STEERED {
        return steer::to(packet, packet.bucket.owner);
    }
    let decision = local::decide_by_flow(frame, packet);
    // The runtime's hook removes this entry if another pod gets the address while no agent runs.
    if decision == Decision::Deliver && local_pod(&packet.to.dst).is_none() {
        return Decision::drop(DropReason::EndpointGone);
    }
    daisy_chain::write_flag(frame, packet, decision)
}

/// Leaves the packet to the CNI's own datapath.
#[inline(never)]
fn delegate<F: Frame>(frame: F, packet: &mut Packet) -> Verdict {
    // A packet on its way out has passed the CNI already, which did not take it.
    if packet.from_inside {
        return Verdict::Drop(DropReason::NoEndpoint);
    }
    // Behind XDP, TC sees the packet a second time.
    if F::IS_XDP || uplink(frame.link()).is_none_or(|link| link.has_xdp == 0) {
        count::delivered(frame, packet);
    }
    if packet.tcp.opens() {
        snat::direct::note_syn(frame, packet);
    }
    Verdict::Pass
}
