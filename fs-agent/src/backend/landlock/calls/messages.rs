//! Sending, which can name a unix socket just as connecting does.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::SocketType;

use super::sockets::{Destination, Socket, blocks};
use crate::backend::landlock::call::{Arg, Call, Outcome};
use crate::resolve::Caller;
use crate::sys;
use crate::sys::seccomp::Reply;

const HEADER_SIZE: usize = size_of::<libc::msghdr>();
pub(super) const VECTORS_MAX: usize = 1024;
const CONTROL_MAX: usize = 128 << 10;
/// How much of a stream is copied at a time.
const PIECE_MAX: usize = 128 << 10;
/// Far more than a socket's buffer can be made to hold without privileges.
const DATAGRAM_MAX: usize = 16 << 20;

/// A message whose destination has been judged. The rest is still in the caller's memory.
struct Message<'a> {
    to: Destination<'a>,
    data: Data,
    control: (Arg, usize),
}

enum Data {
    Buffer(Arg, usize),
    Vectors(Arg, usize),
}

impl<'a> Message<'a> {
    /// From a `msghdr`.
    fn at(call: &'a Call, from: &Socket, at: Arg) -> Result<Self> {
        let header = call.read(at, HEADER_SIZE)?;
        let [name, size, vectors, count, control, control_size] =
            [0, 1, 2, 3, 4, 5].map(|index| Arg::field(&header, index));
        let size = if name.is_null() { 0 } else { size.int().min(128) };
        Ok(Self {
            to: Destination::new(call, from, name, Arg::new(size))?,
            data: Data::Vectors(vectors, count.size()),
            control: (control, control_size.size()),
        })
    }

    fn send(&self, call: &Call, socket: &OwnedFd, flags: i32) -> Result<usize> {
        // The kernel would send from the broker's copy, after that has been freed.
        if flags & libc::MSG_ZEROCOPY != 0 {
            return Err(Errno::NOBUFS);
        }
        let is_stream = rustix::net::sockopt::socket_type(socket)? == SocketType::STREAM;
        let mut parts = self.parts(call)?;
        let total = parts.iter().fold(0, |total: usize, part| total.saturating_add(part.1));
        if !is_stream && total > DATAGRAM_MAX {
            return Err(Errno::MSGSIZE);
        }
        let (control, _lent) = self.control(call)?;
        let mut sent = 0;
        loop {
            let piece = take(call, &mut parts, if is_stream { PIECE_MAX } else { DATAGRAM_MAX });
            let (address, control) =
                if sent == 0 { (&self.to.address[..], &control[..]) } else { (&[][..], &[][..]) };
            let result = piece.and_then(|piece| {
                call.confirmed()?;
                let count = transmit(call, socket, [address, &piece, control], flags)?;
                Ok((count, count == piece.len()))
            });
            match result {
                Ok((count, true)) if sent + count < total => sent += count,
                Ok((count, _)) => return Ok(sent + count),
                Err(_) if sent > 0 => return Ok(sent),
                Err(Errno::PIPE) if is_stream && flags & libc::MSG_NOSIGNAL == 0 => {
                    return Err(call.fail_with_signal(Errno::PIPE, libc::SIGPIPE));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The buffers, last first.
    fn parts(&self, call: &Call) -> Result<Vec<(Arg, usize)>> {
        match self.data {
            Data::Buffer(at, size) => Ok(vec![(at, size)]),
            Data::Vectors(_, count) if count > VECTORS_MAX => Err(Errno::MSGSIZE),
            Data::Vectors(at, count) => vectors(call, at, count),
        }
    }

    /// The control messages as the broker must send them, and the descriptors that they name.
    fn control(&self, call: &Call) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        const HEADER: usize = size_of::<libc::cmsghdr>();
        if self.control.1 > CONTROL_MAX {
            return Err(Errno::NOBUFS);
        }
        let (mut control, mut lent) = (call.read(self.control.0, self.control.1)?, Vec::new());
        let mut start = 0;
        while let Some(header) = control.get(start..start + HEADER) {
            let (size, both) = (Arg::field(header, 0).size(), Arg::field(header, 1));
            let body = control.get_mut(start + HEADER..start.saturating_add(size));
            let numbers = body.ok_or(Errno::INVAL)?.as_chunks_mut().0;
            match (both.int(), Arg(both.0 >> 32).int(), numbers) {
                // Every number must be replaced, or it would name a descriptor of the broker's.
                (libc::SOL_SOCKET, libc::SCM_RIGHTS, numbers) => {
                    for number in numbers {
                        let file = call.borrow(i32::from_ne_bytes(*number))?;
                        *number = file.as_raw_fd().to_ne_bytes();
                        lent.push(file);
                    }
                }
                // The kernel lets a sender claim no process id but its own.
                (libc::SOL_SOCKET, libc::SCM_CREDENTIALS, [process, ..]) => {
                    *process = call.broker.id.as_raw_pid().to_ne_bytes();
                }
                _ => {}
            }
            start += size.next_multiple_of(8);
        }
        Ok((control, lent))
    }
}

/// The buffers in a list of `iovec`s, last first.
pub(super) fn vectors(call: &Call, at: Arg, count: usize) -> Result<Vec<(Arg, usize)>> {
    let part = |vector| (Arg::field(vector, 0), Arg::field(vector, 1).size());
    Ok(call.read(at, 16 * count)?.chunks(16).rev().map(part).collect())
}

/// Copies up to `most` bytes off the end of `parts`.
fn take(call: &Call, parts: &mut Vec<(Arg, usize)>, most: usize) -> Result<Vec<u8>> {
    let mut piece = Vec::new();
    while let Some((at, size)) = parts.pop() {
        let (start, taken) = (piece.len(), size.min(most - piece.len()));
        piece.resize(start + taken, 0);
        call.read_into(at, &mut piece[start..])?;
        if taken < size {
            parts.push((at.plus(taken), size - taken));
            break;
        }
    }
    Ok(piece)
}

fn transmit(
    call: &Call,
    socket: &OwnedFd,
    [to, data, control]: [&[u8]; 3],
    flags: i32,
) -> Result<usize> {
    let mut room = [rustix::event::PollFd::new(socket, rustix::event::PollFlags::OUT)];
    if flags & libc::MSG_DONTWAIT == 0
        && rustix::event::poll(&mut room, Some(&rustix::event::Timespec::default())) == Ok(0)
        && blocks(socket.as_fd())?
    {
        call.will_wait();
    }
    sys::socket::send(socket.as_fd(), to, data, control, flags | libc::MSG_NOSIGNAL)
}

fn deliver(call: &Call, socket: &Socket, message: &Message, flags: Arg) -> Outcome {
    if message.to.is_left_to(call) {
        return Ok(Reply::Continue);
    }
    message.send(call, socket.get(call)?, flags.int()).map(count)
}

pub fn send_to(call: &Call, [fd, data, size, flags, to, to_size]: [Arg; 6]) -> Outcome {
    let socket = Socket::new(fd);
    let (to, data) =
        (Destination::new(call, &socket, to, to_size)?, Data::Buffer(data, size.size()));
    deliver(call, &socket, &Message { to, data, control: (Arg(0), 0) }, flags)
}

pub fn send_one(call: &Call, fd: Arg, header: Arg, flags: Arg) -> Outcome {
    let socket = Socket::new(fd);
    deliver(call, &socket, &Message::at(call, &socket, header)?, flags)
}

/// As in the kernel, an error after the first message only cuts the count short.
pub fn send_many(call: &Call, fd: Arg, first: Arg, wanted: Arg, flags: Arg) -> Outcome {
    let wanted = (wanted.uint() as usize).min(VECTORS_MAX);
    let header = |index| first.plus(index * size_of::<libc::mmsghdr>());
    let (socket, mut messages) = (Socket::new(fd), Vec::new());
    for index in 0..wanted {
        match Message::at(call, &socket, header(index)) {
            Ok(message) => messages.push(message),
            Err(error) if index == 0 || !call.broker.kernel.lends_descriptors => return Err(error),
            Err(_) => break,
        }
    }
    if messages.len() == wanted && messages.iter().all(|message| message.to.is_left_to(call)) {
        return Ok(Reply::Continue);
    }
    let socket = socket.get(call)?;
    for (index, message) in messages.iter().enumerate() {
        let report = |size| {
            let size = u32::try_from(size).unwrap_or(u32::MAX).to_ne_bytes();
            call.write(header(index).plus(HEADER_SIZE), &size)
        };
        match message.send(call, socket, flags.int()).and_then(report) {
            Ok(()) => {}
            Err(error) if index == 0 => return Err(error),
            Err(_) => return Ok(count(index)),
        }
    }
    Ok(count(messages.len()))
}

pub(super) fn count(count: usize) -> Reply {
    Reply::Value(count.try_into().unwrap_or(i64::MAX))
}
