//! File calls that are too new or too loosely typed for a library.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{c_int, c_long};
use rustix::io::{Errno, Result};

use super::check;

/// `file_setattr`, from Linux 6.17, on every architecture.
pub(crate) const SYS_FILE_SETATTR: c_long = 469;

/// The kernel's Landlock ABI version.
pub(crate) fn landlock_abi() -> Result<c_long> {
    const VERSION: u32 = 1;
    // SAFETY: asked for the version, it reads no memory.
    check(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, VERSION) })
}

/// An ioctl that sets inode flags from an argument with no pointers in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FlagsRequest {
    request: u32,
    size: usize,
}

impl FlagsRequest {
    const SIZE_MAX: usize = 28;

    pub(crate) fn new(request: u32) -> Result<Self> {
        let size = match request {
            // FS_IOC_SETFLAGS takes an `int`, whatever its number says.
            0x4008_6602 => 4,
            0x401c_5820 => Self::SIZE_MAX, // FS_IOC_FSSETXATTR
            0x4008_941a => 8,              // BTRFS_IOC_SUBVOL_SETFLAGS
            0x6609 => 0,                   // EXT4_IOC_MIGRATE
            // Encryption and verity, which a filesystem is free not to support.
            0x800c_6613 | 0x4080_6685 => return Err(Errno::OPNOTSUPP),
            _ => return Err(Errno::NOTTY),
        };
        Ok(Self { request, size })
    }

    /// How many bytes its argument has.
    pub(crate) fn size(self) -> usize {
        self.size
    }

    /// Makes it on a regular file or a folder.
    pub(crate) fn make(self, file: BorrowedFd, argument: &[u8]) -> Result<()> {
        let mut copy = [0; Self::SIZE_MAX];
        copy.iter_mut().zip(argument).for_each(|(to, from)| *to = *from);
        // SAFETY: each of these requests touches at most `SIZE_MAX` bytes.
        let result = unsafe {
            libc::syscall(libc::SYS_ioctl, file.as_raw_fd(), self.request, &raw mut copy)
        };
        check(result).map(drop)
    }
}

/// `file_setattr`, following links.
pub(crate) fn set_attributes(path: &CStr, attributes: &[u8]) -> Result<()> {
    let (path, at, size) = (path.as_ptr(), attributes.as_ptr(), attributes.len());
    // SAFETY: the kernel only reads the path and the slice.
    check(unsafe { libc::syscall(SYS_FILE_SETATTR, libc::AT_FDCWD, path, at, size, 0) }).map(drop)
}

pub(crate) fn fanotify_mark(group: BorrowedFd, flags: u32, mask: u64, path: &CStr) -> Result<()> {
    let (group, here): (c_int, c_int) = (group.as_raw_fd(), libc::AT_FDCWD);
    // SAFETY: the kernel only reads the path.
    check(unsafe { libc::fanotify_mark(group, flags, mask, here, path.as_ptr()) }).map(drop)
}

/// Takes a read lock on one byte. It belongs to the open file, and so to every copy of `file`.
pub(crate) fn lock_byte(file: BorrowedFd, offset: i64) -> Result<()> {
    // SAFETY: zeros are a read lock counted from the start, and the kernel only reads the structure.
    unsafe {
        let lock = libc::flock { l_start: offset, l_len: 1, ..std::mem::zeroed() };
        check(libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock)).map(drop)
    }
}
