//! Keeps large automata on disk, so that a launch whose rules have not changed compiles nothing.
//!
//! A file is named by a hash of all that the compiler is given, and of this program's file. It holds
//! the table, the classes, the stride, the root and a checksum, in this machine's byte order.

use std::fs::{self, DirBuilder, File};
use std::hash::{Hash, Hasher};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use fs_common::automaton::State;
use rustc_hash::FxHasher;
use rustix::process::{Resource, getrlimit};
use sha2::{Digest, Sha256};

use super::{Automaton, Roots};
use crate::policy::rulebook::{Bar, Layer, Rulebook};

/// Fewer deny and protect rules than these compile about as fast as a file is read.
pub(crate) const MIN_BARS: usize = 100;
const MAX_FILES: usize = 32;
const MAX_FILE_BYTES: usize = 8 << 20;

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Has this process keep its automata in `folder`, which no run may be able to write.
pub(crate) fn keep_in(folder: PathBuf) {
    _ = FOLDER.set(folder);
}

/// The file for the automaton of these rules, if it is to be kept.
pub(super) fn file_for(rules: &Rulebook<'_>, roots: Option<&Roots<'_>>) -> Option<PathBuf> {
    let folder = FOLDER.get().filter(|_| rules.bars.len() >= MIN_BARS)?;
    let program = fs::metadata("/proc/self/exe").ok()?;
    let mut key = Key(Sha256::new());
    (program.dev(), program.ino(), program.ctime(), program.ctime_nsec()).hash(&mut key);
    key.add(rules);
    if let Some(Roots { folder, withheld, across }) = roots {
        (folder, withheld.0).hash(&mut key);
        key.add(across);
    }
    Some(folder.join(faster_hex::hex_string(&key.0.finalize())))
}

struct Key(Sha256);

impl Key {
    /// Every field is named, so that a new one cannot be left out of the key.
    fn add(&mut self, Rulebook { layers, bars }: &Rulebook<'_>) {
        (layers.len(), bars.len()).hash(self);
        for Layer { withholds, patterns } in layers {
            (withholds.0, patterns).hash(self);
        }
        for Bar { removes, pins_parents, pattern, except } in bars {
            (removes.0, pins_parents, pattern, except).hash(self);
        }
    }
}

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        let digest = self.0.clone().finalize();
        u64::from_ne_bytes(std::array::from_fn(|index| digest[index]))
    }
}

/// The automaton in `path`. `None` if it is missing or damaged.
pub(super) fn load(path: &Path) -> Option<Automaton> {
    let mut file = File::open(path).ok()?;
    let size =
        usize::try_from(file.metadata().ok()?.len()).ok().filter(|&it| it <= MAX_FILE_BYTES)?;
    let mut words = vec![0; size / size_of::<u32>()];
    file.read_exact(bytemuck::cast_slice_mut(&mut words)).ok()?;
    let (body, &sum) = words.split_last_chunk()?;
    let (rest, &[stride, root]) = body.split_last_chunk().filter(|_| checksum(body) == sum)?;
    let (table, &classes) = rest.split_last_chunk::<64>()?;
    words.truncate(table.len());
    Some(Automaton { words, classes: bytemuck::cast(classes), stride, root: State(root) })
}

/// Stores `automaton` at `path`, and removes the oldest files beside it if there are too many.
pub(super) fn store(path: &Path, automaton: &Automaton) -> io::Result<()> {
    let Automaton { words, classes, stride, root } = automaton;
    let mut words =
        [&words[..], &bytemuck::cast::<_, [u32; 64]>(*classes), &[*stride, root.0]].concat();
    words.extend(checksum(&words));
    let bytes: &[u8] = bytemuck::cast_slice(&words);
    // A write past the caller's limit would end the process.
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    if bytes.len() > MAX_FILE_BYTES || bytes.len() as u64 > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let folder = path.with_file_name("");
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    let dated = |entry: fs::DirEntry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()));
    let mut files: Vec<_> = fs::read_dir(folder)?.flatten().filter_map(dated).collect();
    files.sort_unstable();
    for (_, old) in files.iter().rev().skip(MAX_FILES - 1) {
        _ = fs::remove_file(old);
    }
    let draft = path.with_extension(std::process::id().to_string());
    let stored = fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path));
    stored.inspect_err(|_| _ = fs::remove_file(&draft))
}

/// Finds damage, such as a crash leaves. It is no defence against someone who can write the file.
fn checksum(words: &[u32]) -> [u32; 2] {
    let mut hasher = FxHasher::default();
    words.hash(&mut hasher);
    bytemuck::cast(hasher.finish())
}
