//! Decides which closed blobs a run may have after all.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use gix_hash::{ObjectId, oid};
use rustc_hash::{FxHashMap, FxHashSet};

use super::closing::Job;
use super::disk::file_below;
use super::objects::Objects;
use super::reach::is_readable;
use super::records::Origin;
use super::scan::blob_id;
use super::sieve::Paths;
use super::survey::walk_index;
use super::trees::{Entry, Visitor};

/// The bytes of files that may be hashed to show that the run can read them anyway.
const PROOF_MAX: u64 = 1 << 30;

impl Job<'_> {
    /// Whether the run may read the file that `origin` stands for, both in this checkout and in the
    /// one in which it was denied. A run can pass a store off as that of a submodule at any path, so
    /// a submodule's own path is never enough.
    pub(super) fn may_read_origin(&self, Origin { top, path }: &Origin) -> bool {
        let is_elsewhere = !top.starts_with(self.confinement.layout().workspace());
        self.may_read(&self.top.join(path))
            && (self.may_read(&top.join(path)) || is_elsewhere && self.mapping.prepend.is_empty())
    }

    fn may_read(&self, path: &Path) -> bool {
        let (workspace, inside) =
            (self.confinement.layout().workspace(), self.confinement.inside());
        let path = path.strip_prefix(workspace).map(|path| path.as_os_str().as_bytes());
        path.is_ok_and(|path| is_readable(inside, inside.state_of(path)))
    }

    /// The `denied` blobs that the run has anyway: a tracked file that it may read has the very same
    /// contents now.
    pub(super) fn readable_on_disk(
        &self,
        denied: &FxHashMap<ObjectId, Origin>,
    ) -> io::Result<FxHashSet<ObjectId>> {
        struct Proofs<'a>(&'a FxHashMap<ObjectId, Origin>, Paths<'a>, Vec<(ObjectId, Vec<u8>)>);

        impl Visitor for Proofs<'_> {
            fn enters(&mut self, _: &[u8], _: &oid) -> bool {
                false
            }

            fn visit(&mut self, path: &[u8], entry: Entry) -> io::Result<()> {
                if let Entry::Contents(id) = entry
                    && self.0.contains_key(&id)
                    && self.1.is_readable(path) == Some(true)
                {
                    self.2.push((id, path.into()));
                }
                Ok(())
            }
        }

        let mut readable = FxHashSet::default();
        let own = &self.repository.own;
        if !denied.is_empty()
            && let Some(index) = self.disk.file(&own.join("index"))?
            && let Some(top) = self.disk.find(self.top)?
        {
            let mut proofs = Proofs(denied, self.paths(), Vec::new());
            let mut objects = Objects::new(self.disk, &self.repository.stores);
            walk_index(&mut objects, own, &index, self.hash, &mut proofs)?;
            let mut budget = PROOF_MAX;
            for (id, path) in proofs.2 {
                // A run can write the index, so the file is judged by where it really is.
                if let Ok(Some(file)) = file_below(&top, Path::new(OsStr::from_bytes(&path)))
                    && self.may_read(&self.disk.real_path(&file)?)
                    && blob_id(&file, self.hash, &mut budget) == Some(id)
                {
                    readable.insert(id);
                }
            }
        }
        Ok(readable)
    }
}
