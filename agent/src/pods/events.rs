//! What wakes the agent's loop on behalf of pods.

use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use inotify::{Inotify, WatchMask};
use lodestone_cni::Attachment;
use lodestone_netfilter::Policy;
use tokio::sync::{mpsc, watch};

use crate::programmer::PodState;

pub enum Event {
    Starting(Admission),
    /// The pod with this UID has lost its identity.
    Released(String),
    /// Conntrack's stale entries have been cleared, or could not be.
    Flushed(Flush),
    /// The runtime has written or removed a pod's record.
    RecordsChanged,
    /// Something has changed where our hook is installed.
    InstallChanged,
}

/// The outcome of clearing conntrack's stale entries.
pub enum Flush {
    Done { narrowings: u64 },
    Failed { why: String, unflushed: Vec<Policy> },
}

/// A pod that waits to start.
pub struct Admission {
    pub pod: Attachment,
    /// The pod's state, or `None` until its link is hooked.
    pub state: watch::Sender<Option<PodState>>,
}

/// Sends `event` whenever a file in one of `dirs` changes.
pub fn watch_dirs<'a>(
    dirs: impl IntoIterator<Item = &'a Path>,
    event: fn() -> Event,
    events: mpsc::Sender<Event>,
) -> Result<()> {
    let mut inotify = Inotify::init()?;
    for dir in dirs {
        let changes = WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE;
        inotify.watches().add(dir, changes).with_context(|| dir.display().to_string())?;
    }
    thread::spawn(move || {
        while inotify.read_events_blocking(&mut [0; 4096]).is_ok()
            && events.blocking_send(event()).is_ok()
        {}
    });
    Ok(())
}
