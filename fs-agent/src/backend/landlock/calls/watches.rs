//! inotify and fanotify, whose events reveal the names inside a folder.

use std::os::fd::AsFd;

use fs_common::rules::Operation;
use rustix::fs::Access;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::{Errno, Result};
use rustix::path::Arg as _;

use super::{Target, done};
use crate::backend::landlock::call::{Arg, Call, Outcome};
use crate::resolve::Found;
use crate::sys;
use crate::sys::seccomp::Reply;

/// Where the broker cannot borrow an instance, it makes each and keeps a copy.
pub fn make_inotify(call: &Call, flags: Arg) -> Outcome {
    let flags = CreateFlags::from_bits_retain(flags.uint());
    let file = call.broker.inotify.make(call, flags)?;
    Ok(Reply::File { file, close_on_exec: flags.contains(CreateFlags::CLOEXEC) })
}

pub fn inotify(call: &Call, group: Arg, path: Arg, mask: Arg) -> Outcome {
    let (kept, mask) = (&call.broker.inotify, WatchFlags::from_bits_retain(mask.uint()));
    let lends = call.broker.kernel.lends_descriptors;
    let group = if lends { call.borrow(group.int())?.into() } else { kept.get(call, group)? };
    let target = at(Arg::new(libc::AT_FDCWD), path, mask.contains(WatchFlags::DONT_FOLLOW));
    let file = judge(call, target, mask.contains(WatchFlags::ONLYDIR))?;
    let add = || inotify::add_watch(&group, file.handle(), mask - WatchFlags::DONT_FOLLOW);
    let watch = match add() {
        Err(Errno::NOSPC) => kept.close_unused(call).and_then(|()| add())?,
        watch => watch?,
    };
    Ok(Reply::Value(watch.into()))
}

pub fn fanotify(call: &Call, [group, flags, mask, folder, path]: [Arg; 5]) -> Outcome {
    let flags = flags.uint();
    if flags & libc::FAN_MARK_FLUSH != 0 {
        return Ok(Reply::Continue);
    }
    if !call.broker.kernel.lends_descriptors {
        // Docker's profile refuses fanotify in the same way.
        return Err(Errno::PERM);
    }
    let group = call.borrow(group.int())?;
    let target = if path.is_null() {
        Target::Open(folder)
    } else {
        at(folder, path, flags & libc::FAN_MARK_DONT_FOLLOW != 0)
    };
    let file = judge(call, target, flags & libc::FAN_MARK_ONLYDIR != 0)?;
    let flags = flags & !libc::FAN_MARK_DONT_FOLLOW;
    done(
        file.handle()
            .into_with_c_str(|it| sys::file::fanotify_mark(group.as_fd(), flags, mask.0, it)),
    )
}

fn at(folder: Arg, path: Arg, stays: bool) -> Target {
    Target::At(folder, path, Arg::new(if stays { libc::AT_SYMLINK_NOFOLLOW } else { 0 }))
}

fn judge<'a>(call: &'a Call, target: Target, only_folders: bool) -> Result<Found<'a>> {
    let file = target.find(call)?;
    if only_folders && !file.status().file_type.is_dir() {
        return Err(Errno::NOTDIR);
    }
    call.proxy().check_access(&file, Access::READ_OK)?;
    call.confirmed()?.judge(Operation::Watch, &file)?;
    Ok(file)
}
