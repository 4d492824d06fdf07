//! Acting with a user's rights from a privileged process.

#![forbid(unsafe_code)]

use std::io;

use rustix::fs::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// Who someone is to the filesystem.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// Their id.
    pub uid: Uid,
    /// Their group.
    pub gid: Gid,
    /// Their other groups.
    pub groups: Vec<Gid>,
}

impl Credentials {
    /// Does `work` on a thread that has these rights. The thread keeps its real id, so the user
    /// cannot signal or trace it.
    ///
    /// # Errors
    /// Without `CAP_SETUID` and `CAP_SETGID`, or if no thread can be started.
    pub fn act<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let work = || {
            set_thread_groups(&self.groups)?;
            set_thread_res_gid(None, self.gid, None)?;
            set_thread_res_uid(None, self.uid, None)?;
            Ok(work())
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, work)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}
