//! The rules that keep closed packs closed.

use std::os::fd::BorrowedFd;

use bstr::ByteSlice;

use super::disk::Disk;
use super::records::MARK;
use crate::confinement::Terms;
use crate::layout::{Layout, Place};

pub(super) const WHY: &str = "git's copies of denied files";
/// A run that could write these could lead a later launch to other stores, or git to false blobs.
const POINTERS: [&str; 2] = ["alternates", "fs-agent"];

/// Closes every closed pack in the workspace, if the policy can hide a file at all. The rules hold
/// whether or not such a pack has been found: a run can hide a repository from the next launch, and
/// must not be able to write the record of a pack. `root` is the run's `/`, if it is a container's.
pub fn guard(terms: &mut Terms, layout: &Layout, root: Option<BorrowedFd>) {
    if terms.policy().deny().is_empty() && terms.policy().read().is_empty() {
        return;
    }
    close_packs(terms, &workspace(b""), "**/");
    if Disk::new(root).find(&layout.workspace().join(".git/objects")).is_ok_and(|it| it.is_some()) {
        for name in POINTERS {
            terms.guard_names(&workspace(b".git/objects/info"), name, WHY);
        }
    }
}

/// Whether `terms` close the closed packs in `folder` already.
pub(super) fn are_closed(terms: &Terms, folder: &Place) -> bool {
    matches!(folder, Place::Workspace(_))
        && terms.closes_names(&workspace(b""), &format!("**/*{MARK}.pack"))
}

/// Closes the closed packs at `depth` in `folder`, which is nothing or `**/`.
pub(super) fn close_packs(terms: &mut Terms, folder: &Place, depth: &str) {
    // Git opens every index, but a pack only for an object that is in it. An index holds nothing
    // but ids, so it stays readable, and a command that needs no closed blob is refused nothing.
    for extension in ["pack", "draft"] {
        terms.close_names(folder, &format!("{depth}*{MARK}.{extension}"), WHY);
    }
    for extension in ["pack", "idx", "keep"] {
        terms.guard_names(folder, &format!("{depth}*{MARK}.{extension}"), WHY);
    }
}

/// Lets the run read the closed packs in `folder` whose names start with `prefix`.
pub(super) fn reopen(terms: &mut Terms, folder: &Place, prefix: &str) {
    terms.spare_names(folder, &format!("{prefix}*{MARK}.pack"), &format!("*{MARK}.pack"));
}

fn workspace(path: &[u8]) -> Place {
    Place::Workspace(path.as_bstr().into())
}
