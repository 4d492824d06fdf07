//! Brings a task's work into its target.

use std::io;
use std::process::ExitStatus;

use bstr::BString;
use rustc_hash::FxHashSet;

use super::error::at;
use super::lifetime::has_work;
use super::permit::{permit, refuse};
use super::record::shown;
use super::repository::Repository;
use super::store::Entry;
use super::sync::ensure_resolved;
use super::{Candidate, Gates, Reason, Rework, State, Task, TaskError, TaskId, Tasks, kind};
use crate::confinement::{Confinement, Worktree};

/// Runs a shell command, confined to a worktree.
pub type Tester<'a> = &'a dyn Fn(&str, &Worktree) -> io::Result<ExitStatus>;

/// Why an integration stops early.
pub(super) enum Stop {
    Rework(Rework),
    Failed(TaskError),
}

impl From<TaskError> for Stop {
    fn from(error: TaskError) -> Self {
        Self::Failed(error)
    }
}

pub(super) fn rework(reason: Reason, message: impl Into<String>, files: Vec<String>) -> Stop {
    Stop::Rework(Rework { reason, message: message.into(), files })
}

impl Tasks {
    /// Merges, checks and tests the task's work, then moves the target to that very commit, unless
    /// it awaits review. If the target moves meanwhile, all of that is done again.
    ///
    /// The task's state tells the outcome. `confinement` is the project's, with no task.
    ///
    /// # Errors
    /// If uncommitted edits are in the way, or git fails.
    pub fn integrate(
        &self,
        id: &TaskId,
        gates: &Gates,
        confinement: &Confinement,
        tester: Tester<'_>,
    ) -> Result<Task, TaskError> {
        self.exclusively(id, || {
            let mut entry = self.settled(id)?;
            if entry.task.state == State::Integrated {
                let repository = self.repository()?;
                let tip = repository.main.tip(&entry.task.branch)?;
                if !has_work(&repository, &entry.task, tip.as_deref())? {
                    return Ok(());
                }
                // It has gone on working since.
                let claims = serde_json::to_value(&entry.task.claims).ok();
                entry.note(kind::CLAIMS_TAKEN, |event| event.with("claims", claims));
                entry.task.state = State::Active;
            }
            entry.ensure_workable("integrate")?;
            let own = &mut entry.task.gates;
            *own = Gates {
                test: gates.test.clone().or(own.test.take()),
                review: own.review || gates.review,
            };
            self.store.save(&entry)?;
            let outcome = self.bring_in(&mut entry, confinement, tester);
            self.conclude(&mut entry, outcome)
        })
    }

    fn bring_in(
        &self,
        entry: &mut Entry,
        confinement: &Confinement,
        tester: Tester<'_>,
    ) -> Result<(), Stop> {
        let trial = Worktree { task: entry.task.id.clone(), is_trial: true };
        loop {
            let repository = self.repository()?;
            repository.discard(&trial)?;
            let mut candidate = self.merge(&repository, entry, confinement)?;
            let Gates { test, review } = entry.task.gates.clone();
            if let Some(test) = test.filter(|test| candidate.passed.as_ref() != Some(test)) {
                repository.add(&trial, &candidate.commit)?;
                // Other tasks go on meanwhile.
                drop(repository);
                let status = tester(&test, &trial).map_err(at("the test command"));
                self.repository()?.discard(&trial)?;
                let status = status?;
                if !status.success() {
                    let message = format!("`{test}` failed ({status})");
                    return Err(rework(Reason::TestFailed, message, candidate.files));
                }
                entry.note(kind::TESTED, |event| {
                    event.with("commit", &*candidate.commit).with("command", &*test)
                });
                candidate.passed = Some(test);
                entry.task.candidate = Some(candidate);
                self.store.save(entry)?;
            } else if review && !candidate.accepted {
                entry.task.state = State::Review;
                return Ok(());
            } else if self.land(&repository, entry, &candidate)? {
                return Ok(());
            }
        }
    }

    /// Merges the task into its target, in no checkout. The last merge stands, with all that it has
    /// passed, if neither side has moved.
    fn merge(
        &self,
        repository: &Repository,
        entry: &mut Entry,
        confinement: &Confinement,
    ) -> Result<Candidate, Stop> {
        let tip = self.collect(repository, entry, confinement)?;
        let (git, task) = (&repository.main, &entry.task);
        let onto = repository.target(&task.target, confinement)?;
        if let Some(known) = task.candidate.as_ref().filter(|it| it.tip == tip && it.onto == onto) {
            permit(repository, confinement, &onto, &known.commit)?;
            return Ok(known.clone());
        }
        let fork = fork(repository, task, &tip, &onto)?;
        ensure_resolved(git, entry, &tip)?;
        let (commit, also_changed) = if fork == onto {
            (tip.clone(), Vec::new())
        } else if fork == tip {
            (onto.clone(), Vec::new())
        } else {
            let (tree, conflicts) = git.merge([&onto, &tip], &onto)?;
            if let Some(files) = conflicts {
                let message = format!(
                    "it conflicts with {}; `fs-agent task sync {}` brings that into the worktree",
                    task.target, task.id
                );
                return Err(rework(Reason::Conflict, message, shown(&files)));
            }
            let changed = |to| git.changes(&fork, to).map(|all| all.into_iter().map(|it| it.path));
            let theirs: FxHashSet<BString> = changed(&onto)?.collect();
            let both: Vec<BString> = changed(&tip)?.filter(|it| theirs.contains(it)).collect();
            (git.commit(&tree, &[&onto, &tip], &format!("Merge task {}", task.id))?, shown(&both))
        };
        git.seal(&commit, &[&onto])?;
        let files = permit(repository, confinement, &onto, &commit)?;
        let candidate =
            Candidate { commit, onto, tip, files, also_changed, passed: None, accepted: false };
        entry.note(kind::MERGED, |event| {
            let event = event.with("commit", &*candidate.commit).with("onto", &*candidate.onto);
            let event = event.with("policy_version", confinement.version().to_string());
            event.with("also_changed", some_of(&candidate.also_changed))
        });
        let task = &mut entry.task;
        (task.state, task.rework, task.candidate) = (State::Active, None, Some(candidate.clone()));
        self.store.save(entry)?;
        Ok(candidate)
    }

    /// Commits what the task has left uncommitted, and returns the tip of its branch.
    pub(super) fn collect(
        &self,
        repository: &Repository,
        entry: &mut Entry,
        confinement: &Confinement,
    ) -> Result<String, Stop> {
        self.finish_sync(repository, entry)?;
        let Task { id, branch, .. } = &entry.task;
        let git = repository.workplace(id)?;
        git.ensure_idle()?;
        let tip = if git.branch()?.as_ref() == Some(branch) { git.tip(branch)? } else { None };
        let tip = tip.ok_or_else(|| TaskError::Busy(git.top.clone(), "is not on its branch"))?;
        let edited = git.edited()?;
        // Before they are stored, since the task could read them from there.
        refuse(confinement, edited.iter().map(|path| (path, false)))?;
        let commit = git.snapshot(&edited, Some(&tip), &format!("Work of task {id}"))?;
        if commit != tip {
            git.set(branch, &tip, &commit)?;
        }
        Ok(commit)
    }

    pub(super) fn conclude(
        &self,
        entry: &mut Entry,
        outcome: Result<(), Stop>,
    ) -> Result<(), TaskError> {
        match outcome {
            Ok(()) => {}
            Err(Stop::Rework(rework)) => entry.give_back(rework),
            Err(Stop::Failed(error)) => return Err(error),
        }
        self.store.save(entry)
    }
}

impl Entry {
    pub(super) fn ensure_workable(&self, verb: &'static str) -> Result<(), TaskError> {
        let Task { id, state, .. } = &self.task;
        let is_workable = state.is_open() && *state != State::Starting;
        if is_workable { Ok(()) } else { Err(TaskError::State(verb, id.clone(), *state)) }
    }

    /// Returns the task for rework. Its merge no longer counts.
    pub(super) fn give_back(&mut self, rework: Rework) {
        let is_conflict = rework.reason == Reason::Conflict;
        let commit = self.task.candidate.take().map(|candidate| candidate.commit);
        self.note(if is_conflict { kind::MERGE_CONFLICT } else { kind::REJECTED }, |event| {
            let event = event.with("reason", serde_json::to_value(rework.reason).ok());
            let event = event.with("message", &*rework.message).with("commit", commit);
            event.with("files", some_of(&rework.files))
        });
        (self.task.state, self.task.rework) = (State::Rework, Some(rework));
    }
}

/// As many files as an event should carry.
pub(super) fn some_of(files: &[String]) -> &[String] {
    &files[..files.len().min(50)]
}

/// The commit at which the task's branch and its target part.
pub(super) fn fork(
    repository: &Repository,
    task: &Task,
    tip: &str,
    onto: &str,
) -> Result<String, Stop> {
    let git = &repository.main;
    // A merge would bring back commits that were taken off the target.
    let is_stale = !git.holds(onto, &task.base)? && git.holds(tip, &task.base)?;
    git.ask(&["merge-base", tip, onto])?.filter(|_| !is_stale).ok_or_else(|| {
        let Task { branch, target, base, .. } = task;
        let message = format!(
            "{branch} and {target} no longer share the base {base:.12}; rebase the branch onto \
             {target}"
        );
        rework(Reason::Base, message, Vec::new())
    })
}
