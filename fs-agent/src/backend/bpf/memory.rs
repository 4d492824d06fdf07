//! The main map, as the daemon sees it.

use std::mem::offset_of;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use aya::maps::{Map, MapData};
use fs_common::maps::{self, BUCKET_UNIT, BtrfsOffsets, Identity, Scope, Shared};

use super::StartError;
use crate::sys::mapping::Mapping;

/// The index of a [`Scope`].
pub type Slot = u32;

/// Where the storage for automata begins.
const WORDS_START: usize = offset_of!(Shared, words);

/// All but the storage for automata.
pub struct Memory(Mapping);

/// The storage for automata. The kernel makes all of a mapping resident at once, so only the part
/// that is in use is mapped.
pub struct Words {
    map: MapData,
    mapping: Mapping,
    /// The words that are mapped.
    reach: usize,
}

impl Memory {
    pub fn new(map: Map) -> Result<(Self, Words), StartError> {
        let Map::Array(data) = map else { return Err(StartError::Object("main map")) };
        let memory = Self(Mapping::new(data.fd().as_fd(), 0, WORDS_START, true)?);
        if memory.instance() == 0 {
            let mut random = [0; 8];
            rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
            // Below 2^63, to suit SQLite.
            let instance = u64::from_ne_bytes(random) >> 1 | 1;
            memory.0.long(offset_of!(Shared, instance)).store(instance, Ordering::SeqCst);
        }
        Ok((memory, Words { mapping: Words::map(&data, 1)?, map: data, reach: 0 }))
    }

    pub fn instance(&self) -> u64 {
        self.0.read(offset_of!(Shared, instance))
    }

    /// A number that these maps have never seen.
    pub fn new_number(&self) -> u64 {
        self.0.long(offset_of!(Shared, last_number)).fetch_add(1, Ordering::SeqCst) + 1
    }

    pub fn identity(&self) -> Identity {
        self.0.read(offset_of!(Shared, identity))
    }

    pub fn set_remembers(&self, remembers: bool) {
        self.0.long(offset_of!(Shared, remembers)).store(remembers.into(), Ordering::SeqCst);
    }

    pub fn knows_btrfs(&self) -> bool {
        self.0.read::<BtrfsOffsets>(offset_of!(Shared, btrfs)) != BtrfsOffsets::default()
    }

    pub fn set_btrfs(&self, offsets: BtrfsOffsets) {
        self.0.long(offset_of!(Shared, btrfs)).store(bytemuck::cast(offsets), Ordering::SeqCst);
    }

    pub fn set_levels(&self, levels: u64) {
        self.0.long(offset_of!(Shared, levels)).store(levels, Ordering::SeqCst);
    }

    /// Counts `cgroup` into its bucket, as the one to try first.
    pub fn enter_bucket(&self, cgroup: u64, slot: Slot) {
        let enter = |bucket| Some(bucket - bucket % BUCKET_UNIT + BUCKET_UNIT + slot);
        _ = self.bucket(cgroup).fetch_update(Ordering::SeqCst, Ordering::SeqCst, enter);
    }

    pub fn leave_bucket(&self, cgroup: u64) {
        self.bucket(cgroup).fetch_sub(BUCKET_UNIT, Ordering::SeqCst);
    }

    fn bucket(&self, cgroup: u64) -> &AtomicU32 {
        self.0.word(offset_of!(Shared, buckets) + maps::bucket(cgroup) * 4)
    }

    pub fn scope(&self, slot: Slot) -> Scope {
        self.0.read(Self::scope_at(slot))
    }

    /// Fills a slot that no program can reach.
    pub fn set_scope(&self, slot: Slot, scope: &Scope) {
        let words: &[u32] = bytemuck::cast_slice(std::slice::from_ref(scope));
        self.0.write(Self::scope_at(slot), words.iter().copied());
    }

    /// The 32-bit member at `offset` of a live scope.
    pub fn scope_word(&self, slot: Slot, offset: usize) -> &AtomicU32 {
        self.0.word(Self::scope_at(slot) + offset)
    }

    /// The 64-bit member at `offset` of a live scope.
    pub fn scope_long(&self, slot: Slot, offset: usize) -> &AtomicU64 {
        self.0.long(Self::scope_at(slot) + offset)
    }

    fn scope_at(slot: Slot) -> usize {
        offset_of!(Shared, scopes) + slot as usize * size_of::<Scope>()
    }
}

impl Words {
    /// The mapping changes by so many words at a time.
    const STEP: usize = 1 << 16;

    /// Maps the words before `end`, and few more.
    pub fn fit(&mut self, end: u32) -> rustix::io::Result<()> {
        let reach = (end as usize).max(1).next_multiple_of(Self::STEP);
        if reach != self.reach {
            (self.mapping, self.reach) = (Self::map(&self.map, reach)?, reach);
        }
        Ok(())
    }

    /// `count` words from `start`, all of which are mapped.
    pub fn get(&self, start: u32, count: u32) -> &[AtomicU32] {
        self.mapping.words(Self::lead() + start as usize * 4, count as usize)
    }

    fn map(map: &MapData, words: usize) -> rustix::io::Result<Mapping> {
        Mapping::new(map.fd().as_fd(), WORDS_START - Self::lead(), Self::lead() + words * 4, true)
    }

    /// From the start of a page to the first word.
    fn lead() -> usize {
        WORDS_START % rustix::param::page_size()
    }
}
