//! Thin, safe wrappers for the system calls that no dependency offers. All `unsafe` is here.

#![expect(unsafe_code, reason = "the system layer")]

use rustix::io::Errno;

pub(crate) mod file;
pub(crate) mod handle;
pub(crate) mod mapping;
pub(crate) mod memory;
pub(crate) mod peer;
pub(crate) mod process;
pub(crate) mod seccomp;
pub(crate) mod signal;
pub(crate) mod socket;
pub(crate) mod trace;
pub(crate) mod umask;

/// Turns a C library call's -1 into its error.
fn check<T: PartialEq + From<i8>>(result: T) -> Result<T, Errno> {
    if result == T::from(-1) {
        return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
    }
    Ok(result)
}
