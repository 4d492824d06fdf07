//! The rules that depend on the file at a path, and not on the path alone: on whether the run made
//! it, on its mode, and on its other names. They are asked once [`crate::rules`] allows the path.

#![expect(
    clippy::inline_always,
    reason = "the kernel rejects the BTF of a function that returns an enum with data"
)]

use crate::automaton::Rights;
use crate::rules::{Kind, Operation, Reason, Side};

/// In a mode: anyone may pass through the folder.
pub const OTHERS_SEARCH: u32 = 0o001;
const OTHERS_READ: u32 = 0o004;

/// What others need in order to read a `kind` of file. A folder that they could only list would
/// still hide its files.
#[inline(always)]
pub fn others_read(kind: Kind) -> u32 {
    if kind == Kind::Folder { OTHERS_READ | OTHERS_SEARCH } else { OTHERS_READ }
}

/// What stands at a path. Each answer may be costly, so it is asked for only when it matters.
pub trait File {
    /// Whether there is a file, it still has a name, and the run neither made it nor gave it a
    /// new name while it had only one.
    fn is_foreign(&self) -> bool;

    /// Whether it is a regular file that has a name other than this path.
    fn has_other_names(&self) -> bool;

    /// Whether [`is_private`] holds for it, with [`others_read`].
    fn is_private(&self) -> bool;

    /// Whether [`is_private`] holds, with [`OTHERS_SEARCH`], for a foreign folder above it.
    fn is_in_private_folder(&self) -> bool;
}

/// Whether a caller could have the `access` of others to a file of this `mode` only as its owner.
/// What another user shares with a group is not private. What the caller owns is, as root owns
/// `/etc/shadow`.
#[inline(always)]
pub fn is_private(mode: u32, access: u32, is_owner: bool) -> bool {
    let missing = access & !mode;
    missing != 0 && (is_owner || missing & !(mode >> 3) != 0)
}

/// Whether `operation` is refused on private files at a path with these `rights`.
#[inline(always)]
pub fn spares_private(operation: Operation, rights: Rights) -> bool {
    if operation.is_change() {
        !rights.contains(Rights::CHANGE_PRIVATE)
    } else {
        !rights.contains(Rights::READ_PRIVATE) && operation.needs() == Some(Rights::READ)
    }
}

/// Whether the run's own files must be told from others' at a path with these `rights`.
#[inline(always)]
pub fn needs_origin(rights: Rights) -> bool {
    !rights.contains(Rights::CHANGE_PRIVATE.with(Rights::CHANGE_EXISTING))
}

/// Whether `operation` changes a file under all of its names.
#[inline(always)]
pub fn changes_in_place(operation: Operation) -> bool {
    use Operation::{Chmod, Chown, Flags, Truncate, Utimes, Write, Xattr};
    matches!(operation, Write | Truncate | Utimes | Chmod | Chown | Xattr | Flags)
}

/// Judges `operation` on the `file` at a path whose `rights` allow it. `guards_links` is false
/// outside the workspace of a container, which is left to its own mounts. It is also false for a
/// `chmod` to the mode that the file has, which pnpm makes on every program that it links.
///
/// # Errors
/// The reason for refusing it.
#[inline(always)]
pub fn judge(
    operation: Operation,
    side: Side,
    rights: Rights,
    guards_links: bool,
    file: &impl File,
) -> Result<(), Reason> {
    if spares_private(operation, rights)
        && (file.is_private() && file.is_foreign() || file.is_in_private_folder())
    {
        return Err(Reason::Private);
    }
    let refusal = if rights.contains(Rights::CHANGE_EXISTING) {
        let is_shared = guards_links && changes_in_place(operation) && file.has_other_names();
        if is_shared { Reason::HardLink } else { return Ok(()) }
    } else {
        match (operation, side) {
            // Git renews the time of an object in place of writing it again. Only an empty folder
            // can be removed.
            (Operation::Utimes | Operation::Rmdir, _) => return Ok(()),
            (Operation::Link, Side::Source) => Reason::ReadOnlySource,
            _ if operation.is_change() => Reason::GitObject,
            _ => return Ok(()),
        }
    };
    if file.is_foreign() { Err(refusal) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The answers, in the order of the trait's methods.
    struct Fixed([bool; 4]);

    impl File for Fixed {
        fn is_foreign(&self) -> bool {
            self.0[0]
        }
        fn has_other_names(&self) -> bool {
            self.0[1]
        }
        fn is_private(&self) -> bool {
            self.0[2]
        }
        fn is_in_private_folder(&self) -> bool {
            self.0[3]
        }
    }

    #[test]
    fn a_group_shares_only_what_the_caller_does_not_own() {
        assert!(is_private(0o640, OTHERS_READ, true));
        assert!(!is_private(0o640, OTHERS_READ, false));
        assert!(is_private(0o600, OTHERS_READ, false));
        assert!(!is_private(0o711, OTHERS_SEARCH, true));
        assert!(is_private(0o744, others_read(Kind::Folder), true));
    }

    #[test]
    fn a_grant_to_read_private_files_does_not_let_them_be_changed() {
        let (rights, file) =
            (Rights::ALL.without(Rights::CHANGE_PRIVATE), Fixed([true, false, true, false]));
        let verdict = |operation| judge(operation, Side::Source, rights, true, &file);
        assert_eq!(verdict(Operation::Read), Ok(()));
        assert_eq!(verdict(Operation::Unlink), Err(Reason::Private));
    }

    #[test]
    fn a_file_with_other_names_can_be_replaced_but_not_changed() {
        let file = Fixed([true, true, false, false]);
        let verdict =
            |operation, guards| judge(operation, Side::Target, Rights::ALL, guards, &file);
        assert_eq!(verdict(Operation::Chmod, true), Err(Reason::HardLink));
        assert_eq!(verdict(Operation::Chmod, false), Ok(()));
        assert_eq!(verdict(Operation::Rename, true), Ok(()));
    }
}
