//! The look-ups that several stages make.

use aya_ebpf::Global;
use lodestone_ebpf::{
    AddressEntry, CachedFrontend, FrontendKey, Ip, LocalPod, PrefixKey, PublicAddress, ThisNode,
    Uplink, frontend_cache, prefilter,
};

use super::{
    ADDRESSES, DESTINATIONS, FRONTEND_CACHE, FRONTEND_CACHE_INDEX, LINKS, PREFILTER, THIS_NODE,
    get, longest_prefix,
};

/// The size of `FRONTEND_CACHE_INDEX`, less one. The agent sets it.
#[unsafe(no_mangle)]
static FRONTEND_CACHE_MASK: Global<u32> = Global::new(0);

#[inline(always)]
pub fn this_node() -> Option<&'static ThisNode> {
    THIS_NODE.get(0)
}

#[inline(always)]
pub fn uplink(index: u32) -> Option<&'static Uplink> {
    let this = this_node().filter(|this| this.first_link_index == index && index != 0);
    this.map(|this| &this.first_link).or_else(|| get(&LINKS, &index))
}

/// Asks the [`prefilter`]. If this is false, [`address`] would find nothing.
#[inline(always)]
pub fn may_be_an_address(ip: &Ip) -> bool {
    let (word, bit) = prefilter::position(ip);
    PREFILTER.get(word).is_some_and(|word| word >> bit & 1 != 0)
}

#[inline(always)]
pub fn address(ip: &Ip) -> Option<&'static AddressEntry> {
    may_be_an_address(ip).then(|| get(&ADDRESSES, ip))?
}

#[inline(always)]
pub fn public(ip: &Ip) -> Option<&'static PublicAddress> {
    address(ip)?.public()
}

#[inline(always)]
pub fn local_pod(ip: &Ip) -> Option<&'static LocalPod> {
    address(ip)?.pod()
}

#[inline(always)]
pub fn cached_frontend(key: &FrontendKey) -> Option<&'static CachedFrontend> {
    let hash = frontend_cache::hash(key);
    let chunk = (hash / frontend_cache::CHUNK_ENTRIES) & FRONTEND_CACHE_MASK.load();
    let slot = FRONTEND_CACHE_INDEX.get(chunk)?[(hash % frontend_cache::CHUNK_ENTRIES) as usize];
    FRONTEND_CACHE.get(slot.into()).filter(|port| slot != 0 && port.key.is_same_port(key))
}

/// The value of the longest prefix of `ip` in a list of destinations.
#[inline(always)]
pub fn destination(list: u32, ip: &Ip) -> Option<u8> {
    longest_prefix(&DESTINATIONS, &PrefixKey::new(list, ip, 0))
}

/// Whether `ip` is a pod's, a Service's or a node's.
#[inline(never)]
pub fn is_internal(ip: &Ip) -> bool {
    destination(PrefixKey::INTERNAL, ip).is_some()
}

#[inline(never)]
pub fn is_in_an_aggregate(ip: &Ip) -> bool {
    destination(PrefixKey::AGGREGATES, ip).is_some()
}
