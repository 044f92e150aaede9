//! Expires established flows that have gone idle. The programs remove those that close properly.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use bytemuck::Zeroable;
use lodestone_ebpf::{Flow, Tick, Tuple, Usage};

use super::clock;
use super::maps::{Walk, take_map};

const SHORTEST_PAUSE: Duration = Duration::from_secs(15);
/// A sweep is followed by a pause this many times as long, which keeps it under 2% of a core.
pub const PAUSE_PER_SWEEP: u32 = 50;

pub struct Sweeper {
    flows: HashMap<MapData, Tuple, Flow>,
    namespaces: Array<MapData, u32>,
    of_addresses: Counts,
    of_namespaces: Counts,
    total: Array<MapData, u32>,
}

/// The counts of established flows that the programs keep.
struct Counts {
    usage: Array<MapData, Usage>,
    /// The slots that had flows at the last sweep.
    in_use: BTreeSet<u32>,
}

impl Counts {
    fn new(programs: &mut Ebpf, name: &'static str) -> Result<Self> {
        let usage: Array<_, Usage> = take_map(programs, name)?;
        let slots = (0..).zip(usage.iter().flatten());
        let in_use =
            slots.filter(|(_, usage)| usage.established > 0).map(|(slot, _)| slot).collect();
        Ok(Self { usage, in_use })
    }

    fn correct(&mut self, counts: &BTreeMap<u32, u32>) {
        for slot in self.in_use.iter().chain(counts.keys()) {
            let established = counts.get(slot).copied().unwrap_or(0);
            // A slot is out of range only after the maps have shrunk.
            let _ = self.usage.set(*slot, &Usage { established, ..Usage::zeroed() }, 0);
        }
        self.in_use =
            counts.iter().filter(|(_, flows)| **flows > 0).map(|(slot, _)| *slot).collect();
    }
}

impl Sweeper {
    pub(super) fn new(programs: &mut Ebpf, namespaces: Array<MapData, u32>) -> Result<Self> {
        Ok(Self {
            flows: take_map(programs, "FLOWS")?,
            namespaces,
            of_addresses: Counts::new(programs, "USAGE")?,
            of_namespaces: Counts::new(programs, "NAMESPACE_USAGE")?,
            total: take_map(programs, "ESTABLISHED")?,
        })
    }

    /// Sweeps for ever, and publishes the number of flows.
    pub(crate) fn run(mut self, publish: impl Fn(u32)) {
        loop {
            let start = Instant::now();
            match self.sweep(clock::now()) {
                Ok(left) => publish(left),
                Err(error) => tracing::warn!("idle flows stay for now: {error:#}"),
            }
            std::thread::sleep(SHORTEST_PAUSE.max(start.elapsed() * PAUSE_PER_SWEEP));
        }
    }

    /// Returns how many flows are left.
    pub fn sweep(&mut self, now: Tick) -> Result<u32> {
        let mut left = BTreeMap::<u32, u32>::new();
        let mut walk = Walk::start();
        while let Some(batch) = walk.next_batch(&self.flows)? {
            for (key, flow) in batch {
                // Both directions are read afresh, as a packet may have come since the batch was
                // read.
                let is_busy =
                    |key| self.flows.get(&key, 0).is_ok_and(|side| !flow.is_idle(side.seen, now));
                let expired =
                    flow.is_idle(flow.seen, now) && !is_busy(flow.to.reversed()) && !is_busy(key);
                if expired {
                    // The programs may have just removed the flow themselves.
                    let _ = self.flows.remove(&key);
                }
                *left.entry(flow.counters).or_default() +=
                    u32::from(!expired && flow.role.is_original());
            }
        }

        let mut by_namespace = BTreeMap::new();
        for (counters, flows) in &left {
            *by_namespace.entry(self.namespaces.get(counters, 0).unwrap_or(0)).or_default() +=
                flows;
        }
        self.of_addresses.correct(&left);
        self.of_namespaces.correct(&by_namespace);
        let total: u32 = left.values().sum();
        let _ = self.total.set(0, &total, 0);
        Ok(total)
    }
}
