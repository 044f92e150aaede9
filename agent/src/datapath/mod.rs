//! Loading the eBPF programs, and adopting the maps that an earlier agent pinned.

mod addresses;
mod counters;
mod fill;
mod frontends;
mod hooks;
mod limits;
mod migration;
mod mirror;
mod namespaces;
mod peers;
mod pod_links;
mod ports;
mod sweep;
mod tables;
mod tc_chain;
mod untyped;
mod walk;

use std::fs;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapInfo, RingBuf};
use aya::programs::{SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader};
use lodestone_ebpf::{LAYOUT_VERSION, Notification, Tick};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

pub use self::counters::Counters;
pub use self::fill::Fill;
pub(crate) use self::hooks::{Displaced, FOREIGN_XDP, Hook, Hooks};
pub use self::limits::Limits;
pub use self::migration::Migration;
use self::namespaces::Namespaces;
pub(crate) use self::sweep::PAUSE_PER_SWEEP;
pub use self::sweep::Sweeper;
pub use self::tables::Tables;
pub use self::untyped::UntypedMap;
pub(crate) use self::walk::{Walk, entries};

const MAPS_PREFIX: &str = "maps-v";
const QUEUED_NOTES: usize = 1024;

pub const XDP_INGRESS: &str = "xdp_ingress";
pub const TC_INGRESS: &str = "tc_ingress";
pub const TC_EGRESS: &str = "tc_egress";
pub const TC_FROM_POD: &str = "tc_from_pod";
pub const TC_TO_POD: &str = "tc_to_pod";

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
        // A flooded address then takes a sixteenth of the table each second.
        let allowance = limits.evictable_entries() / 32;
        loader.override_global("ALLOWANCE", &allowance, true);
        loader.override_global("MAX_FLOWS", &limits.max_flows, true);
        let quick_mask = limits.quick_index_pieces() - 1;
        loader.override_global("FRONTEND_CACHE_MASK", &quick_mask, true);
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
            tables: Tables::adopt(
                &mut programs,
                Counters::open(&maps)?,
                Namespaces::new(namespaces()?),
            )?,
            sweeper: Sweeper::new(&mut programs, namespaces()?)?,
            migration,
            programs,
        })
    }

    /// Has the kernel verify the programs.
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

/// What the programs notice.
pub fn notifications(programs: &mut Ebpf) -> Result<mpsc::Receiver<Notification>> {
    let (sender, receiver) = mpsc::channel(QUEUED_NOTES);
    when_readable(take_map::<RingBuf<_>>(programs, "NOTES")?, move |ring| {
        while let Some(item) = ring.next() {
            // The programs say it again if it lasts.
            let _ = bytemuck::try_pod_read_unaligned(&item).map(|note| sender.try_send(note));
        }
    })?;
    Ok(receiver)
}

fn when_readable<R: AsRawFd + Send + Sync + 'static>(
    ring: R,
    mut drain: impl FnMut(&mut R) + Send + 'static,
) -> Result<()> {
    // SAFETY: a ring buffer owns its descriptor, and never changes it.
    let registered = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) };
    let mut ring = registered.map_err(std::io::Error::from)?;
    tokio::spawn(async move {
        while let Ok(mut ready) = ring.readable_mut().await {
            drain(ready.get_inner_mut());
            ready.clear_ready();
        }
    });
    Ok(())
}

pub fn maps_dir(pin_dir: &Path) -> PathBuf {
    pin_dir.join(format!("{MAPS_PREFIX}{LAYOUT_VERSION}"))
}

/// Unpins everything. The kernel then detaches the programs and frees the maps.
pub fn remove(pin_dir: &Path) -> Result<()> {
    hooks::detach_filters(pin_dir)?;
    crate::files::remove(pin_dir)
}

fn possible_cpus() -> Result<usize> {
    Ok(aya::util::nr_cpus().map_err(|(_, error)| error)?.get() as usize)
}

/// The programs' clock.
pub fn now() -> Tick {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    Tick::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

pub fn xdp(programs: &mut Ebpf) -> Result<&mut Xdp> {
    Ok(programs.program_mut(XDP_INGRESS).context(XDP_INGRESS)?.try_into()?)
}

pub fn classifier<'a>(
    programs: &'a mut Ebpf,
    name: &'static str,
) -> Result<&'a mut SchedClassifier> {
    Ok(programs.program_mut(name).context(name)?.try_into()?)
}

pub(crate) fn take_map<M>(programs: &mut Ebpf, name: &'static str) -> Result<M>
where
    M: TryFrom<Map, Error = aya::maps::MapError>,
{
    let map = match programs.take_map(name).context(name)? {
        // To user space it is a hash map whose keys start with a prefix length.
        Map::LpmTrie(tree) => Map::HashMap(tree),
        map => map,
    };
    map.try_into().with_context(|| format!("pinned map {name}"))
}
