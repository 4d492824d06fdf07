//! The LSM programs, each named after its hook.

use aya_ebpf::Global;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;
use fs_common::ioctl;
use fs_common::rules::{Kind, Operation};

use crate::kernel::{
    Attributes, Dentry, Direct, File, Inode, Mount, Path, Sock, Task, argument, nullable_argument,
};
use crate::request::Request;
use crate::{check, folders, ownership, pivot};

/// Whether `inode_setattr` has an idmap before its other arguments, as it does from Linux 6.9.
#[unsafe(no_mangle)]
static SETATTR_HAS_IDMAP: Global<u32> = Global::new(0);

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const PTRACE_MODE_NOAUDIT: u64 = 1 << 2;
const LSM_PRLIMIT_WRITE: u64 = 1 << 1;
const KEY_NEED_READ: u32 = 2;
const MS_REMOUNT: u64 = 1 << 5;
const MS_BIND: u64 = 1 << 12;
const MS_MOVE: u64 = 1 << 13;
const MS_PROPAGATION: u64 = 0xf << 17;

#[inline(always)]
fn dentry<const N: usize>(hook: &LsmContext) -> Dentry<Direct> {
    Dentry::at(argument::<N>(hook))
}

/// Defines the program for each hook.
macro_rules! hooks {
    ($($($name:ident)|+ ($hook:pat) => $body:expr;)*) => {
        $(hooks!(@each $hook => $body; $($name)+);)*
    };
    (@each $hook:pat => $body:expr; $($name:ident)+) => {
        $(#[lsm]
        fn $name(context: LsmContext) -> i32 {
            let $hook = &context;
            $body
        })+
    };
}

hooks! {
    file_open(hook) => check::open(File(argument::<0>(hook)));
    inode_follow_link(hook) => check::path(Operation::Follow, dentry::<0>(hook));

    // Refusing only in `file_open` would leave an empty file behind.
    path_mknod(hook) => check::path(Operation::Create, dentry::<1>(hook));
    path_mkdir(hook) => check::path(Operation::Mkdir, dentry::<1>(hook));
    path_rmdir(hook) => check::path(Operation::Rmdir, dentry::<1>(hook));
    path_symlink(hook) => check::path(Operation::Symlink, dentry::<1>(hook));
    inode_unlink(hook) => check::path(Operation::Unlink, dentry::<1>(hook));
    path_link(hook) => check::pair(Operation::Link, dentry::<0>(hook), dentry::<2>(hook));
    // Called once each way for an exchange.
    inode_rename(hook) => {
        if dentry::<1>(hook).kind() == Kind::Folder {
            folders::forget_all();
        }
        check::pair(Operation::Rename, dentry::<1>(hook), dentry::<3>(hook))
    };
    d_instantiate(hook) => {
        ownership::instantiate(dentry::<0>(hook), Inode(argument::<1>(hook)));
        0
    };
    inode_rmdir(_) => {
        folders::forget_all();
        0
    };

    // Truncation, modes, owners and times, by path or by descriptor.
    inode_setattr(hook) => {
        let (dentry, attributes) = if SETATTR_HAS_IDMAP.load() == 0 {
            (dentry::<0>(hook), argument::<1>(hook))
        } else {
            (dentry::<1>(hook), argument::<2>(hook))
        };
        check::attributes(dentry, Attributes(attributes))
    };
    inode_setxattr | inode_removexattr | inode_set_acl | inode_remove_acl(hook) => {
        check::rare_path(Operation::Xattr, dentry::<1>(hook))
    };
    inode_file_setattr(hook) => check::rare_path(Operation::Flags, dentry::<0>(hook));
    file_ioctl | file_ioctl_compat(hook) => match ioctl::operation(argument::<1>(hook) as u32) {
        Some(operation) => check::rare(operation, |request| {
            if operation == Operation::Ioctl {
                return !Task::current().is_host_root();
            }
            request.on(File(argument::<0>(hook)).dentry());
            true
        }),
        None => 0,
    };
    path_notify(hook) => check::rare_path(Operation::Watch, Path(argument::<0>(hook)).dentry());
    file_receive(hook) => check::receive(File(argument::<0>(hook)));

    unix_stream_connect(hook) => check::rare(Operation::Connect, |request| {
        describe_connection(Sock(argument::<1>(hook)), request)
    });
    // Called for every datagram. A peer was judged when it was connected, or was inherited.
    unix_may_send(hook) => check::rare(Operation::Connect, |request| {
        let (own, other) = (Sock::of(argument::<0>(hook)), Sock::of(argument::<1>(hook)));
        own.peer() != other && describe_connection(other, request)
    });

    sb_mount(hook) => check::rare(Operation::Mount, |request| {
        let flags = argument::<3>(hook);
        let propagates = flags & MS_BIND == 0 && flags & MS_PROPAGATION != 0;
        let point = Path(argument::<1>(hook)).dentry().probed();
        request.on(point);
        // A runtime that cannot pivot moves the new root over the old, and names it only in text.
        let is_over_root = flags & MS_MOVE != 0 && point.parent().address() == point.address();
        request.set_astray(is_over_root && pivot::is_astray(Mount::NONE));
        !((flags & MS_REMOUNT != 0 || propagates) && Task::current().is_host_root())
    });
    sb_pivotroot(hook) => check::rare(Operation::Mount, |request| {
        request.set_astray(pivot::is_astray(Mount::of(argument::<1>(hook))));
        request.is_astray()
    });
    bprm_check_security(_) => check::rare(Operation::Execute, |request| {
        request.set_privileged();
        Task::current().enters_privileged_container()
    });
    move_mount(hook) => check::rare_path(Operation::Mount, Path(argument::<1>(hook)).dentry());
    // A new filesystem is usable through its descriptor without ever being attached.
    sb_kern_mount(_) => check::privileged(Operation::Mount);
    bpf(_) => check::privileged(Operation::Bpf);
    key_permission(hook) => match argument::<2>(hook) as u32 {
        KEY_NEED_READ => check::key(),
        _ => 0,
    };
    task_alloc(hook) => match argument::<1>(hook) & CLONE_INTO_CGROUP {
        0 => 0,
        _ => check::privileged(Operation::Cgroup),
    };
    ptrace_access_check(hook) => {
        let is_probe = argument::<1>(hook) & PTRACE_MODE_NOAUDIT != 0;
        check::towards(Operation::Trace, Task(argument::<0>(hook)), is_probe)
    };
    // The hook has only the two tasks' credentials, which the threads of a process share.
    task_prlimit(hook) => check::rare(Operation::Trace, |_| {
        let sets = argument::<2>(hook) & LSM_PRLIMIT_WRITE != 0;
        sets && argument::<0>(hook) != argument::<1>(hook) && !Task::current().is_host_root()
    });
    // With credentials, a driver is sending on someone's behalf from whatever task it interrupted.
    task_kill(hook) => match nullable_argument::<3>(hook) {
        0 => {
            let is_probe = argument::<2>(hook) as u32 == 0;
            check::towards(Operation::Signal, Task(argument::<0>(hook)), is_probe)
        }
        _ => 0,
    };
}

/// A socket with no name can be reached only by those who were given it.
#[inline(always)]
fn describe_connection(other: Sock, request: &mut Request) -> bool {
    request.on(other.dentry());
    request.party = other.cgroup();
    other.is_bound()
}
