//! An operation and all that it touches.

use fs_common::automaton::Rights;
use fs_common::maps::Area;
use fs_common::rules::Operation;

use crate::found::Found;
use crate::kernel::{Cgroup, Dentry, Probed, Reader};

/// It holds only numbers, as global functions require. All stages share this one value, since
/// the deepest chain of calls must fit in 512 bytes of stack.
#[repr(C)]
pub struct Request {
    /// The path, and the new name of a link or rename. Null where there is none.
    pub dentries: [Dentry<Probed>; 2],
    /// The owner of the process or socket that is addressed. A run may address its own.
    pub party: Cgroup,
    /// The [`Operation`]'s code.
    pub operation: u16,
    flags: u16,
    /// What an inherited standard stream must have to be opened this way. None unless it is an open.
    pub stream_needs: Rights,
    /// Where the dentries are for the run being asked.
    pub found: [Found; 2],
}

/// A refusal is not recorded.
const SILENT: u16 = 1;
/// An allowed change is recorded.
const ANNOUNCED: u16 = 1 << 1;
/// It would start a container with the wrong mounts.
const ASTRAY: u16 = 1 << 2;
/// It would start a program in a privileged container.
const PRIVILEGED: u16 = 1 << 3;
/// It sets the mode that the file has.
const SAME_MODE: u16 = 1 << 4;

impl Request {
    #[inline(always)]
    pub fn new(operation: Operation) -> Self {
        Self {
            dentries: [Dentry::at(0); 2],
            party: Cgroup::NONE,
            operation: operation as u16,
            flags: if operation.is_change() { ANNOUNCED } else { 0 },
            stream_needs: Rights::NONE,
            found: [Found::OPEN; 2],
        }
    }

    #[inline(always)]
    pub fn on<R: Reader>(&mut self, source: Dentry<R>) {
        self.dentries[0] = source.probed();
    }

    #[inline(always)]
    pub fn set_silent(&mut self, silent: bool) {
        self.flags |= if silent { SILENT } else { 0 };
    }

    #[inline(always)]
    pub fn set_astray(&mut self, astray: bool) {
        self.flags |= if astray { ASTRAY } else { 0 };
    }

    #[inline(always)]
    pub fn is_astray(&self) -> bool {
        self.flags & ASTRAY != 0
    }

    #[inline(always)]
    pub fn set_privileged(&mut self) {
        self.flags |= PRIVILEGED;
    }

    #[inline(always)]
    pub fn is_privileged(&self) -> bool {
        self.flags & PRIVILEGED != 0
    }

    #[inline(always)]
    pub fn set_same_mode(&mut self, is_same: bool) {
        self.flags |= if is_same { SAME_MODE } else { 0 };
    }

    #[inline(always)]
    pub fn has_same_mode(&self) -> bool {
        self.flags & SAME_MODE != 0
    }

    #[inline(always)]
    pub fn keep_unannounced(&mut self) {
        self.flags &= !ANNOUNCED;
    }

    #[inline(always)]
    pub fn is_silent(&self) -> bool {
        self.flags & SILENT != 0
    }

    /// Whether it may have to be recorded if it is allowed.
    #[inline(always)]
    pub fn is_announced(&self) -> bool {
        self.flags & ANNOUNCED != 0
    }

    #[inline(always)]
    pub fn touches_workspace(&self) -> bool {
        self.found[0].area == Area::WORKSPACE || self.found[1].area == Area::WORKSPACE
    }
}
