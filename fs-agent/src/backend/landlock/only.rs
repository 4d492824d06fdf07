//! Landlock with no broker: native speed, for policies made of whole subtrees.
//!
//! A rule covers all beneath a folder. So a folder whose contents differ in their rights gets only
//! what all of them have, and its present entries get rules of their own.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::Write;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use fs_common::automaton::Rights;
use fs_common::ioctl::{ESCAPES, NAME_MASK};
use landlock::{ABI, Access, AccessFs, BitFlags, Scope};
use libc::{EACCES, ENOSYS};
use rustix::fs::{OFlags, PROC_SUPER_MAGIC};
use rustix::stdio::{stderr, stdin, stdout};

use super::filter::{self, Action, Rule, Test};
use super::kernel::Kernel;
use super::wall::{self, Wall};
use super::{LandlockError, Run, at, exit, table};
use crate::confinement::Confinement;
use crate::layout::Place;
use crate::policy::Span;
use crate::resolve::Status;
use crate::{launch, sys, text};

/// What it takes to make and remove names of every kind.
const NAMING: Rights = Rights::WRITE.with(Rights::FOLDER).with(Rights::SYMLINK);
const SHOWN_MAX: usize = 8;

/// `O_TRUNC` on an open that is not for writing.
const TRUNCATES: (u32, &[u32]) = (0o1003, &[0o1000, 0o1003]);
/// Before ABI 3, Landlock lets any file be cut short.
const WITHOUT_TRUNCATE: &[Rule] = &[
    (libc::SYS_truncate, &[], Action::Return(EACCES)),
    (libc::SYS_openat, &[Test::Among(2, TRUNCATES.0, TRUNCATES.1)], Action::Return(EACCES)),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, &[Test::Among(1, TRUNCATES.0, TRUNCATES.1)], Action::Return(EACCES)),
    (libc::SYS_openat2, &[], Action::Return(ENOSYS)),
];
const ESCAPING_IOCTLS: Rule =
    (libc::SYS_ioctl, &[Test::Among(1, NAME_MASK, &ESCAPES)], Action::Return(EACCES));

pub(super) fn run(run: &Run) -> Result<ExitStatus, LandlockError> {
    let (kernel, confinement) = (Kernel::probe()?, &run.confinement);
    if let Some(rule) = confinement.terms().irregular_rule() {
        return Err(LandlockError::NotSubtree(Box::new(rule.clone())));
    }
    let governs_host = confinement.terms().governs_host();
    let scopes = if governs_host { Scope::from_all(ABI::V6) } else { Scope::Signal.into() };
    let wall = Wall::new(kernel, access(Rights::ALL, true), scopes)?;
    let mut survey = Survey { confinement, turns: Vec::new(), wall, narrowed: Vec::new() };
    survey.find_turns();
    survey.visit(Path::new("/"), BitFlags::EMPTY)?;
    survey.grant_own_terminal()?;
    let _ = std::io::stderr().write_all(notice(kernel, &survey.narrowed).as_bytes());

    launch::drop_privileges()?;
    survey.wall.raise()?;
    let truncating = WITHOUT_TRUNCATE.iter().filter(|_| kernel.abi < 3);
    let rules = table::SHUT.iter().chain([&ESCAPING_IOCTLS]).chain(truncating).copied();
    sys::seccomp::install(&filter::compile(rules)).map_err(at("install a seccomp filter"))?;
    Ok(exit(run.launch.replace()))
}

/// The Landlock rights that give no more than `rights`.
fn access(rights: Rights, is_folder: bool) -> BitFlags<AccessFs> {
    let file = AccessFs::from_file(ABI::V9);
    [
        (Rights::READ, AccessFs::from_read(ABI::V9)),
        (Rights::WRITE_DATA, AccessFs::WriteFile | AccessFs::Truncate),
        (NAMING, AccessFs::from_write(ABI::V9) & !file),
        (Rights::CONNECT, AccessFs::ResolveUnix.into()),
    ]
    .into_iter()
    .filter(|&(needed, _)| rights.contains(needed))
    .map(|(_, access)| if is_folder { access } else { access & file })
    .fold(BitFlags::EMPTY, |all, access| all | access)
}

struct Survey<'a> {
    confinement: &'a Confinement,
    /// The workspace and each mount that shows files named elsewhere, with the rights there.
    turns: Vec<(PathBuf, Span)>,
    wall: Wall,
    /// Folders of the workspace, and writable ones outside it, that got less than is theirs.
    narrowed: Vec<Place>,
}

impl Survey<'_> {
    fn find_turns(&mut self) {
        let layout = self.confinement.layout();
        let points = layout.mounts().iter().map(|it| Path::new(OsStr::from_bytes(&it.point)));
        for path in std::iter::once(layout.workspace()).chain(points) {
            let only = |rights| Span { all: rights, any: rights };
            let span = match layout.locate(path.as_os_str().as_bytes()) {
                Some(Place::Host(name)) if name == path.as_os_str().as_bytes() => continue,
                Some(place) => {
                    both(only(self.confinement.rights(&place)), self.beneath(path, &place))
                }
                None => only(Rights::NONE),
            };
            self.turns.push((path.into(), span));
        }
    }

    /// Lets `/dev/stdout` and its kind be opened where they stand for a terminal.
    fn grant_own_terminal(&mut self) -> Result<(), LandlockError> {
        let is_terminal = |stream: &BorrowedFd| {
            let access = rustix::fs::fcntl_getfl(stream).map(|flags| flags & OFlags::ACCMODE);
            rustix::termios::isatty(stream) && access == Ok(OFlags::RDWR)
        };
        for stream in [stdin(), stdout(), stderr()].into_iter().filter(is_terminal) {
            let held = stream.try_clone_to_owned().map_err(at("hold the terminal"))?;
            self.wall.grant(held, AccessFs::ReadFile | AccessFs::WriteFile | AccessFs::Truncate)?;
        }
        Ok(())
    }

    /// The rights of all that can be reached beneath `path`, whose name is `place`.
    fn beneath(&self, path: &Path, place: &Place) -> Span {
        let name = Path::new(OsStr::from_bytes(place.path()));
        let turns = self
            .turns
            .iter()
            .filter(|(turn, _)| turn != path && (turn.starts_with(path) || turn.starts_with(name)));
        turns.map(|&(_, span)| span).fold(self.confinement.span_beneath(place), both)
    }

    fn visit(&mut self, path: &Path, inherited: BitFlags<AccessFs>) -> Result<(), LandlockError> {
        let bytes = path.as_os_str().as_bytes();
        let Some(place) = self.confinement.layout().locate(bytes) else { return Ok(()) };
        let Ok(held) = wall::hold(bytes) else { return Ok(()) };
        let own = self.confinement.rights(&place);
        if !Status::of(&held).is_ok_and(|status| status.file_type.is_dir()) {
            return self.wall.grant(held, access(own, false) & !inherited);
        }
        let beneath = self.beneath(path, &place);
        let mut given = access(beneath.all, true);
        if !own.contains(Rights::READ) {
            given.remove(AccessFs::ReadDir);
        }
        // Its entries come and go with every process, and would keep no rule.
        let is_procfs = rustix::fs::fstatfs(&held).is_ok_and(|it| it.f_type == PROC_SUPER_MAGIC);
        self.wall.grant(held, given & !inherited)?;
        let given = given | inherited;
        let wanted = access(own, true) & (AccessFs::ReadDir | AccessFs::MakeReg);
        let is_of_note = matches!(place, Place::Workspace(_)) || own.contains(Rights::WRITE);
        if is_of_note && !given.contains(wanted) {
            self.narrowed.push(place);
        }
        if is_procfs || given.contains(access(beneath.any, true)) {
            return Ok(());
        }
        // A folder that cannot be listed may still be on the way to the workspace.
        let listed = std::fs::read_dir(path).into_iter().flatten().flatten().map(|it| it.path());
        let on_the_way = self
            .turns
            .iter()
            .filter_map(|(turn, _)| Some(path.join(turn.strip_prefix(path).ok()?.iter().next()?)));
        let entries: BTreeSet<PathBuf> = listed.chain(on_the_way).collect();
        entries.iter().try_for_each(|entry| self.visit(entry, given))
    }
}

fn both(a: Span, b: Span) -> Span {
    Span { all: Rights(a.all.0 & b.all.0), any: a.any.with(b.any) }
}

fn notice(kernel: Kernel, narrowed: &[Place]) -> String {
    let mut unguarded = vec![
        "modes, owners, times, attributes",
        "watches",
        "hard links, private files, git objects",
    ];
    unguarded.extend((!kernel.scopes_signals()).then_some("signals"));
    unguarded.extend((kernel.abi < 9).then_some("unix sockets"));
    let mut lines = vec![format!("reports nothing, and does not guard {}", unguarded.join(", "))];
    if !narrowed.is_empty() {
        let shown = narrowed.iter().take(SHOWN_MAX).map(|it| text::quoted(it.path()).to_string());
        let more =
            narrowed.len().checked_sub(SHOWN_MAX + 1).map(|more| format!("{} more", more + 1));
        let folders = shown.chain(more).collect::<Vec<_>>().join(", ");
        lines.push(format!("may refuse to list, add or remove the names directly in {folders}"));
    }
    lines.iter().flat_map(|line| ["fs-agent: landlock-only ", line, "\n"]).collect()
}
