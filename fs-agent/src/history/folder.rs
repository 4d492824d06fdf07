//! Changes the files of an object store. Every write of this module's parent goes through here.

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FlockOperation, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::disk::{Disk, about, file_below};
use super::records::{CLOSED, MARK};
use super::repository::Store;
use crate::events::Label;

/// Another launch may be copying a pack of some gigabytes.
const LOCK_TIMEOUT: Duration = Duration::from_mins(1);

/// The `pack` folder of a store, locked against other launches. Git needs no lock: it copes with
/// packs that come and go, as they do in its own `gc`.
pub(super) struct PackFolder {
    folder: File,
    pub(super) path: PathBuf,
}

/// A file that git does not see yet. It is removed unless it is published.
pub(super) struct Draft<'a> {
    folder: &'a PackFolder,
    name: String,
    pub(super) file: File,
}

impl PackFolder {
    pub(super) fn lock(disk: &Disk, store: &Store) -> io::Result<Self> {
        let path = store.path.join("pack");
        if disk.find(&path)?.is_none() {
            make_folders(&store.folder, Path::new("pack"))?;
            sync(&open_folder(&store.folder)?)?;
        }
        let found = file_below(&store.folder, Path::new("pack")).map_err(|error| {
            let is_link = error.raw_os_error() == Some(libc::ELOOP);
            about(&path)(if is_link {
                io::Error::other("it is a link, which is not followed")
            } else {
                error
            })
        })?;
        let this = Self { folder: open_folder(&found.ok_or(Errno::NOENT)?)?, path };
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            match rustix::fs::flock(&this.folder, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => break,
                Err(Errno::WOULDBLOCK) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(Errno::WOULDBLOCK) => {
                    let why = "another process has locked its pack folder for over a minute";
                    return Err(io::Error::new(io::ErrorKind::TimedOut, why));
                }
                // NFS locks no folder. Two launches then do the same work, which loses nothing.
                Err(_) => return Ok(this),
            }
        }
        // A launch that was killed has left these.
        for name in disk.list(&this.path, ".draft")? {
            if name.as_bytes().starts_with(CLOSED.as_bytes()) {
                this.remove(&name)?;
            }
        }
        Ok(this)
    }

    /// A new file with the owner of `like`, which whoever may read `like` may read.
    pub(super) fn draft(&self, like: &Metadata) -> io::Result<Draft<'_>> {
        let name = format!("{CLOSED}{}{MARK}.draft", Label::random());
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        step()?;
        let file = rustix::fs::openat(&self.folder, &name, flags, Mode::RUSR)?.into();
        let draft = Draft { folder: self, name, file };
        imitate(&draft.file, like, 0o444)?;
        Ok(draft)
    }

    /// The file `name`, which was listed a moment ago.
    pub(super) fn open(&self, name: &OsStr) -> io::Result<File> {
        Ok(file_below(&self.folder, name.as_ref())?.ok_or(io::ErrorKind::NotFound)?)
    }

    pub(super) fn remove(&self, name: &OsStr) -> io::Result<()> {
        remove_below(&self.folder, Path::new(name))
    }

    /// Removes the multi-pack index, which must not name a pack that is gone. It only saves time,
    /// and git's maintenance writes it again.
    pub(super) fn remove_multi_pack_index(&self, disk: &Disk) -> io::Result<()> {
        let layers = Path::new("multi-pack-index.d");
        self.remove("multi-pack-index".as_ref())?;
        remove_below(&self.folder, &layers.join("multi-pack-index-chain"))?;
        for folder in [Path::new(""), layers] {
            for name in disk.list(&self.path.join(folder), "")? {
                if name.as_bytes().starts_with(b"multi-pack-index-") {
                    remove_below(&self.folder, &folder.join(name))?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        sync(&self.folder)
    }
}

impl Draft<'_> {
    pub(super) fn sync(&self) -> io::Result<()> {
        sync(&self.file)
    }

    pub(super) fn publish(mut self, name: &str) -> io::Result<()> {
        step()?;
        rustix::fs::renameat(&self.folder.folder, &self.name, &self.folder.folder, name)?;
        self.name.clear();
        Ok(())
    }
}

impl Write for &Draft<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        step()?;
        (&self.file).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if !self.name.is_empty() {
            _ = self.folder.remove(self.name.as_ref());
        }
    }
}

/// Makes the folder at `path` below `top`, and those on the way, each like its parent.
pub(super) fn make_folders(top: &File, path: &Path) -> io::Result<()> {
    let mut parent = top.try_clone()?;
    for name in path {
        let open = || file_below(&parent, name.as_ref());
        if open()?.is_none() {
            step()?;
            match rustix::fs::mkdirat(&parent, name, Mode::RWXU) {
                Err(Errno::EXIST) => {}
                made => made?,
            }
            imitate(&open()?.ok_or(Errno::NOENT)?, &parent.metadata()?, 0o2777)?;
        }
        parent = open()?.ok_or(Errno::NOENT)?;
    }
    Ok(())
}

/// Puts a new file at `path` below `folder`, without waiting for the disk. No link is followed.
pub(super) fn create_below(folder: &File, path: &Path, bytes: &[u8]) -> io::Result<()> {
    remove_below(folder, path)?;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let below = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    let mut file = File::from(rustix::fs::openat2(folder, path, flags, Mode::RUSR, below)?);
    imitate(&file, &folder.metadata()?, 0o444)?;
    file.write_all(bytes)
}

/// Removes the file at `path` below `folder`, if it is there. No link is followed.
pub(super) fn remove_below(folder: &File, path: &Path) -> io::Result<()> {
    let parent = Path::new(".").join(path.parent().unwrap_or(path));
    let Some(parent) = file_below(folder, &parent)? else { return Ok(()) };
    step()?;
    match rustix::fs::unlinkat(parent, path.file_name().unwrap_or_default(), AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        removed => Ok(removed?),
    }
}

fn open_folder(found: &File) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(found, ".", flags, Mode::empty())?.into())
}

/// Gives `file` the owner and the mode `bits` of `like`, whatever the umask and whoever we are.
fn imitate(file: &File, like: &Metadata, bits: u32) -> io::Result<()> {
    // Only root can give a file away, and some filesystems have neither owners nor modes.
    if std::os::unix::fs::fchown(file, Some(like.uid()), Some(like.gid())).is_err() {
        _ = std::os::unix::fs::fchown(file, None, Some(like.gid()));
    }
    match rustix::fs::fchmod(file, Mode::from_raw_mode(like.mode() & bits)) {
        Err(Errno::PERM | Errno::OPNOTSUPP) => Ok(()),
        changed => Ok(changed?),
    }
}

fn sync(file: &File) -> io::Result<()> {
    step()?;
    match rustix::fs::fsync(file) {
        // Some shared folders cannot sync a folder.
        Err(Errno::INVAL) => Ok(()),
        synced => Ok(synced?),
    }
}

/// Comes before each change, so that a test can make that change fail.
#[cfg_attr(not(test), expect(clippy::unnecessary_wraps, reason = "it fails in tests"))]
fn step() -> io::Result<()> {
    #[cfg(test)]
    super::tests::faults::step()?;
    Ok(())
}
