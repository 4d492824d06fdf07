//! Finds folders that ignore case, in which `.ENV` would open a denied `.env`.

use std::os::fd::AsFd;

use bstr::ByteSlice;
use fs_common::rules::Reason;
use rustix::fs::{IFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Resolver;
use super::folder_set::parent;
use crate::layout::Mount;

/// `FS_CASEFOLD_FL`.
pub(crate) const CASEFOLD: IFlags = IFlags::from_bits_retain(0x4000_0000);
/// The filesystems that set that flag folder by folder.
const CAPABLE: [&[u8]; 5] = [b"ext4", b"f2fs", b"tmpfs", b"bcachefs", b"overlay"];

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
            self.exact_folders.insert(path);
        }
        Ok(())
    }
}
