//! Running a program, and the other calls that concern the [tracer](crate::backend::landlock::tracer).

use std::sync::Arc;

use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::{Target, processes};
use crate::backend::landlock::call::{Arg, Call, Outcome};
use crate::backend::landlock::execs::Exec;
use crate::backend::landlock::image::Prediction;
use crate::backend::landlock::tracer::{self, Request};
use crate::sys::seccomp::Reply;

/// `AT_EXECVE_CHECK`, from Linux 6.14.
const ONLY_CHECK: i32 = 0x1_0000;
const TRACE_ME: u64 = 0;
const ATTACH: u64 = 16;
const SEIZE: u64 = 0x4206;

/// Only the caller can become the program. So this judges the path, which gives an ordinary
/// refusal its error, and the tracer judges what the kernel then loads.
pub fn execute(call: &Call, [at, path, arguments]: [Arg; 3], flags: Arg) -> Outcome {
    let program = Target::At(at, path, Arg::new(flags.int() & !ONLY_CHECK)).find(call)?;
    let copy = call.broker.resolver.adopt(rustix::io::fcntl_dupfd_cloexec(&program, 0)?)?;
    call.proxy().judge_execute(program, &|| call.hold(Arg::new(libc::AT_FDCWD)))?;
    if flags.int() & ONLY_CHECK != 0 {
        return Ok(Reply::Continue);
    }
    let prediction = Prediction::new(call, &copy, &script_path(call, at, path)?, arguments)?;
    let (profile, layer) = (call.profile()?, Arc::clone(&call.layer));
    let exec = Exec { process: profile.process, thread: call.thread, layer, prediction };
    let is_traced = profile.tracer == Some(call.broker.id);
    call.broker.tracer.ask(Request::Exec { call: call.id, exec, is_traced });
    Ok(Reply::Later)
}

/// The path that the kernel gives a script's interpreter.
fn script_path(call: &Call, at: Arg, path: Arg) -> Result<Vec<u8>> {
    let path = if path.is_null() { Vec::new() } else { call.text(path)? };
    Ok(match (at.int(), path.first()) {
        (libc::AT_FDCWD, _) | (_, Some(b'/')) => path,
        (fd, None) => format!("/dev/fd/{fd}").into(),
        (fd, _) => [format!("/dev/fd/{fd}/").into(), path].concat(),
    })
}

/// Has the caller traced if it is installing a handler without `SA_RESTART`, but only while it
/// catches `SIGCHLD`. Even an ignored signal wakes a traced thread, so a child's end would cut short
/// a `write` in a program that has no reason to expect that.
#[cfg(target_arch = "x86_64")]
pub fn set_handler(call: &Call, signal: Arg, action: Arg) -> Reply {
    let Ok(action) = call.read(action, 16) else { return Reply::Continue };
    let (broker, thread, is_for_children) =
        (call.broker, call.thread, signal.int() == libc::SIGCHLD);
    let is_handler = Arg::field(&action, 0).size() > libc::SIG_IGN;
    let interrupts = is_handler && Arg::field(&action, 1).int() & libc::SA_RESTART == 0;
    if is_for_children && !is_handler && tracer::is_traced(broker, thread) {
        broker.tracer.ask(Request::Repeat { call: call.id, thread });
    } else if interrupts
        && let Ok(profile) = call.profile()
        && (is_for_children || profile.caught_signals & (1 << (libc::SIGCHLD - 1)) != 0)
    {
        broker.tracer.ask(Request::Follow { call: call.id, thread, process: profile.process });
    } else {
        return Reply::Continue;
    }
    Reply::Later
}

/// A thread has one tracer, so the broker gives way to a debugger in the run.
pub fn trace(call: &Call, request: Arg, pid: Arg) -> Outcome {
    let broker = call.broker;
    let is_ours = |it: &Pid| tracer::is_traced(broker, *it);
    match request.0 {
        // The broker would become its tracer, with no stop after an exec.
        TRACE_ME if broker.procfs.stat(call.thread)?.parent == Some(broker.id) => Err(Errno::PERM),
        TRACE_ME if is_ours(&call.thread) => {
            broker.tracer.ask(Request::Repeat { call: call.id, thread: call.thread });
            Ok(Reply::Later)
        }
        TRACE_ME => {
            // Its parent may yet end, and leave it to the broker.
            broker.tracer.forget(call.thread);
            Ok(Reply::Continue)
        }
        ATTACH | SEIZE => {
            let reply = processes::trace(call, pid)?;
            let targets: Vec<Pid> = match processes::named(call, pid)? {
                Some(target) => vec![target],
                // The number counts in another pid namespace.
                None => broker.procfs.processes()?.collect(),
            };
            for target in targets.into_iter().filter(|it| *it != call.thread).filter(is_ours) {
                broker.tracer.release(target);
            }
            Ok(reply)
        }
        _ => Ok(Reply::Continue),
    }
}
