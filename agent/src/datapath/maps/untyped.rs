//! A pinned map of any kind, as bytes. aya reaches only maps whose types are known when compiling.

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::ptr;

use anyhow::{Context, Result};
use aya::maps::{MapData, MapInfo, MapType};

const LOOK_UP: i32 = 1;
const UPDATE: i32 = 2;
const DELETE: i32 = 3;
const NEXT_KEY: i32 = 4;
const ANY: u64 = 0;
const IF_ABSENT: u64 = 1;

/// The values of one key: one per CPU in a per-CPU map, and otherwise just one.
pub type Values = Vec<Vec<u8>>;

pub struct UntypedMap {
    map: MapData,
    pub info: MapInfo,
    pub kind: MapType,
    copies: usize,
}

impl UntypedMap {
    pub fn open(pin: &Path) -> Result<Self> {
        let map = MapData::from_pin(pin).with_context(|| pin.display().to_string())?;
        let info = map.info()?;
        let kind = info.map_type()?;
        let cpus = super::possible_cpus()?;
        let is_per_cpu =
            matches!(kind, MapType::PerCpuArray | MapType::PerCpuHash | MapType::LruPerCpuHash);
        Ok(Self { map, info, kind, copies: if is_per_cpu { cpus } else { 1 } })
    }

    pub fn is_an_array(&self) -> bool {
        matches!(self.kind, MapType::Array | MapType::PerCpuArray)
    }

    /// The kernel restarts an iteration whose current key is removed, so the number of keys is
    /// capped.
    pub fn keys(&self) -> impl Iterator<Item = Vec<u8>> {
        let after = |key: *const u8| {
            let mut next = vec![0; self.info.key_size() as usize];
            // SAFETY: `key` is null or one of this map's keys, and `next` has their size.
            unsafe { self.call(NEXT_KEY, key, next.as_mut_ptr(), 0) }.then_some(next)
        };
        std::iter::successors(after(ptr::null()), move |key| after(key.as_ptr()))
            .take(2 * self.info.max_entries() as usize)
    }

    pub fn get(&self, key: &[u8]) -> Option<Values> {
        let mut buffer = vec![0; self.stride() * self.copies];
        // SAFETY: the key's size is checked, and the buffer holds each copy of the value.
        let found =
            self.fits(key) && unsafe { self.call(LOOK_UP, key.as_ptr(), buffer.as_mut_ptr(), 0) };
        let value = |padded: &[u8]| padded[..self.info.value_size() as usize].to_vec();
        found.then(|| buffer.chunks(self.stride()).map(value).collect())
    }

    /// Truncates or zero-pads each value to the map's size. An existing entry is kept, except in an
    /// array.
    pub fn add(&self, key: &[u8], mut values: Values) -> bool {
        values.resize(self.copies, Vec::new());
        values.iter_mut().for_each(|value| value.resize(self.stride(), 0));
        let (mut buffer, flags) =
            (values.concat(), if self.is_an_array() { ANY } else { IF_ABSENT });
        // SAFETY: the key's size is checked, and the buffer holds each copy of the value.
        self.fits(key) && unsafe { self.call(UPDATE, key.as_ptr(), buffer.as_mut_ptr(), flags) }
    }

    pub fn remove(&self, key: &[u8]) -> bool {
        // SAFETY: the key's size is checked, and the command takes no value.
        self.fits(key) && unsafe { self.call(DELETE, key.as_ptr(), ptr::null_mut(), 0) }
    }

    fn fits(&self, key: &[u8]) -> bool {
        key.len() == self.info.key_size() as usize
    }

    fn stride(&self) -> usize {
        (self.info.value_size() as usize).next_multiple_of(8)
    }

    /// # Safety
    /// The buffers must have the sizes that `command` expects of this map.
    unsafe fn call(&self, command: i32, key: *const u8, other: *mut u8, flags: u64) -> bool {
        let attributes =
            [self.map.fd().as_fd().as_raw_fd() as u64, key as u64, other as u64, flags];
        // SAFETY: that is the layout of `bpf_attr` for these commands.
        unsafe { libc::syscall(libc::SYS_bpf, command, &attributes, size_of_val(&attributes)) == 0 }
    }
}
