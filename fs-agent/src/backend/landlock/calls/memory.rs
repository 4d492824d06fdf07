//! Another process's memory, which must not be read or changed before its program is judged.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use bstr::ByteSlice;
use rustix::fs::{MemfdFlags, OFlags, PROC_SUPER_MAGIC, memfd_create};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::{messages, processes};
use crate::backend::landlock::call::{Arg, Call, Outcome};
use crate::backend::landlock::procfs::parse;
use crate::resolve::Found;

/// How much is copied at a time.
const PIECE_MAX: usize = 128 << 10;
/// How often an outsider's arguments are read before they are given as empty.
const TRIES_MAX: usize = 20;

/// An entry in `/proc` that shows a process's memory.
#[derive(Clone, Copy, Debug)]
pub(in crate::backend::landlock) enum Entry {
    /// `mem`, which stays with the program that the process had when it was opened.
    Memory(Pid),
    /// `cmdline`, which does not. After an exec it holds a script's `#!` line.
    Arguments(Pid),
}

impl Entry {
    pub(in crate::backend::landlock) fn of(file: &Found) -> Option<Self> {
        let mut steps = file.name().path()?.rsplit_str("/");
        let kind = match steps.next()? {
            b"mem" => Self::Memory,
            b"cmdline" => Self::Arguments,
            _ => return None,
        };
        let thread = Pid::from_raw(parse::<i32>(steps.next()?).ok()?.max(0))?;
        (rustix::fs::fstatfs(file).ok()?.f_type == PROC_SUPER_MAGIC).then(|| kind(thread))
    }

    /// What the caller gets in place of `file`, which is this entry.
    pub(super) fn guard(self, call: &Call, file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
        let (Self::Memory(thread) | Self::Arguments(thread)) = self;
        let (broker, process) = (call.broker, call.broker.procfs.profile(thread)?.process);
        let reopen = || broker.resolver.reopen(file, flags);
        if matches!(self, Self::Memory(_)) {
            return broker.execs.read_judged(call, process, reopen);
        }
        let read = || {
            let mut text = Vec::new();
            File::from(reopen()?).read_to_end(&mut text).map_err(|_| Errno::SRCH)?;
            Ok(text)
        };
        let text = if broker.procfs.descends_from(process, broker.id)? {
            broker.execs.read_judged(call, process, read)?
        } else {
            outsiders_arguments(call, process, read)?
        };
        let mut copy = File::from(memfd_create("cmdline", MemfdFlags::CLOEXEC)?);
        copy.write_all(&text).map_err(|_| Errno::NOMEM)?;
        broker.resolver.reopen(&copy, flags)
    }
}

/// An outsider may be in another run, whose broker has yet to judge its exec. Until then it is
/// traced and does not sleep, and if it is refused it has no arguments by the time that changes.
fn outsiders_arguments(
    call: &Call,
    process: Pid,
    read: impl Fn() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let procfs = &call.broker.procfs;
    for _ in 0..TRIES_MAX {
        let text = read()?;
        let is_judged =
            procfs.profile(process)?.tracer.is_none() || procfs.stat(process)?.state == b'S';
        if is_judged && read()? == text {
            return Ok(text);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(Vec::new())
}

/// `process_vm_readv`.
pub fn read(call: &Call, arguments: [Arg; 6]) -> Outcome {
    copy(call, arguments, |local, remote| (remote, local))
}

/// `process_vm_writev`.
pub fn write(call: &Call, arguments: [Arg; 6]) -> Outcome {
    copy(call, arguments, |local, remote| (local, remote))
}

/// The source or the destination of a copy.
struct Buffers {
    process: Pid,
    thread: Pid,
    /// Last first.
    parts: Vec<(Arg, usize)>,
}

/// If the call went on, the kernel could get to it at any later moment. `order` puts the source first.
fn copy(
    call: &Call,
    [pid, local, locals, remote, remotes, flags]: [Arg; 6],
    order: fn(Buffers, Buffers) -> (Buffers, Buffers),
) -> Outcome {
    let reply = processes::reach_into(call, pid)?;
    if pid.int() <= 0 {
        // The kernel finds the error, or has nothing to copy.
        return Ok(reply);
    }
    if !flags.is_null() || locals.0.max(remotes.0) > messages::VECTORS_MAX as u64 {
        return Err(Errno::INVAL);
    }
    let (broker, other) = (call.broker, processes::named(call, pid)?.ok_or(Errno::PERM)?);
    let buffers = |thread, at, count: Arg| -> Result<Buffers> {
        let process = broker.procfs.profile(thread).map_err(|_| Errno::SRCH)?.process;
        Ok(Buffers { process, thread, parts: messages::vectors(call, at, count.size())? })
    };
    let (mut source, mut destination) =
        order(buffers(call.thread, local, locals)?, buffers(other, remote, remotes)?);
    let mut copied = 0;
    loop {
        destination.parts.retain(|part| part.1 > 0);
        source.parts.retain(|part| part.1 > 0);
        let (Some(to), Some(from)) = (destination.parts.last_mut(), source.parts.last_mut()) else {
            break;
        };
        let mut piece = vec![0; to.1.min(from.1).min(PIECE_MAX)];
        let peek = || broker.procfs.peek(source.thread, from.0.0, &mut piece);
        let step = broker.execs.read_judged(call, source.process, peek).and_then(|size| {
            broker.execs.write_judged(call, destination.process, || {
                call.confirmed()?;
                broker.procfs.poke(destination.thread, to.0.0, &piece[..size])
            })
        });
        let size = if copied == 0 { step? } else { step.unwrap_or(0) };
        copied += size;
        if size < piece.len() {
            break;
        }
        for part in [to, from] {
            *part = (part.0.plus(size), part.1 - size);
        }
    }
    Ok(messages::count(copied))
}
