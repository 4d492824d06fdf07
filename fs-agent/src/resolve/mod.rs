//! Resolves a path on behalf of someone, judges it, and acts on exactly what was resolved.
//!
//! The kernel is never allowed to follow a link by itself. Each step yields a descriptor, and the
//! file is named by the steps that led to it, so the name that is judged is one that the file
//! really had. Folders move only between names with equal rights beneath them, which is why a
//! rename in the middle of a walk cannot change a verdict.
//!
//! Errors are those that the system call would give under the kernel backend: whatever the kernel
//! finds before its security hooks comes first, and a refusal is `EACCES` or `EXDEV`. All of it
//! happens with this process's own credentials.

#![forbid(unsafe_code)]
#![expect(clippy::missing_errors_doc, reason = "every error is the system call's own errno")]

mod casefold;
mod change;
mod folder_set;
mod glance;
mod judge;
mod made;
mod name;
mod open;
mod ownership;
mod rename;
#[cfg(test)]
mod tests;
mod walk;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, PoisonError, RwLock};

use fs_common::rules::Operation;
use rustc_hash::FxHashMap;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::Pid;

pub(crate) use self::casefold::CASEFOLD;
use self::folder_set::FolderSet;
pub use self::glance::Glance;
pub use self::judge::{Reach, Stream, Ward};
pub use self::name::{Found, Identity, Name, Status};
pub use self::open::How;
use crate::layout::{Layout, Mount};
use crate::observation::Attempt;

type Result<T, E = Errno> = std::result::Result<T, E>;

/// How a file is held while it is judged. It has no effect on the file and needs no permission.
const HOLD: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// How an allowed operation ends for a caller who only asks. No system call gives it.
pub const ALLOWED: Errno = Errno::from_raw_os_error(4095);

/// How far a [`Caller`]'s allowed operations go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// They are carried out.
    Acts,
    /// The same, but opening a FIFO, a socket or a device fails with `ENXIO`.
    OpensFiles,
    /// They end with [`ALLOWED`] and do nothing. A file's own mode is not looked at.
    Asks,
}

/// Someone on whose behalf paths are resolved. The defaults suit one who is not a process.
pub trait Caller {
    /// The policies that hold them, outermost first. All must allow an operation.
    fn wards(&self) -> &[Arc<Ward>];

    /// Takes a refusal by the ward at this index, or a change that was made inside its workspace.
    /// The attempt's `program` is left empty.
    fn report(&self, ward: usize, attempt: Attempt);

    /// How far their operations go.
    fn manner(&self) -> Manner {
        Manner::Acts
    }

    /// Their root folder, if it may differ from the resolver's.
    fn root(&self) -> Result<Option<OwnedFd>> {
        Ok(None)
    }

    /// The process and the thread that `/proc/self` and `/proc/thread-self` stand for.
    fn ids(&self) -> Result<(Pid, Pid)> {
        Err(Errno::NOENT)
    }

    /// Whether they may see the private entries of this process or thread in `/proc`.
    fn may_inspect(&self, _process: Pid) -> bool {
        false
    }

    /// How many of their wards, from the outermost, also hold a process that they may not inspect.
    fn shared_wards(&self, _process: Pid) -> usize {
        0
    }

    /// Their umask, which becomes this process's. `None` leaves this process's as it is.
    fn umask(&self) -> Result<Option<Mode>> {
        Ok(None)
    }

    /// The device number of their controlling terminal, if that is not this process's.
    fn terminal(&self) -> Result<Option<u64>> {
        Err(Errno::NXIO)
    }

    /// Whether they have either end of the pseudo-terminal with this index open for `operation`.
    fn holds_terminal(&self, _terminal: &Found, _index: u32, _operation: Operation) -> bool {
        false
    }

    /// Told just before a file that exists is opened for them.
    fn will_open(&self, _file: &Found) {}

    /// Whether they would wait for a FIFO's other end themselves. If so, an open that would wait
    /// gives them an `O_PATH` descriptor.
    fn takes_over_fifo(&self) -> bool {
        false
    }

    /// Told just before a step that waits for another process.
    fn will_wait(&self) {}
}

/// A path as a system call takes it.
#[derive(Clone, Copy, Debug)]
pub struct Location<'a> {
    /// Where a relative path starts. `None` is the root.
    pub folder: Option<BorrowedFd<'a>>,
    /// The path.
    pub path: &'a [u8],
}

/// A view of the files from one root, with the mounts that it had when this was made.
#[derive(Debug)]
pub struct Resolver {
    root: OwnedFd,
    /// This process's `/proc/self/fd`, through which a held file is named and reopened.
    descriptors: OwnedFd,
    mounts: FxHashMap<u64, Mount>,
    memfd_device: u64,
    proc_device: u64,
    /// Folders that tell case apart, as do all above them in their mount.
    exact_folders: FolderSet,
    /// Shared by whatever can put a symlink at a name, and taken whole to keep that from happening.
    arrivals: RwLock<()>,
    /// Shared by whatever has made a file and is yet to remember it.
    making: RwLock<()>,
    umask: RwLock<Option<Mode>>,
}

impl Resolver {
    /// A resolver for the files of `layout`, whose `/` is `root`. It does not survive a fork.
    pub fn new(root: OwnedFd, layout: &Layout) -> Result<Self> {
        let descriptors = rustix::fs::open("/proc/self/fd", HOLD, Mode::empty())?;
        let mount_id = |mount: &Mount| {
            let point = name::hold_exactly(root.as_fd(), &mount.point, OFlags::empty()).ok()?;
            Some((Status::of(&point).ok()?.mount, mount.clone()))
        };
        Ok(Self {
            mounts: layout.mounts().iter().filter_map(mount_id).collect(),
            memfd_device: Status::of(memfd_create("", MemfdFlags::CLOEXEC)?)?.identity.device,
            proc_device: Status::of(&descriptors)?.identity.device,
            root,
            descriptors,
            exact_folders: FolderSet::default(),
            arrivals: RwLock::default(),
            making: RwLock::default(),
            umask: RwLock::default(),
        })
    }

    /// The operations, as `caller` may do them.
    pub fn on_behalf_of<'a>(&'a self, caller: &'a dyn Caller) -> Proxy<'a> {
        Proxy { resolver: self, caller }
    }

    /// Opens a held file for real, with no verdict and no second look-up.
    pub fn reopen(&self, held: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
        let flags = (flags - OFlags::NOFOLLOW - OFlags::CREATE) | OFlags::CLOEXEC | OFlags::NOCTTY;
        rustix::fs::openat(&self.descriptors, number(held), flags, Mode::empty())
    }
}

/// A [`Resolver`] at work for one [`Caller`].
#[derive(Clone, Copy)]
pub struct Proxy<'a> {
    resolver: &'a Resolver,
    caller: &'a dyn Caller,
}

impl Proxy<'_> {
    /// Runs `create` under the caller's umask. Masking the mode by hand would be wrong wherever a
    /// default ACL overrides the umask, and threads cannot have their own under Docker's profile.
    fn with_umask<T>(self, create: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(wanted) = self.caller.umask()? else { return create() };
        let current = self.resolver.umask.read().unwrap_or_else(PoisonError::into_inner);
        if *current == Some(wanted) {
            return create();
        }
        drop(current);
        let mut current = self.resolver.umask.write().unwrap_or_else(PoisonError::into_inner);
        rustix::process::umask(wanted);
        *current = Some(wanted);
        create()
    }
}

/// The name of a descriptor in `/proc/self/fd`.
fn number(fd: impl AsFd) -> rustix::path::DecInt {
    rustix::path::DecInt::new(fd.as_fd().as_raw_fd())
}

/// Whether the sysctl `fs.protected_KIND` is at least `level`.
fn is_protected(kind: &str, level: u8) -> bool {
    let setting = std::fs::read(format!("/proc/sys/fs/protected_{kind}"));
    setting.map_or(true, |text| text.first() >= Some(&(b'0' + level)))
}
