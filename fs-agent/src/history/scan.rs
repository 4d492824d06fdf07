//! Finds out which paths lead to which blobs, in any commit, tree or index.
//!
//! References are not read. Every commit in the store counts, so branches, reflogs, stashes and
//! commits that nothing names any more are all covered alike.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use fs_common::automaton::State;
use gix_hash::{ObjectId, oid};
use gix_object::Kind;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{Dir, FileType};

use super::disk::{Disk, HELD_MAX, file_below, too_large};
use super::sieve::Paths;
use super::trees::{Entry, Visitor};
use super::writer::hash_of;

/// How many names, and bytes of files, the search for denied files on disk may go through.
const NAMES_MAX: usize = 20_000;
const BYTES_MAX: u64 = 64 << 20;

pub(super) struct Scan<'a> {
    paths: Paths<'a>,
    /// Paths that reach one state have the same rights beneath them, so a tree is read once for it.
    entered: FxHashSet<(ObjectId, Result<State, usize>)>,
    /// The trees that have been read.
    pub(super) trees: FxHashSet<ObjectId>,
    /// The blobs that a readable path leads to.
    pub(super) allowed: FxHashSet<ObjectId>,
    /// The blobs that another path leads to, each with the first such path in the repository.
    pub(super) denied: FxHashMap<ObjectId, Vec<u8>>,
    held: usize,
    /// Whether the tree being read is known to be the top of a working tree.
    pub(super) is_placed: bool,
    /// Whether a tree was missing, as in a partial clone or during a fetch.
    pub(super) is_incomplete: bool,
}

impl<'a> Scan<'a> {
    pub(super) fn new(paths: Paths<'a>) -> Self {
        let (entered, trees, allowed, denied) = Default::default();
        let (held, is_placed, is_incomplete) = (0, true, false);
        Self { paths, entered, trees, allowed, denied, held, is_placed, is_incomplete }
    }

    /// Finds out which of the `unnamed` blobs are copies of denied files that are in the working
    /// tree `top` now. `git add` and then `git reset` leave such a blob, which no path leads to.
    pub(super) fn match_files(
        &mut self,
        disk: &Disk,
        top: &Path,
        unnamed: &FxHashSet<ObjectId>,
    ) -> io::Result<()> {
        let Some(hash) = unnamed.iter().next().map(ObjectId::kind) else { return Ok(()) };
        let Some(top) = disk.find(top)? else { return Ok(()) };
        let open = |path: &[u8]| file_below(&top, &Path::new(".").join(OsStr::from_bytes(path)));
        let (mut names, mut bytes) = (0, BYTES_MAX);
        let mut folders = VecDeque::from([self.paths.mapping.strip.clone()]);
        while let Some(folder) = folders.pop_front().filter(|_| names < NAMES_MAX) {
            let Ok(Some(listed)) = open(&folder) else { continue };
            for entry in Dir::new(listed)?.map_while(Result::ok).take(NAMES_MAX) {
                names += 1;
                let name = entry.file_name().to_bytes();
                let path = [&folder, name].concat();
                if entry.file_type() == FileType::Directory {
                    let path = [&path, &b"/"[..]].concat();
                    if !matches!(name, b"." | b".." | b".git") && self.paths.may_deny_in(&path) {
                        folders.push_back(path);
                    }
                } else if entry.file_type() == FileType::RegularFile
                    && self.paths.is_readable(&path) == Some(false)
                    && let Ok(Some(file)) = open(&path)
                    && let Some(id) = blob_id(&file, hash, &mut bytes)
                    && unnamed.contains(&id)
                    && !id.is_empty_blob()
                {
                    self.denied.entry(id).or_insert(path);
                }
            }
        }
        Ok(())
    }
}

impl Visitor for Scan<'_> {
    fn enters(&mut self, folder: &[u8], tree: &oid) -> bool {
        self.trees.insert(tree.into());
        let state = self.paths.state(folder).ok_or(folder.len());
        (state.is_ok() || self.paths.mapping.overlaps(folder))
            && self.entered.insert((tree.into(), state))
    }

    fn visit(&mut self, path: &[u8], entry: Entry) -> io::Result<()> {
        let Entry::Contents(id) = entry else { return Ok(()) };
        match self.paths.is_readable(path) {
            Some(true) if self.is_placed => _ = self.allowed.insert(id),
            Some(false) if !self.denied.contains_key(&id) => {
                self.held += path.len();
                self.denied.insert(id, path.into());
            }
            _ => {}
        }
        if self.held > HELD_MAX {
            return Err(too_large("the paths of its denied files take more than 128 MiB"));
        }
        Ok(())
    }

    fn skips_missing_tree(&mut self) -> bool {
        self.is_incomplete = true;
        true
    }
}

/// The id that git would give `file`, unless it is no regular file or is larger than `budget`.
pub(super) fn blob_id(file: &File, hash: gix_hash::Kind, budget: &mut u64) -> Option<ObjectId> {
    let size = file.metadata().ok().filter(std::fs::Metadata::is_file)?.len();
    *budget = budget.checked_sub(size)?;
    let header = gix_object::encode::loose_header(Kind::Blob, size);
    hash_of(hash, &header, &mut file.take(size)).ok()
}
