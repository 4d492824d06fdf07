//! Turns a confinement into the inodes from which the kernel starts its automata.

use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use aya::Ebpf;
use aya::programs::{Program, RawTracePointRunOptions, TestRun};
use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;
use fs_common::maps::{Identity, InodeId, Scope, filter_bit, path_hash};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::ScopeError;
use super::memory::Memory;
use super::programs::IDENTIFY;
use crate::confinement::Confinement;
use crate::layout::{Layout, Place};

/// A confinement, and the files that it is about.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    /// The rules. Only the workspace's path is taken from its own layout, so that containers with
    /// one policy can share it.
    pub confinement: &'a Confinement,
    /// The mounts.
    pub layout: &'a Layout,
    /// The `/` of the mount namespace that the layout describes.
    pub root: BorrowedFd<'a>,
    /// Whether mounts in which all is allowed go without an anchor, which allows all too. A host
    /// has a few for every container, and each container's scope need not have them.
    pub sparse: bool,
    /// For a cgroup in which containers start.
    pub expected: Option<&'a Expected>,
    /// Whether the rules for outside the workspace name the paths of one container.
    pub is_container: bool,
}

/// The mounts that a container must have in order to start.
pub struct Expected {
    /// The root of the one that holds the workspace.
    pub holder: OwnedFd,
    /// Where the container must have that one, if that is known.
    pub destination: Option<BString>,
    /// The roots of all that may be inside that one, and their names unless the layout has others.
    pub mounts: Vec<(OwnedFd, Option<Place>)>,
}

/// A standard stream that a run inherits, and may open again with the access that it has.
#[derive(Debug)]
pub struct Stream {
    /// Any descriptor for the same file.
    pub file: OwnedFd,
    /// The access.
    pub rights: Rights,
}

/// Asks the kernel how it knows a file.
pub struct Identifier<'a> {
    pub programs: &'a Ebpf,
    pub memory: &'a Memory,
}

/// The name of each anchor, or `None` where all beneath is refused.
pub type Anchors = FxHashMap<InodeId, Option<Place>>;

/// The anchors of one site.
pub struct Survey {
    pub workspace: Identity,
    /// Keeps the root's inode in memory where the filesystem has no generations: overlayfs would
    /// give it a new number when it came back.
    pub held: Option<OwnedFd>,
    pub anchors: Anchors,
    pub may_fold: bool,
    pub holder: InodeId,
}

impl Identifier<'_> {
    pub fn identify(&self, file: BorrowedFd<'_>) -> Result<Identity, ScopeError> {
        let identity = self.ask(file)?;
        if identity.on_btrfs == 0 || self.memory.knows_btrfs() {
            return Ok(identity);
        }
        self.memory.set_btrfs(super::types::btrfs_offsets().ok_or(ScopeError::NoBtrfsTypes)?);
        crate::sys::memory::trim();
        self.ask(file)
    }

    fn ask(&self, file: BorrowedFd<'_>) -> Result<Identity, ScopeError> {
        let Some(Program::RawTracePoint(program)) = self.programs.program(IDENTIFY) else {
            return Err(ScopeError::Identify(None));
        };
        let mut options = RawTracePointRunOptions::new();
        options.args[0] = file.as_raw_fd().cast_unsigned().into();
        match program.test_run(options) {
            Ok(result) if result.return_value == 0 => Ok(self.memory.identity()),
            failed => Err(ScopeError::Identify(failed.err().map(Box::new))),
        }
    }

    pub fn survey(&self, site: Site<'_>) -> Result<Survey, ScopeError> {
        let layout = site.layout;
        check_filesystems(site)?;
        // The trailing slash makes anything but a folder an error.
        let held = site.open(layout.workspace().join("").as_os_str().as_bytes())?;
        let workspace = self.identify(held.as_fd())?;
        let held = (workspace.inode.generation == 0).then_some(held);
        let anchors = [(workspace.inode, Some(Place::Workspace("".into())))].into_iter().collect();
        let (may_fold, holder) = (workspace.may_fold != 0, InodeId::default());
        let mut survey = Survey { workspace, held, anchors, may_fold, holder };
        for (path, place) in site.wanted() {
            let file = match site.open(path) {
                // With no anchor, a host's mount is closed. FUSE hides some even from root.
                Err(_) if matches!(place, Some(Place::Host(_))) => continue,
                file => file?,
            };
            let identity = self.identify(file.as_fd())?;
            survey.may_fold |= identity.may_fold != 0;
            match (survey.anchors.entry(identity.inode), place) {
                (Entry::Vacant(free), place) => _ = free.insert(place),
                (Entry::Occupied(known), place) if *known.get() == place => {}
                (Entry::Occupied(known), Some(Place::Host(_)))
                    if matches!(known.get(), Some(Place::Host(_))) => {}
                _ => return Err(ScopeError::Ambiguous(path.into())),
            }
        }
        if let Some(Expected { holder, mounts, .. }) = site.expected {
            if site.may_restart() {
                survey.holder = self.identify(holder.as_fd())?.inode;
            }
            for (root, place) in mounts {
                let identity = self.identify(root.as_fd())?;
                survey.may_fold |= identity.may_fold != 0;
                survey.anchors.entry(identity.inode).or_insert_with(|| place.clone());
            }
        }
        Ok(survey)
    }

    /// Adds the anchors that `site` has outside the workspace, and says whether one of their
    /// filesystems can have folders that ignore case.
    pub fn add_outside(&self, site: Site<'_>, anchors: &mut Anchors) -> Result<bool, ScopeError> {
        let mut may_fold = false;
        for (path, place) in site.wanted() {
            if let (Some(Place::Host(_)), Ok(file)) = (&place, site.open(path)) {
                let identity = self.identify(file.as_fd())?;
                may_fold |= identity.may_fold != 0;
                anchors.entry(identity.inode).or_insert(place);
            }
        }
        Ok(may_fold)
    }
}

impl<'a> Site<'a> {
    /// A restarted container has new mounts outside its workspace, in which no rule would hold.
    pub(super) fn may_restart(self) -> bool {
        !(self.is_container && self.confinement.terms().reaches_outside())
    }

    /// The [`Scope::holder_path`].
    pub(super) fn holder_path(self) -> u64 {
        let destination = self.expected.and_then(|expected| expected.destination.as_ref());
        let names = destination.into_iter().flat_map(|path| path.rsplit_str("/"));
        names.filter(|name| !name.is_empty()).fold(0, |rest, name| {
            // The kernel keeps the last byte for a NUL.
            let mut start = [0; 32];
            start.iter_mut().take(31).zip(name).for_each(|(to, byte)| *to = *byte);
            path_hash(rest, name.len(), bytemuck::cast(start))
        })
    }

    /// The paths that need an anchor, and their names.
    fn wanted(self) -> impl Iterator<Item = (&'a [u8], Option<Place>)> {
        let outside = self.confinement.outside();
        let sparse = self.sparse && !self.confinement.terms().governs_host();
        let is_open = move |name: &[u8]| {
            outside.rights_of(name) == Rights::ALL
                && outside.span_beneath(outside.state_of(name)).all == Rights::ALL
        };
        let paths = self.layout.fixed_paths().collect::<FxHashSet<_>>().into_iter();
        paths.map(move |path| (path, self.layout.locate(path))).filter(
            move |(_, place)| !matches!(place, Some(Place::Host(name)) if sparse && is_open(name)),
        )
    }

    fn open(self, path: &[u8]) -> Result<OwnedFd, ScopeError> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(self.root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
            .map_err(|errno| ScopeError::Open(path.into(), errno))
    }
}

/// Refuses a site whose rules would hold on a filesystem where the programs cannot be exact.
fn check_filesystems(site: Site<'_>) -> Result<(), ScopeError> {
    let terms = site.confinement.terms();
    let outside =
        site.layout.mounts().iter().filter(|_| terms.governs_host() || terms.reaches_outside());
    site.layout.workspace_mounts().chain(outside).try_for_each(|mount| {
        match mount.kind.as_bytes() {
            b"nfs" | b"nfs4" => Err(ScopeError::Nfs(mount.point.clone())),
            b"bcachefs" => Err(ScopeError::Bcachefs(mount.point.clone())),
            _ => Ok(()),
        }
    })
}

/// The [`Scope::filter`].
pub fn filter(anchors: &Anchors) -> [u8; 256] {
    let mut filter = [0; _];
    for (byte, mask) in anchors.keys().map(|inode| filter_bit(inode.number)) {
        filter[byte] |= mask;
    }
    filter
}

impl Survey {
    /// The [`Scope::flags`].
    pub fn flags(&self, site: Site<'_>) -> u32 {
        let host = if site.confinement.terms().governs_host() { Scope::GOVERNS_HOST } else { 0 };
        let containers = if site.expected.is_some() { Scope::STARTS_CONTAINERS } else { 0 };
        let is_refused = site.expected.is_some() && site.confinement.terms().refuses_privileged();
        let privileged = if is_refused { Scope::REFUSES_PRIVILEGED } else { 0 };
        host | containers | privileged | if self.may_fold { Scope::MAY_FOLD } else { 0 }
    }

    /// The [`Scope::root_dentry`].
    pub fn shortcut(&self) -> u64 {
        let inner =
            self.anchors.values().filter(|place| matches!(place, Some(Place::Workspace(_))));
        if inner.count() == 1 { self.workspace.dentry } else { 0 }
    }
}
