//! The execs that have been continued, and whose result has not been judged yet.
//!
//! The [tracer](super::tracer) judges each one before the new program's first instruction. A thread
//! can have only one tracer, so under a debugger the result is judged at the run's next brokered
//! call instead. Every `ptrace` request is one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::broker::Broker;
use super::call::Call;
use super::image::{self, Prediction};
use super::layers::Layer;
use super::lock;
use super::tracer::Request;
use crate::sys::signal;

/// How long a call waits for another process's exec to end.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Exec {
    pub(super) process: Pid,
    pub(super) thread: Pid,
    pub(super) layer: Arc<Layer>,
    pub(super) prediction: Prediction,
}

impl Exec {
    /// Kills the process unless it may run what it has loaded. Returns whether it may.
    fn judge(&self, broker: &Arc<Broker>) -> bool {
        let is_allowed = image::judge(&self.call(broker, self.process), &self.prediction).is_ok();
        if !is_allowed {
            _ = signal::send(self.process, libc::SIGKILL);
        }
        is_allowed
    }

    fn call<'a>(&self, broker: &'a Arc<Broker>, thread: Pid) -> Call<'a> {
        Call::after_exec(broker, Arc::clone(&self.layer), thread)
    }
}

/// An exec by a thread that the broker could not seize.
#[derive(Debug)]
struct Untraced {
    exec: Exec,
    /// The [`image::random_bytes`] of the old program. `None` once the new one has been refused.
    old: Option<Vec<u8>>,
}

#[derive(Debug, Default)]
pub(super) struct Execs {
    /// At most one for a process. One that was refused stays until the process has ended.
    traced: Mutex<Vec<Arc<Exec>>>,
    untraced: Mutex<Vec<Untraced>>,
    /// How many have ended with the death of their process.
    deaths: AtomicU64,
    /// Shared by those who change a process's memory. No traced exec starts meanwhile.
    writes: RwLock<()>,
}

impl Execs {
    pub(super) fn add_traced(&self, exec: Exec) {
        let _no_writes = self.writes.write().unwrap_or_else(PoisonError::into_inner);
        lock(&self.traced).push(Arc::new(exec));
    }

    pub(super) fn add_untraced(&self, broker: &Arc<Broker>, exec: Exec) -> Result<()> {
        let old = Some(image::random_bytes(&exec.call(broker, exec.thread))?);
        lock(&self.untraced).push(Untraced { exec, old });
        Ok(())
    }

    /// The traced thread of `process` that may be in an exec.
    pub(super) fn thread_of(&self, process: Pid) -> Option<Pid> {
        lock(&self.traced).iter().find(|it| it.process == process).map(|it| it.thread)
    }

    /// Judges a traced process that has stopped after an exec. Returns whether it may go on.
    pub(super) fn judge(&self, broker: &Arc<Broker>, process: Pid) -> bool {
        let exec = lock(&self.traced).iter().find(|it| it.process == process).cloned();
        let is_allowed = exec.is_some_and(|exec| exec.judge(broker));
        if is_allowed {
            lock(&self.traced).retain(|it| it.process != process);
        }
        is_allowed
    }

    /// For a thread that has gone on without the stop that follows an exec.
    pub(super) fn failed(&self, thread: Pid) {
        lock(&self.traced).retain(|it| it.thread != thread);
    }

    /// For a traced thread that has ended. A process's first thread ends last.
    pub(super) fn ended(&self, thread: Pid) {
        let mut traced = lock(&self.traced);
        let ended = traced.extract_if(.., |it| thread == it.thread || thread == it.process).count();
        self.deaths.fetch_add(ended as u64, Ordering::SeqCst);
    }

    /// Catches up before a call by `caller` is answered.
    pub(super) fn before_call(&self, broker: &Arc<Broker>, caller: Pid) {
        // A thread takes its process's id during an exec, but makes no call before the stop.
        self.failed(caller);
        lock(&self.untraced).retain_mut(|it| self.look(broker, it, caller));
    }

    /// Judges an untraced exec if it has finished. Returns whether it has to be looked at again.
    fn look(&self, broker: &Arc<Broker>, untraced: &mut Untraced, caller: Pid) -> bool {
        let Untraced { exec, old } = untraced;
        let stat = |thread| Some((thread, broker.procfs.stat(thread).ok()?.state));
        let alive = stat(exec.thread).or_else(|| stat(exec.process));
        let Some((thread, state)) = alive.filter(|(_, state)| !b"ZX".contains(state)) else {
            self.deaths.fetch_add(1, Ordering::SeqCst);
            return false;
        };
        let Some(before) = old else { return true };
        if image::random_bytes(&exec.call(broker, thread)).is_ok_and(|now| now == *before) {
            return caller != exec.thread;
        }
        let is_loading = || broker.procfs.stat(thread).is_ok_and(|it| b"RD".contains(&it.state));
        if caller != thread && (b"RD".contains(&state) || is_loading()) {
            return true;
        }
        if exec.judge(broker) {
            return false;
        }
        *old = None;
        true
    }

    /// Whether the memory of `process` may be that of a program which has not been judged.
    fn is_unjudged(&self, call: &Call, process: Pid) -> bool {
        if let Some(thread) = self.thread_of(process) {
            call.broker.tracer.ask(Request::Interrupt(thread));
            return true;
        }
        let has_changed = |it: &Untraced| {
            image::random_bytes(&it.exec.call(call.broker, it.exec.thread)).ok() != it.old
                || it.old.is_none()
        };
        let mut untraced = lock(&self.untraced);
        untraced.retain_mut(|it| self.look(call.broker, it, call.thread));
        untraced.iter().any(|it| it.exec.process == process && has_changed(it))
    }

    /// Repeats `read`, which looks into `process`, until it cannot have seen a refused program.
    pub(super) fn read_judged<T>(
        &self,
        call: &Call,
        process: Pid,
        mut read: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        retry(|| {
            let (deaths, result) = (self.deaths.load(Ordering::SeqCst), read());
            (!self.is_unjudged(call, process) && deaths == self.deaths.load(Ordering::SeqCst))
                .then_some(result)
        })
    }

    /// Calls `write`, which changes the memory of `process`, once that cannot forge the arguments
    /// by which an exec is judged.
    pub(super) fn write_judged<T>(
        &self,
        call: &Call,
        process: Pid,
        write: impl Fn() -> Result<T>,
    ) -> Result<T> {
        retry(|| {
            let _no_execs = self.writes.read().unwrap_or_else(PoisonError::into_inner);
            (!self.is_unjudged(call, process)).then(&write)
        })
    }
}

/// Repeats `attempt` until it has a result.
fn retry<T>(mut attempt: impl FnMut() -> Option<Result<T>>) -> Result<T> {
    let start = Instant::now();
    while start.elapsed() < TIMEOUT {
        if let Some(result) = attempt() {
            return result;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    Err(Errno::AGAIN)
}
