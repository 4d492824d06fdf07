//! Walks the paths of a commit or a tree.

use std::io;
use std::rc::Rc;

use gix_hash::{ObjectId, oid};
use gix_object::{CommitRefIter, Kind, TreeRefIter};

use super::disk::{HELD_MAX, malformed, too_large};
use super::objects::Objects;

/// Git can track a path that is too long to check out, but none near this.
pub(super) const PATH_MAX: usize = 4 * fs_common::PATH_MAX;

/// What git keeps for a path.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    /// A file's contents, as the id of their blob.
    Contents(ObjectId),
    /// A symlink or an empty file, of which `readlink` and `stat` tell a run as much.
    Public,
    /// The commit of another repository.
    Submodule,
    /// A folder, as the id of its tree.
    Folder(ObjectId),
}

impl Entry {
    pub(super) fn new(mode: u32, id: &oid) -> Self {
        match mode & libc::S_IFMT {
            libc::S_IFDIR => Self::Folder(id.into()),
            libc::S_IFLNK => Self::Public,
            0o160_000 => Self::Submodule,
            _ if id.is_empty_blob() => Self::Public,
            _ => Self::Contents(id.into()),
        }
    }
}

/// Is shown the paths of a repository, relative to its top.
pub(super) trait Visitor {
    /// Whether anything in `tree` is of interest at `folder`, which is empty or ends in `/`.
    fn enters(&mut self, folder: &[u8], tree: &oid) -> bool;

    /// Whether to go on, now that a tree turns out to be missing.
    fn skips_missing_tree(&mut self) -> bool {
        false
    }

    /// Takes anything but a folder.
    fn visit(&mut self, path: &[u8], entry: Entry) -> io::Result<()>;
}

pub(super) fn walk_commit(
    objects: &mut Objects,
    id: ObjectId,
    visitor: &mut dyn Visitor,
) -> io::Result<()> {
    let commit = objects.read(&id, Kind::Commit)?;
    let tree = CommitRefIter::from_bytes(&commit, id.kind()).tree_id();
    let tree = tree.map_err(|_| malformed("a commit is damaged"))?;
    if visitor.enters(b"", &tree) { walk(objects, b"", tree, visitor) } else { Ok(()) }
}

fn read(objects: &mut Objects, id: &oid, visitor: &mut dyn Visitor) -> io::Result<Rc<[u8]>> {
    objects.read(id, Kind::Tree).or_else(|error| {
        let is_skipped = error.kind() == io::ErrorKind::NotFound && visitor.skips_missing_tree();
        if is_skipped { Ok(Rc::default()) } else { Err(error) }
    })
}

/// Walks the tree `id`, which stands at `folder`: nothing, or a path that ends in `/`.
pub(super) fn walk(
    objects: &mut Objects,
    folder: &[u8],
    id: ObjectId,
    visitor: &mut dyn Visitor,
) -> io::Result<()> {
    struct Level {
        tree: Rc<[u8]>,
        next: usize,
        folder_length: usize,
    }
    let mut path = folder.to_vec();
    let tree = read(objects, &id, visitor)?;
    let mut held = tree.len();
    let mut levels = vec![Level { tree, next: 0, folder_length: path.len() }];
    while let Some(level) = levels.last_mut() {
        let mut entries = TreeRefIter::from_bytes(&level.tree[level.next..], id.kind());
        let Some(entry) = entries.next() else {
            held -= level.tree.len();
            levels.pop();
            continue;
        };
        let entry = entry.map_err(|_| malformed("a tree is damaged"))?;
        level.next = entries.offset_to_next_entry(&level.tree);
        path.truncate(level.folder_length);
        path.extend_from_slice(entry.filename);
        if path.len() >= PATH_MAX || held > HELD_MAX {
            return Err(too_large("its trees are nested too deeply"));
        }
        objects.disk.spend(128 + path.len())?;
        match Entry::new(entry.mode.value().into(), entry.oid) {
            Entry::Folder(id) => {
                path.push(b'/');
                if visitor.enters(&path, &id) {
                    let tree = read(objects, &id, visitor)?;
                    held += tree.len();
                    levels.push(Level { tree, next: 0, folder_length: path.len() });
                }
            }
            entry => visitor.visit(&path, entry)?,
        }
    }
    Ok(())
}
