//! The parts of a [start](super::start) that are played inside the broker's Landlock domain.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit, WaitOptions};

use super::bound::Sockets;
use super::broker::Broker;
use super::execs::Execs;
use super::fifos::Fifos;
use super::handover::Handovers;
use super::inotify::Instances;
use super::journal::{Journal, Sink};
use super::kernel::Kernel;
use super::layers::Layers;
use super::procfs::Procfs;
use super::tracer::Tracer;
use super::unconnected::Unconnected;
use super::wall::{self, Wall};
use super::{LandlockError, Run, at, filter, lock, pool, table};
use crate::confinement::Confinement;
use crate::launch::{self, FAILED, Launch, Program, Relay};
use crate::resolve::{Resolver, Ward};
use crate::sys;
use crate::sys::seccomp::{Courier, Listener};

/// What the threads and the forked command wait for. `None` says that there is no run after all.
pub(super) struct Stage {
    courier: Courier,
    pub(super) tracer: Tracer,
    confinement: OnceLock<Option<Arc<Confinement>>>,
    orders: OnceLock<Option<Orders>>,
    ready: OnceLock<Option<(Wall, Arc<Broker>)>>,
    /// Why the server is not ready.
    failure: Mutex<Option<LandlockError>>,
}

/// What the forked command is to become.
pub(super) struct Orders {
    pub(super) launch: Launch,
    pub(super) program: Program,
    pub(super) relay: Relay,
    /// For a task, the current folder, which was entered after the fork.
    pub(super) folder: Option<OwnedFd>,
}

/// As much of a broker as can be made from the confinement alone.
struct Parts {
    procfs: Procfs,
    listener: Listener,
    resolver: Resolver,
    ward: Ward,
    wall: Wall,
}

impl Stage {
    /// It lasts as long as the process.
    pub(super) fn new(known: Option<Arc<Confinement>>) -> Result<&'static Self, LandlockError> {
        Ok(Box::leak(Box::new(Self {
            courier: Courier::new().map_err(at("make a pipe"))?,
            tracer: Tracer::new().map_err(at("set up the tracer"))?,
            confinement: known.map_or_else(OnceLock::new, |known| Some(known).into()),
            orders: OnceLock::new(),
            ready: OnceLock::new(),
            failure: Mutex::default(),
        })))
    }

    /// Returns the one that was shown first.
    pub(super) fn show(&self, it: Option<&Arc<Confinement>>) -> Option<&Arc<Confinement>> {
        self.confinement.get_or_init(|| it.cloned()).as_ref()
    }

    pub(super) fn order(&self, orders: Option<Orders>) -> Option<&Orders> {
        self.orders.get_or_init(|| orders).as_ref()
    }

    pub(super) fn broker(&self) -> Result<&Arc<Broker>, LandlockError> {
        given(&self.ready).map(|(_, broker)| broker)
    }

    pub(super) fn broker_if_ready(&self) -> Option<&Arc<Broker>> {
        self.ready.get()?.as_ref().map(|(_, broker)| broker)
    }

    /// The parent thread's part. The command is tied to this thread, which must therefore never end.
    pub(super) fn fork(&'static self, runs: Receiver<Run>) -> Result<Pid, LandlockError> {
        let kernel = Kernel::probe()?;
        launch::drop_privileges()?;
        if kernel.guards_sockets() || self.confinement.get().is_some() {
            wall::around_broker(kernel, given(&self.confinement)?)?.raise()?;
        } else {
            wall::around_host_broker(kernel)?.raise()?;
        }
        spawn(move || self.serve(kernel, &runs))?;
        let filter = filter::compile(table::rules(kernel));
        let (parent, mut outcome, mut missed) = (process::getpid(), None, None);
        let command = sys::process::vfork(|| {
            // First of all: it shares the listener, so a dead broker's calls would wait for ever.
            if !launch::tie_to(parent) {
                return FAILED;
            }
            let Ok(orders) = outcome.insert(self.confine(&filter)) else { return FAILED };
            let error = orders.program.take_over(&orders.relay);
            orders.launch.status_after(*missed.insert(error))
        });
        let command = command.map_err(at("start the command"))?;
        let outcome = outcome.unwrap_or_else(|| Err(at("start the command")(Errno::INTR)));
        let orders = outcome.map_err(|error| {
            _ = process::waitpid(Some(command), WaitOptions::empty());
            lock(&self.failure).take().unwrap_or(error)
        })?;
        if let Some(error) = missed {
            orders.launch.missed(error);
        }
        // Not sooner, since the command shared this memory. Landlock keeps the run out meanwhile.
        let hidden = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        hidden.map(|()| command).map_err(at("hide the broker"))
    }

    /// The forked command's part, which allocates nothing.
    fn confine(&self, filter: &[libc::sock_filter]) -> Result<&Orders, LandlockError> {
        self.courier.install(filter).map_err(|error| match error {
            Errno::BUSY => LandlockError::ListenerTaken,
            error => at("install a seccomp filter")(error),
        })?;
        let orders = given(&self.orders)?;
        orders.folder.as_ref().map_or(Ok(()), process::fchdir).map_err(at("enter the worktree"))?;
        given(&self.ready)?.0.raise().map(|()| orders)
    }

    /// The server thread's part.
    fn serve(&'static self, kernel: Kernel, runs: &Receiver<Run>) -> ! {
        let ready = self.gather(kernel).and_then(|parts| {
            let run = runs.recv().map_err(|_| cancelled())?;
            assemble(kernel, parts, run, &self.tracer).map_err(at("set up the broker"))
        });
        let ready = ready.map_err(|error| *lock(&self.failure) = Some(error)).ok();
        if let Some((_, broker)) = self.ready.get_or_init(|| ready) {
            pool::work(broker);
        }
        wait_for_end()
    }

    fn gather(&self, kernel: Kernel) -> Result<Parts, LandlockError> {
        let failed = at::<Errno>("set up the broker");
        let procfs = Procfs::open().map_err(at("find this process in /proc"))?;
        let streams = procfs.streams(process::getpid()).map_err(&failed)?;
        let (listener, command) = self.courier.receive().map_err(&failed)?;
        // Its memory is still this process's. The same right guards this file.
        if let Err(error @ (Errno::PERM | Errno::ACCESS)) =
            procfs.read(command, format_args!("personality"))
        {
            return Err(LandlockError::Unreadable(error.into()));
        }
        let confinement = given(&self.confinement)?;
        if !confinement.is_plain_outside() {
            confinement.compile_outside()?;
        }
        let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let resolver = root.and_then(|root| Resolver::new(root, confinement.layout()));
        let resolver = resolver.map_err(&failed)?;
        let ward = Ward::new(&resolver, Arc::clone(confinement)).map_err(&failed)?;
        let (ward, wall) = (ward.inheriting(streams), wall::around_run(kernel, confinement)?);
        Ok(Parts { procfs, listener, resolver, ward, wall })
    }
}

fn given<T>(awaited: &OnceLock<Option<T>>) -> Result<&T, LandlockError> {
    awaited.wait().as_ref().ok_or_else(cancelled)
}

fn cancelled() -> LandlockError {
    at("start the command")(Errno::CANCELED)
}

fn assemble(
    kernel: Kernel,
    parts: Parts,
    run: Run,
    tracer: &'static Tracer,
) -> Result<(Wall, Arc<Broker>), Errno> {
    let Parts { procfs, listener, resolver, ward, wall } = parts;
    let (id, sink) = (process::getpid(), Sink::Launcher(Box::new(run.outlet)));
    withdraw()?;
    let broker = Broker {
        id,
        kernel,
        listener,
        procfs,
        resolver,
        layers: Layers::new(id, ward, Journal::new(run.context, run.confinement, sink, None))?,
        sockets: Sockets::new()?,
        unconnected: Unconnected::default(),
        inotify: Instances::default(),
        fifos: Fifos::default(),
        pool: pool::Pool::new(),
        handovers: Handovers::default(),
        execs: Execs::default(),
        tracer,
        has_seen_chroot: AtomicBool::new(false),
    };
    Ok((wall, Arc::new(broker)))
}

/// Changes what the command must not inherit, before any of its calls is answered.
fn withdraw() -> Result<(), Errno> {
    // Stopping or killing the job must not take the broker from processes that have left the job.
    process::setpgid(None, None)?;
    process::chdir("/")?;
    // Each caller's own limits apply instead.
    for resource in [Resource::Nofile, Resource::Fsize] {
        let maximum = process::getrlimit(resource).maximum;
        // It fails only for an unlimited number of files, and the limit then stays as it was.
        let _ = process::setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    Ok(())
}

/// Starts a thread that takes no signals, and ends the process if it returns or panics.
pub(super) fn spawn(work: impl FnOnce() -> u8 + Send + 'static) -> Result<(), LandlockError> {
    let work = || -> Infallible { sys::process::finish(work) };
    sys::signal::while_blocked(|| thread::Builder::new().spawn(work))
        .map(drop)
        .map_err(at("start a thread"))
}

pub(super) fn wait_for_end() -> ! {
    loop {
        thread::park();
    }
}
