//! Binding and connecting. A unix socket is a way to ask a service to do what the run may not.

use std::cell::OnceCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use bstr::ByteSlice;
use fs_common::rules::{Operation, Reason};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::done;
use crate::backend::landlock::call::{Arg, Call, Outcome, Path};
use crate::backend::landlock::procfs::octal;
use crate::backend::landlock::unconnected::Settings;
use crate::backend::landlock::wall;
use crate::resolve::{Caller, Found, Identity, Location, Status};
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
            let status = Status::of(call.hold(self.0)?)?;
            match call.broker.unconnected.usable(status.identity) {
                Some(socket) => rustix::io::fcntl_dupfd_cloexec(socket, 0),
                None => call.broker.sockets.copy(&status).ok_or(Errno::NOSYS),
            }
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
                let is_closed =
                    |ward: &Arc<crate::resolve::Ward>| ward.confinement().terms().governs_host();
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
    if [SocketType::STREAM, SocketType::SEQPACKET].contains(&kind) {
        call.broker.unconnected.add(call, &file)?;
    } else {
        call.broker.sockets.keep(rustix::io::fcntl_dupfd_cloexec(&file, 0)?)?;
    }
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
        let status = Status::of(call.hold(fd)?)?;
        if let Some(socket) = stream_to_bind(call, fd, status.identity)? {
            return done(bind_unix(call, &socket, &address, name));
        }
        sockets.take(&status)
    };
    let Some(socket) = socket else { return Ok(Reply::Continue) };
    let bound = bind_unix(call, &socket, &address, name);
    if bound.is_err() && !call.broker.kernel.lends_descriptors {
        sockets.keep(socket)?;
    }
    done(bound)
}

/// The broker's copy of an unconnected stream socket, which it first replaces if it is disabled.
fn stream_to_bind(call: &Call, fd: Arg, socket: Identity) -> Result<Option<Arc<OwnedFd>>> {
    let unconnected = &call.broker.unconnected;
    if let Some(usable) = unconnected.usable(socket) {
        return Ok(Some(usable));
    }
    let Some(settings) = unconnected.disabled(socket) else { return Ok(None) };
    replace(call, fd, settings, |fresh| unconnected.add(call, fresh)).map(|it| Some(it.into()))
}

/// Puts a new socket at the caller's `fd`, after `prepare` has succeeded on it.
fn replace(
    call: &Call,
    fd: Arg,
    settings: Settings,
    prepare: impl FnOnce(&OwnedFd) -> Result<()>,
) -> Result<OwnedFd> {
    let flags = call.broker.procfs.descriptor_field(call.thread, fd.int(), "flags")?;
    let flags = SocketFlags::from_bits_retain(octal(flags.as_bytes())?);
    let fresh = settings.make(flags & SocketFlags::NONBLOCK | SocketFlags::CLOEXEC)?;
    prepare(&fresh)?;
    let close_on_exec = flags.contains(SocketFlags::CLOEXEC);
    call.broker.listener.give(call.id, &fresh, Some(fd.uint()), close_on_exec).map(|()| fresh)
}

/// The broker lets go of a socket once it listens. The caller's own call then puts its id on it.
pub fn listen(call: &Call, fd: Arg, backlog: Arg) -> Outcome {
    let identity = Status::of(call.hold(fd)?)?.identity;
    if let Some(socket) = call.broker.unconnected.usable(identity) {
        rustix::net::listen(socket, backlog.int())?;
        call.broker.unconnected.release(identity);
    }
    Ok(Reply::Continue)
}

fn bind_unix(call: &Call, socket: &OwnedFd, address: &[u8], name: &[u8]) -> Result<()> {
    let is_unix = rustix::net::sockopt::socket_domain(socket)? == AddressFamily::UNIX;
    if is_unix && name.first().is_some_and(|&first| first != 0) {
        let path = call.path_from(Arg::new(libc::AT_FDCWD), name.into())?;
        let bind = |text: &[u8]| {
            let bind = || sys::socket::bind(socket.as_fd(), &[&UNIX, text].concat());
            if text.contains(&b'/') { within_folder(call, &path, bind) } else { bind() }
        };
        let made = call.confirmed()?.bind(path.location(), bind)?;
        return call.broker.sockets.note_file(call, made);
    }
    call.confirmed()?;
    sys::socket::bind(socket.as_fd(), address).or_else(|_| {
        call.broker.unconnected.release_bound();
        sys::socket::bind(socket.as_fd(), address)
    })?;
    // Given no name, the kernel picks one.
    let bound = SocketAddrUnix::try_from(rustix::net::getsockname(socket)?).ok();
    match bound.as_ref().and_then(SocketAddrUnix::abstract_name) {
        Some(name) => call.broker.sockets.note_name(call, name, socket),
        None => Ok(()),
    }
}

/// Runs `bind` in a thread that can make a socket only beneath the folder of `path`. The kernel
/// walks the path again, and a second run could have put a link on it.
fn within_folder(call: &Call, path: &Path, bind: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let (folder, name) = path.text.split_at(path.text.rfind_byte(b'/').map_or(0, |at| at + 1));
    let folder = Location { path: &[folder, b"."].concat(), ..path.location() };
    let folder = call.proxy().find(folder, true)?;
    if !call.proxy().allows(Operation::Create, &folder, name) {
        return Err(call.proxy().refuse(Operation::Create, Reason::Unstable));
    }
    let held = rustix::io::fcntl_dupfd_cloexec(folder, 0)?;
    let wall = wall::around_bind(call.broker.kernel, held).map_err(|_| Errno::NOMEM)?;
    std::thread::scope(|scope| {
        let guarded = || wall.raise().map_err(|_| Errno::ACCESS).and_then(|()| bind());
        let thread = std::thread::Builder::new().spawn_scoped(scope, guarded);
        thread.map_err(|_| Errno::NOMEM)?.join().unwrap_or(Err(Errno::IO))
    })
}

pub fn connect(call: &Call, fd: Arg, at: Arg, size: Arg) -> Outcome {
    let socket = Socket::new(fd);
    let destination = Destination::new(call, &socket, at, size)?;
    if !call.broker.kernel.lends_descriptors {
        return connect_without_borrowing(call, fd, &destination);
    }
    if destination.is_left_to(call) {
        return Ok(Reply::Continue);
    }
    done(connect_copy(call, socket.get(call)?, &destination))
}

fn connect_copy(call: &Call, socket: &OwnedFd, to: &Destination) -> Result<()> {
    call.confirmed()?;
    if blocks(socket.as_fd())? {
        call.will_wait();
    }
    sys::socket::connect(socket.as_fd(), &to.address)
}

fn connect_without_borrowing(call: &Call, fd: Arg, to: &Destination) -> Outcome {
    let (unconnected, status) = (&call.broker.unconnected, Status::of(call.hold(fd)?)?);
    if let Some(socket) = unconnected.usable(status.identity) {
        match connect_copy(call, &socket, to) {
            // It was disabled meanwhile.
            Ok(()) if !unconnected.release(status.identity) => {}
            result @ (Ok(()) | Err(Errno::AGAIN | Errno::INTR)) => return done(result),
            Err(error) => {
                unconnected.disable(status.identity);
                return Err(error);
            }
        }
    }
    if let Some(settings) = unconnected.disabled(status.identity) {
        return done(replace(call, fd, settings, |fresh| connect_copy(call, fresh, to)).map(drop));
    }
    // A copy in the broker would keep a datagram socket open.
    drop(call.broker.sockets.take(&status));
    unconnected.before_continuing(call).map(|()| Reply::Continue)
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
