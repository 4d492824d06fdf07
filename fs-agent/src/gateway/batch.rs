//! Checks many operations.
//!
//! For an allowed open, the disk only has to say that the name exists and is no symlink. One
//! listing says that for a whole folder, so each folder is resolved and read once. Whatever that
//! does not show to be allowed is then put to the resolver by itself.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::mem::MaybeUninit;
use std::num::NonZeroUsize;
use std::thread;
use std::time::Instant;

use bstr::ByteSlice;
use fs_common::rules::Operation;
use rustc_hash::FxBuildHasher;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, RawDir, RenameFlags};
use rustix::io::{Errno, Result};

use super::files::how;
use super::visit::Visit;
use super::{Act, BUDGET, Check, Failed, Gateway, OVER_BUDGET};
use crate::resolve::{ALLOWED, Found, Manner, Proxy};

/// Fewer names than this are looked up faster than their folder is listed.
const NAMES_MIN: usize = 3;
/// A listing is given up after this many entries for each name that is wanted from it.
const ENTRIES_PER_NAME: usize = 16;
/// So many checks are worth a thread.
const SHARE_MIN: usize = 2048;
const THREADS_MAX: usize = 4;

/// A name after its hash, which settles nearly every comparison.
type Key<'a> = (u64, &'a [u8]);
/// The last name of an open, what is done to it, and its place in the batch.
type Wanted<'a> = (Key<'a>, Operation, usize);

impl Gateway<'_> {
    /// The checks that the policy refuses or whose paths are wrong for them, in order. Each is
    /// judged on the disk as it is, which stays unchanged. File modes are not looked at. A check
    /// that is not [complete](Check::is_complete) fails with `EINVAL`, and one that was not reached
    /// within the [`BUDGET`] with `ETIME`.
    pub fn check(&self, checks: &[Check]) -> Vec<Failed> {
        let deadline = Instant::now() + BUDGET;
        let mut allowed = vec![false; checks.len()];
        let threads = match checks.len() / SHARE_MIN {
            0 | 1 => 1,
            most => thread::available_parallelism().map_or(1, NonZeroUsize::get).min(most),
        };
        let share = checks.len().div_ceil(threads.min(THREADS_MAX)).max(1);
        thread::scope(|scope| {
            let mut shares = checks.chunks(share).zip(allowed.chunks_mut(share));
            let own = shares.next();
            for (checks, allowed) in shares {
                // Without the thread its share is only judged more slowly.
                _ = thread::Builder::new()
                    .spawn_scoped(scope, || self.sift(checks, allowed, deadline));
            }
            if let Some((checks, allowed)) = own {
                self.sift(checks, allowed, deadline);
            }
        });
        let visit = Visit::new(self, Manner::Asks);
        let rest = checks.iter().enumerate().filter(|&(index, _)| !allowed[index]);
        let ask = |check| {
            if Instant::now() < deadline {
                self.ask(visit.proxy(), check)
            } else {
                Err(OVER_BUDGET)
            }
        };
        let failed = rest.filter_map(|(index, check)| match ask(check) {
            Ok(()) | Err(ALLOWED) => None,
            Err(errno) => Some(Failed { index, stop: visit.stop(errno) }),
        });
        failed.collect()
    }

    /// Marks the opens that their folders' listings show to be allowed.
    fn sift(&self, checks: &[Check], allowed: &mut [bool], deadline: Instant) {
        let opens = checks.iter().enumerate().filter_map(|(index, check)| {
            let operation = match check.0 {
                Act::Read => Operation::Read,
                Act::Write | Act::Create => Operation::Write,
                _ => return None,
            };
            let path = check.1.0.as_slice();
            let (folder, name) = path.split_at(path.rfind_byte(b'/').map_or(0, |at| at + 1));
            let is_plain = path.len() < fs_common::PATH_MAX && !matches!(name, b"" | b"." | b"..");
            (is_plain && check.2.is_none()).then_some((folder, (key(name), operation, index)))
        });
        let (mut numbers, mut folders) = (HashMap::new(), Vec::<(&[u8], Vec<Wanted>)>::new());
        let mut latest = 0;
        for (folder, wanted) in opens {
            // Most batches come folder by folder, and need no hash for each path.
            if folders.get(latest).is_none_or(|(known, _)| *known != folder) {
                latest = *numbers.entry(folder).or_insert_with(|| {
                    folders.push((folder, Vec::new()));
                    folders.len() - 1
                });
            }
            folders[latest].1.push(wanted);
        }
        let visit = Visit::unrecorded(self);
        let Ok(root) = visit.proxy().find(self.at(b"."), true) else { return };
        let crowded = folders.into_iter().filter(|it| it.1.len() >= NAMES_MIN);
        for (folder, wanted) in crowded.take_while(|_| Instant::now() < deadline) {
            if let Ok(folder) = visit.proxy().find_in(&root, &[folder, b"."].concat()) {
                sift_folder(visit.proxy(), &folder, wanted, allowed);
            }
        }
    }

    fn ask(&self, proxy: Proxy, check: &Check) -> Result<()> {
        if !check.is_complete() {
            return Err(Errno::INVAL);
        }
        let Check(act, path, target) = check;
        let (at, to) = (self.at(&path.0), self.at(&target.as_ref().unwrap_or(path).0));
        let open = |flags| proxy.open(at, how(flags)).map(drop);
        let change = |operation| proxy.change(operation, &proxy.find(at, true)?, || Ok(()));
        match act {
            Act::Read => open(OFlags::RDONLY),
            Act::List => open(OFlags::DIRECTORY),
            Act::Write => open(OFlags::WRONLY),
            Act::Create => open(OFlags::WRONLY | OFlags::CREATE),
            Act::Execute => match proxy.find(at, true)? {
                file if file.status().file_type.is_file() => proxy.judge(Operation::Execute, &file),
                _ => Err(Errno::ACCESS),
            },
            Act::Watch => proxy.judge(Operation::Watch, &proxy.find(at, true)?),
            Act::Mknod => proxy.mknod(at, FileType::RegularFile, Mode::empty(), 0),
            Act::Truncate => proxy.truncate(&proxy.find(at, true)?, 0),
            Act::Utimes => change(Operation::Utimes),
            Act::Chmod => change(Operation::Chmod),
            Act::Chown => change(Operation::Chown),
            Act::Xattr => change(Operation::Xattr),
            Act::Unlink => proxy.remove(at, false),
            Act::Rmdir => proxy.remove(at, true),
            Act::Mkdir => proxy.mkdir(at, Mode::empty()),
            Act::Symlink => proxy.symlink(b".", at),
            Act::Link => proxy.link(&proxy.find(at, false)?, to),
            Act::Rename => proxy.rename(at, to, RenameFlags::empty()),
            Act::RenameNoreplace => proxy.rename(at, to, RenameFlags::NOREPLACE),
            Act::Exchange => proxy.rename(at, to, RenameFlags::EXCHANGE),
        }
    }
}

fn key(name: &[u8]) -> Key<'_> {
    (FxBuildHasher.hash_one(name), name)
}

fn sift_folder(proxy: Proxy, folder: &Found, mut wanted: Vec<Wanted>, allowed: &mut [bool]) {
    let Some(glance) = proxy.glance(folder) else { return };
    wanted.retain(|&((_, name), operation, _)| glance.grants(operation, name));
    if wanted.is_empty() {
        return;
    }
    wanted.sort_unstable_by_key(|&(name, ..)| name);
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(listing) = rustix::fs::openat(folder, c".", flags, Mode::empty()) else { return };
    let mut buffer = [MaybeUninit::uninit(); 8 << 10];
    let (mut listing, mut missing) = (RawDir::new(listing, &mut buffer), wanted.len());
    for _ in 0..wanted.len() * ENTRIES_PER_NAME {
        let Some(Ok(entry)) = listing.next() else { return };
        let found = key(entry.file_name().to_bytes());
        let from = wanted.partition_point(|&(name, ..)| name < found);
        for &(_, operation, index) in wanted[from..].iter().take_while(|it| it.0 == found) {
            let has_one_name = || {
                let status =
                    rustix::fs::statat(folder, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW);
                status.is_ok_and(|status| status.st_nlink == 1)
            };
            allowed[index] = (entry.file_type().is_file()
                && (!operation.is_change() || has_one_name()))
                || (entry.file_type().is_dir() && operation == Operation::Read);
            missing = missing.saturating_sub(1);
        }
        if missing == 0 {
            return;
        }
    }
}
