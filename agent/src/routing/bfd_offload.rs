//! BFD offload: the pinned map of the sessions whose packets the eBPF programs answer.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};
use lodestone_bgp::bfd::ControlPacket;
use lodestone_ebpf::{BfdSession, Port};
use rustix::time::{ClockId, clock_gettime};

use super::sockets::SessionEnds;
use crate::util::lock;

pub struct BfdOffload {
    /// The sessions, by our discriminator.
    map: Mutex<HashMap<MapData, u32, BfdSession>>,
    /// The sessions that an earlier agent left, until a peer resumes them.
    inherited: Mutex<BTreeMap<u32, BfdSession>>,
}

/// A session that is up.
pub struct OffloadedSession {
    pub source_port: u16,
    pub ours: ControlPacket,
    pub theirs: ControlPacket,
    pub heard_at: Instant,
}

impl BfdOffload {
    pub fn open(pin_dir: &Path) -> Result<Self> {
        let pinned = MapData::from_pin(crate::datapath::maps_dir(pin_dir).join("BFD"))?;
        let map: HashMap<_, u32, BfdSession> = Map::HashMap(pinned).try_into()?;
        let inherited = map.iter().collect::<Result<_, _>>()?;
        Ok(Self { map: Mutex::new(map), inherited: Mutex::new(inherited) })
    }

    pub(super) fn inherit(&self, ends: &SessionEnds) -> Option<OffloadedSession> {
        let is_between = |_: &u32, session: &mut BfdSession| {
            (session.local.into(), session.remote.into(), Some(session.link))
                == (ends.local, ends.remote, ends.link)
        };
        let (discriminator, _) = lock(&self.inherited).extract_if(.., is_between).next()?;
        self.get(discriminator)
    }

    pub(super) fn drop_inherited(&self) {
        std::mem::take(&mut *lock(&self.inherited)).into_keys().for_each(|key| self.release(key));
    }

    pub(super) fn get(&self, discriminator: u32) -> Option<OffloadedSession> {
        let session = lock(&self.map).get(&discriminator, 0).ok()?;
        let age = clock().saturating_sub(Duration::from_nanos(session.heard_at));
        Some(OffloadedSession {
            source_port: session.source_port.number(),
            ours: ControlPacket::read(bytemuck::bytes_of(&session.answer))?,
            theirs: ControlPacket::read(bytemuck::bytes_of(&session.heard))?,
            heard_at: Instant::now().checked_sub(age)?,
        })
    }

    pub(super) fn insert(&self, ends: &SessionEnds, offloaded: &OffloadedSession) -> Result<()> {
        let session = BfdSession {
            local: ends.local.into(),
            remote: ends.remote.into(),
            heard_at: clock().saturating_sub(offloaded.heard_at.elapsed()).as_nanos() as u64,
            heard: bytemuck::cast(offloaded.theirs.to_bytes()),
            answer: bytemuck::cast(offloaded.ours.to_bytes()),
            link: ends.link.unwrap_or(0),
            source_port: Port::new(offloaded.source_port),
            unused: 0,
        };
        Ok(lock(&self.map).insert(&offloaded.ours.my_discriminator, &session, 0)?)
    }

    pub(super) fn release(&self, discriminator: u32) {
        // Removing fails only if there is no such entry.
        let _ = lock(&self.map).remove(&discriminator);
    }
}

/// Reads the clock that `bpf_ktime_get_ns` uses.
fn clock() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}
