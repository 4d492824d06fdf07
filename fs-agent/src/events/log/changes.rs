//! Holds a run's changes back from the Journal until they can be summed up.

use jiff::Timestamp;

use super::outbox::HELD;
use super::{Chunk, Log, SUMMARY_TIME, parse_lines, unsigned};
use crate::events::Event;

/// A run's changes are summed up once it has made none for this many seconds,
const QUIET_SECONDS: i64 = 3;
/// or the first is this old,
const WAIT_SECONDS_MAX: i64 = 60;
/// or they fill this much, which is also the most that one transaction reads.
const BYTES_MAX: u64 = 4 << 20;

impl Log {
    /// Makes the changes that are held back due as they are.
    pub(in crate::events) fn release_changes(&mut self) -> rusqlite::Result<()> {
        self.run("UPDATE outbox SET due = 0 WHERE due = ?", [HELD])
    }

    /// Puts what `sum` makes of the changes that are due into the outbox, in their place. The sums
    /// are stored before they are sent, so every attempt sends the same ids and content.
    ///
    /// Returns how many occurrences were evicted to make room.
    pub(in crate::events) fn sum_changes(
        &mut self,
        sum: impl Fn(&[Event]) -> Vec<Event>,
    ) -> rusqlite::Result<u64> {
        let ids = self.changes_due()?;
        if ids.is_empty() {
            return Ok(0);
        }
        self.transaction(|| {
            let mut changes = Vec::new();
            for &id in &ids {
                changes.extend(parse_lines(&self.lines(id)?)?);
                self.take_from_outbox(id)?;
            }
            for chunk in Chunk::pack(sum(&changes)) {
                self.insert(&Chunk { times: (SUMMARY_TIME, SUMMARY_TIME), ..chunk })?;
            }
            self.make_room()
        })
    }

    fn changes_due(&self) -> rusqlite::Result<Vec<i64>> {
        let mut room = BYTES_MAX.min(self.capacity / 4);
        let sql = "SELECT id, bytes FROM outbox WHERE due = ?1 AND owner IN (
                       SELECT owner FROM outbox WHERE due = ?1 GROUP BY owner
                       HAVING abs(?2 - max(stored_at)) >= ?3 OR ?2 - min(stored_at) >= ?4
                           OR total(bytes) >= ?5)
                   ORDER BY id";
        let now = Timestamp::now().as_second();
        let mut statement = self.db.prepare_cached(sql)?;
        let mut rows =
            statement.query((HELD, now, QUIET_SECONDS, WAIT_SECONDS_MAX, room.cast_signed()))?;
        let mut ids = Vec::new();
        while room > 0
            && let Some(row) = rows.next()?
        {
            ids.push(row.get(0)?);
            room = room.saturating_sub(unsigned(row, 1)?);
        }
        Ok(ids)
    }
}
