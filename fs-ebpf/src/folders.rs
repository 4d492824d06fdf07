//! Remembers the state of a folder, so that a file in it costs one name however deep it is.
//!
//! An entry holds until any folder on the host is renamed or removed, or the run's anchors are
//! swapped. The hooks that count such moves run just before the move, so a folder is remembered
//! only if no folder above it was locked for one.

use core::arch::asm;

use fs_common::maps::{Anchor, Remembered, Scope};

use crate::kernel::{Dentry, Direct, Reader};
use crate::maps::Memory;

/// What an entry must agree with. Taken before the walk that fills one.
#[derive(Clone, Copy)]
pub struct Moment {
    moves: u64,
    anchors: u64,
}

/// A load that keeps its place among others like it.
#[inline(always)]
fn fresh<T: Copy>(value: &T) -> T {
    // SAFETY: it is a reference.
    unsafe { core::ptr::from_ref(value).read_volatile() }
}

impl Moment {
    #[inline(always)]
    pub fn now(memory: Memory, scope: &Scope) -> Self {
        Self { moves: fresh(memory.moves()), anchors: fresh(&scope.anchors) }
    }

    /// Both parts only grow, so this tells apart the moments of one walk in a quarter of the room.
    #[inline(always)]
    pub fn stamp(self) -> u32 {
        (self.moves as u32).wrapping_add(self.anchors as u32)
    }

    /// The daemon clears this before it swaps the anchors, so read afterwards it cannot lead to
    /// older rules than those of this moment.
    #[inline(always)]
    #[expect(clippy::unused_self, reason = "it must follow `now`")]
    pub fn root_dentry(self, scope: &Scope) -> u64 {
        fresh(&scope.root_dentry)
    }
}

/// Fills `folder` from the entry for `dentry`, and says whether that is valid.
#[inline(always)]
pub fn recall(memory: Memory, now: Moment, dentry: Dentry<Direct>, folder: &mut Anchor) -> bool {
    let number = dentry.inode_number();
    // SAFETY: it points into the map. A torn read shows in the version.
    let entry = unsafe { &*memory.remembered(number, now.anchors) };
    let version = fresh(&entry.version) & !1;
    let is_same = fresh(&entry.dentry) == crate::verifier::opaque(dentry.address() as usize) as u64
        && fresh(&entry.number) == number
        && fresh(&entry.moves) == now.moves
        && fresh(&entry.anchors) == now.anchors
        && fresh(&entry.device) == dentry.device()
        && fresh(&entry.generation) == dentry.generation();
    *folder = fresh(&entry.folder);
    is_same && fresh(&entry.version) == version
}

/// Keeps `folder` as the state of `dentry`, unless another task is writing the same entry.
#[inline(always)]
pub fn remember<R: Reader>(memory: Memory, now: Moment, dentry: Dentry<R>, folder: &Anchor) {
    if !memory.remembers()
        || dentry.is_removed_or_encrypted()
        || !dentry.is_moved_only_through_hooks()
    {
        return;
    }
    let number = dentry.inode_number();
    let entry: *mut Remembered = memory.remembered(number, now.anchors);
    // SAFETY: it points into the map, and an odd version gives this task the sole right to write.
    unsafe {
        let version = fresh(&(*entry).version) & !1;
        let seen: u64;
        asm!("r0 = cmpxchg_64({0} + 0, r0, {1})", in(reg) &raw mut (*entry).version, in(reg) version + 1, inout("r0") version => seen, options(nostack));
        if seen != version {
            return;
        }
        ((*entry).dentry, (*entry).number) = (dentry.address(), number);
        ((*entry).device, (*entry).generation) = (dentry.device(), dentry.generation());
        ((*entry).moves, (*entry).anchors, (*entry).folder) = (now.moves, now.anchors, *folder);
        asm!("*(u64 *)({0} + 0) = {1}", in(reg) &raw mut (*entry).version, in(reg) version + 2, options(nostack));
    }
}

/// Makes every entry invalid, because a folder is about to be renamed or removed.
#[inline(always)]
pub fn forget_all() {
    if let Some(memory) = Memory::get() {
        // SAFETY: an atomic addition to a counter in the map.
        unsafe {
            asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) memory.moves(), in(reg) 1_u64, options(nostack));
        }
    }
}
