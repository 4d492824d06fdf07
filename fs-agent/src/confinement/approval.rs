//! Names the records of a user's approvals, in the state folder that no run can write.

use std::path::{Path, PathBuf};

use super::{User, paths};
use crate::policy::Policy;

impl User {
    /// The file for the approved policy of `project`, an absolute path with no link in it.
    pub fn approval_file(&self, project: &Path) -> Option<PathBuf> {
        Some(self.state_folder()?.join("approved/v2").join(paths::digest(paths::bytes(project))))
    }

    /// The empty file by which an earlier release marked exactly these rules as approved there.
    pub fn v1_approval_file(&self, project: &Path, policy: &Policy) -> Option<PathBuf> {
        let key = [paths::bytes(project), b"\0", policy.canonical().as_bytes()].concat();
        Some(self.state_folder()?.join("approved/v1").join(paths::digest(&key)))
    }
}
