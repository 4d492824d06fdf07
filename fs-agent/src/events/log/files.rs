//! The log's three files: making them, noticing outside changes, and setting them aside.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

pub(super) const WAL: &str = "-wal";
pub(super) const SHM: &str = "-shm";
/// A replacement that is being written.
pub(super) const DRAFT: &str = ".draft";
/// A replacement that is complete, and is not yet in place.
const READY: &str = ".new";
const DAMAGED: &str = ".damaged-";
/// So that a failing disk is not filled with copies.
const DAMAGED_KEPT: usize = 3;
/// SQLite cuts a larger write-ahead file back to this. It shortens nothing else.
pub(super) const WAL_BYTES_KEPT: u64 = 8 << 20;

pub(super) fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub(super) fn has_content(path: &Path) -> bool {
    path.metadata().is_ok_and(|status| status.len() > 0)
}

/// Makes the file, closed from the start. Closing a descriptor of an existing database would drop
/// SQLite's locks on it, so that one is left alone.
pub(super) fn create(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// SQLite gives the two files beside the log the log's own owner and mode when it makes them.
pub(super) fn restrict(path: &Path, group: Option<u32>) -> io::Result<()> {
    let mode = if group.is_some() { 0o640 } else { 0o600 };
    for file in ["", WAL, SHM].map(|suffix| beside(path, suffix)) {
        if fs::exists(&file)? {
            std::os::unix::fs::chown(&file, None, group)?;
            fs::set_permissions(&file, Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}

pub(super) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Declares the draft complete. From here on, [`install_replacement`] finishes the job even after a
/// crash.
pub(super) fn commit_draft(path: &Path) -> io::Result<()> {
    fs::rename(beside(path, DRAFT), beside(path, READY))
}

/// If a replacement is ready, sets the log aside and puts the replacement in its place.
pub(super) fn install_replacement(path: &Path) -> io::Result<()> {
    let ready = beside(path, READY);
    let Ok(made) = ready.metadata().and_then(|status| status.modified()) else { return Ok(()) };
    // A second attempt arrives at the same name.
    let time = Timestamp::try_from(made).unwrap_or_default().strftime("%Y%m%dT%H%M%S%.3fZ");
    let aside = beside(path, &format!("{DAMAGED}{time}"));
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(".".as_ref());
    // A crash must not leave the old write-ahead file beside the new log, so each step is synced.
    let sync = || File::open(folder)?.sync_all();
    sync()?;
    remove(&beside(path, SHM))?;
    for suffix in [WAL, ""] {
        let file = beside(path, suffix);
        if has_content(&file) { fs::rename(file, beside(&aside, suffix)) } else { remove(&file) }?;
    }
    sync()?;
    fs::rename(ready, path)?;
    remove_old_copies(folder, path);
    sync()
}

fn remove_old_copies(folder: &Path, path: &Path) {
    let prefix = beside(path.file_name().unwrap_or_default().as_ref(), DAMAGED);
    let times = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
        let name = entry.file_name();
        let time = name.as_encoded_bytes().strip_prefix(prefix.as_os_str().as_encoded_bytes())?;
        let time = str::from_utf8(time).ok()?.trim_end_matches(WAL);
        time.ends_with('Z').then(|| time.to_owned())
    });
    let times: std::collections::BTreeSet<String> = times.collect();
    for time in times.iter().rev().skip(DAMAGED_KEPT) {
        for suffix in ["", WAL] {
            // One that stays costs only space.
            _ = remove(&beside(path, &format!("{DAMAGED}{time}{suffix}")));
        }
    }
}

/// The status of the three files at one moment. SQLite itself notices no outside change: it goes on
/// writing to a removed file, and reads zeros from a shortened one.
#[derive(Debug, Default)]
pub(super) struct Statuses([Option<Metadata>; 3]);

impl Statuses {
    /// `None` if the disk fails, which says nothing about the files.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let [log, wal, shm] = ["", WAL, SHM].map(|suffix| match beside(path, suffix).metadata() {
            Ok(status) => Some(Some(status)),
            Err(error) => (error.kind() == io::ErrorKind::NotFound).then_some(None),
        });
        Some(Self([log?, wal?, shm?]))
    }

    /// What someone else has done to the files since `before`, in words.
    pub(super) fn change_since(&self, before: &Self, has_written: bool) -> Option<String> {
        let names = ["its file", "its write-ahead file", "its shared-memory file"];
        (0..3).find_map(|index| {
            let before = before.0[index].as_ref()?;
            let least = if index == 1 { before.len().min(WAL_BYTES_KEPT) } else { before.len() };
            // Readers write to the shared memory too.
            let is_idle = !has_written && index != 2;
            let what = match &self.0[index] {
                None => "removed",
                Some(now) if (now.dev(), now.ino()) != (before.dev(), before.ino()) => "replaced",
                Some(now) if now.len() < least && now.len() == 0 => "emptied",
                Some(now) if now.len() < least => "cut short",
                Some(now) if is_idle && now.modified().ok() != before.modified().ok() => {
                    "written by another program"
                }
                Some(_) => return None,
            };
            Some(format!("{} was {what}", names[index]))
        })
    }

    /// Whether the mapped file has shrunk since `before`. Touching the mapping would raise SIGBUS.
    pub(super) fn is_mapping_cut_since(&self, before: &Self) -> bool {
        matches!((&self.0[2], &before.0[2]), (Some(now), Some(before))
            if now.ino() == before.ino() && now.len() < before.len())
    }
}
