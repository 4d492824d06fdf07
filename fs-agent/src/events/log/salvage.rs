//! Replaces a damaged log with a new one that holds what could be read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bstr::ByteSlice;
use rusqlite::{Connection, OpenFlags, OptionalExtension};

use super::files::{self, DRAFT, SHM, Statuses, beside};
use super::{
    Chunk, Log, LogError, SUMMARY_TIME, StoredChunk, outbox, read_checkpoint, read_tally, unsigned,
};
use crate::events::{Context, Event, Tally};

/// After this many failed look-ups in a row, the rest of a table is given up. The steps grow, so
/// that is half a million ids.
const FAILURES_MAX: i64 = 4096;
/// A larger id is itself damage, and would leave none for new chunks.
const ID_MAX: i64 = 1 << 48;

/// What is known about a damaged log, beside its files.
#[derive(Default)]
pub(in crate::events) struct Remains {
    /// It can still read a file that has been removed or replaced.
    db: Option<Connection>,
    /// What the Journal lacked, if the log was open.
    unsent: Option<Tally>,
    in_flight: BTreeMap<i64, StoredChunk>,
    last_id: i64,
    checkpoint: BTreeMap<String, u64>,
}

/// The outcome of [`Remains::rebuild`].
pub(in crate::events) struct Salvaged {
    /// How many events were copied.
    pub(in crate::events) saved: usize,
    /// What the Journal lacked and the new log lacks too.
    pub(in crate::events) lost: Tally,
    /// Otherwise the log's own totals were unreadable, and more may be lost.
    pub(in crate::events) is_exact: bool,
}

impl Log {
    pub(in crate::events) fn into_remains(self) -> Remains {
        let is_cut = |now: Statuses| now.is_mapping_cut_since(&self.statuses);
        let is_readable = !Statuses::of(&self.path).is_some_and(is_cut);
        Remains {
            db: is_readable.then_some(self.db),
            unsent: Some(self.unsent.get()),
            in_flight: self.in_flight,
            last_id: self.last_id.get(),
            checkpoint: self.checkpoint,
        }
    }
}

impl Remains {
    /// Writes the replacement for the log at `path`, with an event that tells of the loss. The next
    /// [`Log::open`] puts it in place. After an error this can be called again.
    pub(in crate::events) fn rebuild(
        &mut self,
        path: &Path,
        why: &str,
    ) -> Result<Salvaged, LogError> {
        let source = self.db.take().inspect(accept_short_file);
        let source = source.map_or_else(|| open_damaged(path), |open| Ok(Some(open)))?;
        if let Some(source) = &source {
            self.learn_from(source);
        }
        // Without room for a copy, the counts must do. Closing a removed log frees its space.
        let copied = self.write_draft(path, source.as_ref(), why);
        drop(source);
        if copied.is_err() {
            self.in_flight.clear();
        }
        let salvaged = copied.or_else(|_| self.write_draft(path, None, why));
        let salvaged = salvaged.inspect_err(|_| _ = files::remove(&beside(path, DRAFT)))?;
        files::commit_draft(path).map_err(|error| LogError::Open(path.into(), error))?;
        Ok(salvaged)
    }

    fn learn_from(&mut self, source: &Connection) {
        if self.unsent.is_none() {
            self.unsent = outbox::read_totals(source).ok();
            self.checkpoint = read_checkpoint(source).unwrap_or_default();
            self.last_id = super::read_last_id(source).unwrap_or(0).clamp(0, ID_MAX);
        }
    }

    fn write_draft(
        &self,
        path: &Path,
        source: Option<&Connection>,
        why: &str,
    ) -> Result<Salvaged, LogError> {
        let draft = beside(path, DRAFT);
        files::remove(&draft).map_err(|error| LogError::Open(draft.clone(), error))?;
        let log = Log::connect(&draft, u64::MAX, None, "MEMORY")?;
        let fill = || {
            let saved = self.copy_chunks(source, &log)?;
            let expected = self.unsent.or_else(|| source.map(listed_as_unsent)).unwrap_or_default();
            let kept = log.unsent.get();
            let lost = Tally {
                refusals: expected.refusals.saturating_sub(kept.refusals),
                changes: expected.changes.saturating_sub(kept.changes),
                others: expected.others.saturating_sub(kept.others),
            };
            let is_exact = self.unsent.is_some();
            let event = Event::lost(&Context::default(), lost, "log_damaged")
                .with("explanation", why)
                .with("at_least", (!is_exact).then_some(true));
            // Ids go on rising, so that a reader who follows the log can keep its place.
            let id = self.last_id.max(log.last_id.get()) + 1;
            for chunk in Chunk::pack([event]) {
                log.insert_as(Some(id), &chunk, Some((chunk.all_lines(), chunk.tally, 0)))?;
            }
            self.checkpoint.iter().try_for_each(|(key, &value)| log.mark(key, Some(value)))?;
            Ok(Salvaged { saved, lost, is_exact })
        };
        log.transaction(fill).map_err(|error| LogError::Database(draft, error))
    }

    /// Copies each event that can be read, and says how many that were. An error is the new log's.
    fn copy_chunks(&self, source: Option<&Connection>, log: &Log) -> rusqlite::Result<usize> {
        let readable = source.map(|source| readable_ids(source, "chunks")).unwrap_or_default();
        let ids: BTreeSet<i64> = self.in_flight.keys().copied().chain(readable).collect();
        let mut saved = 0;
        for id in ids {
            let stored = self.in_flight.get(&id).cloned().or_else(|| read_chunk(source?, id).ok());
            saved += stored.map_or(Ok(0), |stored| copy_chunk(id, &stored, log))?;
        }
        Ok(saved)
    }
}

/// `None` if nothing in it can be read. An error is one that may pass, such as a full disk.
fn open_damaged(path: &Path) -> Result<Option<Connection>, LogError> {
    // SQLite would delete the write-ahead file of an empty database.
    if !files::has_content(path) {
        return Ok(None);
    }
    files::remove(&beside(path, SHM)).map_err(|error| LogError::Open(path.into(), error))?;
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let opened = Connection::open_with_flags(path, flags).and_then(|db| {
        accept_short_file(&db);
        db.query_row("SELECT count(*) FROM sqlite_schema", [], |_| Ok(()))?;
        Ok(db)
    });
    match opened.map_err(|error| LogError::Database(path.into(), error)) {
        Err(error) if error.is_damage() => Ok(None),
        opened => opened.map(Some),
    }
}

/// Otherwise SQLite reads nothing of a file that is shorter than its header says.
fn accept_short_file(db: &Connection) {
    _ = db.pragma_update(None, "writable_schema", true);
}

fn read_chunk(source: &Connection, id: i64) -> rusqlite::Result<StoredChunk> {
    let mut chunk = source.prepare_cached("SELECT last_at, lines FROM chunks WHERE id = ?")?;
    let (last_at, lines) = chunk.query_row([id], |row| row.try_into())?;
    let read = |row: &rusqlite::Row| Ok((unsigned(row, 0)?, row.get::<_, i64>(1)?));
    let state = source.prepare_cached("SELECT unsent, due FROM outbox WHERE id = ?");
    let (unsent, due) = match state.and_then(|mut it| it.query_row([id], read)).optional() {
        Ok(Some((unsent, due))) => (unsent, Some(due.clamp(outbox::HELD, 0))),
        Ok(None) => (0, None),
        // It is not known what the Journal has, so all goes again.
        Err(_) => (u64::MAX, None),
    };
    Ok(StoredChunk { last_at, lines, unsent, due })
}

/// Copies the lines that are still events, and says how many a reader of the log will find.
fn copy_chunk(id: i64, stored: &StoredChunk, log: &Log) -> rusqlite::Result<usize> {
    let (mut chunk, mut unsent, mut tally) = (None::<Chunk>, 0, Tally::default());
    for (place, line) in (0..u64::BITS - 1).zip(stored.lines.lines()) {
        let Ok(event) = serde_json::from_slice::<Event>(line) else { continue };
        let chunk = chunk.get_or_insert_with(|| Chunk::starting_with(&event));
        if stored.unsent >> place & 1 == 1 {
            unsent |= 1 << chunk.count;
            tally += event.tally();
        }
        chunk.lines.extend(line.iter().chain(b"\n"));
        chunk.count_in(&event);
    }
    let Some(mut chunk) = chunk else { return Ok(0) };
    let is_summary = stored.last_at == SUMMARY_TIME;
    if is_summary {
        chunk.times = (SUMMARY_TIME, SUMMARY_TIME);
    }
    let due = stored.due.unwrap_or_else(|| outbox::first_due(&chunk));
    log.insert_as(Some(id), &chunk, (unsent != 0).then_some((unsent, tally, due)))?;
    Ok(if is_summary { 0 } else { chunk.count })
}

/// The sum over the rows of the outbox that can be read.
fn listed_as_unsent(source: &Connection) -> Tally {
    let mut sum = Tally::default();
    for id in readable_ids(source, "outbox") {
        let sql = "SELECT refusals, changes, others FROM outbox WHERE id = ?";
        sum += source.query_row(sql, [id], read_tally).unwrap_or_default();
    }
    sum
}

/// Looks up one id after another, stepping over the pages that cannot be read.
fn readable_ids(source: &Connection, table: &str) -> Vec<i64> {
    let sql = format!("SELECT id FROM {table} NOT INDEXED WHERE id > ? ORDER BY id LIMIT 1");
    let Ok(mut next) = source.prepare(&sql) else { return Vec::new() };
    let (mut ids, mut after, mut failures) = (Vec::new(), 0, 0);
    while failures < FAILURES_MAX {
        match next.query_row([after], |row| row.get(0)).optional() {
            Ok(None) => break,
            Ok(Some(id)) if after < id && id < ID_MAX => {
                ids.push(id);
                (after, failures) = (id, 0);
            }
            _ => (after, failures) = (after + 1 + failures / 16, failures + 1),
        }
    }
    ids
}
