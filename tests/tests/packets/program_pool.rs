//! A pool of loaded programs, which tests reuse with emptied maps. Verifying the programs takes a
//! second, and half a minute under emulation.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};

use aya::Ebpf;
use lodestone_agent::datapath::{self, Datapath, Limits, UntypedMap};
use lodestone_tests::private_bpffs;

static BPFFS: LazyLock<OwnedFd> = LazyLock::new(|| private_bpffs().unwrap());
static IDLE: Mutex<Vec<Loaded>> = Mutex::new(Vec::new());

struct Loaded {
    pins: PathBuf,
    limits: Limits,
    programs: Ebpf,
}

impl Loaded {
    fn new(pins: PathBuf, limits: Limits) -> Self {
        let mut datapath = Datapath::open(&pins, limits, false).unwrap();
        datapath.load().unwrap();
        datapath.migration.finish().unwrap();
        Self { pins, limits, programs: datapath.programs }
    }
}

pub struct Programs(Option<Loaded>);

impl Programs {
    pub fn with_empty_maps(limits: Limits) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let idle = IDLE.lock().unwrap().extract_if(.., |idle| idle.limits == limits).next();
        let Some(idle) = idle else {
            let pins = format!(
                "/proc/self/fd/{}/{}",
                BPFFS.as_raw_fd(),
                COUNT.fetch_add(1, Ordering::Relaxed)
            );
            return Self(Some(Loaded::new(pins.into(), limits)));
        };
        for pin in fs::read_dir(datapath::maps_dir(&idle.pins)).unwrap() {
            empty(&UntypedMap::open(&pin.unwrap().path()).unwrap());
        }
        Self(Some(idle))
    }

    pub fn resized(mut self, limits: Limits) -> Self {
        let other = self.0.take_if(|loaded| loaded.limits != limits);
        other.map_or(self, |other| Self(Some(Loaded::new(other.pins, limits))))
    }

    pub fn maps_dir(&self) -> PathBuf {
        datapath::maps_dir(&self.0.as_ref().unwrap().pins)
    }

    /// Opens the pinned maps, as a starting agent would.
    pub fn open_maps(&self) -> Datapath {
        let Loaded { pins, limits, .. } = self.0.as_ref().unwrap();
        Datapath::open(pins, *limits, false).unwrap()
    }
}

impl Deref for Programs {
    type Target = Ebpf;

    fn deref(&self) -> &Ebpf {
        &self.0.as_ref().unwrap().programs
    }
}

impl DerefMut for Programs {
    fn deref_mut(&mut self) -> &mut Ebpf {
        &mut self.0.as_mut().unwrap().programs
    }
}

impl Drop for Programs {
    fn drop(&mut self) {
        IDLE.lock().unwrap().extend(self.0.take());
    }
}

/// Each kernel's verifier counts in its own way, and gives up at a million.
#[test]
fn the_verifier_has_room_to_spare_even_with_the_debug_log() {
    let pins = PathBuf::from(format!("/proc/self/fd/{}/debug", BPFFS.as_raw_fd()));
    let mut datapath = Datapath::open(&pins, crate::rig::LIMITS, true).unwrap();
    // The verdict is at the end of a long log.
    let refusal = datapath.load().err().map(|error| format!("{error:#}")).unwrap_or_default();
    assert!(refusal.is_empty(), "{}", &refusal[refusal.len().saturating_sub(2000)..]);
    for (name, program) in datapath.programs.programs() {
        let steps = program.info().unwrap().verified_instruction_count().unwrap();
        println!("{name}: {steps}");
        assert!(steps < 600_000, "{name} takes {steps} steps");
    }
}

fn empty(map: &UntypedMap) {
    if map.is_an_array() {
        // Tests use only the first few entries.
        map.keys().take(64).for_each(|key| assert!(map.add(&key, Vec::new())));
    } else {
        map.keys().collect::<Vec<_>>().iter().for_each(|key| assert!(map.remove(key)));
    }
}
