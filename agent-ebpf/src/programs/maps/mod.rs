//! The pinned maps, which outlive the agent.
//!
//! A map is pinned under its name, which is part of the stored format. Where `name` is given, that is
//! the pinned one. The agent sets each size that is given as `SIZED`.

mod access;
mod lookup;

use aya_ebpf::bindings::BPF_F_NO_PREALLOC as ON_DEMAND;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, RingBuf};
use lodestone_ebpf::{
    AddressEntry, Affinity, BfdSession, Blocks, CachedFrontend, ChainPage, DropReason, Endpoint,
    Flow, Frontend, FrontendKey, Ip, MAX_NODES, MAX_POD_LINKS, Mac, OffloadedFlow, Peer, PodLink,
    Port, ThisNode, Tick, Traffic, Tuple, Uplink, Usage, frontend_cache, prefilter,
};

pub use self::access::{borrow_mut, copied, copy_out, get, longest_prefix};
pub use self::lookup::{
    address, cached_frontend, destination, is_in_an_aggregate, is_internal, local_pod,
    may_be_an_address, public, this_node, uplink,
};

const SIZED: u32 = 1;

#[map]
static ADDRESSES: HashMap<Ip, AddressEntry> = HashMap::pinned(SIZED, ON_DEMAND);
#[map(name = "SIEVE")]
static PREFILTER: Array<u64> = Array::pinned(prefilter::WORDS, 0);
#[map]
static LINKS: HashMap<u32, Uplink> = HashMap::pinned(1024, ON_DEMAND);
/// The bond that each link is a member of, or 0. TC serves a member whose index is too high.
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
#[map(name = "NOTES")]
pub static NOTIFICATIONS: RingBuf = RingBuf::pinned(1 << 16, 0);
/// For each rate limit: the current tick, and how often the limited thing has happened in it.
#[map]
pub static BUDGETS: PerCpuArray<[u32; 2]> = PerCpuArray::pinned(DropReason::SLOTS, 0);

#[map]
pub static FRONTENDS: HashMap<FrontendKey, Frontend> = HashMap::pinned(SIZED, ON_DEMAND);
#[map(name = "QUICK_INDEX")]
static FRONTEND_CACHE_INDEX: Array<frontend_cache::IndexChunk> = Array::pinned(SIZED, 0);
#[map(name = "QUICK_PORTS")]
static FRONTEND_CACHE: Array<CachedFrontend> = Array::pinned(SIZED, 0);
#[map(name = "SEARCH")]
pub static DAISY_CHAINS: HashMap<FrontendKey, ChainPage> = HashMap::pinned(SIZED, ON_DEMAND);
/// This node's ready endpoints, numbered from 0 for each port. A port with none keeps the last one.
#[map]
pub static READY: HashMap<FrontendKey, Endpoint> = HashMap::pinned(SIZED, ON_DEMAND);
/// This node's endpoints, by [`Tuple::listing`], and whether each is ready.
#[map]
pub static LISTED: HashMap<Tuple, u8> = HashMap::pinned(SIZED, ON_DEMAND);

#[map]
pub static SOURCES: LpmTrie<[u32; 6], u8> = LpmTrie::pinned(SIZED, 0);
/// Keyed by the client's tuple, with no source port.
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
/// When each [direct](crate::snat::direct) connection was last used, by the tuple of the pod's packets.
#[map]
pub static DIRECT: LruHashMap<Tuple, Tick> = LruHashMap::pinned(1 << 15, 0);

/// Established flows. Nothing evicts them: they close, or the agent expires them.
#[map]
pub static FLOWS: HashMap<Tuple, Flow> = HashMap::pinned(SIZED, ON_DEMAND);
/// Flows that are opening or closing.
#[map(name = "RECENT")]
pub static UNCONFIRMED_FLOWS: LruHashMap<Tuple, Flow> = LruHashMap::pinned(SIZED, 0);
/// Unconfirmed flows beyond their address's allowance, so that a flood churns only this table.
#[map(name = "SURGE")]
pub static OVERFLOW_FLOWS: LruHashMap<Tuple, Flow> = LruHashMap::pinned(SIZED, 0);
#[map]
pub static USAGE: Array<Usage> = Array::pinned(SIZED, 0);
/// The index in `NAMESPACE_USAGE` of each address's namespace, by the address's counters.
#[map]
pub static NAMESPACES: Array<u32> = Array::pinned(SIZED, 0);
#[map]
pub static NAMESPACE_USAGE: Array<Usage> = Array::pinned(SIZED, 0);
/// The sum of `established` over all addresses.
#[map]
pub static ESTABLISHED: Array<u32> = Array::pinned(1, 0);
#[map(name = "SHORTCUTS")]
pub static OFFLOADS: HashMap<Tuple, OffloadedFlow> = HashMap::pinned(SIZED, ON_DEMAND);
/// The keys of the offloaded TCP flows that wait for the agent to prepare conntrack.
#[map(name = "UNOPENED")]
pub static OFFLOAD_REQUESTS: RingBuf = RingBuf::pinned(1 << 18, 0);
/// The ports of a fragmented datagram, by its tuple with the fragment ID in place of them.
#[map]
pub static FRAGMENTS: LruHashMap<Tuple, [Port; 2]> = LruHashMap::pinned(8192, 0);

#[map]
pub static TRAFFIC: PerCpuArray<Traffic> = PerCpuArray::pinned(SIZED, 0);
/// Counters for the addresses past the end of `TRAFFIC`, which is short on a machine with many CPUs.
#[map]
pub static SHARED_TRAFFIC: Array<Traffic> = Array::pinned(SIZED, 0);
/// A digest of the claim that each address's counts belong to, or 0. Only the agent reads it.
#[map]
static COUNTED_FOR: Array<u64> = Array::pinned(SIZED, 0);
#[map]
pub static DROPS: PerCpuArray<u64> = PerCpuArray::pinned(DropReason::SLOTS, 0);
