//! Signals as data: blocked, read from a descriptor, and sent by number.

use std::mem::{MaybeUninit, size_of};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use libc::c_int;
use rustix::io::{Result, retry_on_intr};
use rustix::process::Pid;

use super::check;

/// A signal that nothing else sends.
const INTERRUPT: c_int = libc::SIGSTKFLT;

/// A signal that was taken off the queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Received {
    pub(crate) number: c_int,
    /// Whether the kernel made it, as a terminal's line discipline does.
    pub(crate) from_kernel: bool,
    pub(crate) sender: Option<Pid>,
}

/// Every signal of this process, blocked and queued on a descriptor.
#[derive(Debug)]
pub(crate) struct Signals {
    queue: OwnedFd,
    mask: libc::sigset_t,
    on_child: libc::sighandler_t,
}

impl Signals {
    /// Blocks them in this thread, and so in those that it starts.
    pub(crate) fn block() -> Result<Self> {
        let (all, mask) = (every_signal(), block_all());
        // SAFETY: the set is initialised and outlives the call, the default action runs no code,
        // and the new descriptor has no other owner.
        unsafe {
            let queue = check(libc::signalfd(-1, &raw const all, libc::SFD_CLOEXEC))?;
            // While SIGCHLD is ignored, the kernel throws children's statuses away.
            let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Ok(Self { queue: OwnedFd::from_raw_fd(queue), mask, on_child })
        }
    }

    /// Puts back what [`Self::block`] changed, for a child that is about to run a command.
    /// Job control cannot stop it before then, since its parent may be unable to tell.
    pub(crate) fn restore(&self) {
        extern "C" fn pass(_: c_int) {}
        // SAFETY: `pass` does nothing, and the other values are what the C library reported.
        unsafe {
            for stop in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
                // Running a program resets a handler, but not this.
                if libc::signal(stop, pass as *const () as libc::sighandler_t) == libc::SIG_IGN {
                    libc::signal(stop, libc::SIG_IGN);
                }
            }
            libc::signal(libc::SIGCHLD, self.on_child);
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.mask, ptr::null_mut());
        }
    }

    /// Waits for the next one.
    pub(crate) fn next(&self) -> Result<Received> {
        let mut info = MaybeUninit::<libc::signalfd_siginfo>::zeroed();
        let (queue, size) = (self.queue.as_raw_fd(), size_of::<libc::signalfd_siginfo>());
        // SAFETY: the buffer is `size` bytes long.
        retry_on_intr(|| check(unsafe { libc::read(queue, info.as_mut_ptr().cast(), size) }))?;
        // SAFETY: it holds only integers, and was zeroed.
        let info = unsafe { info.assume_init() };
        Ok(Received {
            number: info.ssi_signo.cast_signed(),
            from_kernel: info.ssi_code == libc::SI_KERNEL,
            sender: Pid::from_raw(info.ssi_pid.cast_signed().max(0)),
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// Runs `work` with every signal blocked, as they then stay in any thread that it starts.
pub(crate) fn while_blocked<T>(work: impl FnOnce() -> T) -> T {
    let (before, done) = (block_all(), work());
    // SAFETY: the set is what the C library reported.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut()) };
    done
}

/// Blocks every signal in this thread, and returns those that were blocked before.
fn block_all() -> libc::sigset_t {
    let (all, mut before) = (every_signal(), set([]));
    // SAFETY: both sets are initialised and outlive the call.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut before) };
    before
}

fn every_signal() -> libc::sigset_t {
    let mut all = set([]);
    // SAFETY: the set is initialised.
    unsafe { libc::sigfillset(&raw mut all) };
    all
}

/// Sends any signal, real-time ones and 0 included.
pub(crate) fn send(to: Pid, signal: c_int) -> Result<()> {
    // SAFETY: it takes no pointers.
    check(unsafe { libc::kill(to.as_raw_pid(), signal) }).map(drop)
}

/// Lets a blocked `signal` stop or end this process. Returns if the process goes on.
pub(crate) fn suffer(signal: c_int) {
    let only = set([signal]);
    // SAFETY: the set is initialised, and the default action runs no code.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const only, ptr::null_mut());
    }
}

fn set<const N: usize>(signals: [c_int; N]) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: `sigemptyset` initialises the set before anything else uses it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

/// Sends `signal` to one thread of a process.
pub(crate) fn send_to_thread(process: Pid, thread: Pid, signal: c_int) -> Result<()> {
    let (process, thread) = (process.as_raw_pid(), thread.as_raw_pid());
    // SAFETY: it takes no pointers.
    check(unsafe { libc::syscall(libc::SYS_tgkill, process, thread, signal) }).map(drop)
}

/// Lets [`interrupt`] end the waits of this thread, which must have every other signal blocked.
pub(crate) fn accept_interrupts() {
    extern "C" fn ignore(_: c_int) {}
    let only = set([INTERRUPT]);
    // SAFETY: zeros are a valid `sigaction` with no flags, and the handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as extern "C" fn(c_int) as libc::sighandler_t;
        libc::sigaction(INTERRUPT, &raw const action, ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, ptr::null_mut());
    }
}

/// Makes the call in which a thread of this process waits fail with `EINTR`.
pub(crate) fn interrupt(thread: Pid) -> Result<()> {
    send_to_thread(rustix::process::getpid(), thread, INTERRUPT)
}
