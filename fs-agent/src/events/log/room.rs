//! Keeps the log within its capacity.

use std::collections::HashMap;

use super::eviction::{self, Candidate};
use super::{Chunk, Class, Log, Losses, Owner, unsigned};
use crate::events::{Event, Scope, Tally};

/// Choosing what to evict reads the whole outbox, so a round frees this part of the log.
pub(super) const EVICTED_PART: u64 = 16;
/// An event about a loss is as large as a small run's events, so only the largest get their own.
const NAMED_LOSSES_MAX: usize = 16;

impl Log {
    /// Brings the log back under its capacity. Returns how many occurrences that lost.
    pub(super) fn make_room(&self) -> rusqlite::Result<u64> {
        let mut lost = 0_u64;
        let mut size = self.size()?;
        while size > self.capacity {
            let wanted = size - self.capacity + self.capacity / EVICTED_PART;
            if !self.drop_delivered(wanted)? {
                lost = lost.saturating_add(self.evict(wanted)?);
            }
            if std::mem::replace(&mut size, self.size()?) <= size {
                break;
            }
        }
        Ok(lost)
    }

    /// Drops up to `wanted` bytes that the Journal has, oldest first. Says if that was enough.
    fn drop_delivered(&self, mut wanted: u64) -> rusqlite::Result<bool> {
        let sql = "SELECT id, length(lines) FROM chunks INDEXED BY chunks_by_time
                   WHERE id NOT IN (SELECT id FROM outbox) ORDER BY last_at";
        let mut statement = self.db.prepare_cached(sql)?;
        let mut rows = statement.query([])?;
        let mut ids: Vec<i64> = Vec::new();
        while wanted > 0
            && let Some(row) = rows.next()?
        {
            ids.push(row.get(0)?);
            wanted = wanted.saturating_sub(unsigned(row, 1)?);
        }
        drop(rows);
        ids.iter().try_for_each(|id| self.run("DELETE FROM chunks WHERE id = ?", [id]))?;
        Ok(self.size()? <= self.capacity)
    }

    /// Replaces `wanted` bytes of undelivered events with their counts. Returns how many
    /// occurrences that lost, beside those that were only counts already.
    fn evict(&self, wanted: u64) -> rusqlite::Result<u64> {
        let victims = eviction::choose(self.candidates()?, wanted, self.capacity);
        let mut lost = Tally::default();
        let mut by_owner: HashMap<Owner, (i64, Tally)> = HashMap::new();
        for victim in &victims {
            let tally = self.take_from_outbox(victim.id)?;
            by_owner.entry(victim.owner).or_insert((victim.id, Tally::default())).1 += tally;
            if victim.class != Class::Losses {
                lost += tally;
            }
        }
        let mut by_owner: Vec<_> = by_owner.into_values().collect();
        by_owner.sort_by_key(|(_, tally)| std::cmp::Reverse((tally.refusals, tally.total())));
        let mut losses = Losses::default();
        for (rank, (id, tally)) in by_owner.into_iter().enumerate() {
            let scope = if rank < NAMED_LOSSES_MAX { self.scope(id)? } else { Scope::default() };
            losses.add(scope, "log_full", tally);
        }
        victims
            .iter()
            .try_for_each(|victim| self.run("DELETE FROM chunks WHERE id = ?", [victim.id]))?;
        Chunk::pack(losses.events()).iter().try_for_each(|chunk| self.insert(chunk))?;
        Ok(lost.total())
    }

    fn candidates(&self) -> rusqlite::Result<Vec<Candidate>> {
        let sql = "SELECT id, owner, uid, class, bytes FROM outbox ORDER BY id";
        let mut statement = self.db.prepare_cached(sql)?;
        let candidates = statement.query_map([], |row| {
            let (id, run, uid, class, bytes): (i64, i64, Option<u32>, u8, u32) = row.try_into()?;
            let known = [Class::Changes, Class::Refusals, Class::Losses];
            let class =
                known.into_iter().find(|known| *known as u8 == class).unwrap_or(Class::Other);
            Ok(Candidate { id, owner: Owner { run, uid }, class, bytes: bytes.into() })
        })?;
        let mut candidates: Vec<Candidate> = candidates.collect::<Result<_, _>>()?;
        candidates.retain(|candidate| !self.in_flight.contains_key(&candidate.id));
        Ok(candidates)
    }

    pub(super) fn scope(&self, id: i64) -> rusqlite::Result<Scope> {
        let lines = self.lines(id)?;
        let first = serde_json::Deserializer::from_slice(&lines).into_iter::<Event>().next();
        Ok(first.and_then(Result::ok).map(|event| event.scope().clone()).unwrap_or_default())
    }
}
