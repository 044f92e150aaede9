//! Packets from the wire.

use lodestone_ebpf::{AddressEntry, DropReason, LocalPod, Protocol, SnatMode};

use crate::frame::Frame;
use crate::maps::{address, may_be_an_address, public, uplink};
use crate::packet::{Kind, Macs, Packet, Verdict};
use crate::parse::{self, Network};
use crate::{bfd, depart, direct, errand, flows, identity, neighbour, probe, serve, tunnel};

#[inline(always)]
pub fn handle<F: Frame>(frame: F, packet: &mut Packet) -> Verdict {
    match parse::addresses(frame, packet) {
        Network::Ip => {}
        Network::Arp => return neighbour::arp(frame.cold(), packet),
        Network::Probe => return probe::answer(frame.cold()),
        Network::Errand | Network::Other => return Verdict::Pass,
    }
    if neighbour::may_be_ndp(packet) {
        match neighbour::ndp(frame.cold(), packet) {
            Verdict::Pass => {}
            answer => return answer,
        }
    }
    if bfd::may_be_control(packet) {
        match bfd::keep(frame.cold(), packet) {
            Verdict::Pass => {}
            answer => return answer,
        }
    }
    if tunnel::may_be_ours(frame, packet) && public(&packet.tuple.dst).is_none() {
        if let Some(verdict) = tunnel::receive(frame, packet) {
            return verdict;
        }
        if parse::addresses(frame, packet) != Network::Ip {
            return Verdict::Drop(DropReason::Malformed);
        }
    }
    let may_be_ours = may_be_an_address(&packet.tuple.dst);
    let is_quick = may_be_ours && serve::is_for_a_quick_port(frame, packet);
    let address = if may_be_ours && !is_quick { address(&packet.tuple.dst) } else { None };
    let public = address.and_then(AddressEntry::public);
    let is_public = is_quick || public.is_some();
    let Some(macs) = frame.load::<Macs>(0) else { return Verdict::Pass };
    if macs.src.is(&lodestone_ebpf::tunnel::mac()) && !is_public {
        return from_the_tunnel(frame, packet, address.is_some());
    }
    if !is_quick && address.is_none() {
        note_syn(frame, packet);
        return Verdict::Pass;
    }
    let Some(link) = uplink(frame.link()) else { return Verdict::Pass };
    // A switch floods frames for a MAC it has forgotten, and each must be served only once.
    if !macs.dst.is(&link.mac) {
        return Verdict::Pass;
    }
    if is_public {
        if link.seeks_router != 0 && !serve::is_from_a_peer(frame, packet) {
            errand::note_visitor(frame.cold(), packet);
        }
        return serve::handle(frame, packet, public);
    }
    let we_delivered_it = macs.src.is(&link.mac) || (!F::IS_XDP && link.has_xdp != 0);
    if !we_delivered_it {
        note_syn(frame, packet);
        let has_identity = |pod: &LocalPod| pod.snat != SnatMode::CNI;
        note_direct_call(
            frame,
            packet,
            address.and_then(AddressEntry::pod).is_some_and(has_identity),
        );
    }
    Verdict::Pass
}

/// A packet that is for no public address must be from one.
#[inline(always)]
fn from_the_tunnel<F: Frame>(frame: F, packet: &mut Packet, is_for_a_pod: bool) -> Verdict {
    let behind_xdp = !F::IS_XDP && uplink(frame.link()).is_some_and(|link| link.has_xdp != 0);
    // XDP has delivered it already.
    if behind_xdp && is_for_a_pod { Verdict::Pass } else { depart::for_another_node(frame, packet) }
}

#[inline(always)]
fn note_syn<F: Frame>(frame: F, packet: &mut Packet) {
    if packet.tuple.protocol == Protocol::TCP && identity::any_on_this_node() {
        direct::note_syn(frame, packet);
    }
}

/// For a packet to a pod's own address.
#[inline(never)]
fn note_direct_call<F: Frame>(frame: F, packet: &mut Packet, has_identity: bool) {
    if parse::transport(frame, packet).is_err() || packet.kind != Kind::Segment {
        return;
    }
    // The client may have used this port for the public address, whose flow would claim the replies.
    if packet.tcp.opens() || packet.tuple.protocol == Protocol::UDP {
        flows::make_way_for(&packet.tuple);
    }
    // A pod on another node could forge a server's datagram, and so strip this pod of its identity.
    if has_identity
        && packet.tuple.protocol != Protocol::TCP
        && !serve::is_from_a_peer(frame, packet)
    {
        direct::note_datagram(packet);
    }
}
