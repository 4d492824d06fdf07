//! The run's unix stream sockets that could still connect, where the broker cannot borrow a socket.
//!
//! The broker makes each one, and connects it through its own copy. Any other `connect` has to go
//! on in the kernel, and another thread could then swap in such a socket and a refused path. So
//! while a `connect` goes on, the run has none that works: idle ones are disabled first, and new
//! ones wait. If a disabled one is used after all, the broker puts a fresh one in its place.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType};
use rustix::process::Pid;

use super::call::Call;
use super::lock;
use crate::resolve::{Caller, Identity, Status};

/// How long a new socket may stay unused before it counts as idle.
const IDLE_AFTER: Duration = Duration::from_millis(100);
/// How long a new socket waits for other threads' calls.
const TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_micros(200);
const USABLE_MAX: usize = 256;
const DISABLED_MAX: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Unconnected(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// Oldest first.
    usable: VecDeque<(Identity, Arc<OwnedFd>, Instant)>,
    disabled: VecDeque<(Identity, Settings)>,
    continued: Vec<Continued>,
}

/// What a fresh socket takes over from a disabled one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    kind: SocketType,
    timeouts: [Option<Duration>; 2],
    passes_credentials: bool,
}

/// A `connect` whose descriptor the kernel may not have looked up yet.
#[derive(Debug)]
struct Continued {
    call: u64,
    thread: Pid,
    user_ticks: u64,
}

impl Settings {
    fn of(socket: &OwnedFd) -> Result<Self> {
        let timeout = |which| sockopt::socket_timeout(socket, which);
        Ok(Self {
            kind: sockopt::socket_type(socket)?,
            timeouts: [timeout(Timeout::Recv)?, timeout(Timeout::Send)?],
            passes_credentials: sockopt::socket_passcred(socket)?,
        })
    }

    pub(super) fn make(self, flags: SocketFlags) -> Result<OwnedFd> {
        let socket = rustix::net::socket_with(AddressFamily::UNIX, self.kind, flags, None)?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, self.timeouts[0])?;
        sockopt::set_socket_timeout(&socket, Timeout::Send, self.timeouts[1])?;
        sockopt::set_socket_passcred(&socket, self.passes_credentials)?;
        Ok(socket)
    }
}

impl Continued {
    /// The answer wakes the thread, which next sleeps or runs its own code only after the look-up.
    fn is_past(&self, call: &Call) -> bool {
        let has_gone_on = || match call.broker.procfs.stat(self.thread) {
            Ok(stat) => !b"RD".contains(&stat.state) || stat.user_ticks > self.user_ticks + 2,
            Err(error) => matches!(error, Errno::NOENT | Errno::SRCH),
        };
        self.thread == call.thread || !call.broker.listener.is_waiting(self.call) && has_gone_on()
    }
}

impl State {
    /// A socket that listens cannot connect, and one that is shut down can send and receive nothing.
    fn disable(&mut self, index: usize, may_listen: bool) {
        let Some((identity, socket, _)) = self.usable.remove(index) else { return };
        if !may_listen || rustix::net::listen(&socket, libc::SOMAXCONN).is_err() {
            _ = rustix::net::shutdown(&socket, Shutdown::Both);
        }
        if let Ok(settings) = Settings::of(&socket) {
            self.disabled.push_front((identity, settings));
            self.disabled.truncate(DISABLED_MAX);
        }
    }

    fn position(&self, socket: Identity) -> Option<usize> {
        self.usable.iter().position(|(identity, ..)| *identity == socket)
    }
}

impl Unconnected {
    /// Keeps a copy of a socket that the run is about to get.
    pub(super) fn add(&self, call: &Call, socket: &OwnedFd) -> Result<()> {
        let (identity, start) = (Status::of(socket)?.identity, Instant::now());
        let copy = Arc::new(rustix::io::fcntl_dupfd_cloexec(socket, 0)?);
        while start.elapsed() < TIMEOUT {
            let mut state = lock(&self.0);
            state.continued.retain(|it| !it.is_past(call));
            if state.continued.is_empty() {
                if state.usable.len() == USABLE_MAX {
                    state.disable(0, true);
                }
                state.usable.push_back((identity, copy, Instant::now()));
                return Ok(());
            }
            drop(state);
            std::thread::sleep(PAUSE);
        }
        Err(Errno::NOBUFS)
    }

    pub(super) fn usable(&self, socket: Identity) -> Option<Arc<OwnedFd>> {
        let state = lock(&self.0);
        state.position(socket).map(|index| Arc::clone(&state.usable[index].1))
    }

    pub(super) fn disabled(&self, socket: Identity) -> Option<Settings> {
        lock(&self.0).disabled.iter().find(|it| it.0 == socket).map(|it| it.1)
    }

    /// Lets go of a socket that is connected or listens. `false` if it was disabled meanwhile.
    pub(super) fn release(&self, socket: Identity) -> bool {
        let mut state = lock(&self.0);
        state.position(socket).and_then(|index| state.usable.remove(index)).is_some()
    }

    /// Lets go of a socket that failed to connect, since the broker would not see it being closed.
    pub(super) fn disable(&self, socket: Identity) {
        let mut state = lock(&self.0);
        if let Some(index) = state.position(socket) {
            state.disable(index, false);
        }
    }

    /// Lets go of those that have an address, which frees it if the run has closed the socket.
    pub(super) fn release_bound(&self) {
        let mut state = lock(&self.0);
        for index in (0..state.usable.len()).rev() {
            if rustix::net::listen(&state.usable[index].1, libc::SOMAXCONN).is_ok() {
                state.disable(index, true);
            }
        }
    }

    /// Makes it safe for the `connect` of `call` to go on in the kernel.
    pub(super) fn before_continuing(&self, call: &Call) -> Result<()> {
        let user_ticks = call.broker.procfs.stat(call.thread)?.user_ticks;
        let (start, mut state) = (Instant::now(), lock(&self.0));
        while state.usable.back().is_some_and(|it| it.2.min(start).elapsed() < IDLE_AFTER) {
            drop(state);
            call.will_wait();
            std::thread::sleep(PAUSE);
            state = lock(&self.0);
        }
        while !state.usable.is_empty() {
            state.disable(0, true);
        }
        state.continued.retain(|it| !it.is_past(call));
        state.continued.push(Continued { call: call.id, thread: call.thread, user_ticks });
        Ok(())
    }
}
