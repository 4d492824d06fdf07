//! The log's record of what the Journal still lacks.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};

use super::{
    Chunk, Class, Log, Losses, SUMMARY_TIME, StoredChunk, columns, corrupt, parse_lines,
    read_tally, unsigned,
};
use crate::events::{Event, Label, Tally};

/// How much is handed out at once. Each hand-out costs a commit, and cannot be evicted.
const WINDOW_BYTES: u64 = 1 << 20;
/// A chunk that the Journal put off is tried again after 1 s, 2 s and so on, up to 2 to this power.
const DOUBLINGS_MAX: u32 = 8;
/// In place of the time when a chunk is due: its changes wait to be summed up.
pub(super) const HELD: i64 = -1;

/// A chunk on its way to the Journal.
pub(in crate::events) struct Parcel {
    log: Label,
    id: i64,
    lines: Vec<u8>,
    unsent: u64,
}

impl Parcel {
    /// The events that the Journal lacks, as JSON, each with its place in the chunk.
    pub(in crate::events) fn unsent(&self) -> impl Iterator<Item = (u32, &[u8])> {
        (0..u64::BITS).zip(self.lines.lines()).filter(|(place, _)| self.unsent >> place & 1 == 1)
    }

    /// Notes that the event at `place` needs no further attempt.
    pub(in crate::events) fn strike(&mut self, place: u32) {
        self.unsent &= !(1 << place);
    }
}

/// The `due` of a chunk that has just been stored.
pub(super) fn first_due(chunk: &Chunk) -> i64 {
    if chunk.class == Class::Changes && chunk.times.1 != SUMMARY_TIME { HELD } else { 0 }
}

pub(super) fn read_totals(db: &Connection) -> rusqlite::Result<Tally> {
    db.query_row("SELECT refusals, changes, others FROM totals", [], read_tally)
}

impl Log {
    /// The oldest chunks that are due. They stay in the log until [`Self::settle`].
    pub(in crate::events) fn claim(&mut self) -> rusqlite::Result<Vec<Parcel>> {
        // A time further off than the longest delay means that the clock was set back.
        let now = Timestamp::now().as_second();
        let (mut parcels, mut in_flight) = (Vec::new(), BTreeMap::new());
        let mut room = WINDOW_BYTES.min(self.capacity / 16);
        for due in [(0, now), (now + (1 << DOUBLINGS_MAX) + 1, i64::MAX)] {
            let sql =
                "SELECT id, unsent, (SELECT last_at FROM chunks WHERE id = outbox.id) FROM outbox
                       WHERE due BETWEEN ? AND ? ORDER BY due, id";
            let mut statement = self.db.prepare_cached(sql)?;
            let mut rows = statement.query(due)?;
            while room > 0
                && let Some(row) = rows.next()?
            {
                let id = row.get(0)?;
                let (lines, unsent) = (self.lines(id)?, unsigned(row, 1)?);
                if parse_lines(&lines)?.len() < (u64::BITS - unsent.leading_zeros()) as usize {
                    return Err(corrupt("some of its lines are missing"));
                }
                let last_at = row.get(2)?;
                in_flight.insert(
                    id,
                    StoredChunk { last_at, lines: lines.clone(), unsent, due: Some(0) },
                );
                let parcel = Parcel { log: self.instance.clone(), id, lines, unsent };
                room = room.saturating_sub(parcel.lines.len() as u64);
                parcels.push(parcel);
            }
        }
        self.in_flight = in_flight;
        Ok(parcels)
    }

    /// Stores what became of the claimed chunks, and the `losses` among them. Gives `false` if they
    /// are from a log that has been replaced since; those that were saved are then sent again.
    pub(in crate::events) fn settle(
        &mut self,
        parcels: &[Parcel],
        losses: &Losses,
    ) -> rusqlite::Result<bool> {
        if parcels.iter().any(|parcel| parcel.log != self.instance) {
            return Ok(false);
        }
        self.transaction(|| {
            for parcel in parcels {
                if parcel.unsent == 0 {
                    self.take_from_outbox(parcel.id)?;
                    let sql = "DELETE FROM chunks WHERE id = ? AND last_at = ?";
                    self.run(sql, [parcel.id, SUMMARY_TIME])?;
                } else {
                    self.put_off(parcel)?;
                }
            }
            Chunk::pack(losses.events()).iter().try_for_each(|chunk| self.insert(chunk))
        })?;
        self.in_flight.clear();
        Ok(true)
    }

    fn put_off(&self, parcel: &Parcel) -> rusqlite::Result<()> {
        let mut tally = Tally::default();
        let events = parcel.unsent().flat_map(|(_, json)| serde_json::from_slice::<Event>(json));
        events.for_each(|event| tally += event.tally());
        let sql = "SELECT refusals, changes, others FROM outbox WHERE id = ?";
        let before = self.db.prepare_cached(sql)?.query_row([parcel.id], read_tally)?;
        self.adjust_totals(before, u64::wrapping_sub);
        self.adjust_totals(tally, u64::wrapping_add);
        let ([refusals, changes, others], now) = (columns(tally), Timestamp::now().as_second());
        self.run(
            "UPDATE outbox SET unsent = ?, refusals = ?, changes = ?, others = ?,
             due = ? + (1 << min(attempts, ?)), attempts = attempts + 1 WHERE id = ?",
            (parcel.unsent.cast_signed(), refusals, changes, others, now, DOUBLINGS_MAX, parcel.id),
        )
    }

    /// Removes a chunk's row, and returns what the Journal lacked of it.
    pub(super) fn take_from_outbox(&self, id: i64) -> rusqlite::Result<Tally> {
        let sql = "DELETE FROM outbox WHERE id = ? RETURNING refusals, changes, others";
        let tally = self.db.prepare_cached(sql)?.query_row([id], read_tally)?;
        self.adjust_totals(tally, u64::wrapping_sub);
        Ok(tally)
    }

    /// The sums wrap, so that they are right again once a reporter's absurd counts have left.
    pub(super) fn adjust_totals(&self, by: Tally, apply: fn(u64, u64) -> u64) {
        self.unsent.update(|sum| Tally {
            refusals: apply(sum.refusals, by.refusals),
            changes: apply(sum.changes, by.changes),
            others: apply(sum.others, by.others),
        });
    }

    /// When the oldest event that the Journal lacks was stored, in seconds since 1970.
    pub(in crate::events) fn oldest_unsent(&self) -> rusqlite::Result<Option<i64>> {
        let sql = "SELECT stored_at FROM outbox ORDER BY id LIMIT 1";
        self.db.prepare_cached(sql)?.query_row([], |row| row.get(0)).optional()
    }
}
