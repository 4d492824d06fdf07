//! Finds folders that ignore case, in which `.ENV` would open a denied `.env`.

use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bstr::ByteSlice;
use fs_common::rules::Reason;
use rustc_hash::FxHashSet;
use rustix::fs::{IFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Resolver;
use crate::layout::Mount;

/// `FS_CASEFOLD_FL`.
pub(crate) const CASEFOLD: IFlags = IFlags::from_bits_retain(0x4000_0000);
/// The filesystems that set that flag folder by folder.
const CAPABLE: [&[u8]; 5] = [b"ext4", b"f2fs", b"tmpfs", b"bcachefs", b"overlay"];
/// How long it takes to notice that something outside has replaced a folder.
const LIFETIME: Duration = Duration::from_secs(1);

/// Folders that tell case apart, as do all above them in their mount. Only an ioctl on the opened
/// folder can say, which costs too much to repeat for every step of every path.
#[derive(Debug)]
pub(super) struct Cache(Mutex<(FxHashSet<Box<[u8]>>, Instant)>);

impl Default for Cache {
    fn default() -> Self {
        Self(Mutex::new((FxHashSet::default(), Instant::now())))
    }
}

impl Cache {
    pub(super) fn clear(&self) {
        *self.lock() = (FxHashSet::default(), Instant::now());
    }

    fn contains(&self, folder: &[u8]) -> bool {
        let known = self.lock();
        if known.1.elapsed() < LIFETIME {
            return known.0.contains(folder);
        }
        drop(known);
        self.clear();
        false
    }

    fn lock(&self) -> MutexGuard<'_, (FxHashSet<Box<[u8]>>, Instant)> {
        crate::sync::lock(&self.0)
    }
}

impl Resolver {
    /// Checks that `folder` and those above it in `mount` tell case apart.
    pub(super) fn check_case(&self, mount: &Mount, folder: &[u8]) -> Result<(), Reason> {
        if !CAPABLE.contains(&mount.kind.as_bytes()) {
            return Ok(());
        }
        let unknown: Vec<&[u8]> = std::iter::successors(Some(folder), |&path| parent(path))
            .take_while(|path| path.len() >= mount.point.len())
            .take_while(|path| !self.exact_folders.contains(path))
            .collect();
        for &path in unknown.iter().rev() {
            let (flags, exactly) = (OFlags::DIRECTORY | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
            let exactly = exactly | ResolveFlags::IN_ROOT;
            let opened = rustix::fs::openat2(&self.root, path, flags, Mode::empty(), exactly);
            match opened.and_then(|folder| rustix::fs::ioctl_getflags(folder.as_fd())) {
                Ok(flags) if flags.contains(CASEFOLD) => return Err(Reason::CaseInsensitive),
                Ok(_) | Err(Errno::NOTTY | Errno::OPNOTSUPP | Errno::ACCESS) => {}
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) => break,
                Err(_) => return Err(Reason::Unreadable),
            }
            self.exact_folders.lock().0.insert(path.into());
        }
        Ok(())
    }
}

/// The folder that holds the absolute `path`.
pub(super) fn parent(path: &[u8]) -> Option<&[u8]> {
    path.rfind_byte(b'/').filter(|_| path.len() > 1).map(|at| &path[..at.max(1)])
}
