//! Links and renames, which are judged by two names and by the kind of file that moves.

use std::sync::PoisonError;

use fs_common::automaton::Rights;
use fs_common::rules::{self, Kind, Operation, Reason, Side};
use landlock::{
    AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError,
};
use rustix::fs::{Access, AtFlags, Mode, RenameFlags};
use rustix::io::Errno;

use super::change::{check_mounted_writable, check_vacant};
use super::judge::{Ruling, Sight, Subject, attempt};
use super::walk::Entry;
use super::{Found, Location, Proxy, Result, is_protected, number};
use crate::layout::below;

/// The kind of file that moves forth and, in an exchange, the kind that moves back.
type Moves = (Kind, Option<Kind>);

/// Every ward's view of the two names. Where the file at one forbids the operation, that is its
/// standing.
struct Pairs(Vec<[Sight; 2]>);

impl Pairs {
    fn new(proxy: Proxy, operation: Operation, source: &Subject, target: &Subject) -> Self {
        let look = |subject, side| {
            proxy.look(subject, Rights::ALL).map(move |(ward, sight)| Sight {
                standing: proxy.examine(ward, (operation, side), &sight, subject),
                ..sight
            })
        };
        Self(look(source, Side::Source).zip(look(target, Side::Target)).map(Into::into).collect())
    }

    fn allow_rename(&self, (forth, back): Moves) -> bool {
        let allows = |kind, from, to| verdict(Operation::Rename, kind, from, to).is_ok();
        self.0.iter().all(|[a, b]| allows(forth, a, b) && back.is_none_or(|it| allows(it, b, a)))
    }

    fn rule(self, proxy: Proxy<'_>, operation: Operation, moves: Moves) -> Ruling<'_> {
        let needs_origin = self.0.iter().any(|[_, target]| target.needs_origin());
        let attempts = self.0.into_iter().map(|[source, target]| {
            let back = moves.1.map(|kind| verdict(operation, kind, &target, &source));
            if let Some(Err(refusal)) = back {
                return attempt(operation, [target.place, source.place], Some(refusal));
            }
            let refusal = verdict(operation, moves.0, &source, &target).err();
            attempt(operation, [source.place, target.place], refusal)
        });
        Ruling { proxy, attempts: attempts.collect(), needs_origin }
    }
}

fn verdict(
    operation: Operation,
    kind: Kind,
    from: &Sight,
    to: &Sight,
) -> Result<(), (Reason, Side)> {
    let from = from.standing.map_err(|reason| (reason, Side::Source))?;
    let to = to.standing.map_err(|reason| (reason, Side::Target))?;
    let rule = if operation == Operation::Link { rules::judge_link } else { rules::judge_rename };
    rule(kind, from, to)
}

impl Proxy<'_> {
    /// Gives `source` another name.
    pub fn link(self, source: &Found, at: Location) -> Result<()> {
        let entry = self.entry(at)?;
        let sooner = || {
            check_vacant(&entry, false)?;
            if source.status.mount != entry.folder.status.mount {
                return Err(Errno::XDEV);
            }
            self.check_linkable(source)
        };
        if !entry.is_ordinary() {
            return sooner();
        }
        let pairs =
            Pairs::new(self, Operation::Link, &source.subject(), &entry.folder.child(entry.bare()));
        let _arriving = self.resolver.arrivals.read().unwrap_or_else(PoisonError::into_inner);
        pairs.rule(self, Operation::Link, (source.status.kind(), None)).enforce(sooner)?.carry_out(
            || {
                if !self.has_other_names(source) {
                    self.remember(source);
                }
                let (held, follow) = (&self.resolver.descriptors, AtFlags::SYMLINK_FOLLOW);
                rustix::fs::linkat(held, number(source), &entry.folder, &entry.written, follow)
            },
        )
    }

    /// Moves or exchanges a name.
    pub fn rename(self, from: Location, to: Location, flags: RenameFlags) -> Result<()> {
        let exchange = flags.contains(RenameFlags::EXCHANGE);
        let known = RenameFlags::EXCHANGE | RenameFlags::NOREPLACE | RenameFlags::WHITEOUT;
        if !known.contains(flags) || (exchange && flags != RenameFlags::EXCHANGE) {
            return Err(Errno::INVAL);
        }
        let (from, to) = (self.entry(from)?, self.entry(to)?);
        let Some((forth, back)) = moves(&from, &to, flags)? else { return Ok(()) };
        let moves_folder = forth == Kind::Folder || back == Some(Kind::Folder);
        let [source, target] =
            [&from, &to].map(|entry| entry.folder.child(entry.bare()).with_contents(moves_folder));
        let pairs = Pairs::new(self, Operation::Rename, &source, &target);
        let returns_to_origin = exchange && pairs.0.iter().any(|[source, _]| source.needs_origin());

        // A rename acts on names, so another kind of file could take one's place after the verdict.
        // A slash makes the kernel insist on a folder, and Landlock can forbid the other two kinds.
        let mut forbidden = BitFlags::EMPTY;
        for (kind, right) in [(Kind::Folder, AccessFs::MakeDir), (Kind::Symlink, AccessFs::MakeSym)]
        {
            let unless_folder = |actual| if actual == Kind::Folder { actual } else { kind };
            if !pairs.allow_rename((unless_folder(forth), back.map(unless_folder))) {
                forbidden |= right;
            }
        }
        // Landlock cannot let a symlink go one way of an exchange only. A lock has to do.
        let one_way = forbidden.contains(AccessFs::MakeSym)
            && (forth == Kind::Symlink || back == Some(Kind::Symlink));
        let arrivals = &self.resolver.arrivals;
        let _frozen = one_way.then(|| arrivals.write().unwrap_or_else(PoisonError::into_inner));
        let _arriving = (!one_way).then(|| arrivals.read().unwrap_or_else(PoisonError::into_inner));
        let ruling = pairs.rule(self, Operation::Rename, (forth, back));
        let ruling = ruling.enforce(|| Ok(()))?;
        if one_way {
            if moves(&from, &to, flags)? != Some((forth, back)) {
                return Err(self.refuse(Operation::Rename, Reason::Unstable));
            }
            forbidden.remove(AccessFs::MakeSym);
        }
        let spell = |entry: &Entry, kind| match kind {
            Some(Kind::Folder) => [entry.bare(), b"/"].concat(),
            _ => entry.written.clone(),
        };
        let (old, new) = (spell(&from, Some(forth)), spell(&to, back));
        let rename =
            || rustix::fs::renameat_with(&from.folder.fd, &old, &to.folder.fd, &new, flags);
        let needs_origin = ruling.needs_origin;
        ruling.carry_out(|| {
            if returns_to_origin {
                self.remember_sole(&to);
            }
            if !needs_origin {
                return self.without(forbidden, rename);
            }
            self.remember_sole(&from);
            self.removing(&to, || self.without(forbidden, rename))
        })?;
        if moves_folder {
            self.resolver.exact_folders.clear();
        }
        Ok(())
    }

    /// Runs `act` in a thread that cannot make these kinds of name. Unlike a lock, that also holds
    /// against another run in the same workspace.
    fn without(
        self,
        forbidden: BitFlags<AccessFs>,
        act: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        if forbidden.is_empty() {
            return act();
        }
        let root = &self.resolver.root;
        let restrict = || -> Result<_, RulesetError> {
            Ruleset::default()
                .set_compatibility(CompatLevel::HardRequirement)
                .handle_access(forbidden | AccessFs::Refer)?
                .create()?
                .add_rule(PathBeneath::new(root, AccessFs::Refer))?
                .restrict_self()
        };
        std::thread::scope(|scope| {
            let guarded = || restrict().map_err(|_| Errno::ACCESS).and_then(|_| act());
            let thread = std::thread::Builder::new().spawn_scoped(scope, guarded);
            thread.map_err(|_| Errno::NOMEM)?.join().unwrap_or(Err(Errno::IO))
        })
    }

    /// The kernel's rule against linking to other users' files.
    fn check_linkable(self, source: &Found) -> Result<()> {
        let mode = source.status.mode;
        let is_safe = source.status.file_type.is_file()
            && !mode.contains(Mode::SUID)
            && !mode.contains(Mode::SGID | Mode::XGRP)
            && self.check_access(source, Access::READ_OK | Access::WRITE_OK).is_ok();
        let is_own = source.status.owner == rustix::process::geteuid().as_raw();
        if is_own || is_safe || !is_protected("hardlinks", 1) { Ok(()) } else { Err(Errno::PERM) }
    }
}

/// What moves, or the error that the kernel finds before its hooks. Nothing moves if both names are
/// one file's.
fn moves(from: &Entry, to: &Entry, flags: RenameFlags) -> Result<Option<Moves>> {
    let keeps_target = flags.contains(RenameFlags::NOREPLACE);
    if from.folder.status.mount != to.folder.status.mount {
        return Err(Errno::XDEV);
    }
    if !from.is_ordinary() || !to.is_ordinary() {
        return Err(if from.is_ordinary() && keeps_target { Errno::EXIST } else { Errno::BUSY });
    }
    check_mounted_writable(&from.folder)?;
    let (source, target) = (from.occupant()?.ok_or(Errno::NOENT)?, to.occupant()?);
    let is_same = target.is_some_and(|target| target.identity == source.identity);
    let (forth, target) = (source.kind(), target.map(|status| status.kind()));
    if keeps_target && target.is_some() {
        return Err(Errno::EXIST);
    }
    let back = flags.contains(RenameFlags::EXCHANGE).then(|| target.ok_or(Errno::NOENT));
    let back = back.transpose()?;
    check_apart(from, to, back.is_some())?;
    if (from.has_slash() && forth != Kind::Folder)
        || (to.has_slash() && back.unwrap_or(forth) != Kind::Folder)
    {
        return Err(Errno::NOTDIR);
    }
    match (forth, target.filter(|_| back.is_none())) {
        _ if is_same => Ok(None),
        (Kind::Folder, Some(Kind::File | Kind::Symlink)) => Err(Errno::NOTDIR),
        (Kind::File | Kind::Symlink, Some(Kind::Folder)) => Err(Errno::ISDIR),
        _ => Ok(Some((forth, back))),
    }
}

/// Neither name may lie beneath the other.
fn check_apart(from: &Entry, to: &Entry, exchange: bool) -> Result<()> {
    let holds = |outer: &Entry, inner: &Entry| {
        let name = outer.folder.name.join(outer.bare());
        name.path().zip(inner.folder.name.path()).is_some_and(|(a, b)| below(a, b).is_some())
    };
    match (holds(from, to), holds(to, from)) {
        (false, false) => Ok(()),
        (false, true) if !exchange => Err(Errno::NOTEMPTY),
        _ => Err(Errno::INVAL),
    }
}
