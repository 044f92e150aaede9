//! Detects a runtime that does not run our hook. The hook leaves a mark for each sandbox that it is
//! called for, and the runtime keeps a record of every sandbox, so a record with no mark is a miss.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use lodestone_cni::{Interface, called_dir};

use super::registry::Registry;
use crate::util::files;

/// How long after writing its record a busy runtime may take to call the hook.
const GRACE: Duration = Duration::from_secs(5);
/// How long a mark with no record is kept, as the mark may be written first.
const ORPHAN_LIFETIME: Duration = Duration::from_secs(120);
/// The name of a file whose modification time is when the hook was first installed.
const SINCE: &str = "since";

/// What the newest pod shows about the runtime.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    pub ignores_nri: bool,
    pub ignores_the_hook: bool,
}

pub struct HookCalls {
    state_dir: PathBuf,
    since: SystemTime,
}

impl HookCalls {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let since = called_dir(state_dir).join(SINCE);
        files::create_private_dir(&called_dir(state_dir))?;
        files::replace(&since, &[], 0o600)?;
        Ok(Self { state_dir: state_dir.into(), since: since.metadata()?.modified()? })
    }

    pub fn evidence(&self, registry: &Registry, now: SystemTime) -> Evidence {
        let mut records: Vec<_> = registry.records().collect();
        records.sort_by_key(|record| record.written);
        let newest_first =
            records.into_iter().rev().take_while(|record| record.written > self.since);
        let mut shown = newest_first.filter_map(|record| {
            let [by_nri, by_cni] = [Interface::Nri, Interface::Cni]
                .map(|by| by.mark(&self.state_dir, &record.sandbox).exists());
            let evidence = Evidence { ignores_nri: !by_nri, ignores_the_hook: !by_nri && !by_cni };
            (by_nri || now > record.written + GRACE).then_some(evidence)
        });
        shown.next().unwrap_or_default()
    }

    /// Removes the marks of sandboxes that are gone.
    pub fn sweep(&self, registry: &Registry, now: SystemTime) {
        let mut kept: BTreeSet<_> = registry.records().map(|record| &*record.sandbox).collect();
        kept.insert(SINCE);
        for mark in fs::read_dir(called_dir(&self.state_dir)).into_iter().flatten().flatten() {
            let path = mark.path();
            let is_old = || mark.metadata()?.modified().map(|then| now > then + ORPHAN_LIFETIME);
            if !kept.contains(&*path.file_stem().unwrap_or_default().to_string_lossy())
                && is_old().unwrap_or(false)
            {
                // If this fails, the next sweep tries again.
                let _ = fs::remove_file(path);
            }
        }
    }
}
