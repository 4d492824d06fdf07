//! The rule for each operation. Every backend finds out where a file is, then asks here.

#![expect(
    clippy::inline_always,
    reason = "the kernel rejects the BTF of a function that returns an enum with data"
)]

use crate::automaton::{Rights, State};

/// Defines an enum that crosses the kernel boundary as a byte and reaches users as a word.
macro_rules! vocabulary {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum $name {
            $($(#[$about])* $variant,)*
        }

        impl $name {
            /// Every value, at the index of its code.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The value whose code, `self as u8`, this is.
            #[inline]
            pub fn from_code(code: u8) -> Option<Self> {
                $(if code == Self::$variant as u8 {
                    return Some(Self::$variant);
                })*
                None
            }

            /// The word for it in events and on the socket.
            pub const fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }
    };
}

vocabulary! {
    /// Something that a run tries to do.
    Operation {
        /// Open a file to read it.
        Read = "read",
        /// Open a folder to list it.
        List = "list",
        /// Run a file.
        Execute = "execute",
        /// Watch with inotify or fanotify.
        Watch = "watch",
        /// Open a file to write it, or with `O_TRUNC`.
        Write = "write",
        /// Set a file's size by its path.
        Truncate = "truncate",
        /// Set the times.
        Utimes = "utimes",
        /// Make a file, FIFO, socket or device.
        Create = "create",
        /// Remove a name that is not a folder.
        Unlink = "unlink",
        /// Set the mode.
        Chmod = "chmod",
        /// Set the owner or group.
        Chown = "chown",
        /// Set or remove an extended attribute or an ACL.
        Xattr = "xattr",
        /// Set inode flags, as `chattr` does.
        Flags = "flags",
        /// Make a folder.
        Mkdir = "mkdir",
        /// Remove a folder.
        Rmdir = "rmdir",
        /// Make a symlink.
        Symlink = "symlink",
        /// Make a hard link.
        Link = "link",
        /// Move or exchange a name.
        Rename = "rename",
        /// Follow a symlink.
        Follow = "follow",
        /// Connect or send to a unix socket.
        Connect = "connect",
        /// Mount something.
        Mount = "mount",
        /// Trace a process outside the run, or read its memory.
        Trace = "trace",
        /// Signal a process outside the run.
        Signal = "signal",
        /// Call `bpf()`.
        Bpf = "bpf",
        /// Start a process in another cgroup.
        Cgroup = "cgroup",
        /// Use an ioctl that works round the policy, such as `TIOCSTI`.
        Ioctl = "ioctl",
    }
}

vocabulary! {
    /// Why an operation is refused.
    Reason {
        /// The path lacks the right; the policy can name the rule.
        Policy = "policy",
        /// A symlink there would redirect a parent of a denied or protected path.
        GuardedParent = "guarded_parent",
        /// The paths beneath the folder would change their rights. Gives `EXDEV`.
        RightsChange = "rights_change",
        /// A hard link would give a read-only file a writable name. Gives `EXDEV`.
        ReadOnlySource = "read_only_source",
        /// The workspace root, a mount, or a folder above one stays where it is.
        Anchor = "anchor",
        /// The socket belongs to something outside the run.
        ForeignSocket = "foreign_socket",
        /// It would shed the policy or hand the work to something outside the run.
        Escape = "escape",
        /// The run was revoked.
        Revoked = "revoked",
        /// The path is longer than [`crate::PATH_MAX`].
        TooDeep = "too_deep",
        /// The file has no known path.
        Disconnected = "disconnected",
        /// The file is on a filesystem that was not mounted when the run began.
        UnknownMount = "unknown_mount",
        /// A folder on the path ignores case, so one file has many spellings.
        CaseInsensitive = "case_insensitive",
        /// The path kept changing while it was read.
        Unstable = "unstable",
        /// The path or the caller's arguments could not be read.
        Unreadable = "unreadable",
        /// A container was about to start without the workspace, or with an unknown mount in it.
        OtherWorkspace = "other_workspace",
        /// The file, or a folder above it, is private to its owner, and the run did not make it.
        Private = "private",
        /// The file has other names that the run did not make, and would change under those too.
        HardLink = "hard_link",
        /// The file is in git's object store, and the run did not make it.
        GitObject = "git_object",
        /// A container was about to start with a capability that makes it the host's root.
        Privileged = "privileged",
    }
}

/// `EACCES`, on every supported architecture.
pub const EACCES: i32 = 13;
/// `EXDEV`, on every supported architecture.
pub const EXDEV: i32 = 18;

impl Reason {
    /// The error that the caller gets. `EXDEV` makes `mv` and installers copy instead, so that
    /// each file is judged by itself.
    #[inline]
    pub const fn errno(self) -> i32 {
        match self {
            Self::RightsChange | Self::ReadOnlySource => EXDEV,
            _ => EACCES,
        }
    }
}

impl Operation {
    /// The right that the operation needs on its path, or on both of them. `None`: no path can
    /// allow it.
    #[inline]
    pub const fn needs(self) -> Option<Rights> {
        Some(match self {
            Self::Read | Self::List | Self::Execute | Self::Watch => Rights::READ,
            Self::Write | Self::Truncate | Self::Utimes => Rights::WRITE_DATA,
            Self::Create
            | Self::Unlink
            | Self::Link
            | Self::Rename
            | Self::Chmod
            | Self::Chown
            | Self::Xattr
            | Self::Flags => Rights::WRITE,
            Self::Mkdir | Self::Rmdir => Rights::FOLDER,
            Self::Symlink => Rights::SYMLINK,
            Self::Follow => Rights::FOLLOW,
            Self::Connect => Rights::CONNECT,
            Self::Mount | Self::Trace | Self::Signal | Self::Bpf | Self::Cgroup | Self::Ioctl => {
                return None;
            }
        })
    }

    /// Whether the operation changes the filesystem when it is allowed.
    #[inline]
    pub const fn is_change(self) -> bool {
        self as u8 >= Self::Write as u8 && self as u8 <= Self::Rename as u8
    }
}

/// What the rules need to know about one path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    /// The path's own rights.
    pub rights: Rights,
    /// Equal for two folders only if everything beneath them has the same rights, name for name.
    pub beneath: State,
    /// Whether this is the workspace root, the root of a mount, or a folder above one of them.
    pub anchor: bool,
}

/// What a name that is being linked or renamed stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Anything but a folder or a symlink.
    File,
    /// A folder.
    Folder,
    /// A symlink.
    Symlink,
}

/// One of the two paths of a link or a rename.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// The existing name.
    Source,
    /// The new name.
    Target,
}

/// Judges an operation on one path.
///
/// # Errors
/// The reason for refusing it.
#[inline(always)]
pub fn judge(operation: Operation, path: Standing) -> Result<(), Reason> {
    let Some(needed) = operation.needs() else { return Err(Reason::Escape) };
    if !path.rights.contains(needed) {
        return Err(match operation {
            Operation::Symlink if path.rights.contains(Rights::WRITE) => Reason::GuardedParent,
            Operation::Connect if path.rights.contains(Rights::FOLLOW) => Reason::ForeignSocket,
            _ => Reason::Policy,
        });
    }
    match operation {
        Operation::Unlink | Operation::Rmdir | Operation::Rename if path.anchor => {
            Err(Reason::Anchor)
        }
        _ => Ok(()),
    }
}

/// Whether a pseudo-terminal whose path has these rights may be opened by one who has either end of
/// it open already. It needs no grant, but a deny wins.
#[inline(always)]
pub fn admits_own_terminal(rights: Rights) -> bool {
    rights.contains(Rights::FOLLOW)
}

/// Judges a hard link to a `kind` of file.
///
/// # Errors
/// The reason for refusing it, and the path at fault.
#[inline(always)]
pub fn judge_link(kind: Kind, source: Standing, target: Standing) -> Result<(), (Reason, Side)> {
    judge(Operation::Read, source).map_err(|reason| (reason, Side::Source))?;
    judge_arrival(Operation::Link, kind, target)?;
    judge(Operation::Link, source).map_err(|_| (Reason::ReadOnlySource, Side::Source))?;
    judge_reach(kind, source, target)
}

/// Judges moving a `kind` of file. An exchange is two moves, one each way.
///
/// # Errors
/// The reason for refusing it, and the path at fault.
#[inline(always)]
pub fn judge_rename(kind: Kind, source: Standing, target: Standing) -> Result<(), (Reason, Side)> {
    judge(Operation::Rename, source).map_err(|reason| (reason, Side::Source))?;
    judge_arrival(Operation::Rename, kind, target)?;
    if kind == Kind::Folder && source.beneath != target.beneath {
        return Err((Reason::RightsChange, Side::Target));
    }
    // Even a folder that the run made can hold the objects of others.
    if kind == Kind::Folder && !source.rights.contains(Rights::CHANGE_EXISTING) {
        return Err((Reason::GitObject, Side::Source));
    }
    judge_reach(kind, source, target)
}

/// A symlink that arrives by link or rename redirects paths just as a new one does.
#[inline(always)]
fn judge_arrival(operation: Operation, kind: Kind, at: Standing) -> Result<(), (Reason, Side)> {
    judge(operation, at).map_err(|reason| (reason, Side::Target))?;
    if kind == Kind::Symlink {
        judge(Operation::Symlink, at).map_err(|reason| (reason, Side::Target))?;
    }
    Ok(())
}

/// Somebody else's socket must not come by a name that the run may connect to.
#[inline(always)]
fn judge_reach(kind: Kind, source: Standing, target: Standing) -> Result<(), (Reason, Side)> {
    if kind == Kind::File && target.rights.without(source.rights).contains(Rights::CONNECT) {
        return Err((Reason::ForeignSocket, Side::Target));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLOSED: Standing = Standing { rights: Rights::NONE, beneath: State(0), anchor: false };
    const OPEN: Standing = Standing { rights: Rights::ALL, ..CLOSED };
    const READ_ONLY: Standing = Standing { rights: Rights::READ.with(Rights::FOLLOW), ..CLOSED };

    #[test]
    fn a_read_only_path_refuses_every_change() {
        for &operation in Operation::ALL.iter().filter(|operation| operation.is_change()) {
            assert_eq!(judge(operation, READ_ONLY), Err(Reason::Policy), "{operation:?}");
            assert_eq!(judge(operation, OPEN), Ok(()), "{operation:?}");
        }
        assert_eq!(judge(Operation::Read, READ_ONLY), Ok(()));
    }

    #[test]
    fn no_path_allows_an_escape() {
        assert_eq!(judge(Operation::Mount, OPEN), Err(Reason::Escape));
    }

    #[test]
    fn an_anchor_is_neither_removed_nor_replaced() {
        let anchor = Standing { anchor: true, ..OPEN };
        assert_eq!(judge(Operation::Rmdir, anchor), Err(Reason::Anchor));
        assert_eq!(judge_rename(Kind::Folder, anchor, OPEN), Err((Reason::Anchor, Side::Source)));
        assert_eq!(judge_rename(Kind::Folder, OPEN, anchor), Err((Reason::Anchor, Side::Target)));
        assert_eq!(judge(Operation::Chmod, anchor), Ok(()));
    }

    #[test]
    fn only_a_folder_must_keep_what_lies_beneath_it() {
        let other = Standing { beneath: State(8), ..OPEN };
        let refusal = judge_rename(Kind::Folder, OPEN, other);
        assert_eq!(refusal, Err((Reason::RightsChange, Side::Target)));
        assert_eq!(Reason::RightsChange.errno(), EXDEV);
        assert_eq!(judge_rename(Kind::File, OPEN, other), Ok(()));
    }

    #[test]
    fn a_link_gives_exdev_only_where_a_copy_would_work() {
        let link = |source, target| judge_link(Kind::File, source, target);
        assert_eq!(link(READ_ONLY, OPEN), Err((Reason::ReadOnlySource, Side::Source)));
        assert_eq!(link(CLOSED, OPEN), Err((Reason::Policy, Side::Source)));
        assert_eq!(link(READ_ONLY, READ_ONLY), Err((Reason::Policy, Side::Target)));
    }

    #[test]
    fn a_socket_cannot_be_moved_to_a_name_that_may_be_connected_to() {
        let private = Standing { rights: Rights::ALL.without(Rights::CONNECT), ..CLOSED };
        let refusal = Err((Reason::ForeignSocket, Side::Target));
        assert_eq!(judge_rename(Kind::File, private, OPEN), refusal);
        assert_eq!(judge_link(Kind::File, private, OPEN), refusal);
        assert_eq!(judge_rename(Kind::File, OPEN, private), Ok(()));
    }

    #[test]
    fn a_symlink_cannot_reach_a_guarded_parent_by_any_route() {
        let guarded = Standing { rights: Rights::ALL.without(Rights::SYMLINK), ..CLOSED };
        let refusal = Err((Reason::GuardedParent, Side::Target));
        assert_eq!(judge(Operation::Symlink, guarded), Err(Reason::GuardedParent));
        assert_eq!(judge_rename(Kind::Symlink, OPEN, guarded), refusal);
        assert_eq!(judge_link(Kind::Symlink, OPEN, guarded), refusal);
        assert_eq!(judge_rename(Kind::File, OPEN, guarded), Ok(()));
    }
}
