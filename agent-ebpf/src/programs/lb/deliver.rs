//! Handing a packet to a pod on this node. It goes up the kernel's stack, so that the CNI routes
//! and polices it.

use lodestone_ebpf::{DropReason, FlowRole, Ip, LocalPod, Port, tunnel};

use super::decision::Decision;
use crate::conntrack::{self, FlowEntry};
use crate::forward::fib::{NextHop, Route};
use crate::maps::{PEER_IPS, get, local_pod, public, uplink};
use crate::packet::{Frame, Macs, Packet, Verdict, rewrite};
use crate::report::count;

/// Decides to translate the packet as its flow says.
#[inline(always)]
pub fn on_flow(packet: &mut Packet, flow: FlowEntry) -> Decision {
    (packet.to, packet.target_link) = (flow.to, flow.via_link);
    conntrack::update(packet, flow);
    Decision::Deliver
}

/// Opens a flow to [`Packet::pod`].
#[inline(always)]
pub fn on_new_flow<F: Frame>(frame: F, packet: &mut Packet, checked: u32) -> Decision {
    conntrack::begin(packet, FlowRole::REPLY, checked);
    (packet.to.dst, packet.to.dst_port) = (packet.pod.ip, packet.pod.port);
    if choose_return_path(frame, packet).is_none() {
        return Decision::drop(DropReason::Malformed);
    }
    if packet.new_entry.role != FlowRole::REPLY {
        packet.to.src = packet.tuple.dst;
    }
    packet.target_link = packet.new_entry.via_link;
    Decision::deliver(conntrack::open(packet, None))
}

/// Sets the role of the reply entry. Replies must pass our egress program to be translated back, and
/// the node's own routes do not always lead there.
#[inline(never)]
fn choose_return_path<F: Frame>(frame: F, packet: &mut Packet) -> Option<()> {
    let (flow, is_external) = (&mut packet.new_entry, packet.pod.is_external != 0);
    let macs: Macs = frame.load(0)?;
    (flow.via_link, flow.via_mac) = (frame.link(), macs.src);
    if packet.from_inside {
        // A pod's reply to a public address comes back to us by itself.
        if is_external || public(&packet.tuple.src).is_none() {
            flow.role = FlowRole::REPLY_INWARD;
        }
        return Some(());
    }
    let mut hop = NextHop::default();
    let is_routed = !is_external && !takes_the_overlay(&packet.to.dst, &packet.tuple.src);
    match hop.find(frame, [&packet.to.dst, &packet.tuple.src], Port(0), 1) {
        Route::Unknown if is_routed => {}
        Route::Found | Route::Unresolved if is_routed && uplink(hop.link).is_some() => {
            flow.via_link = hop.link;
        }
        // The route leads to a local pod or into an overlay, or there is none.
        _ if macs.src.is(&tunnel::mac()) => {
            (flow.role, flow.via_mac) = (FlowRole::REPLY_INWARD, macs.dst)
        }
        _ => flow.role = FlowRole::REPLY_VIA,
    }
    Some(())
}

/// OVN sends a pod's packets for another node through its overlay, whatever the kernel's routes say.
#[inline(never)]
fn takes_the_overlay(pod: &Ip, client: &Ip) -> bool {
    local_pod(pod).is_some_and(LocalPod::is_in_open_vswitch) && get(&PEER_IPS, client).is_some()
}

/// Carries out [`Decision::Deliver`]. The packet enters by the link that leads back to its source, as
/// `rp_filter` requires.
#[inline(always)]
pub fn finish<F: Frame>(frame: F, packet: &Packet) -> Verdict {
    let link = packet.target_link;
    let enters_here = !packet.from_inside && link == frame.link();
    let entrance = if enters_here { None } else { uplink(link) };
    if F::IS_XDP && entrance.is_some() {
        // TC runs behind XDP on a node with several uplinks.
        return Verdict::Pass;
    }
    count::delivered(frame, packet);
    let written = rewrite::translate(frame, packet);
    let Some(entrance) = entrance else { return Verdict::Pass.if_written(written) };
    Verdict::Enter
        .if_written(written.and_then(|()| rewrite::macs(frame, entrance.mac, entrance.mac)))
}
