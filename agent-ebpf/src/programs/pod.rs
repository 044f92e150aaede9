//! Packets on a pod's own link, where it is certain whose they are.

use lodestone_ebpf::{AddressEntry, DropReason, PodLink, Port};

use crate::frame::{Frame, Mark, Skb};
use crate::identity::{self, Scope};
use crate::maps::{POD_LINKS, THIS_NODE, address, get, local_pod, uplink};
use crate::packet::{Kind, Packet, Verdict, family};
use crate::parse::{self, Network};
use crate::route::{Hop, Route};
use crate::{errand, flows, nat, rewrite, shortcut};

#[inline(always)]
pub fn sent(skb: Skb, packet: &mut Packet) -> Verdict {
    // A pod with CAP_NET_ADMIN can set our mark itself.
    skb.take_mark();
    match parse::addresses(skb, packet) {
        Network::Ip => {}
        // Where pods share the uplink's bridge, the agent could not tell it from ours.
        Network::Errand => return Verdict::Drop(DropReason::ForgedSource),
        _ => return Verdict::Pass,
    }
    if shortcut::are_in_use()
        && let Some(uplink) = shortcut::outward(skb, packet)
    {
        packet.out_link = uplink;
        return Verdict::Send;
    }
    let link = skb.link();
    if let Some(pod) = get(&POD_LINKS, &link) {
        let is_own = packet.tuple.src.is(&pod.addresses[family(packet.ipv6)]);
        if is_own && pod.is_gateway == 0 && pod.has_other_programs == 0 {
            skb.set_mark(Mark::FromIdentity);
            return Verdict::Pass;
        }
        match identity::scope(link, pod, &packet.tuple.dst) {
            Scope::Applies => return leave(skb, packet, pod),
            // A Service may yet lead it outside.
            Scope::Internal => skb.set_mark(Mark::FromIdentity),
            Scope::Excluded => {}
        }
    }
    let is_anothers = |source: &AddressEntry| {
        source.pod().is_none_or(|owner| owner.link != link && owner.link != 0)
    };
    if address(&packet.tuple.src).is_some_and(is_anothers) {
        return Verdict::Drop(DropReason::ForgedSource);
    }
    Verdict::Pass
}

#[inline(always)]
fn leave(skb: Skb, packet: &mut Packet, pod: &PodLink) -> Verdict {
    let own = &pod.addresses[family(packet.ipv6)];
    let is_own = packet.tuple.src.is(own);
    packet.counters = local_pod(own).map_or(u32::MAX, |pod| pod.counters);
    // A CNI's program may send it straight out, past the nftables rule that checks the link.
    if pod.has_other_programs != 0 && leads_to_an_unhooked_link(skb, packet) {
        return errand::refuse_untranslated(skb.link(), DropReason::UnhookedLink);
    }
    if pod.is_gateway != 0 && !own.is_unset() {
        // Its own flows go this way too, so that none of them shares a port with one it forwards.
        packet.tuple.set_zone(skb.link());
        let verdict = match parse::transport(skb.cold(), packet) {
            Ok(()) => match nat::outbound(skb, packet, flows::find(&packet.tuple), own, 0) {
                Verdict::Pass => Verdict::Pass.once(rewrite::translate(skb.cold(), packet)),
                verdict => verdict,
            },
            Err(reason) => Verdict::Drop(reason),
        };
        // The uplink judges what is not a flow.
        if verdict != Verdict::Pass && (!is_own || verdict == Verdict::Drop(DropReason::NoFreePort))
        {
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
    let mut hop = Hop::default();
    let route = hop.find(skb, [&packet.tuple.src, &packet.tuple.dst], Port(0), 1);
    matches!(route, Route::Found | Route::Unresolved) && uplink(hop.link).is_none()
}

#[inline(always)]
pub fn any_gateway_needs_the_stack() -> bool {
    THIS_NODE.get(0).is_some_and(|this| this.has_gateway_beside_programs != 0)
}

/// Whether a packet at the uplink is from outside, for a gateway whose CNI has programs of its own.
/// They would put it straight into the pod, past [`received`]. From the stack it takes the pod's link.
#[inline(never)]
pub fn needs_the_stack(skb: Skb, packet: &mut Packet) -> bool {
    if parse::addresses(skb.cold(), packet) != Network::Ip {
        return false;
    }
    let link = local_pod(&packet.tuple.dst).and_then(|pod| get(&POD_LINKS, &pod.link));
    link.is_some_and(|pod| pod.is_gateway != 0 && pod.has_other_programs != 0)
        && !identity::is_internal(&packet.tuple.src)
}

#[inline(always)]
pub fn received(skb: Skb, packet: &mut Packet) -> Verdict {
    if get(&POD_LINKS, &skb.link()).is_none_or(|pod| pod.is_gateway == 0) {
        shortcut::admit_inward(skb, packet);
        return Verdict::Pass;
    }
    if parse::addresses(skb, packet) != Network::Ip {
        return Verdict::Pass;
    }
    packet.tuple.set_zone(skb.link());
    if parse::transport(skb.cold(), packet).is_err() || packet.kind == Kind::Stray {
        return Verdict::Pass;
    }
    nat::into_gateway(skb, packet)
}
