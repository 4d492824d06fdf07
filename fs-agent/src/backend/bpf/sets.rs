//! Sets of anchors in the kernel, each with the automata that it points into.

use aya::maps::{HashMap, Map, MapData, MapError};
use bytemuck::cast;
use fs_common::maps::{ANCHORS, Anchor, AnchorKey, Area, InodeId, WORDS};
use fs_common::record::NO_PATH;
use rustc_hash::FxHashMap;

use super::anchors::Anchors;
use super::memory::{Memory, Words};
use super::tables::{Stored, Tables};
use super::{ScopeError, StartError};
use crate::confinement::Confinement;
use crate::layout::Place;

/// How much of the kernel's storage a caller may fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quota {
    /// All of it.
    Full,
    /// Half, so that ordinary users cannot starve the orchestrator.
    Half,
}

impl Quota {
    pub(super) fn of(self, whole: usize) -> usize {
        match self {
            Self::Full => whole,
            Self::Half => whole / 2,
        }
    }
}

/// One scope's anchors.
#[derive(Default)]
pub struct Set {
    pub number: u64,
    inodes: Vec<InodeId>,
    tables: Vec<Stored>,
}

pub struct Sets {
    /// From [`AnchorKey`] to [`Anchor`].
    map: HashMap<MapData, [u64; 4], [u32; 4]>,
    entries: usize,
    tables: Tables,
}

impl Sets {
    pub fn new(map: Map, words: Words) -> Result<Self, MapError> {
        Ok(Self { map: map.try_into()?, entries: 0, tables: Tables::new(words) })
    }

    /// The sets that an earlier daemon stored, by number.
    pub fn adopt(&mut self) -> Result<FxHashMap<u64, Set>, StartError> {
        let mut sets = FxHashMap::<u64, Set>::default();
        for entry in &self.map {
            let (key, anchor): (AnchorKey, Anchor) =
                entry.map(|(key, value)| (cast(key), cast(value)))?;
            let set =
                sets.entry(key.set).or_insert_with(|| Set { number: key.set, ..Set::default() });
            set.inodes.push(key.inode);
            self.entries += 1;
            if !set.tables.contains(&Stored(anchor.classes)) {
                set.tables.push(Stored(anchor.classes));
                self.tables.adopt(Stored(anchor.classes))?;
            }
        }
        Ok(sets)
    }

    pub fn table_bytes(&self) -> usize {
        self.tables.bytes()
    }

    /// The anchors that `set` was stored with.
    pub fn anchors(&self, set: &Set, names: &[Place]) -> Result<Anchors, MapError> {
        let anchors = set.inodes.iter().map(|&inode| {
            let anchor: Anchor = cast(self.map.get(&key(set, inode), 0)?);
            Ok((inode, names.get(anchor.name as usize).cloned()))
        });
        anchors.collect()
    }

    /// Stores a new set, and returns it with the workspace root's anchor. Anchors are known in
    /// records by their index in `names`, where new ones are added.
    pub fn store(
        &mut self,
        memory: &Memory,
        confinement: &Confinement,
        anchors: &Anchors,
        quota: Quota,
        names: &mut Vec<Place>,
    ) -> Result<(Set, Anchor), ScopeError> {
        if self.entries + anchors.len() > quota.of(ANCHORS as usize) {
            return Err(ScopeError::NoRoom(anchors.len() * size_of::<(AnchorKey, Anchor)>()));
        }
        let mut set = Set { number: memory.new_number(), ..Set::default() };
        let filled = [confinement.inside(), confinement.outside()]
            .into_iter()
            .try_for_each(|automaton| {
                set.tables.push(self.tables.acquire(automaton, quota.of(WORDS))?);
                Ok(())
            })
            .and_then(|()| self.insert(&mut set, confinement, anchors, names));
        match filled {
            Ok(root) => Ok((set, root)),
            Err(error) => {
                self.discard(set);
                Err(error)
            }
        }
    }

    /// Frees a set that no program can still be reading.
    pub fn discard(&mut self, set: Set) {
        for &inode in &set.inodes {
            _ = self.map.remove(&key(&set, inode));
        }
        self.entries -= set.inodes.len();
        set.tables.into_iter().for_each(|table| self.tables.release(table));
    }

    fn insert(
        &mut self,
        set: &mut Set,
        confinement: &Confinement,
        anchors: &Anchors,
        names: &mut Vec<Place>,
    ) -> Result<Anchor, ScopeError> {
        let (inside, outside) = (confinement.inside(), confinement.outside());
        let mut numbers: FxHashMap<Place, u32> = names.iter().cloned().zip(0..).collect();
        let mut root = Anchor::default();
        for (&inode, place) in anchors {
            let (area, table, state) = match place {
                Some(Place::Workspace(path)) => {
                    (Area::WORKSPACE, set.tables[0], inside.state_of(path))
                }
                Some(Place::Host(path)) => (Area::OUTSIDE, set.tables[1], outside.state_of(path)),
                None => (Area::NAMELESS, set.tables[0], inside.root()),
            };
            let name = place.as_ref().map_or(NO_PATH, |place| {
                *numbers.entry(place.clone()).or_insert_with(|| {
                    names.push(place.clone());
                    u32::try_from(names.len() - 1).unwrap_or(NO_PATH)
                })
            });
            let anchor = Anchor {
                state: table.state(state),
                classes: table.0,
                area,
                name,
                depth: 0,
                class: 0,
            };
            self.map.insert(key(set, inode), cast::<_, [u32; 4]>(anchor), 0)?;
            set.inodes.push(inode);
            self.entries += 1;
            if matches!(place, Some(Place::Workspace(path)) if path.is_empty()) {
                root = anchor;
            }
        }
        Ok(root)
    }
}

fn key(set: &Set, inode: InodeId) -> [u64; 4] {
    cast(AnchorKey { inode, set: set.number })
}
