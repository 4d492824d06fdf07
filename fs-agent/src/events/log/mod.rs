//! The durable log: SQLite, of bounded size.

mod changes;
mod chunk;
mod eviction;
mod files;
mod losses;
mod outbox;
mod owner;
mod reader;
mod room;
mod salvage;
mod schema;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use jiff::Timestamp;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, ffi, params};

pub(super) use self::chunk::{Chunk, Class};
use self::files::{Statuses, WAL, WAL_BYTES_KEPT, beside, has_content};
pub(super) use self::losses::Losses;
pub(super) use self::outbox::Parcel;
pub(super) use self::owner::{Account, Owner};
pub use self::reader::{Filter, LogReader};
use self::room::EVICTED_PART;
pub(super) use self::salvage::{Remains, Salvaged};
use self::schema::VERSION;
use super::{Event, Label, Tally};

/// Where the daemon keeps the log unless it is told otherwise.
pub const LOG_PATH: &str = "/var/lib/fs-agent/events.db";

/// The times of a chunk that sums up changes for the Journal. Readers pass over it, since they get
/// the changes themselves.
const SUMMARY_TIME: i64 = i64::MIN;

/// Changes to the stored checkpoint. `None` removes a key.
pub(super) type Marks = BTreeMap<String, Option<u64>>;

/// Why the log cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LogError {
    /// Its file cannot be made or opened.
    #[error("cannot open the event log {0:?}")]
    Open(PathBuf, #[source] io::Error),
    /// The caller may not read it.
    #[error("only root and the controller group may read the event log {0:?}")]
    Forbidden(PathBuf),
    /// SQLite failed.
    #[error("cannot use the event log {0:?}")]
    Database(PathBuf, #[source] rusqlite::Error),
    /// It is some other database.
    #[error("{0:?} is not an event log")]
    Foreign(PathBuf),
    /// It was written by another version.
    #[error("the event log {0:?} has format {1}, and this version knows none above {VERSION}")]
    Version(PathBuf, i64),
}

impl LogError {
    /// Whether the content is at fault, so that trying again cannot help.
    pub fn is_damage(&self) -> bool {
        use ErrorCode::{
            ConstraintViolation, DatabaseCorrupt, NotADatabase, TooBig, TypeMismatch, Unknown,
        };
        let Self::Database(_, error) = self else { return false };
        // An error without a code is a missing row or column, or a value of the wrong type.
        error.sqlite_error_code().is_none_or(|code| {
            matches!(
                code,
                DatabaseCorrupt
                    | NotADatabase
                    | ConstraintViolation
                    | TooBig
                    | TypeMismatch
                    | Unknown
            )
        })
    }
}

/// A chunk as its rows have it.
#[derive(Clone)]
struct StoredChunk {
    last_at: i64,
    lines: Vec<u8>,
    /// A bit for each line that the Journal lacks.
    unsent: u64,
    /// `None` if that is not known.
    due: Option<i64>,
}

/// The writer's end.
pub(super) struct Log {
    db: Connection,
    path: PathBuf,
    capacity: u64,
    /// Chunks that may have reached the Journal. Evicting one could count its events twice, and so
    /// could losing one to damage.
    in_flight: BTreeMap<i64, StoredChunk>,
    /// Tells this connection's chunks from those of a log that it has replaced.
    instance: Label,
    statuses: Statuses,
    /// These three are in the file as well. They are what is left when the file is not.
    unsent: Cell<Tally>,
    last_id: Cell<i64>,
    checkpoint: BTreeMap<String, u64>,
}

impl Log {
    /// Opens or makes the log at `path`, which only its owner and `group` can then read.
    pub(super) fn open(path: &Path, capacity: u64, group: Option<u32>) -> Result<Self, LogError> {
        files::install_replacement(path).map_err(|error| LogError::Open(path.into(), error))?;
        if has_content(&beside(path, WAL)) && !has_content(path) {
            let error = corrupt("its file was emptied or removed");
            return Err(LogError::Database(path.into(), error));
        }
        Self::connect(path, capacity, group, "WAL")
    }

    fn connect(
        path: &Path,
        capacity: u64,
        group: Option<u32>,
        journal_mode: &str,
    ) -> Result<Self, LogError> {
        let failed = |error| LogError::Database(path.into(), error);
        files::create(path).map_err(|error| LogError::Open(path.into(), error))?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let db = Connection::open_with_flags(path, flags).map_err(failed)?;
        // Readers cannot make the write-ahead log's files, so these must outlive the daemon.
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(failed)?;
        let version = schema::version(&db, path)?;
        files::restrict(path, group).map_err(|error| LogError::Open(path.into(), error))?;
        db.execute_batch(&format!(
            "PRAGMA page_size = 16384; PRAGMA journal_mode = {journal_mode};
             PRAGMA synchronous = FULL; PRAGMA wal_autocheckpoint = 256;
             PRAGMA journal_size_limit = {WAL_BYTES_KEPT}; PRAGMA temp_store = MEMORY;"
        ))
        .map_err(failed)?;
        let (in_flight, statuses, unsent, last_id, checkpoint) = Default::default();
        let (path, instance) = (path.into(), Label::random());
        let mut log =
            Self { db, path, capacity, in_flight, instance, statuses, unsent, last_id, checkpoint };
        log.upgrade(version).map_err(failed)?;
        log.unsent.set(outbox::read_totals(&log.db).map_err(failed)?);
        log.last_id.set(read_last_id(&log.db).map_err(failed)?);
        log.checkpoint = read_checkpoint(&log.db).map_err(failed)?;
        log.statuses = Statuses::of(&log.path).unwrap_or_default();
        Ok(log)
    }

    pub(super) fn checkpoint(&self) -> BTreeMap<String, u64> {
        self.checkpoint.clone()
    }

    /// Reads every page, and fails if one is damaged.
    pub(super) fn verify(&mut self) -> rusqlite::Result<()> {
        let verdict: String = self.db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict == "ok" { Ok(()) } else { Err(corrupt("some of its pages are unreadable")) }
    }

    /// What another program has done to the files since the last call. `has_written` says whether
    /// this connection may have written in between.
    pub(super) fn outside_change(&mut self, has_written: bool) -> Option<String> {
        let Some(now) = Statuses::of(&self.path) else {
            self.statuses = Statuses::default();
            return None;
        };
        now.change_since(&self.statuses, has_written).or_else(|| {
            self.statuses = now;
            None
        })
    }

    /// Stores all of this or none. Returns how many occurrences were evicted to make room.
    pub(super) fn append(
        &mut self,
        chunks: &[Chunk],
        losses: &Losses,
        marks: &Marks,
    ) -> rusqlite::Result<u64> {
        let evicted = self.transaction(|| {
            let mut evicted = 0_u64;
            let mut unmeasured = 0;
            for chunk in Chunk::pack(losses.events()).iter().chain(chunks) {
                self.insert(chunk)?;
                unmeasured += chunk.stored_bytes();
                if unmeasured > self.capacity / EVICTED_PART {
                    unmeasured = 0;
                    evicted = evicted.saturating_add(self.make_room()?);
                }
            }
            marks.iter().try_for_each(|(key, &value)| self.mark(key, value))?;
            Ok(evicted.saturating_add(self.make_room()?))
        })?;
        for (key, &value) in marks {
            match value {
                Some(value) => self.checkpoint.insert(key.clone(), value),
                None => self.checkpoint.remove(key),
            };
        }
        Ok(evicted)
    }

    /// The bytes in use. The file keeps its largest size, and reuses what was freed.
    pub(super) fn size(&self) -> rusqlite::Result<u64> {
        let sql = "SELECT (page_count - freelist_count) * page_size
                   FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        self.db.prepare_cached(sql)?.query_row([], |row| unsigned(row, 0))
    }

    fn run(&self, sql: &str, params: impl rusqlite::Params) -> rusqlite::Result<()> {
        self.db.prepare_cached(sql)?.execute(params).map(drop)
    }

    /// Does all of `work` or none, and stores the totals with it.
    fn transaction<T>(&self, work: impl FnOnce() -> rusqlite::Result<T>) -> rusqlite::Result<T> {
        let before = self.unsent.get();
        let result = self.db.unchecked_transaction().and_then(|transaction| {
            let value = work()?;
            let sql = "UPDATE totals SET refusals = ?, changes = ?, others = ?";
            self.run(sql, columns(self.unsent.get()))?;
            transaction.commit().map(|()| value)
        });
        result.inspect_err(|_| self.unsent.set(before))
    }

    fn mark(&self, key: &str, value: Option<u64>) -> rusqlite::Result<()> {
        match value.map(u64::cast_signed) {
            Some(value) => self.run("REPLACE INTO checkpoint VALUES (?, ?)", (key, value)),
            None => self.run("DELETE FROM checkpoint WHERE key = ?", [key]),
        }
    }

    fn insert(&self, chunk: &Chunk) -> rusqlite::Result<()> {
        let unsent = (chunk.all_lines(), chunk.tally, outbox::first_due(chunk));
        self.insert_as(None, chunk, Some(unsent))
    }

    /// `unsent` has a bit for each line that the Journal lacks, their tally, and when they are due.
    fn insert_as(
        &self,
        id: Option<i64>,
        chunk: &Chunk,
        unsent: Option<(u64, Tally, i64)>,
    ) -> rusqlite::Result<()> {
        let run = chunk.scope.run.as_ref().map(Label::as_str);
        let sql = "INSERT INTO chunks (id, run, first_at, last_at, lines) VALUES (?, ?, ?, ?, ?)";
        self.run(sql, (id, run, chunk.times.0, chunk.times.1, &chunk.lines))?;
        self.last_id.set(self.db.last_insert_rowid());
        let Some((lines, tally, due)) = unsent else { return Ok(()) };
        let ([refusals, changes, others], owner) = (columns(tally), Owner::of(&chunk.scope));
        self.adjust_totals(tally, u64::wrapping_add);
        self.run(
            "INSERT INTO outbox
                 (id, owner, uid, class, bytes, stored_at, unsent, refusals, changes, others, due)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                self.last_id.get(),
                owner.run,
                owner.uid,
                chunk.class as u8,
                chunk.stored_bytes().cast_signed(),
                Timestamp::now().as_second(),
                lines.cast_signed(),
                refusals,
                changes,
                others,
                due,
            ],
        )
    }

    fn lines(&self, id: i64) -> rusqlite::Result<Vec<u8>> {
        let mut statement = self.db.prepare_cached("SELECT lines FROM chunks WHERE id = ?")?;
        statement.query_row([id], |row| row.get(0))
    }
}

fn read_checkpoint(db: &Connection) -> rusqlite::Result<BTreeMap<String, u64>> {
    let mut rows = db.prepare("SELECT key, value FROM checkpoint")?;
    rows.query_map([], |row| Ok((row.get(0)?, unsigned(row, 1)?)))?.collect()
}

fn read_last_id(db: &Connection) -> rusqlite::Result<i64> {
    db.query_row("SELECT coalesce(max(seq), 0) FROM sqlite_sequence", [], |row| row.get(0))
}

/// The events of a chunk. SQLite has no checksums, so this is where damaged text shows.
fn parse_lines(lines: &[u8]) -> rusqlite::Result<Vec<Event>> {
    let events = lines.lines().map(serde_json::from_slice).collect::<Result<_, _>>();
    events.map_err(|_| corrupt("a line in it is not an event"))
}

/// Damage that SQLite has not seen, as if it had.
fn corrupt(why: &str) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(why.into()))
}

/// The row's first three columns.
fn read_tally(row: &rusqlite::Row) -> rusqlite::Result<Tally> {
    Ok(Tally { refusals: unsigned(row, 0)?, changes: unsigned(row, 1)?, others: unsigned(row, 2)? })
}

/// SQLite's integers are signed, so a count is stored as its bits.
fn columns(tally: Tally) -> [i64; 3] {
    [tally.refusals, tally.changes, tally.others].map(u64::cast_signed)
}

fn unsigned(row: &rusqlite::Row, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}
