//! Finds the project that a folder belongs to.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::{Approval, WORKSPACE_POLICY, shown};
use crate::confinement::{User, WORKTREES};

/// The folders whose policies apply. All are absolute, with no link in them.
#[derive(Clone, Debug)]
pub(in crate::cli) struct Project {
    /// The folder whose policy governs, if it has one.
    pub folder: PathBuf,
    /// The same, or a task's worktree in it.
    pub workspace: PathBuf,
    /// A folder inside it whose own policy has never been approved. A run may have put it there.
    pub inner: Option<PathBuf>,
}

impl Project {
    pub fn at(folder: &Path) -> Self {
        Self { folder: folder.into(), workspace: folder.into(), inner: None }
    }

    /// The project whose workspace is exactly `workspace`.
    pub fn of(workspace: &Path, user: &User) -> Self {
        let around = Self::of_worktree(workspace, user);
        around.filter(|it| it.workspace == workspace).unwrap_or_else(|| Self::at(workspace))
    }

    /// The nearest project at or above `start`. If there is none, `start` is one with no policy.
    ///
    /// # Errors
    /// If its policy is new, and stands where it would open more than a project to the run.
    pub fn around(start: &Path, user: &User) -> Result<Self> {
        if let Some(project) = Self::of_worktree(start, user) {
            return Ok(project);
        }
        let mut nearest = None;
        for folder in start.ancestors() {
            if Approval::of(folder, user).exists() {
                return Ok(Self { inner: nearest.map(PathBuf::from), ..Self::at(folder) });
            }
            nearest = nearest.or_else(|| has_own_file(folder, start).then_some(folder));
        }
        let folder = nearest.unwrap_or(start);
        if folder != start && holds_more_than_a_project(folder, start, user) {
            bail!(
                "{} is new, and would make all of its folder the workspace; run `fs-agent policy \
                 approve --workspace {}` if you mean that, or add `--workspace .`",
                shown(&folder.join(WORKSPACE_POLICY)),
                shown(folder)
            );
        }
        Ok(Self::at(folder))
    }

    /// A task can change the policy file in its worktree, so the project's policy holds there.
    fn of_worktree(start: &Path, user: &User) -> Option<Self> {
        let (folder, worktree) = worktree_around(start)?;
        let has_policy = has_own_file(folder, start) || Approval::of(folder, user).exists();
        has_policy.then(|| Self { workspace: worktree.into(), ..Self::at(folder) })
    }

    /// The folder of the nearest policy, approved or not.
    pub fn nearest(&self) -> &Path {
        self.inner.as_ref().unwrap_or(&self.folder)
    }
}

/// The project and the root of its worktree, if `folder` is in one.
fn worktree_around(folder: &Path) -> Option<(&Path, &Path)> {
    let is_root = |path: &&Path| path.parent().is_some_and(|parent| parent.ends_with(WORKTREES));
    let root = folder.ancestors().filter(is_root).last()?;
    Some((root.parent()?.parent()?, root))
}

fn has_own_file(folder: &Path, start: &Path) -> bool {
    // Anyone can leave such a file in `/tmp`. Root often works in another user's project.
    let is_own = |file: Metadata| {
        folder == start
            || file.uid() == rustix::process::geteuid().as_raw()
            || start.metadata().is_ok_and(|start| start.uid() == file.uid())
    };
    folder.join(WORKSPACE_POLICY).symlink_metadata().is_ok_and(is_own)
}

/// Whether `folder` is a shared one such as `/tmp`, the home folder, or above the repository that
/// holds `start`.
fn holds_more_than_a_project(folder: &Path, start: &Path, user: &User) -> bool {
    let mut between = start.ancestors().take_while(|it| *it != folder);
    folder.metadata().is_ok_and(|it| it.mode() & libc::S_ISVTX != 0)
        || user.is_at_or_above_home(folder.as_os_str().as_encoded_bytes())
        || between.any(|it| it.join(".git").exists())
}
