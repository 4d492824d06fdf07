//! Remembers what an index, a commit or a whole store was found to hold.
//!
//! A key is a hash over something that a run cannot fake: a commit's id, every object under which
//! was checked against its own, or an index file's inode and change time. An entry also holds a hash
//! of the automaton, which is slow to make, and so is not made for a repository that has no entry.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;
use rustix::fs::Stat;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::sieve::Findings;
use crate::events::Label;
use crate::policy::Automaton;
use crate::sync::lock;

/// Part of every key, so that another version's entries are never read.
const FORMAT: &str = "fs-agent history 2";
/// An entry replaces whichever has its slot, so the cache needs no cleaning.
const SLOTS: u16 = 1024;
const ENTRY_MAX: usize = 32 << 20;
const MEMORY_MAX: usize = 64 << 20;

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
        Ok(self.with_stat(&rustix::fs::fstat(file)?))
    }

    /// The same for a file that has been looked up.
    pub(super) fn with_stat(&self, stat: &Stat) -> Option<Self> {
        let (seconds, nanos) = (stat.st_ctime.cast_unsigned(), stat.st_ctime_nsec);
        let tick = Duration::from_millis(if nanos == 0 { 2000 } else { 20 });
        let settled =
            Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanos) + tick);
        let is_settled = SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now > settled);
        let identity = [stat.st_dev, stat.st_ino, stat.st_size.cast_unsigned(), seconds, nanos];
        is_settled.then(|| self.with(bytemuck::cast_slice(&identity)))
    }

    /// Its first 64 bits.
    pub(super) fn short(self) -> u64 {
        u64::from_le_bytes(bytemuck::pod_read_unaligned(&self.finish().1[..8]))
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

    /// The findings under `key`, if they were made with `automaton`.
    pub(super) fn get(&self, key: Key, automaton: &Automaton) -> Option<Findings> {
        let (made_with, findings): ([u8; 32], _) = self.load(key)?;
        (made_with == fingerprint(automaton)).then_some(findings)
    }

    pub(super) fn put(&self, key: Key, automaton: &Automaton, findings: &Findings) {
        self.store(key, &(fingerprint(automaton), findings));
    }

    pub(super) fn load<T: DeserializeOwned>(&self, key: Key) -> Option<T> {
        let (slot, digest) = key.finish();
        let entry = match &self.0 {
            Medium::Memory(slots) => lock(slots).get(&slot)?.clone(),
            Medium::Folder(folder) => fs::read(folder.join(slot.to_string())).ok()?,
        };
        serde_json::from_slice(entry.strip_prefix(&digest)?).ok()
    }

    /// Failing to remember only makes the next check slower, so it is no error.
    pub(super) fn store(&self, key: Key, value: &impl Serialize) {
        let (slot, digest) = key.finish();
        let mut entry = digest.to_vec();
        if serde_json::to_writer(&mut entry, value).is_err() || entry.len() > ENTRY_MAX {
            return;
        }
        match &self.0 {
            Medium::Memory(slots) => {
                let mut slots = lock(slots);
                if slots.values().chain([&entry]).map(Vec::len).sum::<usize>() > MEMORY_MAX {
                    slots.clear();
                }
                slots.insert(slot, entry);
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
