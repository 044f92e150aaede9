//! The address prefilter: a Bloom filter with one hash over the keys of `ADDRESSES`. It spares most
//! packets that are not ours the look-up there.

use crate::{Ip, mix};

pub const WORDS: u32 = 4096;

/// The index of the address's word, and of its bit in that word.
#[inline(always)]
pub const fn position(ip: &Ip) -> (u32, u32) {
    let hash = (mix(ip.0[0], ip.0[1].swap_bytes()) >> 40) as u32;
    (hash / u64::BITS % WORDS, hash % u64::BITS)
}
