//! Binding and connecting. A unix socket is a way to ask a service to do what the run may not.

use std::cell::OnceCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use fs_common::rules::{Operation, Reason};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::done;
use crate::backend::landlock::call::{Arg, Call, Outcome};
use crate::resolve::{Caller, Found, Status};
use crate::sys;
use crate::sys::seccomp::Reply;

#[expect(clippy::cast_possible_truncation, reason = "it is 1")]
const UNIX: [u8; 2] = (libc::AF_UNIX as u16).to_ne_bytes();
const ADDRESS_MAX: usize = size_of::<libc::sockaddr_storage>();

/// The caller's socket, borrowed at most once, so that the one that is judged is the one used.
pub(super) struct Socket(Arg, OnceCell<Result<OwnedFd>>);

impl Socket {
    pub(super) fn new(fd: Arg) -> Self {
        Self(fd, OnceCell::new())
    }

    pub(super) fn get(&self, call: &Call) -> Result<&OwnedFd> {
        let borrow = || {
            if call.broker.kernel.lends_descriptors {
                return call.borrow(self.0.int());
            }
            call.broker.sockets.copy(&Status::of(call.hold(self.0)?)?).ok_or(Errno::NOSYS)
        };
        self.1.get_or_init(borrow).as_ref().map_err(|&error| error)
    }
}

/// An address that the run may reach.
pub(super) struct Destination<'a> {
    /// What the broker must give the kernel to get there.
    pub(super) address: Vec<u8>,
    /// Whether it is a unix socket that is not the run's own.
    is_foreign: bool,
    /// The socket that `address` leads to, through its descriptor.
    _held: Option<Found<'a>>,
}

impl<'a> Destination<'a> {
    /// Reads an address and judges it.
    pub(super) fn new(call: &'a Call, from: &Socket, at: Arg, size: Arg) -> Result<Self> {
        let address = read_address(call, at, size)?;
        let depth = call.layer.wards.len();
        match unix_name(&address) {
            None | Some([]) => Ok(Self { address, is_foreign: false, _held: None }),
            Some([0, name @ ..]) => {
                let from = match from.get(call) {
                    Err(Errno::NOSYS) if !call.broker.kernel.lends_descriptors => None,
                    from => Some(from?),
                };
                let owners = call.broker.sockets.owners_of_name(call, from, name)?;
                let is_closed = |ward: &std::sync::Arc<crate::resolve::Ward>| {
                    ward.confinement().terms().governs_host()
                };
                if call.layer.wards[owners..].iter().any(is_closed) {
                    return Err(call.proxy().refuse_from(
                        owners,
                        Operation::Connect,
                        Reason::ForeignSocket,
                    ));
                }
                Ok(Self { address, is_foreign: owners < depth, _held: None })
            }
            Some(path) => {
                let path = call.path_from(Arg::new(libc::AT_FDCWD), path.into())?;
                let socket = call.proxy().find(path.location(), true)?;
                let owners = call.broker.sockets.owners_of_file(call, socket.status());
                call.proxy().judge_connect(&socket, owners)?;
                let address = [&UNIX, socket.handle().as_os_str().as_bytes()].concat();
                Ok(Self { address, is_foreign: owners < depth, _held: Some(socket) })
            }
        }
    }

    /// Whether the caller should make the call itself, though it could change the address first.
    /// That is safe behind a wall that seals sockets, and all there is if nothing can be borrowed.
    pub(super) fn is_left_to(&self, call: &Call) -> bool {
        let kernel = call.broker.kernel;
        !kernel.lends_descriptors || (kernel.seals_sockets() && !self.is_foreign)
    }
}

/// Where the broker cannot borrow a socket in order to bind it, it makes each and keeps a copy.
pub fn make(call: &Call, kind: Arg, protocol: Arg) -> Outcome {
    let flags = SocketFlags::from_bits_retain(kind.uint() & !0xf);
    let protocol = std::num::NonZero::new(protocol.uint()).map(rustix::net::Protocol::from_raw);
    let kind = SocketType::from_raw(kind.uint() & 0xf);
    let file = rustix::net::socket_with(
        AddressFamily::UNIX,
        kind,
        flags | SocketFlags::CLOEXEC,
        protocol,
    )?;
    call.broker.sockets.keep(rustix::io::fcntl_dupfd_cloexec(&file, 0)?)?;
    Ok(Reply::File { file, close_on_exec: flags.contains(SocketFlags::CLOEXEC) })
}

pub fn bind(call: &Call, fd: Arg, at: Arg, size: Arg) -> Outcome {
    let address = read_address(call, at, size)?;
    // Whatever the caller turns this into, the wall lets it make no file.
    let Some(name) = unix_name(&address) else { return Ok(Reply::Continue) };
    let sockets = &call.broker.sockets;
    let socket = if call.broker.kernel.lends_descriptors {
        Some(call.borrow(fd.int())?)
    } else {
        sockets.take(&Status::of(call.hold(fd)?)?)
    };
    let Some(socket) = socket else { return Ok(Reply::Continue) };
    let bound = bind_unix(call, &socket, &address, name);
    if bound.is_err() && !call.broker.kernel.lends_descriptors {
        sockets.keep(socket)?;
    }
    done(bound)
}

fn bind_unix(call: &Call, socket: &OwnedFd, address: &[u8], name: &[u8]) -> Result<()> {
    let is_unix = rustix::net::sockopt::socket_domain(socket)? == AddressFamily::UNIX;
    if is_unix && name.first().is_some_and(|&first| first != 0) {
        let path = call.path_from(Arg::new(libc::AT_FDCWD), name.into())?;
        let bind = |path: &[u8]| sys::socket::bind(socket.as_fd(), &[&UNIX, path].concat());
        let made = call.confirmed()?.bind(path.location(), bind)?;
        return call.broker.sockets.note_file(call, made);
    }
    call.confirmed()?;
    sys::socket::bind(socket.as_fd(), address)?;
    // Given no name, the kernel picks one.
    let bound = SocketAddrUnix::try_from(rustix::net::getsockname(socket)?).ok();
    match bound.as_ref().and_then(SocketAddrUnix::abstract_name) {
        Some(name) => call.broker.sockets.note_name(call, name, socket),
        None => Ok(()),
    }
}

pub fn connect(call: &Call, fd: Arg, at: Arg, size: Arg) -> Outcome {
    let socket = Socket::new(fd);
    let destination = Destination::new(call, &socket, at, size)?;
    if !call.broker.kernel.lends_descriptors {
        // A copy in the broker would keep the peer from ever seeing the end.
        drop(call.broker.sockets.take(&Status::of(call.hold(fd)?)?));
    }
    if destination.is_left_to(call) {
        return Ok(Reply::Continue);
    }
    let socket = socket.get(call)?;
    call.confirmed()?;
    if blocks(socket.as_fd())? {
        call.will_wait();
    }
    done(sys::socket::connect(socket.as_fd(), &destination.address))
}

pub(super) fn blocks(socket: BorrowedFd) -> Result<bool> {
    Ok(!rustix::fs::fcntl_getfl(socket)?.contains(OFlags::NONBLOCK))
}

fn read_address(call: &Call, at: Arg, size: Arg) -> Result<Vec<u8>> {
    let size = usize::try_from(size.int()).ok().filter(|&size| size <= ADDRESS_MAX);
    call.read(at, size.ok_or(Errno::INVAL)?)
}

/// The path in a unix address, or its abstract name after a NUL. `None` for any other address,
/// and for one so long that the kernel refuses it.
fn unix_name(address: &[u8]) -> Option<&[u8]> {
    let name =
        address.strip_prefix(&UNIX).filter(|_| address.len() <= size_of::<libc::sockaddr_un>())?;
    if name.starts_with(&[0]) { Some(name) } else { name.split(|&byte| byte == 0).next() }
}
