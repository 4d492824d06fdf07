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
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit, WaitOptions};

use super::bound::Sockets;
use super::journal::{Journal, Sink};
use super::kernel::Kernel;
use super::launcher::News;
use super::layers::Layers;
use super::procfs::Procfs;
use super::{LandlockError, Run, at, filter, pool, table, wall};
use crate::confinement::Confinement;
use crate::launch::{self, FAILED, Relay};
use crate::resolve::{Resolver, Ward};
use crate::sys;
use crate::sys::seccomp::{Handover, Listener};

/// How long an event may wait for repeats before it is written.
const FLUSH_EVERY: Duration = Duration::from_millis(250);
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
    pub(super) has_seen_chroot: AtomicBool,
}

/// The whole life of the process. It has every signal blocked, and says why if it fails.
pub(super) fn main(run: Run, kernel: Kernel, relay: &Relay, launcher: &UnixStream) -> u8 {
    let launch = run.launch.clone();
    let (broker, command) = match start(run, kernel, relay) {
        Ok(Some(started)) => started,
        Ok(None) => return FAILED,
        Err(error) => return launch.fail(&error),
    };
    // The command is already waiting, so the thread that is already running answers it.
    std::thread::scope(|scope| {
        let supervisor = std::thread::Builder::new().spawn_scoped(scope, || {
            sys::process::finish(|| match pool::start_watch(&broker) {
                Ok(()) => supervise(&broker, command, relay, launcher),
                Err(error) => launch.fail(&at("start a thread")(error)),
            })
        });
        match supervisor {
            Ok(_) => pool::work(&broker),
            Err(error) => drop(launch.fail(&at("start a thread")(error))),
        }
    });
    FAILED
}

/// `None` if the command could not be confined, and has said why.
fn start(
    run: Run,
    kernel: Kernel,
    relay: &Relay,
) -> Result<Option<(Arc<Broker>, Pid)>, LandlockError> {
    let Run { launch, confinement, context, outlet } = run;
    let id = process::getpid();
    launch::drop_privileges()?;
    // Orphans must stay descendants, or Yama would hide their memory.
    process::set_child_subreaper(Some(id)).map_err(at("adopt orphans"))?;
    let procfs = Procfs::open().map_err(at("find this process in /proc"))?;
    wall::around_broker(kernel, &confinement)?.raise()?;
    let handover = Handover::new().map_err(at("make a pipe"))?;
    let command =
        sys::process::fork_sharing_descriptors(|| match confine(kernel, &confinement, &handover) {
            Ok(()) => launch.become_command(relay, id),
            Err(error) => {
                let status = launch.fail(&error);
                handover.give_up();
                status
            }
        });
    // If anything fails from here on, the command dies with the broker before it has run.
    let command = command.map_err(at("start the command"))?;

    let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let resolver = root.and_then(|root| Resolver::new(root, confinement.layout()));
    let ready = resolver.and_then(|resolver| {
        let mut ward = Ward::new(&resolver, Arc::clone(&confinement))?;
        procfs.inherit_streams(id, &mut ward)?;
        let journal = Journal::new(context, confinement, Sink::Launcher(Box::new(outlet)), None);
        withdraw()?;
        Ok((Layers::new(id, ward, journal)?, Sockets::new()?, resolver))
    });
    // Nothing that the child uses may be closed before this returns.
    let Some(listener) = handover.receive() else { return Ok(None) };
    let (layers, sockets, resolver) = ready.map_err(at("set up the broker"))?;
    if let Err(error @ (Errno::PERM | Errno::ACCESS)) = procfs.peek(command, 0, &mut [0]) {
        return Err(LandlockError::Unreadable(error.into()));
    }
    let broker = Broker {
        id,
        kernel,
        listener,
        procfs,
        resolver,
        layers,
        sockets,
        pool: pool::Pool::new(),
        has_seen_chroot: AtomicBool::new(false),
    };
    Ok(Some((Arc::new(broker), command)))
}

/// In the child, while the broker gets ready.
fn confine(
    kernel: Kernel,
    confinement: &Confinement,
    handover: &Handover,
) -> Result<(), LandlockError> {
    wall::around_run(kernel, confinement)?.raise()?;
    handover.install(&filter::compile(table::rules(kernel))).map_err(|error| match error {
        Errno::BUSY => LandlockError::ListenerTaken,
        error => at("install a seccomp filter")(error),
    })
}

/// Changes what the command must not inherit, before any of its calls is answered.
fn withdraw() -> Result<(), Errno> {
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Stopping or killing the job must not take the broker from processes that have left the job.
    process::setpgid(None, None)?;
    process::chdir("/")?;
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    // It fails only for an unlimited maximum, and the limit then stays as it was.
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    Ok(())
}

fn supervise(broker: &Broker, command: Pid, relay: &Relay, launcher: &UnixStream) -> u8 {
    let (mut command, mut launcher) = (Some(command), Some(launcher));
    let mut flushed = Instant::now();
    loop {
        let watched = [Some(relay.signals().as_fd()), launcher.map(AsFd::as_fd)];
        let watched = watched.into_iter().flatten();
        let mut ready: Vec<_> =
            watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let _ = poll(&mut ready, Timespec::try_from(FLUSH_EVERY).ok().as_ref());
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
    broker.layers.flush();
    broker.layers.root().journal().conclude();
    if !lingers {
        return;
    }
    let inherited = broker.procfs.descriptors(rustix::process::getpid()).unwrap_or_default();
    inherited.into_iter().for_each(sys::process::close_if_inherited);
    if let Ok(null) = rustix::fs::open("/dev/null", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()) {
        let _ = rustix::stdio::dup2_stdin(&null);
        let _ = rustix::stdio::dup2_stdout(&null);
        let _ = rustix::stdio::dup2_stderr(&null);
    }
}
