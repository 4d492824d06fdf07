//! Closes the copies of denied files in one repository.
//!
//! They move into packs of their own, whose names a rule closes. Git outside a run reads those like
//! any other, and a `.keep` file stops `git gc` from mixing them in again.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bstr::BString;
use gix_hash::ObjectId;
use gix_object::Kind;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::cache::{Cache, Key};
use super::disk::{Disk, about};
use super::folder::PackFolder;
use super::listing::{self, Listing, loose_file};
use super::moving::{Moves, Part};
use super::objects::Loose;
use super::pack::Pack;
use super::progress::Progress;
use super::records::Origin;
use super::repository::{Repository, Store};
use super::sieve::{Mapping, Paths};
use super::table::{Table, Tables};
use super::verdicts::Verdicts;
use super::{placeholders, records};
use crate::confinement::Confinement;

/// One look, one under the lock, one to confirm; the rest are for a git that works meanwhile.
const LOOKS_MAX: usize = 8;
const LEFTOVERS_MAX: usize = 64;

/// One repository, as one run sees it.
pub(super) struct Job<'a> {
    pub(super) disk: &'a Disk<'a>,
    pub(super) confinement: &'a Confinement,
    pub(super) repository: &'a Repository,
    /// For each store, whether the run may read it.
    pub(super) is_open: &'a [bool],
    pub(super) hash: gix_hash::Kind,
    /// The top of the working tree.
    pub(super) top: &'a Path,
    pub(super) mapping: &'a Mapping,
    pub(super) tables: Tables,
}

/// What the run's terms must close. All paths are absolute.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Rules {
    /// The folders that hold closed packs, each with the start of the names of this run's copies,
    /// if it has any.
    pub(super) folders: Vec<(BString, Option<String>)>,
    /// Files that git has left half-written.
    pub(super) leftovers: Vec<BString>,
}

/// The state of a job between its looks.
struct Work {
    verdicts: Verdicts,
    /// The denied blobs that must be looked for in the packs.
    unsettled: FxHashSet<ObjectId>,
    has_new_packs: bool,
    /// By store.
    locks: FxHashMap<usize, PackFolder>,
    /// The paths whose copies have been moved.
    moved: BTreeSet<PathBuf>,
    /// Whether copies for this run could not be made, so that the next launch must try again.
    is_short: bool,
    progress: Progress,
}

impl<'a> Job<'a> {
    pub(super) fn paths(&self) -> Paths<'a> {
        Paths::new(self.confinement.inside(), self.mapping)
    }

    /// The pack whose index is at `index`.
    pub(super) fn table(&self, index: &Path) -> io::Result<Rc<Table>> {
        let open =
            |path: &Path| self.disk.file(path)?.ok_or(io::Error::from(io::ErrorKind::NotFound));
        let files = [open(index)?, open(&index.with_extension("pack"))?];
        self.tables.get(self.disk, files, self.hash).map_err(about(index))
    }

    /// Closes the copies. Also returns the paths of those that were open until now.
    pub(super) fn run(
        &self,
        cache: Option<&Cache>,
        shows_progress: bool,
    ) -> io::Result<(Rules, BTreeSet<PathBuf>)> {
        let key = self.key()?;
        let (last, known) = (key.with(b"stamp"), key.with(b"verdicts"));
        let mut indexes = listing::indexes(self.disk, self.repository)?;
        let mut stamp = listing::stamp(self.disk, self.repository, &indexes)?;
        if let Some((then, rules)) = cache.and_then(|cache| cache.load::<(u64, _)>(last.clone()))
            && stamp == Some(then)
        {
            return Ok((rules, BTreeSet::new()));
        }
        let mut work = Work {
            verdicts: cache.and_then(|cache| cache.load(known.clone())).unwrap_or_default(),
            unsettled: FxHashSet::default(),
            has_new_packs: false,
            locks: FxHashMap::default(),
            moved: BTreeSet::new(),
            is_short: false,
            progress: Progress::new(shows_progress),
        };
        let mut failure = io::Error::other("its objects keep changing");
        for _ in 0..LOOKS_MAX {
            match self.look(&mut work, &indexes) {
                Ok(Some(rules)) => {
                    if let Some(cache) = cache {
                        cache.store(known, &work.verdicts);
                        stamp
                            .filter(|_| !work.is_short)
                            .inspect(|it| cache.store(last, &(it, &rules)));
                    }
                    return Ok((rules, work.moved));
                }
                Ok(None) => {}
                // `git gc`, or another launch, has moved what was listed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => failure = error,
                Err(error) => return Err(error),
            }
            indexes = listing::indexes(self.disk, self.repository)?;
            stamp = listing::stamp(self.disk, self.repository, &indexes)?;
        }
        Err(failure)
    }

    fn key(&self) -> io::Result<Key> {
        let mut key = Key::new()
            .with(&self.confinement.terms().read_digest())
            .with(self.confinement.layout().workspace().as_os_str().as_bytes())
            .with(&self.mapping.strip)
            .with(&self.mapping.prepend)
            .with(self.hash.null().as_slice())
            .with(&rustix::process::geteuid().as_raw().to_le_bytes());
        for (store, &is_open) in self.repository.stores.iter().zip(self.is_open) {
            let stat = store.folder.metadata()?;
            key = key.with(bytemuck::cast_slice(&[stat.dev(), stat.ino(), is_open.into()]));
            key = key.with(store.path.as_os_str().as_bytes());
        }
        Ok(key)
    }

    /// Looks at the repository once. Returns the rules if nothing was left to do, and otherwise
    /// does the next step.
    fn look(&self, work: &mut Work, indexes: &[listing::Listed]) -> io::Result<Option<Rules>> {
        let stores = &self.repository.stores;
        let listings = stores.iter().map(|store| Listing::of(self.disk, &store.path, self.hash));
        let listings = listings.collect::<io::Result<Vec<_>>>()?;
        let mut packs = listings.iter().flat_map(|listing| &listing.packs);
        work.has_new_packs |= packs.any(|pack| work.verdicts.is_new(pack));
        work.unsettled.extend(work.verdicts.update(
            self,
            &listings,
            indexes,
            &mut work.progress,
        )?);

        // One denial is enough, so a record that a run has planted can reopen nothing.
        let (mut paths, mut readable) = (FxHashMap::default(), FxHashSet::default());
        let mut recorded = Vec::new();
        for (number, (store, listing)) in stores.iter().zip(&listings).enumerate() {
            for pack in &listing.closed {
                let records = records::read(self.disk, &store.path, pack)?;
                let ids = records.iter().map(|(id, _)| *id).collect();
                recorded.push((number, Part { pack: pack.clone(), ids }));
                for (id, origin) in records.into_iter().filter(|(id, _)| id.kind() == self.hash) {
                    if self.may_read_origin(&origin) {
                        readable.insert(id);
                    } else {
                        paths.entry(id).or_insert(origin);
                    }
                }
            }
        }
        for (id, path) in &work.verdicts.denied {
            let origin = || Origin { top: self.top.into(), path: OsStr::from_bytes(path).into() };
            paths.entry(*id).or_insert_with(origin);
        }
        if work.has_new_packs {
            work.unsettled.extend(paths.keys());
        }
        readable.retain(|id| !paths.contains_key(id));
        readable.extend(self.readable_on_disk(&paths)?);
        paths.retain(|id, _| !readable.contains(id));

        let mut is_done = true;
        for (number, (store, listing)) in stores.iter().zip(&listings).enumerate() {
            if !self.is_open[number] {
                continue;
            }
            let moves = self.moves(store, listing, &paths, &work.unsettled)?;
            let parts = recorded.iter().filter(|(at, _)| *at == number).map(|(_, part)| part);
            let copies = self.copies(store, listing, parts, &readable)?;
            let has_moves = moves.ids().next().is_some();
            if has_moves || !copies.is_empty() && !work.is_short {
                is_done = false;
                match self.change(work, number, &moves, &copies, &paths) {
                    // A run inside another cannot read closed packs, nor could its command.
                    Err(error) if !has_moves && is_refusal(&error) => work.is_short = true,
                    changed => changed?,
                }
            }
        }
        if !is_done {
            return Ok(None);
        }
        for (number, part) in recorded.iter().filter(|(number, _)| self.is_open[*number]) {
            // Without them some commands fail that need not, and nothing worse.
            if self.may_change(&stores[*number])? {
                _ = placeholders::make(&stores[*number].folder, part.ids.iter());
            }
        }
        self.rules(&listings).map(Some)
    }

    /// Takes the lock of a store, or if that is held, makes the changes.
    fn change(
        &self,
        work: &mut Work,
        number: usize,
        moves: &Moves,
        copies: &[Part],
        paths: &FxHashMap<ObjectId, Origin>,
    ) -> io::Result<()> {
        let store = &self.repository.stores[number];
        let Some(folder) = work.locks.get(&number) else {
            if !self.may_change(store)? {
                let why = "it lies outside the workspace, so this launch does not change it";
                return Err(about(&store.path)(io::Error::new(
                    io::ErrorKind::PermissionDenied,
                    why,
                )));
            }
            work.locks.insert(number, PackFolder::lock(self.disk, store)?);
            return Ok(());
        };
        for pack in moves.make(self, (store, folder), paths, &mut work.progress)? {
            work.verdicts.seen.insert(listing::pack_mark(self.disk, &pack)?);
        }
        work.moved.extend(moves.ids().filter_map(|id| Some(self.top.join(&paths.get(id)?.path))));
        let prefix = self.own_prefix(store);
        copies.iter().try_for_each(|part| part.reopen(self, folder, &prefix, &mut work.progress))
    }

    /// The blobs among `paths` that any run can read in `store`.
    fn moves(
        &self,
        store: &Store,
        listing: &Listing,
        paths: &FxHashMap<ObjectId, Origin>,
        unsettled: &FxHashSet<ObjectId>,
    ) -> io::Result<Moves> {
        let mut moves = Moves::default();
        for id in listing.loose.iter().filter(|id| paths.contains_key(*id)) {
            // A tree that a run wrote can call any object a file.
            if Loose::kind_of(loose_file(&store.folder, id)?)? == Some(Kind::Blob) {
                moves.loose.push(*id);
            }
        }
        let sought: Vec<_> = unsettled.iter().filter(|id| paths.contains_key(*id)).collect();
        for pack in listing.packs.iter().filter(|_| !sought.is_empty()) {
            let mut ids = self.held(&pack.path, sought.iter().copied())?;
            if !ids.is_empty() {
                let table = self.table(&pack.path)?;
                ids.retain(|id| {
                    table.find(id).is_some_and(|n| table.rows[n].kind == Some(Kind::Blob))
                });
                ids.sort_unstable();
            }
            moves.packed.extend((!ids.is_empty()).then(|| Part { pack: pack.path.clone(), ids }));
        }
        Ok(moves)
    }

    /// The `readable` blobs of the `recorded` packs of which this run has no copy yet.
    fn copies<'b>(
        &self,
        store: &Store,
        listing: &Listing,
        recorded: impl Iterator<Item = &'b Part>,
        readable: &FxHashSet<ObjectId>,
    ) -> io::Result<Vec<Part>> {
        let (mut wanted, prefix) = (readable.clone(), self.own_prefix(store));
        for pack in listing.closed_with(&prefix) {
            self.held(pack, readable)?.iter().for_each(|id| _ = wanted.remove(id));
        }
        let parts = recorded.map(|Part { pack, ids }| Part {
            pack: pack.clone(),
            ids: ids.iter().copied().filter(|id| wanted.remove(id)).collect(),
        });
        Ok(parts.filter(|part| !part.ids.is_empty()).collect())
    }

    /// Those of `ids` that are in the pack whose index is at `index`.
    fn held<'b>(
        &self,
        index: &Path,
        ids: impl IntoIterator<Item = &'b ObjectId>,
    ) -> io::Result<Vec<ObjectId>> {
        let mut pack = Pack::open(self.disk, index.into())?.ok_or(io::ErrorKind::NotFound)?;
        let found = ids.into_iter().map(|id| Ok(pack.offset(self.disk, id)?.map(|_| *id)));
        found.filter_map(Result::transpose).collect()
    }

    fn own_prefix(&self, store: &Store) -> String {
        let workspace = self.confinement.layout().workspace();
        records::own_prefix(self.confinement.terms(), &store.path, workspace)
    }

    fn rules(&self, listings: &[Listing]) -> io::Result<Rules> {
        let bytes = |path: PathBuf| BString::from(path.into_os_string().into_encoded_bytes());
        let mut rules = Rules::default();
        for (store, listing) in self.repository.stores.iter().zip(listings) {
            if listing.has_closed_names {
                let folder = self.disk.find(&store.path.join("pack"))?;
                let folder = self.disk.real_path(&folder.ok_or(io::ErrorKind::NotFound)?)?;
                let prefix = Some(self.own_prefix(store));
                let own = prefix.filter(|prefix| listing.closed_with(prefix).next().is_some());
                rules.folders.push((bytes(folder), own));
            }
            rules.leftovers.extend(listing.leftovers.iter().map(|it| bytes(store.path.join(it))));
        }
        if rules.leftovers.len() > LEFTOVERS_MAX {
            let why = "git has left more than 64 temporary files in it; run `git prune`";
            return Err(io::Error::other(why));
        }
        Ok(rules)
    }
}

fn is_refusal(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem)
}
