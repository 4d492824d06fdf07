//! Holds a task's changes against the policy.

use bstr::BString;
use fs_common::rules::Operation;

use super::Reason;
use super::integrate::{Stop, rework};
use super::record::shown;
use super::repository::Repository;
use crate::confinement::{Confinement, WORKTREES};
use crate::layout::Place;

/// The files that differ between two commits, if the task may write them all.
pub(super) fn permit(
    repository: &Repository,
    confinement: &Confinement,
    from: &str,
    to: &str,
) -> Result<Vec<String>, Stop> {
    let changes = repository.main.changes(from, to)?;
    refuse(confinement, changes.iter().map(|change| (&change.path, change.redirects())))?;
    Ok(shown(changes.iter().map(|change| &change.path)))
}

/// Stops at the paths that a run could not write, or make a link where that is asked.
pub(super) fn refuse<'a>(
    confinement: &Confinement,
    paths: impl Iterator<Item = (&'a BString, bool)>,
) -> Result<(), Stop> {
    let why = |(path, is_link): (&'a BString, bool)| {
        let mut names = path.split(|&byte| byte == b'/');
        let is_odd =
            |name: &[u8]| matches!(name, b"" | b"." | b"..") || name.eq_ignore_ascii_case(b".git");
        if names.clone().next() == Some(WORKTREES.as_bytes()) || names.any(is_odd) {
            return Some((path, "it is a worktree or a repository of its own".into()));
        }
        let operation = if is_link { Operation::Symlink } else { Operation::Create };
        let decision = confinement.explain(operation, &Place::Workspace(path.clone()));
        (!decision.allowed).then(|| (path, decision.to_string()))
    };
    let refused: Vec<(&BString, String)> = paths.filter_map(why).collect();
    let Some((_, why)) = refused.first() else { return Ok(()) };
    let message = format!("it changes files that it may not write, the first because: {why}");
    Err(rework(Reason::Forbidden, message, shown(refused.iter().map(|(path, _)| *path))))
}
