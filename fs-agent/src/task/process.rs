//! Runs one step of git's to its end, unless it waits for ever.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Output};

use bstr::ByteSlice;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

/// For how many seconds on end git may sleep. A task can put a FIFO wherever git reads one of its
/// files, and all other tasks wait while git does.
pub(super) const IDLE_MAX: u32 = 5;

/// What a step has left.
pub(super) struct Ended {
    pub status: ExitStatus,
    pub stdout: File,
    pub stderr: Vec<u8>,
}

impl Ended {
    pub fn output(self) -> io::Result<Output> {
        Ok(Output { status: self.status, stdout: contents(self.stdout)?, stderr: self.stderr })
    }
}

/// A file in memory that holds `bytes`.
pub(super) fn holding(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("git", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes).map(|()| file)
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes).map(|_| bytes)
}

/// `None` if it had to be ended.
///
/// With its whole input at hand, no pipe, and a process group of its own, a step that has begun is
/// completed even if this process is killed, and leaves no lock of git's behind.
pub(super) fn run(mut git: Command, mut stdin: File) -> io::Result<Option<Ended>> {
    let (stdout, stderr) = (holding(b"")?, holding(b"")?);
    stdin.rewind()?;
    git.stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = git.process_group(0).spawn()?;
    let is_stalled = is_stalled(&child)?;
    if is_stalled {
        // On this signal it removes its locks.
        kill_process(Pid::from_child(&child), Signal::TERM)?;
    }
    let ended = Ended { status: child.wait()?, stdout, stderr: contents(stderr)? };
    Ok((!is_stalled).then_some(ended))
}

/// Waits until `child` ends or has been idle for too long.
fn is_stalled(child: &Child) -> io::Result<bool> {
    let process = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let (second, mut last, mut idle) = (Timespec { tv_sec: 1, tv_nsec: 0 }, None, 0);
    while idle < IDLE_MAX {
        let wait = || poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&second));
        if rustix::io::retry_on_intr(wait)? > 0 {
            return Ok(false);
        }
        let now = asleep(child.id());
        idle = if now.is_some() && now == last { idle + 1 } else { 1 };
        last = now;
    }
    Ok(true)
}

/// If the process sleeps, and not for a disk or a child: counters that move whenever it runs.
fn asleep(pid: u32) -> Option<Vec<u8>> {
    let read = |name: &str| fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default();
    let status = read("status");
    let sleeps =
        status.contains_str("State:\tS") && read(&format!("task/{pid}/children")).is_empty();
    let (_, switches) = status.split_once_str("voluntary_ctxt_switches").filter(|_| sleeps)?;
    Some([switches, &read("stat")].concat())
}
