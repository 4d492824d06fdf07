//! The tree of mounts.

use fs_common::fields::Field;

use super::files::Dentry;
use super::read::{Probed, Reader, field, member, probe};

const CHILDREN: i16 = Field::MountChildren.marker();
const SIBLINGS: i16 = Field::MountSiblings.marker();

/// A `struct mnt_namespace`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mounts(pub u64);

impl Mounts {
    #[inline(always)]
    pub fn root(self) -> Mount {
        Mount(field!(Probed, u64, self.0, MountsRoot))
    }

    /// Takes a value that no namespace has had whenever a mount comes or goes. It starts at zero.
    #[inline(always)]
    pub fn event(self) -> u64 {
        field!(Probed, u64, self.0, MountsEvent)
    }
}

/// A `struct mount`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Mount(u64);

impl Mount {
    /// One that no tree holds.
    pub const NONE: Self = Self(0);

    /// The mount that a `struct path` is in.
    #[inline(always)]
    pub fn of(path: u64) -> Self {
        Self::around::<{ Field::MountPublic.marker() }>(field!(Probed, u64, path, PathMount))
    }

    #[inline(always)]
    pub fn root(self) -> Dentry<Probed> {
        Dentry::at(field!(Probed, u64, self.0, MountRoot))
    }

    #[inline(always)]
    pub fn parent(self) -> Self {
        Self(field!(Probed, u64, self.0, MountParent))
    }

    /// What it covers in its parent.
    #[inline(always)]
    pub fn point(self) -> Dentry<Probed> {
        Dentry::at(field!(Probed, u64, self.0, MountPoint))
    }

    #[inline(always)]
    pub fn first_child(self) -> Option<Self> {
        self.child_after(member::<CHILDREN>(self.0))
    }

    #[inline(always)]
    pub fn next_sibling(self) -> Option<Self> {
        self.parent().child_after(member::<SIBLINGS>(self.0))
    }

    /// The child that follows the `struct list_head` at `link`, unless the list ends there.
    #[inline(always)]
    fn child_after(self, link: u64) -> Option<Self> {
        let next: u64 = probe(link);
        (next != member::<CHILDREN>(self.0)).then(|| Self::around::<SIBLINGS>(next))
    }

    /// The mount whose member `AT` is at `address`.
    #[inline(always)]
    fn around<const AT: i16>(address: u64) -> Self {
        Self(address.wrapping_sub(member::<AT>(0)))
    }
}
