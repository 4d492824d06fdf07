//! The run's inotify instances, where the broker cannot borrow one in order to add a watch.
//!
//! The broker makes each and keeps a copy. They all share one inode, so each is marked with a lock
//! on a byte of its own, which `fdinfo` shows for every descriptor of that instance.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashSet;
use rustix::fs::inotify::{self, CreateFlags};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::call::{Arg, Call};
use super::lock;
use super::procfs::{Procfs, field, parse};
use crate::sys;

#[derive(Debug, Default)]
pub(super) struct Instances {
    kept: Mutex<Vec<Instance>>,
    next_mark: AtomicI64,
}

#[derive(Debug)]
struct Instance {
    mark: i64,
    /// The call that asked for it.
    call: u64,
    file: Arc<OwnedFd>,
}

impl Instances {
    pub(super) fn make(&self, call: &Call, flags: CreateFlags) -> Result<OwnedFd> {
        self.close_unused(call)?;
        let file = inotify::init(flags | CreateFlags::CLOEXEC)?;
        let mark = self.next_mark.fetch_add(1, Ordering::Relaxed);
        sys::file::lock_byte(file.as_fd(), mark)?;
        let copy = Arc::new(rustix::io::fcntl_dupfd_cloexec(&file, 0)?);
        lock(&self.kept).push(Instance { mark, call: call.id, file: copy });
        Ok(file)
    }

    /// The broker's copy of one of the caller's descriptors.
    pub(super) fn get(&self, call: &Call, fd: Arg) -> Result<Arc<OwnedFd>> {
        call.hold(fd)?;
        let mark = mark_of(&call.broker.procfs, call.thread, fd.int());
        let kept = lock(&self.kept);
        let instance = kept.iter().find(|it| Some(it.mark) == mark);
        instance.map(|it| Arc::clone(&it.file)).ok_or(Errno::INVAL)
    }

    /// Closes those that the run has closed. They count against the user's limits until then.
    pub(super) fn close_unused(&self, call: &Call) -> Result<()> {
        let (broker, procfs) = (call.broker, &call.broker.procfs);
        let mut unused: FxHashSet<i64> = {
            let kept = lock(&self.kept);
            kept.iter()
                .filter(|it| !broker.listener.is_waiting(it.call))
                .map(|it| it.mark)
                .collect()
        };
        // A process can fork and end during one pass.
        for process in procfs.processes()?.chain(procfs.processes()?) {
            if unused.is_empty() {
                return Ok(());
            }
            if procfs.descends_from(process, broker.id) != Ok(true) {
                continue;
            }
            for fd in procfs.descriptors(process).unwrap_or_default() {
                let link = procfs.link(process, format_args!("fd/{fd}"));
                if link.is_ok_and(|link| link == b"anon_inode:inotify")
                    && let Some(mark) = mark_of(procfs, process, fd)
                {
                    unused.remove(&mark);
                }
            }
        }
        lock(&self.kept).retain(|it| !unused.contains(&it.mark));
        Ok(())
    }
}

fn mark_of(procfs: &Procfs, thread: Pid, fd: i32) -> Option<i64> {
    // The locks come before the watches, of which there may be many.
    let info = procfs.read_start(thread, &format!("fdinfo/{fd}"), 1).ok()?;
    parse(field(&info, "lock").ok()?.rsplit(|&byte| byte == b' ').next()?).ok()
}
