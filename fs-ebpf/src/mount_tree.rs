//! Walks over a tree of mounts, one step for each turn of a loop. Nothing is locked, so a walk
//! that meets a change may stop short.

use crate::kernel::{Dentry, Mount, Probed};

/// Enough for each of the mounts that a namespace may have by default, and the paths to some.
pub const TURNS: u32 = 400_000;

/// What a [`Tour`] has come to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Visit {
    /// A mount, before those inside it.
    Entered,
    /// The same mount, after those inside it.
    Left,
    /// Every mount has been seen.
    Finished,
    /// A mount has been taken out of the tree.
    Lost,
}

/// A walk down from one mount.
#[repr(C)]
pub struct Tour {
    pub top: Mount,
    pub at: Mount,
    /// Not zero if `at` and all inside it have been seen.
    is_leaving: u64,
}

impl Tour {
    /// It has entered `top`.
    #[inline(always)]
    pub fn from(top: Mount) -> Self {
        Self { top, at: top, is_leaving: 0 }
    }

    #[inline(always)]
    pub fn advance(&mut self) -> Visit {
        let next = match self.is_leaving {
            0 => self.at.first_child(),
            _ if self.at == self.top => return Visit::Finished,
            _ if self.at.parent() == self.at => return Visit::Lost,
            _ => self.at.next_sibling(),
        };
        let Some(next) = next else {
            if self.is_leaving != 0 {
                self.at = self.at.parent();
            }
            self.is_leaving = 1;
            return Visit::Left;
        };
        (self.at, self.is_leaving) = (next, 0);
        Visit::Entered
    }
}

/// A walk up from the root of a mount, along the path by which it is reached.
#[repr(C)]
pub struct Climb {
    /// [`Mount::NONE`] once the walk has ended.
    mount: Mount,
    pub dentry: Dentry<Probed>,
}

impl Climb {
    #[inline(always)]
    pub fn ended() -> Self {
        Self { mount: Mount::NONE, dentry: Dentry::at(0) }
    }

    #[inline(always)]
    pub fn from(mount: Mount) -> Self {
        Self { mount, dentry: mount.root() }
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.mount == Mount::NONE
    }

    /// Whether the dentry's name is part of the path. That of a mount's root is not.
    #[inline(always)]
    pub fn is_at_name(&self) -> bool {
        self.dentry.address() != self.mount.root().address()
    }

    /// Goes to the folder above or to the mount point, or ends at the root of `top`.
    #[inline(always)]
    pub fn advance(&mut self, top: Mount) {
        let (parent, above) = (self.dentry.parent(), self.mount.parent());
        if self.is_at_name() && parent.address() != self.dentry.address() {
            self.dentry = parent;
        } else if self.mount == top || above == self.mount {
            self.mount = Mount::NONE;
        } else {
            (self.dentry, self.mount) = (self.mount.point(), above);
        }
    }
}
