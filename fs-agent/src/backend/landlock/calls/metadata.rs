//! Modes, owners, times, attributes and flags, none of which Landlock guards.

use std::os::fd::AsFd;

use fs_common::rules::{Operation, Reason};
use rustix::fs::{AtFlags, CWD, FileType, Gid, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};
use rustix::path::Arg as _;

use super::files::permissions;
use super::{Target, done};
use crate::backend::landlock::call::{Arg, Call, Outcome};
use crate::resolve::{CASEFOLD, Found};
use crate::sys::file::{self, FlagsRequest};

/// `FS_IOC_SETFLAGS`.
const SET_FLAGS: u32 = 0x4008_6602;
const XATTR_NAME_MAX: usize = 255;
const XATTR_SIZE_MAX: usize = 65536;

/// How a call writes its two times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "it has only the newest call"))]
pub enum Clock {
    Seconds,
    Microseconds,
    Nanoseconds,
}

fn change(
    call: &Call,
    operation: Operation,
    target: Target,
    act: impl FnOnce(&Found) -> Result<()>,
) -> Outcome {
    let file = target.find(call)?;
    done(call.confirmed()?.change(operation, &file, || act(&file)))
}

pub fn chmod(call: &Call, target: Target, mode: Arg) -> Outcome {
    let file = target.find(call)?;
    done(call.confirmed()?.chmod(&file, permissions(mode)))
}

pub fn chown(call: &Call, target: Target, user: Arg, group: Arg) -> Outcome {
    let id = |id: Arg, map| match id.int() {
        -1 => Ok(None),
        _ => call.broker.procfs.outer_id(call.thread, map, id.uint()).map(Some),
    };
    let (user, group) = (id(user, "uid_map")?, id(group, "gid_map")?);
    let (user, group) = (user.map(Uid::from_raw), group.map(Gid::from_raw));
    change(call, Operation::Chown, target, |file| {
        rustix::fs::chownat(file, "", user, group, AtFlags::EMPTY_PATH)
    })
}

pub fn set_times(call: &Call, [at, path, flags]: [Arg; 3], times: Arg, clock: Clock) -> Outcome {
    let now = Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
    let [last_access, last_modification] =
        if times.is_null() { [now; 2] } else { read_times(call, times, clock)? };
    if [last_access, last_modification].iter().all(|it| it.tv_nsec == rustix::fs::UTIME_OMIT) {
        return done(Ok(()));
    }
    let target = match (path.is_null() && at.int() != libc::AT_FDCWD, flags.int()) {
        (true, 0) => Target::Open(at),
        (true, _) => return Err(Errno::INVAL),
        (false, _) => Target::At(at, path, flags),
    };
    let times = Timestamps { last_access, last_modification };
    change(call, Operation::Utimes, target, |file| {
        rustix::fs::utimensat(CWD, file.handle(), &times, AtFlags::empty())
    })
}

fn read_times(call: &Call, at: Arg, clock: Clock) -> Result<[Timespec; 2]> {
    let bytes = call.read(at, if clock == Clock::Seconds { 16 } else { 32 })?;
    let word = |index| Arg::field(&bytes, index).0.cast_signed();
    let time = |index| match (clock, word(2 * index), word(2 * index + 1)) {
        (Clock::Seconds, ..) => Ok(Timespec { tv_sec: word(index), tv_nsec: 0 }),
        (Clock::Microseconds, tv_sec, part @ 0..1_000_000) => {
            Ok(Timespec { tv_sec, tv_nsec: part * 1000 })
        }
        (Clock::Microseconds, ..) => Err(Errno::INVAL),
        (Clock::Nanoseconds, tv_sec, part) => Ok(Timespec { tv_sec, tv_nsec: part }),
    };
    Ok([time(0)?, time(1)?])
}

pub fn set_xattr(call: &Call, target: Target, [name, value, size, flags]: [Arg; 4]) -> Outcome {
    if flags.int() & !(libc::XATTR_CREATE | libc::XATTR_REPLACE) != 0 {
        return Err(Errno::INVAL);
    }
    let name = xattr_name(call, name)?;
    if size.size() > XATTR_SIZE_MAX {
        return Err(Errno::TOOBIG);
    }
    let (value, flags) =
        (call.read(value, size.size())?, XattrFlags::from_bits_retain(flags.uint()));
    change(call, Operation::Xattr, target, |file| {
        rustix::fs::setxattr(file.handle(), &name, &value, flags)
    })
}

pub fn set_xattr_at(call: &Call, target: Target, [name, rest, size]: [Arg; 3]) -> Outcome {
    let rest = call.read_extensible(rest, size, 16)?;
    // Two 32-bit fields share the second word.
    let (value, both) = (Arg::field(&rest, 0), Arg::field(&rest, 1));
    set_xattr(call, target, [name, value, Arg(both.uint().into()), Arg(both.0 >> 32)])
}

pub fn remove_xattr(call: &Call, target: Target, name: Arg) -> Outcome {
    let name = xattr_name(call, name)?;
    change(call, Operation::Xattr, target, |file| rustix::fs::removexattr(file.handle(), &name))
}

fn xattr_name(call: &Call, at: Arg) -> Result<Vec<u8>> {
    match call.text(at) {
        Ok(name) if (1..=XATTR_NAME_MAX).contains(&name.len()) => Ok(name),
        Ok(_) | Err(Errno::NAMETOOLONG) => Err(Errno::RANGE),
        Err(error) => Err(error),
    }
}

pub fn set_attributes(call: &Call, target: Target, new: Arg, size: Arg) -> Outcome {
    // A kernel that lacks the call says so before anything is judged.
    if file::set_attributes(c"", &[]) == Err(Errno::NOSYS) {
        return Err(Errno::NOSYS);
    }
    let new = call.read_extensible(new, size, 24)?;
    change(call, Operation::Flags, target, |file| {
        file.handle().into_with_c_str(|path| file::set_attributes(path, &new))
    })
}

pub fn ioctl(call: &Call, fd: Arg, request: Arg, argument: Arg) -> Outcome {
    if fs_common::ioctl::operation(request.uint()) != Some(Operation::Flags) {
        call.hold(fd)?;
        return Err(call.proxy().refuse(Operation::Ioctl, Reason::Escape));
    }
    let sets_flags = request.uint() == SET_FLAGS;
    let request = FlagsRequest::new(request.uint());
    let argument = request.and_then(|request| call.read(argument, request.size()));
    let flags = argument.as_ref().ok().and_then(|bytes| bytes.first_chunk().copied());
    if sets_flags && flags.is_some_and(|flags| u32::from_ne_bytes(flags) & CASEFOLD.bits() != 0) {
        return Err(call.proxy().refuse(Operation::Flags, Reason::CaseInsensitive));
    }
    change(call, Operation::Flags, Target::Open(fd), |file| {
        if !matches!(file.status().file_type, FileType::RegularFile | FileType::Directory) {
            return Err(Errno::NOTTY);
        }
        let reopen = |access| call.broker.resolver.reopen(file, access | OFlags::NONBLOCK);
        let opened = reopen(OFlags::RDONLY).or_else(|_| reopen(OFlags::WRONLY))?;
        request?.make(opened.as_fd(), &argument?)
    })
}
