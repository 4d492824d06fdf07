//! Making and ending processes, and reaching into them.

use std::ffi::{CStr, CString, NulError, c_char, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use rustix::io::Errno;
use rustix::process::Pid;

use super::check;

type Result<T, E = Errno> = std::result::Result<T, E>;

/// The status of a child whose closure panicked.
const PANICKED: u8 = 125;

/// Runs `child` in a copy of this process, which ends with the status that it returns.
///
/// Call it before starting threads: the copy would wait for ever on a lock that one of them held.
pub(crate) fn fork(child: impl FnOnce() -> u8) -> Result<Pid> {
    // SAFETY: the C library makes its own state usable in the copy, which never returns from here.
    let pid = check(unsafe { libc::fork() })?;
    Ok(Pid::from_raw(pid).unwrap_or_else(|| finish(child)))
}

/// Runs `child` in a new process that borrows this one's memory and descriptors, which spares
/// copying them. This thread waits until the child has run a program or has ended.
///
/// The child must close no descriptor that it did not open. It must take no lock, and so allocate
/// nothing, since it can be killed while it holds one.
pub(crate) fn vfork<F: FnMut() -> u8>(mut child: F) -> Result<Pid> {
    extern "C" fn enter<F: FnMut() -> u8>(child: *mut c_void) -> c_int {
        // SAFETY: it points to the closure, whose owner waits.
        finish(unsafe { &mut *child.cast::<F>() })
    }
    /// The C library puts a script's arguments there, a word each. Untouched pages cost nothing.
    const STACK: usize = 8 << 20;
    let mut stack = Vec::<u128>::with_capacity(STACK / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end.cast();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES | libc::SIGCHLD;
    // SAFETY: the child has a stack of its own. It uses the closure and this thread's local
    // storage, but only while this thread is suspended.
    let pid = check(unsafe { libc::clone(enter::<F>, top, flags, (&raw mut child).cast()) })?;
    Pid::from_raw(pid).ok_or(Errno::CHILD)
}

/// C strings, with the list of pointers to them that `execve` takes.
#[derive(Debug)]
pub(crate) struct Strings {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

// SAFETY: the pointers lead to strings that it owns and never changes.
unsafe impl Send for Strings {}
// SAFETY: the same.
unsafe impl Sync for Strings {}

impl Strings {
    pub(crate) fn new(texts: impl Iterator<Item = impl Into<Vec<u8>>>) -> Result<Self, NulError> {
        let owned = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = owned.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
        Ok(Self { pointers, _owned: owned })
    }
}

/// Replaces this process with the program or shell script at `path`, or says why not.
pub(crate) fn execute(path: &CStr, arguments: &Strings, environment: &Strings) -> Errno {
    // SAFETY: each list ends in a null pointer, and its strings outlive the call. Rust's runtime
    // ignores `SIGPIPE`, which the program must not inherit; the default action runs no code.
    let failure = unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::execvpe(path.as_ptr(), arguments.pointers.as_ptr(), environment.pointers.as_ptr())
    };
    check(failure).err().unwrap_or(Errno::NOEXEC)
}

/// Ends a forked process with the status from `child`. Destructors and exit handlers belong to the
/// parent, so none of them runs.
pub(crate) fn finish(child: impl FnOnce() -> u8) -> ! {
    let status = catch_unwind(AssertUnwindSafe(child)).unwrap_or(PANICKED);
    // SAFETY: it takes no pointers and does not return.
    unsafe { libc::_exit(status.into()) }
}

/// Closes `fd` if this process inherited it, as shown by its not being close-on-exec.
pub(crate) fn close_if_inherited(fd: RawFd) {
    // SAFETY: whatever this program opens is close-on-exec, so nothing in it owns any other
    // descriptor above the standard streams.
    unsafe {
        if fd > libc::STDERR_FILENO && libc::fcntl(fd, libc::F_GETFD) == 0 {
            libc::close(fd);
        }
    }
}

/// Copies from `address` in another process, up to the first page that is not mapped.
pub(crate) fn read_memory(of: Pid, address: u64, into: &mut [u8]) -> Result<usize> {
    let ours = libc::iovec { iov_base: into.as_mut_ptr().cast(), iov_len: into.len() };
    let theirs = remote(address, into.len());
    // SAFETY: `ours` describes a slice that may be written, and the kernel checks `theirs`.
    let copied = unsafe {
        libc::process_vm_readv(of.as_raw_pid(), &raw const ours, 1, &raw const theirs, 1, 0)
    };
    check(copied).map(isize::cast_unsigned)
}

/// Copies to `address` in another process.
pub(crate) fn write_memory(of: Pid, address: u64, from: &[u8]) -> Result<usize> {
    let ours = libc::iovec { iov_base: from.as_ptr().cast_mut().cast(), iov_len: from.len() };
    let theirs = remote(address, from.len());
    // SAFETY: `ours` describes a slice that is only read, and callers never name this process.
    let copied = unsafe {
        libc::process_vm_writev(of.as_raw_pid(), &raw const ours, 1, &raw const theirs, 1, 0)
    };
    check(copied).map(isize::cast_unsigned)
}

fn remote(address: u64, length: usize) -> libc::iovec {
    let address = usize::try_from(address).unwrap_or(usize::MAX);
    libc::iovec { iov_base: ptr::without_provenance_mut(address), iov_len: length }
}

/// Returns a process's hard `RLIMIT_LOCKS`, and sets both of its limits to `new` if given.
pub(crate) fn lock_limit(of: Pid, new: Option<u64>) -> Result<u64> {
    let new = new.map(|limit| libc::rlimit { rlim_cur: limit, rlim_max: limit });
    let new = new.as_ref().map_or(ptr::null(), ptr::from_ref);
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `new` is null or points to a limit, and `old` may be written.
    check(unsafe { libc::prlimit(of.as_raw_pid(), libc::RLIMIT_LOCKS, new, &raw mut old) })?;
    Ok(old.rlim_max)
}

/// Another process's soft limit, which rustix cannot read without setting it.
pub(crate) fn soft_limit(of: Pid, resource: rustix::process::Resource) -> Result<u64> {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `old` may be written.
    check(unsafe { libc::prlimit(of.as_raw_pid(), resource as _, ptr::null(), &raw mut old) })?;
    Ok(old.rlim_cur)
}

/// The `prctl` option by which a run reaches its broker. The kernel has no such option.
pub(crate) const BROKER_OPTION: u32 = u32::from_be_bytes(*b"FSAG");

/// Hands `request` to the broker that serves this process, which answers with a new descriptor.
/// `EINVAL` means that there is no broker.
pub(crate) fn ask_broker(request: &[u8]) -> Result<OwnedFd> {
    let option = BROKER_OPTION.cast_signed();
    // SAFETY: the request is only read.
    let fd = check(unsafe { libc::prctl(option, request.as_ptr(), request.len(), 0, 0) })?;
    // A foreign filter may feign success, and then no descriptor was made.
    if fd <= libc::STDERR_FILENO {
        return Err(Errno::INVAL);
    }
    // SAFETY: the broker has just made the descriptor for this call.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
