//! Reads the log, whether or not the daemon is writing it.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use jiff::Timestamp;
use rusqlite::{Connection, OpenFlags};
use rustix::fs::{Access, AtFlags, CWD};
use serde::de::IgnoredAny;

use super::{LogError, SUMMARY_TIME, read_last_id, schema};
use crate::events::{Event, Label};

/// A page ends its query. An open one would keep the daemon from reusing the write-ahead log, for
/// as long as a pager holds up the output.
const PAGE_BYTES: usize = 256 << 10;

/// Which events to read.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Only those of this run.
    pub run: Option<Label>,
    /// Only those that happened at or after this time.
    pub since: Option<Timestamp>,
}

/// Goes through the log in the order in which events were stored.
#[derive(Debug)]
pub struct LogReader {
    db: Connection,
    path: PathBuf,
    filter: Filter,
    /// The last chunk that was looked at.
    after: i64,
    /// The inode of the file that is open.
    inode: Option<u64>,
    damaged_lines: u64,
}

impl LogReader {
    /// Opens the log at `path` for reading.
    ///
    /// # Errors
    /// If it is missing, closed to this user, or not a log of this version.
    pub fn open(path: &Path, filter: Filter) -> Result<Self, LogError> {
        let failed = |error| LogError::Database(path.into(), error);
        // SQLite would say only that it is unable to open the file.
        match rustix::fs::accessat(CWD, path, Access::READ_OK, AtFlags::empty()) {
            Err(rustix::io::Errno::ACCESS) => return Err(LogError::Forbidden(path.into())),
            Err(error) => return Err(LogError::Open(path.into(), io::Error::from(error))),
            Ok(()) => {}
        }
        let inode = inode(path);
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let db = Connection::open_with_flags(path, flags).map_err(failed)?;
        if schema::version(&db, path)? == 0 {
            return Err(LogError::Foreign(path.into()));
        }
        let sql = "SELECT coalesce(
                       (SELECT min(id) - 1 FROM chunks INDEXED BY chunks_by_time WHERE last_at >= ?),
                       (SELECT max(id) FROM chunks), 0)";
        let first =
            |since: Timestamp| db.query_row(sql, [since.as_microsecond()], |row| row.get(0));
        let after = filter.since.map_or(Ok(0), first).map_err(failed)?;
        Ok(Self { db, path: path.into(), filter, after, inode, damaged_lines: 0 })
    }

    /// Moves to the new log if the daemon has replaced the one that is open.
    ///
    /// # Errors
    /// If the new one cannot be opened.
    pub fn follow_replacement(&mut self) -> Result<(), LogError> {
        if inode(&self.path).is_some_and(|now| Some(now) != self.inode) {
            let new = Self::open(&self.path, self.filter.clone())?;
            // A replacement keeps the ids, unless the daemon could read none.
            let is_continued = read_last_id(&new.db).is_ok_and(|last| last > self.after);
            let after = if is_continued { self.after } else { new.after };
            *self = Self { after, damaged_lines: self.damaged_lines, ..new };
        }
        Ok(())
    }

    /// How many lines so far were not events, and were passed over.
    pub fn damaged_lines(&self) -> u64 {
        self.damaged_lines
    }

    /// The next events, as JSON Lines. None means the end, until the daemon stores more.
    ///
    /// # Errors
    /// If the log is damaged.
    pub fn next_lines(&mut self) -> Result<Vec<u8>, LogError> {
        let failed = |error| LogError::Database(self.path.clone(), error);
        let since = self.filter.since.map_or(SUMMARY_TIME + 1, Timestamp::as_microsecond);
        let run = self.filter.run.as_ref().map(Label::as_str);
        let of_run = if run.is_some() { "run = ?3" } else { "?3 IS NULL" };
        let sql = format!(
            "SELECT id, first_at, lines FROM chunks
             WHERE id > ?1 AND +last_at >= ?2 AND {of_run} ORDER BY id"
        );
        let mut statement = self.db.prepare_cached(&sql).map_err(failed)?;
        let mut rows = statement.query((self.after, since, run)).map_err(failed)?;
        let mut page = Vec::new();
        while page.len() < PAGE_BYTES {
            let row = rows.next().and_then(|row| row.map(TryInto::try_into).transpose());
            let (id, first_at, lines): (i64, i64, Vec<u8>) = match row {
                Ok(Some(row)) => row,
                Err(error) if page.is_empty() => return Err(failed(error)),
                // What was read comes first. The next call meets the error again.
                Ok(None) | Err(_) => break,
            };
            self.after = id;
            for line in lines.lines() {
                let is_wanted = if first_at >= since {
                    let text = str::from_utf8(line).ok().filter(|text| text.starts_with('{'));
                    text.and_then(|text| serde_json::from_str(text).ok()).map(|IgnoredAny| true)
                } else {
                    parse(line).map(|event| event.occurred_at().as_microsecond() >= since)
                };
                match is_wanted {
                    Some(true) => {
                        page.extend(line);
                        page.push(b'\n');
                    }
                    Some(false) => {}
                    None => self.damaged_lines += 1,
                }
            }
        }
        Ok(page)
    }

    /// Gives each event of [`Self::next_lines`] to `take`. One at a time, they reuse their memory.
    ///
    /// # Errors
    /// If the log is damaged.
    pub fn next_events<T>(&mut self, mut take: impl FnMut(Event) -> T) -> Result<Vec<T>, LogError> {
        loop {
            let page = self.next_lines()?;
            let taken: Vec<T> = page.lines().filter_map(parse).map(&mut take).collect();
            self.damaged_lines += (page.lines().count() - taken.len()) as u64;
            if page.is_empty() || !taken.is_empty() {
                return Ok(taken);
            }
        }
    }
}

fn parse(line: &[u8]) -> Option<Event> {
    serde_json::from_slice(line).ok()
}

fn inode(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|status| status.ino())
}
