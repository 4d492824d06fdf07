//! Finds git's settings files, and those among them that hold a password.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, FileType};
use std::io::{Read, Take};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use super::config::{self, Setting};
use super::{as_path, secrets};

/// Git follows includes no deeper.
pub(super) const DEPTH_MAX: usize = 10;
/// How many entries of one tree of folders are looked at.
pub(super) const ENTRIES_MAX: usize = 50_000;
/// How many includes are followed from one repository's settings, or the user's.
const INCLUDES_MAX: usize = 1_000;
/// How many bytes of settings one launch reads, and how many of logs.
const SETTINGS_BYTES_MAX: u64 = 16 << 20;
const LOG_BYTES_MAX: u64 = 256 << 20;
/// A file up to this size is always read, so that large ones do not get the usual ones closed.
const SMALL_BYTES: u64 = 16 << 10;
/// The parts of a git folder that have many folders in them, and no settings.
const BULKY: [&str; 5] = ["objects", "refs", "logs", "lfs", "rr-cache"];

/// What a file is read as. Each kind has its own limit.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Settings,
    Log,
}

/// Why a file or folder was not searched. It is closed instead: a run can bring either about, so
/// neither may stop the next launch or show it a password.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unsearched {
    TooLarge,
    Unreadable,
}

/// A settings file that has been read.
#[derive(Debug, Default)]
pub(super) struct SettingsFile {
    /// Its path with no links in it.
    pub real: PathBuf,
    pub settings: Vec<Setting>,
    pub has_password: bool,
    /// Whether its mode keeps other users from reading it.
    pub is_private: bool,
}

/// A git folder. A linked worktree has one of its own, and shares `common` with the others.
#[derive(Debug)]
pub(super) struct GitFolder {
    pub own: PathBuf,
    pub common: PathBuf,
}

/// The files that have been read, as the run would find them.
pub(super) struct Scan<'a> {
    /// The run's `/`, if it is a container's.
    root: Option<BorrowedFd<'a>>,
    home: Option<PathBuf>,
    /// By the path that git would use, on which the file's own includes depend.
    pub files: BTreeMap<PathBuf, SettingsFile>,
    /// By real path.
    pub unsearched: BTreeMap<PathBuf, Unsearched>,
    /// By [`Kind`].
    bytes_left: [u64; 2],
}

impl<'a> Scan<'a> {
    pub fn new(root: Option<BorrowedFd<'a>>, home: Option<PathBuf>) -> Self {
        let bytes_left = [SETTINGS_BYTES_MAX, LOG_BYTES_MAX];
        Self { root, home, files: BTreeMap::new(), unsearched: BTreeMap::new(), bytes_left }
    }

    /// Finds `path` without opening it, which for a device or a FIFO would have effects.
    fn find(&self, path: &Path) -> Option<File> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let (from, rule) = match self.root {
            Some(root) => (root, ResolveFlags::IN_ROOT),
            None => (CWD, ResolveFlags::NO_MAGICLINKS),
        };
        rustix::fs::openat2(from, path, flags, Mode::empty(), rule).ok().map(File::from)
    }

    fn real_path(&self, found: &File) -> Option<PathBuf> {
        let path = link_to(found).read_link().ok()?;
        let Some(root) = self.root else { return Some(path) };
        Some(Path::new("/").join(path.strip_prefix(link_to(&root).read_link().ok()?).ok()?))
    }

    fn find_file(&self, path: &Path) -> Option<File> {
        self.find(path).filter(|it| it.metadata().is_ok_and(|it| it.is_file()))
    }

    /// Notes that what is at `path`, if anything, has to be closed.
    pub fn give_up(&mut self, path: &Path, why: Unsearched) {
        let real = self.find(path).and_then(|found| self.real_path(&found));
        self.unsearched.extend(real.map(|real| (real, why)));
    }

    /// The regular file at `path`, up to its present size, and its real path. Gives up on one that
    /// cannot be read, or would pass the limit.
    pub fn open(&mut self, path: &Path, kind: Kind) -> Option<(Take<File>, PathBuf)> {
        let found = self.find_file(path)?;
        let (size, real) = (found.metadata().ok()?.len(), self.real_path(&found)?);
        let left = &mut self.bytes_left[kind as usize];
        let why = match File::open(link_to(&found)) {
            Ok(file) if size <= SMALL_BYTES.max(*left) => {
                *left = left.saturating_sub(size);
                return Some((file.take(size), real));
            }
            Ok(_) => Unsearched::TooLarge,
            Err(_) => Unsearched::Unreadable,
        };
        self.unsearched.insert(real, why);
        None
    }

    /// The paths and types of the entries of `folder`, links not followed.
    fn entries(&self, folder: &Path) -> Option<Vec<(PathBuf, FileType)>> {
        // With the dot, this fails for a folder that can be listed but not entered.
        let entries = link_to(&self.find(&folder.join("."))?).read_dir().ok()?.flatten();
        Some(
            entries
                .filter_map(|it| Some((folder.join(it.file_name()), it.file_type().ok()?)))
                .collect(),
        )
    }

    /// As [`Self::entries`], for a folder of git's. Gives up on one that cannot be read.
    pub fn list(&mut self, folder: &Path) -> Vec<(PathBuf, FileType)> {
        let is_folder = |found: File| found.metadata().is_ok_and(|it| it.is_dir());
        if !self.find(folder).is_some_and(is_folder) {
            return Vec::new();
        }
        self.entries(folder).unwrap_or_else(|| {
            self.give_up(folder, Unsearched::Unreadable);
            Vec::new()
        })
    }

    /// The real path of the folder that the file at `pointer` names after `prefix`.
    fn follow(&self, pointer: &Path, prefix: &str) -> Option<PathBuf> {
        let mut text = Vec::new();
        let file = File::open(link_to(&self.find_file(pointer)?)).ok()?;
        file.take(fs_common::PATH_MAX as u64).read_to_end(&mut text).ok()?;
        let target = as_path(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end());
        self.real_path(&self.find(&pointer.with_file_name("").join(target))?)
    }

    /// The real path of the git folder at `path`, or of the one that a file there points to.
    pub fn git_folder(&self, path: &Path) -> Option<PathBuf> {
        let found = self.find(path)?;
        let is_folder = found.metadata().ok()?.is_dir();
        if is_folder { self.real_path(&found) } else { self.follow(path, "gitdir: ") }
    }

    /// The git folders of the workspace's repository, of those directly in it and of the nearest one
    /// above it, with their submodules and linked worktrees. A run can make files that look like any
    /// of these, so finding one is never a reason to pass over another.
    pub fn git_folders(&mut self, workspace: &Path) -> Vec<GitFolder> {
        let of_checkout = |top: &Path| self.git_folder(&top.join(".git"));
        let children = folders_among(self.entries(workspace).unwrap_or_default());
        let mut pending: Vec<_> = children.filter_map(|top| of_checkout(&top)).collect();
        let mut above = workspace.ancestors().skip(1).filter_map(of_checkout);
        pending.extend(above.find(|it| self.has(it, "config") || self.has(it, "commondir")));
        pending.extend(of_checkout(workspace));
        let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
        while let Some(top) = pending.pop() {
            if seen.contains(&top) {
                continue;
            }
            if !self.has(&top, ".") {
                self.give_up(&top, Unsearched::Unreadable);
            }
            let inner = ["modules", "worktrees"].map(|name| self.nested(&top.join(name)));
            for own in inner.into_iter().flatten().chain([top]) {
                if !seen.insert(own.clone()) {
                    continue;
                }
                let common = self.follow(&own.join("commondir"), "").filter(|it| *it != own);
                if self.has(&own, "config") || common.is_none() && self.has(&own, "HEAD") {
                    found.push(GitFolder { own: own.clone(), common: own.clone() });
                }
                pending.extend(common.clone());
                found.extend(common.map(|common| GitFolder { own, common }));
            }
        }
        found
    }

    fn has(&self, folder: &Path, name: &str) -> bool {
        self.find(&folder.join(name)).is_some()
    }

    /// The folders below `top` that could be git folders. A submodule's name can have slashes in it.
    fn nested(&mut self, top: &Path) -> Vec<PathBuf> {
        let (mut found, mut done): (Vec<_>, _) = (folders_among(self.list(top)).collect(), 0);
        while let Some(folder) = found.get(done).cloned() {
            if found.len() > ENTRIES_MAX {
                self.give_up(top, Unsearched::TooLarge);
                return Vec::new();
            }
            let (inside, is_git_folder) = (self.list(&folder), self.has(&folder, "HEAD"));
            let is_bulky = |it: &Path| {
                is_git_folder
                    && BULKY.iter().any(|name| it.ends_with(name))
                    && !self.has(it, "config")
            };
            found.extend(folders_among(inside).filter(|it| !is_bulky(it)));
            done += 1;
        }
        found
    }

    /// The path of the file that `setting`, in the file at `from`, includes.
    pub fn included(&self, from: &Path, setting: &Setting) -> Option<PathBuf> {
        self.named(from.parent()?, setting.included()?)
    }

    /// The file in which git's own credential helper keeps passwords, if `setting` names one.
    fn credential_store(&self, from: &Path, setting: &Setting) -> Option<PathBuf> {
        let helper = setting.value.as_ref().filter(|_| setting.key == "helper")?;
        let (_, file) = helper.strip_prefix(b"store")?.split_once_str("--file")?;
        self.named(from.parent()?.parent()?, file.trim_with(|it| " =\"'".contains(it)))
    }

    fn named(&self, folder: &Path, path: &[u8]) -> Option<PathBuf> {
        match path.strip_prefix(b"~/") {
            Some(rest) => Some(self.home.as_ref()?.join(as_path(rest))),
            None => Some(folder.join(as_path(path))),
        }
    }

    /// Reads the files at `paths` and all that they include. Says whether any has a password.
    pub fn read(&mut self, paths: &[PathBuf]) -> bool {
        let mut followed = 0;
        let (mut level, mut has_password) = (paths.to_vec(), false);
        for _ in 0..=DEPTH_MAX {
            let mut next = Vec::new();
            for path in level {
                self.load(&path);
                let Some(file) = self.files.get(&path) else { continue };
                has_password |= file.has_password;
                let settings = || file.settings.iter();
                let included: Vec<_> =
                    settings().filter_map(|it| self.included(&path, it)).collect();
                let stores: Vec<_> =
                    settings().filter_map(|it| self.credential_store(&path, it)).collect();
                let count = included.len() + stores.len();
                if followed + count > INCLUDES_MAX {
                    self.give_up(&path, Unsearched::TooLarge);
                }
                let left = INCLUDES_MAX - followed;
                followed += count.min(left);
                next.extend(included.into_iter().take(left));
                stores.iter().take(left).for_each(|store| self.load(store));
            }
            next.sort_unstable();
            next.dedup();
            level = next;
        }
        has_password
    }

    /// The files at `paths` and all that they include, as far as those have been read.
    pub fn reached_from(&self, paths: &[PathBuf]) -> Vec<&SettingsFile> {
        let (mut pending, mut reached) = (paths.to_vec(), BTreeMap::new());
        while let Some(path) = pending.pop() {
            let Some((path, file)) = self.files.get_key_value(&path) else { continue };
            if reached.insert(path, file).is_none() {
                pending.extend(file.settings.iter().filter_map(|it| self.included(path, it)));
            }
        }
        reached.into_values().collect()
    }

    /// The files that have no password, but lead to one that has.
    pub fn leading_to_passwords(&self) -> Vec<&SettingsFile> {
        let mut wanted: Vec<_> = self.files.iter().filter(|(_, file)| file.has_password).collect();
        let mut named_by = BTreeMap::<_, Vec<_>>::new();
        for (path, file) in
            self.files.iter().filter(|(_, it)| !wanted.is_empty() && !it.has_password)
        {
            let named = |it| self.included(path, it).or_else(|| self.credential_store(path, it));
            for target in file.settings.iter().filter_map(named) {
                named_by.entry(target).or_default().push((path, file));
            }
        }
        let mut found = Vec::new();
        while let Some((path, file)) = wanted.pop() {
            found.extend((!file.has_password).then_some(file));
            wanted.extend(named_by.remove(path).into_iter().flatten());
        }
        found
    }

    fn load(&mut self, path: &Path) {
        if self.files.contains_key(path) {
            return;
        }
        let Some((mut file, real)) = self.open(path, Kind::Settings) else { return };
        let is_private = file.get_ref().metadata().is_ok_and(|it| it.mode() & 0o004 == 0);
        let mut text = Vec::new();
        if file.read_to_end(&mut text).is_err() {
            return self.give_up(path, Unsearched::Unreadable);
        }
        let settings = config::parse(&text);
        // A password that was commented out may still be good.
        let comments = text.lines().map(<[u8]>::trim_ascii_start);
        let mut comments =
            comments.filter_map(|it| it.strip_prefix(b"#").or(it.strip_prefix(b";")));
        let is_secret = |setting: &Setting| secrets::cleaned(setting).as_ref() != Some(setting);
        let has_password = settings.iter().any(is_secret)
            || secrets::logins(&text).next().is_some()
            || comments.any(|line| config::parse(line).iter().any(is_secret));
        self.files.insert(path.into(), SettingsFile { real, settings, has_password, is_private });
    }
}

impl GitFolder {
    /// The settings files that git reads for it, in order.
    pub fn settings(&self) -> [PathBuf; 2] {
        [self.common.join("config"), self.own.join("config.worktree")]
    }
}

fn folders_among(entries: Vec<(PathBuf, FileType)>) -> impl Iterator<Item = PathBuf> {
    entries.into_iter().filter_map(|(path, kind)| kind.is_dir().then_some(path))
}

pub(super) fn link_to(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
