//! Packets on their way to the wire: endpoints' replies, packets from pods with an identity, and
//! packets from inside the cluster to a public address.

use core::ops::ControlFlow::{Break, Continue};

use aya_ebpf::bindings::TC_ACT_UNSPEC;
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use lodestone_ebpf::{AddressEntry, DropReason, FrontendKey, LocalPod, PublicAddress};

use super::action;
use super::stage::{Stage, answer_ndp, unless_passed, verdict_of};
use crate::forward::{egress_route, offload};
use crate::maps::{FRONTENDS, address, get, is_in_an_aggregate, is_internal, public, uplink};
use crate::packet::parse::{self, Network};
use crate::packet::{Frame, Mark, Packet, Skb, Verdict};
use crate::report::{count, notify};
use crate::responders::neighbour;
use crate::snat::{direct, identity};
use crate::{conntrack, lb, snat};

#[classifier]
fn tc_egress(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    let mark = skb.take_mark();
    if skb.is_tagged() || mark == Mark::Finished {
        return TC_ACT_UNSPEC;
    }
    // SAFETY: this is the entry point.
    let Some(packet) = (unsafe { Packet::current() }) else { return TC_ACT_UNSPEC };
    let verdict = verdict_of(stages(skb, packet.reset(true), mark));
    action::on_uplink(&ctx, packet, verdict)
}

#[inline(always)]
fn stages(skb: Skb, packet: &mut Packet, mark: Mark) -> Stage {
    parse_or_answer(skb, packet)?;
    answer_ndp(skb, packet)?;
    let source = Source::look_up(skb, packet, mark);
    translate_source(skb, packet, source)?;
    check_offload(skb, packet, source)?;
    load_balance(skb, packet)?;
    drop_unused_address(skb, packet, source)?;
    take_egress_route(skb, packet, source)
}

/// Goes on only with IP. The node's own ARP requests for public addresses are answered here.
#[inline(always)]
fn parse_or_answer(skb: Skb, packet: &mut Packet) -> Stage {
    match parse::addresses(skb, packet) {
        Network::Ip => Continue(()),
        Network::Arp => Break(neighbour::answer_arp(skb.cold(), packet)),
        _ => Break(Verdict::Pass),
    }
}

/// What this node knows of a packet's source.
#[derive(Clone, Copy)]
struct Source {
    entry: Option<&'static AddressEntry>,
    mark: Mark,
    /// Whether the packet is from a pod with an identity, to a destination that the identity covers.
    needs_identity: bool,
}

impl Source {
    #[inline(always)]
    fn look_up(skb: Skb, packet: &Packet, mark: Mark) -> Self {
        let source = Self { entry: address(&packet.tuple.src), mark, needs_identity: false };
        let pod = source.pod_with_identity();
        let needs_identity = (pod.is_some() || identity::any_on_this_node())
            && identity::applies(skb, pod, mark, &packet.tuple.dst);
        Self { needs_identity, ..source }
    }

    #[inline(always)]
    fn pod_with_identity(self) -> Option<&'static LocalPod> {
        self.entry?.pod().filter(|pod| pod.has_identity())
    }

    #[inline(always)]
    fn public(self) -> Option<&'static PublicAddress> {
        self.entry?.public()
    }
}

/// Gives a reply the address that its client called, or else gives a packet its pod's identity.
#[inline(always)]
fn translate_source(skb: Skb, packet: &mut Packet, source: Source) -> Stage {
    // The node itself may send an ICMP error about a packet that we delivered.
    if source.entry.is_none() && !source.needs_identity && !packet.is_icmp() {
        return Continue(());
    }
    let parsed = parse::transport(skb, packet);
    if let Some(public) = source.public()
        && skb.came_from() != 0
        && uplink(skb.came_from()).is_none()
    {
        return unless_passed(check_public_source(skb, packet, public));
    }
    // SAFETY: whichever function takes the entry has finished with it before it opens a flow.
    let mut flow = parsed.ok().and_then(|()| unsafe { conntrack::find(&packet.tuple) });
    if let Some(flow) = flow.take_if(|flow| flow.role.is_reply())
        && let Some(verdict) = lb::reply::from_pod(skb, packet, flow, source.needs_identity)
    {
        return unless_passed(verdict);
    }
    if !source.needs_identity || (flow.is_none() && parsed.is_ok() && direct::is_reply(packet)) {
        return Continue(());
    }
    let pod = check_identity(skb, packet, source)?;
    unless_passed(parsed.map_or_else(Verdict::Drop, |()| snat::translate(skb, packet, pod, flow)))
}

/// A pod may not send from a public address. Only the CNI does, in replies from a delegated port.
#[inline(never)]
fn check_public_source(skb: Skb, packet: &mut Packet, public: &PublicAddress) -> Verdict {
    packet.counters = public.counters;
    let key = FrontendKey::new(packet.tuple.src, packet.tuple.src_port, packet.tuple.protocol);
    if get(&FRONTENDS, &key).is_none_or(|port| port.is_delegated == 0) {
        return Verdict::Drop(DropReason::ForgedSource);
    }
    count::sent(skb, packet);
    Verdict::Pass
}

/// Drops a packet that needs an identity, unless it has its pod's source and has come from that pod.
#[inline(always)]
fn check_identity(skb: Skb, packet: &mut Packet, source: Source) -> Stage<&'static LocalPod> {
    // Our nftables rules are gone, or the CNI has masqueraded the packet on the pod's link.
    let Some(pod) = source.pod_with_identity() else {
        return Break(notify::drop_untranslated(skb.came_from(), DropReason::Masqueraded));
    };
    packet.counters = pod.counters;
    if !identity::is_authentic(skb, pod, source.mark) {
        return Break(notify::drop_untranslated(pod.link, DropReason::ForgedSource));
    }
    Continue(pod)
}

/// Learns from a translated packet that has passed the stack, and drops an untranslated one that has
/// skipped it: that one has skipped the CNI's masquerade too.
#[inline(always)]
fn check_offload(skb: Skb, packet: &mut Packet, source: Source) -> Stage {
    let is_translated = packet.has_public_address();
    if source.mark == Mark::Offloaded {
        if !is_translated {
            parse::plain_transport(skb, packet);
            offload::end(&packet.tuple);
            return Break(Verdict::Drop(DropReason::EndpointGone));
        }
    } else if is_translated && source.public().is_none() && offload::is_in_use() {
        offload::learn_outbound(skb, packet);
    }
    Continue(())
}

/// Serves a packet from inside the cluster to a public address.
#[inline(always)]
fn load_balance(skb: Skb, packet: &mut Packet) -> Stage {
    let Some(public) = public(&packet.tuple.dst) else { return Continue(()) };
    // The earlier stages may have translated the packet, so it is parsed again.
    parse::addresses(skb, packet.reset(true));
    Break(lb::serve(skb, packet, Some(public)))
}

/// An aggregate draws packets for addresses that no one has. The node's routes would send them back
/// to the router, and so round in a loop.
#[inline(always)]
fn drop_unused_address(skb: Skb, packet: &Packet, source: Source) -> Stage {
    let is_in_transit =
        source.entry.is_none() && skb.came_from() != 0 && uplink(skb.came_from()).is_some();
    if is_in_transit && is_in_an_aggregate(&packet.tuple.dst) && !is_internal(&packet.tuple.dst) {
        return Break(Verdict::Drop(DropReason::Unattached));
    }
    Continue(())
}

#[inline(always)]
fn take_egress_route(skb: Skb, packet: &mut Packet, source: Source) -> Stage {
    // The agent's own ICMP errors have a public source from the start.
    if packet.has_public_address() || source.public().is_some() {
        return Break(egress_route::apply(skb, packet));
    }
    Continue(())
}
