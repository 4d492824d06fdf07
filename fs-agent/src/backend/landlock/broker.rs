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
use super::execs::Execs;
use super::fifos::Fifos;
use super::handover::Handovers;
use super::inotify::Instances;
use super::journal::Forwarding;
use super::kernel::Kernel;
use super::launcher::{Cue, News};
use super::layers::Layers;
use super::procfs::Procfs;
use super::start::{Start, Started};
use super::tracer::Tracer;
use super::unconnected::Unconnected;
use super::{NoRun, Run, pool};
use crate::confinement::Confinement;
use crate::launch::{FAILED, Relay};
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
    pub(super) unconnected: Unconnected,
    pub(super) inotify: Instances,
    pub(super) fifos: Fifos,
    pub(super) pool: pool::Pool,
    pub(super) handovers: Handovers,
    pub(super) execs: Execs,
    pub(super) tracer: &'static Tracer,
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

fn supervise(started: &Started, launcher: &UnixStream) -> u8 {
    let &Started { broker, command, relay, mut change } = started;
    let (mut command, mut launcher) = (Some(command), Some(launcher));
    let start = Instant::now();
    let (mut flushed, mut patience) = (start, change.map_or(SHORT_COMMAND, |_| Duration::ZERO));
    loop {
        let [_, _, has_message] = wait_for_work(relay, broker.tracer, launcher, Some(patience));
        if let Some(mut channel) = launcher.filter(|_| has_message) {
            let mut signal = [0; 4];
            if channel.read_exact(&mut signal).is_err() {
                // The launcher was killed, which is the one signal that it cannot pass on.
                (signal, launcher) = (libc::SIGKILL.to_ne_bytes(), None);
            }
            let _ = command.map(|command| sys::signal::send(command, i32::from_ne_bytes(signal)));
        }
        let lingers = reap(broker, |child, status| {
            change = Some(status).filter(|_| Some(child) == command).or(change);
        });
        broker.tracer.serve(|| Some(broker));
        if !lingers || flushed.elapsed() >= FLUSH_EVERY {
            broker.layers.flush();
            flushed = Instant::now();
        }
        let has_ended = change.is_some_and(|status| !libc::WIFSTOPPED(status));
        if has_ended {
            broker.layers.flush();
        }
        let step = if has_ended { Forwarding::Finish } else { Forwarding::Continue };
        let lingers = broker.layers.root().journal().forward(step) || lingers;
        if let Some(status) = change.take() {
            if has_ended {
                command = None;
                take_leave(broker, lingers);
            }
            launcher.inspect(|to| News { wait_status: status, lingers }.send(to));
        }
        if !lingers {
            return 0;
        }
        patience = SHORT_COMMAND.checked_sub(start.elapsed()).unwrap_or_else(|| {
            broker.layers.root().wards[0].confinement().outside();
            FLUSH_EVERY
        });
    }
}

/// Waits for a signal, a request to the tracer or a message from the launcher, and says which came.
pub(super) fn wait_for_work(
    relay: &Relay,
    tracer: &Tracer,
    launcher: Option<&UnixStream>,
    timeout: Option<Duration>,
) -> [bool; 3] {
    let watched = [relay.signals().as_fd(), tracer.as_fd()].into_iter();
    let watched = watched.chain(launcher.map(AsFd::as_fd));
    let mut ready: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let _ = poll(&mut ready, timeout.and_then(|it| Timespec::try_from(it).ok()).as_ref());
    let came = [0, 1, 2].map(|index| ready.get(index).is_some_and(|it| !it.revents().is_empty()));
    if came[0] {
        // Whatever it is, it only prompts a look at the children.
        let _ = relay.signals().next();
    }
    came
}

/// Gives `changed` each child that has stopped or ended, with its wait status. Returns whether any
/// child is left.
pub(super) fn reap(broker: &Arc<Broker>, mut changed: impl FnMut(Pid, i32)) -> bool {
    loop {
        match process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED | EVERY_CHILD) {
            Ok(Some((child, status))) => {
                if let Some(status) = broker.tracer.take(broker, child, status.as_raw()) {
                    changed(child, status);
                }
            }
            Ok(None) => return true,
            Err(error) => return error != Errno::CHILD,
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
