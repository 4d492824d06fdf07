//! The answers to system calls: each reads its arguments, then has the resolver judge and act.

pub(super) mod files;
pub(super) mod memory;
pub(super) mod messages;
pub(super) mod metadata;
pub(super) mod nesting;
pub(super) mod processes;
pub(super) mod programs;
pub(super) mod sockets;
pub(super) mod watches;

use rustix::io::{Errno, Result};

use super::call::{Arg, Call, Outcome};
use crate::resolve::Found;
use crate::sys::seccomp::Reply;

/// How a call names an existing file.
#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    /// By a descriptor that is really open.
    Open(Arg),
    /// By a folder, a path and `AT_` flags.
    At(Arg, Arg, Arg),
}

impl Target {
    pub(super) fn path(path: Arg) -> Self {
        Self::At(Arg::new(libc::AT_FDCWD), path, Arg::new(0))
    }

    fn find<'a>(self, call: &'a Call) -> Result<Found<'a>> {
        let (folder, path, flags) = match self {
            Self::Open(fd) if is_open(call, fd.int()) => {
                return call.broker.resolver.adopt(call.hold(fd)?);
            }
            Self::Open(fd) => return call.hold(fd).and(Err(Errno::BADF)),
            Self::At(folder, path, flags) => (folder, path, flags.int()),
        };
        if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::INVAL);
        }
        let may_be_empty = flags & libc::AT_EMPTY_PATH != 0;
        let text = if may_be_empty && path.is_null() { Vec::new() } else { call.text(path)? };
        if may_be_empty && text.is_empty() {
            return call.broker.resolver.adopt(call.hold(folder)?);
        }
        let path = call.path_from(folder, text)?;
        call.proxy().find(path.location(), flags & libc::AT_SYMLINK_NOFOLLOW == 0)
    }
}

/// Whether `fd` exists and is not `O_PATH`.
fn is_open(call: &Call, fd: i32) -> bool {
    let procfs = &call.broker.procfs;
    let is_only_a_path = || {
        let flags = procfs.descriptor_field(call.thread, fd, "flags").ok();
        let flags = flags.and_then(|flags| i32::from_str_radix(&flags, 8).ok());
        flags.is_none_or(|flags| flags & libc::O_PATH != 0)
    };
    procfs.access(call.thread, fd).is_ok_and(|(reads, writes)| reads || writes || !is_only_a_path())
}

fn done(result: Result<()>) -> Outcome {
    result.map(|()| Reply::Value(0))
}
