//! The broker process: it starts the command, and lives until the run's last process has ended.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{self, Pid, WaitOptions};

use super::bound::Sockets;
use super::handover::Handovers;
use super::journal::Forwarding;
use super::kernel::Kernel;
use super::launcher::{Cue, News};
use super::layers::Layers;
use super::procfs::Procfs;
use super::start::{Start, Started};
use super::{NoRun, Run, pool};
use crate::confinement::Confinement;
use crate::launch::FAILED;
use crate::resolve::Resolver;
use crate::sys;
use crate::sys::seccomp::Listener;

/// How long an event may wait for repeats before it is written.
const FLUSH_EVERY: Duration = Duration::from_millis(250);
/// A command that ends sooner is judged without compiling the rules for outside the workspace.
const SHORT_COMMAND: Duration = Duration::from_millis(5);
/// `__WALL`: also children that signal nothing when they end.
const EVERY_CHILD: WaitOptions = WaitOptions::from_bits_retain(libc::__WALL.cast_unsigned());

/// What the broker's threads share.
#[derive(Debug)]
pub(super) struct Broker {
    pub(super) id: Pid,
    pub(super) kernel: Kernel,
    pub(super) listener: Listener,
    pub(super) procfs: Procfs,
    pub(super) resolver: Resolver,
    pub(super) layers: Layers,
    pub(super) sockets: Sockets,
    pub(super) pool: pool::Pool,
    pub(super) handovers: Handovers,
    pub(super) has_seen_chroot: AtomicBool,
}

/// The rest of the process's life. It says why if it fails, unless `prepare` has.
pub(super) fn main(
    known: Option<Arc<Confinement>>,
    prepare: impl FnOnce(Option<&Start>) -> Result<Run, NoRun>,
    launcher: &UnixStream,
) -> u8 {
    let start = Start::begin(known);
    let run = match prepare(start.as_ref().ok()) {
        Ok(run) => run,
        Err(why) => {
            _ = start.inspect(Start::cancel);
            if why == NoRun::Declined {
                _ = Cue::Declined.send(launcher);
            }
            return FAILED;
        }
    };
    let launch = run.launch.clone();
    match start.and_then(|start| start.finish(run, launcher)) {
        Ok(started) => supervise(&started, launcher),
        Err(error) => launch.fail(&error),
    }
}

fn supervise(&Started { broker, command, relay }: &Started, launcher: &UnixStream) -> u8 {
    let (mut command, mut launcher) = (Some(command), Some(launcher));
    let (mut flushed, mut patience) = (Instant::now(), SHORT_COMMAND);
    loop {
        let watched = [Some(relay.signals().as_fd()), launcher.map(AsFd::as_fd)];
        let watched = watched.into_iter().flatten();
        let mut ready: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut ready, Timespec::try_from(patience).ok().as_ref());
        let is_ready = |index: usize| ready.get(index).is_some_and(|it| !it.revents().is_empty());
        if is_ready(0) {
            // Whatever it is, it only prompts the look at the children below.
            let _ = relay.signals().next();
        }
        if let Some(mut channel) = launcher.filter(|_| is_ready(1)) {
            let mut signal = [0; 4];
            if channel.read_exact(&mut signal).is_err() {
                // The launcher was killed, which is the one signal that it cannot pass on.
                (signal, launcher) = (libc::SIGKILL.to_ne_bytes(), None);
            }
            let _ = command.map(|command| sys::signal::send(command, i32::from_ne_bytes(signal)));
        }
        let (change, lingers) = reap(command);
        if !lingers || flushed.elapsed() >= FLUSH_EVERY {
            broker.layers.flush();
            flushed = Instant::now();
        }
        let has_ended = change.is_some_and(|status| !status.stopped());
        if has_ended {
            broker.layers.flush();
        }
        let step = if has_ended { Forwarding::Finish } else { Forwarding::Continue };
        let lingers = broker.layers.root().journal().forward(step) || lingers;
        if let Some(status) = change {
            if !status.stopped() {
                command = None;
                take_leave(broker, lingers);
            }
            launcher.inspect(|to| News { wait_status: status.as_raw(), lingers }.send(to));
        }
        if !lingers {
            return 0;
        }
        broker.layers.root().wards[0].confinement().outside();
        patience = FLUSH_EVERY;
    }
}

/// Collects every child that has ended. Returns the command's latest change, and whether any child
/// is left.
fn reap(command: Option<Pid>) -> (Option<process::WaitStatus>, bool) {
    let mut change = None;
    loop {
        match process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | EVERY_CHILD) {
            Ok(Some((child, status))) if Some(child) == command => change = Some(status),
            Ok(Some(_)) => {}
            Ok(None) => return (change, true),
            Err(error) => return (change, error != Errno::CHILD),
        }
    }
}

/// Lists the refusals so far. A broker that lingers must then not hold the caller's pipes open.
fn take_leave(broker: &Broker, lingers: bool) {
    broker.layers.root().journal().conclude();
    if !lingers {
        return;
    }
    let inherited = broker.procfs.descriptors(broker.id).unwrap_or_default();
    inherited.into_iter().for_each(sys::process::close_if_inherited);
    if let Ok(null) = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()) {
        let _ = rustix::stdio::dup2_stdin(&null);
        let _ = rustix::stdio::dup2_stdout(&null);
        let _ = rustix::stdio::dup2_stderr(&null);
    }
}
