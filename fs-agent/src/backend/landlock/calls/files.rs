//! Opening, running, making, moving and removing files.

use std::sync::atomic::Ordering;

use fs_common::rules::Operation;
use rustix::fs::{Access, FileType, Mode, OFlags, RenameFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::process::Resource;

use super::{Target, done, memory};
use crate::backend::landlock::call::{Arg, Call, Outcome, Path};
use crate::resolve::How;
use crate::sys::process::soft_limit;
use crate::sys::seccomp::Reply;

/// The flags of `open` up to Linux 6.17. A later one might change what a path means.
const KNOWN_FLAGS: u32 = 0o37_777_703;
/// `O_TMPFILE` without the `O_DIRECTORY` that must come with it.
const NAMELESS: OFlags = OFlags::TMPFILE.difference(OFlags::DIRECTORY);

pub fn open(call: &Call, at: Arg, path: Arg, flags: Arg, mode: Arg) -> Outcome {
    let flags = OFlags::from_bits_retain(flags.uint() & KNOWN_FLAGS);
    let creates = flags.intersects(OFlags::CREATE | NAMELESS);
    let mode = if creates { permissions(mode) } else { Mode::empty() };
    let how = How { flags, mode, resolve: ResolveFlags::empty() };
    if flags.contains(OFlags::PATH) {
        // It gives no access and cannot be handed over. Only the links on its way are judged.
        call.proxy().find_as(call.path(at, path)?.location(), how)?;
        return Ok(Reply::Continue);
    }
    if flags.intersects(NAMELESS) || flags.contains(OFlags::CREATE | OFlags::DIRECTORY) {
        validate(how)?;
    }
    open_as(call, &call.path(at, path)?, how)
}

pub fn open2(call: &Call, at: Arg, path: Arg, how: Arg, size: Arg) -> Outcome {
    let how = call.read_extensible(how, size, 24)?;
    let [flags, mode, resolve] = [0, 1, 2].map(|index| Arg::field(&how, index));
    if flags.0 & !u64::from(KNOWN_FLAGS) != 0 || mode.0 > 0o7777 || resolve.0 > 0x3f {
        return Err(Errno::INVAL);
    }
    let (flags, resolve) = (OFlags::from_bits_retain(flags.uint()), resolve.0);
    let how =
        How { flags, mode: permissions(mode), resolve: ResolveFlags::from_bits_retain(resolve) };
    validate(how)?;
    let mut path = call.path(at, path)?;
    if path.folder.is_none() && how.resolve.contains(ResolveFlags::IN_ROOT) {
        path.folder = Some(call.hold(at)?);
    }
    if flags.contains(OFlags::PATH) {
        stand_in(call, &path, how)
    } else {
        open_as(call, &path, how)
    }
}

fn open_as(call: &Call, path: &Path, how: How) -> Outcome {
    let changes = how.flags.intersects(OFlags::CREATE | OFlags::TRUNC | OFlags::ACCMODE);
    if how.flags.intersects(OFlags::CREATE | OFlags::TRUNC) && !has_free_descriptor(call) {
        return Err(Errno::MFILE);
    }
    let proxy = if changes { call.confirmed()? } else { call.proxy() };
    let real = || Some(proxy.find_as(path.location(), how).ok()?.name().path()?.to_owned());
    let mut file = match crate::git::copy_of(|| real().filter(|_| !changes)) {
        Some(copy) => {
            let how = How { resolve: ResolveFlags::empty(), ..how };
            proxy.open(crate::resolve::Location { folder: None, path: copy }, how)
        }
        None => proxy.open(path.location(), how),
    }?;
    match call.opened_fifo.take() {
        Some((_, true)) => {
            return call.broker.fifos.open(call, file, how.flags).map(|()| Reply::Later);
        }
        Some((fifo, false)) => _ = call.broker.fifos.look(call.broker, Some(fifo)),
        None => {}
    }
    if let Some(entry) = call.opened_memory.take() {
        file = entry.guard(call, &file, how.flags)?;
    }
    Ok(Reply::File { file, close_on_exec: how.flags.contains(OFlags::CLOEXEC) })
}

/// The kernel finds a number before it makes or empties a file. The highest is nearly always free.
fn has_free_descriptor(call: &Call) -> bool {
    let Ok(limit) = soft_limit(call.thread, Resource::Nofile) else { return true };
    let is_free = |fd| call.broker.procfs.access(call.thread, fd).is_err();
    (0..i32::try_from(limit).unwrap_or(i32::MAX)).rev().any(is_free)
}

/// The kernel hands over no `O_PATH` descriptor, and this call cannot just continue, as its flags
/// could change. A readable file is opened to read. For another, the caller must use `openat`.
fn stand_in(call: &Call, path: &Path, how: How) -> Outcome {
    let file = call.proxy().find_as(path.location(), how)?;
    let is_plain = matches!(file.status().file_type, FileType::RegularFile | FileType::Directory);
    if !is_plain
        || memory::Entry::of(&file).is_some()
        || !call.proxy().allows(Operation::Read, &file, b"")
    {
        return Err(Errno::NOSYS);
    }
    let file = call.proxy().open_found(&file, OFlags::RDONLY).map_err(|_| Errno::NOSYS)?;
    Ok(Reply::File { file, close_on_exec: how.flags.contains(OFlags::CLOEXEC) })
}

/// Lets the kernel say whether the flags go together, which it does before it looks at the path.
fn validate(how: How) -> Result<()> {
    match rustix::fs::openat2(rustix::fs::CWD, "", how.flags, how.mode, how.resolve) {
        Ok(_) | Err(Errno::NOENT) => Ok(()),
        Err(error) => Err(error),
    }
}

pub fn mkdir(call: &Call, at: Arg, path: Arg, mode: Arg) -> Outcome {
    let path = call.path(at, path)?;
    done(call.confirmed()?.mkdir(path.location(), permissions(mode)))
}

pub fn mknod(call: &Call, at: Arg, path: Arg, mode: Arg, device: Arg) -> Outcome {
    let path = call.path(at, path)?;
    let kind = match mode.uint() & libc::S_IFMT {
        0 => FileType::RegularFile,
        kind => FileType::from_raw_mode(kind),
    };
    done(call.confirmed()?.mknod(path.location(), kind, permissions(mode), device.uint().into()))
}

pub fn remove(call: &Call, at: Arg, path: Arg, flags: Arg) -> Outcome {
    if flags.int() & !libc::AT_REMOVEDIR != 0 {
        return Err(Errno::INVAL);
    }
    let path = call.path(at, path)?;
    done(call.confirmed()?.remove(path.location(), flags.int() != 0))
}

pub fn symlink(call: &Call, text: Arg, at: Arg, path: Arg) -> Outcome {
    let (text, path) = (call.text(text)?, call.path(at, path)?);
    done(call.confirmed()?.symlink(&text, path.location()))
}

pub fn link(call: &Call, [a, from, b, to]: [Arg; 4], flags: Arg) -> Outcome {
    if flags.int() & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    let follows = flags.int() & libc::AT_SYMLINK_FOLLOW != 0;
    let flags =
        flags.int() & libc::AT_EMPTY_PATH | if follows { 0 } else { libc::AT_SYMLINK_NOFOLLOW };
    let (source, to) = (Target::At(a, from, Arg::new(flags)).find(call)?, call.path(b, to)?);
    done(call.confirmed()?.link(&source, to.location()))
}

pub fn rename(call: &Call, [a, from, b, to]: [Arg; 4], flags: Arg) -> Outcome {
    let (from, to) = (call.path(a, from)?, call.path(b, to)?);
    let flags = RenameFlags::from_bits_retain(flags.uint());
    done(call.confirmed()?.rename(from.location(), to.location(), flags))
}

pub fn truncate(call: &Call, path: Arg, size: Arg) -> Outcome {
    if size.0.cast_signed() < 0 {
        return Err(Errno::INVAL);
    }
    let file = Target::path(path).find(call)?;
    let limit = soft_limit(call.thread, Resource::Fsize).unwrap_or(u64::MAX);
    let grows = || rustix::fs::fstat(&file).is_ok_and(|it| size.0.cast_signed() > it.st_size);
    if size.0 > limit && file.status().file_type.is_file() && grows() {
        call.proxy().check_access(&file, Access::WRITE_OK)?;
        call.confirmed()?.judge(Operation::Truncate, &file)?;
        return Err(call.fail_with_signal(Errno::FBIG, libc::SIGXFSZ));
    }
    done(call.confirmed()?.truncate(&file, size.0))
}

/// From now on each caller's root is looked up, which few runs need.
pub fn note_chroot(call: &Call) -> Reply {
    call.broker.has_seen_chroot.store(true, Ordering::Release);
    Reply::Continue
}

pub(super) fn permissions(mode: Arg) -> Mode {
    Mode::from_bits_retain(mode.uint() & 0o7777)
}
