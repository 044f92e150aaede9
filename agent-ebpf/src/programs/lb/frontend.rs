//! Looks up a packet's destination port, and the hash bucket that the packet falls in.

use lodestone_ebpf::{BUCKETS_PER_PAGE, Frontend, FrontendKey, NodeSlot, Port, PrefixKey};

use crate::maps::{FRONTENDS, SOURCES, cached_frontend, get, longest_prefix};
use crate::packet::{Frame, FrontendMatch, Packet, parse};

/// Ports from here up are looked for among the port blocks first. The order changes only the speed.
const LIKELY_IN_A_BLOCK: u16 = 1 << 14;

/// Tries the frontend cache. Returns whether it has set the packet's bucket and counters.
#[inline(always)]
pub fn look_up_cached<F: Frame>(frame: F, packet: &mut Packet) -> bool {
    if parse::plain_ports(frame, packet).is_none() {
        return false;
    }
    // An identity's replies come to many ports, and a look-up of each would miss the CPU's cache.
    if packet.tuple.dst_port.number() >= LIKELY_IN_A_BLOCK
        && let Some(blocks) = cached_frontend(&FrontendKey::of_blocks(packet.tuple.dst))
        && find_block(&blocks.frontend, packet) != NodeSlot::NONE
    {
        (packet.counters, packet.matched) = (blocks.counters, FrontendMatch::Block);
        return true;
    }
    let Some(port) = cached_frontend(set_key(packet)) else { return false };
    packet.counters = port.counters;
    // The bucket is read now, so that its cache miss overlaps with that of the key.
    find_bucket(&port.frontend, packet);
    true
}

/// Tries the hash map, which has every port.
#[inline(never)]
pub fn look_up(packet: &mut Packet) {
    if let Some(first) = get(&FRONTENDS, set_key(packet)) {
        find_bucket(first, packet);
    } else if let Some(blocks) = get(&FRONTENDS, &FrontendKey::of_blocks(packet.tuple.dst)) {
        find_block(blocks, packet);
        packet.matched = FrontendMatch::Block;
    }
}

/// Whether the client is in the port's source ranges.
#[inline(never)]
pub fn allows_source(packet: &Packet) -> bool {
    let tuple = &packet.tuple;
    let list = packet.bucket.sources.name(tuple.protocol, tuple.dst_port);
    let key = PrefixKey::new(packet.counters, &tuple.src, 0).in_list(list);
    longest_prefix(&SOURCES, &key).is_some()
}

#[inline(always)]
fn set_key(Packet { tuple, bucket, .. }: &mut Packet) -> &FrontendKey {
    bucket.key = FrontendKey::new(tuple.dst, tuple.dst_port, tuple.protocol);
    &bucket.key
}

#[inline(always)]
fn find_block(blocks: &Frontend, packet: &mut Packet) -> NodeSlot {
    packet.bucket.owner = blocks.owners[usize::from(packet.tuple.dst_port.number() >> 8)];
    packet.bucket.owner
}

/// Copies what later stages need from the page. Given a pointer to it, the verifier would check those
/// stages once for each map that has pages.
#[inline(always)]
fn find_bucket(first: &Frontend, Packet { tuple, bucket, matched, .. }: &mut Packet) {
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
    (bucket.was_chained, bucket.client_is_elsewhere, bucket.is_last_resort) = (false, false, false);
    *matched = FrontendMatch::Bucket;
}
