//! `ptrace`. Every request about a thread must come from the thread that seized it.

use libc::{c_int, c_long};
use rustix::io::Result;
use rustix::process::Pid;

use super::check;

/// What to do with a traced thread.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Request {
    /// Trace it and the threads and processes that it starts, without stopping it. It stops after
    /// an exec, and is killed if the tracer ends.
    Seize,
    /// Have it stop before it next runs code of its own.
    Interrupt,
    /// End its stop, and deliver this signal unless it is 0.
    Continue(c_int),
    /// The same, and stop tracing it.
    Detach(c_int),
    /// Leave it stopped until it gets `SIGCONT`.
    Listen,
}

pub(crate) fn request(thread: Pid, request: Request) -> Result<()> {
    const OPTIONS: c_int = libc::PTRACE_O_TRACEEXEC
        | libc::PTRACE_O_TRACEFORK
        | libc::PTRACE_O_TRACECLONE
        | libc::PTRACE_O_EXITKILL;
    let (number, data): (c_long, _) = match request {
        Request::Seize => (libc::PTRACE_SEIZE.into(), OPTIONS),
        Request::Interrupt => (libc::PTRACE_INTERRUPT.into(), 0),
        Request::Continue(signal) => (libc::PTRACE_CONT.into(), signal),
        Request::Detach(signal) => (libc::PTRACE_DETACH.into(), signal),
        Request::Listen => (libc::PTRACE_LISTEN.into(), 0),
    };
    let (thread, data) = (c_long::from(thread.as_raw_pid()), c_long::from(data));
    // SAFETY: none of these requests takes a pointer.
    check(unsafe { libc::syscall(libc::SYS_ptrace, number, thread, 0_usize, data) }).map(drop)
}

/// The number and the result of the system call that a stopped thread is returning from.
#[cfg(target_arch = "x86_64")]
pub(crate) fn last_call(thread: Pid) -> Result<(c_long, c_long)> {
    // SAFETY: the structure holds only integers, and the request fills in exactly one.
    let registers = unsafe {
        let mut registers: libc::user_regs_struct = std::mem::zeroed();
        check(libc::ptrace(
            libc::PTRACE_GETREGS,
            thread.as_raw_pid(),
            0_usize,
            &raw mut registers,
        ))?;
        registers
    };
    Ok((registers.orig_rax.cast_signed(), registers.rax.cast_signed()))
}

/// Changes that result.
#[cfg(target_arch = "x86_64")]
pub(crate) fn set_result(thread: Pid, result: c_long) -> Result<()> {
    let offset = std::mem::offset_of!(libc::user_regs_struct, rax);
    // SAFETY: the request takes an offset and a value, and no pointer.
    check(unsafe { libc::ptrace(libc::PTRACE_POKEUSER, thread.as_raw_pid(), offset, result) })
        .map(drop)
}
