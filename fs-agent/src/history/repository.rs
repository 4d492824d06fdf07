//! Where a repository keeps its parts, and which commit is its `HEAD`.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bstr::ByteSlice;
use gix_hash::ObjectId;

use super::disk::{Disk, malformed, too_large};
use super::reftable;
use super::sieve::SUBMODULES_MAX;

/// Git follows no more than this many symbolic references.
const HOPS_MAX: usize = 5;
const STORES_MAX: usize = 64;

/// What a reference holds.
pub(super) enum Target {
    Commit(ObjectId),
    Reference(Vec<u8>),
}

/// An `objects` folder.
pub(super) struct Store {
    pub(super) folder: File,
    /// Its real path.
    pub(super) path: PathBuf,
}

pub(super) struct Repository {
    /// Holds the index and `HEAD`.
    pub(super) own: PathBuf,
    /// Holds what linked worktrees share.
    pub(super) common: PathBuf,
    /// Its own store, then those that it borrows from.
    pub(super) stores: Vec<Store>,
}

impl Repository {
    /// The repository at `path`: a git folder, or a file that points to one.
    pub(super) fn open(disk: &Disk, path: &Path) -> io::Result<Option<Self>> {
        let Some(found) = disk.find(path)? else { return Ok(None) };
        let kind = found.metadata()?.file_type();
        let own = if kind.is_dir() {
            path.to_path_buf()
        } else if kind.is_file()
            && let Some(text) = disk.read(path)?
            && let Some(target) = text.strip_prefix(b"gitdir: ")
        {
            path.with_file_name("").join(as_path(target))
        } else {
            return Ok(None);
        };
        let common = disk.read(&own.join("commondir"))?;
        let common = common.map_or_else(|| own.clone(), |text| own.join(as_path(&text)));
        let stores = stores(disk, &common.join("objects"))?;
        Ok((!stores.is_empty()).then_some(Self { own, common, stores }))
    }

    /// The git folder of each of its worktrees.
    pub(super) fn homes(&self, disk: &Disk) -> io::Result<Vec<PathBuf>> {
        let linked = self.common.join("worktrees");
        let mut names = disk.list(&linked, "")?;
        names.retain(|name| name != "." && name != "..");
        let linked = names.into_iter().map(|name| linked.join(name));
        Ok(std::iter::once(self.common.clone()).chain(linked).collect())
    }

    /// The git folders of all the submodules that it has ever had, each after its name.
    pub(super) fn modules(&self, disk: &Disk) -> io::Result<Vec<(PathBuf, PathBuf)>> {
        let mut modules = Vec::new();
        for top in self.homes(disk)?.into_iter().map(|home| home.join("modules")) {
            // A name may have slashes in it.
            let mut pending = vec![PathBuf::new()];
            while let Some(name) = pending.pop() {
                let folder = top.join(&name);
                let inside = disk.list(&folder, "")?;
                if inside.iter().any(|it| it == "HEAD") {
                    modules.push((name, folder));
                } else {
                    let inside = inside.into_iter().filter(|it| it != "." && it != "..");
                    pending.extend(inside.map(|it| name.join(it)));
                }
            }
        }
        Ok(modules)
    }

    /// The kind of its object ids. Git, too, takes this from the one file and follows no include.
    pub(super) fn hash(&self, disk: &Disk) -> io::Result<gix_hash::Kind> {
        let config = match disk.read(&self.common.join("config")) {
            // A run around this one closes the file if it holds a password.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                return self.hash_by_names(disk);
            }
            config => config?.unwrap_or_default(),
        };
        let mut settings = config.lines().filter_map(|line| line.split_once_str("="));
        let is_sha256 = settings.any(|(key, value)| {
            key.trim_ascii().eq_ignore_ascii_case(b"objectformat") && value.contains_str("sha256")
        });
        Ok(if is_sha256 { gix_hash::Kind::Sha256 } else { gix_hash::Kind::Sha1 })
    }

    /// The same, from the length of the ids in the names of its packs and loose objects.
    fn hash_by_names(&self, disk: &Disk) -> io::Result<gix_hash::Kind> {
        let store = &self.stores[0].path;
        let has_long_id = |name: &[u8]| {
            let mut numbers = name.split(|byte| !byte.is_ascii_hexdigit());
            numbers.any(|digits| digits.len() > gix_hash::Kind::Sha1.len_in_hex())
        };
        for folder in disk.list(store, "")?.into_iter().filter(|it| it != "." && it != "..") {
            if disk.list(&store.join(folder), "")?.iter().any(|it| has_long_id(it.as_bytes())) {
                return Ok(gix_hash::Kind::Sha256);
            }
        }
        Ok(gix_hash::Kind::Sha1)
    }

    /// The commit that is checked out, or `None` before the first one.
    pub(super) fn head(&self, disk: &Disk, hash: gix_hash::Kind) -> io::Result<Option<ObjectId>> {
        let mut name = b"HEAD".to_vec();
        for _ in 0..HOPS_MAX {
            match self.reference(disk, &name, hash)? {
                None => return Ok(None),
                Some(Target::Commit(id)) => return Ok(Some(id)),
                Some(Target::Reference(next)) => name = next,
            }
        }
        Err(malformed("symbolic references form a loop"))
    }

    fn reference(
        &self,
        disk: &Disk,
        name: &[u8],
        hash: gix_hash::Kind,
    ) -> io::Result<Option<Target>> {
        let is_private = ["HEAD", "refs/worktree/", "refs/bisect/", "refs/rewritten/"];
        let is_private = is_private.iter().any(|prefix| name.starts_with_str(prefix));
        let home = if is_private { &self.own } else { &self.common };
        if let Some(list) = disk.read(&home.join("reftable/tables.list"))? {
            for table in list.lines().rev() {
                let table = disk.read(&home.join("reftable").join(as_path(table)))?;
                match reftable::find(&table.ok_or(io::ErrorKind::NotFound)?, name, hash)? {
                    reftable::Record::Absent => {}
                    reftable::Record::Deleted => break,
                    reftable::Record::Present(target) => return Ok(Some(target)),
                }
            }
            return Ok(None);
        }
        if let Some(text) = disk.read(&home.join(as_path(name)))? {
            return match text.strip_prefix(b"ref:") {
                Some(next) => Ok(Some(Target::Reference(next.trim_ascii().into()))),
                None => commit(text.trim_ascii()).map(Some),
            };
        }
        let packed = disk.read(&home.join("packed-refs"))?.unwrap_or_default();
        let end = packed.find([b" ", name, b"\n"].concat());
        end.map(|end| commit(&packed[end.saturating_sub(hash.len_in_hex())..end])).transpose()
    }
}

/// The names of the submodules of the working tree at `top`, by path. They differ after `git mv`.
pub(super) fn submodule_names(disk: &Disk, top: &Path) -> HashMap<Vec<u8>, Vec<u8>> {
    let text = disk.read(&top.join(".gitmodules")).ok().flatten().unwrap_or_default();
    let mut name: &[u8] = &[];
    let pairs = text.lines().map(<[u8]>::trim_ascii).filter_map(|line| {
        if let Some(rest) = line.strip_prefix(b"[submodule \"") {
            name = rest.strip_suffix(b"\"]").filter(|name| name.len() < fs_common::PATH_MAX)?;
        }
        let path = line.strip_prefix(b"path")?.trim_ascii().strip_prefix(b"=")?;
        Some((path.trim_ascii().trim_with(|edge| edge == '"').to_vec(), name.to_vec()))
    });
    pairs.take(SUBMODULES_MAX).collect()
}

fn commit(hex: &[u8]) -> io::Result<Target> {
    ObjectId::from_hex(hex).map(Target::Commit).map_err(|_| malformed("a reference is damaged"))
}

fn stores(disk: &Disk, first: &Path) -> io::Result<Vec<Store>> {
    let mut stores: Vec<Store> = Vec::new();
    let mut pending = vec![first.to_path_buf()];
    while let Some(path) = pending.pop() {
        let Some(folder) = disk.find(&path)? else { continue };
        let path = disk.real_path(&folder)?;
        if stores.iter().any(|store| store.path == path) {
            continue;
        }
        let alternates = disk.read(&path.join("info/alternates"))?.unwrap_or_default();
        for line in alternates.lines().filter(|line| !line.is_empty() && line[0] != b'#') {
            if stores.len() + pending.len() >= STORES_MAX {
                return Err(too_large("it borrows from more than 64 object stores"));
            }
            pending.push(path.join(as_path(line)));
        }
        stores.push(Store { folder, path });
    }
    Ok(stores)
}

/// The path that a line of one of git's files names.
fn as_path(line: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(line.trim_end_with(|end| matches!(end, '\r' | '\n'))))
}
