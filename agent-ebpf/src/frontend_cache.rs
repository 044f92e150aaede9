//! The frontend cache: a copy of each port's first page of buckets, in two arrays.
//!
//! The hash maps take two look-ups and about six dependent reads for a packet. With thousands of
//! Services, each read misses the CPU's cache. The arrays take two reads. They need not be complete,
//! as a port that is not in them is looked up in the hash maps.

use bytemuck::{Pod, Zeroable};

use crate::{Frontend, FrontendKey, mix};

/// Only addresses in [`PORTS`](crate::AddressMode::PORTS) mode with no external endpoint are cached.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct CachedFrontend {
    pub key: FrontendKey,
    /// The address's [`counters`](crate::PublicAddress::counters).
    pub counters: u32,
    pub frontend: Frontend,
}

/// One value of the index map. Each entry is the slot of a [`CachedFrontend`], or 0.
pub type IndexChunk = [u16; CHUNK_ENTRIES as usize];
pub const CHUNK_ENTRIES: u32 = 32;

/// The number of chunks is a power of two, so the hash's low bits choose a chunk and an entry.
#[inline(always)]
pub const fn hash(key: &FrontendKey) -> u32 {
    let port = (key.protocol.0 as u64) << 16 | key.port.0 as u64;
    (mix(mix(key.ip.0[0], key.ip.0[1].swap_bytes()), port) >> 40) as u32
}
