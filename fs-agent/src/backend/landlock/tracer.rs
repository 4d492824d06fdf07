//! Traces threads of the run, for two reasons.
//!
//! - A thread is traced during an exec, so that [what it loads](super::image) is judged before it
//!   runs.
//! - A thread that catches `SIGCHLD`, and has a handler without `SA_RESTART`, is traced until its
//!   next exec. A signal that arrives before the broker has received a call would make that call
//!   fail with `EINTR`, even `mkdir`. The tracer has such a call restarted, and no other.
//!
//! The broker's first thread is the tracer, because it collects every child's status.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use libc::c_int;
use rustc_hash::FxHashSet;
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::broker::Broker;
use super::execs::Exec;
use super::lock;
use crate::sys::seccomp::Reply;
use crate::sys::{signal, trace};

/// Makes the kernel run the caller's signal handler, then restart the call or give `EINTR`.
pub(super) const ERESTARTSYS: Errno = Errno::from_raw_os_error(512);
/// The same, but the call is always restarted.
const ERESTARTNOINTR: Errno = Errno::from_raw_os_error(513);
/// How long a debugger waits for the tracer to let go of a thread.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

/// Work for the tracer's thread. Where there is a `call`, the tracer answers it.
#[derive(Debug)]
pub(super) enum Request {
    /// Trace the caller through its exec. `is_traced` says that it is traced already.
    Exec { call: u64, exec: Exec, is_traced: bool },
    /// Trace the caller until its next exec.
    Follow { call: u64, thread: Pid, process: Pid },
    /// Stop tracing the caller, and have it repeat the call.
    Repeat { call: u64, thread: Pid },
    /// Have a traced thread stop once.
    Interrupt(Pid),
}

#[derive(Debug)]
pub(super) struct Tracer {
    /// Readable when there is a new request.
    wake: OwnedFd,
    requests: Mutex<Vec<Request>>,
    /// The threads that were seized, or started by one that was. Only they stop after an exec.
    seized: Mutex<FxHashSet<Pid>>,
    /// The threads to let go of at their next stop.
    leaving: Mutex<FxHashSet<Pid>>,
    /// The threads whose latest call was waiting, and was rightly interrupted.
    interrupted: Mutex<FxHashSet<Pid>>,
}

impl Tracer {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            wake: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            requests: Mutex::default(),
            seized: Mutex::default(),
            leaving: Mutex::default(),
            interrupted: Mutex::default(),
        })
    }

    pub(super) fn ask(&self, request: Request) {
        lock(&self.requests).push(request);
        self.wake();
    }

    pub(super) fn wake(&self) {
        _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }

    /// Lets go of a thread, so that a debugger can attach to it.
    pub(super) fn release(&self, thread: Pid) {
        lock(&self.leaving).insert(thread);
        self.ask(Request::Interrupt(thread));
        let start = Instant::now();
        while lock(&self.leaving).contains(&thread) && start.elapsed() < RELEASE_TIMEOUT {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// For a thread that is not traced, or is about to be let go of.
    pub(super) fn forget(&self, thread: Pid) {
        lock(&self.seized).remove(&thread);
    }

    /// The error for a call that was waiting, as for a FIFO, when its caller got a signal.
    pub(super) fn interrupted(&self, thread: Pid) -> Errno {
        lock(&self.interrupted).insert(thread);
        ERESTARTSYS
    }

    pub(super) fn before_call(&self, caller: Pid) {
        lock(&self.interrupted).remove(&caller);
    }

    /// Carries out the requests. `broker` is called only if there is one.
    pub(super) fn serve<'a>(&self, broker: impl Fn() -> Option<&'a Arc<Broker>>) {
        _ = rustix::io::read(&self.wake, &mut [0; 8]);
        let requests = std::mem::take(&mut *lock(&self.requests));
        for request in requests {
            if let Some(postponed) = broker().and_then(|it| self.carry_out(it, request)) {
                lock(&self.requests).push(postponed);
            }
        }
    }

    /// Returns the request if it has to wait.
    fn carry_out(&self, broker: &Arc<Broker>, request: Request) -> Option<Request> {
        if let Request::Exec { exec: Exec { process, .. }, .. } | Request::Follow { process, .. } =
            request
            && let Some(other) = broker.execs.thread_of(process)
        {
            // Seizing would wait for that exec, which may wait for this thread to collect a status.
            _ = trace::request(other, trace::Request::Interrupt);
            return Some(request);
        }
        let seize = |call, thread| {
            let is_seized = broker.listener.is_waiting(call)
                && trace::request(thread, trace::Request::Seize).is_ok();
            if is_seized {
                lock(&self.seized).insert(thread);
            }
            is_seized
        };
        let (call, outcome) = match request {
            // It has made the broker its tracer with `PTRACE_TRACEME`.
            Request::Exec { call, exec, is_traced: true }
                if !lock(&self.seized).contains(&exec.thread) =>
            {
                (call, Err(Errno::PERM))
            }
            Request::Exec { call, exec, is_traced } => {
                if !is_traced && !seize(call, exec.thread) {
                    (call, broker.execs.add_untraced(broker, exec).map(|()| Reply::Continue))
                } else {
                    if !is_traced {
                        lock(&self.leaving).insert(exec.thread);
                    }
                    // Otherwise its end may have been collected already.
                    if broker.listener.is_waiting(call) {
                        broker.execs.add_traced(exec);
                    }
                    (call, Ok(Reply::Continue))
                }
            }
            Request::Follow { call, thread, .. } => {
                seize(call, thread);
                lock(&self.leaving).remove(&thread);
                (call, Ok(Reply::Continue))
            }
            Request::Repeat { call, thread } => {
                lock(&self.leaving).insert(thread);
                (call, trace::request(thread, trace::Request::Interrupt).and(Err(ERESTARTNOINTR)))
            }
            Request::Interrupt(thread) => {
                if trace::request(thread, trace::Request::Interrupt).is_err() {
                    lock(&self.leaving).remove(&thread);
                }
                return None;
            }
        };
        broker.listener.answer(call, outcome);
        None
    }

    /// Takes a wait status. Returns the status that the thread's parent would see, if any.
    pub(super) fn take(&self, broker: &Arc<Broker>, thread: Pid, status: c_int) -> Option<c_int> {
        if !libc::WIFSTOPPED(status) {
            broker.execs.ended(thread);
            self.forget(thread);
            lock(&self.leaving).remove(&thread);
            lock(&self.interrupted).remove(&thread);
            return Some(status);
        }
        let (signal, event) = (libc::WSTOPSIG(status), status >> 16);
        if event == libc::PTRACE_EVENT_EXEC {
            let former = broker.execs.thread_of(thread);
            if broker.execs.judge(broker, thread) {
                _ = trace::request(thread, trace::Request::Detach(0));
            } else {
                _ = signal::send(thread, libc::SIGKILL);
            }
            for id in former.into_iter().chain([thread]) {
                self.forget(id);
                lock(&self.leaving).remove(&id);
            }
            return None;
        }
        if event == libc::PTRACE_EVENT_STOP {
            // Only a seized thread stops in this way, and a new one does before it runs.
            lock(&self.seized).insert(thread);
        }
        let is_job_stop = event == libc::PTRACE_EVENT_STOP && signal != libc::SIGTRAP;
        let delivered = if event == 0 { signal } else { 0 };
        if event == 0 {
            self.restart_brokered_call(thread);
        }
        let mut leaving = lock(&self.leaving);
        let request = match leaving.remove(&thread) {
            true => {
                self.forget(thread);
                trace::Request::Detach(delivered)
            }
            false if is_job_stop => trace::Request::Listen,
            false => trace::Request::Continue(delivered),
        };
        // It may start an exec as soon as it goes on, but only this thread records those.
        if trace::request(thread, request).is_err() {
            // A child that is not traced has been stopped, or a traced one has just been killed.
            return (event == 0 && !is_traced(broker, thread)).then_some(status);
        }
        broker.execs.failed(thread);
        matches!(request, trace::Request::Listen).then_some(libc::W_STOPCODE(signal))
    }

    #[cfg(target_arch = "x86_64")]
    fn restart_brokered_call(&self, thread: Pid) {
        let code = |error: Errno| -libc::c_long::from(error.raw_os_error());
        if let Ok((number, result)) = trace::last_call(thread)
            && result == code(ERESTARTSYS)
            && super::table::is_restarted(number)
            && !lock(&self.interrupted).contains(&thread)
        {
            _ = trace::set_result(thread, code(ERESTARTNOINTR));
        }
    }

    /// Elsewhere the kernel has already set the registers for one outcome when the thread stops.
    #[cfg(not(target_arch = "x86_64"))]
    fn restart_brokered_call(&self, _: Pid) {}
}

/// Whether the broker traces this thread.
pub(super) fn is_traced(broker: &Broker, thread: Pid) -> bool {
    broker.procfs.profile(thread).is_ok_and(|it| it.tracer == Some(broker.id))
}

impl AsFd for Tracer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake.as_fd()
    }
}
