//! Reading and writing the maps' values.
//!
//! The kernel keeps a value's memory until the program has finished its run. The agent or another
//! CPU may write the value meanwhile, as is usual in eBPF. So any bytes must be a valid value, and
//! every reader must tolerate a stale one.

use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{HashMap, LpmTrie, LruHashMap};
use bytemuck::Pod;
use lodestone_ebpf::PrefixKey;

/// Turns the result of a look-up into a reference.
///
/// # Safety
/// `found` must come from a map's `get_ptr_mut`. While the result is in use, this run of the program
/// must use no other reference to that value.
#[inline(always)]
pub unsafe fn borrow_mut<'a, V>(found: Option<*mut V>) -> Option<&'a mut V> {
    // SAFETY: the kernel keeps the memory, and the caller vouches that nothing else refers to it.
    found.map(|value| unsafe { &mut *value })
}

/// Reads a value of a map that only the agent writes.
#[inline(always)]
pub fn get<'a, K, V: Pod>(map: &'a HashMap<K, V>, key: &K) -> Option<&'a V> {
    // SAFETY: the kernel keeps the memory, and any bytes are a valid value.
    map.get_ptr(key).map(|value| unsafe { &*value })
}

/// Copies a value of an LRU map, and returns whether there is one.
///
/// The kernel gives an evicted entry's memory to another key at once. So the programs never write
/// through a pointer into such a map, and a copy counts only if its key still has that memory.
#[inline(always)]
pub fn copy_out<K, V: Pod>(map: &LruHashMap<K, V>, key: &K, copy: &mut V) -> bool {
    const ATTEMPTS: usize = 2;
    let mut found = map.get_ptr(key);
    for _ in 0..ATTEMPTS {
        let Some(value) = found else { return false };
        // SAFETY: the kernel keeps the memory, and any bytes are a valid value.
        *copy = unsafe { *value };
        // An update moves the entry too, so one failed attempt does not mean that it has gone.
        if core::mem::replace(&mut found, map.get_ptr(key)) == found {
            return true;
        }
    }
    false
}

#[inline(always)]
pub fn copied<K, V: Pod>(map: &LruHashMap<K, V>, key: &K) -> Option<V> {
    let mut copy = V::zeroed();
    copy_out(map, key, &mut copy).then_some(copy)
}

#[inline(always)]
pub fn longest_prefix(trie: &LpmTrie<[u32; 6], u8>, key: &PrefixKey) -> Option<u8> {
    // SAFETY: both are a prefix length and six words, and `Key` needs no alignment.
    trie.get(unsafe { &*core::ptr::from_ref(key).cast::<Key<[u32; 6]>>() }).copied()
}
