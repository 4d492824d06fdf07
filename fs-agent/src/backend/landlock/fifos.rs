//! Opens of FIFOs that wait for the other end. Each takes one descriptor, and no thread.
//!
//! An end that the run opens is seen at once, and one that an outsider opens at the next look.

use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};
use rustix::process::{Pid, Resource, getrlimit};

use super::broker::Broker;
use super::call::Call;
use super::{lock, pool};
use crate::resolve::{Identity, Status};
use crate::sys::seccomp::Reply;
use crate::sys::signal;

/// How many of the broker's descriptors are kept free for other calls.
const RESERVE: u64 = 64;

#[derive(Debug, Default)]
pub(super) struct Fifos(Mutex<Vec<Waiter>>);

#[derive(Debug)]
struct Waiter {
    call: u64,
    thread: Pid,
    flags: OFlags,
    fifo: Identity,
    /// A reader's end, which is open already. For a writer, an `O_PATH` descriptor.
    file: OwnedFd,
    /// At how many looks in a row the caller had a signal waiting.
    signalled: u32,
}

impl Fifos {
    /// Has `call` answered once the `held` FIFO has its other end.
    pub(super) fn open(&self, call: &Call, held: OwnedFd, flags: OFlags) -> Result<()> {
        let (fifo, mut waiters) = (Status::of(&held)?.identity, lock(&self.0));
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let has_partner =
            waiters.iter().any(|it| it.fifo == fifo && writes(it.flags) != writes(flags));
        if !has_partner && waiters.len() as u64 >= limit - RESERVE.min(limit / 2) {
            return Err(Errno::NFILE);
        }
        let reopen = || call.broker.resolver.reopen(&held, flags | OFlags::NONBLOCK);
        let file = if writes(flags) { held } else { reopen()? };
        waiters.push(Waiter {
            call: call.id,
            thread: call.thread,
            flags,
            fifo,
            file,
            signalled: 0,
        });
        drop(waiters);
        self.look(call.broker, Some(fifo));
        pool::wake_watchman(call.broker);
        Ok(())
    }

    /// Answers the waiters of `fifo` that can go on. With `None` it looks at all, and at their
    /// signals too. Returns whether any is left.
    pub(super) fn look(&self, broker: &Broker, fifo: Option<Identity>) -> bool {
        let (mut waiters, mut answers) = (lock(&self.0), Vec::new());
        let is_meant = |waiter: &Waiter| fifo.is_none_or(|it| it == waiter.fifo);
        waiters.retain(|it| !is_meant(it) || broker.listener.is_waiting(it.call));
        // Writers come first, so that the readers find them.
        for turn in [true, false] {
            waiters.retain_mut(|it| {
                if !is_meant(it) || writes(it.flags) != turn {
                    return true;
                }
                let mut file = it.try_open(broker).transpose();
                if file.is_none()
                    && fifo.is_none()
                    && pool::is_signalled(broker, it.thread, &mut it.signalled)
                {
                    file = Some(Err(broker.tracer.interrupted(it.thread)));
                }
                let Some(file) = file else { return true };
                let close_on_exec = it.flags.contains(OFlags::CLOEXEC);
                answers.push((
                    it.call,
                    it.thread,
                    file.map(|file| Reply::File { file, close_on_exec }),
                ));
                false
            });
        }
        let is_any_left = !waiters.is_empty();
        drop(waiters);
        for (call, thread, outcome) in answers {
            // An interrupt that is meant for this thread's own call would spoil the handing over.
            signal::while_blocked(|| pool::answer(broker, call, thread, outcome));
        }
        is_any_left
    }
}

impl Waiter {
    fn try_open(&self, broker: &Broker) -> Result<Option<OwnedFd>> {
        let file = if writes(self.flags) {
            match broker.resolver.reopen(&self.file, self.flags | OFlags::NONBLOCK) {
                Err(Errno::NXIO) => return Ok(None),
                file => file?,
            }
        } else if has_had_writer(&self.file)? {
            rustix::io::fcntl_dupfd_cloexec(&self.file, 0)?
        } else {
            return Ok(None);
        };
        rustix::fs::fcntl_setfl(&file, rustix::fs::fcntl_getfl(&file)? - OFlags::NONBLOCK)?;
        Ok(Some(file))
    }
}

fn writes(flags: OFlags) -> bool {
    flags.contains(OFlags::WRONLY)
}

/// `poll` shows a writer that has written or left. `tee` takes no data, and would wait for one that
/// is still there.
fn has_had_writer(reader: &OwnedFd) -> Result<bool> {
    let (_keep_open, scratch) = pipe_with(PipeFlags::CLOEXEC)?;
    Ok(tee(reader, &scratch, 1, SpliceFlags::NONBLOCK) != Ok(0)
        || poll(&mut [PollFd::new(reader, PollFlags::IN)], Some(&Timespec::default())) == Ok(1))
}
