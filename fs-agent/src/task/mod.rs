//! Keeps parallel tasks apart: claims, a worktree for each, and checked integration.
//!
//! Every step is written down before it is taken and can be taken twice, so a command that was
//! killed is finished by running it again. Commands on one task wait for each other.

#![forbid(unsafe_code)]

mod checkout;
mod claims;
mod commits;
mod error;
mod git;
mod integrate;
mod landing;
mod lifetime;
mod meetings;
mod merge;
mod objects;
mod permit;
mod placing;
mod plan;
mod process;
mod record;
mod refusals;
mod repository;
mod review;
mod store;
mod sync;

use std::path::{Path, PathBuf};

use serde::de::IgnoredAny;

use self::claims::Area;
pub use self::claims::{Access, Claim};
pub use self::error::TaskError;
pub use self::integrate::Tester;
pub use self::lifetime::Start;
pub use self::plan::{Overlap, Plan, Planned, Refused, Schedule};
pub use self::record::{Candidate, Gates, Reason, Rework, State, Task};
use self::repository::Repository;
pub use self::store::label;
use self::store::{Entry, Store};
use crate::client;
pub use crate::confinement::TaskId;
use crate::events::Event;
use crate::protocol::{self, Reported, Request};
use crate::review::Named;

/// The types of the events about tasks.
pub mod kind {
    /// A task took its claims.
    pub const CLAIMS_TAKEN: &str = "workspace.claims_taken";
    /// It gave them up.
    pub const CLAIMS_RELEASED: &str = "workspace.claims_released";
    /// Its claims meet another's.
    pub const CLAIMS_CONFLICT: &str = "workspace.claims_conflict";
    /// Its worktree was made.
    pub const WORKTREE_CREATED: &str = "workspace.worktree_created";
    /// Its worktree was removed.
    pub const WORKTREE_REMOVED: &str = "workspace.worktree_removed";
    /// It was merged with its target, in either direction.
    pub const MERGED: &str = "workspace.merged";
    /// It does not merge.
    pub const MERGE_CONFLICT: &str = "workspace.merge_conflict";
    /// Files that were in conflict were declared to be right as they are.
    pub const CONFLICT_RESOLVED: &str = "workspace.conflict_resolved";
    /// The test command passed.
    pub const TESTED: &str = "workspace.tested";
    /// A reviewer accepted its merge.
    pub const ACCEPTED: &str = "workspace.accepted";
    /// It was returned for another reason than a conflict.
    pub const REJECTED: &str = "workspace.rejected";
    /// The target was moved.
    pub const INTEGRATED: &str = "workspace.integrated";
}

/// The tasks of one project.
#[derive(Debug)]
pub struct Tasks {
    root: PathBuf,
    store: Store,
}

impl Tasks {
    /// The calling user's tasks in the project at `root`, an absolute path with no links in it.
    ///
    /// # Errors
    /// If the user has no state folder outside the project.
    pub fn of(root: &Path) -> Result<Self, TaskError> {
        Ok(Self { root: root.into(), store: Store::of(root)? })
    }

    /// Keeps `plan`, in place of any earlier one, for [`Self::planned`].
    ///
    /// # Errors
    /// If the state cannot be written.
    pub fn adopt(&self, plan: &Plan) -> Result<(), TaskError> {
        let _lock = self.store.lock("plan")?;
        self.store.save_plan(plan)
    }

    /// What the latest plan says about `id`: nothing, if it is not in there.
    ///
    /// # Errors
    /// If the state cannot be read.
    pub fn planned(&self, id: &TaskId) -> Result<Planned, TaskError> {
        let found = self.store.plan()?.tasks.into_iter().find(|task| task.id == *id);
        Ok(found.unwrap_or_else(|| Planned::bare(id)))
    }

    /// The tasks that have not been removed, and the overlaps among the claims that they hold.
    ///
    /// # Errors
    /// If the state cannot be read.
    pub fn list(&self) -> Result<(Vec<Task>, Vec<Overlap>), TaskError> {
        let tasks = self.store.all()?.into_iter().map(|entry| entry.task);
        let tasks: Vec<Task> = tasks.filter(|task| task.state != State::Removed).collect();
        let (held, mut overlaps) = (self.held(&tasks)?, Vec::new());
        for (count, (id, area)) in held.iter().enumerate() {
            overlaps.extend(overlaps_with(&held[..count], id, area)?);
        }
        Ok((tasks, overlaps))
    }

    /// An error for each task whose record cannot be read. The other methods pass over those, so
    /// their claims are not held.
    pub fn damaged(&self) -> Vec<TaskError> {
        self.store.records().into_iter().flatten().filter_map(Result::err).collect()
    }

    /// The events of one task or of all, oldest first.
    ///
    /// # Errors
    /// If there is no such task, or the state cannot be read.
    pub fn events(&self, id: Option<&TaskId>) -> Result<Vec<Event>, TaskError> {
        let entries = id.map_or_else(|| self.store.all(), |id| Ok(vec![self.store.get(id)?]))?;
        let mut events: Vec<Event> = entries.into_iter().flat_map(|entry| entry.events).collect();
        events.sort_by_key(Event::occurred_at);
        Ok(events)
    }

    /// What each open task may write.
    fn held<'a>(
        &self,
        tasks: impl IntoIterator<Item = &'a Task>,
    ) -> Result<Vec<(&'a TaskId, Area)>, TaskError> {
        let open = tasks.into_iter().filter(|task| task.state.is_open());
        open.map(|task| Ok((&task.id, self.written(&task.claims)?))).collect()
    }

    fn written(&self, claims: &[Claim]) -> Result<Area, TaskError> {
        Ok(Area::new(claims::patterns(claims, Access::Write, &self.root)?))
    }

    fn repository(&self) -> Result<Repository, TaskError> {
        Repository::open(&self.root, &self.store)
    }

    /// Does `work` while no other command has the task, and returns what has become of it.
    fn exclusively(
        &self,
        id: &TaskId,
        work: impl FnOnce() -> Result<(), TaskError>,
    ) -> Result<Task, TaskError> {
        let _lock = self.store.lock(&format!("tasks/{id}"))?;
        let outcome = work();
        let entry = self.store.get(id).map(|entry| self.deliver(entry));
        outcome.and(entry).map(|entry| entry.task)
    }

    /// Gives the daemon, if there is one, the events that it lacks. The rest wait for next time.
    fn deliver(&self, mut entry: Entry) -> Entry {
        let socket = protocol::events_socket(&protocol::socket());
        if socket.exists() {
            let mut send = |event: &&Event| {
                let report = Request::Report(Reported { events: vec![(*event).clone()] });
                client::ask_briefly::<IgnoredAny>(&socket, &report).is_ok()
            };
            entry.delivered +=
                entry.events.iter().skip(entry.delivered).take_while(&mut send).count();
            // The command has done its work. The daemon knows an event that is sent twice by its id.
            _ = self.store.save(&entry);
        }
        entry
    }
}

fn overlaps_with(
    held: &[(&TaskId, Area)],
    id: &TaskId,
    area: &Area,
) -> Result<Vec<Overlap>, TaskError> {
    let mut overlaps = Vec::new();
    for (other, theirs) in held {
        let tasks = || [(*other).clone(), id.clone()];
        overlaps.extend(theirs.shared(area)?.map(|it| Overlap { tasks: tasks(), path: Named(it) }));
    }
    Ok(overlaps)
}
