//! Decides which stores a launch may change. A run can point a repository at any store on the
//! machine, and must not get the launcher to write where the run itself cannot.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use fs_common::automaton::Rights;

use super::closing::Job;
use super::repository::Store;
use crate::layout::Place;

impl Job<'_> {
    /// Whether `store` is in the workspace, is writable to the run anyway, or belongs to a
    /// repository of which the workspace is a checkout or a part of one.
    pub(super) fn may_change(&self, store: &Store) -> io::Result<bool> {
        let layout = self.confinement.layout();
        let is_own = |place: Place| {
            matches!(place, Place::Workspace(_))
                || self.confinement.rights(&place.join(b"pack/new")).contains(Rights::WRITE)
        };
        let mut around = layout.workspace().ancestors();
        Ok(layout.locate(store.path.as_os_str().as_bytes()).is_some_and(is_own)
            || around.any(|top| store.path.starts_with(top.join(".git")))
            || self.linked_from()?.is_some_and(|common| store.path.starts_with(common)))
    }

    /// The git folder that lists the workspace as one of its linked worktrees.
    fn linked_from(&self) -> io::Result<Option<PathBuf>> {
        let real = |path: &Path| {
            self.disk.find(path)?.map(|found| self.disk.real_path(&found)).transpose()
        };
        let Some(own) = real(&self.repository.own)? else { return Ok(None) };
        for home in own.ancestors() {
            if let Some(all) = home.parent().filter(|all| all.ends_with("worktrees"))
                && let Some(pointer) = self.disk.read(&home.join("gitdir"))?
                && let Some(top) = home.join(OsStr::from_bytes(pointer.trim_ascii())).parent()
                && real(top)?
                    .is_some_and(|it| self.confinement.layout().workspace().starts_with(it))
            {
                return Ok(all.parent().map(Path::to_path_buf));
            }
        }
        Ok(None)
    }
}
