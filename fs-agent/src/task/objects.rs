//! Checks git's objects, and packs those that a target is to hold.
//!
//! A task can store a loose object under any id, and change one that it has made. Git mostly reads
//! an object without comparing it with its id. No task can write a pack, and git looks there first.

use std::fmt::Write;
use std::fs;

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
        let words = ["rev-list", "--no-walk", "--ignore-missing", "--stdin"];
        let sealed = self.feed(&words, sealed.join("\n").as_bytes())?;
        let sealed = sealed.to_str_lossy();
        let mut range = format!("{commit}\n");
        sealed.lines().for_each(|known| _ = writeln!(range, "^{known}"));
        let packed = self.pack(range.as_bytes())?;
        // Only now is it known that the objects which lead to the others tell the truth.
        all_in(&packed, self.feed(&LIST, range.as_bytes())?.lines())
    }

    /// Makes a pack, and returns the ids that its objects have by their contents.
    fn pack(&self, input: &[u8]) -> Result<FxHashSet<BString>, TaskError> {
        let words = ["pack-objects", "-q", "--stdout", "--revs"];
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
