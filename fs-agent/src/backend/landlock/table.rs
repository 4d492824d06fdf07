//! Every system call that does not simply pass: when it is stopped, and who answers it.

#![allow(clippy::wildcard_imports, clippy::enum_glob_use, reason = "the table names most of them")]

use fs_common::ioctl::{CHANGE_FLAGS, ESCAPES, NAME_MASK};
use fs_common::rules::Operation::{self, *};
use libc::*;

use super::call::{Arg, Call, Outcome};
use super::calls::metadata::{self, Clock};
use super::calls::{
    Target, files, memory, messages, nesting, processes, programs, sockets, watches,
};
use super::filter::{Action, Rule, Test};
use super::kernel::Kernel;
use crate::sys::file::SYS_FILE_SETATTR;
use crate::sys::process::BROKER_OPTION;
use crate::sys::seccomp::Reply;

// These have one number on every architecture, and the C library's bindings lack some.
const SYS_FCHMODAT2: c_long = 452;
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;
const SYS_OPEN_TREE_ATTR: c_long = 467;

const HERE: Arg = Arg::new(AT_FDCWD);
const NONE: Arg = Arg::new(0);
const NOFOLLOW: Arg = Arg::new(AT_SYMLINK_NOFOLLOW);
const ALWAYS: &[Test] = &[];
const LOCKS: &[u32] = &[10]; // RLIMIT_LOCKS

type Handler = fn(&Call, [Arg; 6]) -> Outcome;

/// A call that the broker answers.
pub(super) struct Served {
    number: c_long,
    tests: &'static [Test],
    needed: fn(Kernel) -> bool,
    /// What a refusal is called if the arguments cannot be read.
    pub(super) operation: Operation,
    pub(super) handler: Handler,
}

const fn serve(number: c_long, operation: Operation, handler: Handler) -> Served {
    Served { number, tests: ALWAYS, needed: |_| true, operation, handler }
}

impl Served {
    const fn when(self, tests: &'static [Test]) -> Self {
        Self { tests, ..self }
    }

    const fn only_if(self, needed: fn(Kernel) -> bool) -> Self {
        Self { needed, ..self }
    }
}

#[rustfmt::skip]
static SERVED: &[Served] = &[
    serve(SYS_openat, Read, |c, [at, path, flags, mode, ..]| files::open(c, at, path, flags, mode)),
    serve(SYS_openat2, Read, |c, [at, path, how, size, ..]| files::open2(c, at, path, how, size)),
    serve(SYS_execve, Execute, |c, [path, words, ..]| programs::execute(c, [HERE, path, words], NONE)),
    serve(SYS_execveat, Execute, |c, [at, path, words, _, flags, _]| programs::execute(c, [at, path, words], flags)),
    serve(SYS_mkdirat, Mkdir, |c, [at, path, mode, ..]| files::mkdir(c, at, path, mode)),
    serve(SYS_mknodat, Create, |c, [at, path, mode, dev, ..]| files::mknod(c, at, path, mode, dev)),
    serve(SYS_unlinkat, Unlink, |c, [at, path, flags, ..]| files::remove(c, at, path, flags)),
    serve(SYS_symlinkat, Symlink, |c, [text, at, path, ..]| files::symlink(c, text, at, path)),
    serve(SYS_linkat, Link, |c, [a, from, b, to, flags, _]| files::link(c, [a, from, b, to], flags)),
    serve(SYS_RENAMEAT, Rename, |c, [a, from, b, to, ..]| files::rename(c, [a, from, b, to], NONE)),
    serve(SYS_renameat2, Rename, |c, [a, from, b, to, flags, _]| files::rename(c, [a, from, b, to], flags)),
    serve(SYS_truncate, Truncate, |c, [path, size, ..]| files::truncate(c, path, size)),
    serve(SYS_chroot, Follow, |c, _| Ok(files::note_chroot(c))),

    serve(SYS_fchmod, Chmod, |c, [fd, mode, ..]| metadata::chmod(c, Target::Open(fd), mode)),
    serve(SYS_fchmodat, Chmod, |c, [at, path, mode, ..]| metadata::chmod(c, Target::At(at, path, NONE), mode)),
    serve(SYS_FCHMODAT2, Chmod, |c, [at, path, mode, flags, ..]| metadata::chmod(c, Target::At(at, path, flags), mode)),
    serve(SYS_fchown, Chown, |c, [fd, user, group, ..]| metadata::chown(c, Target::Open(fd), user, group)),
    serve(SYS_fchownat, Chown, |c, [at, path, user, group, flags, _]| metadata::chown(c, Target::At(at, path, flags), user, group)),
    serve(SYS_utimensat, Utimes, |c, [at, path, times, flags, ..]| metadata::set_times(c, [at, path, flags], times, Clock::Nanoseconds)),
    serve(SYS_setxattr, Xattr, |c, [path, rest @ .., _]| metadata::set_xattr(c, Target::path(path), rest)),
    serve(SYS_lsetxattr, Xattr, |c, [path, rest @ .., _]| metadata::set_xattr(c, Target::At(HERE, path, NOFOLLOW), rest)),
    serve(SYS_fsetxattr, Xattr, |c, [fd, rest @ .., _]| metadata::set_xattr(c, Target::Open(fd), rest)),
    serve(SYS_SETXATTRAT, Xattr, |c, [at, path, flags, rest @ ..]| metadata::set_xattr_at(c, Target::At(at, path, flags), rest)),
    serve(SYS_removexattr, Xattr, |c, [path, name, ..]| metadata::remove_xattr(c, Target::path(path), name)),
    serve(SYS_lremovexattr, Xattr, |c, [path, name, ..]| metadata::remove_xattr(c, Target::At(HERE, path, NOFOLLOW), name)),
    serve(SYS_fremovexattr, Xattr, |c, [fd, name, ..]| metadata::remove_xattr(c, Target::Open(fd), name)),
    serve(SYS_REMOVEXATTRAT, Xattr, |c, [at, path, flags, name, ..]| metadata::remove_xattr(c, Target::At(at, path, flags), name)),
    serve(SYS_FILE_SETATTR, Flags, |c, [at, path, new, size, flags, _]| metadata::set_attributes(c, Target::At(at, path, flags), new, size)),
    serve(SYS_ioctl, Flags, |c, [fd, request, argument, ..]| metadata::ioctl(c, fd, request, argument))
        .when(&[Test::Among(1, NAME_MASK, &JUDGED_IOCTLS)]),
    serve(SYS_inotify_add_watch, Watch, |c, [fd, path, mask, ..]| watches::inotify(c, fd, path, mask)),
    serve(SYS_inotify_init1, Watch, |c, [flags, ..]| watches::make_inotify(c, flags))
        .only_if(|kernel| !kernel.lends_descriptors),
    serve(SYS_fanotify_mark, Watch, |c, [rest @ .., _]| watches::fanotify(c, rest)),

    serve(SYS_socket, Connect, |c, [_, kind, protocol, ..]| sockets::make(c, kind, protocol))
        .when(&[Test::is(0, &[AF_UNIX.cast_unsigned()])])
        .only_if(|kernel| !kernel.lends_descriptors),
    serve(SYS_listen, Connect, |c, [fd, backlog, ..]| sockets::listen(c, fd, backlog))
        .only_if(|kernel| !kernel.lends_descriptors),
    serve(SYS_bind, Create, |c, [fd, address, size, ..]| sockets::bind(c, fd, address, size)),
    serve(SYS_connect, Connect, |c, [fd, address, size, ..]| sockets::connect(c, fd, address, size)),
    serve(SYS_sendto, Connect, messages::send_to).when(&[Test::Given(4)]),
    serve(SYS_sendmsg, Connect, |c, [fd, message, flags, ..]| messages::send_one(c, fd, message, flags)),
    serve(SYS_sendmmsg, Connect, |c, [fd, messages, count, flags, ..]| messages::send_many(c, fd, messages, count, flags)),

    serve(SYS_kill, Signal, |c, [pid, signal, ..]| processes::kill(c, pid, signal)),
    serve(SYS_rt_sigqueueinfo, Signal, |c, [pid, signal, ..]| processes::signal(c, pid, signal)),
    serve(SYS_rt_tgsigqueueinfo, Signal, |c, [pid, _, signal, ..]| processes::signal(c, pid, signal)),
    serve(SYS_tkill, Signal, |c, [pid, signal, ..]| processes::signal(c, pid, signal)),
    serve(SYS_tgkill, Signal, |c, [pid, _, signal, ..]| processes::signal(c, pid, signal)),
    serve(SYS_pidfd_send_signal, Signal, |c, [fd, signal, ..]| processes::signal_by_fd(c, fd, signal)),
    serve(SYS_ptrace, Trace, |c, [request, pid, ..]| programs::trace(c, request, pid)),
    serve(SYS_process_vm_readv, Trace, memory::read),
    serve(SYS_process_vm_writev, Trace, memory::write),
    serve(SYS_pidfd_getfd, Trace, |c, [fd, ..]| processes::trace_by_fd(c, fd)),
    serve(SYS_prlimit64, Trace, |c, [pid, ..]| processes::trace(c, pid))
        .when(&[Test::Given(0), Test::Given(2)]),
    serve(SYS_clone3, Cgroup, |c, [arguments, ..]| processes::clone3(c, arguments)),

    serve(SYS_mount, Mount, escape), serve(SYS_umount2, Mount, escape),
    serve(SYS_pivot_root, Mount, escape), serve(SYS_move_mount, Mount, escape),
    serve(SYS_fsopen, Mount, escape), serve(SYS_fspick, Mount, escape),
    serve(SYS_fsmount, Mount, escape), serve(SYS_mount_setattr, Mount, escape),
    serve(SYS_OPEN_TREE_ATTR, Mount, escape), serve(SYS_bpf, Bpf, escape),
    serve(SYS_open_tree, Mount, open_tree),

    serve(SYS_prctl, Trace, |c, [_, request, size, ..]| nesting::answer(c, request, size))
        .when(&[Test::is(0, &[BROKER_OPTION])]),
    serve(SYS_landlock_create_ruleset, Trace, |c, _| nesting::allow_landlock(c)),
];

#[cfg(target_arch = "x86_64")]
const SYS_RENAMEAT: c_long = SYS_renameat;
#[cfg(target_arch = "aarch64")]
const SYS_RENAMEAT: c_long = 38;

/// The signals that arrive again and again while a program works: from children, timers and I/O.
#[cfg(target_arch = "x86_64")]
const ROUTINE_SIGNALS: &[u32] = &[
    SIGCHLD.cast_unsigned(),
    SIGALRM.cast_unsigned(),
    SIGVTALRM.cast_unsigned(),
    SIGPROF.cast_unsigned(),
    SIGIO.cast_unsigned(),
];

/// The older forms, which arm64 never had, and what the tracer can do only here.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
static SERVED_HERE: &[Served] = &[
    serve(SYS_rt_sigaction, Signal, |c, [signal, action, ..]| Ok(programs::set_handler(c, signal, action)))
        .when(&[Test::is(0, ROUTINE_SIGNALS), Test::Given(1)]),
    serve(SYS_inotify_init, Watch, |c, _| watches::make_inotify(c, NONE))
        .only_if(|kernel| !kernel.lends_descriptors),
    serve(SYS_open, Read, |c, [path, flags, mode, ..]| files::open(c, HERE, path, flags, mode)),
    serve(SYS_creat, Create, |c, [path, mode, ..]| files::open(c, HERE, path, Arg::new(O_CREAT | O_WRONLY | O_TRUNC), mode)),
    serve(SYS_mkdir, Mkdir, |c, [path, mode, ..]| files::mkdir(c, HERE, path, mode)),
    serve(SYS_mknod, Create, |c, [path, mode, dev, ..]| files::mknod(c, HERE, path, mode, dev)),
    serve(SYS_unlink, Unlink, |c, [path, ..]| files::remove(c, HERE, path, NONE)),
    serve(SYS_rmdir, Rmdir, |c, [path, ..]| files::remove(c, HERE, path, Arg::new(AT_REMOVEDIR))),
    serve(SYS_symlink, Symlink, |c, [text, path, ..]| files::symlink(c, text, HERE, path)),
    serve(SYS_link, Link, |c, [from, to, ..]| files::link(c, [HERE, from, HERE, to], NONE)),
    serve(SYS_rename, Rename, |c, [from, to, ..]| files::rename(c, [HERE, from, HERE, to], NONE)),
    serve(SYS_chmod, Chmod, |c, [path, mode, ..]| metadata::chmod(c, Target::path(path), mode)),
    serve(SYS_chown, Chown, |c, [path, user, group, ..]| metadata::chown(c, Target::path(path), user, group)),
    serve(SYS_lchown, Chown, |c, [path, user, group, ..]| metadata::chown(c, Target::At(HERE, path, NOFOLLOW), user, group)),
    serve(SYS_utime, Utimes, |c, [path, times, ..]| metadata::set_times(c, [HERE, path, NONE], times, Clock::Seconds)),
    serve(SYS_utimes, Utimes, |c, [path, times, ..]| metadata::set_times(c, [HERE, path, NONE], times, Clock::Microseconds)),
    serve(SYS_futimesat, Utimes, |c, [at, path, times, ..]| metadata::set_times(c, [at, path, NONE], times, Clock::Microseconds)),
];
#[cfg(not(target_arch = "x86_64"))]
static SERVED_HERE: &[Served] = &[];

const JUDGED_IOCTLS: [u32; CHANGE_FLAGS.len() + ESCAPES.len()] = {
    let mut all = [0; CHANGE_FLAGS.len() + ESCAPES.len()];
    let (flags, escapes) = all.split_at_mut(CHANGE_FLAGS.len());
    flags.copy_from_slice(&CHANGE_FLAGS);
    escapes.copy_from_slice(&ESCAPES);
    all
};

/// Calls that reach files behind the back of any filter. Programs fall back on older ones.
pub(super) const SHUT: &[Rule] = &[
    (SYS_io_uring_setup, ALWAYS, Action::Return(ENOSYS)),
    (SYS_io_uring_enter, ALWAYS, Action::Return(ENOSYS)),
    (SYS_io_uring_register, ALWAYS, Action::Return(ENOSYS)),
    (SYS_open_by_handle_at, ALWAYS, Action::Return(EPERM)),
    (libc::SYS_keyctl, &[Test::is(0, &[libc::KEYCTL_READ])], Action::Return(EPERM)),
    (SYS_acct, ALWAYS, Action::Return(EPERM)),
    (SYS_swapon, ALWAYS, Action::Return(EPERM)),
    #[cfg(target_arch = "x86_64")]
    (SYS_uselib, ALWAYS, Action::Return(ENOSYS)),
];

/// Calls that would get between a run and its broker.
const WITHHELD: &[Rule] = &[
    // Were the broker to die, a listener of the run's own could let every call through.
    (
        SYS_seccomp,
        &[Test::is(0, &[SECCOMP_SET_MODE_FILTER]), Test::Among(1, 8, &[8])],
        Action::Return(EBUSY),
    ),
    // The broker could read no path from a process that is not dumpable. This feigns success.
    (
        SYS_prctl,
        &[Test::is(0, &[PR_SET_DUMPABLE.cast_unsigned()]), Test::is(1, &[0])],
        Action::Return(0),
    ),
    // This limit says which layer a process is in.
    (SYS_SETRLIMIT, &[Test::is(0, LOCKS)], Action::Return(EPERM)),
    (SYS_prlimit64, &[Test::is(1, LOCKS), Test::Given(2)], Action::Return(EPERM)),
];

#[cfg(target_arch = "x86_64")]
const SYS_SETRLIMIT: c_long = SYS_setrlimit;
#[cfg(target_arch = "aarch64")]
const SYS_SETRLIMIT: c_long = 164;

fn escape(call: &Call, _: [Arg; 6]) -> Outcome {
    Err(call.refuse_escape())
}

/// With no flags but those that say how to find the file, it is only an `O_PATH` open.
fn open_tree(call: &Call, [_, _, flags, ..]: [Arg; 6]) -> Outcome {
    let harmless = O_CLOEXEC | AT_EMPTY_PATH | AT_NO_AUTOMOUNT | AT_SYMLINK_NOFOLLOW;
    if flags.int() & !harmless == 0 { Ok(Reply::Continue) } else { Err(call.refuse_escape()) }
}

/// The rules of a brokered run's filter.
pub(super) fn rules(kernel: Kernel) -> impl Iterator<Item = Rule> {
    let served = SERVED.iter().chain(SERVED_HERE).filter(move |served| (served.needed)(kernel));
    let served = served.map(|served| (served.number, served.tests, Action::Notify));
    SHUT.iter().chain(WITHHELD).copied().chain(served)
}

/// Whether a signal that takes this call from the broker must not make it fail. The others can wait
/// in the kernel, where a signal rightly interrupts them.
#[cfg(target_arch = "x86_64")]
pub(super) fn is_restarted(number: c_long) -> bool {
    let waits = [SYS_connect, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_ioctl, SYS_fcntl];
    find(number).is_some() && !waits.contains(&number)
}

/// Who answers the call with this number.
pub(super) fn find(number: c_long) -> Option<&'static Served> {
    SERVED.iter().chain(SERVED_HERE).find(|served| served.number == number)
}
