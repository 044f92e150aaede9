//! A packet for a public address: find its port's bucket, and the node that owns it.

use lodestone_ebpf::{
    AddressMode, BUCKETS_PER_PAGE, DropReason, Frontend, FrontendKey, NodeSlot, Port, PrefixKey,
    PublicAddress, SourceList,
};

use crate::frame::Frame;
use crate::maps::{
    FRONTENDS, PEER_MACS, PEERS, SOURCES, get, local_pod, longest_prefix, quick_port, uplink,
};
use crate::packet::{Found, Kind, Macs, Packet, Ports, Verdict};
use crate::{count, deliver, direct, local, nat, parse, reply, rewrite, search, tunnel, whole};

/// It decides only which is tried first.
const LIKELY_IN_A_BLOCK: u16 = 1 << 14;

/// Finds the packet's bucket or port block, and its counters, if that takes no hash map.
#[inline(always)]
pub fn is_for_a_quick_port<F: Frame>(frame: F, packet: &mut Packet) -> bool {
    if parse::plain_ports(frame, packet).is_none() {
        return false;
    }
    // Blocks first: asking for each of an identity's ports would miss the cache every time.
    if packet.tuple.dst_port.number() >= LIKELY_IN_A_BLOCK
        && let Some(blocks) = quick_port(&FrontendKey::of_blocks(packet.tuple.dst))
        && find_block(&blocks.frontend, packet) != NodeSlot::NONE
    {
        (packet.counters, packet.found) = (blocks.counters, Found::Block);
        return true;
    }
    let Some(port) = quick_port(aim(packet)) else { return false };
    packet.counters = port.counters;
    // At once, so that the reads of the key and of the bucket miss the cache together.
    find_bucket(&port.frontend, packet);
    true
}

#[inline(always)]
fn aim(Packet { tuple, bucket, .. }: &mut Packet) -> &FrontendKey {
    bucket.key = FrontendKey::new(tuple.dst, tuple.dst_port, tuple.protocol);
    &bucket.key
}

/// `public` may be left out if the packet [`is_for_a_quick_port`].
#[inline(always)]
pub fn handle<F: Frame>(frame: F, packet: &mut Packet, public: Option<&PublicAddress>) -> Verdict {
    packet.counters = public.map_or(packet.counters, |public| public.counters);
    let verdict = match public {
        Some(public @ PublicAddress { mode: AddressMode::ONE_TO_ONE, .. }) => match public.node {
            NodeSlot::THIS_NODE => whole::inbound(frame, public),
            node => steer(packet, node),
        },
        Some(public) if public.mode != AddressMode::PORTS => Verdict::Drop(DropReason::Unattached),
        _ => by_port(frame, packet, public.is_some_and(|public| public.has_external != 0)),
    };
    match verdict {
        Verdict::Steer => send(frame, packet),
        Verdict::Deliver => deliver::finish(frame, packet),
        verdict => verdict,
    }
}

#[inline(always)]
fn by_port<F: Frame>(frame: F, packet: &mut Packet, has_external: bool) -> Verdict {
    if let Some(reason) = parse::transport(frame, packet).err().or_else(|| packet.lacks_ports()) {
        return Verdict::Drop(reason);
    }
    if packet.ports == Ports::EchoRequest && packet.kind != Kind::Error {
        return Verdict::Back.once(rewrite::answer_ping(frame.cold(), packet));
    }
    if has_external && let Some(verdict) = reply::from_external(frame, packet) {
        return verdict;
    }

    if packet.found == Found::Nothing {
        look_up(packet);
    }
    match packet.found {
        Found::Nothing => return Verdict::Drop(DropReason::ClosedPort),
        Found::Block => return by_port_block(packet),
        Found::Bucket => {}
    }
    if packet.bucket.sources != SourceList::ANYONE && !is_allowed(packet) {
        return Verdict::Drop(DropReason::SourceNotAllowed);
    }
    if packet.bucket.is_delegated != 0 {
        return delegate(frame, packet);
    }
    if packet.bucket.local_set == 0 && packet.ttl <= search::STEERED {
        return steer(packet, packet.bucket.owner);
    }
    let verdict = local::handle(frame);
    // The runtime's hook removes this entry if another pod gets the address while no agent runs.
    if verdict == Verdict::Deliver && local_pod(&packet.to.dst).is_none() {
        return Verdict::Drop(DropReason::EndpointGone);
    }
    if packet.ttl > search::STEERED { search::mark(frame, packet, verdict) } else { verdict }
}

/// Leaves the packet to the CNI's own datapath.
#[inline(never)]
fn delegate<F: Frame>(frame: F, packet: &mut Packet) -> Verdict {
    // On its way out, the packet has passed the CNI already, which did not take it.
    if packet.from_inside {
        return Verdict::Drop(DropReason::NoEndpoint);
    }
    if F::IS_XDP || uplink(frame.link()).is_none_or(|link| link.has_xdp == 0) {
        count::delivered(frame, packet);
    }
    if packet.tcp.opens() {
        direct::note_syn(frame, packet);
    }
    Verdict::Pass
}

#[inline(never)]
fn is_allowed(packet: &Packet) -> bool {
    let tuple = &packet.tuple;
    let list = packet.bucket.sources.name(tuple.protocol, tuple.dst_port);
    let key = PrefixKey::new(packet.counters, &tuple.src, 0).in_list(list);
    longest_prefix(&SOURCES, &key).is_some()
}

#[inline(never)]
fn look_up(packet: &mut Packet) {
    if let Some(first) = get(&FRONTENDS, aim(packet)) {
        find_bucket(first, packet);
    } else if let Some(blocks) = get(&FRONTENDS, &FrontendKey::of_blocks(packet.tuple.dst)) {
        find_block(blocks, packet);
        packet.found = Found::Block;
    }
}

#[inline(always)]
fn find_block(blocks: &Frontend, packet: &mut Packet) -> NodeSlot {
    packet.bucket.owner = blocks.owners[usize::from(packet.tuple.dst_port.number() >> 8)];
    packet.bucket.owner
}

/// An answer to an outbound identity goes to the node that owns its port.
#[inline(never)]
fn by_port_block(packet: &mut Packet) -> Verdict {
    match packet.bucket.owner {
        NodeSlot::NONE => Verdict::Drop(DropReason::Unsolicited),
        NodeSlot::THIS_NODE => nat::inbound(packet),
        owner => steer(packet, owner),
    }
}

/// It copies what later steps need, or the verifier would check them once for each map of pages.
#[inline(always)]
fn find_bucket(first: &Frontend, Packet { tuple, bucket, found, .. }: &mut Packet) {
    bucket.hash =
        tuple.hash_with(if first.affinity_seconds == 0 { tuple.src_port } else { Port(0) });
    bucket.key.index = (bucket.hash / BUCKETS_PER_PAGE as u64) as u32 & first.page_mask;
    // A later page is gone if the table has just shrunk.
    let later = if bucket.key.index == 0 { None } else { get(&FRONTENDS, &bucket.key) };
    let page = later.unwrap_or(first);
    (bucket.owner, bucket.keeps_local) = (page.owners[bucket.index()], page.keeps_local);
    bucket.is_delegated = page.is_delegated;
    (bucket.local_set, bucket.local_ready) = (page.local_set, page.local_ready);
    (bucket.affinity_seconds, bucket.sources) = (page.affinity_seconds, page.sources);
    (bucket.asked, bucket.client_is_elsewhere, bucket.is_last_resort) = (false, false, false);
    *found = Found::Bucket;
}

#[inline(always)]
pub fn is_from_a_peer<F: Frame>(frame: F, packet: &Packet) -> bool {
    !packet.from_inside && frame.load::<Macs>(0).is_some_and(|m| get(&PEER_MACS, &m.src).is_some())
}

/// To `node`, as a router would send it, so that no loop lasts.
#[inline(always)]
pub fn steer(packet: &mut Packet, node: NodeSlot) -> Verdict {
    match packet.ttl {
        0 | 1 => Verdict::Drop(DropReason::TtlExpired),
        ttl => steer_with_ttl(packet, node, ttl - 1),
    }
}

#[inline(always)]
pub fn steer_with_ttl(packet: &mut Packet, node: NodeSlot, ttl: u8) -> Verdict {
    (packet.node, packet.ttl) = (node, ttl);
    if node == NodeSlot::NONE { Verdict::Drop(DropReason::NoEndpoint) } else { Verdict::Steer }
}

#[inline(always)]
fn send<F: Frame>(frame: F, packet: &mut Packet) -> Verdict {
    let Some(peer) = PEERS.get(packet.node.0.into()) else {
        return Verdict::Drop(DropReason::NodeUnreachable);
    };
    let verdict = if peer.link == 0 {
        tunnel::send(frame, packet, peer, packet.ttl)
    } else if frame.reaches(peer.link) {
        packet.out_link = peer.link;
        let written = rewrite::macs(frame, peer.own_mac, peer.mac);
        Verdict::Send.once(written.and_then(|()| rewrite::ttl(frame, packet, packet.ttl)))
    } else {
        Verdict::Pass
    };
    if verdict == Verdict::Send {
        count::steered(frame, packet);
    }
    verdict
}
