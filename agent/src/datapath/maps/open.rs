//! Finding the maps: in the BPF file system, and in the loaded object.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::Map;
use lodestone_ebpf::LAYOUT_VERSION;

pub const MAPS_PREFIX: &str = "maps-v";

pub fn maps_dir(pin_dir: &Path) -> PathBuf {
    pin_dir.join(format!("{MAPS_PREFIX}{LAYOUT_VERSION}"))
}

pub fn take_map<M>(programs: &mut Ebpf, name: &'static str) -> Result<M>
where
    M: TryFrom<Map, Error = aya::maps::MapError>,
{
    let map = match programs.take_map(name).context(name)? {
        // To user space, a trie is a hash map whose keys start with a prefix length.
        Map::LpmTrie(tree) => Map::HashMap(tree),
        map => map,
    };
    map.try_into().with_context(|| format!("pinned map {name}"))
}

/// How many values each entry of a per-CPU map has.
pub fn possible_cpus() -> Result<usize> {
    Ok(aya::util::nr_cpus().map_err(|(_, error)| error)?.get() as usize)
}
