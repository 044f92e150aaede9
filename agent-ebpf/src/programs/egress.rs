//! Packets on their way to the wire: pods' replies, pods with an identity, and calls to our
//! addresses from inside.

use lodestone_ebpf::{AddressEntry, DropReason, FrontendKey, LocalPod, PublicAddress, SnatMode};

use crate::frame::{Frame, Mark, Skb};
use crate::maps::{FRONTENDS, address, get, public, uplink};
use crate::packet::{Packet, Verdict};
use crate::parse::{self, Network};
use crate::{
    count, depart, direct, errand, flows, identity, nat, neighbour, reply, rewrite, serve, shortcut,
};

#[inline(always)]
pub fn handle(skb: Skb, packet: &mut Packet, mark: Mark) -> Verdict {
    match parse::addresses(skb, packet) {
        Network::Ip => {}
        Network::Arp => return neighbour::arp(skb.cold(), packet),
        _ => return Verdict::Pass,
    }
    if neighbour::may_be_ndp(packet) {
        match neighbour::ndp(skb.cold(), packet) {
            Verdict::Pass => {}
            answer => return answer,
        }
    }

    let source = address(&packet.tuple.src);
    let pod = with_identity(source);
    let leaving = (pod.is_some() || identity::any_on_this_node())
        && identity::applies(skb, pod, mark, &packet.tuple.dst);
    // The node itself may send an ICMP error about a packet that we delivered.
    if source.is_some() || leaving || packet.is_icmp() {
        match from_a_pod(skb, packet, source, leaving, mark) {
            Verdict::Pass => {}
            verdict => return verdict,
        }
    }
    let is_translated = packet.counters != u32::MAX;
    let has_public_source = source.is_some_and(|source| source.public().is_some());
    if mark == Mark::Shortcut && !is_translated {
        // It has skipped the CNI's masquerade too.
        parse::plain_transport(skb, packet);
        shortcut::end(&packet.tuple);
        return Verdict::Drop(DropReason::EndpointGone);
    }
    if is_translated && !has_public_source && mark != Mark::Shortcut && shortcut::are_in_use() {
        shortcut::admit_outward(skb, packet);
    }
    match public(&packet.tuple.dst) {
        Some(public) => call(skb, packet, public),
        // The agent's own answers have a public source from the start.
        None if is_translated || has_public_source => depart::from_this_node(skb, packet),
        None => Verdict::Pass,
    }
}

#[inline(always)]
fn with_identity(source: Option<&AddressEntry>) -> Option<&LocalPod> {
    source?.pod().filter(|pod| pod.snat != SnatMode::CNI)
}

#[inline(always)]
fn from_a_pod(
    skb: Skb,
    packet: &mut Packet,
    source: Option<&AddressEntry>,
    leaving: bool,
    mark: Mark,
) -> Verdict {
    let parsed = parse::transport(skb, packet);
    if let Some(public) = source.and_then(AddressEntry::public)
        && skb.came_from() != 0
        && uplink(skb.came_from()).is_none()
    {
        return with_a_public_source(skb, packet, public);
    }
    let mut flow = parsed.ok().and_then(|()| flows::find(&packet.tuple));
    if let Some(flow) = flow.take_if(|flow| flow.role.is_reply())
        && let Some(verdict) = reply::handle(skb, packet, flow, leaving)
    {
        return verdict;
    }
    if !leaving || (flow.is_none() && parsed.is_ok() && direct::is_reply(packet)) {
        return Verdict::Pass;
    }
    // Our nftables rules are gone, or the CNI has masqueraded it on the pod's link.
    let Some(pod) = with_identity(source) else {
        return errand::refuse_untranslated(skb.came_from(), DropReason::Masqueraded);
    };
    packet.counters = pod.counters;
    if !identity::is_authentic(skb, pod, mark) {
        return errand::refuse_untranslated(pod.link, DropReason::ForgedSource);
    }
    let verdict = match (parsed, pod.snat) {
        (Err(reason), _) => Verdict::Drop(reason),
        (_, SnatMode::ONE_TO_ONE) => {
            packet.to = packet.tuple;
            packet.to.src = pod.leaves_as;
            Verdict::Pass
        }
        (_, SnatMode::SHARED) => nat::outbound(skb, packet, flow, &pod.leaves_as, pod.grant),
        _ => Verdict::Drop(DropReason::NoIdentity),
    };
    if verdict != Verdict::Pass {
        return verdict;
    }
    count::sent(skb, packet);
    Verdict::Pass.once(rewrite::translate(skb, packet))
}

/// Only the CNI's replies from a delegated port have one before we translate them.
#[inline(never)]
fn with_a_public_source(skb: Skb, packet: &mut Packet, public: &PublicAddress) -> Verdict {
    packet.counters = public.counters;
    let key = FrontendKey::new(packet.tuple.src, packet.tuple.src_port, packet.tuple.protocol);
    if get(&FRONTENDS, &key).is_none_or(|port| port.is_delegated == 0) {
        return Verdict::Drop(DropReason::ForgedSource);
    }
    count::sent(skb, packet);
    Verdict::Pass
}

#[inline(always)]
fn call(skb: Skb, packet: &mut Packet, public: &PublicAddress) -> Verdict {
    // It may have been read further, and changed.
    packet.cleared(true);
    parse::addresses(skb, packet);
    serve::handle(skb, packet, Some(public))
}
