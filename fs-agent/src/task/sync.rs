//! Brings the target into a task, and keeps track of the conflicts until the task settles them.
//!
//! Git has no markers for a binary file, a gitlink, or a file that one side removed. It keeps one
//! side, and would lose the other unnoticed if the task never looked.

use std::collections::BTreeMap;

use bstr::BString;
use rustc_hash::FxHashMap;

use super::git::Git;
use super::integrate::{Stop, fork, rework, some_of};
use super::record::shown;
use super::repository::Repository;
use super::store::{Conflict, Entry, Move};
use super::{Reason, Rework, State, Task, TaskError, TaskId, Tasks, kind};
use crate::confinement::Confinement;

impl Tasks {
    /// Commits the task's work, then merges the target into its branch and worktree. The task is
    /// returned until each file in conflict has no markers, and is changed or [kept](Self::resolve).
    ///
    /// # Errors
    /// If git fails.
    pub fn sync(&self, id: &TaskId, confinement: &Confinement) -> Result<Task, TaskError> {
        self.exclusively(id, || {
            let mut entry = self.settled(id)?;
            entry.ensure_workable("sync")?;
            let outcome = self.bring_up(&mut entry, confinement);
            self.conclude(&mut entry, outcome)
        })
    }

    /// Declares `files`, which were in conflict, to be right as they are in the worktree. They are
    /// named from its root, as they are or as [`Rework::files`] shows them.
    ///
    /// # Errors
    /// If one of them was not in conflict.
    pub fn resolve(&self, id: &TaskId, files: &[BString]) -> Result<Task, TaskError> {
        self.exclusively(id, || {
            let mut entry = self.store.get(id)?;
            entry.ensure_workable("resolve conflicts of")?;
            let mut kept = Vec::new();
            for file in files {
                let file = BString::from(file.strip_prefix(b"./").unwrap_or(file));
                let mut names = shown([&file]).into_iter().chain([file.to_string()]);
                let name = names.find(|name| entry.conflicts.contains_key(name));
                let name = name.ok_or(TaskError::NoConflict(file))?;
                if entry.conflicts.insert(name.clone(), Conflict::Seen) != Some(Conflict::Seen) {
                    kept.push(name);
                }
            }
            if let Some(rework) = &mut entry.task.rework {
                rework.files.retain(|file| !kept.contains(file));
            }
            if !kept.is_empty() {
                entry.note(kind::CONFLICT_RESOLVED, |event| event.with("files", some_of(&kept)));
            }
            self.store.save(&entry)
        })
    }

    fn bring_up(&self, entry: &mut Entry, confinement: &Confinement) -> Result<(), Stop> {
        let repository = self.repository()?;
        let tip = self.collect(&repository, entry, confinement)?;
        let (git, task) = (&repository.main, &entry.task);
        let onto = repository.target(&task.target, confinement)?;
        let fork = fork(&repository, task, &tip, &onto)?;
        if fork == onto {
            return Ok(());
        }
        let (tree, conflicts) = git.merge([&tip, &onto], &onto)?;
        let message = format!("Merge {} into task {}", task.target, task.id);
        let to =
            if fork == tip { onto.clone() } else { git.commit(&tree, &[&tip, &onto], &message)? };
        // What this merge does to a file that is still in conflict is not the task's doing.
        let mut files = untouched(git, &entry.conflicts, &tip)?;
        files.extend(shown(conflicts.iter().flatten()));
        files.sort_unstable();
        files.dedup();
        entry.conflicts.values_mut().for_each(|conflict| *conflict = Conflict::Seen);
        entry.note(kind::MERGED, |it| {
            it.with("commit", &*to).with("onto", &*tip).with("sync", true)
        });
        let task = &mut entry.task;
        (task.state, task.rework, task.candidate) = (State::Active, None, None);
        if conflicts.is_some() || !files.is_empty() {
            let held = entries(git, &to)?;
            let left = |file: &String| (file.clone(), Conflict::Left(held.get(file).cloned()));
            entry.conflicts.extend(files.iter().map(left));
            let message = "resolve these in the worktree".into();
            entry.give_back(Rework { reason: Reason::Conflict, message, files });
        }
        entry.syncing = Some(Move { from: tip, to });
        self.store.save(entry)?;
        Ok(self.finish_sync(&repository, entry)?)
    }

    pub(super) fn finish_sync(
        &self,
        repository: &Repository,
        entry: &mut Entry,
    ) -> Result<(), TaskError> {
        let Some(Move { from, to }) = entry.syncing.take() else { return Ok(()) };
        let git = repository.workplace(&entry.task.id)?;
        if git.tip(&entry.task.branch)?.as_ref() == Some(&from) {
            let moved =
                git.advance(&from, &to).and_then(|()| git.set(&entry.task.branch, &from, &to));
            // The record has the next command try again, whether or not this works.
            moved.inspect_err(|_| _ = git.retreat(&from, &to))?;
        }
        self.store.save(entry)
    }
}

/// Stops at the conflicts that the task's commit `tip` has not settled.
pub(super) fn ensure_resolved(git: &Git, entry: &Entry, tip: &str) -> Result<(), Stop> {
    if entry.conflicts.is_empty() {
        return Ok(());
    }
    let mut marked = shown(&git.marked(tip)?);
    marked.retain(|file| entry.conflicts.contains_key(file));
    if !marked.is_empty() {
        return Err(rework(Reason::Conflict, "conflict markers remain", marked));
    }
    let files = untouched(git, &entry.conflicts, tip)?;
    let message = format!(
        "both sides changed these, and the worktree has only one side's; change them, or keep them \
         with `fs-agent task resolve {} FILE...`",
        entry.task.id
    );
    if files.is_empty() { Ok(()) } else { Err(rework(Reason::Conflict, message, files)) }
}

/// The files that `commit` still has as their conflict left them.
fn untouched(
    git: &Git,
    conflicts: &BTreeMap<String, Conflict>,
    commit: &str,
) -> Result<Vec<String>, TaskError> {
    if conflicts.is_empty() {
        return Ok(Vec::new());
    }
    let held = entries(git, commit)?;
    let is_left = |file: &&String| conflicts[*file] == Conflict::Left(held.get(*file).cloned());
    Ok(conflicts.keys().filter(is_left).cloned().collect())
}

fn entries(git: &Git, commit: &str) -> Result<FxHashMap<String, String>, TaskError> {
    let (paths, entries): (Vec<_>, Vec<_>) = git.files(commit)?.into_iter().unzip();
    Ok(shown(&paths).into_iter().zip(entries).collect())
}
