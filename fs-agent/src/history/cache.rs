//! Remembers what an index or a commit was found to hold.
//!
//! A key is a hash over something that a run cannot fake: a commit's id, every object under which
//! was checked against its own, or an index file's inode and change time. An entry also holds a hash
//! of the automaton, which is slow to make, and so is not made for a repository that has no entry.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;
use sha2::{Digest, Sha256};

use super::sieve::Findings;
use crate::events::Label;
use crate::policy::Automaton;
use crate::sync::lock;

/// Part of every key, so that another version's entries are never read.
const FORMAT: &str = "fs-agent history 1";
/// An entry replaces whichever has its slot, so the cache needs no cleaning.
const SLOTS: u16 = 1024;
const ENTRY_MAX: usize = 64 << 10;

/// Where findings are kept between checks.
#[derive(Debug)]
pub struct Cache(Medium);

#[derive(Debug)]
enum Medium {
    Memory(Mutex<FxHashMap<u16, Vec<u8>>>),
    Folder(PathBuf),
}

#[derive(Clone)]
pub(super) struct Key(Sha256);

impl Key {
    pub(super) fn new() -> Self {
        Self(Sha256::new_with_prefix(FORMAT))
    }

    pub(super) fn with(&self, part: &[u8]) -> Self {
        Self(self.0.clone().chain_update(part.len().to_le_bytes()).chain_update(part))
    }

    /// `None` for a file so new that another change could get the same time.
    pub(super) fn with_file(&self, file: &File) -> io::Result<Option<Self>> {
        let stat = file.metadata()?;
        let (seconds, nanos) = (stat.ctime().cast_unsigned(), stat.ctime_nsec().cast_unsigned());
        let tick = Duration::from_millis(if nanos == 0 { 2000 } else { 20 });
        let settled =
            Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanos) + tick);
        let is_settled = SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now > settled);
        let identity = [stat.dev(), stat.ino(), stat.size(), seconds, nanos];
        Ok(is_settled.then(|| self.with(bytemuck::cast_slice(&identity))))
    }

    fn finish(self) -> (u16, [u8; 32]) {
        let digest: [u8; 32] = self.0.finalize().into();
        (u16::from_le_bytes([digest[0], digest[1]]) % SLOTS, digest)
    }
}

impl Cache {
    /// A cache for a process that makes many checks. It holds 64 MiB at the very most.
    pub fn in_memory() -> Self {
        Self(Medium::Memory(Mutex::default()))
    }

    /// A cache in `folder`, which no run may be able to write.
    pub(super) fn in_folder(folder: PathBuf) -> Self {
        Self(Medium::Folder(folder))
    }

    pub(super) fn get(&self, key: Key, automaton: &Automaton) -> Option<Findings> {
        let (slot, digest) = key.finish();
        let entry = match &self.0 {
            Medium::Memory(slots) => lock(slots).get(&slot)?.clone(),
            Medium::Folder(folder) => fs::read(folder.join(slot.to_string())).ok()?,
        };
        serde_json::from_slice(entry.strip_prefix(&digest)?.strip_prefix(&fingerprint(automaton))?)
            .ok()
    }

    /// Failing to remember only makes the next check slower, so it is no error.
    pub(super) fn put(&self, key: Key, automaton: &Automaton, findings: &Findings) {
        let (slot, digest) = key.finish();
        let mut entry = [digest, fingerprint(automaton)].concat();
        if serde_json::to_writer(&mut entry, findings).is_err() || entry.len() > ENTRY_MAX {
            return;
        }
        match &self.0 {
            Medium::Memory(slots) => {
                lock(slots).insert(slot, entry);
            }
            Medium::Folder(folder) => {
                let draft = folder.join(Label::random().as_str());
                let written = DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(folder)
                    .and_then(|()| {
                        File::options().write(true).create_new(true).mode(0o600).open(&draft)
                    })
                    .and_then(|mut file| file.write_all(&entry))
                    .and_then(|()| fs::rename(&draft, folder.join(slot.to_string())));
                if written.is_err() {
                    let _ = fs::remove_file(draft);
                }
            }
        }
    }
}

fn fingerprint(automaton: &Automaton) -> [u8; 32] {
    let table = Key::new().with(bytemuck::cast_slice(automaton.words())).with(automaton.classes());
    table.with(&automaton.root().0.to_le_bytes()).finish().1
}
