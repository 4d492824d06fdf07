//! The Landlock rulesets of a brokered run.
//!
//! The run's domain lies inside the broker's. So the broker can read the run's memory but not an
//! outsider's, and the run can neither trace the broker nor, from ABI 6, signal it.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use bstr::BString;
use fs_common::automaton::Rights;
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, Scope,
};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::kernel::Kernel;
use super::{LandlockError, at};
use crate::confinement::{self, Confinement};
use crate::layout::Place;

/// Holds a file through no link. That never blocks, whatever the file is.
pub(super) fn hold(path: &[u8]) -> Result<OwnedFd, Errno> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// A ruleset that refuses what it is told to, as far as the kernel knows of it.
#[derive(Debug)]
pub(super) struct Wall {
    ruleset: RulesetCreated,
    refused: BitFlags<AccessFs>,
}

impl Wall {
    pub(super) fn new(
        kernel: Kernel,
        access: BitFlags<AccessFs>,
        scopes: BitFlags<Scope>,
    ) -> Result<Self, LandlockError> {
        let abi = ABI::from(i32::try_from(kernel.abi).unwrap_or(i32::MAX));
        let refused = access & AccessFs::from_all(abi);
        let exact = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        let mut ruleset = exact.handle_access(refused)?;
        if kernel.scopes_signals() && !scopes.is_empty() {
            ruleset = ruleset.scope(scopes)?;
        }
        Ok(Self { ruleset: ruleset.create()?, refused })
    }

    /// Allows `access` on and beneath a file.
    pub(super) fn grant(
        &mut self,
        held: OwnedFd,
        access: BitFlags<AccessFs>,
    ) -> Result<(), LandlockError> {
        if access.intersects(self.refused) {
            (&mut self.ruleset).add_rule(PathBeneath::new(held, access & self.refused))?;
        }
        Ok(())
    }

    /// The same by path. One that is missing or leads through a link gets no rule.
    fn with(
        mut self,
        paths: impl IntoIterator<Item = impl AsRef<[u8]>>,
        access: BitFlags<AccessFs>,
    ) -> Result<Self, LandlockError> {
        for held in paths.into_iter().filter_map(|path| hold(path.as_ref()).ok()) {
            self.grant(held, access)?;
        }
        Ok(self)
    }

    /// Puts the calling thread behind it.
    pub(super) fn raise(&self) -> Result<(), LandlockError> {
        self.ruleset.try_clone().map_err(at("set up Landlock"))?.restrict_self()?;
        Ok(())
    }
}

/// The broker may do to files what its user may. This only keeps it to the run's processes.
pub(super) fn around_broker(
    kernel: Kernel,
    confinement: &Confinement,
) -> Result<Wall, LandlockError> {
    if !confinement.terms().governs_host() {
        // It sends the signals for the container's [other commands](super::siblings).
        return domain(kernel, BitFlags::EMPTY, BitFlags::EMPTY);
    }
    around_host_broker(kernel)?.with(connectable(confinement), AccessFs::ResolveUnix.into())
}

/// The same for a run on the host, if it is granted no socket or the kernel does not guard them.
pub(super) fn around_host_broker(kernel: Kernel) -> Result<Wall, LandlockError> {
    let sockets = kernel.guards_sockets().then_some(AccessFs::ResolveUnix);
    domain(kernel, sockets.into_iter().collect(), Scope::Signal | Scope::AbstractUnixSocket)
}

fn domain(
    kernel: Kernel,
    refused: BitFlags<AccessFs>,
    scopes: BitFlags<Scope>,
) -> Result<Wall, LandlockError> {
    Wall::new(kernel, refused | AccessFs::Refer, scopes)?.with([b"/"], AccessFs::Refer.into())
}

/// The run may change nothing and list nothing. It may read only because `execve` needs that, and
/// no call by which it could open a file gets past the filter.
pub(super) fn around_run(kernel: Kernel, confinement: &Confinement) -> Result<Wall, LandlockError> {
    let (sockets, scopes) = seals(kernel);
    let handled =
        (AccessFs::from_all(ABI::V9) & !(AccessFs::IoctlDev | AccessFs::ResolveUnix)) | sockets;
    let mut wall = Wall::new(kernel, handled, scopes)?;
    for path in readable(confinement) {
        let held = match hold(&path) {
            Err(Errno::NOENT) => hold_above(confinement, path),
            held => held.ok(),
        };
        held.map_or(Ok(()), |held| wall.grant(held, AccessFs::ReadFile | AccessFs::Execute))?;
    }
    // `TIOCGPTPEER` and `mq_open` open files there without a path.
    wall.with(["/dev/pts", "/dev/mqueue"], AccessFs::ReadFile | AccessFs::WriteFile)
}

/// Keeps a nested run from handing its work to a process of the enclosing one.
pub(super) fn around_nested(kernel: Kernel) -> Result<Wall, LandlockError> {
    let (sockets, scopes) = seals(kernel);
    Wall::new(kernel, sockets | AccessFs::MakeBlock, scopes)
}

/// Lets a thread of the broker make a socket only beneath the `held` folder.
pub(super) fn around_bind(kernel: Kernel, held: OwnedFd) -> Result<Wall, LandlockError> {
    let mut wall = Wall::new(kernel, AccessFs::MakeSock.into(), BitFlags::EMPTY)?;
    wall.grant(held, AccessFs::MakeSock.into()).map(|()| wall)
}

fn seals(kernel: Kernel) -> (BitFlags<AccessFs>, BitFlags<Scope>) {
    if kernel.seals_sockets() {
        (AccessFs::ResolveUnix.into(), Scope::Signal | Scope::AbstractUnixSocket)
    } else {
        (BitFlags::EMPTY, Scope::Signal.into())
    }
}

/// Paths beneath which lies everything that the run may read.
fn readable(confinement: &Confinement) -> Vec<BString> {
    let layout = confinement.layout();
    let mut paths = confinement.executable_roots();
    paths.push(layout.workspace().as_os_str().as_bytes().into());
    // Landlock follows mounts upwards, so a file's second path needs a rule of its own.
    let is_second = |point: &&BString| match layout.locate(point) {
        Some(Place::Host(name)) if name == **point => false,
        place => place.is_some_and(|it| confinement.span_beneath(&it).any.contains(Rights::READ)),
    };
    paths.extend(layout.mounts().iter().map(|mount| &mount.point).filter(is_second).cloned());
    paths
}

/// A rule can only be put on what exists, so what the run may yet make is covered from above.
fn hold_above(confinement: &Confinement, missing: BString) -> Option<OwnedFd> {
    let above = Path::new(OsStr::from_bytes(&missing)).ancestors().find(|it| it.exists());
    let held = hold(above?.as_os_str().as_bytes()).ok();
    let standing =
        confinement.standing_among(confinement.layout(), &Place::Host(missing), Rights::WRITE);
    held.filter(|_| standing.rights.contains(Rights::WRITE))
}

/// Paths beneath which lies every foreign socket that the run may reach.
fn connectable(confinement: &Confinement) -> impl Iterator<Item = Vec<u8>> {
    let grants = confinement.terms().grants().iter();
    grants.filter(|grant| grant.access == confinement::Access::Connect).map(|grant| {
        let path = grant.pattern.split_literal().0;
        confinement.layout().workspace().join(OsStr::from_bytes(&path)).into_os_string().into_vec()
    })
}
