//! The agent's side of the eBPF datapath: loading the programs, and owning their maps and hooks.
//!
//! - `hooks` attaches the programs to links.
//! - `tables` writes plans to the maps.
//! - `counters`, `sweep` and `rings` read what the programs write.
//! - `maps` has what those share: names, sizes, migration and generic access.

mod clock;
mod counters;
mod hooks;
mod maps;
mod programs;
mod rings;
mod sweep;
mod tables;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapInfo};
use aya::{Ebpf, EbpfLoader};

pub use self::clock::now;
pub use self::counters::Counters;
pub(crate) use self::hooks::{AttachedHook, Displaced, Hooks, NoXdp};
use self::maps::possible_cpus;
pub use self::maps::{Fill, Limits, Migration, UntypedMap, maps_dir};
pub(crate) use self::maps::{Walk, entries, names, take_map};
pub use self::programs::{
    TC_EGRESS, TC_FROM_POD, TC_INGRESS, TC_TO_POD, XDP_INGRESS, classifier, xdp,
};
pub use self::rings::notifications;
use self::rings::when_readable;
pub(crate) use self::sweep::PAUSE_PER_SWEEP;
pub use self::sweep::Sweeper;
pub(crate) use self::tables::Steps;
pub use self::tables::Tables;

pub struct Datapath {
    pub programs: Ebpf,
    pub tables: Tables,
    pub counters: Counters,
    pub sweeper: Sweeper,
    pub migration: Migration,
}

impl Datapath {
    /// Creates the maps, or adopts those that are pinned.
    pub fn open(pin_dir: &Path, limits: Limits, debug_log: bool) -> Result<Self> {
        let maps = maps_dir(pin_dir);
        fs::create_dir_all(&maps).with_context(|| {
            format!("cannot create {}; is a BPF file system mounted there?", maps.display())
        })?;
        let log_level = if debug_log { aya_log::Level::Debug as u8 } else { 0 };
        let mut loader = EbpfLoader::new();
        loader.default_map_pin_directory(&maps);
        loader.override_global(aya_log::LEVEL, &log_level, true);
        // Each flow is two entries, so a flooded address takes a sixteenth of the table per second.
        let allowance = limits.evictable_entries() / 32;
        loader.override_global("ALLOWANCE", &allowance, true);
        loader.override_global("MAX_FLOWS", &limits.max_flows, true);
        let cache_mask = limits.frontend_cache_chunks() - 1;
        loader.override_global("FRONTEND_CACHE_MASK", &cache_mask, true);
        let counting = MapInfo::from_pin(maps.join("TRAFFIC")).map_or(0, |map| map.max_entries());
        let sizes = limits.map_sizes(possible_cpus()?, counting);
        let migration = Migration::begin(pin_dir, &sizes)?;
        for (name, size) in sizes {
            loader.map_max_entries(name, size);
        }
        let mut programs = loader
            .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/datapath.o")))
            .with_context(|| {
                format!("cannot create maps in {}; that takes CAP_BPF and bpffs", maps.display())
            })?;

        migration.copy()?;
        let namespaces = || -> Result<_> {
            Ok(Map::Array(MapData::from_pin(maps.join("NAMESPACES"))?).try_into()?)
        };
        Ok(Self {
            counters: Counters::open(&maps)?,
            tables: Tables::adopt(&mut programs, Counters::open(&maps)?, namespaces()?)?,
            sweeper: Sweeper::new(&mut programs, namespaces()?)?,
            migration,
            programs,
        })
    }

    /// Loads the programs into the kernel, which verifies them.
    pub fn load(&mut self) -> Result<()> {
        let refused = |name| format!("the kernel refused {name}");
        xdp(&mut self.programs)?.load().with_context(|| refused(XDP_INGRESS))?;
        for name in [TC_INGRESS, TC_EGRESS, TC_FROM_POD, TC_TO_POD] {
            classifier(&mut self.programs, name)?.load().with_context(|| refused(name))?;
        }
        Ok(())
    }

    /// Passes the programs' log to `tracing`.
    pub(crate) fn forward_log(&mut self) -> Result<()> {
        when_readable(aya_log::EbpfLogger::init(&mut self.programs)?, aya_log::EbpfLogger::flush)
    }
}

/// Unpins everything. The kernel then detaches the programs and frees the maps.
pub fn remove(pin_dir: &Path) -> Result<()> {
    hooks::detach_filters(pin_dir)?;
    crate::util::files::remove(pin_dir)
}
