//! The agent's part in `fastPath`. The programs open UDP's shortcuts themselves. For TCP they ask
//! here, as conntrack must first be told to bear the packets that it will miss.

mod tracking;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{HashMap, MapData, RingBuf};
use lodestone_ebpf::{OffloadedFlow, Protocol, Tick, Tuple};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::tracking::Tracking;
use crate::datapath::{self, Fill, Walk, take_map};
use crate::metrics::Status;

const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// A shortcut ends when either way has been unused for so many seconds.
const IDLE_SECONDS: u32 = 5;
/// `BPF_EXIST`, so that a shortcut that has just ended stays so.
const IF_IT_EXISTS: u64 = 2;

pub struct Shortcuts {
    shortcuts: HashMap<MapData, Tuple, OffloadedFlow>,
    unopened: RingBuf<MapData>,
    room: u32,
}

impl Shortcuts {
    pub fn new(programs: &mut Ebpf, room: u32) -> Result<Self> {
        let (shortcuts, unopened) =
            (take_map(programs, "SHORTCUTS")?, take_map(programs, "UNOPENED")?);
        Ok(Self { shortcuts, unopened, room })
    }

    pub fn start(mut self, status: Arc<Status>) -> Result<()> {
        let (tracking, wait) = (Tracking::open()?, Timespec::try_from(SWEEP_EVERY)?);
        let mut due = Instant::now();
        let run = move || {
            loop {
                // SAFETY: the ring owns its descriptor, and outlives this use.
                let ring = unsafe { BorrowedFd::borrow_raw(self.unopened.as_raw_fd()) };
                // A signal only makes the turn come early.
                let _ = poll(&mut [PollFd::new(&ring.as_fd(), PollFlags::IN)], Some(&wait));
                self.open_all(&tracking);
                let start = Instant::now();
                if start >= due {
                    match self.sweep(&tracking, datapath::now()) {
                        Ok(used) => status.set_fill(Fill::of_flows("SHORTCUTS", used, self.room)),
                        Err(error) => tracing::warn!("idle shortcuts stay for now: {error:#}"),
                    }
                    due = start + SWEEP_EVERY.max(start.elapsed() * datapath::PAUSE_PER_SWEEP);
                }
            }
        };
        let thread = std::thread::Builder::new().name("shortcuts".into());
        thread.spawn(run).map(drop).context("cannot start a thread")
    }

    fn open_all(&mut self, tracking: &Tracking) {
        for _ in 0..self.room {
            let Some(item) = self.unopened.next() else { return };
            let key: Tuple = bytemuck::pod_read_unaligned(&item);
            let opened = tracking.relax(&key).and_then(|()| {
                let shortcut = OffloadedFlow { is_open: 1, ..self.shortcuts.get(&key, 0)? };
                Ok(self.shortcuts.insert(&key, &shortcut, IF_IT_EXISTS)?)
            });
            if let Err(error) = opened {
                tracing::debug!(?key, "the flow stays on the long way: {error:#}");
            }
        }
    }

    /// Returns how many are left.
    fn sweep(&mut self, tracking: &Tracking, now: Tick) -> Result<u32> {
        let (mut walk, mut left) = (Walk::start(), 0);
        while let Some(batch) = walk.next_batch(&self.shortcuts)? {
            for (key, shortcut) in batch {
                let used = Tick::from_nanos(shortcut.inbound.until.min(shortcut.outbound.until));
                if now <= used.after(IDLE_SECONDS) {
                    left += 1;
                } else if self.shortcuts.remove(&key).is_ok()
                    && key.protocol == Protocol::TCP
                    && shortcut.is_open != 0
                    && let Err(error) = tracking.hand_back(&key)
                {
                    tracing::debug!(?key, "cannot hand a flow back to conntrack: {error:#}");
                }
            }
        }
        Ok(left)
    }
}
