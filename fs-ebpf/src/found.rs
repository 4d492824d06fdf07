//! Where a dentry is, as a run sees it. Both walks end here.

use fs_common::automaton::{Rights, State, Table};
use fs_common::maps::{Anchor, AnchorKey, Area, Scope, filter_bit};
use fs_common::record::NO_PATH;
use fs_common::rules::{self, Kind, Operation, Reason, Side, Standing};

use crate::kernel::{Dentry, Reader, Task};
use crate::maps::{self, Automaton};

const NO_FAULT: u8 = u8::MAX;
const _: () = assert!(Rights::ALL.0 <= u16::MAX as u32);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Found {
    beneath: State,
    /// The [`Anchor::name`] that the path starts from, or [`NO_PATH`].
    pub anchor: u32,
    pub area: Area,
    /// The number of names below the anchor.
    pub depth: u16,
    rights: u16,
    /// The [`Reason`] why it cannot be judged, if it cannot.
    fault: u8,
    padding: u8,
}

impl Found {
    /// Something with no path, which the policy leaves alone.
    pub const OPEN: Self = Self {
        rights: Rights::ALL.0 as u16,
        beneath: State(u32::MAX),
        anchor: NO_PATH,
        area: Area::OUTSIDE,
        depth: 0,
        fault: NO_FAULT,
        padding: 0,
    };

    /// Its memory, for a walk that has not come to its end. The stack has no room for both.
    #[inline(always)]
    pub fn as_folder(&mut self) -> &mut Anchor {
        const {
            assert!(
                size_of::<Self>() == size_of::<Anchor>()
                    && align_of::<Self>() == align_of::<Anchor>()
            );
        }
        // SAFETY: both are as large, as aligned and without padding, and any bits are valid for both.
        unsafe { &mut *core::ptr::from_mut(self).cast() }
    }

    /// Something that cannot be judged.
    #[inline(always)]
    pub fn fault(reason: Reason) -> Self {
        Self { rights: 0, area: Area::NAMELESS, fault: reason as u8, ..Self::OPEN }
    }

    /// A path of `depth` names below `anchor`, whose state has been taken down them.
    #[inline(always)]
    pub fn at(automaton: Automaton, anchor: &Anchor, depth: u16) -> Self {
        Self {
            rights: automaton.rights(anchor.state).0 as u16,
            beneath: automaton.beneath(anchor.state),
            anchor: anchor.name,
            area: anchor.area,
            depth,
            padding: 0,
            fault: if anchor.area == Area::NAMELESS {
                Reason::UnknownMount as u8
            } else {
                NO_FAULT
            },
        }
    }

    /// A path that met no anchor on its way up to `top`.
    #[inline(always)]
    pub fn adrift<R: Reader>(scope: &Scope, top: Dentry<R>) -> Self {
        if top.is_disconnected() {
            Self::fault(Reason::Disconnected)
        } else if scope.flags & Scope::GOVERNS_HOST == 0 || top.is_internal() {
            Self::OPEN
        } else {
            Self::fault(Reason::UnknownMount)
        }
    }

    /// Refuses the path for `reason`.
    #[inline(always)]
    pub fn set_fault(&mut self, reason: Reason) {
        self.fault = reason as u8;
    }

    /// Whether it is [`Self::OPEN`].
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.fault == NO_FAULT && self.anchor == NO_PATH
    }

    /// Whether it is named from an anchor, and can be judged.
    #[inline(always)]
    pub fn has_path(&self) -> bool {
        self.fault == NO_FAULT && self.anchor != NO_PATH
    }

    #[inline(always)]
    pub fn rights(&self) -> Rights {
        Rights(self.rights.into())
    }

    /// Whether overlayfs is reaching its own layers for an access that was judged already.
    #[inline(always)]
    pub fn is_inner_access(&self) -> bool {
        self.area != Area::WORKSPACE && Task::current().is_lent_root()
    }

    #[inline(always)]
    fn standing(&self, side: Side) -> Result<Standing, (Reason, Side)> {
        if self.fault != NO_FAULT {
            return Err((Reason::from_code(self.fault).unwrap_or(Reason::Unreadable), side));
        }
        let anchor = self.depth == 0 && self.anchor != NO_PATH;
        Ok(Standing { rights: self.rights(), beneath: self.beneath, anchor })
    }

    /// Whether one who has this pseudo-terminal open already may open it again.
    #[inline(always)]
    pub fn admits_own_terminal(&self) -> bool {
        self.standing(Side::Source).is_ok_and(|it| rules::admits_own_terminal(it.rights))
    }

    /// Judges an operation on this path alone.
    #[inline(always)]
    pub fn judge(&self, operation: Operation) -> Result<(), (Reason, Side)> {
        rules::judge(operation, self.standing(Side::Source)?).map_err(|why| (why, Side::Source))
    }

    /// Judges a link or a rename from this path to `target`.
    #[inline(always)]
    pub fn judge_pair(
        &self,
        operation: Operation,
        kind: Kind,
        target: &Self,
    ) -> Result<(), (Reason, Side)> {
        let (source, target) = (self.standing(Side::Source)?, target.standing(Side::Target)?);
        if operation == Operation::Link {
            rules::judge_link(kind, source, target)
        } else {
            rules::judge_rename(kind, source, target)
        }
    }
}

/// The anchor at `dentry`, if it is one.
#[inline(always)]
pub fn anchor_at<R: Reader>(scope: &Scope, dentry: Dentry<R>) -> Option<Anchor> {
    let (byte, mask) = filter_bit(dentry.inode_number());
    if scope.filter[byte] & mask == 0 {
        return None;
    }
    maps::get(&maps::ANCHORS, &AnchorKey { inode: dentry.identity(), set: scope.anchors })
}
