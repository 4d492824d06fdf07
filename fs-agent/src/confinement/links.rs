//! Follows the links that a path has in it at launch. Nothing is listed or scanned.

use std::borrow::Cow;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;

use bstr::{BString, ByteSlice};
use fs_common::PATH_MAX;
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, readlinkat_raw};
use rustix::io::Errno;

use super::{TermsError, paths};
use crate::policy::pattern::names;

/// The kernel gives up after as many.
const MAX_LINKS: usize = 40;

/// Where a path leads.
#[derive(Debug, Default)]
pub struct Route {
    /// The links on the way, in order. Each is an absolute path with no other link in it.
    pub links: Vec<BString>,
    /// Other paths to the same end: each link with the names that follow it.
    pub(super) stages: Vec<BString>,
    /// The absolute path at the end, with no link in it unless they go round in a loop.
    pub end: BString,
    /// Whether there is a file there.
    pub exists: bool,
}

#[derive(Clone)]
enum Found {
    Nothing,
    Plain,
    Link(BString),
}

/// Follows `path` from the current folder, as far as it exists.
///
/// # Errors
/// If the current folder is gone or a link cannot be read.
pub fn resolve(path: &Path) -> Result<Route, TermsError> {
    let absolute = std::path::absolute(path);
    let absolute =
        absolute.map_err(|error| TermsError::Lookup(paths::bytes(path).into(), error))?;
    Links::new(None).route(paths::bytes(&absolute))
}

pub(super) struct Links<'a> {
    /// A container's `/`, or `None` for this process's.
    root: Option<BorrowedFd<'a>>,
    known: FxHashMap<BString, Found>,
}

impl<'a> Links<'a> {
    pub fn new(root: Option<BorrowedFd<'a>>) -> Self {
        Self { root, known: FxHashMap::default() }
    }

    /// For this process, with room for the host defaults.
    pub fn for_many() -> Self {
        Self { root: None, known: FxHashMap::with_capacity_and_hasher(256, FxBuildHasher) }
    }

    /// Follows the absolute `path`.
    pub fn route(&mut self, path: &[u8]) -> Result<Route, TermsError> {
        let end = Vec::with_capacity(path.len() + 1).into();
        let mut route = Route { end, exists: true, ..Route::default() };
        let mut rest = Cow::Borrowed(path);
        // The length of the part of `route.end` that exists, once a name is missing.
        let mut missing_from = None;
        'path: loop {
            let mut names = names(&rest).filter(|&name| name != b".");
            while let Some(name) = names.next() {
                let parent = route.end.len();
                if name == b".." {
                    let slash = route.end.rfind_byte(b'/').unwrap_or(0);
                    route.end.truncate(slash);
                    missing_from = missing_from.filter(|&length| length < slash);
                    continue;
                }
                route.end.push(b'/');
                route.end.extend_from_slice(name);
                match if missing_from.is_some() { Found::Plain } else { self.find(&route.end)? } {
                    Found::Plain => {}
                    Found::Link(target) if route.links.len() < MAX_LINKS => {
                        route.links.push(route.end.clone());
                        if names.clone().all(|name| name != b"..") {
                            route.stages.push(followed_by(&route.end, names.clone()));
                        }
                        route.end.truncate(if target.starts_with(b"/") { 0 } else { parent });
                        rest = Cow::Owned(followed_by(&target, names).into());
                        continue 'path;
                    }
                    Found::Link(_) | Found::Nothing => {
                        (missing_from, route.exists) = (Some(parent), false);
                    }
                }
            }
            break;
        }
        if route.end.is_empty() {
            route.end.push(b'/');
        }
        Ok(route)
    }

    fn find(&mut self, path: &BString) -> Result<Found, TermsError> {
        if let Some(found) = self.known.get(path) {
            return Ok(found.clone());
        }
        let mut buffer = [MaybeUninit::uninit(); PATH_MAX];
        let target = match self.root {
            None => readlinkat_raw(CWD, path.as_bytes(), &mut buffer),
            Some(root) => hold_in(root, path).and_then(|file| {
                // With an empty path, `ENOENT` says that the file is not a link.
                let not_a_link = |errno| if errno == Errno::NOENT { Errno::INVAL } else { errno };
                readlinkat_raw(file, "", &mut buffer).map_err(not_a_link)
            }),
        };
        let found = match target {
            Ok((target, _)) => Found::Link((&*target).into()),
            Err(Errno::INVAL) => Found::Plain,
            // The run cannot pass through a folder that its launcher cannot.
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::NAMETOOLONG) => {
                Found::Nothing
            }
            Err(errno) => return Err(TermsError::Lookup(path.clone(), io::Error::from(errno))),
        };
        self.known.insert(path.clone(), found.clone());
        Ok(found)
    }
}

fn followed_by<'a>(path: &[u8], names: impl Iterator<Item = &'a [u8]>) -> BString {
    names.fold(path.into(), |path, name| paths::join(&path, name))
}

fn hold_in(root: BorrowedFd<'_>, path: &[u8]) -> Result<OwnedFd, Errno> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let inside = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(root, path, flags, Mode::empty(), inside)
}
