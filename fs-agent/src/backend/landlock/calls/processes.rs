//! Signals to and tracing of other processes.
//!
//! Landlock refuses to trace an outsider, and from ABI 6 to signal one. These checks give such a
//! refusal its event, and on older kernels they are the guard for signals.

use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::done;
use crate::backend::landlock::call::{Arg, Call, Outcome};
use crate::backend::landlock::siblings;
use crate::sys::seccomp::Reply;
use crate::sys::signal;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub fn trace(call: &Call, pid: Arg) -> Outcome {
    match named(call, pid)? {
        Some(other) if !call.reaches(other)? => Err(call.refuse_reaching(other)),
        _ => Ok(Reply::Continue),
    }
}

pub fn reach_into(call: &Call, pid: Arg) -> Outcome {
    trace(call, pid).map_err(as_the_kernel_says)
}

pub fn trace_by_fd(call: &Call, fd: Arg) -> Outcome {
    match behind(call, fd) {
        Ok(other) if call.reaches(other) == Ok(false) => {
            Err(as_the_kernel_says(call.refuse_reaching(other)))
        }
        _ => Ok(Reply::Continue),
    }
}

/// Some calls turn a security module's refusal into `EPERM`.
fn as_the_kernel_says(error: Errno) -> Errno {
    if error == Errno::ACCESS { Errno::PERM } else { error }
}

pub fn signal(call: &Call, pid: Arg, signal: Arg) -> Outcome {
    match named(call, pid)? {
        Some(other) if !call.reaches(other)? => Err(refuse_signal(call, other, signal)),
        _ => Ok(Reply::Continue),
    }
}

pub fn signal_by_fd(call: &Call, fd: Arg, signal: Arg) -> Outcome {
    match behind(call, fd).and_then(|other| Ok((other, call.reaches(other)?))) {
        Ok((other, false)) => signal_outsider(call, other, signal),
        _ if call.broker.kernel.scopes_signals() => Ok(Reply::Continue),
        // By the time the call went on, the descriptor could stand for another process.
        Ok((other, true)) => done(call.confirmed().and_then(|_| signal::send(other, signal.int()))),
        Err(error) => Err(error),
    }
}

pub fn kill(call: &Call, pid: Arg, signal: Arg) -> Outcome {
    let (procfs, is_scoped) = (&call.broker.procfs, call.broker.kernel.scopes_signals());
    let group = match pid.int() {
        1.. => {
            return match named(call, pid)? {
                Some(other) if !call.reaches(other)? => signal_outsider(call, other, signal),
                _ => Ok(Reply::Continue),
            };
        }
        0 | -1 if is_scoped => return Ok(Reply::Continue),
        0 => Some(procfs.stat(call.thread)?.group),
        _ if call.profile()?.is_renumbered => return Ok(Reply::Continue),
        -1 => None,
        group => Some(group.checked_neg().ok_or(Errno::SRCH)?),
    };
    let me = call.profile()?.process;
    let (inside, outside): (Vec<Pid>, Vec<Pid>) = procfs
        .processes()?
        .filter(|&other| match group {
            Some(group) => procfs.stat(other).is_ok_and(|stat| stat.group == group),
            None => other != me,
        })
        .partition(|&other| call.reaches(other) == Ok(true));
    let is_sibling = |it: &&Pid| group.is_some() && siblings::includes(call, **it);
    let siblings: Vec<Pid> = outside.iter().filter(is_sibling).copied().collect();
    if inside.is_empty() && siblings.is_empty() {
        return Err(outside.first().map_or(Errno::SRCH, |&it| refuse_signal(call, it, signal)));
    }
    if is_scoped && siblings.is_empty() {
        return Ok(Reply::Continue);
    }
    // An outsider, such as the launcher, may be in the group or may join it.
    call.confirmed()?;
    let results =
        inside.into_iter().chain(siblings).map(|member| signal::send(member, signal.int()));
    done(results.fold(Err(Errno::SRCH), Result::or))
}

/// The flags are in memory, so the call can never go on. Programs fall back on `clone`.
pub fn clone3(call: &Call, arguments: Arg) -> Outcome {
    match call.read(arguments, 8).map(|flags| Arg::field(&flags, 0).0) {
        Ok(flags) if flags & CLONE_INTO_CGROUP != 0 => Err(call.refuse_escape()),
        _ => Err(Errno::NOSYS),
    }
}

/// Landlock keeps the caller from signalling another command's process, so the broker does it.
fn signal_outsider(call: &Call, other: Pid, signal: Arg) -> Outcome {
    if !siblings::includes(call, other) {
        return Err(refuse_signal(call, other, signal));
    }
    done(call.confirmed().and_then(|_| signal::send(other, signal.int())))
}

/// Signal 0 only asks whether a process exists, and programs take `EPERM` for yes.
fn refuse_signal(call: &Call, other: Pid, signal: Arg) -> Errno {
    if signal.int() == 0 { Errno::PERM } else { call.refuse_reaching(other) }
}

/// The process that the caller means. `None` if that cannot be an outsider: the number is not
/// valid, or counts in a pid namespace that the run has made.
pub(super) fn named(call: &Call, pid: Arg) -> Result<Option<Pid>> {
    let is_renumbered = call.profile()?.is_renumbered;
    Ok(Pid::from_raw(pid.int().max(0)).filter(|_| !is_renumbered))
}

/// The process behind a pidfd.
fn behind(call: &Call, fd: Arg) -> Result<Pid> {
    let pid = call.broker.procfs.descriptor_field(call.thread, fd.int(), "Pid")?;
    pid.parse().ok().and_then(|pid: i32| Pid::from_raw(pid.max(0))).ok_or(Errno::SRCH)
}
