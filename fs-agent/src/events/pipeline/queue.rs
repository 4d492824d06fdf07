//! What has been submitted and is not yet in the log.

use std::collections::HashMap;

use crate::events::log::{Account, Chunk, Losses, Marks, Owner};

/// Past this, only runs that have little waiting are let in.
const CROWDED_BYTES: usize = 24 << 20;
const LITTLE_BYTES: usize = 16 << 10;
/// What one account may add past [`CROWDED_BYTES`], however many runs it has.
const ACCOUNT_RESERVE_BYTES: usize = 256 << 10;
const FULL_BYTES: usize = 40 << 20;

/// Is told whether a batch is on disk.
pub type Done = Box<dyn FnOnce(bool) + Send>;

#[derive(Default)]
pub(super) struct Queue {
    pub(super) chunks: Vec<Chunk>,
    pub(super) losses: Losses,
    pub(super) marks: Marks,
    pub(super) waiting: Vec<Done>,
    bytes: usize,
    bytes_by_owner: HashMap<Owner, usize>,
    reserve_used: HashMap<Account, usize>,
}

impl Queue {
    /// Queues `chunk`, or only counts it and gives `false`.
    pub(super) fn push(&mut self, chunk: Chunk) -> bool {
        let owner = Owner::of(&chunk.scope);
        if self.bytes >= CROWDED_BYTES {
            let is_quiet = self.bytes_by_owner.get(&owner).is_none_or(|&own| own < LITTLE_BYTES);
            let used = self.reserve_used.entry(owner.account()).or_default();
            if !is_quiet || *used >= ACCOUNT_RESERVE_BYTES || self.bytes >= FULL_BYTES {
                self.losses.add(chunk.scope, "log_too_slow", chunk.tally);
                return false;
            }
            *used += chunk.lines.capacity();
        }
        *self.bytes_by_owner.entry(owner).or_default() += chunk.lines.len();
        self.bytes += chunk.lines.capacity();
        self.chunks.push(chunk);
        true
    }

    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
            && self.losses.is_empty()
            && self.marks.is_empty()
            && self.waiting.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::{Context, Event, kind};

    fn chunk(run: &str, size: usize) -> Chunk {
        let context = Context { run: run.parse().ok(), ..Context::default() };
        Chunk::pack([Event::new(kind::DENIED, &context).with("path", "x".repeat(size))]).remove(0)
    }

    #[test]
    fn a_flood_under_new_names_leaves_room_for_another_user() {
        let mut queue = Queue::default();
        let kept = (0..50).filter(|run| queue.push(chunk(&format!("local-7-{run}"), 1 << 20)));
        assert!(kept.count() < 50);
        assert!(queue.push(chunk("local-8-a", 10)) && queue.push(chunk("registered", 10)));
    }

    #[test]
    fn a_flood_is_counted_and_leaves_room_for_a_quiet_run() {
        let (mut queue, noisy) = (Queue::default(), chunk("noisy", 1 << 20));
        let kept = (0..50).filter(|_| queue.push(noisy.clone())).count();
        let lost: Vec<u64> = queue.losses.events().map(|event| event.tally().refusals).collect();
        assert_eq!((kept, lost), (24, vec![26]));
        assert!(queue.push(chunk("quiet", 10)));
    }
}
