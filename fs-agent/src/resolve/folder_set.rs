//! Folders that have passed a test which costs too much to repeat for every path.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use rustc_hash::FxHashSet;

use crate::sync::lock;

/// How long it takes to notice that something outside has changed or replaced a folder.
const LIFETIME: Duration = Duration::from_secs(1);

/// Absolute paths, all of which are forgotten after [`LIFETIME`].
#[derive(Debug)]
pub(super) struct FolderSet(Mutex<(FxHashSet<Box<[u8]>>, Instant)>);

impl Default for FolderSet {
    fn default() -> Self {
        Self(Mutex::new((FxHashSet::default(), Instant::now())))
    }
}

impl FolderSet {
    pub fn clear(&self) {
        *lock(&self.0) = (FxHashSet::default(), Instant::now());
    }

    pub fn contains(&self, folder: &[u8]) -> bool {
        let known = lock(&self.0);
        if known.1.elapsed() < LIFETIME {
            return known.0.contains(folder);
        }
        drop(known);
        self.clear();
        false
    }

    pub fn insert(&self, folder: &[u8]) {
        lock(&self.0).0.insert(folder.into());
    }
}

/// The folder that holds the absolute `path`.
pub(super) fn parent(path: &[u8]) -> Option<&[u8]> {
    path.rfind_byte(b'/').filter(|_| path.len() > 1).map(|at| &path[..at.max(1)])
}
