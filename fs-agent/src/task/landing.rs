//! Moves the target, and its checkout, to a merge that has passed its checks.

use super::repository::Repository;
use super::store::Entry;
use super::{Candidate, State, TaskError, TaskId, Tasks, kind};

impl Tasks {
    /// Moves the target to `candidate`, unless someone else has moved it.
    pub(super) fn land(
        &self,
        repository: &Repository,
        entry: &mut Entry,
        candidate: &Candidate,
    ) -> Result<bool, TaskError> {
        let (git, target) = (&repository.main, entry.task.target.clone());
        let Candidate { commit, onto, .. } = candidate;
        if git.tip(&target)?.as_ref() != Some(onto) {
            return Ok(false);
        }
        entry.task.state = State::Accepted;
        self.store.save(entry)?;
        repository.ensure_not_checked_out(&target)?;
        git.ensure_idle()?;
        entry.is_landing = true;
        self.store.save(entry)?;
        // The files go first. The other way round, a commit after a crash would undo the work.
        let is_checked_out = git.branch()?.as_ref() == Some(&target);
        let moved = if is_checked_out { git.advance(onto, commit) } else { Ok(()) };
        if let Err(error) = moved.and_then(|()| git.set(&target, onto, commit)) {
            entry.is_landing = !matches!(error, TaskError::InTheWay(..));
            // If this fails too, the record still has the next command do it.
            _ = self.settle(repository, entry);
            return Err(error);
        }
        repository.note_sealed(&target, commit)?;
        entry.note_landed(candidate);
        self.store.save(entry).map(|()| true)
    }

    /// The task, with no landing under way. One that was cut short counts if the target has moved.
    /// Otherwise it is taken back, so that whatever comes next starts from the checks again.
    pub(super) fn settled(&self, id: &TaskId) -> Result<Entry, TaskError> {
        let mut entry = self.store.get(id)?;
        if entry.is_landing {
            self.settle(&self.repository()?, &mut entry)?;
        }
        Ok(entry)
    }

    fn settle(&self, repository: &Repository, entry: &mut Entry) -> Result<(), TaskError> {
        let Some(candidate) = entry.task.candidate.clone().filter(|_| entry.is_landing) else {
            return self.store.save(entry);
        };
        let Candidate { commit, onto, .. } = &candidate;
        let (git, target) = (&repository.main, &entry.task.target);
        match git.tip(target)? {
            Some(now) if git.holds(&now, commit)? => entry.note_landed(&candidate),
            Some(now) if now == *onto && git.branch()?.as_ref() == Some(target) => {
                git.retreat(onto, commit)?;
            }
            _ => {}
        }
        entry.is_landing = false;
        self.store.save(entry)
    }
}

impl Entry {
    fn note_landed(&mut self, Candidate { commit, onto, .. }: &Candidate) {
        let target = self.task.target.clone();
        self.note(kind::INTEGRATED, |event| {
            event.with("target", target).with("from", &**onto).with("commit", &**commit)
        });
        self.note(kind::CLAIMS_RELEASED, |event| event);
        (self.task.state, self.task.integrated) = (State::Integrated, Some(commit.clone()));
        self.is_landing = false;
        self.conflicts.clear();
    }
}
