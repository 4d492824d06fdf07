//! Passwords in reflogs and `FETCH_HEAD`: `git pull URL` records its command line.
//!
//! Git cannot commit without its reflog, so the password is overwritten where it stands. The file
//! keeps its length, and a line that git appends meanwhile is not lost.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::scan::{ENTRIES_MAX, GitFolder, Kind, Scan, Unsearched, link_to};
use super::secrets;

/// Past this many reflogs that cannot be searched, one rule closes their folder.
const CLOSED_MAX: usize = 100;

/// A log with passwords in it.
pub(super) struct Log {
    pub real: PathBuf,
    file: File,
    logins: Vec<Range<u64>>,
}

impl Log {
    fn at(scan: &mut Scan<'_>, path: &Path) -> Option<Self> {
        // Through a link, a run could have any other file overwritten.
        let (mut file, real) = scan.open(path, Kind::Log).filter(|(_, real)| real == path)?;
        let logins = logins(&mut file).inspect_err(|_| scan.give_up(path, Unsearched::Unreadable));
        let logins = logins.ok().filter(|logins| !logins.is_empty())?;
        Some(Self { real, file: file.into_inner(), logins })
    }

    /// Overwrites each login, and its `@`, with asterisks.
    pub fn mask(&self) -> io::Result<()> {
        if self.file.metadata()?.nlink() != 1 {
            return Err(io::ErrorKind::TooManyLinks.into());
        }
        let file = File::options().write(true).open(link_to(&self.file))?;
        self.logins.iter().try_for_each(|login| {
            file.write_all_at(&login.clone().map(|_| b'*').collect::<Vec<_>>(), login.start)
        })
    }
}

fn logins(log: impl io::Read) -> io::Result<Vec<Range<u64>>> {
    let mut reader = BufReader::with_capacity(64 << 10, log);
    let (mut found, mut offset, mut lines) = (Vec::new(), 0, Vec::new());
    // Whole lines, many at a time.
    while !reader.fill_buf()?.is_empty() {
        lines.clear();
        lines.extend_from_slice(reader.buffer());
        reader.consume(lines.len());
        reader.read_until(b'\n', &mut lines)?;
        let in_file = |login: Range<usize>| offset + login.start as u64..offset + login.end as u64;
        found.extend(secrets::logins(&lines).map(in_file));
        offset += lines.len() as u64;
    }
    Ok(found)
}

/// The logs of `folder` that hold a password. A pull is recorded for `HEAD` too, so the other
/// reflogs are searched only if that one has a password, or if `is_suspect`. It comes last, so that
/// a launch that is killed half-way leaves the next one a reason to look.
pub(super) fn with_passwords(
    scan: &mut Scan<'_>,
    folder: &GitFolder,
    is_suspect: bool,
) -> Vec<Log> {
    let (head_path, top) = (folder.own.join("logs/HEAD"), folder.common.join("logs/refs"));
    let head = Log::at(scan, &head_path);
    let mut logs = Vec::from_iter(Log::at(scan, &folder.own.join("FETCH_HEAD")));
    let is_suspect = is_suspect && folder.own == folder.common
        || head.is_some()
        || scan.unsearched.contains_key(&head_path);
    let mut pending = if is_suspect { scan.list(&top) } else { Vec::new() };
    let (mut looked_at, closed_before) = (0, scan.unsearched.len());
    while let Some((path, kind)) = pending.pop() {
        looked_at += 1;
        if looked_at > ENTRIES_MAX || scan.unsearched.len() > closed_before + CLOSED_MAX {
            scan.give_up(&top, Unsearched::TooLarge);
            break;
        } else if kind.is_dir() {
            pending.extend(scan.list(&path));
        } else if kind.is_file() {
            logs.extend(Log::at(scan, &path));
        }
    }
    logs.extend(head);
    logs
}
