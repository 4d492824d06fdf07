//! Opening a file and listing a folder.

use std::fs::File;
use std::time::Instant;

use fs_common::rules::Operation;
use rustix::fs::{AtFlags, Dir, DirEntry, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::visit::Visit;
use super::{BUDGET, Entry, Flag, Gateway, Kind, OVER_BUDGET, Stop};
use crate::resolve::{Found, How, Manner};
use crate::text::Bytes;

/// The most entries that a listed folder may have, whether or not the run may read them.
pub const ENTRIES_MAX: usize = 250_000;

impl Gateway<'_> {
    /// Opens the very file that was judged, whatever happens to the path meanwhile. A new file gets
    /// the permission bits of `mode`, less the umask.
    ///
    /// # Errors
    /// As `open` would in the run, and `ENXIO` for a FIFO, a socket or a device.
    pub fn open(&self, path: &[u8], flags: &[Flag], mode: u32) -> Result<File, Stop> {
        let writes = flags.contains(&Flag::Write) || flags.contains(&Flag::Append);
        let flags = flags.iter().map(|flag| match flag {
            Flag::Read if writes => OFlags::RDWR,
            Flag::Read => OFlags::RDONLY,
            Flag::Write => OFlags::empty(),
            Flag::Append => OFlags::APPEND,
            Flag::Create => OFlags::CREATE,
            Flag::Exclusive => OFlags::CREATE | OFlags::EXCL,
            Flag::Truncate => OFlags::TRUNC,
            Flag::Nofollow => OFlags::NOFOLLOW,
        });
        let mut flags: OFlags = flags.collect();
        flags.set(OFlags::WRONLY, writes && !flags.contains(OFlags::RDWR));
        let how = How { mode: Mode::from_raw_mode(mode & 0o777), ..how(flags) };
        let visit = Visit::new(self, Manner::OpensFiles);
        visit.proxy().open(self.at(path), how).map(File::from).map_err(|errno| visit.stop(errno))
    }

    /// The entries of a folder that the run may read, sorted by name. A symlink is left out if it
    /// or its target is refused. Leaving an entry out is not journaled.
    ///
    /// # Errors
    /// As listing would in the run, `EFBIG` past [`ENTRIES_MAX`], and `ETIME` past the [`BUDGET`].
    pub fn list(&self, path: &[u8]) -> Result<Vec<Entry>, Stop> {
        let visit = Visit::new(self, Manner::OpensFiles);
        let list = || {
            let folder = visit.proxy().find_as(self.at(path), how(OFlags::DIRECTORY))?;
            self.readable(&folder, Dir::new(visit.proxy().open_found(&folder, OFlags::RDONLY)?)?)
        };
        list().map_err(|errno| visit.stop(errno))
    }

    fn readable(&self, folder: &Found, listing: Dir) -> Result<Vec<Entry>, Errno> {
        let (visit, deadline) = (Visit::unrecorded(self), Instant::now() + BUDGET);
        let (proxy, mut entries) = (visit.proxy(), Vec::new());
        let glance = proxy.glance(folder);
        let is_readable = |name: &[u8], kind| match &glance {
            Some(glance) if kind != Kind::Symlink => glance.grants(Operation::Read, name),
            _ => {
                let file = proxy.find_in(folder, name);
                let verdict = file.and_then(|file| proxy.judge(Operation::Read, &file));
                verdict.err().and_then(|errno| visit.stop(errno).reason).is_none()
                    && proxy.allows(Operation::Read, folder, name)
            }
        };
        let is_dots = |entry: &DirEntry| matches!(entry.file_name().to_bytes(), b"." | b"..");
        for (count, entry) in listing.filter(|it| !it.as_ref().is_ok_and(is_dots)).enumerate() {
            let entry = entry?;
            if count == ENTRIES_MAX {
                return Err(Errno::FBIG);
            } else if Instant::now() >= deadline {
                return Err(OVER_BUDGET);
            }
            let name = entry.file_name().to_bytes();
            let kind = match entry.file_type() {
                FileType::Unknown => rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)
                    .map(|status| FileType::from_raw_mode(status.st_mode)),
                known => Ok(known),
            };
            let kind = match kind {
                Err(Errno::NOENT) => continue,
                other => kind_of(other?),
            };
            if is_readable(name, kind) {
                entries.push(Entry { name: Bytes(name.into()), kind });
            }
        }
        entries.sort_unstable_by(|a, b| a.name.0.cmp(&b.name.0));
        Ok(entries)
    }
}

fn kind_of(file_type: FileType) -> Kind {
    match file_type {
        FileType::RegularFile => Kind::File,
        FileType::Directory => Kind::Folder,
        FileType::Symlink => Kind::Symlink,
        _ => Kind::Other,
    }
}

pub(super) fn how(flags: OFlags) -> How {
    How { flags, mode: Mode::empty(), resolve: ResolveFlags::empty() }
}
