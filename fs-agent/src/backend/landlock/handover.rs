//! Files that are on their way to a caller.
//!
//! A caller goes on as soon as it has its file, while the broker may still hold that open. It must
//! not then find its own lock taken, or the program that it has just written busy. So a call that
//! could tell waits until the broker has let go.

use std::sync::{Arc, Mutex};

use rustix::process::Pid;

use super::lock;
use crate::resolve::{Identity, Status};
use crate::sys::seccomp::Notice;

#[derive(Debug, Default)]
pub(super) struct Handovers(Mutex<Vec<Arc<Handover>>>);

#[derive(Debug)]
struct Handover {
    recipient: Pid,
    /// `None` unless it is a plain file or folder, whose being open affects no other.
    file: Option<Identity>,
    /// Held until the broker has let go.
    pending: Mutex<()>,
}

impl Handovers {
    /// Runs `give`, which hands the file with this `status` to `recipient` and then closes it.
    pub(super) fn during(&self, recipient: Pid, status: Option<Status>, give: impl FnOnce()) {
        let plain = status.filter(|it| it.file_type.is_file() || it.file_type.is_dir());
        let file = plain.map(|status| status.identity);
        let handover = Arc::new(Handover { recipient, file, pending: Mutex::default() });
        let _pending = lock(&handover.pending);
        lock(&self.0).push(Arc::clone(&handover));
        give();
        lock(&self.0).retain(|other| !Arc::ptr_eq(other, &handover));
    }

    /// Waits for those that could affect the call. For an open, that leaves [`Self::before_opening`].
    pub(super) fn before(&self, notice: &Notice) {
        match notice.number {
            libc::SYS_execve | libc::SYS_execveat => self.wait(|_| true),
            libc::SYS_openat => self.wait(|it| it.recipient == notice.thread && it.file.is_none()),
            _ => self.wait(|it| it.recipient == notice.thread),
        }
    }

    pub(super) fn before_opening(&self, file: Identity) {
        self.wait(|it| it.file == Some(file));
    }

    fn wait(&self, matters: impl Fn(&Handover) -> bool) {
        let pending: Vec<_> = lock(&self.0).iter().filter(|it| matters(it)).cloned().collect();
        for handover in pending {
            drop(lock(&handover.pending));
        }
    }
}
