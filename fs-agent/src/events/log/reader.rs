//! Reads the log, whether or not the daemon is writing it.

use std::io;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use jiff::Timestamp;
use rusqlite::{Connection, OpenFlags};
use rustix::fs::{Access, AtFlags, CWD};

use super::{LogError, schema};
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
        Ok(Self { db, path: path.into(), filter, after })
    }

    /// The next events, as JSON Lines. None means the end, until the daemon stores more.
    ///
    /// # Errors
    /// If the log is damaged.
    pub fn next_lines(&mut self) -> Result<Vec<u8>, LogError> {
        let failed = |error| LogError::Database(self.path.clone(), error);
        let since = self.filter.since.map_or(i64::MIN, Timestamp::as_microsecond);
        let run = self.filter.run.as_ref().map(Label::as_str);
        let of_run = if run.is_some() { "run = ?3" } else { "?3 IS NULL" };
        let sql = format!(
            "SELECT id, first_at, lines FROM chunks
             WHERE id > ?1 AND +last_at >= ?2 AND {of_run} ORDER BY id"
        );
        let mut statement = self.db.prepare_cached(&sql).map_err(failed)?;
        let mut rows = statement.query((self.after, since, run)).map_err(failed)?;
        let mut page = Vec::new();
        while page.len() < PAGE_BYTES
            && let Some(row) = rows.next().map_err(failed)?
        {
            let (id, first_at, lines): (i64, i64, Vec<u8>) = row.try_into().map_err(failed)?;
            self.after = id;
            if first_at >= since {
                page.extend(lines);
                continue;
            }
            for line in lines.lines_with_terminator() {
                if self.parse(line)?.occurred_at().as_microsecond() >= since {
                    page.extend(line);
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
        self.next_lines()?.lines().map(|line| self.parse(line).map(&mut take)).collect()
    }

    fn parse(&self, line: &[u8]) -> Result<Event, LogError> {
        serde_json::from_slice(line).map_err(|error| LogError::Damaged(self.path.clone(), error))
    }
}
