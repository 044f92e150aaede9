//! Moving pinned maps' contents to maps of another size, or of a later layout.
//!
//! The running programs keep using the old map. Its contents are copied before the new programs are
//! attached, and the flows again after. Only then is the old map unpinned, so an agent that fails
//! midway has lost nothing.
//!
//! From one layout to the next, maps may come and go, and a value may gain fields at its end, for
//! which zero must mean what the older programs did. Any other change needs a conversion here.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use aya::maps::{MapInfo, MapType};
use lodestone_ebpf::LAYOUT_VERSION;

use super::UntypedMap;
use super::open::{MAPS_PREFIX, maps_dir};
use crate::util::files;

const SET_ASIDE: &str = "-old";

pub struct Migration {
    maps: PathBuf,
    /// The directories of other layouts, by version.
    others: Vec<(u32, PathBuf)>,
}

impl Migration {
    /// Sets aside each map whose size is changing. Call it before the maps are created.
    pub fn begin(pin_dir: &Path, sizes: &[(&str, u32)]) -> Result<Self> {
        let version = |name: &str| name.strip_prefix(MAPS_PREFIX)?.parse().ok();
        let layouts = names(pin_dir)?
            .into_iter()
            .filter_map(|name| Some((version(&name)?, pin_dir.join(name))));
        let mut others: Vec<_> =
            layouts.filter(|(version, _)| *version != LAYOUT_VERSION).collect();
        others.sort();
        let migration = Self { maps: maps_dir(pin_dir), others };
        for (name, size) in sizes {
            let (pin, old) = (migration.maps.join(name), migration.set_aside(name));
            if MapInfo::from_pin(&pin).is_ok_and(|map| map.max_entries() != *size) {
                tracing::info!("resizing the map {name} to {size} entries");
                // A map already set aside is from an attempt that failed, and is still the one in
                // use.
                if old.exists() { fs::remove_file(pin) } else { fs::rename(pin, old) }?;
            }
        }
        Ok(migration)
    }

    /// Fills the new maps. Call it before they are read.
    pub fn copy(&self) -> Result<()> {
        self.copy_those(|_, _| true)
    }

    /// Copies the flows again and unpins the old maps. Call it once the new programs are attached.
    pub fn finish(self) -> Result<()> {
        self.copy_those(|name, kind| name == "FLOWS" || kind == MapType::LruHash)?;
        let set_aside = names(&self.maps)?.into_iter().filter(|name| name.ends_with(SET_ASIDE));
        let set_aside = set_aside.map(|name| self.maps.join(name));
        set_aside
            .chain(self.others.into_iter().map(|(_, dir)| dir))
            .try_for_each(|old| files::remove(&old))
    }

    fn copy_those(&self, should_copy: impl Fn(&str, MapType) -> bool) -> Result<()> {
        for name in names(&self.maps)? {
            let Some(source) = self.source_of(&name) else { continue };
            let (old, new) =
                (UntypedMap::open(&source)?, UntypedMap::open(&self.maps.join(&name))?);
            ensure!(
                old.kind == new.kind
                    && old.info.key_size() == new.info.key_size()
                    && old.info.value_size() <= new.info.value_size(),
                "this agent cannot migrate {}, and leaves the running programs as they are",
                source.display()
            );
            for key in old.keys().take_while(|_| should_copy(&name, new.kind)) {
                // Adding fails harmlessly if the new map already has a newer value, or is full.
                let _ = old.get(&key).is_some_and(|values| new.add(&key, values));
            }
        }
        Ok(())
    }

    /// The old map to copy from. A later layout is never a source, as it is left over from an
    /// upgrade that failed or was rolled back.
    fn source_of(&self, name: &str) -> Option<PathBuf> {
        let earlier = self.others.iter().rfind(|(version, _)| *version < LAYOUT_VERSION);
        let pins = earlier.map(|(_, dir)| dir.join(name)).into_iter();
        pins.chain([self.set_aside(name)]).find(|pin| pin.exists())
    }

    fn set_aside(&self, name: &str) -> PathBuf {
        self.maps.join(format!("{name}{SET_ASIDE}"))
    }
}

fn names(directory: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(directory)?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().into_string().ok()).collect())
}
