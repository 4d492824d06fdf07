//! The durable log: SQLite, of bounded size.

mod chunk;
mod eviction;
mod losses;
mod outbox;
mod owner;
mod reader;
mod room;
mod schema;

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, params};

pub(super) use self::chunk::{Chunk, Class};
pub(super) use self::losses::Losses;
pub(super) use self::outbox::Parcel;
pub(super) use self::owner::{Account, Owner};
pub use self::reader::{Filter, LogReader};
use self::room::EVICTED_PART;
use self::schema::VERSION;
use super::{Label, Tally};

/// Where the daemon keeps the log unless it is told otherwise.
pub const LOG_PATH: &str = "/var/lib/fs-agent/events.db";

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
    /// A line in it is not an event.
    #[error("the event log {0:?} holds a damaged event")]
    Damaged(PathBuf, #[source] serde_json::Error),
}

impl LogError {
    /// Whether freeing space on the disk may cure it.
    pub(super) fn is_lack_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::Open(_, error) => matches!(error.kind(), StorageFull | QuotaExceeded),
            Self::Database(_, error) => matches!(
                error.sqlite_error_code(),
                Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure)
            ),
            _ => false,
        }
    }
}

/// The writer's end.
pub(super) struct Log {
    db: Connection,
    capacity: u64,
    /// Chunks that may have reached the Journal. Evicting one could count its events twice.
    in_flight: Vec<i64>,
}

impl Log {
    /// Opens or makes the log at `path`, which only its owner and `group` can then read.
    pub(super) fn open(path: &Path, capacity: u64, group: Option<u32>) -> Result<Self, LogError> {
        let failed = |error| LogError::Database(path.into(), error);
        create(path).map_err(|error| LogError::Open(path.into(), error))?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let db = Connection::open_with_flags(path, flags).map_err(failed)?;
        let version = schema::version(&db, path)?;
        restrict(path, group).map_err(|error| LogError::Open(path.into(), error))?;
        // Readers cannot make the write-ahead log's files, so these must outlive the daemon.
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(failed)?;
        db.execute_batch(
            "PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
             PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 8388608;
             PRAGMA temp_store = MEMORY;",
        )
        .map_err(failed)?;
        let log = Self { db, capacity, in_flight: Vec::new() };
        log.upgrade(version).map_err(failed)?;
        Ok(log)
    }

    pub(super) fn checkpoint(&self) -> rusqlite::Result<BTreeMap<String, u64>> {
        let mut rows = self.db.prepare("SELECT key, value FROM checkpoint")?;
        rows.query_map([], |row| Ok((row.get(0)?, unsigned(row, 1)?)))?.collect()
    }

    /// Stores all of this or none. Returns how many occurrences were evicted to make room.
    pub(super) fn append(
        &mut self,
        chunks: &[Chunk],
        losses: &Losses,
        marks: &Marks,
    ) -> rusqlite::Result<u64> {
        let transaction = self.db.unchecked_transaction()?;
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
        evicted = evicted.saturating_add(self.make_room()?);
        for (key, value) in marks {
            match value.map(u64::cast_signed) {
                Some(value) => self.run("REPLACE INTO checkpoint VALUES (?, ?)", (key, value)),
                None => self.run("DELETE FROM checkpoint WHERE key = ?", [key]),
            }?;
        }
        transaction.commit()?;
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

    fn insert(&self, chunk: &Chunk) -> rusqlite::Result<()> {
        let run = chunk.scope.run.as_ref().map(Label::as_str);
        let sql = "INSERT INTO chunks (run, first_at, last_at, lines) VALUES (?, ?, ?, ?)";
        self.run(sql, (run, chunk.times.0, chunk.times.1, &chunk.lines))?;
        let ([refusals, changes, others], owner) = (columns(chunk.tally), Owner::of(&chunk.scope));
        self.run(
            "INSERT INTO outbox
                 (id, owner, uid, class, bytes, stored_at, unsent, refusals, changes, others)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                self.db.last_insert_rowid(),
                owner.run,
                owner.uid,
                chunk.class as u8,
                chunk.stored_bytes().cast_signed(),
                Timestamp::now().as_second(),
                (1_i64 << chunk.count) - 1,
                refusals,
                changes,
                others,
            ],
        )
    }

    fn lines(&self, id: i64) -> rusqlite::Result<Vec<u8>> {
        let mut statement = self.db.prepare_cached("SELECT lines FROM chunks WHERE id = ?")?;
        statement.query_row([id], |row| row.get(0))
    }
}

/// Makes the file, closed from the start. Closing a descriptor of an existing database would drop
/// SQLite's locks on it, so that one is left alone.
fn create(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    match File::options().write(true).create_new(true).mode(0o600).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}

/// SQLite gives the two files beside the log the log's own owner and mode when it makes them.
fn restrict(path: &Path, group: Option<u32>) -> io::Result<()> {
    let mode = if group.is_some() { 0o640 } else { 0o600 };
    for suffix in ["", "-wal", "-shm"] {
        let mut file = path.as_os_str().to_owned();
        file.push(suffix);
        if fs::exists(&file)? {
            std::os::unix::fs::chown(&file, None, group)?;
            fs::set_permissions(&file, Permissions::from_mode(mode))?;
        }
    }
    Ok(())
}

/// SQLite's integers are signed, so a count is stored as its bits.
fn columns(tally: Tally) -> [i64; 3] {
    [tally.refusals, tally.changes, tally.others].map(u64::cast_signed)
}

fn unsigned(row: &rusqlite::Row, column: usize) -> rusqlite::Result<u64> {
    row.get(column).map(i64::cast_unsigned)
}
