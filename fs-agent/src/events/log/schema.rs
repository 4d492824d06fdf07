//! The log's tables, and the steps from each format to the next.

use std::path::Path;

use rusqlite::Connection;

use super::{Log, LogError, Owner, read_tally};

pub(super) const VERSION: i64 = 2;
/// "fsag", which tells the log from any other database.
const APPLICATION_ID: i64 = 0x6673_6167;
/// Every chunk that the Journal does not have in full has a row in `outbox`. `unsent` has a bit for
/// each of its lines, and the three counts are for those lines.
const FORMAT_1: &str = "
    CREATE TABLE chunks (
        id INTEGER PRIMARY KEY AUTOINCREMENT, run TEXT,
        first_at INTEGER NOT NULL, last_at INTEGER NOT NULL, lines BLOB NOT NULL);
    CREATE INDEX chunks_by_run ON chunks (run);
    CREATE INDEX chunks_by_time ON chunks (last_at);
    CREATE TABLE outbox (
        id INTEGER PRIMARY KEY, owner INTEGER NOT NULL, class INTEGER NOT NULL,
        bytes INTEGER NOT NULL, stored_at INTEGER NOT NULL, unsent INTEGER NOT NULL,
        refusals INTEGER NOT NULL, changes INTEGER NOT NULL, others INTEGER NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0, due INTEGER NOT NULL DEFAULT 0);
    CREATE INDEX outbox_by_due ON outbox (due);
    CREATE TABLE checkpoint (key TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;";
/// The one row of `totals` has the sums over `outbox`, which say what a damaged log has lost.
const FORMAT_2: &str = "
    ALTER TABLE outbox ADD COLUMN uid INTEGER;
    CREATE TABLE totals (
        refusals INTEGER NOT NULL, changes INTEGER NOT NULL, others INTEGER NOT NULL);
    INSERT INTO totals VALUES (0, 0, 0);";

/// The format of the log `db`, or 0 for an empty database.
pub(super) fn version(db: &Connection, path: &Path) -> Result<i64, LogError> {
    let sql = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
               FROM pragma_application_id, pragma_user_version";
    let stamp = db.query_row(sql, [], |row| <(i64, i64, i64)>::try_from(row));
    match stamp.map_err(|error| LogError::Database(path.into(), error))? {
        (0, 0, 0) => Ok(0),
        (APPLICATION_ID, version @ 1..=VERSION, _) => Ok(version),
        (APPLICATION_ID, version, _) => Err(LogError::Version(path.into(), version)),
        _ => Err(LogError::Foreign(path.into())),
    }
}

impl Log {
    /// Brings a log of format `version` up to [`VERSION`], in one transaction.
    pub(super) fn upgrade(&self, version: i64) -> rusqlite::Result<()> {
        if version == VERSION {
            return Ok(());
        }
        self.transaction(|| {
            if version == 0 {
                self.db.execute_batch(FORMAT_1)?;
            }
            self.db.execute_batch(FORMAT_2)?;
            let mut rows = self.db.prepare("SELECT refusals, changes, others, id FROM outbox")?;
            let rows = rows.query_map([], |row| Ok((read_tally(row)?, row.get::<_, i64>(3)?)))?;
            for (tally, id) in rows.collect::<Result<Vec<_>, _>>()? {
                let Owner { run, uid } = Owner::of(&self.scope(id)?);
                self.run("UPDATE outbox SET owner = ?, uid = ? WHERE id = ?", (run, uid, id))?;
                self.adjust_totals(tally, u64::wrapping_add);
            }
            self.db.pragma_update(None, "application_id", APPLICATION_ID)?;
            self.db.pragma_update(None, "user_version", VERSION)
        })
    }
}
