//! Chooses which undelivered events give way when the log is full.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Class, Owner};

/// An account or a run that holds more than one part in this many of the log gives way first.
const FAIR_SHARE: u64 = 32;
/// Allowed changes go before refusals while they hold more than one part in this many.
const CHANGES_SHARE: u64 = 4;

/// An undelivered chunk.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) id: i64,
    pub(super) owner: Owner,
    pub(super) class: Class,
    pub(super) bytes: u64,
}

/// Picks `wanted` bytes from `candidates`, in a log of `capacity` bytes.
///
/// The largest account gives way first, for as long as it is over its share, and within it the
/// largest run. After that age decides, or small runs of long ago would stay for ever.
pub(super) fn choose(candidates: Vec<Candidate>, mut wanted: u64, capacity: u64) -> Vec<Candidate> {
    let within_run = |mut own: Vec<Candidate>| {
        own.sort_by_key(|candidate| (candidate.class, candidate.id));
        own
    };
    let within_account = |own| largest_first(own, capacity, |owner| owner, within_run);
    let order = largest_first(candidates, capacity, Owner::account, within_account);
    let needed = order.into_iter().take_while(|victim| {
        let is_needed = wanted > 0;
        wanted = wanted.saturating_sub(victim.bytes);
        is_needed
    });
    needed.collect()
}

/// Sorts `candidates` into the order of eviction. They are grouped by `key`, and `sort_group` gives
/// the order within a group that is over its share.
fn largest_first<K: Copy + Ord>(
    candidates: Vec<Candidate>,
    capacity: u64,
    key: impl Fn(Owner) -> K,
    sort_group: impl Fn(Vec<Candidate>) -> Vec<Candidate>,
) -> Vec<Candidate> {
    let mut groups: BTreeMap<K, Vec<Candidate>> = BTreeMap::new();
    for candidate in candidates {
        groups.entry(key(candidate.owner)).or_default().push(candidate);
    }
    // Each chunk above a share, with what its group still holds when its turn comes.
    let (mut above, mut rest) = (Vec::new(), Vec::new());
    for group in groups.into_values() {
        let mut held: u64 = group.iter().map(|candidate| candidate.bytes).sum();
        let share = capacity / FAIR_SHARE;
        for candidate in if held > share { sort_group(group) } else { group } {
            if held > share {
                above.push((held, candidate));
            } else {
                rest.push(candidate);
            }
            held -= candidate.bytes;
        }
    }
    above.sort_by_key(|&(held, _)| Reverse(held));
    above.into_iter().map(|(_, candidate)| candidate).chain(oldest_first(rest, capacity)).collect()
}

/// Changes beyond their share of the log come before everything else.
fn oldest_first(mut candidates: Vec<Candidate>, capacity: u64) -> impl Iterator<Item = Candidate> {
    candidates.sort_by_key(|candidate| candidate.id);
    let is_change = |candidate: &Candidate| candidate.class == Class::Changes;
    let mut changes: u64 = candidates.iter().filter(|c| is_change(c)).map(|c| c.bytes).sum();
    let (surplus, others): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|candidate| {
        let is_surplus = is_change(candidate) && changes > capacity / CHANGES_SHARE;
        changes -= if is_surplus { candidate.bytes } else { 0 };
        is_surplus
    });
    surplus.into_iter().chain(others)
}

#[cfg(test)]
mod tests {
    use super::*;
    use Class::{Changes, Other, Refusals};

    /// The ids chosen from chunks of 100 bytes, in a log where a fair share is two of them.
    fn chosen(chunks: &[(i64, Class)], count: u64) -> Vec<i64> {
        let candidates = chunks.iter().zip(0..).map(|(&(owner, class), id)| Candidate {
            id,
            owner: Owner { run: owner, uid: None },
            class,
            bytes: 100,
        });
        let chosen = choose(candidates.collect(), count * 100, 200 * FAIR_SHARE);
        chosen.iter().map(|victim| victim.id).collect()
    }

    #[test]
    fn a_noisy_run_pays_first_and_with_its_changes() {
        let log = [(1, Refusals), (2, Other), (2, Refusals), (2, Changes), (2, Refusals)];
        assert_eq!(chosen(&log, 1), [3]);
        assert_eq!(chosen(&log, 4), [3, 2, 0, 1], "back within its share, age decides");
    }

    #[test]
    fn among_quiet_runs_a_surplus_of_changes_goes_before_older_refusals() {
        let changes = (1..=18).map(|owner| (owner, Changes));
        let log: Vec<_> = [(0, Refusals)].into_iter().chain(changes).collect();
        assert_eq!(chosen(&log, 4), [1, 2, 0, 3]);
    }
}
