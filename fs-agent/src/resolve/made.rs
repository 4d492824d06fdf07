//! The files that a run counts as its own, where [`fs_common::ownership`] needs to know.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, StatxFlags};

use super::judge::Ward;
use super::walk::Entry;
use super::{Found, Identity, Proxy, Result, Status};
use crate::sync::lock;
use crate::sys;

/// What tells a file from a later one that is given its inode number. Some filesystems lack the
/// time, which is also coarse, and others lack the handle.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Birth {
    time: Option<(i64, u32)>,
    handle: Option<Box<[u8]>>,
}

impl Birth {
    fn of(file: BorrowedFd) -> Self {
        let status = rustix::fs::statx(file, c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME);
        let time = status.ok().map(|status| (status.stx_btime.tv_sec, status.stx_btime.tv_nsec));
        Self { time, handle: sys::handle::of(file).ok() }
    }
}

/// One run's files.
#[derive(Debug, Default)]
pub(super) struct MadeFiles(Mutex<FxHashMap<Identity, Birth>>);

impl Proxy<'_> {
    /// Whether `file` has a name, and is not the own file of the run that `ward` governs.
    pub(super) fn is_foreign(self, ward: &Ward, file: BorrowedFd) -> bool {
        let Ok(status) = Status::of(file) else { return true };
        let is_own = || {
            let known = lock(&ward.made.0).get(&status.identity).cloned();
            known.is_some_and(|known| known == Birth::of(file))
        };
        if status.links == 0 || is_own() {
            return false;
        }
        // Another thread may have made it a moment ago, or removed it.
        drop(self.resolver.making.write().unwrap_or_else(PoisonError::into_inner));
        !is_own() && !Status::of(file).is_ok_and(|status| status.links == 0)
    }

    /// Counts `file` as the own file of each run that the caller is in.
    pub(super) fn remember(self, file: impl AsFd) {
        let Ok(status) = Status::of(&file) else { return };
        let birth = Birth::of(file.as_fd());
        for ward in self.caller.wards() {
            lock(&ward.made.0).insert(status.identity, birth.clone());
        }
    }

    /// The same for the file at `entry`, unless it has other names.
    pub(super) fn remember_sole(self, entry: &Entry) {
        let file = self.occupant(&entry.folder, entry.bare());
        file.into_iter()
            .filter(|file| !self.has_other_names(file))
            .for_each(|file| self.remember(file));
    }

    /// Runs `make`, which makes a file and has it remembered, as one step for [`Self::is_foreign`].
    pub(super) fn making<T>(self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let _making = self.resolver.making.read().unwrap_or_else(PoisonError::into_inner);
        make()
    }

    /// Runs `remove`, and forgets the file at `entry` if that has taken its last name.
    pub(super) fn removing(self, entry: &Entry, remove: impl FnOnce() -> Result<()>) -> Result<()> {
        // While it is held, no new file can get its number.
        let held: Option<Found> = self.occupant(&entry.folder, entry.bare()).ok();
        remove()?;
        if let Some(file) = held.filter(|file| Status::of(file).is_ok_and(|it| it.links == 0)) {
            for ward in self.caller.wards() {
                lock(&ward.made.0).remove(&file.status.identity);
            }
        }
        Ok(())
    }
}
