//! The registry's SQLite file. Opening it writes nothing, so a full disk does not stop the daemon.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OptionalExtension};

use super::blobs::{Blob, Key};
use super::{Cause, DaemonError};

/// The version of the tables and of the JSON in them. In format 1 a row's key was the run's name
/// alone. The first write converts it.
const FORMAT: u32 = 2;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS runs (name TEXT PRIMARY KEY, run TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS blobs (digest BLOB PRIMARY KEY, bytes BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS epoch (one INTEGER PRIMARY KEY, name TEXT NOT NULL);
    DELETE FROM runs; DELETE FROM blobs;";
/// With one user the index of the write-ahead log stays in memory, and needs no disk space.
const EXCLUSIVE: &str = "PRAGMA locking_mode = EXCLUSIVE;";

pub struct Database {
    path: PathBuf,
    /// With the file's inode. `None` if the next write must start a new file.
    open: Option<(Connection, u64)>,
    format: u32,
}

/// What could be read.
#[derive(Default)]
pub struct Contents {
    format: u32,
    pub epoch: Option<String>,
    pub blobs: Vec<Blob>,
    /// The text of each run, by its key.
    pub rows: BTreeMap<String, String>,
}

/// What to write in one transaction. `None` is to be deleted.
pub struct Changes<'a> {
    pub epoch: &'a str,
    pub blobs: Vec<(Key, Option<&'a [u8]>)>,
    pub rows: Vec<(String, Option<&'a str>)>,
    /// Whether they must survive a power cut.
    pub is_lasting: bool,
}

impl Database {
    /// Fails only for a file that a later version wrote. Of a damaged one it reads what it can.
    pub fn open(path: &Path) -> Result<(Self, Contents), DaemonError> {
        let (mut contents, mut open) = (Contents::default(), None);
        match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Ok(file) if file.len() == 0 => {
                tracing::warn!("the run registry {} is empty", path.display());
            }
            file => match contents.read(path, "", "ASC") {
                Ok(connection) => open = Some((connection, file.map_or(0, |file| file.ino()))),
                Err(error) => {
                    tracing::error!("the run registry {} is damaged: {error}", path.display());
                    contents.salvage(path);
                }
            },
        }
        if contents.format > FORMAT {
            let cause = format!("it has format {}, and this build reads {FORMAT}", contents.format);
            return Err(DaemonError::Registry(path.into(), cause.into()));
        }
        Ok((Self { path: path.into(), open, format: contents.format }, contents))
    }

    /// Whether the next write must hold every run and blob, and replaces all that is stored.
    pub fn needs_everything(&mut self) -> bool {
        let is_gone = |inode: u64| match fs::metadata(&self.path) {
            Ok(file) => file.ino() != inode || file.len() == 0,
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        if self.open.take_if(|(_, inode)| is_gone(*inode)).is_some() {
            let path = self.path.display();
            tracing::error!("the run registry {path} was emptied or removed; writing it again");
        }
        self.open.is_none() || self.format != FORMAT
    }

    pub fn write(&mut self, changes: &Changes<'_>) -> Result<(), Cause> {
        let (connection, _) = match &mut self.open {
            Some(open) => open,
            none => {
                self.format = 0;
                none.insert(create(&self.path)?)
            }
        };
        let written = changes.apply(connection, self.format != FORMAT);
        match written.as_ref().map_err(rusqlite::Error::sqlite_error_code) {
            Ok(()) => self.format = FORMAT,
            Err(Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) => self.open = None,
            Err(_) => {}
        }
        Ok(written?)
    }
}

/// Starts a new file, and keeps the old one for the operator.
fn create(path: &Path) -> Result<(Connection, u64), Cause> {
    let now = jiff::Timestamp::now().as_millisecond();
    for suffix in ["", "-wal"] {
        let [old, aside] = [String::new(), format!(".damaged-{now}")].map(|added| {
            let mut name = path.as_os_str().to_owned();
            name.push(added + suffix);
            PathBuf::from(name)
        });
        if fs::metadata(&old).is_ok_and(|file| file.len() > 0) {
            fs::rename(&old, &aside)?;
            tracing::error!("the damaged {} is kept as {}", old.display(), aside.display());
        }
    }
    path.parent().map(fs::create_dir_all).transpose()?;
    let inode = File::options().append(true).create(true).mode(0o600).open(path)?.metadata()?.ino();
    let start = || {
        let connection = Connection::open(path)?;
        connection.execute_batch(&format!(
            "{EXCLUSIVE} PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL"
        ))?;
        Ok((connection, inode))
    };
    start().inspect_err(|_| _ = fs::remove_file(path))
}

impl Contents {
    /// Adds the rows up to the first that cannot be read.
    fn read(&mut self, path: &Path, setup: &str, order: &str) -> rusqlite::Result<Connection> {
        let connection = Connection::open(path)?;
        connection.execute_batch(&format!("{EXCLUSIVE} {setup}"))?;
        self.format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if !(1..=FORMAT).contains(&self.format) {
            return Ok(connection);
        }
        let each = |query: &str, take: &mut dyn FnMut(&[u8], &[u8])| {
            let mut query = connection.prepare(&format!("{query} ORDER BY rowid {order}"))?;
            let mut rows = query.query([])?;
            while let Some(row) = rows.next()? {
                take(bytes(row.get_ref(0)?), bytes(row.get_ref(1)?));
            }
            Ok::<_, rusqlite::Error>(())
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let runs = each("SELECT name, run FROM runs", &mut |key, run| {
            self.rows.entry(text(key)).or_insert_with(|| text(run));
        });
        let blobs = each("SELECT digest, bytes FROM blobs", &mut |_, bytes| {
            self.blobs.push(Blob::new(bytes));
        });
        let epoch = connection.query_row("SELECT name FROM epoch", [], |row| row.get(0));
        self.epoch = epoch.optional()?;
        runs.and(blobs).map(|()| connection)
    }

    /// Reads from both ends, so that one bad page hides only its own rows.
    fn salvage(&mut self, path: &Path) {
        let escaped = path.as_os_str().as_bytes().iter().fold(String::new(), |mut text, byte| {
            _ = write!(text, "%{byte:02x}");
            text
        });
        // This needs no write-ahead log, for which the disk may have no inode left.
        let read_only = PathBuf::from(format!("file:{escaped}?immutable=1"));
        for (path, order) in [(path, "ASC"), (path, "DESC"), (&read_only, "ASC")] {
            // With this, SQLite also reads a file that was cut short.
            if self.read(path, "PRAGMA writable_schema = ON", order).is_ok() {
                return;
            }
        }
    }
}

fn bytes(value: ValueRef<'_>) -> &[u8] {
    value.as_bytes().unwrap_or_default()
}

impl Changes<'_> {
    fn apply(&self, connection: &mut Connection, replaces: bool) -> rusqlite::Result<()> {
        let level = if self.is_lasting { "FULL" } else { "NORMAL" };
        connection.pragma_update(None, "synchronous", level)?;
        let change = connection.transaction()?;
        if replaces {
            change.execute_batch(&format!("{SCHEMA} PRAGMA user_version = {FORMAT}"))?;
        }
        change.prepare_cached("REPLACE INTO epoch VALUES (1, ?)")?.execute([self.epoch])?;
        for (key, bytes) in &self.blobs {
            let key = bytemuck::bytes_of(key);
            match *bytes {
                Some(bytes) => {
                    change.prepare_cached("REPLACE INTO blobs VALUES (?, ?)")?.execute([key, bytes])
                }
                None => change.prepare_cached("DELETE FROM blobs WHERE digest = ?")?.execute([key]),
            }?;
        }
        for (key, run) in &self.rows {
            match *run {
                Some(run) => {
                    change.prepare_cached("REPLACE INTO runs VALUES (?, ?)")?.execute([key, run])
                }
                None => change.prepare_cached("DELETE FROM runs WHERE name = ?")?.execute([key]),
            }?;
        }
        change.commit()
    }
}
