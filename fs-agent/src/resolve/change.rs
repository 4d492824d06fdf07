//! Making and removing names, and changing a file's metadata.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::PoisonError;

use fs_common::rules::Operation;
use rustix::fs::{Access, AtFlags, FileType, Mode, OFlags, ResolveFlags, StatVfsMountFlags};
use rustix::io::{Errno, Result};

use super::walk::{Entry, Walk, end_of_last_climb};
use super::{Found, HOLD, Location, Proxy};

/// The room for a path in a `sockaddr_un`.
const SOCKET_PATH_MAX: usize = 108;

impl Proxy<'_> {
    /// Makes a folder.
    pub fn mkdir(self, at: Location, mode: Mode) -> Result<()> {
        let entry = self.entry(at)?;
        let make = || rustix::fs::mkdirat(&entry.folder, &entry.written, mode);
        self.make(Operation::Mkdir, &entry, || self.with_umask(make))
    }

    /// Makes a file, a FIFO, a socket or a device.
    pub fn mknod(self, at: Location, kind: FileType, mode: Mode, device: u64) -> Result<()> {
        match kind {
            FileType::Directory => return Err(Errno::PERM),
            FileType::Symlink | FileType::Unknown => return Err(Errno::INVAL),
            _ => {}
        }
        let entry = self.entry(at)?;
        let make = || rustix::fs::mknodat(&entry.folder, &entry.written, kind, mode, device);
        self.make(Operation::Create, &entry, || self.with_umask(make))
    }

    /// Makes a symlink.
    pub fn symlink(self, text: &[u8], at: Location) -> Result<()> {
        if text.is_empty() {
            return Err(Errno::NOENT);
        }
        let entry = self.entry(at)?;
        let _arriving = self.resolver.arrivals.read().unwrap_or_else(PoisonError::into_inner);
        let make = || rustix::fs::symlinkat(text, &entry.folder, &entry.written);
        self.make(Operation::Symlink, &entry, make)
    }

    /// Judges a new socket at a path, and has `bind` bind it to a path that leads there. This
    /// changes the current folder of this process, and returns the new file, held.
    ///
    /// `bind` cannot start from a descriptor, and programs read the path back. So it gets the
    /// caller's own text where that passes through no link, and no link can arrive meanwhile.
    pub fn bind(self, at: Location, bind: impl FnOnce(&[u8]) -> Result<()>) -> Result<OwnedFd> {
        let _frozen = self.resolver.arrivals.write().unwrap_or_else(PoisonError::into_inner);
        let mut walk = Walk::new(self, at, ResolveFlags::empty())?;
        let entry = walk.entry(walk.start()?, at.path)?;
        let is_plain =
            walk.links == 0 && end_of_last_climb(at.path) == 0 && self.caller.root()?.is_none();
        let resolved = entry.folder.name.join(entry.bare());
        let (from, path): (_, &[u8]) = match resolved.path() {
            _ if is_plain => (at.folder, at.path),
            Some(path) if path.len() < SOCKET_PATH_MAX => (None, path),
            _ => (Some(entry.folder.as_fd()), entry.bare()),
        };
        let root = self.resolver.root.as_fd();
        let made = self.make(Operation::Create, &entry, || {
            rustix::process::fchdir(from.unwrap_or(root))?;
            self.with_umask(|| bind(path)).and(rustix::process::fchdir(root))
        });
        made.map_err(|error| if error == Errno::EXIST { Errno::ADDRINUSE } else { error })?;
        rustix::fs::openat(&entry.folder, entry.bare(), HOLD | OFlags::NOFOLLOW, Mode::empty())
    }

    /// Removes a name, which must be a folder if `is_folder` and otherwise must not.
    pub fn remove(self, at: Location, is_folder: bool) -> Result<()> {
        let entry = self.entry(at)?;
        let (operation, flags) = if is_folder {
            (Operation::Rmdir, AtFlags::REMOVEDIR)
        } else {
            (Operation::Unlink, AtFlags::empty())
        };
        let remove = || rustix::fs::unlinkat(&entry.folder, &entry.written, flags);
        if !entry.is_ordinary() {
            return remove();
        }
        let sooner = || {
            check_mounted_writable(&entry.folder)?;
            match entry.occupant()?.ok_or(Errno::NOENT)?.file_type {
                _ if is_folder => Ok(()),
                FileType::Directory => Err(Errno::ISDIR),
                _ if entry.has_slash() => Err(Errno::NOTDIR),
                _ => Ok(()),
            }
        };
        let ruling = self.hear(operation, &entry.folder.child(entry.bare())).enforce(sooner)?;
        if !ruling.needs_origin {
            return ruling.carry_out(remove);
        }
        ruling.carry_out(|| self.removing(&entry, remove))
    }

    /// Sets the size of a file.
    pub fn truncate(self, file: &Found, size: u64) -> Result<()> {
        match file.status.file_type {
            FileType::RegularFile => {}
            FileType::Directory => return Err(Errno::ISDIR),
            _ => return Err(Errno::INVAL),
        }
        let ruling = self.hear(Operation::Truncate, &file.subject());
        ruling
            .enforce(|| self.check_access(file, Access::WRITE_OK))?
            .carry_out(|| rustix::fs::ftruncate(self.resolver.reopen(file, OFlags::WRONLY)?, size))
    }

    /// Sets the mode of a file.
    pub fn chmod(self, file: &Found, mode: Mode) -> Result<()> {
        let mut subject = file.subject().with_contents(file.status.file_type.is_dir());
        subject.has_same_mode = mode == file.status.mode;
        let ruling =
            self.hear(Operation::Chmod, &subject).enforce(|| check_mounted_writable(file))?;
        ruling.carry_out(|| match file.status.file_type {
            FileType::Symlink => Err(Errno::OPNOTSUPP),
            _ => rustix::fs::chmod(file.handle(), mode),
        })
    }

    /// Judges `operation`, a change to a file's metadata, and has `act` make it.
    pub fn change<T>(
        self,
        operation: Operation,
        file: &Found,
        act: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let subject = file.subject().with_contents(file.status.file_type.is_dir());
        self.hear(operation, &subject).enforce(|| check_mounted_writable(file))?.carry_out(act)
    }

    fn make(
        self,
        operation: Operation,
        at: &Entry,
        act: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // Most folders that tools ask for are there already, which spares looking up the umask.
        check_vacant(at, operation == Operation::Mkdir)?;
        let ruling = self.hear(operation, &at.folder.child(at.bare())).enforce(|| Ok(()))?;
        if !ruling.needs_origin {
            return ruling.carry_out(act);
        }
        ruling.carry_out(|| self.making(|| act().map(|()| self.remember_sole(at))))
    }
}

/// What the kernel checks before it lets a new name be judged.
pub(super) fn check_vacant(entry: &Entry, for_folder: bool) -> Result<()> {
    if !entry.is_ordinary() || entry.occupant()?.is_some() {
        return Err(Errno::EXIST);
    }
    if entry.has_slash() && !for_folder {
        return Err(Errno::NOENT);
    }
    check_mounted_writable(&entry.folder)
}

pub(super) fn check_mounted_writable(file: &Found) -> Result<()> {
    let read_only = rustix::fs::fstatvfs(file)?.f_flag.contains(StatVfsMountFlags::RDONLY);
    if read_only { Err(Errno::ROFS) } else { Ok(()) }
}
