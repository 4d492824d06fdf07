//! Finds the project that a folder belongs to.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow};
use bstr::ByteSlice;

use super::in_force::is_inside_a_run;
use super::{Approval, Consent, WORKSPACE_POLICY, shown};
use crate::confinement::{User, WORKTREES, resolve};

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
    /// If the user has not approved its policy, and it would open more than a project to the run.
    pub fn around(start: &Path, user: &User) -> Result<Self> {
        if let Some(project) = Self::of_worktree(start, user) {
            return Ok(project);
        }
        let mut nearest = None;
        for folder in start.ancestors() {
            let approval = Approval::of(folder, user);
            if approval.exists() {
                // A run is kept to the folder of an inner policy.
                let top = nearest.unwrap_or(folder);
                if holds_more_than_a_project(top, start, user)
                    && !is_in_checkout_of(top, start, user)
                    && !is_inside_a_run()?
                    && approval.read().is_ok_and(|it| it.consent() != Consent::Explicit)
                {
                    return Err(too_wide(top, "has not been approved by you"));
                }
                return Ok(Self { inner: nearest.map(PathBuf::from), ..Self::at(folder) });
            }
            nearest = nearest.or_else(|| has_own_file(folder, start).then_some(folder));
        }
        let folder = nearest.unwrap_or(start);
        if holds_more_than_a_project(folder, start, user) {
            return Err(too_wide(folder, "is new"));
        }
        Ok(Self::at(folder))
    }

    /// A task can change the policy file in its worktree, so the project's policy holds there.
    fn of_worktree(start: &Path, user: &User) -> Option<Self> {
        let (folder, worktree) = worktree_around(start)?;
        let has_policy = has_own_file(folder, start) || Approval::of(folder, user).exists();
        (has_policy && !is_plain_subfolder(folder, user))
            .then(|| Self { workspace: worktree.into(), ..Self::at(folder) })
    }

    /// The folder of the approved project whose own policy file `path` names, by any link.
    pub fn owner_of(path: &Path, user: &User) -> Option<PathBuf> {
        let route = resolve(path).ok();
        let names = route.iter().flat_map(|route| route.links.iter().chain([&route.end]));
        let mut names: Vec<PathBuf> =
            names.filter_map(|it| Some(it.to_path().ok()?.into())).collect();
        // The project's file may itself be a link to this one.
        if let Ok(real) = path.canonicalize() {
            let files = real.ancestors().skip(1).map(|folder| folder.join(WORKSPACE_POLICY));
            names.extend(files.filter(|file| file.canonicalize().is_ok_and(|it| it == real)));
        }
        let own = names.iter().filter(|name| name.ends_with(WORKSPACE_POLICY));
        let mut folders = own.filter_map(|name| Some(Self::of(name.parent()?, user).folder));
        folders.find(|folder| Approval::of(folder, user).exists())
    }

    /// The folder of the nearest policy, approved or not.
    pub fn nearest(&self) -> &Path {
        self.inner.as_ref().unwrap_or(&self.folder)
    }
}

/// Whether a folder above `folder` has an approved policy.
pub(super) fn is_inside_a_project(folder: &Path, user: &User) -> bool {
    folder.ancestors().skip(1).any(|above| Approval::of(above, user).exists())
}

/// Whether `folder` is only a part of a project, so that a run may have put any policy there.
pub(super) fn is_plain_subfolder(folder: &Path, user: &User) -> bool {
    !Approval::of(folder, user).exists() && is_inside_a_project(folder, user)
}

fn too_wide(folder: &Path, state: &str) -> Error {
    anyhow!(
        "{} {state}, and would make all of its folder the workspace; run `fs-agent policy approve \
         --workspace {}` if you mean that, or add `--workspace .`",
        shown(&folder.join(WORKSPACE_POLICY)),
        shown(folder)
    )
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
    folder != start
        && (is_shared_or_home(folder, user) || git_names(folder, start).any(|it| it.exists()))
}

/// Whether `folder` is a repository, with only submodules or linked worktrees on the way to `start`.
fn is_in_checkout_of(folder: &Path, start: &Path, user: &User) -> bool {
    folder.join(".git").exists()
        && !is_shared_or_home(folder, user)
        && !git_names(folder, start).any(|it| it.is_dir())
}

fn is_shared_or_home(folder: &Path, user: &User) -> bool {
    folder.metadata().is_ok_and(|it| it.mode() & libc::S_ISVTX != 0)
        || user.is_at_or_above_home(folder.as_os_str().as_encoded_bytes())
}

/// `.git` in `start`, and in each folder between it and `folder`.
fn git_names(folder: &Path, start: &Path) -> impl Iterator<Item = PathBuf> {
    start.ancestors().take_while(move |it| *it != folder).map(|it| it.join(".git"))
}
