//! File handles, which tell a file from an earlier one that had its inode number.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;

/// `MAX_HANDLE_SZ`.
const SIZE_MAX: u32 = 128;

/// A `struct file_handle` with room for any handle.
#[repr(C)]
struct Handle {
    size: u32,
    kind: i32,
    bytes: [u8; SIZE_MAX as usize],
}

/// The handle of an open or held file. Overlayfs, among others, has none.
pub fn of(file: BorrowedFd) -> Result<Box<[u8]>, Errno> {
    let (mut handle, mut mount) = (Handle { size: SIZE_MAX, kind: 0, bytes: [0; _] }, 0_i32);
    // SAFETY: the path is a C string, and the kernel writes at most `size` bytes after the header.
    super::check(unsafe {
        libc::syscall(
            libc::SYS_name_to_handle_at,
            file.as_raw_fd(),
            c"".as_ptr(),
            &raw mut handle,
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    })?;
    Ok(handle.bytes.get(..handle.size as usize).ok_or(Errno::OVERFLOW)?.into())
}
