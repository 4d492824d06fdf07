//! Git keeps copies: `git show HEAD:secrets/key` reads a file that the policy denies. This finds
//! those copies and closes them to the run, or stops its launch.
//!
//! Git is never run. A repository is taken to be hostile: its pointers are followed only inside the
//! run's root and with its user's rights, and the time and memory that it can cost are bounded.

#![forbid(unsafe_code)]

mod cache;
mod closing;
mod disk;
mod folder;
mod index;
mod launch;
mod listing;
mod moving;
mod objects;
mod pack;
mod placeholders;
mod progress;
mod reach;
mod records;
mod reftable;
mod reopening;
mod repository;
mod rules;
mod scan;
mod sieve;
mod survey;
mod table;
#[cfg(test)]
mod tests;
mod trees;
mod trust;
mod verdicts;
mod writer;

use std::fmt;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use bstr::BString;
use fs_common::automaton::Table;
use rustix::fs::{AtFlags, FileType, Gid, Uid};

pub use self::cache::Cache;
use self::disk::Disk;
pub use self::launch::{Closed, close, close_in_container, container_cache};
pub use self::placeholders::Placeholders;
pub use self::rules::guard;
use self::survey::{Survey, Surveyed};
use crate::confinement::Confinement;
use crate::credentials::Credentials;
use crate::events::{Context, Event, kind};
use crate::layout::Layout;
use crate::text::{escaped, quoted};

const LISTED_MAX: usize = 20;

/// Why a launch must stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum HistoryError {
    /// The run could read denied files through git.
    #[error(
        "git holds copies of files that the run may not read, and `git show` would print them:\n\
         {0}\
         do one of these:\n  \
         - untrack them with `git rm --cached` and commit; older copies are then closed to the run\n  \
         - deny .git too\n  \
         - protect them instead, if it is enough that the run cannot change them\n  \
         - accept it with --allow-git-history"
    )]
    Exposed(Exposure),
    /// A repository that the run can read is damaged, or past the limits.
    #[error(
        "cannot tell whether the git repository in {repository:?} holds denied files \
         (repair it, deny its .git, or accept that with --allow-git-history)"
    )]
    Unreadable {
        /// The top of its working tree.
        repository: PathBuf,
        /// What is wrong with it.
        source: io::Error,
    },
    /// The copies of denied files in a repository cannot be found, or moved out of the run's reach.
    #[error(
        "cannot close the copies of denied files in the git repository in {repository:?}: {cause}\n\
         do one of these:\n  \
         - mend that, or launch once with this policy as a user who can write the repository\n  \
         - deny .git too\n  \
         - let the run read them with --allow-git-history"
    )]
    Unclosed {
        /// The top of its working tree.
        repository: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// This process cannot take on the rights of the run's user.
    #[error("cannot read the git repository as user {0}")]
    Identity(u32, #[source] io::Error),
}

impl HistoryError {
    fn is_refusal(&self) -> bool {
        matches!(self, Self::Unreadable { source: cause, .. } | Self::Unclosed { cause, .. }
            if cause.kind() == io::ErrorKind::PermissionDenied)
    }
}

impl Surveyed {
    /// Takes out the first reason to stop the launch.
    fn verdict(&mut self) -> Result<(), HistoryError> {
        if let Some((error, _)) = self.failures.drain(..).next() {
            return Err(error);
        }
        let paths: Vec<BString> = self.exposed.hidden.iter().cloned().map(BString::from).collect();
        let more = self.exposed.more;
        if paths.is_empty() { Ok(()) } else { Err(HistoryError::Exposed(Exposure { paths, more })) }
    }
}

/// The files that a run could read through git and not otherwise.
#[derive(Debug, PartialEq, Eq)]
pub struct Exposure {
    /// Up to 200 of them, sorted, relative to the workspace.
    pub paths: Vec<BString>,
    /// Whether there are others.
    pub more: bool,
}

impl fmt::Display for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for path in self.paths.iter().take(LISTED_MAX) {
            writeln!(f, "  {}", quoted(path))?;
        }
        match (self.paths.len().saturating_sub(LISTED_MAX), self.more) {
            (0, _) => Ok(()),
            (rest, false) => writeln!(f, "  and {rest} more"),
            (rest, true) => writeln!(f, "  and over {rest} more"),
        }
    }
}

/// How repositories are reached. The default is as this process, with no cache.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reader<'a> {
    /// The run's `/`, if it is a container's. No link or pointer leads out of it.
    pub root: Option<BorrowedFd<'a>>,
    /// The run's user, if it is not this process's. That needs `CAP_SETUID` and `CAP_SETGID`.
    pub user: Option<&'a Credentials>,
    /// Makes the check of an unchanged repository next to free.
    pub cache: Option<&'a Cache>,
}

impl Reader<'_> {
    /// Checks that no file which the run may not read is in the index or `HEAD` of a repository
    /// whose objects it may read. This blocks, for a few seconds at worst.
    ///
    /// # Errors
    /// If there is such a file, or a repository that might hold one cannot be read.
    pub fn check(self, confinement: &Confinement) -> Result<(), HistoryError> {
        self.survey(confinement, survey::read_only)?.verdict()
    }

    /// Does `work` with the rights of the run's user.
    fn survey(
        self,
        confinement: &Confinement,
        work: impl Fn(&Survey) -> Surveyed + Sync,
    ) -> Result<Surveyed, HistoryError> {
        // A task may not read the main checkout, but has the same files in its worktree.
        let unfenced = confinement.unfenced();
        let confinement = unfenced.as_ref().unwrap_or(confinement);
        let inside = confinement.inside();
        if reach::all_readable(inside, inside.beneath(inside.root())) {
            return Ok(Surveyed::default());
        }
        let (cache, is_same_user) = (self.cache, self.user.is_none());
        let work =
            || work(&Survey { disk: Disk::new(self.root), confinement, cache, is_same_user });
        let Some(user) = self.user else { return Ok(work()) };
        let act = |user: &Credentials| {
            user.act(work).map_err(|error| HistoryError::Identity(user.uid.as_raw(), error))
        };
        let found = act(user)?;
        // A container's user need not own the workspace, but does own a clone that they made there.
        let is_refused = found.failures.iter().any(|(error, _)| error.is_refusal());
        match is_refused.then(|| self.owner_of_git(confinement.layout())).flatten() {
            Some(owner) if owner.uid != user.uid => act(&owner),
            _ => Ok(found),
        }
    }

    /// The owner of the workspace's own `.git` folder. A link does not count, since anyone can make
    /// one that leads to the repository of somebody else.
    fn owner_of_git(self, layout: &Layout) -> Option<Credentials> {
        let workspace = Disk::new(self.root).find(layout.workspace()).ok()??;
        let stat = rustix::fs::statat(workspace, ".git", AtFlags::SYMLINK_NOFOLLOW).ok()?;
        FileType::from_raw_mode(stat.st_mode).is_dir().then(|| Credentials {
            uid: Uid::from_raw(stat.st_uid),
            gid: Gid::from_raw(stat.st_gid),
            groups: Vec::new(),
        })
    }

    /// [`Self::check`], except that with `accept` a failure becomes the event that records it.
    ///
    /// # Errors
    /// As for [`Self::check`], unless `accept` is set.
    pub fn admit(
        self,
        confinement: &Confinement,
        accept: bool,
        context: &Context,
    ) -> Result<Option<Event>, HistoryError> {
        let error = match self.check(confinement) {
            Ok(()) => return Ok(None),
            Err(error) if accept => error,
            Err(error) => return Err(error),
        };
        let event = Event::new(kind::GIT_HISTORY_ACCEPTED, context)
            .with("policy_version", confinement.version().to_string());
        Ok(Some(match error {
            HistoryError::Exposed(Exposure { paths, more }) => {
                let listed = paths.iter().take(LISTED_MAX).map(|path| escaped(path).to_string());
                event
                    .with("paths", listed.collect::<Vec<_>>())
                    .with("more", more || paths.len() > LISTED_MAX)
            }
            HistoryError::Unreadable { source, .. }
            | HistoryError::Unclosed { cause: source, .. }
            | HistoryError::Identity(_, source) => event.with("unchecked", source.to_string()),
        }))
    }
}

/// [`Reader::admit`] for a launcher, which keeps its cache where no run on the host can write.
///
/// # Errors
/// As for [`Reader::check`], unless `accept` is set.
pub fn admit(
    confinement: &Confinement,
    accept: bool,
    context: &Context,
) -> Result<Option<Event>, HistoryError> {
    let cache = launch::host_cache(confinement);
    Reader { cache: cache.as_ref(), ..Reader::default() }.admit(confinement, accept, context)
}

/// The workspace's tracked paths, sorted; none if it is not in a repository.
///
/// # Errors
/// If the repository cannot be read.
pub fn tracked_paths(layout: &Layout) -> Result<Vec<BString>, HistoryError> {
    survey::tracked(&Disk::new(None), layout.workspace())
}
