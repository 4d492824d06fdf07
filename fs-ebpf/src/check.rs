//! The way from a hook to a verdict: out at once for a task in no run, then the quick walk for
//! what is plainly allowed, then the full judgement.

use fs_common::automaton::Rights;
use fs_common::rules::Operation;

use crate::judge::judge;
use crate::kernel::{Attributes, Dentry, Direct, File, Task};
use crate::report::{self, Outcome};
use crate::request::Request;
use crate::runs::Run;
use crate::{near, ownership};

const EPERM: i32 = 1;

/// An open.
#[inline(always)]
pub fn open(file: File) -> i32 {
    let Some(run) = Run::first() else { return 0 };
    let (dentry, writes) = (file.dentry(), file.is_for_writing());
    let operation = if writes { Operation::Write } else { Operation::Read };
    let mut request = Request::new(operation);
    request.on(dentry);
    // Making the file was recorded already.
    if writes && (file.is_new() || file.is_overlay_echo()) {
        request.keep_unannounced();
    }
    if settles(run, operation, dentry, &mut request) {
        return 0;
    }
    if file.is_new() {
        ownership::opened_new(request.dentries[0], run);
    }
    describe_open(file, &mut request);
    judge(&mut request, run)
}

/// A descriptor that arrives from another process, which is as good as an open. A terminal is its
/// sender's to give, as a client gives one to `tmux`.
#[inline(always)]
pub fn receive(file: File) -> i32 {
    rare(Operation::Read, |request| {
        request.on(file.dentry());
        describe_open(file, request);
        !file.is_path_only() && !file.dentry().is_on_devpts()
    })
}

#[inline(always)]
fn describe_open(file: File, request: &mut Request) {
    let read = if file.is_for_reading() { Rights::READ } else { Rights::NONE };
    let write = if file.is_for_writing() { Rights::WRITE_DATA } else { Rights::NONE };
    (request.operation, request.stream_needs) = (file.operation() as u16, read.with(write));
}

/// An operation on one path that programs do often.
#[inline(always)]
pub fn path(operation: Operation, dentry: Dentry<Direct>) -> i32 {
    // `O_CREAT` asks before the name is looked up, and ignores the answer if the file is there,
    // as `/proc/self/fd/2` is for `> /dev/stderr`. Nothing can be made in /proc anyway.
    frequent(operation, dentry, |request| {
        request.set_silent(operation == Operation::Create && dentry.is_on_procfs());
    })
}

/// A change of size, mode, owner or times.
#[inline(always)]
pub fn attributes(dentry: Dentry<Direct>, attributes: Attributes) -> i32 {
    let Some(operation) = attributes.operation() else { return 0 };
    frequent(operation, dentry, |request| {
        request.set_same_mode(
            operation == Operation::Chmod && attributes.keep_mode_of(request.dentries[0]),
        );
    })
}

/// `describe` adds what only the full judgement needs.
#[inline(always)]
fn frequent(
    operation: Operation,
    dentry: Dentry<Direct>,
    describe: impl FnOnce(&mut Request),
) -> i32 {
    let Some(run) = Run::first() else { return 0 };
    let mut request = Request::new(operation);
    request.on(dentry);
    if settles(run, operation, dentry, &mut request) {
        return 0;
    }
    describe(&mut request);
    judge(&mut request, run)
}

/// A link or a rename.
#[inline(always)]
pub fn pair(operation: Operation, source: Dentry<Direct>, target: Dentry<Direct>) -> i32 {
    let Some(run) = Run::first() else { return 0 };
    let mut request = Request::new(operation);
    request.dentries = [source.probed(), target.probed()];
    if run.next().is_none()
        && near::locate(run, source, &mut request.found[0])
        && near::locate(run, target, &mut request.found[1])
        && request.found[0].judge_pair(operation, source.kind(), &request.found[1]).is_ok()
        && ownership::is_plain(operation, source, &request.found[0])
        && ownership::is_plain_target(request.dentries[1], &request.found[1])
        && completes(run, source, target, &request)
    {
        return 0;
    }
    judge(&mut request, run)
}

/// An operation too rare to deserve the quick walk. It is judged if `describe` says so.
#[inline(always)]
pub fn rare(operation: Operation, describe: impl FnOnce(&mut Request) -> bool) -> i32 {
    let Some(run) = Run::first() else { return 0 };
    let mut request = Request::new(operation);
    if describe(&mut request) { judge(&mut request, run) } else { 0 }
}

/// A rare operation on one path.
#[inline(always)]
pub fn rare_path(operation: Operation, dentry: Dentry<Direct>) -> i32 {
    rare(operation, |request| {
        request.on(dentry);
        true
    })
}

/// Something that only the host's root may do inside a run.
#[inline(always)]
pub fn privileged(operation: Operation) -> i32 {
    rare(operation, |_| !Task::current().is_host_root())
}

/// Reading a key of the kernel's, such as a Kerberos ticket. After `EACCES`, the kernel would still
/// let the task read one that is in its keyrings.
#[inline(always)]
pub fn key() -> i32 {
    if Run::first().is_some() && !Task::current().is_host_root() { -EPERM } else { 0 }
}

/// Something that a run may do only to its own processes. A mere probe is not recorded.
#[inline(always)]
pub fn towards(operation: Operation, other: Task, is_probe: bool) -> i32 {
    rare(operation, |request| {
        request.party = other.cgroup();
        request.set_silent(is_probe);
        !Task::current().is_host_root()
    })
}

/// Whether the quick walk allows the operation, and has done all that follows from that.
#[inline(always)]
fn settles(run: Run, operation: Operation, dentry: Dentry<Direct>, request: &mut Request) -> bool {
    if run.next().is_some() || !near::locate(run, dentry, &mut request.found[0]) {
        return false;
    }
    if request.found[0].judge(operation).is_err() {
        return request.found[0].is_inner_access();
    }
    ownership::is_plain(operation, dentry, &request.found[0])
        && (!operation.is_change() || completes(run, dentry, dentry, request))
}

/// Records an allowed change if it is in the workspace. `false` leaves it to the full judgement.
#[inline(always)]
fn completes(run: Run, source: Dentry<Direct>, target: Dentry<Direct>, request: &Request) -> bool {
    let recorded = request.is_announced() && request.touches_workspace();
    !source.controls_confinement()
        && (!recorded
            || report::send_short::<Direct>(
                request,
                source.address(),
                target.address(),
                run,
                Outcome::of(None),
            ))
}
