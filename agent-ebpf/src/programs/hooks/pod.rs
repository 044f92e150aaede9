//! Packets on a pod's own link, where it is certain whose they are.

use core::ops::ControlFlow::{Break, Continue};

use aya_ebpf::bindings::TC_ACT_UNSPEC;
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use lodestone_ebpf::{AddressEntry, DropReason, PodLink, Port};

use super::action;
use super::stage::{Stage, verdict_of};
use crate::forward::fib::{NextHop, Route};
use crate::forward::offload;
use crate::maps::{POD_LINKS, address, get, local_pod, uplink};
use crate::packet::parse::{self, Network};
use crate::packet::{Frame, Mark, Packet, Skb, Verdict};
use crate::report::notify;
use crate::snat::gateway;
use crate::snat::identity::{self, Scope};
use crate::verifier::family;

#[classifier]
fn tc_from_pod(ctx: TcContext) -> i32 {
    // SAFETY: this is the entry point.
    let Some(packet) = (unsafe { Packet::current() }) else { return TC_ACT_UNSPEC };
    let verdict = verdict_of(stages(Skb::new(&ctx), packet.reset(true)));
    action::on_pod_link(&ctx, packet, verdict)
}

/// Only gateways' links have this program, unless a class has `fastPath`.
#[classifier]
fn tc_to_pod(ctx: TcContext) -> i32 {
    let skb = Skb::new(&ctx);
    if skb.take_mark() == Mark::Finished {
        return TC_ACT_UNSPEC;
    }
    // SAFETY: this is the entry point.
    let Some(packet) = (unsafe { Packet::current() }) else { return TC_ACT_UNSPEC };
    packet.reset(true);
    if get(&POD_LINKS, &skb.link()).is_none_or(|pod| pod.is_gateway == 0) {
        offload::learn_inbound(skb, packet);
        return TC_ACT_UNSPEC;
    }
    let verdict = gateway::inbound(skb, packet);
    action::on_pod_link(&ctx, packet, verdict)
}

#[inline(always)]
fn stages(skb: Skb, packet: &mut Packet) -> Stage {
    // A pod with CAP_NET_ADMIN can set our mark itself.
    skb.take_mark();
    parse_ip(skb, packet)?;
    forward_offloaded(skb, packet)?;
    mark_identity(skb, packet)?;
    check_source(skb, packet)
}

#[inline(always)]
fn parse_ip(skb: Skb, packet: &mut Packet) -> Stage {
    match parse::addresses(skb, packet) {
        Network::Ip => Continue(()),
        // Where pods share the uplink's bridge, the agent could not tell a pod's punt from ours.
        Network::Punt => Break(Verdict::Drop(DropReason::ForgedSource)),
        _ => Break(Verdict::Pass),
    }
}

#[inline(always)]
fn forward_offloaded(skb: Skb, packet: &mut Packet) -> Stage {
    if offload::is_in_use()
        && let Some(uplink) = offload::forward_outbound(skb, packet)
    {
        packet.target_link = uplink;
        return Break(Verdict::Send);
    }
    Continue(())
}

/// Marks a packet from a pod with an identity, for the uplink to translate.
#[inline(always)]
fn mark_identity(skb: Skb, packet: &mut Packet) -> Stage {
    let link = skb.link();
    let Some(pod) = get(&POD_LINKS, &link) else { return Continue(()) };
    let is_own = packet.tuple.src.is(&pod.addresses[family(packet.ipv6)]);
    if is_own && pod.is_gateway == 0 && pod.has_other_programs == 0 {
        skb.set_mark(Mark::FromIdentity);
        return Break(Verdict::Pass);
    }
    match identity::scope(link, pod, &packet.tuple.dst) {
        Scope::Applies => return Break(prepare_for_identity(skb, packet, pod)),
        // A Service may yet lead the packet outside.
        Scope::Internal => skb.set_mark(Mark::FromIdentity),
        Scope::Excluded => {}
    }
    Continue(())
}

/// Makes sure that a packet will reach a hooked uplink with the pod's own source.
#[inline(always)]
fn prepare_for_identity(skb: Skb, packet: &mut Packet, pod: &PodLink) -> Verdict {
    let own = &pod.addresses[family(packet.ipv6)];
    let is_own = packet.tuple.src.is(own);
    packet.counters = local_pod(own).map_or(Packet::NO_COUNTERS, |pod| pod.counters);
    // A CNI's program may send the packet straight out, past the nftables rule that checks the link.
    if pod.has_other_programs != 0 && leads_to_an_unhooked_link(skb, packet) {
        return notify::drop_untranslated(skb.link(), DropReason::UnhookedLink);
    }
    if pod.is_gateway != 0 && !own.is_unset() {
        let verdict = gateway::outbound(skb, packet, own);
        // The pod's own packet needs no flow here, so the uplink judges one that cannot have any.
        let is_final = !is_own || verdict == Verdict::Drop(DropReason::NoFreePort);
        if verdict != Verdict::Pass && is_final {
            return verdict;
        }
    } else if !is_own {
        return Verdict::Drop(DropReason::ForgedSource);
    }
    skb.set_mark(Mark::FromIdentity);
    Verdict::Pass
}

#[inline(never)]
fn leads_to_an_unhooked_link(skb: Skb, packet: &Packet) -> bool {
    let mut hop = NextHop::default();
    let route = hop.find(skb, [&packet.tuple.src, &packet.tuple.dst], Port(0), 1);
    matches!(route, Route::Found | Route::Unresolved) && uplink(hop.link).is_none()
}

/// Drops a packet whose source is a public address, or the address of another of our pods.
#[inline(always)]
fn check_source(skb: Skb, packet: &Packet) -> Stage {
    let is_anothers = |source: &AddressEntry| {
        source.pod().is_none_or(|owner| owner.link != skb.link() && owner.link != 0)
    };
    if address(&packet.tuple.src).is_some_and(is_anothers) {
        return Break(Verdict::Drop(DropReason::ForgedSource));
    }
    Continue(())
}
