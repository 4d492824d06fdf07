//! Goes through the repositories around a workspace and their submodules.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::BString;
use fs_common::automaton::Table;
use gix_hash::oid;
use rustc_hash::FxHashSet;

use super::cache::{Cache, Key};
use super::closing::{Job, Rules};
use super::disk::{Disk, file_below, too_large};
use super::objects::Objects;
use super::reach::any_object_readable;
use super::repository::{Repository, submodule_names};
use super::sieve::{Findings, Mapping, Sieve};
use super::table::Tables;
use super::trees::{self, Entry, Visitor};
use super::{HistoryError, index};
use crate::confinement::Confinement;
use crate::layout::Place;

/// Fewer entries than this are read again as quickly as they are remembered.
const WORTH_REMEMBERING: usize = 500;
const REPOSITORIES_MAX: usize = 10_000;

/// A place where a repository may be.
#[derive(Clone)]
struct Site {
    /// The top of its working tree.
    top: PathBuf,
    /// Where a submodule's objects stay when it is not checked out.
    module: Option<PathBuf>,
    mapping: Mapping,
    /// Whether it is a submodule that only older commits or other worktrees have.
    is_former: bool,
}

impl Site {
    fn open(&self, disk: &Disk) -> io::Result<Option<Repository>> {
        let checked_out = (!self.is_former).then(|| Repository::open(disk, &self.top.join(".git")));
        match (checked_out.transpose()?.flatten(), &self.module) {
            (None, Some(module)) => Repository::open(disk, module),
            (repository, _) => Ok(repository),
        }
    }

    /// The submodule at `path`, whose git folder is `module` unless it is checked out with its own.
    fn submodule(&self, path: &[u8], module: PathBuf, is_former: bool) -> Option<Self> {
        let prepend = [&self.mapping.to_workspace(path)?[..], b"/"].concat();
        let (top, strip) = (self.top.join(OsStr::from_bytes(path)), Vec::new());
        Some(Self { top, module: Some(module), mapping: Mapping { strip, prepend }, is_former })
    }

    fn failed(&self, source: io::Error) -> HistoryError {
        HistoryError::Unreadable { repository: self.top.clone(), source }
    }
}

/// The workspace and every folder above it that has a `.git`, nearest first. An outer repository
/// can track the same files as an inner one.
fn sites<'a>(disk: &'a Disk, workspace: &'a Path) -> impl Iterator<Item = Site> {
    let stat = |path: &Path| disk.find(path).ok()??.metadata().ok();
    // Anyone can put a damaged `.git` into /tmp, and it must not stop everyone else's runs.
    let is_planted = move |top: &Path| {
        let Some(git) = stat(&top.join(".git")) else { return false };
        top != workspace
            && stat(top).is_some_and(|top| top.mode() & libc::S_ISVTX != 0)
            && stat(workspace).is_some_and(|workspace| workspace.uid() != git.uid())
    };
    workspace.ancestors().filter(move |top| !is_planted(top)).map(|top| {
        let inside = workspace.strip_prefix(top).unwrap_or(workspace);
        let strip = inside.iter().flat_map(|name| [name.as_bytes(), b"/"].concat()).collect();
        Site {
            top: top.into(),
            module: None,
            is_former: false,
            mapping: Mapping { strip, prepend: Vec::new() },
        }
    })
}

pub(super) struct Survey<'a> {
    pub(super) disk: Disk<'a>,
    pub(super) confinement: &'a Confinement,
    pub(super) cache: Option<&'a Cache>,
    /// Whether the run has the very rights with which the repositories are read.
    pub(super) is_same_user: bool,
}

/// What the repositories of a workspace hold.
#[derive(Default)]
pub(super) struct Surveyed {
    /// The workspace's files in an index or a `HEAD` that the run may not read, and can get there.
    pub(super) exposed: Findings,
    /// The repositories whose objects the run may read.
    open: Vec<Site>,
    /// The repositories that could not be dealt with, each with the folders that hold its objects.
    pub(super) failures: Vec<(HistoryError, Vec<PathBuf>)>,
    pub(super) rules: Rules,
    /// The files whose copies have just been closed.
    pub(super) moved: BTreeSet<PathBuf>,
}

impl Survey<'_> {
    /// Finds the repositories, and reads the index and `HEAD` of each.
    pub(super) fn read(&self) -> Surveyed {
        let mut found = Surveyed::default();
        let mut pending: Vec<Site> =
            sites(&self.disk, self.confinement.layout().workspace()).collect();
        let (mut count, mut former, mut seen) = (0, Vec::new(), FxHashSet::default());
        while let Some(site) = pending.pop().or_else(|| former.pop()) {
            count += 1;
            if count + pending.len() + former.len() > REPOSITORIES_MAX {
                let error = site.failed(too_large("it nests more than 10,000 submodules"));
                // Nothing less than the workspace is known to hold them all.
                found.failures.push((error, vec![self.confinement.layout().workspace().into()]));
                break;
            }
            let repository = match site.open(&self.disk) {
                Ok(Some(repository)) => repository,
                Ok(None) => continue,
                Err(error) => {
                    let git = (!site.is_former).then(|| site.top.join(".git"));
                    let folders: Vec<_> = git.into_iter().chain(site.module.clone()).collect();
                    if !folders.iter().all(|git| self.is_out_of_reach(git, &error)) {
                        found.failures.push((site.failed(error), folders));
                    }
                    continue;
                }
            };
            if !seen.insert(repository.stores[0].path.clone()) && site.is_former {
                continue;
            }
            // A closed repository is still read, for submodules that keep their objects elsewhere.
            let submodules = self.read_one(&site, &repository, &mut found, &mut former);
            let names = LazyCell::new(|| submodule_names(&self.disk, &site.top));
            let submodules = submodules.unwrap_or_else(|| names.keys().cloned().collect());
            pending.extend(submodules.iter().filter_map(|path| {
                let name = OsStr::from_bytes(names.get(path).unwrap_or(path));
                site.submodule(path, repository.own.join("modules").join(name), site.is_former)
            }));
        }
        found
    }

    /// Returns the paths of the repository's submodules, unless it cannot be read.
    fn read_one(
        &self,
        site: &Site,
        repository: &Repository,
        found: &mut Surveyed,
        former: &mut Vec<Site>,
    ) -> Option<BTreeSet<Vec<u8>>> {
        let is_open = repository.stores.iter().any(|store| self.may_read(&store.path));
        let read = || {
            let findings = self.inspect(repository, &site.mapping)?;
            io::Result::Ok((findings, repository.modules(&self.disk)?))
        };
        let (findings, modules) = match read() {
            Ok(read) => read,
            Err(error) => {
                if is_open && !self.is_locked(repository) {
                    found.failures.push((site.failed(error), object_folders(repository)));
                }
                return None;
            }
        };
        // A submodule's name is the path at which it was first added.
        former.extend(modules.into_iter().filter_map(|(name, module)| {
            site.submodule(name.as_os_str().as_bytes(), module, true)
        }));
        if is_open && !self.is_locked(repository) {
            found.open.push(site.clone());
            if !site.is_former {
                found.exposed.more |= findings.more;
                let paths = findings.hidden.iter().filter_map(|it| site.mapping.to_workspace(it));
                paths.for_each(|path| found.exposed.hide(&path));
            }
        }
        Some(findings.submodules)
    }

    /// Closes the copies in each repository that was `found` open.
    pub(super) fn close(&self, found: &mut Surveyed, shows_progress: bool) {
        for site in std::mem::take(&mut found.open) {
            let disk = &self.disk.renewed();
            let mut folders = vec![site.top.join(".git")];
            let closed = site.open(disk).and_then(|repository| {
                let Some(repository) = &repository else { return Ok(Default::default()) };
                folders = object_folders(repository);
                let stores = repository.stores.iter();
                let is_open: &Vec<_> = &stores.map(|store| self.may_read(&store.path)).collect();
                let (confinement, hash) = (self.confinement, repository.hash(disk)?);
                let Site { top, mapping, .. } = &site;
                let tables = Tables::default();
                let job =
                    Job { disk, confinement, repository, is_open, hash, top, mapping, tables };
                job.run(self.cache, shows_progress)
            });
            match closed {
                Ok((rules, moved)) => {
                    found.rules.folders.extend(rules.folders);
                    found.rules.leftovers.extend(rules.leftovers);
                    found.moved.extend(moved);
                }
                Err(cause) => {
                    let error = HistoryError::Unclosed { repository: site.top, cause };
                    found.failures.push((error, folders));
                }
            }
        }
    }

    fn may_read(&self, store: &Path) -> bool {
        let place = self.confinement.layout().locate(store.as_os_str().as_bytes());
        let (automaton, path) = match &place {
            Some(Place::Workspace(path)) => (self.confinement.inside(), &path[..]),
            Some(Place::Host(path)) => (self.confinement.outside(), &path[1..]),
            None => return false,
        };
        any_object_readable(automaton, automaton.beneath(automaton.descend(automaton.root(), path)))
    }

    /// Whether the run cannot get at the git folder `git`, which could not be opened for `error`.
    fn is_out_of_reach(&self, git: &Path, error: &io::Error) -> bool {
        let objects = git.join("objects");
        error.kind() == io::ErrorKind::PermissionDenied
            && (self.is_same_user && !self.disk.is_closed_by_own_mode(&objects)
                || !self.may_read(&objects))
    }

    /// Whether the objects are closed to this user, or by an enclosing run.
    fn is_locked(&self, repository: &Repository) -> bool {
        self.is_same_user
            && repository.stores.iter().all(|store| {
                let opened = file_below(&store.folder, Path::new("."));
                opened.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
                    && !self.disk.is_closed_by_own_mode(&store.path)
            })
    }

    fn inspect(&self, repository: &Repository, mapping: &Mapping) -> io::Result<Findings> {
        // `git gc` in another run can move an object, or a reference, while it is looked for.
        self.inspect_once(repository, mapping).or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => self.inspect_once(repository, mapping),
            _ => Err(error),
        })
    }

    fn inspect_once(&self, repository: &Repository, mapping: &Mapping) -> io::Result<Findings> {
        let disk = &self.disk;
        let hash = repository.hash(disk)?;
        let key = Key::new()
            .with(self.confinement.version().to_string().as_bytes())
            .with(&mapping.strip)
            .with(&mapping.prepend)
            .with(hash.null().as_slice())
            // Findings name files, so one user is never answered from another's.
            .with(&rustix::process::geteuid().as_raw().to_le_bytes());
        let mut objects = Objects::new(disk, &repository.stores);
        let mut findings = Findings::default();
        if let Some(file) = disk.file(&repository.own.join("index"))? {
            findings = self.remembered(key.with_file(&file)?, mapping, |sieve| {
                walk_index(&mut objects, &repository.own, &file, hash, sieve)
            })?;
        }
        if let Some(head) = repository.head(disk, hash)? {
            let store = repository.stores[0].folder.metadata()?;
            let key = key.with(bytemuck::cast_slice(&[store.dev(), store.ino()]));
            let committed = self.remembered(Some(key.with(head.as_slice())), mapping, |sieve| {
                trees::walk_commit(&mut objects, head, sieve)
            })?;
            committed.hidden.iter().for_each(|path| findings.hide(path));
            findings.more |= committed.more;
            findings.submodules.extend(committed.submodules);
        }
        Ok(findings)
    }

    fn remembered(
        &self,
        key: Option<Key>,
        mapping: &Mapping,
        walk: impl FnOnce(&mut Sieve) -> io::Result<()>,
    ) -> io::Result<Findings> {
        let (entry, automaton) = (self.cache.zip(key), self.confinement.inside());
        if let Some(findings) = entry.clone().and_then(|(cache, key)| cache.get(key, automaton)) {
            return Ok(findings);
        }
        let mut sieve = Sieve::new(automaton, mapping);
        walk(&mut sieve)?;
        if let Some((cache, key)) = entry.filter(|_| sieve.visited >= WORTH_REMEMBERING) {
            cache.put(key, automaton, &sieve.findings);
        }
        Ok(sieve.findings)
    }
}

/// [`Survey::read`], for a survey of any lifetime.
pub(super) fn read_only(survey: &Survey) -> Surveyed {
    survey.read()
}

fn object_folders(repository: &Repository) -> Vec<PathBuf> {
    let modules = [&repository.own, &repository.common].map(|home| home.join("modules"));
    repository.stores.iter().map(|store| store.path.clone()).chain(modules).collect()
}

/// The workspace's paths in the index of the nearest repository, in git's order.
pub(super) fn tracked(disk: &Disk, workspace: &Path) -> Result<Vec<BString>, HistoryError> {
    struct List<'a>(&'a Mapping, Vec<BString>);

    impl Visitor for List<'_> {
        fn enters(&mut self, folder: &[u8], _: &oid) -> bool {
            self.0.overlaps(folder)
        }

        fn visit(&mut self, path: &[u8], _: Entry) -> io::Result<()> {
            self.1.extend(self.0.to_workspace(path).map(BString::from));
            Ok(())
        }
    }

    let list = |site: &Site| {
        let repository = match site.open(disk) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
            opened => opened?,
        };
        let Some(repository) = repository else { return Ok(None) };
        let mut list = List(&site.mapping, Vec::new());
        if let Some(file) = disk.file(&repository.own.join("index"))? {
            let mut objects = Objects::new(disk, &repository.stores);
            walk_index(&mut objects, &repository.own, &file, repository.hash(disk)?, &mut list)?;
        }
        // A file in conflict has several entries, and a split index is in two parts.
        list.1.sort();
        list.1.dedup();
        Ok(Some(list.1))
    };
    let mut lists = sites(disk, workspace).map(|site| list(&site).map_err(|e| site.failed(e)));
    lists.find_map(Result::transpose).unwrap_or(Ok(Vec::new()))
}

/// A sparse index holds whole folders, as trees.
pub(super) fn walk_index(
    objects: &mut Objects,
    home: &Path,
    file: &File,
    hash: gix_hash::Kind,
    visitor: &mut dyn Visitor,
) -> io::Result<()> {
    index::read(objects.disk, home, file, hash, |path, entry| match entry {
        Entry::Folder(id) if visitor.enters(path, &id) => trees::walk(objects, path, id, visitor),
        Entry::Folder(_) => Ok(()),
        entry => visitor.visit(path, entry),
    })
}
