//! Puts tasks into waves that can run side by side.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Deserializer, Serialize};

use super::claims::{self, Access, Area, Claim};
use super::meetings::{TaskSet, writers_met};
use super::refusals::Judge;
use super::{TaskError, TaskId};
use crate::confinement::Confinement;
use crate::review::Named;
use crate::text::quoted;

pub(super) const TASKS_MAX: usize = 2000;
pub(super) const BYTES_MAX: u64 = 8 << 20;
/// In all claims together, with their braces expanded.
pub(super) const PATTERNS_MAX: usize = 200_000;
/// Any two tasks can meet, which makes millions of pairs. The rest are only counted.
const OVERLAPS_MAX: usize = 20_000;

/// A task as its lead describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Planned {
    /// Its name.
    pub id: TaskId,
    /// The tasks that must be integrated before it starts.
    #[serde(default, deserialize_with = "list")]
    pub depends_on: Vec<TaskId>,
    /// What it expects to touch. With none, it conflicts with every writer.
    #[serde(default, deserialize_with = "list")]
    pub workspace_claims: Vec<Claim>,
}

impl Planned {
    /// A task with no dependencies and no claims.
    pub fn bare(id: &TaskId) -> Self {
        Self { id: id.clone(), depends_on: Vec::new(), workspace_claims: Vec::new() }
    }
}

/// Go writes an empty list as `null`.
fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// The tasks of a piece of work.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// Where the order is free, an earlier one goes first.
    pub tasks: Vec<Planned>,
}

/// Two tasks, and a path that both claim.
#[derive(Clone, Debug, Serialize)]
pub struct Overlap {
    /// Two writers, or a reader and a writer.
    pub tasks: [TaskId; 2],
    /// An example.
    #[serde(flatten)]
    pub path: Named,
}

/// A claim on something that the policy refuses.
#[derive(Clone, Debug, Serialize)]
pub struct Refused {
    /// Whose it is.
    pub task: TaskId,
    /// Its glob.
    pub claim: String,
    /// Its access.
    pub access: Access,
    /// An example.
    #[serde(flatten)]
    pub path: Named,
    /// The rule.
    pub why: String,
}

/// When each task can run, and what its lead should know.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Schedule {
    /// The tasks of one wave can run together, once the earlier waves are integrated.
    pub waves: Vec<Vec<TaskId>>,
    /// Writers that meet, with no dependency between them.
    pub conflicts: Vec<Overlap>,
    /// Readers of what another task writes, with no dependency between them.
    pub read_overlaps: Vec<Overlap>,
    /// How many more conflicts there are than the 20,000 that are listed.
    pub more_conflicts: usize,
    /// The same for the readers.
    pub more_read_overlaps: usize,
    /// Claims of which the policy allows nothing.
    pub forbidden: Vec<Refused>,
    /// Claims of which it allows only a part.
    pub restricted: Vec<Refused>,
    /// What to change, for each task that a conflict holds back.
    pub suggestions: Vec<String>,
}

impl Plan {
    /// Reads JSON. Keys that are not about claims, such as a title, are passed over.
    ///
    /// # Errors
    /// If it is unreadable, too large or malformed, or has a key that looks misspelt.
    pub fn read(source: impl Read) -> Result<Self, TaskError> {
        #[derive(Deserialize)]
        struct Keys {
            tasks: Vec<BTreeMap<String, Box<serde_json::value::RawValue>>>,
        }

        let mut text = String::new();
        source.take(BYTES_MAX + 1).read_to_string(&mut text).map_err(TaskError::Unreadable)?;
        if text.len() as u64 > BYTES_MAX {
            return Err(TaskError::TooLarge);
        }
        let text = text.trim_start_matches('\u{feff}');
        let plan = serde_json::from_str(text).map_err(TaskError::Malformed)?;
        let keys: Keys = serde_json::from_str(text).map_err(TaskError::Malformed)?;
        for key in keys.tasks.iter().flat_map(BTreeMap::keys) {
            let is_near = |known: &&str| key != known && strsim::jaro(key, known) > 0.8;
            if let Some(known) = ["depends_on", "workspace_claims"].into_iter().find(is_near) {
                return Err(TaskError::Misspelt(key.clone(), known));
            }
        }
        Ok(plan)
    }

    /// Works out the waves, and holds the claims against the policy of `confinement`.
    ///
    /// # Errors
    /// If an id is repeated or unknown, dependencies form a cycle, or a claim is no pattern.
    pub fn schedule(&self, confinement: &Confinement) -> Result<Schedule, TaskError> {
        let needs = self.needs()?;
        let order = self.order(&needs)?;
        let root = confinement.layout().workspace();
        let [read, written] = self.areas(root)?;
        let (writes, reads) = (writers_met(&written, &written)?, writers_met(&read, &written)?);
        let overlap = |areas: &[Area], [a, b]: [usize; 2]| {
            let tasks = [a, b].map(|task| self.tasks[task].id.clone());
            let path = areas[a].shared(&written[b])?;
            Ok::<_, TaskError>(path.map(|path| Overlap { tasks, path: Named(path) }))
        };
        let note = |list: &mut Vec<Overlap>, more: &mut usize, areas, pair| {
            if list.len() < OVERLAPS_MAX {
                list.extend(overlap(areas, pair)?);
            } else {
                *more += 1;
            }
            Ok::<_, TaskError>(())
        };

        let (mut schedule, count) = (Schedule::default(), self.tasks.len());
        let Schedule {
            conflicts,
            more_conflicts,
            read_overlaps,
            more_read_overlaps,
            suggestions,
            ..
        } = &mut schedule;
        let (mut waves, mut follows) = (vec![0; count], vec![TaskSet::new(count); count]);
        for (placed, &task) in order.iter().enumerate() {
            let mut before = TaskSet::new(count);
            for &need in &needs[task] {
                before.add_all(&follows[need]);
                before.insert(need);
            }
            // For each wave, a task in it that conflicts with this one.
            let mut taken = vec![None; placed + 1];
            for &other in order[..placed].iter().filter(|&&other| !before.contains(other)) {
                if writes[task].contains(other) {
                    taken[waves[other]] = Some(other);
                    note(conflicts, more_conflicts, &written, [other, task])?;
                }
                for pair @ [reader, writer] in [[other, task], [task, other]] {
                    if reads[reader].contains(writer) {
                        note(read_overlaps, more_read_overlaps, &read, pair)?;
                    }
                }
            }
            let mut wave = needs[task].iter().map(|&need| waves[need] + 1).max().unwrap_or(0);
            let mut obstacle = None;
            while let Some(other) = taken[wave] {
                (wave, obstacle) = (wave + 1, Some(other));
            }
            let obstacle = obstacle.map(|other| overlap(&written, [other, task])).transpose()?;
            suggestions.extend(obstacle.flatten().map(|it| self.advice(&it)));
            (waves[task], follows[task]) = (wave, before);
        }
        schedule.waves.resize(waves.iter().max().map_or(0, |last| last + 1), Vec::new());
        let mut judge = Judge::new(confinement);
        for (task, wave) in self.tasks.iter().zip(waves) {
            schedule.waves[wave].push(task.id.clone());
            task.workspace_claims
                .iter()
                .try_for_each(|it| judge.add(&task.id, it, &mut schedule))?;
        }
        Ok(schedule)
    }

    /// What each task reads, and what each writes.
    fn areas(&self, root: &Path) -> Result<[Vec<Area>; 2], TaskError> {
        let (mut areas, mut count) = ([Vec::new(), Vec::new()], 0);
        for claim in self.tasks.iter().flat_map(|task| &task.workspace_claims) {
            count += claim.spelt_out()?.len();
            if count > PATTERNS_MAX {
                return Err(TaskError::TooLarge);
            }
        }
        for task in &self.tasks {
            for (list, access) in areas.iter_mut().zip([Access::Read, Access::Write]) {
                list.push(Area::new(claims::patterns(&task.workspace_claims, access, root)?));
            }
        }
        Ok(areas)
    }

    fn advice(&self, Overlap { tasks: [first, second], path }: &Overlap) -> String {
        let is_bare = |task: &&Planned| {
            task.workspace_claims.is_empty() && [first, second].contains(&&task.id)
        };
        match self.tasks.iter().find(is_bare) {
            Some(Planned { id, .. }) => {
                format!("{second} waits for {first}, because {id} has no claims: give it some")
            }
            None => format!(
                "{second} waits for {first}, because both may write {path}: narrow their claims, \
                 give that to one of them, or make one depend on the other"
            ),
        }
    }

    /// The dependencies of each task, by index.
    fn needs(&self) -> Result<Vec<Vec<usize>>, TaskError> {
        if self.tasks.len() > TASKS_MAX {
            return Err(TaskError::TooLarge);
        }
        let mut indices = FxHashMap::default();
        for (index, task) in self.tasks.iter().enumerate() {
            if indices.insert(&task.id, index).is_some() {
                return Err(TaskError::Repeated(task.id.clone()));
            }
        }
        let needs = |task: &Planned| {
            let unknown = |need: &TaskId| TaskError::UnknownNeed(task.id.clone(), need.clone());
            let index = |need| indices.get(need).copied().ok_or_else(|| unknown(need));
            task.depends_on.iter().map(index).collect()
        };
        self.tasks.iter().map(needs).collect()
    }

    /// The tasks, each after those that it needs.
    fn order(&self, needs: &[Vec<usize>]) -> Result<Vec<usize>, TaskError> {
        let (mut order, mut placed) = (Vec::new(), FxHashSet::default());
        for first in 0..needs.len() {
            let mut path = vec![first];
            while let Some(&task) = path.last() {
                let Some(&need) = needs[task].iter().find(|need| !placed.contains(*need)) else {
                    order.extend(path.pop().filter(|&task| placed.insert(task)));
                    continue;
                };
                if let Some(at) = path.iter().position(|&task| task == need) {
                    let cycle = path[at..].iter().chain([&need]);
                    let ids: Vec<_> = cycle.map(|&task| self.tasks[task].id.to_string()).collect();
                    return Err(TaskError::Cycle(ids));
                }
                path.push(need);
            }
        }
        Ok(order)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, wave) in self.waves.iter().enumerate() {
            write!(f, "wave {}:", index + 1)?;
            wave.iter().try_for_each(|id| write!(f, " {id}"))?;
            writeln!(f)?;
        }
        for Overlap { tasks: [a, b], path } in &self.conflicts {
            writeln!(f, "conflict: {a} and {b} may both write {path}")?;
        }
        for Overlap { tasks: [a, b], path } in &self.read_overlaps {
            writeln!(f, "overlap: {a} reads {path}, which {b} may write")?;
        }
        let unlisted = [("conflict", self.more_conflicts), ("overlap", self.more_read_overlaps)];
        for (word, more) in unlisted.into_iter().filter(|(_, more)| *more > 0) {
            writeln!(f, "{word}: and {more} more pairs of tasks")?;
        }
        for (word, list) in [("forbidden", &self.forbidden), ("restricted", &self.restricted)] {
            for Refused { task, claim, path, why, .. } in list {
                writeln!(
                    f,
                    "{word}: {task} claims {}, but {path} is refused: {why}",
                    quoted(claim)
                )?;
            }
        }
        self.suggestions.iter().try_for_each(|advice| writeln!(f, "suggestion: {advice}"))
    }
}
