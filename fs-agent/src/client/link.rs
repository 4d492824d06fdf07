//! A launcher's connection, on which no call blocks for longer than its caller allows.
//!
//! Its requests begin with a space. The daemon then sends a space now and then while it works on
//! one, so a slow answer can be told from a daemon that has stopped.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bstr::ByteSlice;
use bytes::{Buf, BytesMut};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use serde::de::DeserializeOwned;

use super::{ClientError, encode};
use crate::events::Event;
use crate::protocol::{Reply, Request};

/// Silence is counted in steps, so that a pause of the whole machine counts only once.
pub(super) const STEP: Duration = Duration::from_millis(250);

static HAS_TIMED_OUT: AtomicBool = AtomicBool::new(false);

/// Whether this process has waited for the daemon in vain, and so should not wait again.
pub(super) fn has_timed_out() -> bool {
    HAS_TIMED_OUT.load(Ordering::Relaxed)
}

#[derive(Debug)]
pub(super) struct Link {
    socket: UnixStream,
    unsent: BytesMut,
    received: BytesMut,
    /// So much of `received` holds no newline.
    searched: usize,
}

/// What came of one wait.
pub(super) enum Progress<T> {
    Answer(T),
    /// The daemon took or sent something, but no answer.
    Busy,
    Silent,
    /// The other descriptor became readable.
    Interrupted,
}

impl Link {
    pub(super) fn connect(path: &Path) -> Result<Self, ClientError> {
        let open = || {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            connect(&socket, &SocketAddrUnix::new(path)?).map(|()| socket)
        };
        let socket = open().map_err(|error| ClientError::Unreachable(path.into(), error.into()))?;
        let (unsent, received) = Default::default();
        Ok(Self { socket: socket.into(), unsent, received, searched: 0 })
    }

    /// Queues `request`. [`Self::advance`] sends it.
    pub(super) fn queue(&mut self, request: &Request) -> Result<(), ClientError> {
        self.unsent.extend_from_slice(b" ");
        self.unsent.extend_from_slice(&encode(request)?);
        Ok(())
    }

    /// Sends `request` and waits for its answer, unless the daemon is silent for `limit`.
    pub(super) fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        limit: Duration,
    ) -> Result<T, ClientError> {
        self.queue(request)?;
        let mut silence = Duration::ZERO;
        while silence < limit {
            silence = match self.advance(Some(STEP), None, &mut drop)? {
                Progress::Answer(answer) => return Ok(answer),
                Progress::Silent => silence + STEP,
                Progress::Busy | Progress::Interrupted => Duration::ZERO,
            };
        }
        HAS_TIMED_OUT.store(true, Ordering::Relaxed);
        Err(ClientError::Silent(limit))
    }

    /// Waits for at most `limit` until it can send or receive, and does so once.
    pub(super) fn advance<T: DeserializeOwned>(
        &mut self,
        limit: Option<Duration>,
        interrupt: Option<BorrowedFd<'_>>,
        on_event: &mut impl FnMut(Event),
    ) -> Result<Progress<T>, ClientError> {
        let wanted =
            if self.unsent.is_empty() { PollFlags::IN } else { PollFlags::IN | PollFlags::OUT };
        let mut watched = vec![PollFd::new(&self.socket, wanted)];
        watched.extend(interrupt.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let ready = rustix::io::retry_on_intr(|| poll(&mut watched, limit.as_ref()));
        if ready.map_err(io::Error::from)? == 0 {
            return Ok(Progress::Silent);
        }
        if watched.get(1).is_some_and(|other| !other.revents().is_empty()) {
            return Ok(Progress::Interrupted);
        }
        self.transfer()?;
        while let Some(end) = self.received[self.searched..].find_byte(b'\n') {
            let line = self.received.split_to(std::mem::take(&mut self.searched) + end + 1);
            match serde_json::from_slice(&line)? {
                Reply::Ok(answer) => return Ok(Progress::Answer(answer)),
                Reply::Error(failure) => return Err(failure.into()),
                Reply::Event(event) => on_event(*event),
            }
        }
        self.searched = self.received.len();
        Ok(Progress::Busy)
    }

    fn transfer(&mut self) -> io::Result<()> {
        if !self.unsent.is_empty() {
            match self.socket.write(&self.unsent) {
                Ok(sent) => self.unsent.advance(sent),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // A daemon that turns a connection away says why before it hangs up.
                Err(_) => self.unsent.clear(),
            }
        }
        let mut bytes = [0; 16 << 10];
        match self.socket.read(&mut bytes) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(read) => self.received.extend_from_slice(&bytes[..read]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
