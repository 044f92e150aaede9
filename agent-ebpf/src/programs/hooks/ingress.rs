//! Packets from the wire, in XDP and in TC.

use core::ops::ControlFlow::{Break, Continue};

use aya_ebpf::bindings::{TC_ACT_OK, TC_ACT_UNSPEC, xdp_action};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use lodestone_ebpf::{AddressEntry, DropReason, LocalPod, Protocol, Uplink};
use network_types::udp::UdpHdr;

use super::action;
use super::stage::{Stage, answer_ndp, unless_passed, verdict_of};
use crate::forward::tunnel::{self, Received};
use crate::forward::{egress_route, offload};
use crate::maps::{address, may_be_an_address, public, uplink};
use crate::packet::parse::{self, Network};
use crate::packet::{Frame, Macs, Packet, PacketKind, Skb, Verdict, XdpFrame};
use crate::report::notify;
use crate::responders::{bfd, neighbour, probe};
use crate::snat::{direct, gateway, identity};
use crate::{conntrack, lb};

#[xdp(frags)]
fn xdp_ingress(ctx: XdpContext) -> u32 {
    // SAFETY: this is the entry point.
    let Some(packet) = (unsafe { Packet::current() }) else { return xdp_action::XDP_PASS };
    let verdict = verdict_of(stages(XdpFrame::new(&ctx), packet.reset(false)));
    action::in_xdp(&ctx, packet, verdict)
}

// As a call of its own, this function would take 32 more bytes of stack.
#[classifier]
#[inline(always)]
fn tc_ingress(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    if skb.is_tagged() {
        return TC_ACT_UNSPEC;
    }
    // SAFETY: this is the entry point.
    let Some(packet) = (unsafe { Packet::current() }) else { return TC_ACT_UNSPEC };
    let offloads = offload::is_in_use();
    // XDP may have translated the packet already.
    if offloads && let Some(link) = offload::forward_inbound(skb, packet.reset(false)) {
        return skb.redirect(link, 0);
    }
    let verdict = verdict_of(stages(skb, packet.reset(false)));
    if verdict == Verdict::Pass {
        if offloads
            && packet.has_public_address()
            && let Some(link) = offload::forward_inbound(skb, packet.reset(false))
        {
            return skb.redirect(link, 0);
        }
        if gateway::needs_the_stack(skb, packet) {
            // This ends the link's chain of programs.
            return TC_ACT_OK;
        }
    }
    action::on_uplink(&ctx, packet, verdict)
}

#[inline(always)]
fn stages<F: Frame>(frame: F, packet: &mut Packet) -> Stage {
    parse_or_answer(frame, packet)?;
    answer_ndp(frame, packet)?;
    answer_bfd(frame, packet)?;
    decapsulate(frame, packet)?;
    let destination = Destination::look_up(frame, packet);
    let Some(macs) = frame.load::<Macs>(0) else { return Break(Verdict::Pass) };
    relay_for_a_peer(frame, packet, destination, &macs)?;
    pass_other_traffic(frame, packet, destination)?;
    let link = pass_flooded_frames(frame, &macs)?;
    load_balance(frame, packet, destination, link)?;
    note_direct_traffic(frame, packet, destination, link, &macs);
    Continue(())
}

/// Goes on only with IP. ARP and liveness probes are answered here.
#[inline(always)]
fn parse_or_answer<F: Frame>(frame: F, packet: &mut Packet) -> Stage {
    match parse::addresses(frame, packet) {
        Network::Ip => Continue(()),
        Network::Arp => Break(neighbour::answer_arp(frame.cold(), packet)),
        Network::Probe => Break(probe::answer(frame.cold())),
        Network::Punt | Network::Other => Break(Verdict::Pass),
    }
}

#[inline(always)]
fn answer_bfd<F: Frame>(frame: F, packet: &Packet) -> Stage {
    if bfd::may_be_control(packet) {
        unless_passed(bfd::answer(frame.cold(), packet))?;
    }
    Continue(())
}

/// Replaces a tunnelled packet with the one inside it.
#[inline(always)]
fn decapsulate<F: Frame>(frame: F, packet: &mut Packet) -> Stage {
    // A tenant's Service may use the tunnel's port number.
    if !tunnel::has_our_port(frame, packet) || public(&packet.tuple.dst).is_some() {
        return Continue(());
    }
    let payload = packet.transport + UdpHdr::LEN as u32;
    unless_passed(probe::take_source_test(frame, payload, &packet.tuple.dst))?;
    match tunnel::decapsulate(frame, packet) {
        Received::NotOurs => Break(Verdict::Pass),
        Received::NoCookie => Break(probe::answer_by_udp(frame.cold(), packet)),
        Received::Refused(reason) => Break(Verdict::Drop(reason)),
        Received::Decapsulated if parse::addresses(frame, packet) == Network::Ip => Continue(()),
        Received::Decapsulated => Break(Verdict::Drop(DropReason::Malformed)),
    }
}

/// What this node knows of a packet's destination.
#[derive(Clone, Copy)]
struct Destination {
    /// The frontend cache has the port, so `entry` was not looked up.
    is_cached: bool,
    entry: Option<&'static AddressEntry>,
}

impl Destination {
    #[inline(always)]
    fn look_up<F: Frame>(frame: F, packet: &mut Packet) -> Self {
        let may_be_ours = may_be_an_address(&packet.tuple.dst);
        let is_cached = may_be_ours && lb::look_up_cached(frame, packet);
        let entry = if may_be_ours && !is_cached { address(&packet.tuple.dst) } else { None };
        Self { is_cached, entry }
    }

    #[inline(always)]
    fn is_public(self) -> bool {
        self.is_cached || self.entry.and_then(AddressEntry::public).is_some()
    }
}

/// A tunnelled packet that is not for a public address must be from one.
#[inline(always)]
fn relay_for_a_peer<F: Frame>(
    frame: F,
    packet: &mut Packet,
    destination: Destination,
    macs: &Macs,
) -> Stage {
    if !macs.src.is(&lodestone_ebpf::tunnel::mac()) || destination.is_public() {
        return Continue(());
    }
    let behind_xdp = !F::IS_XDP && uplink(frame.link()).is_some_and(|link| link.has_xdp != 0);
    let xdp_delivered_it = behind_xdp && destination.entry.is_some();
    Break(if xdp_delivered_it { Verdict::Pass } else { egress_route::relay(frame, packet) })
}

/// Ends the list for a packet that is for neither a public address nor one of our pods.
#[inline(always)]
fn pass_other_traffic<F: Frame>(frame: F, packet: &mut Packet, destination: Destination) -> Stage {
    if destination.is_cached || destination.entry.is_some() {
        return Continue(());
    }
    note_syn(frame, packet);
    Break(Verdict::Pass)
}

/// A switch floods frames for a MAC that it has forgotten, and only one node may serve each.
#[inline(always)]
fn pass_flooded_frames<F: Frame>(frame: F, macs: &Macs) -> Stage<&'static Uplink> {
    match uplink(frame.link()) {
        Some(link) if macs.dst.is(&link.mac) => Continue(link),
        _ => Break(Verdict::Pass),
    }
}

#[inline(always)]
fn load_balance<F: Frame>(
    frame: F,
    packet: &mut Packet,
    destination: Destination,
    link: &Uplink,
) -> Stage {
    if !destination.is_public() {
        return Continue(());
    }
    if link.seeks_router != 0 && !lb::is_from_a_peer(frame, packet) {
        notify::unknown_router(frame.cold(), packet);
    }
    Break(lb::serve(frame, packet, destination.entry.and_then(AddressEntry::public)))
}

/// Records a packet that was sent to a pod's own address, whose replies must not be translated.
#[inline(always)]
fn note_direct_traffic<F: Frame>(
    frame: F,
    packet: &mut Packet,
    destination: Destination,
    link: &Uplink,
    macs: &Macs,
) {
    let we_translated_it = macs.src.is(&link.mac) || (!F::IS_XDP && link.has_xdp != 0);
    if !we_translated_it {
        note_syn(frame, packet);
        let pod = destination.entry.and_then(AddressEntry::pod);
        note_direct_flow(frame, packet, pod.is_some_and(LocalPod::has_identity));
    }
}

/// Any SYN may reach a pod with an identity, as the CNI may translate a NodePort after us.
#[inline(always)]
fn note_syn<F: Frame>(frame: F, packet: &mut Packet) {
    if packet.tuple.protocol == Protocol::TCP && identity::any_on_this_node() {
        direct::note_syn(frame, packet);
    }
}

#[inline(never)]
fn note_direct_flow<F: Frame>(frame: F, packet: &mut Packet, has_identity: bool) {
    if parse::transport(frame, packet).is_err() || packet.kind != PacketKind::Headers {
        return;
    }
    // The client may have used this port for the public address, whose flow would claim the replies.
    if packet.tcp.opens() || packet.tuple.protocol == Protocol::UDP {
        conntrack::make_way_for(&packet.tuple);
    }
    // A pod on another node could forge a server's datagram, and so strip this pod of its identity.
    if has_identity && packet.tuple.protocol != Protocol::TCP && !lb::is_from_a_peer(frame, packet)
    {
        direct::note_datagram(packet);
    }
}
