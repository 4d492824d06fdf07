//! A reviewer's verdict on a merge.

use super::{Reason, Rework, State, Task, TaskError, TaskId, Tasks, kind};

impl Tasks {
    /// Accepts the merge that awaits review, which [`Self::integrate`] then puts on the target.
    /// `reviewed` is the commit that was looked at, or the start of its id.
    ///
    /// # Errors
    /// If no merge awaits review, or another one does.
    pub fn accept(&self, id: &TaskId, reviewed: Option<&str>) -> Result<Task, TaskError> {
        self.exclusively(id, || {
            let mut entry = self.store.get(id)?;
            let state = entry.task.state;
            let is_ready = matches!(state, State::Review | State::Accepted | State::Integrated);
            let candidate = entry.task.candidate.as_mut().filter(|_| is_ready);
            let candidate =
                candidate.ok_or_else(|| TaskError::State("accept", id.clone(), state))?;
            let commit = candidate.commit.clone();
            if reviewed.is_some_and(|start| start.is_empty() || !commit.starts_with(start)) {
                return Err(TaskError::OtherCommit(commit));
            }
            if state == State::Review {
                (candidate.accepted, entry.task.state) = (true, State::Accepted);
                entry.note(kind::ACCEPTED, |event| event.with("commit", commit));
            }
            self.store.save(&entry)
        })
    }

    /// Returns the task for rework.
    ///
    /// # Errors
    /// If the task is not open.
    pub fn reject(&self, id: &TaskId, message: &str) -> Result<Task, TaskError> {
        self.exclusively(id, || {
            let mut entry = self.settled(id)?;
            entry.ensure_workable("reject")?;
            let is_this = |it: &Rework| it.reason == Reason::Rejected && it.message == message;
            if entry.task.rework.as_ref().is_some_and(is_this) {
                return Ok(());
            }
            let files = entry.task.candidate.iter().flat_map(|it| it.files.clone()).collect();
            entry.give_back(Rework { reason: Reason::Rejected, message: message.into(), files });
            // Or the same work could be integrated again, with nobody asked.
            entry.task.gates.review = true;
            self.store.save(&entry)
        })
    }
}
