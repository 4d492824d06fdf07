//! Starts the command behind its wall, while another thread gets ready to answer its first call.

use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};
use std::thread;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit};

use super::bound::Sockets;
use super::broker::Broker;
use super::journal::{Journal, Sink};
use super::kernel::Kernel;
use super::launcher::Cue;
use super::layers::Layers;
use super::procfs::Procfs;
use super::wall::{self, Wall};
use super::{LandlockError, Run, at, filter, pool, table};
use crate::launch::{self, FAILED, Launch, Relay};
use crate::resolve::{Resolver, Ward};
use crate::sys;
use crate::sys::seccomp::Handover;

/// Leaves every signal blocked. If anything fails, the command dies with this process, and has not run.
pub(super) fn start(
    run: Run,
    kernel: Kernel,
    launcher: &UnixStream,
) -> Result<(Arc<Broker>, Pid, Relay), LandlockError> {
    let relay = Relay::new()?;
    // From here on the broker outlives the launcher, whose end it sees on the channel.
    process::set_parent_process_death_signal(None).map_err(at("leave the launcher"))?;
    Cue::send(launcher).map_err(at("reach the launcher"))?;
    let (launch, confinement) = (run.launch.clone(), Arc::clone(&run.confinement));
    launch::drop_privileges()?;
    // Orphans must stay descendants, or Yama would hide their memory.
    process::set_child_subreaper(Some(process::getpid())).map_err(at("adopt orphans"))?;
    wall::around_broker(kernel, &confinement)?.raise()?;
    let handover = Arc::new(Handover::new().map_err(at("make a pipe"))?);
    let ((made, resolver), (ready, broker)) = (mpsc::sync_channel(1), mpsc::sync_channel(1));
    let (theirs, failing) = (Arc::clone(&handover), launch.clone());
    let answer = move || match prepare(run, kernel, &resolver, &theirs) {
        Ok(broker) => {
            _ = ready.send(Arc::clone(&broker));
            pool::work(&broker);
            wait_for_end()
        }
        Err(error) => failing.fail(&error),
    };
    // This thread is about to wait for the command, so that one must end the process if it fails.
    thread::Builder::new().spawn(|| sys::process::finish(answer)).map_err(at("start a thread"))?;

    // This evens out the two threads' work.
    let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let resolver = root.and_then(|root| Resolver::new(root, confinement.layout()));
    _ = made.send(resolver.map_err(at("set up the broker"))?);
    let wall = wall::around_run(kernel, &confinement)?;
    Cue::receive(launcher).map_err(at("reach the launcher"))?;
    let command = spawn(&launch, wall, kernel, &relay, &handover)?;
    // Not sooner, since the command shared this memory. Landlock keeps the run out of it meanwhile.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable).map_err(at("hide the broker"))?;
    let broker = broker.recv().map_err(|_| at("set up the broker")(Errno::IO))?;
    Ok((broker, command, relay))
}

/// Returns once the command runs, or has ended because it cannot be run.
fn spawn(
    launch: &Launch,
    wall: Wall,
    kernel: Kernel,
    relay: &Relay,
    handover: &Handover,
) -> Result<Pid, LandlockError> {
    let mut wall = Some(wall);
    let (filter, program) = (filter::compile(table::rules(kernel)), launch.program()?);
    let (parent, mut confined, mut missed) = (process::getpid(), None, None);
    let command = sys::process::vfork(|| {
        // First of all: it shares the listener, so a dead broker's calls would wait for ever.
        if !launch::tie_to(parent) {
            return FAILED;
        }
        let install = |()| {
            handover.install(&filter).map_err(|error| match error {
                Errno::BUSY => LandlockError::ListenerTaken,
                error => at("install a seccomp filter")(error),
            })
        };
        confined = wall.take().map(|wall| wall.raise().and_then(install));
        if !matches!(confined, Some(Ok(()))) {
            return FAILED;
        }
        // Any brokered call waits for the broker, which looks at the child and must find it alive.
        _ = process::test_kill_process(process::getpid());
        launch.status_after(*missed.insert(program.take_over(relay)))
    });
    let command = command.map_err(at("start the command"))?;
    confined.ok_or_else(|| at("start the command")(Errno::INTR))??;
    if let Some(error) = missed {
        launch.missed(error);
    }
    Ok(command)
}

fn prepare(
    run: Run,
    kernel: Kernel,
    resolver: &mpsc::Receiver<Resolver>,
    handover: &Handover,
) -> Result<Arc<Broker>, LandlockError> {
    let Run { confinement, context, outlet, .. } = run;
    confinement.finish()?;
    let id = process::getpid();
    let procfs = Procfs::open().map_err(at("find this process in /proc"))?;
    // Without one, the other thread is saying why.
    let resolver = resolver.recv().unwrap_or_else(|_| wait_for_end());
    let build = || {
        let mut ward = Ward::new(&resolver, Arc::clone(&confinement))?;
        procfs.inherit_streams(id, &mut ward)?;
        let journal = Journal::new(context, confinement, Sink::Launcher(Box::new(outlet)), None);
        let (layers, sockets) = (Layers::new(id, ward, journal)?, Sockets::new()?);
        let handed = handover.receive()?;
        withdraw()?;
        Ok::<_, Errno>((layers, sockets, handed))
    };
    let (layers, sockets, (listener, command)) = build().map_err(at("set up the broker"))?;
    // Its memory is still this process's. The same right guards this file.
    if let Err(error @ (Errno::PERM | Errno::ACCESS)) =
        procfs.read(command, format_args!("personality"))
    {
        return Err(LandlockError::Unreadable(error.into()));
    }
    Ok(Arc::new(Broker {
        id,
        kernel,
        listener,
        procfs,
        resolver,
        layers,
        sockets,
        pool: pool::Pool::new(),
        has_seen_chroot: AtomicBool::new(false),
    }))
}

fn wait_for_end() -> ! {
    loop {
        thread::park();
    }
}

/// Changes what the command must not inherit, before any of its calls is answered.
fn withdraw() -> Result<(), Errno> {
    // Stopping or killing the job must not take the broker from processes that have left the job.
    process::setpgid(None, None)?;
    process::chdir("/")?;
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    // It fails only for an unlimited maximum, and the limit then stays as it was.
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    Ok(())
}
