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
use super::disk::{Disk, about, malformed};
use crate::confinement::Terms;

/// Starts the name of every closed pack. Git takes any name for a pack.
pub(super) const CLOSED: &str = "pack-closed-";
/// Comes before the extension of each file of a closed pack. The rules go by this, since a pattern
/// for the end of a name adds far fewer states to the automaton than one for its start.
pub(super) const MARK: &str = ".fs-agent";
const FORMAT: &[u8] = b"fs-agent closed pack 1\n";

/// Starts the name of each pack in `store` that holds copies of closed objects for this run. Runs
/// share those if they have the same read rules, applied to the same folder.
pub(super) fn own_prefix(terms: &Terms, store: &Path, workspace: &Path) -> String {
    let key = Key::new().with(&terms.read_digest());
    let tag = key.with(relative(store, workspace).as_os_str().as_bytes()).short();
    format!("{CLOSED}for-{tag:016x}-")
}

/// The denied path that led to a blob.
#[derive(Clone)]
pub(super) struct Origin {
    /// The top of the checkout in which it was denied.
    pub(super) top: PathBuf,
    /// The path in the repository.
    pub(super) path: PathBuf,
}

/// The `.keep` file for objects with these origins. A checkout is written relative to `store`, so
/// it holds wherever the project is moved or mounted.
pub(super) fn encode<'a>(
    store: &Path,
    origins: impl Iterator<Item = (&'a ObjectId, &'a Origin)>,
) -> Vec<u8> {
    let mut text = FORMAT.to_vec();
    for (id, Origin { top, path }) in origins {
        for field in [id.to_string().as_ref(), relative(store, top).as_os_str(), path.as_os_str()] {
            text.extend(field.as_bytes());
            text.push(0);
        }
    }
    text
}

/// The objects of the closed pack whose index is at `index` in `store`.
pub(super) fn read(disk: &Disk, store: &Path, index: &Path) -> io::Result<Vec<(ObjectId, Origin)>> {
    let keep = index.with_extension("keep");
    let text = disk.read(&keep)?.ok_or(io::ErrorKind::NotFound)?;
    let damaged = || about(&keep)(malformed("it is damaged; remove it"));
    let fields: Vec<_> = text.strip_prefix(FORMAT).ok_or_else(damaged)?.split_str("\0").collect();
    let (records, [b""]) = fields.as_chunks() else { return Err(damaged()) };
    let record = |[id, top, path]: &[&[u8]; 3]| {
        let [top, path] = [top, path].map(|field| Path::new(OsStr::from_bytes(field)));
        let origin = Origin { top: absolute(store, top), path: path.into() };
        Ok((ObjectId::from_hex(id).map_err(|_| damaged())?, origin))
    };
    records.iter().map(record).collect()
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
