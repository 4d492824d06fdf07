//! Puts back the edits that a commit's hook has set aside and lost.
//!
//! A hook runner may start the real git directly, as lint-staged does. If that git stops half-way at
//! a file which the run cannot write, the runner does not bring the other files' edits back.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use anyhow::{Context as _, Result, bail, ensure};
use bstr::{BString, ByteSlice};
use rustc_hash::FxHashSet;

use super::as_path;
use super::real::Git;
use crate::text::quoted;

/// The uncommitted edits of the tracked files.
pub(super) struct Edits {
    top: PathBuf,
    /// The tree of the files as they are on disk.
    files: OsString,
    /// The tree of the index, unless that has conflicts.
    staged: Option<OsString>,
    head: Option<OsString>,
    /// The files of `git add -N`. They are in no tree of the index, and a checkout empties them.
    announced: Vec<BString>,
}

/// A copy of the index, which is removed when dropped.
struct IndexCopy<'a> {
    git: &'a Git,
    path: PathBuf,
}

impl<'a> IndexCopy<'a> {
    fn new(git: &'a Git) -> Result<Self> {
        let index = git.line(&["rev-parse", "--git-path", "index"], &[]).context("no index")?;
        let index = std::path::absolute(git.folder().join(index))?;
        let copy = Self { git, path: index.with_added_extension(process::id().to_string()) };
        let (mut from, mut to) = (File::open(&index)?, File::create(&copy.path)?);
        io::copy(&mut from, &mut to)?;
        // By this time git tells which files it must read again.
        to.set_modified(from.metadata()?.modified()?)?;
        Ok(copy)
    }

    fn run(&self, words: &[&str]) -> io::Result<process::Output> {
        let words = [&["-c", "core.splitIndex=false", "-c", "core.safecrlf=false"], words].concat();
        self.git
            .query(&words, &[])
            .env("GIT_INDEX_FILE", &self.path)
            .stderr(Stdio::piped())
            .output()
    }

    fn tree(&self) -> Result<OsString> {
        let done = self.run(&["write-tree"])?;
        ensure!(done.status.success(), "git says {}", quoted(done.stderr.trim_ascii()));
        Ok(OsString::from_vec(done.stdout.trim_ascii().into()))
    }

    /// Stages all edits, other than to files that cannot be read, which a hook cannot change either.
    fn add_edits(&self, top: &Path) -> Result<()> {
        let added = self.run(&["add", "--update", "--ignore-errors"])?;
        if added.status.success() {
            return Ok(());
        }
        let left = self.run(&["diff-files", "--name-only", "-z", "--ignore-submodules"])?;
        let is_closed = |name: &[u8]| {
            let access = rustix::fs::OFlags::RDONLY | rustix::fs::OFlags::NONBLOCK;
            let opened =
                rustix::fs::open(top.join(as_path(name)), access, rustix::fs::Mode::empty());
            opened.is_err_and(|error| error == rustix::io::Errno::ACCESS)
        };
        let mut names = left.stdout.split_str("\0").filter(|name| !name.is_empty());
        if added.status.code() != Some(1) || !left.status.success() || !names.all(is_closed) {
            bail!("git says {}", quoted(added.stderr.trim_ascii()));
        }
        Ok(())
    }
}

impl Drop for IndexCopy<'_> {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.path);
    }
}

impl Edits {
    /// Records them. No file or reference changes, nor does the index.
    pub fn record(git: &Git) -> Result<Self> {
        let top = git.line(&["rev-parse", "--show-toplevel"], &[]).context("no working tree")?;
        let index = IndexCopy::new(git).context("cannot copy the index")?;
        let staged = index.tree().ok();
        index.add_edits(top.as_ref())?;
        Ok(Self {
            top: top.into(),
            files: index.tree()?,
            staged,
            head: git.line(&["rev-parse", "--verify", "HEAD"], &[]),
            announced: git.differences(&["diff-files", "--diff-filter=A"], &[], &[]),
        })
    }

    /// Restores each edited file that has gone back to an earlier version, and returns those. One
    /// that the hook has changed in another way, as a formatter does, stays as it is.
    pub fn restore(&self, git: &Git, is_committed: bool) -> Result<Vec<BString>> {
        let now = Self::record(git)?.files;
        let is_empty =
            |name: &BString| self.top.join(as_path(name)).metadata().is_ok_and(|it| it.len() == 0);
        let mut lost = git.between(&self.files, &now);
        lost.retain(|name| self.announced.contains(name) && is_empty(name));
        if !is_committed {
            let removed = ["diff-tree", "-r", "--diff-filter=D"];
            lost.extend(git.differences(&removed, &[&self.files, &now], &[]));
        }
        for earlier in self.staged.iter().chain(self.head.iter().filter(|_| !is_committed)) {
            let changed: FxHashSet<_> = git.between(earlier, &now).into_iter().collect();
            let edited = git.between(earlier, &self.files);
            lost.extend(edited.into_iter().filter(|it| !changed.contains(it)));
        }
        lost.sort_unstable();
        lost.dedup();
        if lost.is_empty() {
            return Ok(lost);
        }
        let words = ["restore", "--pathspec-from-file=-", "--pathspec-file-nul", "--source"];
        let mut restore = git.query(&words, &[&self.files]);
        let mut child = restore.stdin(Stdio::piped()).stderr(Stdio::inherit()).spawn()?;
        let paths = bstr::concat(lost.iter().flat_map(|it| [b":(top,literal)", &it[..], b"\0"]));
        child.stdin.take().map(|mut input| input.write_all(&paths)).transpose()?;
        ensure!(child.wait()?.success(), "git restore failed");
        Ok(lost)
    }

    /// The id of the tree that holds them.
    pub fn id(&self) -> impl std::fmt::Display {
        self.files.display()
    }
}
