//! The agent's part in flow offload, which users know as `fastPath`. The programs offload UDP flows
//! by themselves. For TCP they ask the agent, as conntrack must first be told to tolerate the
//! packets that it will not see.

mod conntrack;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{HashMap, MapData, RingBuf};
use lodestone_ebpf::{OffloadedFlow, Protocol, Tick, Tuple};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::conntrack::Conntrack;
use crate::datapath::{self, Fill, Walk, names, take_map};
use crate::status::Status;

const SWEEP_EVERY: Duration = Duration::from_secs(5);
/// A flow stops being offloaded when either direction has been idle for this long.
const IDLE_SECONDS: u32 = 5;
/// `BPF_EXIST`, so that an update does not bring back a flow that has just been removed.
const IF_IT_EXISTS: u64 = 2;

pub struct FlowOffload {
    flows: HashMap<MapData, Tuple, OffloadedFlow>,
    requests: RingBuf<MapData>,
    room: u32,
}

impl FlowOffload {
    pub fn new(programs: &mut Ebpf, room: u32) -> Result<Self> {
        let (flows, requests) = (
            take_map(programs, names::OFFLOADED_FLOWS)?,
            take_map(programs, names::OFFLOAD_REQUESTS)?,
        );
        Ok(Self { flows, requests, room })
    }

    pub fn start(mut self, status: Arc<Status>) -> Result<()> {
        let (conntrack, wait) = (Conntrack::open()?, Timespec::try_from(SWEEP_EVERY)?);
        let mut due = Instant::now();
        let run = move || {
            loop {
                // SAFETY: the ring owns its descriptor, and outlives this use.
                let ring = unsafe { BorrowedFd::borrow_raw(self.requests.as_raw_fd()) };
                // If a signal interrupts the wait, the loop merely runs early.
                let _ = poll(&mut [PollFd::new(&ring.as_fd(), PollFlags::IN)], Some(&wait));
                self.open_all(&conntrack);
                let start = Instant::now();
                if start >= due {
                    match self.sweep(&conntrack, datapath::now()) {
                        Ok(used) => {
                            status.set_fill(Fill::of_flows(names::OFFLOADED_FLOWS, used, self.room))
                        }
                        Err(error) => {
                            tracing::warn!("idle offloaded flows stay for now: {error:#}")
                        }
                    }
                    due = start + SWEEP_EVERY.max(start.elapsed() * datapath::PAUSE_PER_SWEEP);
                }
            }
        };
        let thread = std::thread::Builder::new().name("flow-offload".into());
        thread.spawn(run).map(drop).context("cannot start a thread")
    }

    fn open_all(&mut self, conntrack: &Conntrack) {
        for _ in 0..self.room {
            let Some(item) = self.requests.next() else { return };
            let key: Tuple = bytemuck::pod_read_unaligned(&item);
            let opened = conntrack.be_liberal(&key).and_then(|()| {
                let flow = OffloadedFlow { is_open: 1, ..self.flows.get(&key, 0)? };
                Ok(self.flows.insert(&key, &flow, IF_IT_EXISTS)?)
            });
            if let Err(error) = opened {
                tracing::debug!(?key, "the flow is not offloaded: {error:#}");
            }
        }
    }

    /// Removes idle flows, and returns how many are left.
    fn sweep(&mut self, conntrack: &Conntrack, now: Tick) -> Result<u32> {
        let (mut walk, mut left) = (Walk::start(), 0);
        while let Some(batch) = walk.next_batch(&self.flows)? {
            for (key, flow) in batch {
                let used = Tick::from_nanos(flow.inbound.until.min(flow.outbound.until));
                if now <= used.after(IDLE_SECONDS) {
                    left += 1;
                } else if self.flows.remove(&key).is_ok()
                    && key.protocol == Protocol::TCP
                    && flow.is_open != 0
                    && let Err(error) = conntrack.restore_timeout(&key)
                {
                    tracing::debug!(?key, "cannot hand a flow back to conntrack: {error:#}");
                }
            }
        }
        Ok(left)
    }
}
