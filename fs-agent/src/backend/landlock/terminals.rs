//! Tells a caller's own pseudo-terminals from the same user's others.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use super::call::Call;
use super::procfs::{Procfs, field, parse};

/// One reading of a descriptor's `fdinfo`. Two could be of different files.
struct Description {
    mount: u64,
    inode: u64,
    access: OFlags,
    /// The number of the terminal whose master it is.
    master_of: Option<u32>,
}

impl Description {
    fn of(procfs: &Procfs, thread: Pid, fd: i32) -> Result<Self> {
        let info = procfs.read(thread, format_args!("fdinfo/{fd}"))?;
        let flags = str::from_utf8(field(&info, "flags")?).map_err(|_| Errno::INVAL)?;
        let flags = u32::from_str_radix(flags, 8).map_err(|_| Errno::INVAL)?;
        Ok(Self {
            mount: parse(field(&info, "mnt_id")?)?,
            inode: parse(field(&info, "ino")?)?,
            access: OFlags::from_bits_retain(flags) & OFlags::ACCMODE,
            master_of: field(&info, "tty-index").and_then(parse).ok(),
        })
    }
}

/// Whether the caller has either end of `terminal`, which is `/dev/pts/INDEX`, open to read and
/// write. The index is not given again while either is open.
pub(super) fn is_own(call: &Call, terminal: BorrowedFd, index: u32) -> Result<bool> {
    let procfs = &call.broker.procfs;
    let describe = |file: BorrowedFd| Description::of(procfs, call.broker.id, file.as_raw_fd());
    let maker = rustix::fs::open("/dev/ptmx", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let (terminal, maker) = (describe(terminal)?, describe(maker.as_fd())?);
    let is_end = |held: &Description| match held.master_of {
        Some(number) => number == index && [maker.mount, terminal.mount].contains(&held.mount),
        None => (held.mount, held.inode) == (terminal.mount, terminal.inode),
    };
    let descriptors = procfs.descriptors(call.thread)?.into_iter();
    let mut held = descriptors.filter_map(|fd| Description::of(procfs, call.thread, fd).ok());
    Ok(held.any(|held| held.access == OFlags::RDWR && is_end(&held)))
}
