//! The quick walk: direct loads, for paths of up to [`DEPTH`] names.

use core::mem::MaybeUninit;

use fs_common::PATH_MAX;
use fs_common::maps::{Anchor, Scope};
use fs_common::rules::Operation;

use crate::folders::{self, Moment};
use crate::found::{Found, anchor_at};
use crate::kernel::{Dentry, Direct};
use crate::late_mounts;
use crate::maps::Memory;
use crate::name::{self, NAME_MAX, Piece};
use crate::runs::Run;
use crate::verifier::{blurred, opaque};

/// So many names cannot be too long together.
pub const DEPTH: usize = PATH_MAX / (NAME_MAX + 1);

/// The folders from a file's own upwards, not counting the anchor.
struct Trail([MaybeUninit<Dentry<Direct>>; DEPTH - 1]);

/// How far a climb came.
#[derive(Clone, Copy)]
struct Climb {
    depth: usize,
    /// The sum of the dentries' sequence numbers, each rounded down to even so that a rename in
    /// progress counts as one that began later. They only grow, so an equal sum afterwards proves
    /// that no name or parent changed.
    sequences: u32,
    end: Dentry<Direct>,
    arrived: bool,
}

impl Trail {
    /// Climbs from `folder` until `arrives` holds, or to the top.
    #[inline(always)]
    fn climb(
        &mut self,
        mut folder: Dentry<Direct>,
        mut arrives: impl FnMut(Dentry<Direct>) -> bool,
    ) -> Option<Climb> {
        let mut sequences = 0_u32;
        for depth in 0..opaque(DEPTH) {
            if arrives(folder) {
                return Some(Climb { depth, sequences, end: folder, arrived: true });
            }
            sequences = sequences.wrapping_add(folder.sequence() & !1);
            let parent = folder.parent();
            if parent.address() == folder.address() {
                return Some(Climb { depth, sequences, end: folder, arrived: false });
            }
            self.0.get_mut(depth)?.write(folder);
            folder = parent;
        }
        None
    }

    /// Runs the automaton from the anchor in `folder` down the names. `None` if one was renamed
    /// meanwhile; otherwise whether a rename of one may be about to take effect.
    #[inline(always)]
    fn descend(
        &self,
        memory: Memory,
        folder: &mut Anchor,
        climb: Climb,
        piece: &mut Piece,
    ) -> Option<bool> {
        let (mut sequences, mut locks) = (climb.sequences, 0);
        folder.depth = blurred(climb.depth as u32, sequences) as u8;
        for slot in self.0.get(..climb.depth)?.iter().rev() {
            // SAFETY: the climb stored this many.
            let dentry = unsafe { slot.assume_init() };
            name::enter(memory, folder, dentry, piece)?;
            locks |= dentry.parent().write_lock();
            sequences = sequences.wrapping_sub(dentry.sequence());
        }
        (sequences == 0).then_some(locks != 0)
    }
}

/// Puts in `found` where `dentry` is for `run`, unless that takes the full walk.
///
/// The steps have frames of their own, so that they share the stack with each other and with the
/// full walk.
#[inline(always)]
pub fn locate(run: Run, dentry: Dentry<Direct>, found: &mut Found) -> bool {
    let (sequence, parent) = (dentry.sequence() & !1, dentry.parent());
    found.as_folder().class = 0;
    parent.address() != dentry.address()
        && (enter_folder(run, dentry, parent, found)
            || walk_to_folder(run, parent, found.as_folder())
                && enter_folder(run, dentry, parent, found))
        && dentry.sequence() == sequence
        && !(found.is_open() && late_mounts::is_in_workspace(dentry, run.slot()))
}

#[inline(always)]
fn scope_of(run: Run) -> Option<(Memory, &'static Scope)> {
    let memory = Memory::get()?;
    let scope = memory.scope(run.slot());
    (scope.flags & (Scope::REVOKED | Scope::MAY_FOLD) == 0).then_some((memory, scope))
}

/// The last step, from a folder that is remembered, or has been walked to and left in `found`.
#[inline(never)]
fn enter_folder(
    run: Run,
    dentry: Dentry<Direct>,
    parent: Dentry<Direct>,
    found: &mut Found,
) -> bool {
    let Some((memory, scope)) = scope_of(run) else { return false };
    let mut folder = *found.as_folder();
    if folder.class == 0
        && !folders::recall(memory, Moment::now(memory, scope), parent, &mut folder)
    {
        return false;
    }
    if folder.class != Anchor::PLAIN {
        if let Some(own) = anchor_at(scope, dentry.probed()) {
            *found = Found::at(memory.automaton(own.classes), &own, 0);
            return true;
        }
        if folder.class == Anchor::OPEN {
            *found = Found::OPEN;
            return true;
        }
    }
    let is_read = name::enter(memory, &mut folder, dentry, &mut Piece::default()).is_some();
    *found = Found::at(memory.automaton(folder.classes), &folder, u16::from(folder.depth) + 1);
    is_read
}

#[inline(never)]
fn walk_to_folder(run: Run, start: Dentry<Direct>, folder: &mut Anchor) -> bool {
    let Some((memory, scope)) = scope_of(run) else { return false };
    let (now, mut trail) = (Moment::now(memory, scope), Trail([MaybeUninit::uninit(); _]));
    // Most paths lead to the workspace root, which its address finds with no look at any inode.
    // Opaque, or the compiler goes on with the number in place of the equal pointer.
    let root = now.root_dentry(scope);
    let quick = trail.climb(start, |dentry| opaque(dentry.address() as usize) as u64 == root);
    let quick = quick.filter(|climb| climb.arrived && climb.end.is_still(&scope.root));
    *folder = Anchor { class: Anchor::PLAIN, ..scope.start };
    let Some(climb) = quick.or_else(|| {
        trail.climb(start, |dentry| {
            anchor_at(scope, dentry)
                .map(|anchor| *folder = Anchor { class: Anchor::MIXED, ..anchor })
                .is_some()
        })
    }) else {
        return false;
    };
    if !climb.arrived {
        folder.class = Anchor::OPEN;
        return Found::adrift(scope, climb.end).judge(Operation::Read).is_ok();
    }
    let Some(may_be_moving) = trail.descend(memory, folder, climb, &mut Piece::default()) else {
        return false;
    };
    if !may_be_moving {
        folders::remember(memory, now, start, folder);
    }
    true
}
