//! A file beneath no anchor is left to a registered cgroup's own mounts. That must not hold for a
//! filesystem that the host has mounted inside the workspace since, and a dentry does not know
//! where it is mounted. So the task's mounts are searched, once for each change to them.

use fs_common::maps::{Area, Scope};

use crate::found::anchor_at;
use crate::kernel::{Dentry, Reader, Task};
use crate::maps::{self, LATE_MOUNTS, Memory, MountedDevice};
use crate::mount_tree::{Climb, TURNS, Tour, Visit};
use crate::verifier::{CONTINUE, Flow, Loop, STOP, global, opaque, repeat};

/// How often a search starts again because the mounts changed.
const TRIES: usize = 4;
/// In place of a verdict.
const UNKNOWN: u32 = u32::MAX;

/// A search for the mounts of one filesystem.
#[repr(C)]
struct Search {
    tour: Tour,
    /// From the mount that the tour is at, to the nearest anchor.
    climb: Climb,
    device: u32,
    slot: u16,
    /// Those of the next three that have been found.
    findings: u16,
}

/// A mount with no anchor, inside the workspace.
const INSIDE: u16 = 1;
/// A mount of the whole filesystem, outside it. Its files then have names there.
const OUTSIDE: u16 = 1 << 1;
const FINISHED: u16 = 1 << 2;

impl Loop for Search {
    #[inline(always)]
    fn turn(&mut self) -> Flow {
        search_mounts(self)
    }
}

/// Whether the current task has the filesystem of `file` only by way of the workspace of the scope
/// in `slot`, or that cannot be told.
#[inline(always)]
pub fn is_in_workspace<R: Reader>(file: Dentry<R>, slot: u32) -> bool {
    !file.is_internal() && is_late_mount(file.device(), slot) != 0
}

#[inline(always)]
fn key(device: u32, slot: u32) -> Option<MountedDevice> {
    let (mounts, anchors) = (Task::current().mounts(), Memory::get()?.scope(slot).anchors);
    Some(MountedDevice {
        namespace: mounts.0,
        event: mounts.event(),
        anchors,
        device: device.into(),
    })
}

/// Global, so that the verifier follows it once. Its steps have frames of their own, which share
/// the stack.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_late_mount(device: u32, slot: u32) -> u32 {
    let known = recall(device, slot);
    if known != UNKNOWN {
        return known;
    }
    // A runtime has the container's mounts beside the host's, and they are checked as it enters them.
    let starts_containers =
        |memory: Memory| memory.scope(slot).flags & Scope::STARTS_CONTAINERS != 0;
    if Memory::get().is_some_and(starts_containers) && Task::current().is_host_root() {
        return 0;
    }
    for _ in 0..opaque(TRIES) {
        let (event, top) = (Task::current().mounts().event(), Task::current().mounts().root());
        let mut search = Search {
            tour: Tour::from(top),
            climb: Climb::ended(),
            device,
            slot: slot as u16,
            findings: 0,
        };
        repeat(TURNS, &mut search);
        if search.findings & FINISHED != 0 {
            let verdict = u32::from(search.findings & (INSIDE | OUTSIDE) == INSIDE);
            remember(device, slot, event, verdict);
            return verdict;
        }
    }
    1
}

#[inline(never)]
fn recall(device: u32, slot: u32) -> u32 {
    key(device, slot).and_then(|key| maps::get_recent(&LATE_MOUNTS, &key)).unwrap_or(UNKNOWN)
}

/// `event` is the namespace's from before the search. A new namespace has none of its own yet, and
/// may have an old one's address.
#[inline(never)]
fn remember(device: u32, slot: u32, event: u64, verdict: u32) {
    if let Some(key) = key(device, slot).filter(|key| key.event == event && event != 0) {
        _ = LATE_MOUNTS.insert(key, verdict, 0);
    }
}

global! {
    fn search_mounts(search: &mut Search) -> Flow, else STOP, {
        if search.climb.has_ended() {
            match search.tour.advance() {
                Visit::Entered if search.tour.at.root().device() == search.device => search.climb = Climb::from(search.tour.at),
                Visit::Entered | Visit::Left => {}
                Visit::Finished => {
                    search.findings |= FINISHED;
                    return STOP;
                }
                Visit::Lost => return STOP,
            }
            return CONTINUE;
        }
        let Some(memory) = Memory::get() else { return STOP };
        let area = anchor_at(memory.scope(search.slot.into()), search.climb.dentry).map(|anchor| anchor.area);
        if area.is_none() {
            search.climb.advance(search.tour.top);
            if !search.climb.has_ended() {
                return CONTINUE;
            }
        }
        let root = search.tour.at.root();
        search.findings |= match area {
            Some(_) if search.climb.dentry.address() == root.address() => 0,
            Some(area) if area != Area::OUTSIDE => INSIDE,
            _ if root.parent().address() == root.address() => OUTSIDE,
            _ => 0,
        };
        search.climb = Climb::ended();
        CONTINUE
    }
}
