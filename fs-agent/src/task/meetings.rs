//! Finds which tasks' claims meet, without comparing every claim with every other.

use bstr::ByteSlice;
use rustc_hash::FxHashMap;

use super::TaskError;
use super::claims::{Area, Outline};

/// Some of a plan's tasks, by index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TaskSet(Vec<u64>);

impl TaskSet {
    /// An empty set, for a plan of `tasks`.
    pub fn new(tasks: usize) -> Self {
        Self(vec![0; tasks.div_ceil(64)])
    }

    pub fn insert(&mut self, task: usize) {
        self.0[task / 64] |= 1 << (task % 64);
    }

    pub fn contains(&self, task: usize) -> bool {
        self.0[task / 64] & 1 << (task % 64) != 0
    }

    pub fn add_all(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours |= theirs);
    }

    fn contains_all(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).all(|(ours, theirs)| theirs & !ours == 0)
    }
}

/// For each of `areas`, the tasks whose `written` area it meets. A task may be missing from the set
/// of its own area.
pub(super) fn writers_met(areas: &[Area], written: &[Area]) -> Result<Vec<TaskSet>, TaskError> {
    let writers = Writers::new(written);
    let mut uses = FxHashMap::<_, usize>::default();
    for outline in areas.iter().flat_map(|area| &area.outlines) {
        *uses.entry(&outline.pattern).or_default() += 1;
    }
    let (mut repeated, mut sets) = (FxHashMap::default(), Vec::new());
    for (task, area) in areas.iter().enumerate() {
        let mut met = TaskSet::new(written.len());
        met.insert(task);
        for outline in &area.outlines {
            if uses[&outline.pattern] == 1 {
                writers.add_met(outline, &mut met)?;
                continue;
            }
            if !repeated.contains_key(&outline.pattern) {
                let mut own = TaskSet::new(written.len());
                writers.add_met(outline, &mut own)?;
                repeated.insert(&outline.pattern, own);
            }
            met.add_all(&repeated[&outline.pattern]);
        }
        sets.push(met);
    }
    Ok(sets)
}

/// Each distinct pattern that is written, with the tasks that write it.
struct Writers<'a> {
    patterns: Vec<(&'a Outline, TaskSet)>,
    all: TaskSet,
    /// The patterns by how their paths start, and by how they end.
    by_ends: [Index; 2],
}

impl<'a> Writers<'a> {
    fn new(written: &'a [Area]) -> Self {
        let (mut patterns, mut places) = (Vec::new(), FxHashMap::default());
        let mut all = TaskSet::new(written.len());
        for (task, area) in written.iter().enumerate() {
            for outline in &area.outlines {
                let place = *places.entry(&outline.pattern).or_insert_with(|| {
                    patterns.push((outline, TaskSet::new(written.len())));
                    patterns.len() - 1
                });
                patterns[place].1.insert(task);
                all.insert(task);
            }
        }
        let index = |end: usize| {
            let keys = patterns.iter().map(|(outline, _)| std::mem::take(&mut ends(outline)[end]));
            let mut entries: Vec<_> = keys.zip(0..).collect();
            entries.sort_unstable();
            Index(entries)
        };
        Self { by_ends: [index(0), index(1)], patterns, all }
    }

    fn add_met(&self, outline: &Outline, met: &mut TaskSet) -> Result<(), TaskError> {
        let [start, end] = ends(outline);
        let runs = [self.by_ends[0].agreeing(&start), self.by_ends[1].agreeing(&end)];
        let fewer = runs.into_iter().min_by_key(|it| it.iter().map(|run| run.len()).sum::<usize>());
        let mut is_complete = met.contains_all(&self.all);
        for &(_, place) in fewer.into_iter().flatten().flatten() {
            let (other, tasks) = &self.patterns[place];
            if is_complete {
                break;
            } else if outline.may_meet(other) && !met.contains_all(tasks) && outline.meets(other)? {
                met.add_all(tasks);
                is_complete = met.contains_all(&self.all);
            }
        }
        Ok(())
    }
}

/// The bytes that each of a pattern's paths starts with, and in reverse those that it ends with, if
/// the path is written between two slashes.
fn ends(outline: &Outline) -> [Vec<u8>; 2] {
    let text = [b"/", outline.pattern.as_bstr().as_bytes(), b"/"].concat();
    let start = text.iter().take_while(|byte| !b"*?[".contains(byte));
    let end = text.iter().rev().take_while(|byte| !b"*?]".contains(byte));
    [start.copied().collect(), end.copied().collect()]
}

type Entry = (Vec<u8>, usize);

/// Keys in order, each with the place of its pattern.
struct Index(Vec<Entry>);

impl Index {
    /// The entries whose key starts with `key`, or is a start of it.
    fn agreeing(&self, key: &[u8]) -> Vec<&[Entry]> {
        let (mut rest, mut runs) = (&self.0[..], Vec::new());
        for (length, byte) in key.iter().enumerate() {
            // All of `rest` agrees with `key` up to `length`, and the shortest keys come first.
            let (ended, longer) = rest.split_at(rest.partition_point(|it| it.0.len() == length));
            runs.extend((!ended.is_empty()).then_some(ended));
            let from = longer.partition_point(|it| it.0[length] < *byte);
            rest = &longer[from..longer.partition_point(|it| it.0[length] <= *byte)];
        }
        runs.push(rest);
        runs
    }
}
