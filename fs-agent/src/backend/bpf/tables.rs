//! The automata in the main map. Runs with one policy share one copy.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use fs_common::automaton::State;
use fs_common::maps::{CLASS_WORDS, INVERTED_RIGHTS};

use super::ScopeError;
use super::memory::Words;
use crate::policy::Automaton;

#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
const CLASSES: u32 = CLASS_WORDS as u32;

/// A stored automaton, known by the index of its byte classes. Its size is in the word before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stored(pub u32);

impl Stored {
    /// Where one of the automaton's states is in the map.
    pub fn state(self, state: State) -> State {
        State(self.0 + CLASSES + state.0)
    }

    /// The words that stand for `automaton` here.
    fn encode(self, automaton: &Automaton) -> impl Iterator<Item = u32> {
        let classes =
            automaton.classes().as_chunks().0.iter().map(|four| u32::from_ne_bytes(*four));
        let rows =
            automaton.words().chunks_exact(automaton.stride() as usize).flat_map(move |row| {
                let states = row[1..].iter().map(move |&next| self.state(State(next)).0);
                std::iter::once(row[0] ^ INVERTED_RIGHTS.0).chain(states)
            });
        classes.chain(rows)
    }
}

struct Entry {
    size: u32,
    users: u32,
}

pub struct Tables {
    words: Words,
    entries: BTreeMap<Stored, Entry>,
}

impl Tables {
    pub fn new(words: Words) -> Self {
        Self { words, entries: BTreeMap::new() }
    }

    /// Counts one more user of a table that is in the map.
    pub fn adopt(&mut self, stored: Stored) -> rustix::io::Result<()> {
        self.words.fit(self.end().max(stored.0))?;
        let size = self.words.get(stored.0 - 1, 1)[0].load(Relaxed);
        self.entries.entry(stored).or_insert(Entry { size, users: 0 }).users += 1;
        self.words.fit(self.end())
    }

    /// Finds `automaton` in the map, or stores it within the first `limit` words.
    pub fn acquire(&mut self, automaton: &Automaton, limit: usize) -> Result<Stored, ScopeError> {
        let no_room = || ScopeError::NoRoom(size_of_val(automaton.words()));
        let size = u32::try_from(CLASS_WORDS + automaton.words().len()).map_err(|_| no_room())?;
        let is_copy = |stored: Stored| {
            let words = self.words.get(stored.0, size).iter();
            words.map(|word| word.load(Relaxed)).eq(stored.encode(automaton))
        };
        let mut entries = self.entries.iter();
        let copy = entries.find(|(stored, entry)| entry.size == size && is_copy(**stored));
        let stored = if let Some((&stored, _)) = copy {
            stored
        } else {
            let stored = gap(&self.entries, size, limit).ok_or_else(no_room)?;
            self.words.fit(self.end().max(stored.0 + size)).map_err(|_| no_room())?;
            let words = std::iter::once(size).chain(stored.encode(automaton));
            for (to, word) in self.words.get(stored.0 - 1, size + 1).iter().zip(words) {
                to.store(word, Relaxed);
            }
            stored
        };
        self.entries.entry(stored).or_insert(Entry { size, users: 0 }).users += 1;
        Ok(stored)
    }

    /// Counts one user less. No program may still be reading it for that user.
    pub fn release(&mut self, stored: Stored) {
        if let Some(entry) = self.entries.get_mut(&stored) {
            entry.users -= 1;
            if entry.users == 0 {
                self.entries.remove(&stored);
                // If this fails, the larger mapping stays.
                _ = self.words.fit(self.end());
            }
        }
    }

    /// The bytes in use.
    pub fn bytes(&self) -> usize {
        self.entries.values().map(|entry| entry.size as usize * 4).sum()
    }

    fn end(&self) -> u32 {
        self.entries.last_key_value().map_or(0, |(stored, entry)| stored.0 + entry.size)
    }
}

fn gap(entries: &BTreeMap<Stored, Entry>, size: u32, limit: usize) -> Option<Stored> {
    let mut start = 1;
    for (stored, entry) in entries {
        if start + size < stored.0 {
            break;
        }
        start = stored.0 + entry.size + 1;
    }
    (start as usize + size as usize <= limit).then_some(Stored(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The programs must read a table that was pinned before these rights existed as it was meant.
    #[test]
    fn a_table_that_needs_no_ownership_rule_has_none_of_their_bits() {
        let automaton = crate::policy::Policy::default().compile().unwrap();
        assert_eq!(Stored(1).encode(&automaton).nth(CLASS_WORDS), Some(0b111_1111));
    }

    #[test]
    fn a_gap_has_room_for_the_table_and_both_size_words() {
        let entry = |size| Entry { size, users: 1 };
        let mut tables =
            [(Stored(1), entry(10)), (Stored(12), entry(10)), (Stored(23), entry(5))].into();
        assert_eq!(gap(&tables, 1, 100), Some(Stored(29)));
        tables.remove(&Stored(12));
        assert_eq!(gap(&tables, 10, 100), Some(Stored(12)));
        assert_eq!(gap(&tables, 11, 100), Some(Stored(29)));
        assert_eq!(gap(&tables, 11, 39), None);
    }
}
