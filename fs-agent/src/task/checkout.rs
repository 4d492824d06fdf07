//! Reads and moves a checkout, without ever overwriting an edit in it.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use bstr::{BString, ByteSlice};
use rustc_hash::{FxHashMap, FxHashSet};

use super::TaskError;
use super::commits::Change;
use super::git::Git;
use super::store::leaves;
use crate::confinement::WORKTREES;

impl Git {
    /// The files that differ from the index, but for the ignored ones. A repository inside the
    /// checkout is one name that ends in `/`.
    pub fn edited(&self) -> Result<Vec<BString>, TaskError> {
        let worktrees = format!("--exclude=/{WORKTREES}");
        let list = |which| self.names(&["ls-files", "-z", which, "--exclude-standard", &worktrees]);
        // Removals first, so that a file can take the place of a folder.
        Ok([list("--modified")?, list("--others")?].concat())
    }

    /// Commits `edited` and the index on top of `tip`, if they differ from it. No branch moves.
    pub fn snapshot(
        &self,
        edited: &[BString],
        tip: Option<&str>,
        message: &str,
    ) -> Result<String, TaskError> {
        let (present, gone): (Vec<_>, Vec<_>) = edited.iter().partition(|it| self.is_reached(it));
        self.stage(gone, &["--force-remove"])?;
        self.stage(present, &[])?;
        let tree = self.line(&["write-tree"])?;
        match tip {
            Some(tip) if self.line(&["rev-parse", &format!("{tip}^{{tree}}")])? == tree => {
                Ok(tip.into())
            }
            _ => self.commit(&tree, tip.as_slice(), message),
        }
    }

    /// Fails in the middle of a merge or the like, when the files are not what anyone means.
    pub fn ensure_idle(&self) -> Result<(), TaskError> {
        let marks =
            ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply"];
        if marks.iter().any(|mark| self.own.join(mark).exists()) {
            return Err(TaskError::Busy(self.top.clone(), "is in the middle of a merge or rebase"));
        }
        Ok(())
    }

    /// Takes the files and the index from one commit to another, and keeps every other edit. A file
    /// that has already arrived is no obstacle, so an interrupted move can be repeated.
    pub fn advance(&self, from: &str, to: &str) -> Result<(), TaskError> {
        let changes = self.changes(from, to)?;
        let (on_disk, staged) = (self.on_disk(&changes)?, self.staged()?);
        let moving: FxHashSet<&[u8]> = changes.iter().map(|change| &change.path[..]).collect();
        let mut in_the_way = Vec::new();
        for change in &changes {
            let (path, ids, blobs) = (&change.path, change.ids(), change.blobs());
            let file = on_disk.get(path);
            if !blobs.contains(&file) || !ids.contains(&staged.get(path)) {
                in_the_way.push(path.clone());
            } else if blobs == [None, None] && change.old.is_some() {
                // A gitlink that moves or goes leaves its folder as it is, or makes one.
                let parent = self.false_parent(path).filter(|_| change.new.is_some());
                in_the_way.extend(parent.map(Into::into));
            } else if file.is_none() && change.new.is_some() {
                // Git would clear ignored files out of the way without a word.
                let obstacles = self.obstacles(path)?.into_iter();
                in_the_way.extend(obstacles.filter(|other| !moving.contains(&other[..])));
            }
        }
        if !in_the_way.is_empty() {
            in_the_way.sort_unstable();
            in_the_way.dedup();
            return Err(TaskError::InTheWay(self.top.clone(), in_the_way));
        }
        self.place(&changes)
    }

    /// Takes back as much of [`Self::advance`] as has happened.
    pub fn retreat(&self, from: &str, to: &str) -> Result<(), TaskError> {
        let changes = self.changes(from, to)?;
        let on_disk = self.on_disk(&changes)?;
        let words = ["diff-index", "--cached", "--name-only", "--ignore-submodules=none", "-z", to];
        let behind: FxHashSet<BString> = self.names(&words)?.into_iter().collect();
        let has_arrived = |change: &Change| {
            let ([old, new], file) = (change.blobs(), on_disk.get(&change.path));
            !behind.contains(&change.path) || (file == new && file != old)
        };
        if changes.iter().any(has_arrived) {
            // Git takes a file back only if the index knows of it.
            self.advance(from, to)?;
            self.advance(to, from)?;
        }
        Ok(())
    }

    /// Whether there is anything behind a gitlink, where [`Self::edited`] does not look.
    pub fn has_nested_files(&self) -> Result<bool, TaskError> {
        let entries = self.names(&["ls-files", "-z", "--stage"])?;
        let gitlinks = entries.iter().filter(|entry| entry.starts_with(b"160000"));
        let mut paths = gitlinks.filter_map(|entry| Some(self.path(entry.split_once_str("\t")?.1)));
        Ok(paths.any(|path| fs::read_dir(path).is_ok_and(|mut it| it.next().is_some())))
    }

    /// The first of the folders above `path` that is something else on the disk.
    fn false_parent<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        let mut parents = path.find_iter("/").map(|end| &path[..end]);
        parents.find(|parent| self.path(parent).symlink_metadata().is_ok_and(|it| !it.is_dir()))
    }

    pub fn is_reached(&self, path: &[u8]) -> bool {
        self.false_parent(path).is_none() && self.path(path).symlink_metadata().is_ok()
    }

    /// The files that would have to go for one to be made at `path`.
    fn obstacles(&self, path: &[u8]) -> Result<Vec<BString>, TaskError> {
        if let Some(parent) = self.false_parent(path) {
            return Ok(vec![parent.into()]);
        }
        let leaves = leaves(&self.path(path))?;
        let names = leaves.iter().filter_map(|(leaf, _)| leaf.strip_prefix(&self.top).ok());
        Ok(names.map(|name| name.as_os_str().as_bytes().into()).collect())
    }

    /// The same checkout with an empty index.
    pub fn scratch(&self) -> Self {
        let index = self.common.join("scratch");
        for path in [&index, &index.with_extension("lock")] {
            _ = fs::remove_file(path);
        }
        Self { index: Some(index), ..self.clone() }
    }

    /// The ids that the changed files have on the disk. They are not stored.
    fn on_disk(&self, changes: &[Change]) -> Result<FxHashMap<BString, BString>, TaskError> {
        let scratch = self.scratch();
        let is_file = |path: &&BString| {
            self.is_reached(path) && self.path(path).symlink_metadata().is_ok_and(|it| !it.is_dir())
        };
        scratch.stage(changes.iter().map(|it| &it.path).filter(is_file), &["--info-only"])?;
        scratch.staged()
    }

    fn staged(&self) -> Result<FxHashMap<BString, BString>, TaskError> {
        let entry = |line: &BString| {
            let (summary, path) = line.split_once_str("\t")?;
            Some((path.into(), summary.fields().nth(1)?.into()))
        };
        Ok(self.names(&["ls-files", "-z", "--stage"])?.iter().filter_map(entry).collect())
    }
}
