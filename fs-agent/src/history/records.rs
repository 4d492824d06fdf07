//! The names of closed packs, and the record of why each object is in one.
//!
//! The record is the pack's `.keep` file, so it travels with the pack. It gives the denied path
//! that first led to each object. Only a run that may read that path gets the object back: a path
//! that appears later proves nothing, since a run can write a tree that names any object.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use bstr::ByteSlice;
use gix_hash::ObjectId;

use super::cache::Key;
use super::disk::{Disk, malformed};
use crate::confinement::Terms;

/// Starts the name of every closed pack. Git takes any name for a pack.
pub(super) const CLOSED: &str = "pack-closed-";
const FORMAT: &[u8] = b"fs-agent closed pack 1\n";

/// Starts the name of each pack in `store` that holds copies of closed objects for this run. Runs
/// share those if they have the same read rules, applied to the same folder.
pub(super) fn own_prefix(terms: &Terms, store: &Path, workspace: &Path) -> String {
    let key = Key::new().with(&terms.read_digest());
    let tag = key.with(relative(store, workspace).as_os_str().as_bytes()).short();
    format!("{CLOSED}for-{tag:016x}-")
}

/// The `.keep` file for objects with these paths, which are absolute. They are written relative to
/// `store`, so they hold wherever the project is moved or mounted.
pub(super) fn encode<'a>(
    store: &Path,
    paths: impl Iterator<Item = (&'a ObjectId, &'a PathBuf)>,
) -> Vec<u8> {
    let mut text = FORMAT.to_vec();
    for (id, path) in paths {
        text.extend(format!("{id} ").bytes());
        text.extend(relative(store, path).as_os_str().as_bytes());
        text.push(0);
    }
    text
}

/// The objects of the closed pack whose index is at `index` in `store`, with their absolute paths.
pub(super) fn read(
    disk: &Disk,
    store: &Path,
    index: &Path,
) -> io::Result<Vec<(ObjectId, PathBuf)>> {
    let text = disk.read(&index.with_extension("keep"))?.ok_or(io::ErrorKind::NotFound)?;
    let damaged = || malformed("the .keep file of a closed pack is damaged; remove it");
    let records = text.strip_prefix(FORMAT).ok_or_else(damaged)?.split_inclusive(|&byte| byte == 0);
    let record = |record: &[u8]| {
        let (id, path) = record.strip_suffix(b"\0")?.split_once_str(" ")?;
        Some((ObjectId::from_hex(id).ok()?, absolute(store, Path::new(OsStr::from_bytes(path)))))
    };
    records.map(|text| record(text).ok_or_else(damaged)).collect()
}

/// The way from the folder `from` to `to`.
fn relative(from: &Path, to: &Path) -> PathBuf {
    let shared = from.components().zip(to.components()).take_while(|(a, b)| a == b).count();
    let up = from.components().skip(shared).map(|_| Component::ParentDir);
    up.chain(to.components().skip(shared)).collect()
}

fn absolute(from: &Path, way: &Path) -> PathBuf {
    let mut path = from.to_path_buf();
    for step in way.components() {
        match step {
            Component::ParentDir => _ = path.pop(),
            step => path.push(step),
        }
    }
    path
}
