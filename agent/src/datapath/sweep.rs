//! Expires established flows that ended without a word. The programs remove those that close.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData};
use bytemuck::Zeroable;
use lodestone_ebpf::{Flow, Tick, Tuple, Usage};

use super::{Walk, take_map};

const SHORTEST_PAUSE: Duration = Duration::from_secs(15);
/// Keeps the sweep under 2% of a core, however large the table.
pub const PAUSE_PER_SWEEP: u32 = 50;

pub struct Sweeper {
    flows: HashMap<MapData, Tuple, Flow>,
    usage: Array<MapData, Usage>,
    total: Array<MapData, u32>,
    /// The addresses that had flows at the last sweep, by their counters.
    in_use: BTreeSet<u32>,
}

impl Sweeper {
    pub(super) fn new(programs: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            flows: take_map(programs, "FLOWS")?,
            usage: take_map(programs, "USAGE")?,
            total: take_map(programs, "ESTABLISHED")?,
            in_use: BTreeSet::new(),
        })
    }

    /// Sweeps for ever, and publishes the number of flows.
    pub(crate) fn run(mut self, publish: impl Fn(u32)) {
        loop {
            let start = Instant::now();
            match self.sweep(super::now()) {
                Ok(left) => publish(left),
                Err(error) => tracing::warn!("idle flows stay for now: {error:#}"),
            }
            std::thread::sleep(SHORTEST_PAUSE.max(start.elapsed() * PAUSE_PER_SWEEP));
        }
    }

    /// Returns how many flows are left.
    pub fn sweep(&mut self, now: Tick) -> Result<u32> {
        let mut left: BTreeMap<_, _> = self.in_use.iter().map(|counters| (*counters, 0)).collect();
        let mut walk = Walk::start();
        while let Some(batch) = walk.next_batch(&self.flows)? {
            for (key, flow) in batch {
                // Its own side is read again too, as the batch is a moment old.
                let is_busy =
                    |key| self.flows.get(&key, 0).is_ok_and(|side| !flow.is_idle(side.seen, now));
                let expired =
                    flow.is_idle(flow.seen, now) && !is_busy(flow.to.reversed()) && !is_busy(key);
                if expired {
                    // It may have just closed.
                    let _ = self.flows.remove(&key);
                }
                *left.entry(flow.counters).or_default() += u32::from(!expired && flow.role.opens());
            }
        }

        // A slot is out of range only after the maps have shrunk.
        for (counters, established) in &left {
            let _ = self.usage.set(
                *counters,
                &Usage { established: *established, ..Usage::zeroed() },
                0,
            );
        }
        let total: u32 = left.values().sum();
        let _ = self.total.set(0, &total, 0);
        self.in_use =
            left.into_iter().filter(|(_, flows)| *flows > 0).map(|(slot, _)| slot).collect();
        Ok(total)
    }
}
