//! Finding the node that has a flow.
//!
//! When endpoints change, buckets change owner, while open flows stay where they are. So a packet
//! whose flow is unknown goes down its bucket's list of nodes. The one that has the flow delivers
//! it. Lost nodes are left until the end, where they swallow no one else's packets. If none has the
//! flow, the last gives it back to the owner, which takes it.
//!
//! Nodes disagree for a moment in each update. The packet's TTL says how far its search has come,
//! and each step only leads on from there, so no disagreement makes a loop. A TTL is read so only
//! on a frame from another node, which no client can send.

use lodestone_ebpf::{ChainHop, DropReason, NodeSlot};

use crate::frame::Frame;
use crate::maps::{READY, SEARCH, get};
use crate::packet::{Kind, Packet, Verdict};
use crate::{affinity, errand, flows, ports, rewrite, serve};

/// A packet that is only steered has this TTL at most. From another node, those between this and
/// [`GIVEN_BACK`] are our marks.
pub const STEERED: u8 = 128;
/// One that is being asked about starts with this, and counts down to the above.
const ASKED: u8 = 222;
/// One that only lost nodes are left to be asked about.
const ASKED_LAST: u8 = 224;
/// One that no node has starts with this, and may be passed on to the owner's owner.
const GIVEN_BACK: u8 = 230;
/// Marks are even. A node that has no programs yet routes a packet on, and makes its mark odd.
const STEP: u8 = 2;
/// The count falls at one node in so many, which lets a search go through some 200.
const NODES_PER_STEP: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// No other node has seen it.
    Fresh,
    Steered,
    Asked,
    AskedLast,
    GivenBack,
    /// It has left the list, and would skip part of it if it went on.
    Astray,
}

#[inline(always)]
fn stage<F: Frame>(frame: F, packet: &Packet) -> Stage {
    match packet.ttl {
        ttl if ttl > GIVEN_BACK || !serve::is_from_a_peer(frame, packet) => Stage::Fresh,
        ..=STEERED => Stage::Steered,
        ttl if !ttl.is_multiple_of(STEP) => Stage::Astray,
        ttl if ttl <= ASKED => Stage::Asked,
        ASKED_LAST => Stage::AskedLast,
        _ => Stage::GivenBack,
    }
}

#[inline(always)]
fn is_a_mark(ttl: u8) -> bool {
    ttl > STEERED && ttl <= GIVEN_BACK
}

/// Flags a packet that is sent on with one of our TTLs, and takes both off one that is delivered.
#[inline(never)]
pub fn mark<F: Frame>(frame: F, packet: &Packet, verdict: Verdict) -> Verdict {
    match verdict {
        _ if !is_a_mark(packet.ttl) => verdict,
        Verdict::Steer => verdict.once(rewrite::flag(frame.cold(), packet, true)),
        // The pod must not take a search's TTL for proof that the client is near (RFC 5082).
        Verdict::Deliver if serve::is_from_a_peer(frame, packet) => {
            let written = rewrite::flag(frame.cold(), packet, false);
            verdict.once(written.and_then(|()| rewrite::ttl(frame, packet, rewrite::DEFAULT_TTL)))
        }
        _ => verdict,
    }
}

/// Whether a search has sent this packet, which has then come by way of a router, or from a node
/// that this one has not heard of. Searching again would raise its TTL, and so could go on for ever.
#[inline(always)]
fn has_escaped<F: Frame>(frame: F, packet: &Packet) -> bool {
    is_a_mark(packet.ttl) && rewrite::has_flag(frame.cold(), packet)
}

/// For a packet whose flow this node does not have. `Deliver` means that the flow starts here.
#[inline(never)]
pub fn next_step<F: Frame>(frame: F, packet: &mut Packet) -> Verdict {
    let (stage, bucket) = (stage(frame, packet), &packet.bucket);
    let is_owner = bucket.owner == NodeSlot::THIS_NODE;
    // A peer's word that this node is the owner is as good as its own.
    let can_open = is_owner || bucket.local_ready > 0;
    let (is_new, is_sticky) = (packet.starts_a_flow(), bucket.affinity_seconds != 0);
    let keeps_local = bucket.keeps_local != 0 && bucket.local_ready > 0;
    match stage {
        Stage::Fresh if is_new && keeps_local && !packet.from_inside => return Verdict::Deliver,
        Stage::Astray => return Verdict::Drop(DropReason::NodeUnreachable),
        Stage::Fresh if has_escaped(frame, packet) && !errand::may_circle() => {
            return Verdict::Drop(DropReason::NodeUnreachable);
        }
        Stage::Fresh if !is_owner => return to_the_owner(packet),
        Stage::GivenBack if can_open => return Verdict::Deliver,
        // This node has heard that its pods are leaving, and the others have not heard of the new ones.
        Stage::GivenBack if packet.ttl < GIVEN_BACK && get(&READY, &bucket.key.at(0)).is_some() => {
            packet.bucket.is_last_resort = true;
            return Verdict::Deliver;
        }
        Stage::GivenBack if packet.ttl == ASKED_LAST + STEP => {
            return Verdict::Drop(DropReason::EndpointGone);
        }
        Stage::GivenBack => return serve::steer_with_ttl(packet, bucket.owner, packet.ttl - STEP),
        _ => {}
    }

    let is_certainly_new = packet.tcp.opens() && !is_sticky;
    let page = if is_certainly_new { None } else { get(&SEARCH, &bucket.key) };
    let hop = page.map_or(ChainHop::NOWHERE, |page| page.hops[bucket.index()]);
    let lost = page.map_or(ChainHop::NOWHERE, |page| page.lost);
    let (node, ttl) = match stage {
        Stage::AskedLast => (lost.next, ASKED_LAST),
        Stage::Asked if hop.next != NodeSlot::NONE && packet.ttl > STEERED + STEP => {
            let counts = ports::random().is_multiple_of(NODES_PER_STEP);
            (hop.next, packet.ttl - STEP * u8::from(counts))
        }
        Stage::Fresh | Stage::Steered if hop.first() != NodeSlot::NONE => (hop.first(), ASKED),
        _ => (lost.first(), ASKED_LAST),
    };
    let starts_here = matches!(stage, Stage::Fresh | Stage::Steered);
    if node == NodeSlot::NONE {
        if is_owner || (starts_here && can_open) {
            return Verdict::Deliver;
        }
        return serve::steer_with_ttl(packet, bucket.owner, GIVEN_BACK);
    }
    if starts_here && is_owner && packet.kind != Kind::Error {
        // No other node has flows or clients of a bucket that has stayed put.
        let has_moved = hop.moved() && page.is_some_and(|page| flows::now() <= page.moved_until);
        if is_new && !(has_moved || bucket.asked || bucket.client_is_elsewhere) {
            return Verdict::Deliver;
        }
        flows::note_asked(packet);
        if is_sticky && is_new {
            affinity::remember(packet, None);
        }
    }
    serve::steer_with_ttl(packet, node, ttl)
}

#[inline(always)]
fn to_the_owner(packet: &mut Packet) -> Verdict {
    packet.ttl = packet.ttl.min(STEERED + 1);
    serve::steer(packet, packet.bucket.owner)
}
