//! Finds a share that ignores case, as one from macOS or Windows does. Its type does not tell, so a
//! name is looked up in another spelling.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bstr::{BString, ByteSlice};
use rustc_hash::FxHashSet;
use rustix::fs::{AtFlags, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::{Layout, LayoutError, below};

/// Filesystems that tell case apart, or mark each folder that does not.
#[rustfmt::skip]
const EXACT: &[&[u8]] = &[
    b"ext2", b"ext3", b"ext4", b"xfs", b"btrfs", b"f2fs", b"bcachefs", b"tmpfs", b"ramfs", b"overlay",
    b"squashfs", b"erofs", b"proc", b"sysfs", b"devtmpfs", b"devpts", b"mqueue", b"cgroup", b"cgroup2",
    b"bpf", b"nsfs", b"autofs", b"securityfs", b"debugfs", b"tracefs",
];

impl Layout {
    /// Tries each filesystem of the workspace that might ignore case. `root` is the layout's `/`.
    ///
    /// # Errors
    /// If one does, or cannot be tried.
    pub fn check_case(&self, root: Option<BorrowedFd<'_>>) -> Result<(), LayoutError> {
        for mount in self.workspace_mounts().filter(|it| !EXACT.contains(&it.kind.as_bytes())) {
            let is_inner = below(&self.workspace, &mount.point).is_some();
            let folder = if is_inner { &mount.point } else { &self.workspace };
            let (point, kind) = (mount.point.clone(), mount.kind.clone());
            match ignores_case(root, folder) {
                Ok(true) => return Err(LayoutError::CaseInsensitive { point, kind }),
                // A single file is mounted there.
                Ok(false) | Err(Errno::NOTDIR) => {}
                // Not even a look-up works, as in another user's FUSE mount.
                Err(_)
                    if open(root, &[folder.as_bytes(), b"/."].concat(), OFlags::PATH).is_err() => {}
                Err(errno) => return Err(LayoutError::UnknownCase(point, errno.into())),
            }
        }
        Ok(())
    }
}

fn open(root: Option<BorrowedFd<'_>>, path: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
    let resolve = root.map_or(ResolveFlags::empty(), |_| ResolveFlags::IN_ROOT);
    let flags = flags | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(root.unwrap_or(rustix::fs::CWD), path, flags, Mode::empty(), resolve)
}

fn ignores_case(root: Option<BorrowedFd<'_>>, path: &[u8]) -> Result<bool, Errno> {
    let folder = open(root, path, OFlags::RDONLY)?;
    let names = Dir::read_from(&folder)?.map(|entry| Ok(entry?.file_name().to_bytes().into()));
    let names = names.collect::<Result<FxHashSet<BString>, Errno>>()?;
    for name in names.iter().filter(|name| !names.contains(&other_spelling(name))) {
        // A name that has gone since it was listed proves nothing.
        match (exists(&folder, &other_spelling(name))?, exists(&folder, name)?) {
            (_, false) => {}
            (is_found, true) => return Ok(is_found),
        }
    }
    ignores_case_of_new_file(folder.as_fd())
}

/// For a folder in which no name has a letter. Where no file can be made, the run makes none either.
fn ignores_case_of_new_file(folder: BorrowedFd<'_>) -> Result<bool, Errno> {
    let name = format!(".fs-agent-case-{}", std::process::id());
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    match rustix::fs::openat(folder, &name, flags, Mode::RUSR) {
        Err(Errno::ROFS | Errno::ACCESS | Errno::PERM) => return Ok(false),
        made => drop(made?),
    }
    let is_found = exists(folder, &other_spelling(name.as_bytes()));
    rustix::fs::unlinkat(folder, &name, AtFlags::empty())?;
    is_found
}

fn other_spelling(name: &[u8]) -> BString {
    name.iter().map(|byte| if byte.is_ascii_alphabetic() { byte ^ 0x20 } else { *byte }).collect()
}

fn exists(folder: impl AsFd, name: &[u8]) -> Result<bool, Errno> {
    match rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(false),
        found => found.map(|_| true),
    }
}
