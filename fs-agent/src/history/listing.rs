//! Lists the files in which a repository keeps objects, and tells whether any has changed.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use gix_hash::{ObjectId, oid};
use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::cache::Key;
use super::disk::{Disk, file_below};
use super::records::MARK;
use super::repository::Repository;

/// The fan-out table and two checksums.
const INDEX_MIN: u64 = 1024 + 40;

/// A pack, or the index of a worktree.
pub(super) struct Listed {
    /// Of the `.idx` file, or of the index.
    pub(super) path: PathBuf,
    /// Stands for it among what has been looked at. `None` if it must be looked at again.
    pub(super) mark: Option<u64>,
}

/// What one object store holds.
#[derive(Default)]
pub(super) struct Listing {
    /// The packs that are closed to no run.
    pub(super) packs: Vec<Listed>,
    /// The `.idx` files of the others.
    pub(super) closed: Vec<PathBuf>,
    pub(super) loose: Vec<ObjectId>,
    /// Whether any file has the name of a closed pack, or of a part of one.
    pub(super) has_closed_names: bool,
    /// What an interrupted git has left behind, relative to the store. It may hold anything.
    pub(super) leftovers: Vec<PathBuf>,
}

impl Listing {
    /// The closed packs whose names start with `prefix`.
    pub(super) fn closed_with(&self, prefix: &str) -> impl Iterator<Item = &PathBuf> {
        self.closed.iter().filter(move |pack| {
            pack.file_name().is_some_and(|name| name.as_bytes().starts_with(prefix.as_bytes()))
        })
    }

    pub(super) fn of(disk: &Disk, store: &Path, hash: gix_hash::Kind) -> io::Result<Self> {
        let mut listing = Self::default();
        let folder = store.join("pack");
        let names: BTreeSet<PathBuf> =
            disk.list(&folder, "")?.into_iter().map(PathBuf::from).collect();
        for name in &names {
            let starts = |prefix: &str| name.as_os_str().as_bytes().starts_with(prefix.as_bytes());
            let has = |extension| names.contains(&name.with_extension(extension));
            let is_marked =
                name.file_stem().is_some_and(|it| it.as_bytes().ends_with(MARK.as_bytes()));
            listing.has_closed_names |= is_marked;
            let is = |extension: &str| name.extension().is_some_and(|it| it == extension);
            if starts(".tmp-") || starts("tmp_pack_") {
                // A `git repack` may be about to rename it, so it must not be rewritten.
                let holds_objects = is("pack") || starts("tmp_pack_");
                listing.leftovers.extend(holds_objects.then(|| Path::new("pack").join(name)));
            } else if is("idx") && has("pack") {
                let path = folder.join(name);
                if disk.find(&path)?.ok_or(io::ErrorKind::NotFound)?.metadata()?.len() < INDEX_MIN {
                    // Git ignores such a pack.
                    listing.leftovers.push(Path::new("pack").join(name.with_extension("pack")));
                } else if is_marked && has("keep") {
                    listing.closed.push(path);
                } else {
                    listing.packs.push(Listed { mark: Some(pack_mark(disk, &path)?), path });
                }
            } else if is("pack") && !has("idx") && !is_recent(disk, &folder.join(name))? {
                listing.leftovers.push(Path::new("pack").join(name));
            }
        }
        for first in disk.list(store, "")? {
            if first.as_bytes().starts_with(b"tmp_objdir-") {
                listing.leftovers.push(first.into());
            } else if is_fan_out(&first) {
                let names = disk.list(&store.join(&first), "")?;
                disk.allow_for(names.len());
                for rest in names {
                    match ObjectId::from_hex(&[first.as_bytes(), rest.as_bytes()].concat()) {
                        Ok(id) if id.kind() == hash => listing.loose.push(id),
                        _ if rest.as_bytes().starts_with(b"tmp_obj_") => {
                            listing.leftovers.push(Path::new(&first).join(rest));
                        }
                        _ => {}
                    }
                }
            }
        }
        listing.loose.sort_unstable();
        Ok(listing)
    }
}

/// Git puts a pack in place just before its index, and a run must not be kept from that pack.
fn is_recent(disk: &Disk, path: &Path) -> io::Result<bool> {
    let changed = disk.find(path)?.ok_or(io::ErrorKind::NotFound)?.metadata()?.ctime();
    Ok(jiff::Timestamp::now().as_second().saturating_sub(changed) < 2)
}

/// Git never changes the index of a pack.
pub(super) fn pack_mark(disk: &Disk, index: &Path) -> io::Result<u64> {
    let stat = disk.find(index)?.ok_or(io::ErrorKind::NotFound)?.metadata()?;
    let key = Key::new().with(bytemuck::cast_slice(&[stat.ino(), stat.size()]));
    Ok(key.with(index.as_os_str().as_bytes()).short())
}

/// Enough of an id to tell it from one that nobody can foresee.
pub(super) fn object_mark(id: &oid) -> u64 {
    bytemuck::pod_read_unaligned(&id.as_bytes()[..8])
}

/// The index of each worktree that has one.
pub(super) fn indexes(disk: &Disk, repository: &Repository) -> io::Result<Vec<Listed>> {
    let mut indexes = Vec::new();
    for home in repository.homes(disk)? {
        let path = home.join("index");
        if let Some(file) = disk.find(&path)? {
            indexes.push(Listed { mark: Key::new().with_file(&file)?.map(Key::short), path });
        }
    }
    Ok(indexes)
}

/// Changes whenever an object or an index is added, removed or replaced. `None` if something has
/// changed so lately that another change could go unnoticed.
pub(super) fn stamp(
    disk: &Disk,
    repository: &Repository,
    indexes: &[Listed],
) -> io::Result<Option<u64>> {
    let marks: Option<Vec<u64>> = indexes.iter().map(|index| index.mark).collect();
    let mut key = marks.map(|marks| Key::new().with(bytemuck::cast_slice(&marks)));
    for store in &repository.stores {
        for name in disk.list(&store.path, "")? {
            key = key.map(|key| key.with(name.as_bytes()));
            if name == "pack" {
                // Some people keep their packs on another disk, behind a link.
                let Some(folder) = disk.find(&store.path.join(name))? else { continue };
                key = key.map(|key| key.with_file(&folder)).transpose()?.flatten();
            } else if is_fan_out(&name) {
                match rustix::fs::statat(&store.folder, &name, AtFlags::SYMLINK_NOFOLLOW) {
                    Err(Errno::NOENT) => key = None,
                    stat => key = key.zip(Some(stat?)).and_then(|(key, it)| key.with_stat(&it)),
                }
            }
        }
    }
    Ok(key.map(Key::short))
}

/// Where the loose object `id` is in its store.
pub(super) fn loose_name(id: &oid) -> PathBuf {
    let mut name = id.to_string();
    name.insert(2, '/');
    OsString::from(name).into()
}

/// The file of the loose object `id` in the store `folder`, which was listed a moment ago.
pub(super) fn loose_file(folder: &std::fs::File, id: &oid) -> io::Result<std::fs::File> {
    Ok(file_below(folder, &loose_name(id))?.ok_or(io::ErrorKind::NotFound)?)
}

fn is_fan_out(name: &OsStr) -> bool {
    name.len() == 2 && name.as_bytes().iter().all(u8::is_ascii_hexdigit)
}
