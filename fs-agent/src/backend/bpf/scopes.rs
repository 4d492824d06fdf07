//! The governed cgroups.
//!
//! Every change is ordered so that a program, or a daemon that starts after a crash, finds either
//! the state before it or the state after it.

use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use aya::Ebpf;
use aya::maps::{HashMap, MapData};
use bytemuck::Zeroable;
use fs_common::maps::{CgroupPath, InodeId, LEVELS, SCOPES, Scope};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::thread::{MembarrierCommand, membarrier};

use super::anchors::{Anchors, Identifier, Site, Stream, filter};
use super::memory::{Memory, Slot};
use super::programs::{Loaded, take_map};
use super::sets::{Quota, Set, Sets};
use super::{ScopeError, StartError};
use crate::cgroup::{CgroupName, Cgroups};
use crate::layout::Place;

/// Names a scope for as long as the maps exist.
pub type Serial = u64;

const BPF_NOEXIST: u64 = 1;

/// The cgroup that a scope governs.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    /// The tree.
    pub cgroups: &'a Cgroups,
    /// The cgroup.
    pub name: &'a CgroupName,
    /// Whether a cgroup that is made later under the same name is governed too.
    pub by_name: bool,
}

/// What a scope could not record. The counts wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lost {
    /// Refusals.
    pub refusals: u32,
    /// Changes.
    pub changes: u32,
}

struct Live {
    slot: Slot,
    set: Set,
    path: Option<Box<CgroupPath>>,
    workspace: Option<OwnedFd>,
}

/// Storage that programs may still be reading.
#[derive(Default)]
pub struct Retired {
    slots: Vec<Slot>,
    sets: Vec<Set>,
}

/// Storage that no program is reading.
pub struct Unused(Retired);

impl Retired {
    /// Waits for an RCU grace period, which no program outlasts, unless there is nothing to free.
    pub fn wait(self) -> Option<Unused> {
        (!self.sets.is_empty()).then(|| {
            // A tickless kernel refuses. There the time between two retirements has to do.
            _ = membarrier(MembarrierCommand::Global);
            Unused(self)
        })
    }
}

/// The governed cgroups.
pub struct Scopes {
    programs: Ebpf,
    memory: Memory,
    sets: Sets,
    cgroups: HashMap<MapData, u64, Slot>,
    paths: HashMap<MapData, CgroupPath, Slot>,
    live: FxHashMap<Serial, Live>,
    free: Vec<Slot>,
    levels: [u32; LEVELS as usize],
    retired: Retired,
    cooling: Retired,
}

impl Scopes {
    /// Takes over the maps, with whatever an earlier daemon left in them.
    pub(super) fn adopt(Loaded { mut programs, remembers }: Loaded) -> Result<Self, StartError> {
        let (memory, words) = Memory::new(take_map(&mut programs, "SHARED")?)?;
        let mut scopes = Self {
            memory,
            sets: Sets::new(take_map(&mut programs, "ANCHORS")?, words)?,
            cgroups: take_map(&mut programs, "CGROUPS")?.try_into()?,
            paths: take_map(&mut programs, "PATHS")?.try_into()?,
            programs,
            live: FxHashMap::default(),
            free: Vec::new(),
            levels: [0; _],
            retired: Retired::default(),
            cooling: Retired::default(),
        };
        let mut sets = scopes.sets.adopt()?;
        let named =
            scopes.paths.iter().map(|entry| entry.map(|(path, slot)| (slot, Box::new(path))));
        let mut named = named.collect::<Result<FxHashMap<_, _>, _>>()?;
        let bound = scopes.cgroups.iter().map(|entry| entry.map(|(_, slot)| slot));
        let bound = bound.collect::<Result<FxHashSet<_>, _>>()?;
        for slot in (1..).take(SCOPES - 1) {
            let path = named.remove(&slot);
            if path.is_none() && !bound.contains(&slot) {
                scopes.free.push(slot);
                continue;
            }
            let scope = scopes.memory.scope(slot);
            let set = sets.remove(&scope.anchors).unwrap_or_default();
            scopes.levels[scope.level as usize] += 1;
            scopes.live.insert(scope.serial, Live { slot, set, path, workspace: None });
        }
        scopes.memory.set_remembers(remembers);
        scopes.free.reverse();
        scopes.retired.sets.extend(sets.into_values());
        scopes.publish_levels();
        Ok(scopes)
    }

    /// Tells these maps from those of another boot.
    pub fn instance(&self) -> u64 {
        self.memory.instance()
    }

    /// The live scopes.
    pub fn serials(&self) -> impl Iterator<Item = Serial> {
        self.live.keys().copied()
    }

    /// The bytes that automata take.
    pub fn table_bytes(&self) -> usize {
        self.sets.table_bytes()
    }

    /// The scope that a cgroup has, or would have if it existed.
    pub fn find(&self, binding: Binding<'_>) -> Option<Serial> {
        let by_id = || self.cgroups.get(&binding.cgroups.id(binding.name).ok()??, 0).ok();
        let slot = by_id().or_else(|| self.paths.get(&padded(binding.name)?, 0).ok())?;
        Some(self.memory.scope(slot).serial)
    }

    /// Whether a scope passes to each new cgroup of its name.
    pub fn is_by_name(&self, serial: Serial) -> bool {
        self.live.get(&serial).is_some_and(|live| live.path.is_some())
    }

    /// The id of the cgroup that a scope governs, or last governed.
    pub fn cgroup(&self, serial: Serial) -> Option<u64> {
        Some(self.cgroup_in(self.live.get(&serial)?.slot))
    }

    /// What a scope has failed to record since it was made.
    pub fn lost(&self, serial: Serial) -> Option<Lost> {
        let slot = self.live.get(&serial)?.slot;
        let count = |offset| self.memory.scope_word(slot, offset).load(SeqCst);
        Some(Lost {
            refusals: count(offset_of!(Scope, lost_refusals)),
            changes: count(offset_of!(Scope, lost_changes)),
        })
    }

    /// Governs a cgroup from now on. Its records count their anchors in `names`, which this fills.
    ///
    /// # Errors
    /// If a limit is reached, or the workspace cannot be opened. Nothing has changed then.
    pub fn add(
        &mut self,
        binding: Binding<'_>,
        site: Site<'_>,
        streams: &[Stream],
        quota: Quota,
        names: &mut Vec<Place>,
    ) -> Result<Serial, ScopeError> {
        let far = || ScopeError::FarCgroup(binding.name.clone());
        let level = u32::try_from(binding.name.level())
            .ok()
            .filter(|&level| level < LEVELS)
            .ok_or_else(far)?;
        let path = binding
            .by_name
            .then(|| padded(binding.name).map(Box::new).ok_or_else(far))
            .transpose()?;
        let slot = self.free.last().filter(|_| SCOPES - self.free.len() < quota.of(SCOPES));
        let slot = *slot.ok_or(ScopeError::NoSlot)?;
        let mut scope = Scope { level, serial: self.memory.new_number(), ..Scope::zeroed() };
        for (index, stream) in streams.iter().take(scope.streams.len()).enumerate() {
            scope.streams[index] = self.identifier().identify(stream.file.as_fd())?.inode;
            scope.stream_rights[index] = stream.rights;
        }
        let survey = self.identifier().survey(site)?;
        let (set, start) =
            self.sets.store(&self.memory, site.confinement, &survey.anchors, quota, names)?;
        (scope.anchors, scope.start, scope.root) = (set.number, start, survey.workspace.inode);
        (scope.flags, scope.filter, scope.root_dentry) =
            (survey.flags(site), filter(&survey.anchors), survey.shortcut());
        (scope.holder, scope.holder_path) = (survey.holder, site.holder_path());
        self.free.pop();
        self.memory.set_scope(slot, &scope);
        self.levels[level as usize] += 1;
        self.publish_levels();
        self.live.insert(scope.serial, Live { slot, set, path: None, workspace: survey.held });
        self.bind(scope.serial, slot, binding, path).inspect_err(|_| self.remove(scope.serial))?;
        Ok(scope.serial)
    }

    /// Puts scopes under other rules for the same workspace, each all at once. Each comes with the
    /// names of its anchors, which only grow.
    ///
    /// # Errors
    /// If a limit is reached. All of them then keep their old rules.
    pub fn narrow<'a>(
        &mut self,
        mut changes: impl Iterator<Item = (Serial, Site<'a>, &'a mut Vec<Place>)>,
        quota: Quota,
    ) -> Result<(), ScopeError> {
        let mut stored = Vec::new();
        let outcome = changes.try_for_each(|(serial, site, names)| {
            let mut anchors =
                self.sets.anchors(&self.live.get(&serial).ok_or(ScopeError::Gone)?.set, names)?;
            // The new rules may reach mounts that needed no anchor.
            if site.sparse && self.identifier().add_outside(site, &mut anchors)? {
                self.set_flags(serial, Scope::MAY_FOLD);
            }
            self.widen_filter(serial, &anchors);
            if !site.may_restart() {
                self.set_holder(serial, InodeId::default());
            }
            let (set, _) =
                self.sets.store(&self.memory, site.confinement, &anchors, quota, names)?;
            stored.push((serial, set));
            Ok(())
        });
        for (serial, set) in stored {
            if outcome.is_ok() { self.swap(serial, set) } else { self.sets.discard(set) }
        }
        outcome
    }

    /// Puts a scope on another site, all at once, as when its container has new mounts. `names`
    /// only grows.
    ///
    /// # Errors
    /// As [`Self::add`]. The old site then stays.
    pub fn replace(
        &mut self,
        serial: Serial,
        site: Site<'_>,
        names: &mut Vec<Place>,
    ) -> Result<(), ScopeError> {
        let survey = self.identifier().survey(site)?;
        let live = self.live.get_mut(&serial).ok_or(ScopeError::Gone)?;
        let (set, _) =
            self.sets.store(&self.memory, site.confinement, &survey.anchors, Quota::Full, names)?;
        let flags = survey.flags(site);
        live.workspace = survey.held;
        let holder_path = self.memory.scope_long(live.slot, offset_of!(Scope, holder_path));
        holder_path.store(site.holder_path(), SeqCst);
        self.widen_filter(serial, &survey.anchors);
        self.set_flags(serial, flags);
        self.swap(serial, set);
        // Last, so that no container starts with a folder that has no anchor yet.
        self.set_holder(serial, survey.holder);
        Ok(())
    }

    fn set_holder(&self, serial: Serial, holder: InodeId) {
        let Some(live) = self.live.get(&serial) else { return };
        let words: [u64; 3] = bytemuck::cast(holder);
        for (index, word) in words.into_iter().enumerate() {
            let at = offset_of!(Scope, holder) + index * 8;
            self.memory.scope_long(live.slot, at).store(word, SeqCst);
        }
    }

    /// A bit too many only costs a look-up, so none is ever cleared.
    fn widen_filter(&self, serial: Serial, anchors: &Anchors) {
        let Some(live) = self.live.get(&serial) else { return };
        let words: [u32; 64] = bytemuck::pod_read_unaligned(&filter(anchors));
        for (index, bits) in words.into_iter().enumerate() {
            let word = self.memory.scope_word(live.slot, offset_of!(Scope, filter) + index * 4);
            word.fetch_or(bits, SeqCst);
        }
    }

    fn swap(&mut self, serial: Serial, mut set: Set) {
        if let Some(live) = self.live.get_mut(&serial) {
            // The root's own copy of its anchor cannot change in one store, so it goes out of use.
            self.memory.scope_long(live.slot, offset_of!(Scope, root_dentry)).store(0, SeqCst);
            self.memory.scope_long(live.slot, offset_of!(Scope, anchors)).store(set.number, SeqCst);
            std::mem::swap(&mut live.set, &mut set);
        }
        self.retired.sets.push(set);
    }

    /// Whether all that a scope's processes try is refused.
    pub fn set_closed(&self, serial: Serial, closed: bool) {
        if closed {
            self.set_flags(serial, Scope::REVOKED);
        } else if let Some(live) = self.live.get(&serial) {
            self.memory
                .scope_word(live.slot, offset_of!(Scope, flags))
                .fetch_and(!Scope::REVOKED, SeqCst);
        }
    }

    pub(super) fn set_flags(&self, serial: Serial, flags: u32) {
        if let Some(live) = self.live.get(&serial) {
            self.memory.scope_word(live.slot, offset_of!(Scope, flags)).fetch_or(flags, SeqCst);
        }
    }

    /// Stops governing. The storage comes back through [`Self::retire`].
    pub fn remove(&mut self, serial: Serial) {
        let Some(live) = self.live.remove(&serial) else { return };
        if let Some(path) = &live.path {
            _ = self.paths.remove(path);
        }
        self.unbind(live.slot);
        self.levels[self.memory.scope(live.slot).level as usize] -= 1;
        self.publish_levels();
        self.retired.slots.push(live.slot);
        self.retired.sets.push(live.set);
    }

    /// Takes what was given up before the previous call, to be waited for and then freed.
    pub fn retire(&mut self) -> Retired {
        std::mem::replace(&mut self.cooling, std::mem::take(&mut self.retired))
    }

    /// Makes storage usable again.
    pub fn free(&mut self, Unused(unused): Unused) {
        for slot in unused.slots {
            // The restart program may have been binding it at the moment that it was removed.
            self.unbind(slot);
            self.free.push(slot);
        }
        unused.sets.into_iter().for_each(|set| self.sets.discard(set));
    }

    fn identifier(&self) -> Identifier<'_> {
        Identifier { programs: &self.programs, memory: &self.memory }
    }

    fn bind(
        &mut self,
        serial: Serial,
        slot: Slot,
        binding: Binding<'_>,
        path: Option<Box<CgroupPath>>,
    ) -> Result<(), ScopeError> {
        self.bind_current(slot, binding)?;
        let Some(path) = path else {
            let missing =
                || ScopeError::Open(binding.name.as_str().into(), rustix::io::Errno::NOENT);
            return if self.cgroup_in(slot) == 0 { Err(missing()) } else { Ok(()) };
        };
        self.paths.insert(*path, slot, BPF_NOEXIST)?;
        self.live.entry(serial).and_modify(|live| live.path = Some(path));
        // The cgroup may have been made anew before the kernel knew to watch for it.
        self.bind_current(slot, binding)
    }

    fn bind_current(&mut self, slot: Slot, binding: Binding<'_>) -> Result<(), ScopeError> {
        let current = binding.cgroups.id(binding.name)?;
        // Ids only grow, so a smaller one is out of date.
        let Some(cgroup) = current.filter(|&id| id > self.cgroup_in(slot)) else { return Ok(()) };
        if self.cgroups.get(&cgroup, 0).is_ok_and(|other| other != slot) {
            return Err(ScopeError::Taken(binding.name.clone()));
        }
        self.unbind(slot);
        self.memory.scope_long(slot, offset_of!(Scope, cgroup)).store(cgroup, SeqCst);
        self.memory.enter_bucket(cgroup, slot);
        Ok(self.cgroups.insert(cgroup, slot, BPF_NOEXIST)?)
    }

    fn unbind(&mut self, slot: Slot) {
        let cgroup = self.cgroup_in(slot);
        if self.cgroups.remove(&cgroup).is_ok() {
            self.memory.leave_bucket(cgroup);
        }
        self.memory.scope_long(slot, offset_of!(Scope, cgroup)).store(0, SeqCst);
    }

    fn cgroup_in(&self, slot: Slot) -> u64 {
        self.memory.scope_long(slot, offset_of!(Scope, cgroup)).load(SeqCst)
    }

    fn publish_levels(&self) {
        let in_use = self.levels.iter().enumerate().filter(|(_, scopes)| **scopes != 0);
        self.memory.set_levels(in_use.map(|(level, _)| 1 << level).sum());
    }
}

/// `None` unless two NULs follow, so that a longer path that the kernel cut short never matches.
fn padded(name: &CgroupName) -> Option<CgroupPath> {
    let mut path: CgroupPath = [0; _];
    let (bytes, room) = (name.as_str().as_bytes(), path.len() - 2);
    path[..room].get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(path)
}
