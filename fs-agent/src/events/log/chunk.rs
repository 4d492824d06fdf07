//! The unit in which events are stored and evicted.

use crate::events::{Event, Scope, Tally, kind};

/// Two chunks fill a request to the Journal, and one word has a bit for each event.
const EVENTS_MAX: usize = 50;
const BYTES_MAX: usize = 64 << 10;
/// What a chunk's rows and index entries take beside its text.
const ROW_BYTES: usize = 100;

/// What a chunk holds. When space is short, a run gives up the first kind first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::events) enum Class {
    Changes,
    Refusals,
    Losses,
    Other,
}

impl Class {
    fn of(event: &Event) -> Self {
        match event.kind() {
            kind::CHANGED | kind::FILE_CHANGED => Self::Changes,
            kind::DENIED => Self::Refusals,
            kind::EVENTS_LOST => Self::Losses,
            _ => Self::Other,
        }
    }
}

/// Consecutive events of one run and class, as JSON Lines. A flood then costs a row, and its index
/// entries, for every fifty events.
#[derive(Clone, Debug)]
pub(in crate::events) struct Chunk {
    pub(in crate::events) scope: Scope,
    pub(in crate::events) class: Class,
    pub(in crate::events) lines: Vec<u8>,
    pub(in crate::events) count: usize,
    pub(in crate::events) tally: Tally,
    /// The earliest and the latest time, in microseconds.
    pub(super) times: (i64, i64),
}

impl Chunk {
    /// Packs `events` in their order.
    pub(in crate::events) fn pack(events: impl IntoIterator<Item = Event>) -> Vec<Self> {
        let mut chunks: Vec<Self> = Vec::new();
        for event in events {
            let chunk = match chunks.last_mut() {
                Some(last)
                    if last.has_room()
                        && (last.class, &last.scope) == (Class::of(&event), event.scope()) =>
                {
                    last
                }
                _ => chunks.push_mut(Self::starting_with(&event)),
            };
            event.write_line(&mut chunk.lines);
            chunk.count_in(&event);
        }
        chunks
    }

    /// An empty chunk for `event` and those like it.
    pub(super) fn starting_with(event: &Event) -> Self {
        Self {
            scope: event.scope().clone(),
            class: Class::of(event),
            lines: Vec::with_capacity(1024),
            count: 0,
            tally: Tally::default(),
            times: (i64::MAX, i64::MIN),
        }
    }

    /// Accounts for `event`, whose line has been added.
    pub(super) fn count_in(&mut self, event: &Event) {
        let time = event.occurred_at().as_microsecond();
        self.count += 1;
        self.tally += event.tally();
        self.times = (self.times.0.min(time), self.times.1.max(time));
    }

    /// A bit for each line.
    pub(super) fn all_lines(&self) -> u64 {
        (1 << self.count) - 1
    }

    /// About what it takes in the log. The run's name is in a column and in an index as well.
    pub(super) fn stored_bytes(&self) -> u64 {
        let name = self.scope.run.as_ref().map_or(0, |run| run.as_str().len());
        (self.lines.len() + 2 * name + ROW_BYTES) as u64
    }

    fn has_room(&self) -> bool {
        self.count < EVENTS_MAX && self.lines.len() < BYTES_MAX
    }
}
