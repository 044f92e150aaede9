//! The maps. All are pinned, so they outlive the agent. The agent sets the sizes given as `SIZED`.

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_NO_PREALLOC as ON_DEMAND;
use aya_ebpf::macros::map;
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf};
use bytemuck::Zeroable;
use lodestone_ebpf::{
    AddressEntry, Affinity, BfdSession, Blocks, CachedFrontend, ChainPage, DropReason, Endpoint,
    Flow, Frontend, FrontendKey, Ip, LocalPod, MAX_NODES, MAX_POD_LINKS, Mac, OffloadedFlow, Peer,
    PodLink, Port, PrefixKey, PublicAddress, ThisNode, Tick, Traffic, Tuple, Uplink, Usage,
    frontend_cache, prefilter,
};

const SIZED: u32 = 1;

/// The size of `QUICK_INDEX`, less one.
#[unsafe(no_mangle)]
static FRONTEND_CACHE_MASK: Global<u32> = Global::new(0);

#[map]
static ADDRESSES: HashMap<Ip, AddressEntry> = HashMap::pinned(SIZED, ON_DEMAND);
#[map]
static SIEVE: Array<u64> = Array::pinned(prefilter::WORDS, 0);
#[map]
static LINKS: HashMap<u32, Uplink> = HashMap::pinned(1024, ON_DEMAND);
/// By a link's index: the bond that it is a member of, or 0. TC serves the members that do not fit.
#[map]
pub static BONDS: Array<u32> = Array::pinned(1024, 0);
#[map]
pub static PEERS: Array<Peer> = Array::pinned(MAX_NODES, 0);
#[map]
pub static PEER_MACS: HashMap<Mac, u8> = HashMap::pinned(4 * MAX_NODES, ON_DEMAND);

#[map]
pub static PEER_IPS: HashMap<Ip, u8> = HashMap::pinned(2 * MAX_NODES, ON_DEMAND);
#[map]
pub static THIS_NODE: Array<ThisNode> = Array::pinned(1, 0);
#[map]
pub static BFD: HashMap<u32, BfdSession> = HashMap::pinned(1024, ON_DEMAND);
#[map]
pub static NOTES: RingBuf = RingBuf::pinned(1 << 16, 0);
/// The tick, and how many errands of each kind it has had.
#[map]
pub static BUDGETS: PerCpuArray<[u32; 2]> = PerCpuArray::pinned(DropReason::SLOTS, 0);

#[map]
pub static FRONTENDS: HashMap<FrontendKey, Frontend> = HashMap::pinned(SIZED, ON_DEMAND);
#[map]
static QUICK_INDEX: Array<frontend_cache::IndexChunk> = Array::pinned(SIZED, 0);
#[map]
static QUICK_PORTS: Array<CachedFrontend> = Array::pinned(SIZED, 0);
#[map]
pub static SEARCH: HashMap<FrontendKey, ChainPage> = HashMap::pinned(SIZED, ON_DEMAND);
/// This node's ready endpoints, numbered from 0 for each port. With none, the one that was ready last.
#[map]
pub static READY: HashMap<FrontendKey, Endpoint> = HashMap::pinned(SIZED, ON_DEMAND);
/// This node's endpoints, by [`Tuple::listing`], and whether each is ready.
#[map]
pub static LISTED: HashMap<Tuple, u8> = HashMap::pinned(SIZED, ON_DEMAND);

#[map]
pub static SOURCES: LpmTrie<[u32; 6], u8> = LpmTrie::pinned(SIZED, 0);
/// By the client's tuple, with no source port.
#[map]
pub static AFFINITY: LruHashMap<Tuple, Affinity> = LruHashMap::pinned(1 << 16, 0);

#[map]
pub static POD_LINKS: HashMap<u32, PodLink> = HashMap::pinned(MAX_POD_LINKS, ON_DEMAND);
#[map]
pub static DESTINATIONS: LpmTrie<[u32; 6], u8> = LpmTrie::pinned(SIZED, 0);
#[map]
pub static BLOCKS: HashMap<Ip, Blocks> = HashMap::pinned(SIZED, ON_DEMAND);
/// The public port that a pod's port was last given, and the grant that it came from.
#[map]
pub static MAPPINGS: LruHashMap<Tuple, [u32; 2]> = LruHashMap::pinned(1 << 15, 0);

/// The sequence number of each client's last SYN that we did not translate, by its address and port.
#[map]
pub static SYNS: LruHashMap<Tuple, u32> = LruHashMap::pinned(1 << 13, 0);
/// When each [direct](crate::direct) connection was last used, by the tuple of the pod's packets.
#[map]
pub static DIRECT: LruHashMap<Tuple, Tick> = LruHashMap::pinned(1 << 15, 0);

/// Established flows. Nothing evicts them: they close, or the agent expires them.
#[map]
pub static FLOWS: HashMap<Tuple, Flow> = HashMap::pinned(SIZED, ON_DEMAND);
/// Flows that are opening or closing.
#[map]
pub static RECENT: LruHashMap<Tuple, Flow> = LruHashMap::pinned(SIZED, 0);
/// The same, beyond their address's allowance. A flood can only churn this table.
#[map]
pub static SURGE: LruHashMap<Tuple, Flow> = LruHashMap::pinned(SIZED, 0);
#[map]
pub static USAGE: Array<Usage> = Array::pinned(SIZED, 0);
/// By an address's counters: the index of its namespace in `NAMESPACE_USAGE`.
#[map]
pub static NAMESPACES: Array<u32> = Array::pinned(SIZED, 0);
#[map]
pub static NAMESPACE_USAGE: Array<Usage> = Array::pinned(SIZED, 0);
/// The sum of `established` over all addresses.
#[map]
pub static ESTABLISHED: Array<u32> = Array::pinned(1, 0);
#[map]
pub static SHORTCUTS: HashMap<Tuple, OffloadedFlow> = HashMap::pinned(SIZED, ON_DEMAND);
/// The keys of those that wait for the agent.
#[map]
pub static UNOPENED: RingBuf = RingBuf::pinned(1 << 18, 0);
/// The ports of a fragmented datagram, by its tuple with the fragment ID in place of them.
#[map]
pub static FRAGMENTS: LruHashMap<Tuple, [Port; 2]> = LruHashMap::pinned(8192, 0);

#[map]
pub static TRAFFIC: PerCpuArray<Traffic> = PerCpuArray::pinned(SIZED, 0);
/// For the addresses past the end of `TRAFFIC`, which is short on a machine with many CPUs.
#[map]
pub static SHARED_TRAFFIC: Array<Traffic> = Array::pinned(SIZED, 0);
/// For the agent alone: a digest of the claim that each address's counts belong to, or 0 if unknown.
#[map]
static COUNTED_FOR: Array<u64> = Array::pinned(SIZED, 0);
#[map]
pub static DROPS: PerCpuArray<u64> = PerCpuArray::pinned(DropReason::SLOTS, 0);

/// Turns a look-up's result into a reference.
#[inline(always)]
pub fn entry<V>(found: Option<*mut V>) -> Option<&'static mut V> {
    // SAFETY: the kernel keeps a map value's memory for this run of the program. Another CPU may
    // write it meanwhile, but any bytes are a valid value, and each use bears a stale one.
    found.map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn get<K, V>(map: &HashMap<K, V>, key: &K) -> Option<&'static V> {
    entry(map.get_ptr_mut(key)).map(|value| &*value)
}

/// Copies an entry of an LRU map, and returns whether there is one. The kernel gives an evicted
/// entry's memory to another key at once, so a pointer into such a map is never written through, and
/// what is read counts only if the key still has that memory afterwards.
#[inline(always)]
pub fn copy_out<K, V: Copy + 'static>(map: &LruHashMap<K, V>, key: &K, copy: &mut V) -> bool {
    const ATTEMPTS: usize = 2;
    let mut found = map.get_ptr_mut(key);
    for _ in 0..ATTEMPTS {
        let Some(value) = entry(found) else { return false };
        *copy = *value;
        // An update replaces the entry too.
        if core::mem::replace(&mut found, map.get_ptr_mut(key)) == found {
            return true;
        }
    }
    false
}

#[inline(always)]
pub fn copied<K, V: Copy + Zeroable + 'static>(map: &LruHashMap<K, V>, key: &K) -> Option<V> {
    let mut copy = V::zeroed();
    copy_out(map, key, &mut copy).then_some(copy)
}

#[inline(always)]
pub fn may_be_an_address(ip: &Ip) -> bool {
    let (word, bit) = prefilter::position(ip);
    SIEVE.get(word).is_some_and(|word| word >> bit & 1 != 0)
}

#[inline(always)]
pub fn address(ip: &Ip) -> Option<&'static AddressEntry> {
    may_be_an_address(ip).then(|| get(&ADDRESSES, ip))?
}

#[inline(always)]
pub fn quick_port(key: &FrontendKey) -> Option<&'static CachedFrontend> {
    let hash = frontend_cache::hash(key);
    let places =
        QUICK_INDEX.get((hash / frontend_cache::CHUNK_ENTRIES) & FRONTEND_CACHE_MASK.load())?;
    let slot = places[(hash % frontend_cache::CHUNK_ENTRIES) as usize];
    QUICK_PORTS.get(slot.into()).filter(|port| slot != 0 && port.key.is_same_port(key))
}

#[inline(always)]
pub fn uplink(index: u32) -> Option<&'static Uplink> {
    let this = THIS_NODE.get(0).filter(|this| this.first_link_index == index && index != 0);
    this.map(|this| &this.first_link).or_else(|| get(&LINKS, &index))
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
pub fn destination(link: u32, ip: &Ip) -> Option<u8> {
    longest_prefix(&DESTINATIONS, &PrefixKey::new(link, ip, 0))
}

#[inline(always)]
pub fn longest_prefix(tree: &LpmTrie<[u32; 6], u8>, key: &PrefixKey) -> Option<u8> {
    // SAFETY: both are a prefix length and six words, and `Key` needs no alignment.
    tree.get(unsafe { &*core::ptr::from_ref(key).cast::<Key<[u32; 6]>>() }).copied()
}
