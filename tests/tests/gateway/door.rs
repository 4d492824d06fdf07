//! The gateway as a subject of the conformance cases, however it is reached.

use std::fs::File;

use fs_agent::gateway::{Act, Check, Entry, Failed, Flag, Stop};
use fs_tests::{Errno, Event, Op, Outcome, Project, Run, Subject, Trial};
use serde_json::Value;

/// A way to reach the gateway of one run.
pub trait Door: Sized {
    /// The run is that of `task`, if there is one.
    fn for_task(project: &Project, policy: &Value, task: Option<&str>) -> Self;
    fn new(project: &Project, policy: &Value) -> Self {
        Self::for_task(project, policy, None)
    }
    fn check(&mut self, checks: Vec<Check>) -> Vec<Failed>;
    fn list(&mut self, path: &str) -> Result<Vec<Entry>, Stop>;
    fn open(&mut self, path: &[u8], flags: &[Flag]) -> Result<File, Stop>;
    /// Ends the run, and returns its refusals and changes.
    fn events(self) -> Vec<Event>;
}

/// An unconfined tool that opens files through the gateway, and asks it before all else.
pub struct Tool<D> {
    pub door: D,
    hands: Run,
}

pub fn trial<D: Door>(project: &Project, policy: &Value) -> Trial<Tool<D>> {
    trial_at(D::new(project, policy), project)
}

pub fn trial_at<D: Door>(door: D, project: &Project) -> Trial<Tool<D>> {
    Trial::new(Tool { door, hands: project.unconfined() }, project)
}

pub fn errno(stop: &Stop) -> Errno {
    Errno::from_raw_os_error(stop.errno)
}

impl<D: Door> Subject for Tool<D> {
    fn backend(&self) -> &'static str {
        "gateway"
    }

    fn attempt(&mut self, op: &Op) -> Outcome {
        let check = match op {
            Op::Open(path, libc::O_DIRECTORY) => Check::new(Act::List, path),
            Op::Open(path, flags) => {
                return self.door.open(path, &words(*flags)).map(|_| 0).map_err(|it| errno(&it));
            }
            Op::Execute(path) => Check::new(Act::Execute, path),
            Op::Watch(path) => Check::new(Act::Watch, path),
            Op::Truncate(path) => Check::new(Act::Truncate, path),
            Op::Utimes(path) => Check::new(Act::Utimes, path),
            Op::Mkfifo(path) | Op::Bind(path) => Check::new(Act::Mknod, path),
            Op::Unlink(path) => Check::new(Act::Unlink, path),
            Op::Chmod(path, _) => Check::new(Act::Chmod, path),
            Op::Chown(path) => Check::new(Act::Chown, path),
            Op::SetXattr(path) | Op::RemoveXattr(path) => Check::new(Act::Xattr, path),
            Op::Mkdir(path) => Check::new(Act::Mkdir, path),
            Op::Rmdir(path) => Check::new(Act::Rmdir, path),
            Op::Symlink(path, _) => Check::new(Act::Symlink, path),
            Op::Link(from, to) => Check::new(Act::Link, from).to(to),
            Op::Rename(from, to, libc::RENAME_EXCHANGE) => Check::new(Act::Exchange, from).to(to),
            Op::Rename(from, to, libc::RENAME_NOREPLACE) => {
                Check::new(Act::RenameNoreplace, from).to(to)
            }
            Op::Rename(from, to, _) => Check::new(Act::Rename, from).to(to),
            Op::Stat(_) | Op::Readlink(_) => return self.hands.attempt(op),
            Op::Connect(_) => panic!("the gateway does not judge sockets"),
        };
        match self.door.check(vec![check]).first() {
            Some(failed) => Err(errno(&failed.stop)),
            None => self.hands.attempt(op),
        }
    }

    fn events(self) -> Vec<Event> {
        self.hands.end();
        self.door.events()
    }
}

fn words(flags: i32) -> Vec<Flag> {
    let all = [
        (libc::O_WRONLY, Flag::Write),
        (libc::O_RDWR, Flag::Write),
        (libc::O_RDWR, Flag::Read),
        (libc::O_CREAT, Flag::Create),
        (libc::O_EXCL, Flag::Exclusive),
        (libc::O_TRUNC, Flag::Truncate),
        (libc::O_NOFOLLOW, Flag::Nofollow),
    ];
    all.into_iter().filter(|(bit, _)| flags & bit != 0).map(|(_, flag)| flag).collect()
}
