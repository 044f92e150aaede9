//! Reading the ring buffers through which the programs report to the agent.

use std::os::fd::AsRawFd;

use anyhow::Result;
use aya::Ebpf;
use aya::maps::RingBuf;
use lodestone_ebpf::Notification;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::maps::{names, take_map};

const QUEUED_NOTIFICATIONS: usize = 1024;

/// Streams the programs' notifications. Must be called within a Tokio runtime.
pub fn notifications(programs: &mut Ebpf) -> Result<mpsc::Receiver<Notification>> {
    let (sender, receiver) = mpsc::channel(QUEUED_NOTIFICATIONS);
    when_readable(take_map::<RingBuf<_>>(programs, names::NOTIFICATIONS)?, move |ring| {
        while let Some(item) = ring.next() {
            // If the queue is full, the programs notify again for as long as the condition lasts.
            let _ = bytemuck::try_pod_read_unaligned(&item).map(|record| sender.try_send(record));
        }
    })?;
    Ok(receiver)
}

pub(super) fn when_readable<R: AsRawFd + Send + Sync + 'static>(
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
