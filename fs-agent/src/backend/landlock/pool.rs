//! The threads that answer calls.
//!
//! Every thread that waits on the listener is woken by every call, so only one does while that is
//! enough. Another joins when calls queue up or when one takes long, and parks again afterwards.
//!
//! Two stay for a series of opens. A thread that hands over a file sleeps until the caller has
//! taken it, and the kernel may then wake it on another processor, too late for the next call.

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, Resource, getrlimit};

use super::broker::Broker;
use super::call::{Call, Outcome};
use super::lock;
use crate::resolve::Status;
use crate::sys::seccomp::{Notice, Reply};
use crate::sys::signal;

/// How often a call that takes long is looked at.
const TICK: Duration = Duration::from_millis(5);
/// How many ticks a call may take before another thread joins, if threads are scarce.
const SCARCE_TICKS: u32 = 200;
/// How many calls a thread answers between looks at the queue.
const CALLS_PER_LOOK: u32 = 16;

#[derive(Debug, Default)]
pub(super) struct Pool {
    /// The threads that wait on the listener, or are about to.
    receiving: AtomicUsize,
    parked: Mutex<Vec<Thread>>,
    desks: Mutex<Vec<Arc<Desk>>>,
    watchman: OnceLock<Thread>,
    processors: OnceLock<usize>,
}

/// What one thread is working on.
#[derive(Debug)]
struct Desk {
    thread: Pid,
    job: Mutex<Option<Job>>,
}

#[derive(Debug)]
struct Job {
    id: u64,
    caller: Pid,
    ticks: u32,
    /// At how many ticks in a row the caller had a signal waiting.
    signalled: u32,
    interrupted: bool,
}

/// Sees to it that some thread is free for the next call.
pub(super) fn recruit(broker: &Arc<Broker>) {
    let pool = &broker.pool;
    if pool.receiving.compare_exchange(0, 1, Ordering::SeqCst, Ordering::SeqCst).is_err() {
        return;
    }
    let spare = lock(&pool.parked).pop();
    match spare {
        Some(spare) => spare.unpark(),
        // At the limit on threads, calls wait for one to come free; the watchman tries again.
        None if hire(broker).is_err() => drop(pool.receiving.fetch_sub(1, Ordering::SeqCst)),
        None => {}
    }
}

fn hire(broker: &Arc<Broker>) -> std::io::Result<()> {
    let broker = Arc::clone(broker);
    thread::Builder::new().spawn(move || work(&broker)).map(drop)
}

/// Answers calls until the run has no process left. The thread starts out counted as receiving.
pub(super) fn work(broker: &Arc<Broker>) {
    let pool = &broker.pool;
    signal::accept_interrupts();
    let desk = Arc::new(Desk { thread: rustix::thread::gettid(), job: Mutex::default() });
    lock(&pool.desks).push(Arc::clone(&desk));
    let mut answered = 0_u32;
    loop {
        let notice = match broker.listener.receive() {
            Ok(notice) => notice,
            Err(_) if readiness(broker).contains(PollFlags::HUP) => return,
            Err(_) => continue,
        };
        pool.receiving.fetch_sub(1, Ordering::SeqCst);
        broker.handovers.before(&notice);
        let hands_over = answer(broker, notice.id, notice.thread, desk.serve(broker, &notice));
        answered = answered.wrapping_add(1);
        let is_behind = answered.is_multiple_of(CALLS_PER_LOOK)
            && pool.has_idle_processor()
            && !are_threads_scarce()
            && readiness(broker).contains(PollFlags::IN);
        if is_behind {
            recruit(broker);
        }
        let wanted = if hands_over || is_behind { 2 } else { 1 };
        let join = |receiving| (receiving < wanted).then_some(receiving + 1);
        if pool.receiving.fetch_update(Ordering::SeqCst, Ordering::SeqCst, join).is_err() {
            pool.park();
        }
    }
}

/// Returns whether the answer was a file.
pub(super) fn answer(broker: &Broker, call: u64, caller: Pid, outcome: Outcome) -> bool {
    let Ok(Reply::File { file, .. }) = &outcome else {
        broker.listener.answer(call, outcome);
        return false;
    };
    let status = Status::of(file).ok();
    broker.handovers.during(caller, status, || broker.listener.answer(call, outcome));
    true
}

impl Pool {
    /// A pool that counts on one thread to call [`work`].
    pub(super) fn new() -> Self {
        Self { receiving: AtomicUsize::new(1), ..Self::default() }
    }

    fn has_idle_processor(&self) -> bool {
        let count = || thread::available_parallelism().map_or(1, NonZero::get);
        lock(&self.desks).len() - lock(&self.parked).len() < *self.processors.get_or_init(count)
    }

    /// Returns once this thread is counted as receiving again.
    fn park(&self) {
        let me = thread::current();
        let mut parked = lock(&self.parked);
        parked.push(me.clone());
        while parked.iter().any(|spare| spare.id() == me.id()) {
            drop(parked);
            thread::park();
            parked = lock(&self.parked);
        }
    }
}

impl Desk {
    fn serve(&self, broker: &Arc<Broker>, notice: &Notice) -> Outcome {
        let Notice { id, thread: caller, .. } = *notice;
        *lock(&self.job) = Some(Job { id, caller, ticks: 0, signalled: 0, interrupted: false });
        wake_watchman(broker);
        // A panic must not leave the caller waiting for ever.
        let answer = std::panic::AssertUnwindSafe(|| Call::answer(broker, notice));
        let outcome = std::panic::catch_unwind(answer).unwrap_or(Err(Errno::ACCESS));
        if !lock(&self.job).take().is_some_and(|job| job.interrupted) {
            return outcome;
        }
        // Takes any interrupt that is still pending. It would spoil the handing over of a file.
        thread::yield_now();
        outcome.map_err(|error| {
            if error == Errno::INTR { broker.tracer.interrupted(caller) } else { error }
        })
    }

    /// Looks at the current job, if there is one, and returns whether there is.
    fn inspect(&self, broker: &Arc<Broker>) -> bool {
        let mut job = lock(&self.job);
        let Some(job) = job.as_mut() else { return false };
        job.ticks = job.ticks.saturating_add(1);
        if job.ticks == 1 {
            return true;
        }
        if job.ticks > SCARCE_TICKS || !are_threads_scarce() {
            recruit(broker);
        }
        if is_signalled(broker, job.caller, &mut job.signalled)
            || !broker.listener.is_waiting(job.id)
        {
            job.interrupted |= signal::interrupt(self.thread).is_ok();
        }
        true
    }
}

/// Each of the broker's threads counts against the run's limit on processes.
fn are_threads_scarce() -> bool {
    static IS_LOW: OnceLock<bool> = OnceLock::new();
    *IS_LOW.get_or_init(|| getrlimit(Resource::Nproc).current.is_some_and(|limit| limit < 64))
}

/// Whether a signal waits for `caller`. `count` keeps at how many looks in a row it seemed so.
pub(super) fn is_signalled(broker: &Broker, caller: Pid, count: &mut u32) -> bool {
    // A caller sleeps in state `S`. A signal cannot end the wait, but moves it to state `D`.
    let has_signal = broker.procfs.stat(caller).is_ok_and(|stat| stat.state == b'D');
    *count = if has_signal { count.saturating_add(1) } else { 0 };
    *count > 1
}

pub(super) fn wake_watchman(broker: &Broker) {
    if let Some(watchman) = broker.pool.watchman.get() {
        watchman.unpark();
    }
}

/// Keeps a slow call from holding up others, and ends it when its caller is signalled or killed.
pub(super) fn watch(broker: &Arc<Broker>) -> ! {
    broker.pool.watchman.get_or_init(thread::current);
    loop {
        loop {
            thread::sleep(TICK);
            let desks = lock(&broker.pool.desks).clone();
            let busy = desks.iter().filter(|desk| desk.inspect(broker)).count();
            if !broker.fifos.look(broker, None) && busy == 0 {
                break;
            }
        }
        thread::park();
    }
}

fn readiness(broker: &Broker) -> PollFlags {
    let mut listener = [PollFd::new(&broker.listener, PollFlags::IN)];
    let polled = poll(&mut listener, Some(&Timespec::default()));
    polled.map_or(PollFlags::empty(), |_| listener[0].revents())
}
