//! Tells a caller's own pseudo-terminals from the same user's others.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use fs_common::rules::Operation;
use rustix::fs::{Mode, OFlags};
use rustix::io::Result;
use rustix::process::Pid;

use super::call::Call;
use super::procfs::{Procfs, field, octal, parse};
use crate::resolve::Found;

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
        let flags = octal(field(&info, "flags")?)?;
        Ok(Self {
            mount: parse(field(&info, "mnt_id")?)?,
            inode: parse(field(&info, "ino")?)?,
            access: OFlags::from_bits_retain(flags) & (OFlags::ACCMODE | OFlags::PATH),
            master_of: field(&info, "tty-index").and_then(parse).ok(),
        })
    }
}

/// Whether the caller has either end of `terminal` open for `operation`. Its `index` is not given
/// again while either is open.
pub(super) fn is_own(
    call: &Call,
    terminal: &Found,
    index: u32,
    operation: Operation,
) -> Result<bool> {
    let procfs = &call.broker.procfs;
    let describe = |file: BorrowedFd| Description::of(procfs, call.broker.id, file.as_raw_fd());
    let maker = rustix::fs::open("/dev/ptmx", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    // Every devpts counts from 0.
    let is_beside_maker =
        terminal.name().path().is_some_and(|it| *it == format!("/dev/pts/{index}"));
    let (terminal, maker) = (describe(terminal.as_fd())?, describe(maker.as_fd())?);
    let is_end = |held: &Description| match held.master_of {
        Some(number) => {
            number == index
                && (held.mount == terminal.mount || held.mount == maker.mount && is_beside_maker)
        }
        None => (held.mount, held.inode) == (terminal.mount, terminal.inode),
    };
    let enough = if operation == Operation::Read { OFlags::RDONLY } else { OFlags::WRONLY };
    let descriptors = procfs.descriptors(call.thread)?.into_iter();
    let mut held = descriptors.filter_map(|fd| Description::of(procfs, call.thread, fd).ok());
    Ok(held.any(|held| [enough, OFlags::RDWR].contains(&held.access) && is_end(&held)))
}
