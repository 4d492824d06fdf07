//! Seccomp filters, and the listener through which their calls are answered.

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{c_long, c_ulong, sock_filter};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::check;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`, from Linux 6.6.
const SYNC_WAKE_UP: c_ulong = 1;

/// Puts this thread under `filter`, which must not ask for a listener.
pub(crate) fn install(filter: &[sock_filter]) -> Result<()> {
    load(filter, 0).map(drop)
}

fn load(filter: &[sock_filter], flags: c_ulong) -> Result<c_long> {
    let len = u16::try_from(filter.len()).map_err(|_| Errno::TOOBIG)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut() };
    // A filter is no reason to turn on the processor's slow modes.
    let (mode, flags) =
        (libc::SECCOMP_SET_MODE_FILTER, flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: the kernel only reads the `len` instructions that `program` points to.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) })
}

/// Carries a listener from a child to the parent that shares its descriptors. The child could not
/// send it, since its `sendmsg` would wait for that very listener.
#[derive(Debug)]
pub(crate) struct Courier(PipeReader, PipeWriter);

impl Courier {
    pub(crate) fn new() -> std::io::Result<Self> {
        std::io::pipe().map(|(reader, writer)| Self(reader, writer))
    }

    /// In the child: installs `filter`, and hands its listener over.
    pub(crate) fn install(&self, filter: &[sock_filter]) -> Result<()> {
        // Once a call has been received, only a fatal signal should take it back: the broker may
        // already have carried it out.
        let flags =
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
        let words = [load(filter, flags)?, rustix::process::getpid().as_raw_pid().into()];
        (&self.1).write_all(bytemuck::bytes_of(&words)).map_err(|_| Errno::PIPE)
    }

    /// In the parent: waits for the listener, and returns it with the child's id.
    pub(crate) fn receive(&self) -> Result<(Listener, Pid)> {
        let mut words: [c_long; 2] = [0; 2];
        (&self.0).read_exact(bytemuck::bytes_of_mut(&mut words)).map_err(|_| Errno::PIPE)?;
        let [Ok(fd), Ok(child)] = words.map(i32::try_from) else { return Err(Errno::INVAL) };
        // SAFETY: the child made it in the shared table and keeps no handle to it. Without this
        // flag, which older kernels lack, the broker is only slower; it is passed by value.
        let listener = unsafe {
            libc::ioctl(fd, libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP);
            Listener(OwnedFd::from_raw_fd(fd))
        };
        Ok((listener, Pid::from_raw(child).ok_or(Errno::INVAL)?))
    }
}

/// A system call that waits for its answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Notice {
    pub(crate) id: u64,
    pub(crate) thread: Pid,
    pub(crate) number: c_long,
    pub(crate) arguments: [u64; 6],
}

/// How a call succeeds.
#[derive(Debug)]
pub(crate) enum Reply {
    /// It returns this.
    Value(i64),
    /// It returns a new descriptor for this file.
    File { file: OwnedFd, close_on_exec: bool },
    /// The kernel carries it out, reading the caller's memory afresh.
    Continue,
    /// It goes on waiting, for another thread's answer.
    Later,
}

/// The answering end of a filter.
#[derive(Debug)]
pub(crate) struct Listener(OwnedFd);

impl Listener {
    /// Waits for a call. `ENOENT` means that it was withdrawn, or that nobody is left.
    pub(crate) fn receive(&self) -> Result<Notice> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut notice = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: the request fills in a `seccomp_notif`.
        check(unsafe { libc::ioctl(self.fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice) })?;
        let thread = Pid::from_raw(notice.pid.cast_signed()).ok_or(Errno::NOENT)?;
        let (number, arguments) = (notice.data.nr.into(), notice.data.args);
        Ok(Notice { id: notice.id, thread, number, arguments })
    }

    /// Whether the call still waits, so that its thread's id has not passed to another.
    pub(crate) fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: the request reads a `u64`.
        unsafe { libc::ioctl(self.fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &raw const id) == 0 }
    }

    /// Answers a call. If its thread has been killed, nothing happens.
    pub(crate) fn answer(&self, id: u64, reply: Result<Reply>) {
        let mut response = libc::seccomp_notif_resp { id, val: 0, error: 0, flags: 0 };
        match reply {
            Ok(Reply::Value(value)) => response.val = value,
            Ok(Reply::Later) => return,
            Ok(Reply::Continue) => response.flags = 1,
            Ok(Reply::File { file, close_on_exec }) => {
                match self.give(id, &file, None, close_on_exec) {
                    Ok(()) => return,
                    Err(error) => response.error = -error.raw_os_error(),
                }
            }
            Err(error) => response.error = -error.raw_os_error(),
        }
        // SAFETY: the request reads a `seccomp_notif_resp`.
        let send = || unsafe {
            libc::ioctl(self.fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response)
        };
        let _ = rustix::io::retry_on_intr(|| check(send()));
    }

    /// Gives the caller a descriptor for `file`. It replaces the one numbered `at`; without that, a
    /// free number is taken and returned to the caller in the same step.
    pub(crate) fn give(
        &self,
        id: u64,
        file: &OwnedFd,
        at: Option<u32>,
        close_on_exec: bool,
    ) -> Result<()> {
        const SET_NUMBER: u32 = 1;
        const SEND: u32 = 2;
        let request = libc::seccomp_notif_addfd {
            id,
            flags: if at.is_some() { SET_NUMBER } else { SEND },
            srcfd: file.as_raw_fd().cast_unsigned(),
            newfd: at.unwrap_or(0),
            newfd_flags: if close_on_exec { libc::O_CLOEXEC.cast_unsigned() } else { 0 },
        };
        // SAFETY: the request reads a `seccomp_notif_addfd`.
        let added =
            unsafe { libc::ioctl(self.fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) };
        check(added).map(drop)
    }

    fn fd(&self) -> i32 {
        self.0.as_raw_fd()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
