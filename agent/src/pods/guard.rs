//! The guarded namespaces, on disk, for the hook to read while no agent runs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Result;
use lodestone_cni::guard::{self, Selector};

use crate::util::files;

pub struct Guard {
    directory: PathBuf,
    /// Whether the directory has been fully written once since the agent started.
    is_written: bool,
}

impl Guard {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let directory = guard::dir(state_dir);
        files::create_private_dir(&directory)?;
        Ok(Self { directory, is_written: false })
    }

    pub fn set(
        &mut self,
        namespaces: &BTreeMap<String, Vec<Selector>>,
        mut changed: BTreeSet<String>,
    ) -> Result<()> {
        if !std::mem::replace(&mut self.is_written, true) {
            let names = fs::read_dir(&self.directory)?.flatten().map(|file| file.file_name());
            changed.extend(names.filter_map(|name| name.into_string().ok()));
        }
        changed.retain(|name| !name.contains(['/', '.']));
        for name in &changed {
            // No atomic write is needed, as the hook takes a half-written file to guard every pod.
            match namespaces.get(name) {
                Some(selectors) => {
                    fs::write(self.directory.join(name), serde_json::to_vec(selectors)?)?
                }
                None => files::remove(&self.directory.join(name))?,
            }
        }
        // Sync, so that a power cut loses no change. A disk can be slow, so the loop does not wait.
        if !changed.is_empty() {
            let paths: Vec<_> = changed.iter().map(|name| self.directory.join(name)).collect();
            let directory = self.directory.clone();
            tokio::task::spawn_blocking(move || {
                let files = paths.iter().chain([&directory]).flat_map(File::open);
                files.for_each(|file| drop(file.sync_all()));
            });
        }
        Ok(())
    }
}
