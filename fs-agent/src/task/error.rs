//! Why a task command could not be carried out.

use std::io;
use std::path::{Path, PathBuf};

use bstr::BString;

use super::plan::{BYTES_MAX, PATTERNS_MAX, TASKS_MAX};
use super::process::IDLE_MAX;
use super::store::LOCK_MINUTES;
use super::{Overlap, State, TaskId};
use crate::policy::{CompileError, PatternError};
use crate::text::{escaped, quoted};

/// Why a task command could not be carried out. No work is lost by any of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TaskError {
    /// The plan is not UTF-8, or reading it failed.
    #[error("cannot read the plan")]
    Unreadable(#[source] io::Error),
    /// The plan is not JSON of the right shape.
    #[error("the plan is malformed: {}", escaped(&.0.to_string()))]
    Malformed(serde_json::Error),
    /// A key of the plan, and the one that it resembles.
    #[error("the plan has the key {0:?}; did you mean {1:?}?")]
    Misspelt(String, &'static str),
    /// The plan is past the limits.
    #[error("a plan may have {TASKS_MAX} tasks, {PATTERNS_MAX} patterns and {} MiB", BYTES_MAX >> 20)]
    TooLarge,
    /// Two tasks have one name.
    #[error("the plan has two tasks named {0}")]
    Repeated(TaskId),
    /// A task, and a dependency of it that does not exist.
    #[error("{0} depends on {1}, which is not in the plan")]
    UnknownNeed(TaskId, TaskId),
    /// Each of these depends on the next.
    #[error("the dependencies form a cycle: {}", .0.join(" -> "))]
    Cycle(Vec<String>),
    /// A claim is not a pattern.
    #[error("the claim {0:?} {1}")]
    Claim(String, PatternError),
    /// Claims are too intricate to compare.
    #[error("cannot compare the claims")]
    Compile(#[from] CompileError),
    /// The task was never started.
    #[error("there is no task {0}; `fs-agent task list` shows those that were started")]
    Unknown(TaskId),
    /// The command does not apply to a task in this state.
    #[error("cannot {0} the task {1}, whose state is {2}")]
    State(&'static str, TaskId, State),
    /// A task, and a dependency of it that is not integrated.
    #[error("{0} depends on {1}, which is not integrated yet")]
    Waiting(TaskId, TaskId),
    /// The claims meet those of a task under way.
    #[error(
        "{} and {} may both write {}; wait for the first, narrow the claims, or start both on \
         purpose with --allow-overlap",
        .0.tasks[0], .0.tasks[1], .0.path
    )]
    Overlap(Box<Overlap>),
    /// The branch or the folder belongs to someone else.
    #[error("{} exists already; choose another id, or remove it", quoted(.0))]
    Taken(String),
    /// There is no branch to integrate into.
    #[error("{} is not a branch with a commit; name one with --target", quoted(.0))]
    NoTarget(String),
    /// The commit that was reviewed is no longer the one that waits.
    #[error("the commit that awaits review is {0}")]
    OtherCommit(String),
    /// No merge left this file in conflict.
    #[error("{} is not in conflict; name files from the worktree's root", quoted(.0))]
    NoConflict(BString),
    /// Moving the branch would overwrite these files.
    #[error(
        "uncommitted edits in {0:?} are in the way; commit or move them, then try again:{files}",
        files = super::record::listed(.1)
    )]
    InTheWay(PathBuf, Vec<BString>),
    /// Someone is in the middle of something there.
    #[error("{0:?} {1}; finish that first")]
    Busy(PathBuf, &'static str),
    /// Removing the task would lose work.
    #[error("the task {0} has work that is not integrated; integrate it, or drop it with --force")]
    Unintegrated(TaskId),
    /// The repository is of a kind that cannot be used safely.
    #[error("cannot use {0:?}: {1}")]
    Unsupported(PathBuf, &'static str),
    /// An object's contents are not those that its id stands for.
    #[error("the git object {0} has been tampered with; see `git fsck`")]
    Forged(String),
    /// There is no place for the state.
    #[error("tasks need a state folder outside the project; set HOME or XDG_STATE_HOME")]
    NoStateFolder,
    /// A file of the state is damaged, or from another version.
    #[error("cannot understand {0:?}")]
    Damaged(PathBuf, #[source] serde_json::Error),
    /// A task's record is damaged, so its claims and its checks are not known.
    #[error(
        "the record of the task {0} is damaged ({cause}); keep its commits with `git branch NAME \
         agent/{0}`, then run `fs-agent task remove {0} --force`",
        cause = escaped(&crate::launch::describe(&**.1))
    )]
    DamagedTask(TaskId, Box<TaskError>),
    /// The task's worktree has been removed.
    #[error("the worktree of the task {0} is gone; `fs-agent task start {0}` brings it back")]
    Gone(TaskId),
    /// Another command has held this lock for too long.
    #[error(
        "another task command has held {0:?} for {LOCK_MINUTES} minutes; end it or let it finish, \
         then repeat this one"
    )]
    Locked(PathBuf),
    /// A command of git's, and what it said.
    #[error("git {0} failed: {said}", said = escaped(.1.trim_ascii()))]
    Git(String, Vec<u8>),
    /// A command of git's that was ended, and the checkout that it was for.
    #[error("git {0} stood still for {IDLE_MAX} seconds; look for a FIFO in {1:?} or in `.git`")]
    Stalled(String, PathBuf),
    /// A file or a program could not be used.
    #[error("cannot use {0:?}")]
    Io(PathBuf, #[source] io::Error),
}

/// Names the file that an error is about.
pub(super) fn at(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> TaskError {
    move |error| TaskError::Io(path.as_ref().into(), error)
}
