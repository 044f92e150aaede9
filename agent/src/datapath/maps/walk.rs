//! Iterating over a hash map while the programs are changing it.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, IterableMap, Map, MapData};
use bytemuck::Zeroable;

const LOOK_UP_BATCH: i32 = 24;
const BATCH: usize = 1024;

pub trait Part: aya::Pod + Zeroable {}
impl<T: aya::Pod + Zeroable> Part for T {}

/// Iterates by hash bucket, and so sees each lasting entry exactly once. aya iterates by key, which
/// takes two system calls per entry and restarts whenever the current key is removed.
pub struct Walk {
    next_bucket: Option<u32>,
}

/// `bpf_attr`, as the batch commands have it.
#[repr(C)]
struct Batch<K, V> {
    from: *const u32,
    next: *mut u32,
    keys: *mut K,
    values: *mut V,
    count: u32,
    map: i32,
}

impl Walk {
    pub fn start() -> Self {
        Self { next_bucket: Some(0) }
    }

    pub fn next_batch<K: Part, V: Part>(
        &mut self,
        map: &HashMap<MapData, K, V>,
    ) -> Result<Option<impl Iterator<Item = (K, V)> + use<K, V>>> {
        let Some(from) = self.next_bucket.take() else { return Ok(None) };
        let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
        let mut next = 0;
        let mut batch = Batch {
            from: &from,
            next: &mut next,
            keys: keys.as_mut_ptr(),
            values: values.as_mut_ptr(),
            count: BATCH as u32,
            map: map.map().fd().as_fd().as_raw_fd(),
        };
        let size = size_of_val(&batch);
        // SAFETY: aya has checked the sizes of `K` and `V`, and each buffer holds `count` of them.
        if unsafe { libc::syscall(libc::SYS_bpf, LOOK_UP_BATCH, &mut batch, size) } == 0 {
            self.next_bucket = Some(next);
        } else {
            let error = io::Error::last_os_error();
            let is_last = error.kind() == io::ErrorKind::NotFound;
            ensure!(is_last, "cannot read a map: {error}");
        }
        Ok(Some(keys.into_iter().zip(values).take(batch.count as usize)))
    }
}

/// Reads every entry of a pinned hash map.
pub fn entries<K: Part, V: Part>(maps: &Path, name: &'static str) -> Result<Vec<(K, V)>> {
    let pinned = MapData::from_pin(maps.join(name))
        .with_context(|| format!("cannot open the map {name}"))?;
    let (map, mut walk, mut all) = (Map::HashMap(pinned).try_into()?, Walk::start(), Vec::new());
    while let Some(batch) = walk.next_batch(&map)? {
        all.extend(batch);
    }
    Ok(all)
}
