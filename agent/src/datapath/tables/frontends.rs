//! The pages of buckets, and the [frontend cache](lodestone_ebpf::frontend_cache), which has a copy
//! of each port's first page.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, MapData};
use lodestone_ebpf::frontend_cache::{self, CHUNK_ENTRIES, IndexChunk};
use lodestone_ebpf::{AddressMode, CachedFrontend, Frontend, FrontendKey, Ip, PublicAddress};

use crate::datapath::maps::{Mirror, names, take_map};
use crate::plan::slots::Slots;

const NO_SLOT: u32 = 0;

pub struct Frontends {
    pages: Mirror<FrontendKey, Frontend>,
    index: Array<MapData, IndexChunk>,
    cache: Array<MapData, CachedFrontend>,
    /// By position in the index: the frontend that took it first, and its address's counters.
    occupants: HashMap<u32, (FrontendKey, u32)>,
    slots: Slots<u32>,
}

impl Frontends {
    pub fn adopt(
        programs: &mut Ebpf,
        public: impl Fn(&Ip) -> Option<PublicAddress>,
    ) -> Result<Self> {
        let mut index: Array<_, _> = take_map(programs, names::FRONTEND_CACHE_INDEX)?;
        // The cache is rebuilt, as the last agent may have stopped between writing a page and its
        // copy.
        (0..index.len()).try_for_each(|chunk| index.set(chunk, &IndexChunk::default(), 0))?;
        let cache: Array<_, _> = take_map(programs, names::FRONTEND_CACHE)?;
        let mut this = Self {
            pages: Mirror::adopt(programs, "FRONTENDS")?,
            slots: Slots::new(NO_SLOT + 1..cache.len(), BTreeMap::new()),
            occupants: HashMap::new(),
            index,
            cache,
        };
        let keys: Vec<_> = this.pages.entries().keys().copied().collect();
        keys.into_iter()
            .try_for_each(|key| this.update_cache(key, public(&key.ip).as_ref(), true))?;
        Ok(this)
    }

    pub fn pages(&self) -> &Mirror<FrontendKey, Frontend> {
        &self.pages
    }

    pub fn put(
        &mut self,
        key: FrontendKey,
        page: Frontend,
        of: Option<&PublicAddress>,
    ) -> Result<()> {
        let has_changed = self.pages.entries().get(&key) != Some(&page);
        self.pages.put(key, page)?;
        self.update_cache(key, of, has_changed)
    }

    pub fn remove(&mut self, key: &FrontendKey) -> Result<()> {
        self.update_cache(*key, None, true)?;
        self.pages.remove(key)
    }

    fn update_cache(
        &mut self,
        key: FrontendKey,
        of: Option<&PublicAddress>,
        has_changed: bool,
    ) -> Result<()> {
        let position = frontend_cache::hash(&key) % (self.index.len() * CHUNK_ENTRIES);
        let occupant = self.occupants.get(&position).copied();
        let desired = of
            .filter(|public| public.mode == AddressMode::PORTS && public.has_external == 0)
            .map(|public| (key, public.counters));
        let is_taken = occupant.is_some_and(|(other, _)| other != key);
        if key.index != 0 || is_taken || (occupant == desired && !has_changed) {
            return Ok(());
        }
        // The new copy goes into a different slot, so that no packet reads a half-written one.
        self.occupants.remove(&position);
        self.slots.release(&position);
        let assigned =
            desired.and_then(|(_, counters)| Some((self.slots.assign(position)?, counters)));
        if let Some((slot, counters)) = assigned {
            let frontend = self.pages.entries()[&key];
            self.cache.set(slot, &CachedFrontend { key, counters, frontend }, 0)?;
            self.occupants.insert(position, (key, counters));
        }
        let mut chunk = self.index.get(&(position / CHUNK_ENTRIES), 0)?;
        chunk[(position % CHUNK_ENTRIES) as usize] =
            assigned.map_or(NO_SLOT, |(slot, _)| slot).try_into()?;
        Ok(self.index.set(position / CHUNK_ENTRIES, &chunk, 0)?)
    }
}
