//! Moves blobs into closed packs. At every moment each object is in a file that git can find:
//! all that is new is written and synced before anything old is removed.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gix_hash::ObjectId;
use rustc_hash::FxHashMap;

use super::closing::Job;
use super::disk::about;
use super::folder::{PackFolder, remove_below};
use super::listing::loose_name;
use super::objects::Objects;
use super::progress::Progress;
use super::records::{self, CLOSED, MARK, Origin};
use super::repository::Store;
use super::table::Table;
use super::writer::NewPack;

/// Some objects of one pack.
pub(super) struct Part {
    /// The path of the pack's index.
    pub(super) pack: PathBuf,
    pub(super) ids: Vec<ObjectId>,
}

/// The blobs of one store that must be closed.
#[derive(Default)]
pub(super) struct Moves {
    pub(super) packed: Vec<Part>,
    pub(super) loose: Vec<ObjectId>,
}

impl Moves {
    pub(super) fn ids(&self) -> impl Iterator<Item = &ObjectId> {
        self.packed.iter().flat_map(|part| &part.ids).chain(&self.loose)
    }

    /// Carries them out. `paths` has the origin of each blob. Returns the indexes of the
    /// packs that hold what was not moved.
    pub(super) fn make(
        &self,
        job: &Job,
        (store, folder): (&Store, &PackFolder),
        paths: &FxHashMap<ObjectId, Origin>,
        progress: &mut Progress,
    ) -> io::Result<Vec<PathBuf>> {
        let close = |mut pack: NewPack, ids: &[ObjectId]| {
            let paths = ids.iter().filter_map(|id| paths.get_key_value(id));
            pack.add("keep", &records::encode(&store.path, paths))?;
            pack.publish(CLOSED, MARK)
        };
        let mut remaining = Vec::new();
        for part in &self.packed {
            let mut objects = Objects::new(job.disk, &job.repository.stores);
            let (table, moved) = part.read(job, folder)?;
            let stays: Vec<bool> = moved.iter().map(|moved| !moved).collect();
            let closed = NewPack::from_pack(folder, &mut objects, &table, &moved, progress)?;
            let mut rest = None;
            if stays.contains(&true) {
                let pack = NewPack::from_pack(folder, &mut objects, &table, &stays, progress)?;
                rest.insert(pack).succeed(&objects, &part.pack, &stays)?;
            }
            close(closed, &part.ids)?;
            remaining.extend(rest.map(|rest| rest.publish("pack-", "")).transpose()?);
            remove_pack(job, store, folder, &part.pack)?;
        }
        if !self.loose.is_empty() {
            close(NewPack::from_loose(folder, &store.folder, &self.loose)?, &self.loose)?;
            self.loose.iter().try_for_each(|id| remove_below(&store.folder, &loose_name(id)))?;
        }
        Ok(remaining)
    }
}

impl Part {
    /// Copies these objects of a closed pack into one that the runs with the job's tag may read.
    pub(super) fn reopen(
        &self,
        job: &Job,
        folder: &PackFolder,
        prefix: &str,
        progress: &mut Progress,
    ) -> io::Result<()> {
        let mut objects = Objects::new(job.disk, &job.repository.stores);
        let (table, chosen) = self.read(job, folder)?;
        let mut pack = NewPack::from_pack(folder, &mut objects, &table, &chosen, progress)?;
        pack.add("keep", &records::encode(&folder.path, std::iter::empty()))?;
        pack.publish(prefix, MARK).map(drop)
    }

    /// The pack, and for each of its rows whether it is in this part. It is read through the same
    /// descriptor through which it is removed, since a path can come to mean another pack.
    fn read(&self, job: &Job, folder: &PackFolder) -> io::Result<(Rc<Table>, Vec<bool>)> {
        let open = |extension| {
            folder.open(self.pack.with_extension(extension).file_name().unwrap_or_default())
        };
        let table = job.tables.get(job.disk, [open("idx")?, open("pack")?], job.hash);
        let table = table.map_err(about(&self.pack))?;
        let mut chosen = vec![false; table.rows.len()];
        for id in &self.ids {
            chosen[table.find(id).ok_or(io::ErrorKind::NotFound)?] = true;
        }
        Ok((table, chosen))
    }
}

fn remove_pack(job: &Job, store: &Store, folder: &PackFolder, index: &Path) -> io::Result<()> {
    folder.remove_multi_pack_index(job.disk)?;
    // This list is for clients of a plain web server. `git gc` writes it again.
    remove_below(&store.folder, Path::new("info/packs"))?;
    // The `.pack` file goes before its index, without which no later launch would find it.
    for extension in ["bitmap", "pack", "idx", "rev", "mtimes", "promisor", "keep"] {
        folder.remove(index.with_extension(extension).file_name().unwrap_or_default())?;
    }
    folder.sync()
}
