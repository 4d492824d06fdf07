//! The full walk: any depth, in constant space.
//!
//! Dentries point upwards and the automaton runs downwards, and 512 bytes of stack cannot hold
//! 2,048 of them. So one climb finds the anchor and the depth, and the descent climbs again from
//! a few checkpoints, about `n log n / 2` steps in all.

use core::mem::MaybeUninit;

use fs_common::PATH_MAX;
use fs_common::automaton::State;
use fs_common::maps::{Anchor, Scope};
use fs_common::rules::Reason;

use crate::folders::{self, Moment};
use crate::found::{Found, anchor_at};
use crate::kernel::{Dentry, Probed};
use crate::maps::Memory;
use crate::name::{self, NAME_MAX};
use crate::request::Request;
use crate::runs::Run;
use crate::verifier::{CONTINUE, Flow, Loop, STOP, global, opaque, repeat};
use crate::{late_mounts, near};

/// Every name takes at least two bytes.
pub const DEPTH: u32 = PATH_MAX as u32 / 2;
/// One for each bit of a distance below [`DEPTH`], and one for the file.
const CHECKPOINTS: usize = DEPTH.ilog2() as usize + 1;
/// Enough for the deepest path, and to outwait a rename on another processor.
const TURNS: u32 = 1 << 20;
/// How often a path is walked again because a folder on it moved.
const TRIES: u32 = 24;

/// In place of a [`Reason`]: the loop came to its proper end.
const ARRIVED: u8 = u8::MAX;
/// In place of a [`Reason`]: the climb reached the top of the filesystem.
const ADRIFT: u8 = u8::MAX - 1;

/// Distances are counted from the file upwards. The checkpoints are the dentries at the distances
/// that `wanted` gives when its low bits are cleared.
#[repr(C)]
struct Walk {
    checkpoints: [Dentry<Probed>; CHECKPOINTS],
    /// How far the climb has come, and then the folder that the descent has come to.
    folder: Dentry<Probed>,
    /// During the descent, its state is that of `folder`.
    anchor: Anchor,
    /// The [`Moment::stamp`] from before the climb.
    stamp: u32,
    slot: u16,
    depth: u16,
    length: u16,
    /// The distance of the next name.
    wanted: u16,
    /// The distance of the last checkpoint.
    reached: u16,
    last: u8,
    ignores_case: u8,
    outcome: u8,
    /// Not zero if a folder on the way may be about to move.
    locks: u8,
    padding: [u8; 6],
}

impl Walk {
    #[inline(always)]
    fn checkpoint(&mut self) -> &mut Dentry<Probed> {
        &mut self.checkpoints[opaque(self.last.into()).min(CHECKPOINTS - 1)]
    }

    #[inline(always)]
    fn end(&mut self, outcome: u8) -> Flow {
        self.outcome = outcome;
        STOP
    }
}

global! {
    fn climb_once(walk: &mut Walk) -> Flow, else STOP, {
        let Some(memory) = Memory::get() else { return STOP };
        let scope = memory.scope(walk.slot.into());
        if walk.depth == 0 {
            walk.stamp = Moment::now(memory, scope).stamp();
        }
        if let Some(anchor) = anchor_at(scope, walk.folder) {
            walk.anchor = anchor;
            return walk.end(ARRIVED);
        }
        let parent = walk.folder.parent();
        if parent.address() == 0 {
            return walk.end(Reason::Unreadable as u8);
        }
        if parent.address() == walk.folder.address() {
            return walk.end(ADRIFT);
        }
        (walk.folder, walk.depth) = (parent, walk.depth + 1);
        CONTINUE
    }
}

global! {
    /// Takes a name only together with proof that it stood in the folder above, so the result is a
    /// path by which a look-up at the same time could have found the file.
    fn descend_once(walk: &mut Walk) -> Flow, else STOP, {
        let (dentry, reached) = (*walk.checkpoint(), walk.reached);
        if reached < walk.wanted {
            let lowest_bit = reached & reached.wrapping_neg();
            walk.last += u8::from(reached == 0 || walk.wanted - reached < lowest_bit);
            walk.reached += 1;
            *walk.checkpoint() = dentry.parent();
            return CONTINUE;
        }
        let Some(memory) = Memory::get() else { return STOP };
        let may_fold = memory.scope(walk.slot.into()).flags & Scope::MAY_FOLD != 0;
        walk.ignores_case |= u8::from(may_fold && walk.folder.ignores_case());

        if walk.wanted == 0 {
            remember_deep(walk);
        }
        let sequence = dentry.sequence() & !1;
        let state = name::enter_probed(dentry, walk.anchor.classes, walk.anchor.state.0);
        let (length, in_place) = (dentry.name_length(), dentry.parent().address() == walk.folder.address());
        walk.locks |= walk.folder.write_lock() as u8;
        if dentry.sequence() != sequence {
            return CONTINUE;
        }
        if !in_place {
            return walk.end(Reason::Unstable as u8);
        }
        if length > NAME_MAX || usize::from(walk.length) + length >= PATH_MAX {
            return walk.end(Reason::TooDeep as u8);
        }
        if state == name::UNREADABLE {
            return walk.end(Reason::Unreadable as u8);
        }
        (walk.folder, walk.anchor.state) = (dentry, State(state));
        walk.length += length as u16 + 1;
        if walk.wanted == 0 {
            return walk.end(ARRIVED);
        }
        walk.wanted -= 1;
        walk.reached &= walk.reached.wrapping_sub(1);
        walk.last -= 1;
        CONTINUE
    }
}

global! {
    /// Leaves the file's folder for the quick walk, which could not have come so far.
    fn remember_deep(walk: &mut Walk) -> u32, else 0, {
        let (Some(memory), Ok(depth)) = (Memory::get(), u8::try_from(walk.depth - 1)) else { return 0 };
        let now = Moment::now(memory, memory.scope(walk.slot.into()));
        let has_room = usize::from(walk.length) + NAME_MAX < PATH_MAX;
        if usize::from(depth) >= near::DEPTH && has_room && walk.locks == 0 && now.stamp() == walk.stamp {
            (walk.anchor.depth, walk.anchor.class) = (depth, Anchor::MIXED);
            folders::remember(memory, now, walk.folder, &walk.anchor);
        }
        0
    }
}

struct Climbing;
struct Descending;

impl Loop<Climbing> for Walk {
    #[inline(always)]
    fn turn(&mut self) -> Flow {
        climb_once(self)
    }
}

impl Loop<Descending> for Walk {
    #[inline(always)]
    fn turn(&mut self) -> Flow {
        descend_once(self)
    }
}

global! {
    fn walk_far(request: &mut Request, slot: u32, side: usize) -> u32, else 0, {
        let side = opaque(side) % 2;
        let (address, found) = (request.dentries[side].address(), &mut request.found[side]);
        *found = if address == 0 { Found::OPEN } else { Found::fault(Reason::Unreadable) };
        for _ in 0..opaque(TRIES as usize) {
            if address == 0 {
                break;
            }
            let mut walk = MaybeUninit::<Walk>::zeroed();
            // SAFETY: a `Walk` is all numbers.
            let walk = unsafe { walk.assume_init_mut() };
            (walk.checkpoints[0], walk.folder) = (Dentry::at(address), Dentry::at(address));
            (walk.slot, walk.outcome) = (slot as u16, Reason::TooDeep as u8);
            repeat::<Climbing, _>(DEPTH + 1, walk);
            if walk.outcome == ARRIVED && walk.depth != 0 {
                (walk.outcome, walk.wanted) = (Reason::Unstable as u8, walk.depth - 1);
                repeat::<Descending, _>(TURNS, walk);
            }
            if sum_up(walk, found) != 0 {
                break;
            }
        }
        0
    }
}

global! {
    /// Returns 0 if the walk is worth trying again.
    fn sum_up(walk: &mut Walk, found: *mut Found) -> u32, else 0, {
        // SAFETY: the only caller passes a reference.
        let (Some(memory), Some(found)) = (Memory::get(), unsafe { found.as_mut() }) else { return 0 };
        *found = match walk.outcome {
            ARRIVED => {
                let (automaton, anchor) = (memory.automaton(walk.anchor.classes), &walk.anchor);
                let mut found = Found::at(automaton, anchor, walk.depth);
                if walk.ignores_case != 0 {
                    found.set_fault(Reason::CaseInsensitive);
                }
                found
            }
            ADRIFT => Found::adrift(memory.scope(walk.slot.into()), walk.folder),
            code => Found::fault(Reason::from_code(code).unwrap_or(Reason::Unreadable)),
        };
        u32::from(walk.outcome != Reason::Unstable as u8)
    }
}

/// Finds where the request's dentries are for `run`.
#[inline(always)]
pub fn locate(request: &mut Request, run: u32) {
    walk_far(request, Run(run).slot(), 0);
    walk_far(request, Run(run).slot(), 1);
    check_mount(request, Run(run).slot(), 0);
    check_mount(request, Run(run).slot(), 1);
}

/// Apart from the walk, with which it could not share the stack.
#[inline(always)]
fn check_mount(request: &mut Request, slot: u32, side: usize) {
    let (dentry, found) = (request.dentries[side], &mut request.found[side]);
    if dentry.address() != 0 && found.is_open() && late_mounts::is_in_workspace(dentry, slot) {
        *found = Found::fault(Reason::UnknownMount);
    }
}
