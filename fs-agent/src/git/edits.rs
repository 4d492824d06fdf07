//! Puts back the edits that a commit's hook has set aside and lost.
//!
//! A hook runner may start the real git directly, as lint-staged does. If that git stops half-way at
//! a file which the run cannot write, the runner does not bring the other files' edits back.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::process::Stdio;

use bstr::BString;
use rustc_hash::FxHashSet;

use super::real::Git;

/// The uncommitted edits of the tracked files.
pub(super) struct Edits {
    /// Holds the files. Its parents are `HEAD` and the index.
    commit: OsString,
    /// The commit still holds a new file that was staged and then removed.
    missing: FxHashSet<BString>,
}

impl Edits {
    /// Records them. No file or reference changes. `None` if there are none.
    pub fn record(git: &Git) -> Option<Self> {
        let commit = git.line(&["stash", "create"], &[]).filter(|id| !id.is_empty())?;
        let missing = git.differences(&["diff-files", "--diff-filter=D"], &[], &[]);
        Some(Self { commit, missing: missing.into_iter().collect() })
    }

    fn parent(&self, suffix: &str) -> OsString {
        [&*self.commit, suffix.as_ref()].join(OsStr::new(""))
    }

    /// Restores each edited file that has gone back to an earlier version, and returns those. One
    /// that the hook has changed in another way, as a formatter does, stays as it is.
    pub fn restore(&self, git: &Git, is_committed: bool) -> io::Result<Vec<BString>> {
        let clean = || Self { commit: "HEAD".into(), missing: FxHashSet::default() };
        let Self { commit: now, missing } = Self::record(git).unwrap_or_else(clean);
        let removed = missing.into_iter().filter(|it| !is_committed && !self.missing.contains(it));
        let mut lost: Vec<_> = removed.collect();
        let earlier = [Some("^2"), (!is_committed).then_some("^1")];
        for earlier in earlier.into_iter().flatten().map(|suffix| self.parent(suffix)) {
            let changed: FxHashSet<_> = git.between(&earlier, &now).into_iter().collect();
            lost.extend(
                git.between(&earlier, &self.commit).into_iter().filter(|it| !changed.contains(it)),
            );
        }
        lost.sort_unstable();
        lost.dedup();
        if lost.is_empty() {
            return Ok(lost);
        }
        let words = ["restore", "--pathspec-from-file=-", "--pathspec-file-nul", "--source"];
        let mut restore = git.query(&words, &[&self.commit]);
        let mut child = restore.stdin(Stdio::piped()).stderr(Stdio::inherit()).spawn()?;
        let paths = bstr::concat(lost.iter().flat_map(|it| [b":(top,literal)", &it[..], b"\0"]));
        child.stdin.take().map(|mut input| input.write_all(&paths)).transpose()?;
        if child.wait()?.success() { Ok(lost) } else { Err(io::Error::other("git restore failed")) }
    }

    /// The id of the commit.
    pub fn id(&self) -> impl std::fmt::Display {
        self.commit.display()
    }
}
