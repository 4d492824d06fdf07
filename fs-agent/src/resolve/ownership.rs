//! Finds out what [`fs_common::ownership`] asks about a file.

use std::cell::OnceCell;
use std::os::fd::{AsFd, BorrowedFd};

use bstr::ByteSlice;
use fs_common::automaton::Rights;
use fs_common::ownership::{self, OTHERS_SEARCH, others_read};
use fs_common::rules::{Operation, Reason, Side};
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::folder_set::parent;
use super::judge::{Position, Subject, Ward};
use super::name::hold_exactly;
use super::{Found, HOLD, Name, Proxy, Result, Status};
use crate::layout::Place;

/// How often a file may be renamed while it is examined.
const RENAMES_MAX: usize = 100;

/// A position in the tree, as one run sees it.
struct Examined<'a> {
    proxy: Proxy<'a>,
    ward: &'a Ward,
    position: Position<'a>,
    /// Whether the run can move the folders above it.
    is_writable: bool,
    occupant: OnceCell<Result<Found<'a>>>,
}

impl<'a> Proxy<'a> {
    /// Judges `operation` by the file at `position`, whose name `place` has `rights` that allow it.
    pub(super) fn judge_file(
        self,
        ward: &'a Ward,
        (operation, side): (Operation, Side),
        (place, rights): (&Place, Rights),
        &Subject { position, has_same_mode, .. }: &Subject<'a>,
    ) -> Result<(), Reason> {
        let is_governed =
            matches!(place, Place::Workspace(_)) || ward.confinement().terms().governs_host();
        let is_writable = rights.contains(Rights::WRITE);
        let file = Examined { proxy: self, ward, position, is_writable, occupant: OnceCell::new() };
        ownership::judge(operation, side, rights, is_governed && !has_same_mode, &file)
    }

    /// The file that has `name` in `folder`, which is not followed.
    pub(super) fn occupant(self, folder: &Found, name: &[u8]) -> Result<Found<'a>> {
        let held = rustix::fs::openat(folder, name, HOLD | OFlags::NOFOLLOW, Mode::empty())?;
        self.resolver.identify(held, folder.name.join(name))
    }

    /// Whether `file` is a regular one with a name other than that by which it was found. It may
    /// have lost that name since, and then has one link fewer.
    pub(super) fn has_other_names(self, file: &Found) -> bool {
        let Name::Path(mut path) = file.name.clone() else { return false };
        if !file.status.file_type.is_file() || file.status.links != 1 {
            return file.status.file_type.is_file() && file.status.links > 1;
        }
        for _ in 0..RENAMES_MAX {
            // A removal lowers the count of links before the name goes, all under the folder's
            // lock. This waits for that lock, and fails because of the slash.
            let locked = [path.trim_start_with(|char| char == '/'), b"/"].concat();
            _ = rustix::fs::unlinkat(&self.resolver.root, locked, AtFlags::empty());
            match self.resolver.link_of(file.as_fd()) {
                Ok(now) if now == path => return false,
                Ok(now) if now.ends_with(super::name::DELETED) => break,
                Ok(now) => path = now.into(),
                Err(_) => break,
            }
        }
        !Status::of(file).is_ok_and(|status| status.links == 0)
    }
}

fn is_private(status: &Status, access: u32) -> bool {
    let is_owner = || status.owner == rustix::process::geteuid().as_raw();
    let mode = status.mode.bits();
    mode & access != access && ownership::is_private(mode, access, is_owner())
}

impl Examined<'_> {
    /// What `test` says of the file. False if there is none, and true if it cannot be examined.
    fn test(&self, test: impl FnOnce(&Found) -> bool) -> bool {
        match self.position {
            Position::File(file) => test(file),
            Position::Entry(folder, name) => {
                match self.occupant.get_or_init(|| self.proxy.occupant(folder, name)) {
                    Ok(file) => test(file),
                    // With the other two, the operation itself fails.
                    Err(errno) => {
                        !matches!(*errno, Errno::NOENT | Errno::ACCESS | Errno::NAMETOOLONG)
                    }
                }
            }
        }
    }

    /// Whether `folder`, or one above it in its mount, is private and foreign. The run can move no
    /// such folder, nor anything in one, so it cannot lead the search past it.
    fn is_closed(&self, folder: BorrowedFd) -> Result<bool> {
        let (mut steps, mut status) = (Vec::new(), Status::of(folder)?);
        loop {
            if is_private(&status, OTHERS_SEARCH) {
                let hold = || rustix::fs::openat(folder, &steps, HOLD, Mode::empty());
                let above = (!steps.is_empty()).then(hold).transpose()?;
                if self.proxy.is_foreign(self.ward, above.as_ref().map_or(folder, AsFd::as_fd)) {
                    return Ok(true);
                }
            }
            steps.extend_from_slice(b"../");
            let above = Status::at(folder, &steps)?;
            if above.mount != status.mount || above.identity == status.identity {
                return Ok(false);
            }
            status = above;
        }
    }

    /// [`Self::is_closed`] for the folder that holds `file`.
    fn is_closed_above(&self, file: &Found) -> Result<bool> {
        let (resolver, mut name) = (self.proxy.resolver, file.name.clone());
        for _ in 0..RENAMES_MAX {
            let Some(path) = name.path() else { break };
            let is_mounted = file.mount.is_some_and(|mount| mount.point == path);
            let Some(above) = parent(path).filter(|_| !is_mounted) else { return Ok(false) };
            if !self.is_writable && self.ward.public_folders.contains(above) {
                return Ok(false);
            }
            let last = path.rsplit_str("/").next().unwrap_or_default();
            if let Ok(folder) = hold_exactly(resolver.root.as_fd(), above, OFlags::DIRECTORY)
                && Status::at(&folder, last).is_ok_and(|it| it.identity == file.status.identity)
            {
                let is_closed = self.is_closed(folder.as_fd())?;
                if !is_closed && !self.is_writable {
                    self.ward.public_folders.insert(above);
                }
                return Ok(is_closed);
            }
            // The run cannot remove a name in a private folder, and does not have one open.
            if resolver.link_of(file.as_fd())?.ends_with(super::name::DELETED) {
                let folder = hold_exactly(resolver.root.as_fd(), above, OFlags::DIRECTORY);
                return folder.map_or(Ok(false), |folder| self.is_closed(folder.as_fd()));
            }
            name = resolver.name_of(file.as_fd())?;
        }
        Err(Errno::AGAIN)
    }
}

impl ownership::File for Examined<'_> {
    fn is_foreign(&self) -> bool {
        self.test(|file| self.proxy.is_foreign(self.ward, file.as_fd()))
    }

    fn has_other_names(&self) -> bool {
        self.test(|file| self.proxy.has_other_names(file))
    }

    fn is_private(&self) -> bool {
        self.test(|file| is_private(&file.status, others_read(file.status.kind())))
    }

    fn is_in_private_folder(&self) -> bool {
        match self.position {
            Position::File(file) => self.is_closed_above(file),
            Position::Entry(folder, _) => self.is_closed(folder.as_fd()),
        }
        .unwrap_or(true)
    }
}
