//! Finds git's settings files, and those among them that hold a password.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};

use super::config::{self, Setting};
use super::{GitError, as_path, secrets};

/// Git follows includes no deeper.
pub(super) const DEPTH_MAX: usize = 10;
/// How many files and folders one launch looks at.
pub(super) const FILES_MAX: usize = 50_000;
/// How many bytes of settings it reads.
pub(super) const BYTES_MAX: u64 = 16 << 20;

/// A log is only searched, so this many of its bytes count as one.
pub(super) const LOG_BYTES_PER_BYTE: u64 = 16;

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
    looked_at: usize,
    bytes: u64,
}

impl<'a> Scan<'a> {
    pub fn new(root: Option<BorrowedFd<'a>>, home: Option<PathBuf>) -> Self {
        Self { root, home, files: BTreeMap::new(), looked_at: 0, bytes: 0 }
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

    /// The regular file at `path` and its real path, if it can be read.
    pub fn open(&self, path: &Path) -> Option<(File, PathBuf)> {
        let found = self.find(path).filter(|it| it.metadata().is_ok_and(|it| it.is_file()))?;
        Some((File::open(link_to(&found)).ok()?, self.real_path(&found)?))
    }

    /// The paths of the entries of `folder` whose type, links not followed, is `wanted`.
    pub fn list(&self, folder: &Path, wanted: fn(&std::fs::FileType) -> bool) -> Vec<PathBuf> {
        let entries = self.find(folder).and_then(|found| link_to(&found).read_dir().ok());
        let entries = entries.into_iter().flatten().flatten();
        let entries = entries.filter(|entry| entry.file_type().is_ok_and(|it| wanted(&it)));
        entries.map(|entry| folder.join(entry.file_name())).collect()
    }

    /// The real path of the folder that the file at `pointer` names after `prefix`.
    fn follow(&self, pointer: &Path, prefix: &str) -> Option<PathBuf> {
        let mut text = Vec::new();
        self.open(pointer)?.0.take(fs_common::PATH_MAX as u64).read_to_end(&mut text).ok()?;
        let target = as_path(text.strip_prefix(prefix.as_bytes())?.trim_ascii_end());
        self.real_path(&self.find(&pointer.with_file_name("").join(target))?)
    }

    /// The real path of the git folder at `path`, or of the one that a file there points to.
    pub fn git_folder(&self, path: &Path) -> Option<PathBuf> {
        let found = self.find(path)?;
        let is_folder = found.metadata().ok()?.is_dir();
        if is_folder { self.real_path(&found) } else { self.follow(path, "gitdir: ") }
    }

    /// The git folders of the workspace's repository, its submodules and its linked worktrees. If it
    /// is no repository, those of the repositories directly in it.
    pub fn git_folders(&mut self, workspace: &Path) -> Result<Vec<GitFolder>, GitError> {
        let of_checkout = |top: &Path| self.git_folder(&top.join(".git"));
        let mut pending = Vec::from_iter(of_checkout(workspace));
        if pending.is_empty() {
            let folders = self.list(workspace, std::fs::FileType::is_dir);
            pending.extend(folders.iter().filter_map(|top| of_checkout(top)));
        }
        let mut found = Vec::new();
        while let Some(own) = pending.pop() {
            self.count(&own, 0)?;
            let inside = |folder: &Path| self.list(folder, std::fs::FileType::is_dir);
            // A submodule's name can have slashes in it.
            if self.find(&own.join("HEAD")).is_none() && self.find(&own.join("config")).is_none() {
                pending.extend(inside(&own));
                continue;
            }
            pending.extend(["modules", "worktrees"].iter().flat_map(|it| inside(&own.join(it))));
            let common = self.follow(&own.join("commondir"), "").unwrap_or_else(|| own.clone());
            found.push(GitFolder { own, common });
        }
        Ok(found)
    }

    pub fn count(&mut self, path: &Path, bytes: u64) -> Result<(), GitError> {
        (self.looked_at, self.bytes) = (self.looked_at + 1, self.bytes + bytes);
        let is_within = self.looked_at <= FILES_MAX && self.bytes <= BYTES_MAX;
        if is_within { Ok(()) } else { Err(GitError::TooLarge(path.into())) }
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
    pub fn read(&mut self, paths: &[PathBuf]) -> Result<bool, GitError> {
        let (mut level, mut has_password) = (paths.to_vec(), false);
        for _ in 0..=DEPTH_MAX {
            let mut next = Vec::new();
            for path in level {
                self.load(&path)?;
                let Some(file) = self.files.get(&path) else { continue };
                has_password |= file.has_password;
                next.extend(file.settings.iter().filter_map(|it| self.included(&path, it)));
                let stores = file.settings.iter().filter_map(|it| self.credential_store(&path, it));
                for store in stores.collect::<Vec<_>>() {
                    self.load(&store)?;
                }
            }
            next.sort_unstable();
            next.dedup();
            level = next;
        }
        Ok(has_password)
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

    fn load(&mut self, path: &Path) -> Result<(), GitError> {
        self.count(path, 0)?;
        if self.files.contains_key(path) {
            return Ok(());
        }
        let Some((file, real)) = self.open(path) else { return Ok(()) };
        let is_private = file.metadata().is_ok_and(|it| it.mode() & 0o004 == 0);
        let mut text = Vec::new();
        let size = file.take(BYTES_MAX + 1).read_to_end(&mut text);
        self.count(path, size.map_err(|error| GitError::Read(path.into(), error))? as u64)?;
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
        Ok(())
    }
}

impl GitFolder {
    /// The settings files that git reads for it, in order.
    pub fn settings(&self) -> [PathBuf; 2] {
        [self.common.join("config"), self.own.join("config.worktree")]
    }
}

pub(super) fn link_to(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
