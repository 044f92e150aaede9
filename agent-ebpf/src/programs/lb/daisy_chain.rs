//! The daisy chain, which finds the node that has a flow.
//!
//! When endpoints change, buckets change owner, while open flows stay where they are. So a packet
//! whose flow is unknown goes down its bucket's chain of nodes. The node that has the flow delivers
//! it. Lost nodes come last, where they cannot swallow packets for the others. If no node has the
//! flow, the last one returns the packet to the owner, which opens a flow.
//!
//! Nodes disagree for a moment in each update. Between nodes, the packet's TTL says which [`ChainStep`] it
//! has reached, and each step leads only to later ones, so no disagreement makes a loop. A TTL counts
//! as a step only on a frame from another node, which no client can send.

use lodestone_ebpf::{ChainHop, DropReason, NodeSlot};

use super::decision::Decision;
use super::{affinity, steer};
use crate::maps::{DAISY_CHAINS, READY, get};
use crate::packet::{Frame, Packet, PacketKind, rewrite};
use crate::report::rate_limit::RateLimit;
use crate::{conntrack, kernel};

/// The highest TTL of a packet that is only steered. Those above, up to [`RETURNED`], are steps.
pub const STEERED: u8 = 128;
/// The TTL at the head of the chain. It counts down towards [`STEERED`].
const CHAINED: u8 = 222;
/// The TTL in the chain of lost nodes.
const CHAINED_TO_LOST: u8 = 224;
/// The TTL on the way back to the owner. It counts down if that node names another owner.
const RETURNED: u8 = 230;
/// Steps are even. A node that has no programs yet routes a packet on, which makes its TTL odd.
const STRIDE: u8 = 2;
/// The count falls at one node in this many, which lets a chain have some 200 nodes.
const NODES_PER_STRIDE: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum ChainStep {
    /// No other node has seen the packet.
    Fresh,
    Steered,
    Chained,
    ChainedToLost,
    Returned,
    /// The packet has left the chain, and would skip part of it if it went on.
    Strayed,
}

#[inline(always)]
fn step_of<F: Frame>(frame: F, packet: &Packet) -> ChainStep {
    match packet.ttl {
        ttl if ttl > RETURNED || !steer::is_from_a_peer(frame, packet) => ChainStep::Fresh,
        ..=STEERED => ChainStep::Steered,
        ttl if !ttl.is_multiple_of(STRIDE) => ChainStep::Strayed,
        ttl if ttl <= CHAINED => ChainStep::Chained,
        CHAINED_TO_LOST => ChainStep::ChainedToLost,
        _ => ChainStep::Returned,
    }
}

#[inline(always)]
fn is_a_step(ttl: u8) -> bool {
    ttl > STEERED && ttl <= RETURNED
}

/// Flags a packet that goes down the chain. One that is delivered from it loses its flag and its step.
#[inline(always)]
pub fn write_flag<F: Frame>(frame: F, packet: &Packet, decision: Decision) -> Decision {
    let ttl = if decision == Decision::Steer { packet.steered_ttl } else { packet.ttl };
    if is_a_step(ttl) { write_flag_of_step(frame, packet, decision) } else { decision }
}

#[inline(never)]
fn write_flag_of_step<F: Frame>(frame: F, packet: &Packet, decision: Decision) -> Decision {
    match decision {
        Decision::Steer => decision.if_written(rewrite::chain_flag(frame.cold(), packet, true)),
        // The pod must not take a step for proof that the client is near (RFC 5082).
        Decision::Deliver if steer::is_from_a_peer(frame, packet) => {
            let written = rewrite::chain_flag(frame.cold(), packet, false)
                .and_then(|()| rewrite::ttl(frame, packet, rewrite::DEFAULT_TTL));
            decision.if_written(written)
        }
        _ => decision,
    }
}

/// Whether the packet was in the chain, and has come here by way of a router or an unknown node.
/// Starting the chain again raises its TTL, so only a rate limit can end such a loop.
#[inline(always)]
fn has_escaped<F: Frame>(frame: F, packet: &Packet) -> bool {
    is_a_step(packet.ttl) && rewrite::has_chain_flag(frame.cold(), packet)
}

/// Decides for a packet whose flow this node does not have. `Deliver` means that the flow starts here.
#[inline(never)]
pub fn next_step<F: Frame>(frame: F, packet: &mut Packet) -> Decision {
    let (step, bucket) = (step_of(frame, packet), &packet.bucket);
    let is_owner = bucket.owner == NodeSlot::THIS_NODE;
    // A peer may take this node for the owner before this node has heard so.
    let can_open = is_owner || bucket.local_ready > 0;
    let (is_new, is_sticky) = (packet.starts_a_flow(), bucket.affinity_seconds != 0);
    let keeps_local = bucket.keeps_local != 0 && bucket.local_ready > 0;
    match step {
        ChainStep::Fresh if is_new && keeps_local && !packet.from_inside => {
            return Decision::Deliver;
        }
        ChainStep::Strayed => return Decision::drop(DropReason::NodeUnreachable),
        ChainStep::Fresh if has_escaped(frame, packet) && !RateLimit::CHAIN_RESTART.allows() => {
            return Decision::drop(DropReason::NodeUnreachable);
        }
        ChainStep::Fresh if !is_owner => return to_the_owner(packet),
        ChainStep::Returned if can_open => return Decision::Deliver,
        // This node has heard that its pods are leaving, and the others have not heard of the new ones.
        ChainStep::Returned
            if packet.ttl < RETURNED && get(&READY, &bucket.key.at(0)).is_some() =>
        {
            packet.bucket.is_last_resort = true;
            return Decision::Deliver;
        }
        ChainStep::Returned if packet.ttl == CHAINED_TO_LOST + STRIDE => {
            return Decision::drop(DropReason::EndpointGone);
        }
        ChainStep::Returned => return steer::with_ttl(packet, bucket.owner, packet.ttl - STRIDE),
        _ => {}
    }

    let is_certainly_new = packet.tcp.opens() && !is_sticky;
    let page = if is_certainly_new { None } else { get(&DAISY_CHAINS, &bucket.key) };
    let hop = page.map_or(ChainHop::NOWHERE, |page| page.hops[bucket.index()]);
    let lost = page.map_or(ChainHop::NOWHERE, |page| page.lost);
    let (node, ttl) = match step {
        ChainStep::ChainedToLost => (lost.next, CHAINED_TO_LOST),
        ChainStep::Chained if hop.next != NodeSlot::NONE && packet.ttl > STEERED + STRIDE => {
            let counts = kernel::random().is_multiple_of(NODES_PER_STRIDE);
            (hop.next, packet.ttl - STRIDE * u8::from(counts))
        }
        ChainStep::Fresh | ChainStep::Steered if hop.first() != NodeSlot::NONE => {
            (hop.first(), CHAINED)
        }
        _ => (lost.first(), CHAINED_TO_LOST),
    };
    let starts_here = matches!(step, ChainStep::Fresh | ChainStep::Steered);
    if node == NodeSlot::NONE {
        if is_owner || (starts_here && can_open) {
            return Decision::Deliver;
        }
        return steer::with_ttl(packet, bucket.owner, RETURNED);
    }
    if starts_here && is_owner && packet.kind != PacketKind::IcmpError {
        // No other node has flows or clients of a bucket that has not moved.
        let has_moved = hop.moved() && page.is_some_and(|page| kernel::now() <= page.moved_until);
        if is_new && !(has_moved || bucket.was_chained || bucket.client_is_elsewhere) {
            return Decision::Deliver;
        }
        conntrack::note_chained(packet);
        if is_sticky && is_new {
            affinity::remember(packet, None);
        }
    }
    steer::with_ttl(packet, node, ttl)
}

#[inline(always)]
fn to_the_owner(packet: &mut Packet) -> Decision {
    // The owner must not take a client's high TTL for a step.
    steer::as_a_router(packet, packet.bucket.owner, packet.ttl.min(STEERED + 1))
}
