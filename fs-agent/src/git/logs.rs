//! Passwords in reflogs and `FETCH_HEAD`: `git pull URL` records its command line.
//!
//! Git cannot commit without its reflog, so the password is overwritten where it stands. The file
//! keeps its length, and a line that git appends meanwhile is not lost.

use std::fs::{File, FileType};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::scan::{GitFolder, LOG_BYTES_PER_BYTE, Scan, link_to};
use super::{GitError, secrets};

/// A log with passwords in it.
pub(super) struct Log {
    pub real: PathBuf,
    file: File,
    logins: Vec<Range<u64>>,
}

impl Log {
    fn at(scan: &mut Scan<'_>, path: &Path) -> Result<Option<Self>, GitError> {
        let Some((file, real)) = scan.open(path) else { return Ok(None) };
        // Through a link, a run could have any other file overwritten.
        if real != path {
            return Ok(None);
        }
        let failed = |error| GitError::Read(path.into(), error);
        let size = file.metadata().map_err(failed)?.len();
        scan.count(path, size / LOG_BYTES_PER_BYTE)?;
        let logins = logins(io::Read::take(&file, size)).map_err(failed)?;
        Ok((!logins.is_empty()).then_some(Self { real, file, logins }))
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
) -> Result<Vec<Log>, GitError> {
    let head = Log::at(scan, &folder.own.join("logs/HEAD"))?;
    let mut logs = Vec::from_iter(Log::at(scan, &folder.own.join("FETCH_HEAD"))?);
    let is_suspect = is_suspect && folder.own == folder.common || head.is_some();
    let mut pending = Vec::from_iter(is_suspect.then(|| folder.common.join("logs/refs")));
    while let Some(inner) = pending.pop() {
        scan.count(&inner, 0)?;
        for path in scan.list(&inner, FileType::is_file) {
            logs.extend(Log::at(scan, &path)?);
        }
        pending.extend(scan.list(&inner, FileType::is_dir));
    }
    logs.extend(head);
    Ok(logs)
}
