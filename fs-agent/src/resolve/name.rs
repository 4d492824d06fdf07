//! What a held file is, and the path by which it is judged.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use bstr::{BStr, BString, ByteSlice};
use fs_common::PATH_MAX;
use fs_common::rules::{Kind, Reason};
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::{Errno, Result};

use super::{HOLD, Resolver, number};
use crate::layout::{Mount, below};

/// `STATX_MNT_ID_UNIQUE`, from Linux 6.8. Older kernels give an id that a later mount may reuse.
const UNIQUE_MOUNT_ID: StatxFlags = StatxFlags::from_bits_retain(0x4000);
pub(super) const DELETED: &[u8] = b" (deleted)";

/// What tells one inode from every other that exists at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub(super) device: u64,
    pub(super) inode: u64,
}

/// The part of a file's metadata that resolving needs.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// Which inode it is.
    pub identity: Identity,
    /// Its type.
    pub file_type: FileType,
    pub(super) mode: Mode,
    pub(super) owner: u32,
    /// How many names it has.
    pub links: u32,
    pub(super) mount: u64,
    /// The device that a device node stands for.
    pub(super) stands_for: u64,
}

impl Status {
    /// The status of an open or held file.
    pub fn of(fd: impl AsFd) -> Result<Self> {
        Self::at(fd, b"")
    }

    /// The status of a name in `folder`, without following it.
    pub(super) fn at(folder: impl AsFd, name: &[u8]) -> Result<Self> {
        let flags = AtFlags::EMPTY_PATH
            | AtFlags::SYMLINK_NOFOLLOW
            | AtFlags::NO_AUTOMOUNT
            | AtFlags::STATX_DONT_SYNC;
        // Asking for the times would make the next write store a finer one.
        let wanted = StatxFlags::TYPE
            | StatxFlags::MODE
            | StatxFlags::NLINK
            | StatxFlags::UID
            | StatxFlags::INO
            | StatxFlags::MNT_ID
            | UNIQUE_MOUNT_ID;
        let found = rustix::fs::statx(folder, name, flags, wanted)?;
        let device = rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor);
        Ok(Self {
            identity: Identity { device, inode: found.stx_ino },
            file_type: FileType::from_raw_mode(found.stx_mode.into()),
            mode: Mode::from_raw_mode(found.stx_mode.into()),
            owner: found.stx_uid,
            links: found.stx_nlink,
            mount: found.stx_mnt_id,
            stands_for: rustix::fs::makedev(found.stx_rdev_major, found.stx_rdev_minor),
        })
    }

    /// What the rules call this type of file.
    pub fn kind(&self) -> Kind {
        match self.file_type {
            FileType::Directory => Kind::Folder,
            FileType::Symlink => Kind::Symlink,
            _ => Kind::File,
        }
    }

    pub(super) fn is_at(&self, other: &Self) -> bool {
        self.identity == other.identity && self.mount == other.mount
    }
}

/// The name by which a file is judged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    /// An absolute path with no links, `.` or `..`. For a deleted file, its last one.
    Path(BString),
    /// A pipe, a memfd or another file that is in no folder. No policy concerns it.
    Internal,
    /// None that can be trusted, for this reason.
    Unknown(Reason),
}

impl Name {
    /// The name of `steps`, which hold no `..`, inside this folder.
    #[must_use]
    pub fn join(&self, steps: &[u8]) -> Self {
        let Self::Path(folder) = self else { return self.clone() };
        let mut path = Vec::with_capacity(folder.len() + steps.len() + 1);
        path.extend_from_slice(folder.strip_suffix(b"/").unwrap_or(folder));
        for step in steps.split(|&byte| byte == b'/').filter(|step| !matches!(*step, b"" | b".")) {
            path.push(b'/');
            path.extend_from_slice(step);
        }
        if path.is_empty() {
            path.push(b'/');
        }
        Self::Path(path.into())
    }

    /// The path, if it has one.
    pub fn path(&self) -> Option<&BStr> {
        if let Self::Path(path) = self { Some(path.as_bstr()) } else { None }
    }
}

/// A file that has been resolved. It stays the same file whatever happens to its names.
#[derive(Debug)]
pub struct Found<'a> {
    pub(super) fd: OwnedFd,
    pub(super) status: Status,
    pub(super) name: Name,
    pub(super) mount: Option<&'a Mount>,
}

impl Found<'_> {
    /// What it is.
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// The name by which it is judged.
    pub fn name(&self) -> &Name {
        &self.name
    }

    /// A path that leads this process to the very file, even if that is a symlink.
    pub fn handle(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd()).into()
    }

    /// Its path from the root of procfs, if that is where it is.
    pub(super) fn in_procfs(&self) -> Option<Name> {
        let mount = self.mount.filter(|mount| mount.kind == "proc")?;
        Some(Name::Path(mount.root.clone()).join(below(&mount.point, self.name.path()?)?))
    }
}

impl AsFd for Found<'_> {
    /// An `O_PATH` descriptor.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Resolver {
    /// Names a file that someone already holds.
    pub fn adopt(&self, fd: OwnedFd) -> Result<Found<'_>> {
        let name = self.name_of(fd.as_fd())?;
        self.identify(fd, name)
    }

    /// Accepts `name` for `fd` only if the mount table that the layout knows bears it out.
    pub(super) fn identify(&self, fd: OwnedFd, name: Name) -> Result<Found<'_>> {
        let status = Status::of(&fd)?;
        let Name::Path(path) = &name else { return Ok(Found { fd, status, name, mount: None }) };
        // A new mount namespace has copies of the known mounts, under new ids.
        let twin = || {
            let twin = Status::of(hold_exactly(self.root.as_fd(), path, OFlags::NOFOLLOW).ok()?);
            self.mounts.get(&twin.ok().filter(|twin| twin.identity == status.identity)?.mount)
        };
        let mount = self.mounts.get(&status.mount).or_else(twin);
        let name = match mount {
            Some(mount) if below(&mount.point, path).is_some() => name,
            Some(_) => Name::Unknown(Reason::Disconnected),
            None if status.identity.device == self.memfd_device => Name::Internal,
            None => Name::Unknown(Reason::UnknownMount),
        };
        Ok(Found { fd, status, name, mount })
    }

    /// The kernel's name for a file.
    pub(super) fn name_of(&self, fd: BorrowedFd) -> Result<Name> {
        let mut path = match self.link_of(fd) {
            Err(Errno::NAMETOOLONG) => return Ok(self.climb(fd).unwrap_or(TOO_DEEP)),
            other => other?,
        };
        if !path.starts_with(b"/") {
            return Ok(Name::Internal);
        }
        if path.ends_with(DELETED) {
            // A living file can have such a name too.
            let namesake = hold_exactly(self.root.as_fd(), &path, OFlags::NOFOLLOW);
            match namesake.and_then(Status::of) {
                Ok(namesake) if namesake.identity == Status::of(fd)?.identity => {}
                Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG | Errno::LOOP) => {
                    path.truncate(path.len() - DELETED.len());
                }
                Err(_) => return Ok(Name::Unknown(Reason::Unreadable)),
            }
        }
        Ok(Name::Path(path.into()))
    }

    pub(super) fn link_of(&self, fd: BorrowedFd) -> Result<Vec<u8>> {
        Ok(rustix::fs::readlinkat(&self.descriptors, number(fd), Vec::new())?.into_bytes())
    }

    /// Names a folder whose absolute path is too long for the kernel to print, though its path
    /// from the workspace may be short enough to judge.
    fn climb(&self, folder: BorrowedFd) -> Result<Name> {
        let (mut steps, mut here) = (Vec::new(), rustix::io::fcntl_dupfd_cloexec(folder, 0)?);
        while steps.len() < PATH_MAX {
            let listing = OFlags::DIRECTORY | OFlags::CLOEXEC;
            let parent = rustix::fs::openat(&here, "..", listing, Mode::empty())?;
            let child = Status::of(&here)?;
            let entry = Dir::read_from(&parent)?.flatten().find(|entry| {
                Status::at(&parent, entry.file_name().to_bytes()).is_ok_and(|it| it.is_at(&child))
            });
            steps = [b"/", entry.ok_or(Errno::NOENT)?.file_name().to_bytes(), &steps].concat();
            match self.link_of(parent.as_fd()) {
                Err(Errno::NAMETOOLONG) => here = parent,
                path => return Ok(Name::Path(path?.into()).join(&steps)),
            }
        }
        Ok(TOO_DEEP)
    }
}

const TOO_DEEP: Name = Name::Unknown(Reason::TooDeep);

/// Holds the file at the absolute `path` under `root`, through no link.
pub(super) fn hold_exactly(root: BorrowedFd, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let exactly = ResolveFlags::NO_SYMLINKS | ResolveFlags::IN_ROOT;
    rustix::fs::openat2(root, path, HOLD | flags, Mode::empty(), exactly)
}
