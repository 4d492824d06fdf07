//! Starting a task, and removing it.

use super::repository::{Repository, branch_of};
use super::store::Entry;
use super::{Gates, Planned, State, Task, TaskError, TaskId, Tasks, kind, overlaps_with};
use crate::confinement::{Confinement, WORKTREES, Worktree};
use crate::events::Event;

/// How a task starts.
#[derive(Clone, Debug, Default)]
pub struct Start {
    /// The branch that it is for, if not the one that is checked out.
    pub target: Option<String>,
    /// Whether it starts even if its claims meet those of a task under way.
    pub allows_overlap: bool,
    /// What its merge must pass.
    pub gates: Gates,
}

impl Tasks {
    /// Takes the task's claims, and makes its branch and worktree. An open task is left as it is,
    /// unless its worktree is gone.
    ///
    /// # Errors
    /// If a dependency is not integrated, the claims overlap, or the branch or folder is taken.
    pub fn start(
        &self,
        planned: &Planned,
        options: &Start,
        confinement: &Confinement,
    ) -> Result<Task, TaskError> {
        let id = &planned.id;
        self.exclusively(id, || {
            let repository = self.repository()?;
            let mut entry = match self.store.find(id)? {
                Some(entry) if entry.task.state == State::Starting => entry,
                Some(entry) if entry.task.state.is_open() => {
                    repository.ignore_worktrees()?;
                    if Worktree::of(id).path(&self.root).symlink_metadata().is_ok() {
                        return Ok(());
                    }
                    entry
                }
                Some(Entry { task, .. }) if task.state != State::Removed => {
                    return Err(TaskError::State("start", task.id, task.state));
                }
                earlier => self.claim(&repository, planned, options, confinement, earlier)?,
            };
            let (git, worktree, task) = (&repository.main, Worktree::of(id), entry.task.clone());
            if git.tip(&task.branch)?.is_none() {
                git.set(&task.branch, "", &task.base)?;
            }
            if !worktree.path(&self.root).exists() {
                if task.state == State::Starting {
                    repository.discard(&worktree)?;
                }
                repository.restore(id)?;
            }
            if task.state == State::Starting {
                entry.task.state = State::Active;
            }
            entry.note(kind::WORKTREE_CREATED, |event| {
                event
                    .with("path", task.worktree)
                    .with("branch", task.branch)
                    .with("base", task.base)
            });
            self.store.save(&entry)
        })
    }

    fn claim(
        &self,
        repository: &Repository,
        planned: &Planned,
        options: &Start,
        confinement: &Confinement,
        earlier: Option<Entry>,
    ) -> Result<Entry, TaskError> {
        let Planned { id, depends_on, workspace_claims: claims } = planned;
        let (git, others) = (&repository.main, self.store.all()?);
        let last_event = |id: &TaskId, kind| {
            let events = &others.iter().find(|other| other.task.id == *id)?.events;
            events.iter().rfind(|event| event.kind() == kind).map(|event| event.id().clone())
        };
        let is_done = |need: &TaskId| {
            others.iter().any(|other| other.task.id == *need && other.task.integrated.is_some())
        };
        if let Some(need) = depends_on.iter().find(|need| !is_done(need)) {
            return Err(TaskError::Waiting(id.clone(), need.clone()));
        }
        let Task { branch, worktree, .. } = bare(id);
        let place = repository.checkout(&Worktree::of(id));
        if git.tip(&branch)?.is_some() {
            return Err(TaskError::Taken(branch));
        } else if place.top.symlink_metadata().is_ok() {
            return Err(TaskError::Taken(worktree));
        } else if place.own.exists() {
            return Err(TaskError::Taken(format!(".git/worktrees/{id}")));
        }
        let target = options.target.clone().map_or_else(|| git.branch(), |it| Ok(Some(it)))?;
        let target = target.ok_or_else(|| TaskError::NoTarget("HEAD".into()))?;
        let task = Task {
            base: repository.target(&target, confinement)?,
            target,
            claims: claims.clone(),
            gates: options.gates.clone(),
            ..bare(id)
        };
        let (events, delivered) = earlier.map(|it| (it.events, it.delivered)).unwrap_or_default();
        let mut entry = Entry { events, delivered, ..Entry::new(task) };

        let held = self.held(others.iter().map(|other| &other.task))?;
        let mut overlaps = overlaps_with(&held, id, &self.written(claims)?)?;
        for overlap in &overlaps {
            let other = &overlap.tasks[0];
            entry.note(kind::CLAIMS_CONFLICT, |event| {
                let event = event.with("other_task", other.to_string());
                let event = event.with_name("path", &overlap.path.0);
                let event = event.with("started", options.allows_overlap);
                last_event(other, kind::CLAIMS_TAKEN).iter().fold(event, Event::caused_by)
            });
        }
        if !options.allows_overlap && !overlaps.is_empty() {
            // Only its events remain.
            entry.task.state = State::Removed;
            self.store.save(&entry)?;
            return Err(TaskError::Overlap(overlaps.swap_remove(0).into()));
        }
        entry.note(kind::CLAIMS_TAKEN, |event| {
            let causes = depends_on.iter().filter_map(|need| last_event(need, kind::INTEGRATED));
            let event = event.with("claims", serde_json::to_value(claims).ok());
            causes.fold(event, |event, cause| event.caused_by(&cause))
        });
        self.store.save(&entry).map(|()| entry)
    }

    /// Removes the task's worktree and branch, and releases its claims.
    ///
    /// # Errors
    /// If it has work that the target lacks, or its record is damaged, unless `force` is set.
    pub fn remove(&self, id: &TaskId, force: bool) -> Result<Task, TaskError> {
        self.exclusively(id, || {
            let mut entry = match self.settled(id) {
                Err(TaskError::DamagedTask(..)) if force => {
                    self.store.set_aside(id);
                    Entry::new(bare(id))
                }
                entry => entry?,
            };
            let repository = self.repository()?;
            if entry.task.state == State::Removed {
                return Ok(());
            }
            if entry.task.state != State::Removing {
                // A task may have spoilt its branch.
                let tip = repository.main.tip(&entry.task.branch);
                let tip = if force { tip.unwrap_or_default() } else { tip? };
                let place = repository.checkout(&Worktree::of(id));
                if !force
                    && (has_work(&repository, &entry.task, tip.as_deref())?
                        || (place.top.exists() && place.has_nested_files()?))
                {
                    return Err(TaskError::Unintegrated(id.clone()));
                }
                if entry.task.state.is_open() {
                    entry.note(kind::CLAIMS_RELEASED, |event| event);
                }
                entry.task.state = State::Removing;
                entry.note(kind::WORKTREE_REMOVED, |it| it.with("tip", tip).with("forced", force));
                self.store.save(&entry)?;
            }
            for is_trial in [true, false] {
                repository.discard(&Worktree { task: id.clone(), is_trial })?;
            }
            let branch = format!("refs/heads/{}", entry.task.branch);
            // Git does not remove a branch that it cannot read.
            _ = std::fs::remove_file(repository.main.own.join(&branch));
            repository.main.line(&["update-ref", "--no-deref", "-d", &branch])?;
            entry.task.state = State::Removed;
            self.store.save(&entry)
        })
    }
}

/// What follows from a task's name alone.
fn bare(id: &TaskId) -> Task {
    Task {
        id: id.clone(),
        state: State::Starting,
        branch: branch_of(id),
        worktree: format!("{WORKTREES}/{id}"),
        target: String::new(),
        base: String::new(),
        claims: Vec::new(),
        gates: Gates::default(),
        candidate: None,
        rework: None,
        integrated: None,
    }
}

/// Whether the branch, the worktree's `HEAD`, its index or its files hold what the target does not.
pub(super) fn has_work(
    repository: &Repository,
    task: &Task,
    tip: Option<&str>,
) -> Result<bool, TaskError> {
    let mut commits: Vec<String> = tip.into_iter().map(Into::into).collect();
    if repository.checkout(&Worktree::of(&task.id)).top.exists() {
        let git = repository.workplace(&task.id)?;
        let is_staged = git.ask(&["diff-index", "--cached", "--quiet", "HEAD", "--"])?.is_none();
        if is_staged || !git.edited()?.is_empty() {
            return Ok(true);
        }
        commits.push(git.line(&["rev-parse", "HEAD"])?);
    }
    let target = repository.main.tip(&task.target)?.unwrap_or_else(|| task.base.clone());
    for commit in commits.iter().filter(|&commit| *commit != task.base) {
        if !repository.main.holds(&target, commit)? {
            return Ok(true);
        }
    }
    Ok(false)
}
