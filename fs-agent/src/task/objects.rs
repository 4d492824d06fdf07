//! Puts git's objects out of the tasks' reach.
//!
//! A task that commits can rewrite any loose object, and git mostly reads one without comparing it
//! with its id. No task can write a pack, and git looks in the packs first.

use std::fmt::Write;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use bstr::{BString, ByteSlice};
use rustc_hash::FxHashSet;

use super::TaskError;
use super::error::at;
use super::git::Git;
use super::process::holding;

const LIST: [&str; 4] = ["rev-list", "--objects", "--no-object-names", "--stdin"];

impl Git {
    /// Checks and packs all that `commit` holds, but for what the `sealed` commits do.
    pub fn seal(&self, commit: &str, sealed: &[&str]) -> Result<(), TaskError> {
        if sealed.contains(&commit) {
            return Ok(());
        }
        // One that was taken off its branch may be gone.
        let sealed =
            self.line(&[&["rev-list", "--no-walk", "--ignore-missing"], sealed].concat())?;
        let mut range = format!("{commit}\n");
        sealed.lines().for_each(|known| _ = writeln!(range, "^{known}"));
        let packed = self.pack(&["--revs"], range.as_bytes())?;
        // Only now is it known that the objects which lead to the others tell the truth.
        all_in(&packed, self.feed(&LIST, range.as_bytes())?.lines())
    }

    /// Checks and packs the loose objects of the index, the stash, `HEAD` and all references but the
    /// `branches`, whose tasks could make this fail. What the `sealed` commits hold is packed already.
    pub fn shelter(&self, branches: &[String], sealed: &[&str]) -> Result<(), TaskError> {
        let loose = self.loose();
        if loose.is_empty() {
            return Ok(());
        }
        let left_out: Vec<_> =
            branches.iter().map(|it| format!("--exclude=refs/heads/{it}")).collect();
        let left_out: Vec<&str> = left_out.iter().map(String::as_str).collect();
        let references = self.line(&[&["rev-parse"], &left_out[..], &["--all"]].concat())?;
        let stash = self.line(&["rev-list", "-g", "--ignore-missing", "refs/stash", "--"])?;
        let tips: Vec<&str> = references.lines().chain(stash.lines()).collect();
        let mut range =
            format!("HEAD\n{}", tips.iter().flat_map(|tip| [tip, "\n"]).collect::<String>());
        for known in sealed {
            _ = writeln!(range, "^{known}");
        }
        // A pack that was fetched can stand on loose commits. Only the trees of those are read.
        let commits = self.feed(&["rev-list", "--ignore-missing", "--stdin"], range.as_bytes())?;
        let starts = commits.lines().chain(tips.iter().map(|tip| tip.as_bytes()));
        let starts = starts.filter(|&id| loose.contains(id)).flat_map(|id| [id, b"\n"]);
        let list = [&LIST[..1], &["--no-walk", "--indexed-objects"], &LIST[1..]].concat();
        let held = self.feed(&list, &bstr::concat(starts))?;
        let wanted: Vec<&[u8]> = held.lines().filter(|&id| loose.contains(id)).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let packed = self.pack(&[], &[&wanted.join(&b'\n'), &b"\n"[..]].concat())?;
        all_in(&packed, wanted.into_iter())?;
        self.line(&["prune-packed", "-q"]).map(drop)
    }

    /// The ids of the loose objects, as far as they can be listed.
    fn loose(&self) -> FxHashSet<BString> {
        let in_folder = |number: u8| {
            let start = format!("{number:02x}");
            let entries = fs::read_dir(self.common.join("objects").join(&start));
            let names = entries.into_iter().flatten().flatten().map(|entry| entry.file_name());
            names.map(move |name| [start.as_bytes(), name.as_bytes()].concat().into())
        };
        (0..=u8::MAX).flat_map(in_folder).collect()
    }

    /// Makes a pack, and returns the ids that its objects have by their contents.
    fn pack(&self, options: &[&str], input: &[u8]) -> Result<FxHashSet<BString>, TaskError> {
        let words = [&["pack-objects", "-q", "--stdout"], options].concat();
        let pack = self.stream(&words, holding(input).map_err(at("git"))?)?;
        let said = self.stream(&["index-pack", "--stdin"], pack.stdout)?;
        let said = said.output().map_err(at("git"))?.stdout;
        let name = said.fields().nth(1).unwrap_or_default().as_bstr();
        let index = self.common.join(format!("objects/pack/pack-{name}.idx"));
        let listing = self.feed(&["show-index"], &fs::read(&index).map_err(at(index))?)?;
        Ok(listing.lines().filter_map(|line| line.fields().nth(1)).map(Into::into).collect())
    }
}

/// A forged object is missing from the pack that was made of it.
fn all_in<'a>(
    packed: &FxHashSet<BString>,
    mut ids: impl Iterator<Item = &'a [u8]>,
) -> Result<(), TaskError> {
    let forged = ids.find(|&id| !packed.contains(id));
    forged.map_or(Ok(()), |id| Err(TaskError::Forged(id.to_str_lossy().into())))
}
