//! The pages of buckets, and the [quick](lodestone_ebpf::frontend_cache) copies of each port's first.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use aya::Ebpf;
use aya::maps::{Array, MapData};
use lodestone_ebpf::frontend_cache::{self, CHUNK_ENTRIES, IndexChunk};
use lodestone_ebpf::{AddressMode, CachedFrontend, Frontend, FrontendKey, Ip, PublicAddress};

use super::mirror::Mirror;
use super::take_map;
use crate::plan::slots::Slots;

const NO_SLOT: u32 = 0;

pub struct Frontends {
    pages: Mirror<FrontendKey, Frontend>,
    index: Array<MapData, IndexChunk>,
    copies: Array<MapData, CachedFrontend>,
    /// By place in the index: the port that came first, and its counters.
    occupants: HashMap<u32, (FrontendKey, u32)>,
    slots: Slots<u32>,
}

impl Frontends {
    pub fn adopt(
        programs: &mut Ebpf,
        public: impl Fn(&Ip) -> Option<PublicAddress>,
    ) -> Result<Self> {
        let mut index: Array<_, _> = take_map(programs, "QUICK_INDEX")?;
        // The last agent may have stopped between a page and its copy.
        (0..index.len()).try_for_each(|piece| index.set(piece, &IndexChunk::default(), 0))?;
        let copies: Array<_, _> = take_map(programs, "QUICK_PORTS")?;
        let mut this = Self {
            pages: Mirror::adopt(programs, "FRONTENDS")?,
            slots: Slots::new(NO_SLOT + 1..copies.len(), BTreeMap::new()),
            occupants: HashMap::new(),
            index,
            copies,
        };
        let keys: Vec<_> = this.pages.entries().keys().copied().collect();
        keys.into_iter().try_for_each(|key| this.copy(key, public(&key.ip).as_ref(), true))?;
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
        self.copy(key, of, has_changed)
    }

    pub fn remove(&mut self, key: &FrontendKey) -> Result<()> {
        self.copy(*key, None, true)?;
        self.pages.remove(key)
    }

    fn copy(
        &mut self,
        key: FrontendKey,
        of: Option<&PublicAddress>,
        has_changed: bool,
    ) -> Result<()> {
        let place = frontend_cache::hash(&key) % (self.index.len() * CHUNK_ENTRIES);
        let occupant = self.occupants.get(&place).copied();
        let wanted = of
            .filter(|public| public.mode == AddressMode::PORTS && public.has_external == 0)
            .map(|public| (key, public.counters));
        let is_taken = occupant.is_some_and(|(other, _)| other != key);
        if key.index != 0 || is_taken || (occupant == wanted && !has_changed) {
            return Ok(());
        }
        // Into another slot, so that no packet sees half of each.
        self.occupants.remove(&place);
        self.slots.release(&place);
        let room = wanted.and_then(|(_, counters)| Some((self.slots.assign(place)?, counters)));
        if let Some((slot, counters)) = room {
            let frontend = self.pages.entries()[&key];
            self.copies.set(slot, &CachedFrontend { key, counters, frontend }, 0)?;
            self.occupants.insert(place, (key, counters));
        }
        let mut piece = self.index.get(&(place / CHUNK_ENTRIES), 0)?;
        piece[(place % CHUNK_ENTRIES) as usize] =
            room.map_or(NO_SLOT, |(slot, _)| slot).try_into()?;
        Ok(self.index.set(place / CHUNK_ENTRIES, &piece, 0)?)
    }
}
