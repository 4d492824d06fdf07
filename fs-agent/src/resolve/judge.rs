//! Puts a resolved name before every policy that holds the caller.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use bstr::BString;
use fs_common::PATH_MAX;
use fs_common::automaton::{Rights, State};
use fs_common::ownership::needs_origin;
use fs_common::rules::{self, Operation, Reason, Side, Standing};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::folder_set::{FolderSet, parent};
use super::made::MadeFiles;
use super::name::hold_exactly;
use super::open::terminal_index;
use super::{
    ALLOWED, Found, HOLD, Identity, Manner, Name, Proxy, Resolver, Result, Status, number,
};
use crate::confinement::Confinement;
use crate::layout::{Layout, Mount, Place, below};
use crate::observation::Attempt;

const UNGOVERNED: Standing = Standing { rights: Rights::ALL, beneath: State(0), anchor: false };

/// Where a [`Ward`] allows anything at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Wherever its rules say.
    Everywhere,
    /// Only inside the workspace.
    Workspace,
    /// Nowhere: the run was revoked.
    Nowhere,
}

/// A confinement that is in force.
#[derive(Debug)]
pub struct Ward {
    confinement: Arc<Confinement>,
    layout: Layout,
    reach: Reach,
    /// The workspace is this inode, wherever something outside may move it.
    root: OwnedFd,
    /// The link to it in `/proc/self/fd`, which is read for every verdict.
    link: OwnedFd,
    streams: Vec<Stream>,
    pub(super) made: MadeFiles,
    /// Folders that the run cannot move, and that neither are nor lie in a private one.
    pub(super) public_folders: FolderSet,
}

/// A file that a run has open from its start.
#[derive(Debug)]
pub struct Stream {
    identity: Identity,
    rights: Rights,
    /// Keeps its inode number from passing to another file.
    _held: OwnedFd,
}

impl Stream {
    /// The `held` file, as it is open in the run.
    pub fn new(held: OwnedFd, reads: bool, writes: bool) -> Result<Self> {
        let grant = |is_open: bool, right| if is_open { right } else { Rights::NONE };
        let rights = grant(reads, Rights::READ).with(grant(writes, Rights::WRITE_DATA));
        Ok(Self { identity: Status::of(&held)?.identity, rights, _held: held })
    }
}

impl Ward {
    /// Ties `confinement` to its workspace, as `resolver` sees it.
    pub fn new(resolver: &Resolver, confinement: Arc<Confinement>) -> Result<Self> {
        let layout = confinement.layout().clone();
        Self::seen_as(resolver, confinement, layout, Reach::Everywhere)
    }

    /// The same where `resolver` has the workspace at another path, or among other mounts.
    pub fn seen_as(
        resolver: &Resolver,
        confinement: Arc<Confinement>,
        layout: Layout,
        reach: Reach,
    ) -> Result<Self> {
        let workspace = layout.workspace().as_os_str().as_bytes();
        let root = hold_exactly(resolver.root.as_fd(), workspace, OFlags::DIRECTORY)?;
        let flags = HOLD | OFlags::NOFOLLOW;
        let link = rustix::fs::openat(&resolver.descriptors, number(&root), flags, Mode::empty())?;
        let (streams, made, public_folders) = Default::default();
        Ok(Self { confinement, layout, reach, root, link, streams, made, public_folders })
    }

    /// Lets inherited streams be opened again, as `/dev/stdout` is, with the access that they have.
    #[must_use]
    pub fn inheriting(self, streams: Vec<Stream>) -> Self {
        Self { streams, ..self }
    }

    /// The policy.
    pub fn confinement(&self) -> &Arc<Confinement> {
        &self.confinement
    }

    /// The workspace root.
    pub fn workspace(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    fn standing(&self, place: &Place, needed: Rights) -> Result<Standing, Reason> {
        match (self.reach, place) {
            (Reach::Nowhere, _) => Err(Reason::Revoked),
            (Reach::Workspace, Place::Host(_)) => Err(Reason::Escape),
            _ => Ok(self.confinement.standing_among(&self.layout, place, needed)),
        }
    }

    fn locate(&self, path: &[u8]) -> Result<Place, Reason> {
        let layout = &self.layout;
        let mut place = layout.locate(path).ok_or(Reason::UnknownMount)?;
        let was = layout.workspace().as_os_str().as_bytes();
        let mut buffer = [MaybeUninit::uninit(); PATH_MAX];
        let now = rustix::fs::readlinkat_raw(&self.link, c"", &mut buffer);
        let now = &*now.map_err(|_| Reason::Unreadable)?.0;
        if now != was {
            let absolute = |place| match place {
                Place::Workspace(rest) => Place::Host(was.into()).join(&rest).path().into(),
                Place::Host(path) => path,
            };
            let root: BString = absolute(layout.locate(now).ok_or(Reason::UnknownMount)?);
            let path = absolute(place);
            place = match below(&root, &path) {
                Some(rest) => Place::Workspace(rest.into()),
                None => Place::Host(path),
            };
        }
        let length = place.path().len() + usize::from(matches!(place, Place::Workspace(_)));
        if length > PATH_MAX { Err(Reason::TooDeep) } else { Ok(place) }
    }
}

/// Where a name stands in the tree.
#[derive(Clone, Copy)]
pub(super) enum Position<'a> {
    File(&'a Found<'a>),
    /// A name in a folder, which need not exist.
    Entry(&'a Found<'a>, &'a [u8]),
}

/// A name that is up for judgement.
pub(super) struct Subject<'a> {
    pub(super) position: Position<'a>,
    name: std::borrow::Cow<'a, Name>,
    mount: Option<&'a Mount>,
    /// Whether the name is a folder whose own case rule matters too.
    with_contents: bool,
    /// Whether the operation sets the mode that the file has.
    pub(super) has_same_mode: bool,
}

impl Subject<'_> {
    /// For what could hide a folder that ignores case, by moving it or making it unreadable.
    pub(super) fn with_contents(self, is_folder: bool) -> Self {
        Self { with_contents: is_folder, ..self }
    }
}

impl Found<'_> {
    pub(super) fn subject(&self) -> Subject<'_> {
        let name = std::borrow::Cow::Borrowed(&self.name);
        Subject {
            position: Position::File(self),
            name,
            mount: self.mount,
            with_contents: false,
            has_same_mode: false,
        }
    }

    /// The name `name` inside this folder.
    pub(super) fn child<'a>(&'a self, name: &'a [u8]) -> Subject<'a> {
        let (position, name) =
            (Position::Entry(self, name), std::borrow::Cow::Owned(self.name.join(name)));
        Subject { position, name, mount: self.mount, with_contents: false, has_same_mode: false }
    }
}

/// One ward's view of a name.
pub(super) struct Sight {
    pub(super) place: Option<Place>,
    pub(super) standing: Result<Standing, Reason>,
}

impl Sight {
    /// Whether a file that is made here must be remembered.
    pub(super) fn needs_origin(&self) -> bool {
        self.standing.is_ok_and(|standing| needs_origin(standing.rights))
    }
}

/// Every ward's verdict on one operation, in the wards' order.
#[must_use]
pub(super) struct Ruling<'a> {
    pub(super) proxy: Proxy<'a>,
    pub(super) attempts: Vec<Attempt>,
    /// Whether any of them tells the run's files from others' at the path, or at the new name.
    pub(super) needs_origin: bool,
}

impl Ruling<'_> {
    /// Reports any refusal and fails with it, unless the kernel would have failed `sooner`.
    pub(super) fn enforce(self, sooner: impl FnOnce() -> Result<()>) -> Result<Self> {
        let errors = self.attempts.iter().filter_map(|attempt| Some(attempt.refusal?.0.errno()));
        // `EACCES` is below `EXDEV`, which would promise that a copy can work.
        let Some(errno) = errors.min() else {
            // Otherwise the operation itself finds these errors.
            return if self.proxy.only_asks() { sooner().map(|()| self) } else { Ok(self) };
        };
        sooner()?;
        self.report(|attempt| attempt.refusal.is_some());
        Err(Errno::from_raw_os_error(errno))
    }

    /// Carries out an operation that [`Self::enforce`] has let through, and reports a change.
    pub(super) fn carry_out<T>(self, act: impl FnOnce() -> Result<T>) -> Result<T> {
        let done = if self.proxy.only_asks() { Err(ALLOWED) } else { act() }?;
        self.report(|attempt| {
            let inside = |place: &Option<Place>| matches!(place, Some(Place::Workspace(_)));
            attempt.operation.is_change() && (inside(&attempt.path) || inside(&attempt.target))
        });
        Ok(done)
    }

    fn report(self, wanted: impl Fn(&Attempt) -> bool) {
        for (ward, attempt) in self.attempts.into_iter().enumerate() {
            if wanted(&attempt) {
                self.proxy.caller.report(ward, attempt);
            }
        }
    }
}

impl<'a> Proxy<'a> {
    /// Judges `operation` on a file, and reports a refusal.
    pub fn judge(self, operation: Operation, file: &Found) -> Result<()> {
        self.hear(operation, &file.subject()).enforce(|| Ok(())).map(drop)
    }

    /// Judges `operation` on the name `name` in `folder`, and reports nothing.
    pub fn allows(self, operation: Operation, folder: &Found, name: &[u8]) -> bool {
        let ruling = self.hear(operation, &folder.child(name));
        ruling.attempts.iter().all(|attempt| attempt.refusal.is_none())
    }

    /// Judges connecting to `socket`, except under the first `owners` wards, whose runs bound it.
    pub fn judge_connect(self, socket: &Found, owners: usize) -> Result<()> {
        let mut ruling = self.hear(Operation::Connect, &socket.subject());
        for attempt in ruling.attempts.iter_mut().take(owners) {
            attempt.refusal.take_if(|(reason, _)| *reason == Reason::ForeignSocket);
        }
        let sooner = || {
            self.check_access(socket, rustix::fs::Access::WRITE_OK)?;
            if socket.status.file_type.is_socket() { Ok(()) } else { Err(Errno::CONNREFUSED) }
        };
        ruling.enforce(sooner).map(drop)
    }

    /// Has every ward refuse an operation that has no path. Returns the error to give.
    pub fn refuse(self, operation: Operation, reason: Reason) -> Errno {
        self.refuse_from(0, operation, reason)
    }

    /// The same for the wards from the index `first` on. Those outside them have no objection.
    pub fn refuse_from(self, first: usize, operation: Operation, reason: Reason) -> Errno {
        for ward in first..self.caller.wards().len() {
            self.caller
                .report(ward, attempt(operation, [None, None], Some((reason, Side::Source))));
        }
        Errno::from_raw_os_error(reason.errno())
    }

    pub(super) fn only_asks(self) -> bool {
        self.caller.manner() == Manner::Asks
    }

    pub(super) fn hear(self, operation: Operation, subject: &Subject) -> Ruling<'a> {
        let mut needs_origin = false;
        let attempts = self.look(subject, needs(&[operation])).map(|(ward, sight)| {
            needs_origin |= sight.needs_origin();
            let standing = self.examine(ward, (operation, Side::Source), &sight, subject);
            let verdict = standing.and_then(|standing| rules::judge(operation, standing));
            attempt(operation, [sight.place, None], verdict.err().map(|why| (why, Side::Source)))
        });
        Ruling { proxy: self, attempts: attempts.collect(), needs_origin }
    }

    /// The standing of a name for `operation`, unless the path allows that and the file does not.
    pub(super) fn examine(
        self,
        ward: &Ward,
        (operation, side): (Operation, Side),
        sight: &Sight,
        subject: &Subject,
    ) -> Result<Standing, Reason> {
        let standing = sight.standing?;
        let is_allowed = operation.needs().is_some_and(|needed| standing.rights.contains(needed));
        if let Some(place) = sight.place.as_ref().filter(|_| is_allowed) {
            self.judge_file(ward, (operation, side), (place, standing.rights), subject)?;
        }
        Ok(standing)
    }

    /// Judges opening `file` for each of `operations`. The first is the one reported if allowed.
    pub(super) fn hear_open(self, operations: &[Operation], file: &Found) -> Ruling<'a> {
        let subject = file.subject();
        let attempts = self.look(&subject, needs(operations)).map(|(ward, sight)| {
            let streams = ward.streams.iter().filter(|it| it.identity == file.status.identity);
            // Whatever is at the other end of an inherited pipe is outside the run.
            let is_foreign = file.name == Name::Internal && streams.clone().next().is_some();
            let standing = if is_foreign { Err(Reason::Escape) } else { sight.standing };
            let held = streams.fold(Rights::NONE, |held, it| held.with(it.rights));
            let refused = operations.iter().find_map(|&operation| {
                let examined = standing
                    .and_then(|_| self.examine(ward, (operation, Side::Source), &sight, &subject));
                let why = examined.and_then(|it| rules::judge(operation, it)).err()?;
                let is_excused = match terminal_index(file) {
                    // A terminal's number passes to the next one even so.
                    Some(index) => {
                        let admits = standing.is_ok_and(|it| rules::admits_own_terminal(it.rights));
                        (admits || held != Rights::NONE)
                            && self.caller.holds_terminal(file, index, operation)
                    }
                    None => {
                        matches!(operation, Operation::Read | Operation::Write)
                            && operation.needs().is_some_and(|needed| held.contains(needed))
                    }
                };
                (!is_excused).then_some((operation, why))
            });
            let operation = refused.map_or(operations[0], |(operation, _)| operation);
            attempt(operation, [sight.place, None], refused.map(|(_, why)| (why, Side::Source)))
        });
        Ruling { proxy: self, attempts: attempts.collect(), needs_origin: false }
    }

    /// Each ward's view of `subject`, as far as the `needed` rights go.
    pub(super) fn look(
        self,
        subject: &Subject,
        needed: Rights,
    ) -> impl Iterator<Item = (&'a Ward, Sight)> {
        let folder = subject.name.path().and_then(|path| {
            if subject.with_contents { Some(path.as_ref()) } else { parent(path) }
        });
        let spelling = match subject.mount.zip(folder) {
            Some((mount, folder)) => self.resolver.check_case(mount, folder),
            None => Ok(()),
        };
        self.caller.wards().iter().map(move |ward| {
            let place = match &*subject.name {
                Name::Path(path) => ward.locate(path),
                Name::Unknown(reason) => Err(*reason),
                Name::Internal => {
                    return (&**ward, Sight { place: None, standing: Ok(UNGOVERNED) });
                }
            };
            let standing = match &place {
                Ok(place) => spelling.and_then(|()| ward.standing(place, needed)),
                Err(reason) => Err(*reason),
            };
            (&**ward, Sight { place: place.ok(), standing })
        })
    }
}

/// The rights that a verdict on `operations` looks at. Some refusals depend on [`Rights::FOLLOW`].
fn needs(operations: &[Operation]) -> Rights {
    operations.iter().filter_map(|operation| operation.needs()).fold(Rights::FOLLOW, Rights::with)
}

pub(super) fn attempt(
    operation: Operation,
    [path, target]: [Option<Place>; 2],
    refusal: Option<(Reason, Side)>,
) -> Attempt {
    Attempt { operation, path, target, refusal, program: BString::default() }
}
