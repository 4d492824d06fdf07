//! Decides which blobs a run may not read, looking only at what is new since the last launch.

use std::io;
use std::path::Path;

use gix_hash::ObjectId;
use gix_object::Kind;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::closing::Job;
use super::disk::about;
use super::listing::{Listed, Listing, loose_file, loose_name, object_mark};
use super::objects::{Loose, Objects};
use super::progress::Progress;
use super::scan::Scan;
use super::survey::walk_index;
use super::trees::{self, Visitor};

/// What is known of one repository under one set of read rules.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Verdicts {
    /// The packs, loose objects and indexes that have been looked at.
    pub(super) seen: FxHashSet<u64>,
    /// The blobs that only denied paths led to when they were found, with one such path in the
    /// repository. A blob need not be there yet. No path that appears later reopens it.
    #[serde(with = "hex_keys")]
    pub(super) denied: FxHashMap<ObjectId, Vec<u8>>,
    /// The blobs that both a denied and a readable path lead to.
    shared: FxHashSet<u64>,
    /// Whether a tree was missing.
    is_incomplete: bool,
}

/// The objects that have not been looked at, by kind. Commits are in the order of their packs,
/// which is the one in which their trees are quickest to read.
#[derive(Default)]
struct NewObjects {
    commits: Vec<ObjectId>,
    trees: Vec<ObjectId>,
    blobs: FxHashSet<ObjectId>,
}

impl Verdicts {
    /// Takes in all that has not been seen, and returns the blobs that are denied as a result.
    pub(super) fn update(
        &mut self,
        job: &Job,
        listings: &[Listing],
        indexes: &[Listed],
        progress: &mut Progress,
    ) -> io::Result<Vec<ObjectId>> {
        let mut objects = Objects::new(job.disk, &job.repository.stores);
        let new = self.new_objects(job, listings)?;
        let unseen = indexes.iter().filter(|index| self.is_new(index));
        let (mut scan, has_orphans) =
            walk(job, &mut objects, &new, unseen.map(|index| &*index.path), progress)?;
        let mut fresh = self.only_denied(&scan);
        // An old blob may have a readable path in an old commit, and a tree that has come late
        // belongs at some path of an old one.
        let mut needs_all = self.is_incomplete && has_orphans;
        for id in fresh.iter().filter(|id| !new.blobs.contains(*id)) {
            needs_all = needs_all || objects.has(id)?;
        }
        if needs_all && !self.seen.is_empty() {
            (self.seen, self.is_incomplete) = (FxHashSet::default(), false);
            return self.update(job, listings, indexes, progress);
        }
        let is_named = |id: &ObjectId| scan.allowed.contains(id) || scan.denied.contains_key(id);
        let unnamed: FxHashSet<_> = new.blobs.iter().copied().filter(|id| !is_named(id)).collect();
        if !unnamed.is_empty() {
            scan.match_files(job.disk, job.top, &unnamed)?;
            fresh = self.only_denied(&scan);
        }
        let packs = || listings.iter().flat_map(|listing| &listing.packs);
        if scan.is_incomplete {
            // A tree also seems to be missing if `git gc` has moved it meanwhile.
            for (store, listing) in job.repository.stores.iter().zip(listings) {
                listing.loose.iter().try_for_each(|id| loose_file(&store.folder, id).map(drop))?;
            }
            for pack in packs() {
                job.disk.find(&pack.path.with_extension("pack"))?.ok_or(io::ErrorKind::NotFound)?;
            }
        }
        let shared = scan.denied.keys().filter(|id| scan.allowed.contains(*id));
        self.shared.extend(shared.map(|id| object_mark(id)));
        self.denied.extend(fresh.iter().filter_map(|id| scan.denied.remove_entry(id)));
        self.is_incomplete |= scan.is_incomplete;
        let loose = listings.iter().flat_map(|listing| &listing.loose).map(|id| object_mark(id));
        self.seen = packs().chain(indexes).filter_map(|listed| listed.mark).chain(loose).collect();
        Ok(fresh)
    }

    pub(super) fn is_new(&self, listed: &Listed) -> bool {
        listed.mark.is_none_or(|mark| !self.seen.contains(&mark))
    }

    fn only_denied(&self, scan: &Scan) -> Vec<ObjectId> {
        let is_known =
            |id: &ObjectId| self.denied.contains_key(id) || self.shared.contains(&object_mark(id));
        let denied = scan.denied.keys().copied();
        denied.filter(|id| !scan.allowed.contains(id) && !is_known(id)).collect()
    }

    fn new_objects(&self, job: &Job, listings: &[Listing]) -> io::Result<NewObjects> {
        let mut new = NewObjects::default();
        let mut add = |id, kind| match kind {
            Some(Kind::Commit) => new.commits.push(id),
            Some(Kind::Tree) => new.trees.push(id),
            Some(Kind::Blob) => _ = new.blobs.insert(id),
            _ => {}
        };
        for (store, listing) in job.repository.stores.iter().zip(listings) {
            for pack in listing.packs.iter().filter(|pack| self.is_new(pack)) {
                let table = job.table(&pack.path)?;
                table.in_order().for_each(|row| add(row.id, row.kind));
            }
            for id in listing.loose.iter().filter(|id| !self.seen.contains(&object_mark(id))) {
                let kind = loose_file(&store.folder, id).and_then(Loose::kind_of);
                add(*id, kind.map_err(|error| about(&store.path.join(loose_name(id)))(error))?);
            }
        }
        Ok(new)
    }
}

/// Follows every path that starts in `new` or in one of the `indexes`. Also tells whether there
/// are trees that no new commit leads to.
fn walk<'a, 'b>(
    job: &Job<'a>,
    objects: &mut Objects,
    new: &NewObjects,
    indexes: impl Iterator<Item = &'b Path>,
    progress: &mut Progress,
) -> io::Result<(Scan<'a>, bool)> {
    let mut scan = Scan::new(job.paths());
    for index in indexes {
        let Some(file) = job.disk.file(index)? else { continue };
        walk_index(objects, index.parent().unwrap_or(index), &file, job.hash, &mut scan)?;
    }
    for (done, commit) in new.commits.iter().enumerate() {
        progress.count("looking for denied files in git's commits", done, new.commits.len());
        trees::walk_commit(objects, *commit, &mut scan)?;
    }
    // A tag or a reference can name a tree, and `git write-tree` leaves one that nothing names.
    scan.is_placed = false;
    let mut has_orphans = false;
    for (done, tree) in new.trees.iter().enumerate() {
        if !scan.trees.contains(tree) && scan.enters(b"", tree) {
            progress.count("looking for denied files in git's trees", done, new.trees.len());
            trees::walk(objects, b"", *tree, &mut scan)?;
            has_orphans = true;
        }
    }
    Ok((scan, has_orphans))
}

mod hex_keys {
    use serde::{Deserialize, Deserializer, Serializer, de};

    use super::{FxHashMap, ObjectId};

    type Map = FxHashMap<ObjectId, Vec<u8>>;

    pub(super) fn serialize<S: Serializer>(map: &Map, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(map.iter().map(|(id, path)| (id.to_string(), path)))
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Map, D::Error> {
        let pairs = Vec::<(String, Vec<u8>)>::deserialize(input)?.into_iter();
        pairs.map(|(id, path)| Ok((id.parse().map_err(de::Error::custom)?, path))).collect()
    }
}
