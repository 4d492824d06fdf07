//! The full judgement: every run that the task is in, any path, and all refusals.

use fs_common::automaton::Rights;
use fs_common::maps::{Area, LEVELS, Scope};
use fs_common::record::NO_PATH;
use fs_common::rules::{EACCES, EXDEV, Operation, Reason, Side};

use crate::kernel::Task;
use crate::maps::Memory;
use crate::report::{self, Outcome};
use crate::request::Request;
use crate::runs::Run;
use crate::verifier::{global, opaque};
use crate::{far, ownership, terminals};

/// The hook's result, for a task whose outermost run is `first`.
#[inline(always)]
pub fn judge(request: &mut Request, first: Run) -> i32 {
    // Constants, since the verifier must see that the result is an errno.
    match judge_all(request, first.0) {
        0 => 0,
        EXDEV => -EXDEV,
        _ => -EACCES,
    }
}

global! {
    /// Every run that refuses records it. A change is recorded only once all have allowed it, which
    /// with nested runs takes a second round.
    fn judge_all(request: &mut Request, first: u32) -> i32, else EACCES, {
        let mut round = Round { run: first, first, errnos: 0, announce: Run(first).next().is_none().into() };
        for _ in 0..opaque(2 * LEVELS as usize) {
            far::locate(request, round.run);
            ownership::examine(request, round.run);
            if conclude(request, &raw mut round) == 0 {
                return if round.errnos & !EXDEV == 0 { round.errnos } else { EACCES };
            }
        }
        EACCES
    }
}

/// How far [`judge_all`] has come.
#[repr(C)]
struct Round {
    run: u32,
    first: u32,
    /// The bits of all errors so far.
    errnos: i32,
    announce: u32,
}

global! {
    /// Asks one run, whose paths have been located. Returns 0 if it was the last.
    fn conclude(request: &mut Request, round: *mut Round) -> u32, else 0, {
        // SAFETY: the only caller passes a reference.
        let Some(round) = (unsafe { round.as_mut() }) else { return 0 };
        round.errnos |= ask(request, round.run, round.announce);
        if let Some(next) = Run(round.run).next() {
            round.run = next.0;
        } else if round.errnos == 0 && round.announce == 0 && request.is_announced() {
            (round.run, round.announce) = (round.first, 1);
        } else {
            return 0;
        }
        1
    }
}

global! {
    fn ask(request: &mut Request, run: u32, announce: u32) -> i32, else EACCES, {
        let operation = Operation::from_code(request.operation as u8);
        let (Some(memory), Some(operation)) = (Memory::get(), operation) else { return EACCES };
        let scope = memory.scope(Run(run).slot());
        if request.party.is_within(Run(run).level(), scope.cgroup) {
            return 0;
        }
        let verdict = if scope.flags & Scope::REVOKED == 0 {
            match (verdict(request, operation, scope), stream_access(request, run)) {
                (_, HELD) => Ok(()),
                // A pipe has no path to refuse it by. Its other end may be an unconfined shell's.
                (Ok(()), NOT_HELD) if request.found[0].anchor == NO_PATH => Err((Reason::Escape, Side::Source)),
                (Err(_), _) if request.found[0].is_inner_access() => Ok(()),
                (verdict, _) => verdict,
            }
        } else {
            Err((Reason::Revoked, Side::Source))
        };
        let recorded = match verdict {
            Ok(()) => announce != 0 && request.is_announced() && request.touches_workspace(),
            Err(_) => !request.is_silent() && scope.flags & Scope::SILENT == 0,
        };
        if recorded {
            report::send(request, run, Outcome::of(verdict.err()).0);
        }
        verdict.map_or_else(|(reason, _)| reason.errno(), |()| 0)
    }
}

#[inline(always)]
fn verdict(request: &Request, operation: Operation, scope: &Scope) -> Result<(), (Reason, Side)> {
    let ([source, target], dentry) = (&request.found, request.dentries[0]);
    match operation {
        Operation::Mount if request.is_astray() => Err((Reason::OtherWorkspace, Side::Source)),
        Operation::Execute
            if request.is_privileged() && scope.flags & Scope::REFUSES_PRIVILEGED != 0 =>
        {
            Err((Reason::Privileged, Side::Source))
        }
        // A runtime sets up a container's mounts. One inside the workspace needs an anchor, which
        // can be looked for only once it has been made.
        Operation::Mount
            if (source.area == Area::OUTSIDE || scope.flags & Scope::STARTS_CONTAINERS != 0)
                && Task::current().is_host_root() =>
        {
            Ok(())
        }
        Operation::Connect if dentry.address() == 0 && scope.flags & Scope::GOVERNS_HOST != 0 => {
            Err((Reason::ForeignSocket, Side::Source))
        }
        _ if operation.is_change()
            && dentry.controls_confinement()
            && !Task::current().is_host_root() =>
        {
            Err((Reason::Escape, Side::Source))
        }
        Operation::Link | Operation::Rename => source.judge_pair(operation, dentry.kind(), target),
        _ => source.judge(operation),
    }
}

const NO_STREAM: u32 = 0;
const HELD: u32 = 1;
const NOT_HELD: u32 = 2;

global! {
    /// Whether the request opens an inherited stream or the task's own terminal, and with access
    /// that the task has to it already.
    fn stream_access(request: &mut Request, run: u32) -> u32, else NOT_HELD, {
        let Some(memory) = Memory::get().filter(|_| request.stream_needs != Rights::NONE) else { return NO_STREAM };
        let (scope, inode) = (memory.scope(Run(run).slot()), request.dentries[0].identity());
        let mut held = Rights::NONE;
        for (stream, rights) in scope.streams.iter().zip(scope.stream_rights) {
            if *stream == inode {
                held = held.with(rights);
            }
        }
        // A terminal's inode number passes to the next one, so having inherited it is not enough.
        if request.dentries[0].is_on_devpts() {
            let may = held != Rights::NONE || request.found[0].admits_own_terminal();
            let is_own = may && terminals::is_own(request.dentries[0], request.stream_needs);
            return if is_own { HELD } else { NO_STREAM };
        }
        if held == Rights::NONE { NO_STREAM } else if held.contains(request.stream_needs) { HELD } else { NOT_HELD }
    }
}
