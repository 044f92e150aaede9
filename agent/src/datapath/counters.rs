//! Reading and resetting the programs' traffic and drop counters.

use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData, PerCpuArray, PerCpuValues};
use lodestone_ebpf::{DropReason, Traffic};

use super::maps::possible_cpus;
use crate::plan::digest;

pub struct Counters {
    traffic: PerCpuArray<MapData, Traffic>,
    shared: Array<MapData, Traffic>,
    claims: Array<MapData, u64>,
    drops: PerCpuArray<MapData, u64>,
}

impl Counters {
    pub(crate) fn open(maps: &Path) -> Result<Self> {
        let open = |name| MapData::from_pin(maps.join(name)).context(name);
        Ok(Self {
            traffic: Map::PerCpuArray(open("TRAFFIC")?).try_into()?,
            shared: Map::Array(open("SHARED_TRAFFIC")?).try_into()?,
            claims: Map::Array(open("COUNTED_FOR")?).try_into()?,
            drops: Map::PerCpuArray(open("DROPS")?).try_into()?,
        })
    }

    /// How many addresses can have counters.
    pub(super) fn room(&self) -> u32 {
        self.shared.len()
    }

    pub fn traffic(&self, slot: u32) -> Result<Traffic> {
        const FIELDS: usize = size_of::<Traffic>() / size_of::<u64>();
        let mut sums: [u64; FIELDS] = bytemuck::cast(self.shared.get(&slot, 0)?);
        let own = (slot < self.traffic.len()).then(|| self.traffic.get(&slot, 0)).transpose()?;
        for cpu in own.iter().flat_map(|cpus| cpus.iter()) {
            let counts: [u64; FIELDS] = bytemuck::cast(*cpu);
            sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
        }
        Ok(bytemuck::cast(sums))
    }

    /// Resets the slot if its claim has changed, so that no tenant sees another's traffic. The
    /// claim's digest is kept in a map, as the change may happen while no agent runs.
    pub(super) fn count_for(&mut self, claim: &str, slot: u32, is_new: bool) -> Result<()> {
        let (before, now) = (self.claims.get(&slot, 0)?, digest(claim));
        if is_new || ![0, now].contains(&before) {
            self.reset(slot)?;
        }
        Ok(if before == now { Ok(()) } else { self.claims.set(slot, &now, 0) }?)
    }

    fn reset(&mut self, slot: u32) -> Result<()> {
        if slot < self.traffic.len() {
            let zeros = vec![Traffic::default(); possible_cpus()?];
            self.traffic.set(slot, PerCpuValues::try_from(zeros)?, 0)?;
        }
        Ok(self.shared.set(slot, &Traffic::default(), 0)?)
    }

    pub fn drops(&self, reason: DropReason) -> Result<u64> {
        Ok(self.drops.get(&(reason as u32), 0)?.iter().sum())
    }
}
