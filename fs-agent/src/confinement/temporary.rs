//! The temporary folder of a workspace. Its runs share it, and no other run can open it.

use std::ffi::OsString;

use bstr::BString;

use super::caches::{Folder, workspace_name};
use super::links::Links;
use super::{TermsError, User, paths};
use crate::layout::Layout;

/// Names the temporary folder of the run that this process is in. A child run shares it.
const INHERITED: &str = "FS_AGENT_TMPDIR";

#[derive(Clone, Debug)]
pub(super) struct Temporary {
    /// Holds the temporary folders of all this user's workspaces.
    pub parent: BString,
    pub folder: BString,
    /// Whether it is the folder of a run around this one, and so is ready.
    is_inherited: bool,
}

impl Temporary {
    /// The folder for `layout`'s workspace inside `base`, a path with no links in it.
    pub fn new(
        base: &[u8],
        user: &User,
        layout: &Layout,
        links: &mut Links<'_>,
    ) -> Result<Self, TermsError> {
        if let Some((parent, name)) = user.inherited_folder(INHERITED) {
            let parent = links.route(parent)?.end;
            return Ok(Self { folder: paths::join(&parent, name), parent, is_inherited: true });
        }
        // Not followed: anyone can put a link at this name.
        let parent = paths::join(base, format!("fs-agent-{}", rustix::process::geteuid().as_raw()));
        Ok(Self {
            folder: paths::join(&parent, workspace_name(layout)),
            parent,
            is_inherited: false,
        })
    }

    /// Makes the folder, and returns the variables that lead to it. If somebody else has taken its
    /// name, the run uses the shared folder, where its private files are still its own.
    pub fn prepare(&self) -> Vec<(OsString, OsString)> {
        let (parent, folder) = (paths::path(&self.parent), paths::path(&self.folder));
        let make = || Folder::own(parent)?.enter(folder.file_name().unwrap_or_default());
        let names: &[(&str, _)] = match parent.parent() {
            _ if self.is_inherited => &[],
            Some(shared) if make().is_err() => &[("TMPDIR", shared)],
            _ => &[("TMPDIR", folder), (INHERITED, folder)],
        };
        names.iter().map(|&(name, path)| (name.into(), path.into())).collect()
    }
}
