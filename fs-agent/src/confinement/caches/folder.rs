//! Writes into a folder that a run controls. No link that the run has left there is followed, and
//! a file of its making is at most compared.

use std::ffi::{OsStr, OsString};
use std::fs::{DirBuilder, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

const OPEN: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub(in crate::confinement) struct Folder(OwnedFd);

impl Folder {
    /// Opens or makes the folder at `path`, which must belong to this user.
    pub fn own(path: &Path) -> io::Result<Self> {
        let open = || fs::open(path, OPEN, Mode::empty());
        let folder = open().or_else(|_| {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            io::Result::Ok(open()?)
        })?;
        if fs::fstat(&folder)?.st_uid != rustix::process::geteuid().as_raw() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        Ok(Self(folder))
    }

    /// Opens or makes the folder `name`.
    pub fn enter(&self, name: impl AsRef<OsStr>) -> io::Result<Self> {
        match fs::mkdirat(&self.0, name.as_ref(), Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {
                Ok(Self(fs::openat(&self.0, name.as_ref(), OPEN, Mode::empty())?))
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// The status of `name` itself.
    pub fn status(&self, name: &OsStr) -> Option<Stat> {
        fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW).ok()
    }

    pub fn target(&self, name: &OsStr) -> Option<OsString> {
        Some(OsString::from_vec(fs::readlinkat(&self.0, name, Vec::new()).ok()?.into_bytes()))
    }

    /// Puts a file at `name` in one step, since another run may be reading it.
    pub fn write(&self, name: &OsStr, mut content: impl Read) -> io::Result<()> {
        self.replace(name, |draft| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(fs::openat(&self.0, draft, flags, Mode::RUSR | Mode::WUSR)?);
            // A write past the caller's size limit would end the launcher with SIGXFSZ.
            let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
            io::copy(&mut content.by_ref().take(limit), &mut file)?;
            if content.read(&mut [0])? == 0 { Ok(()) } else { Err(Errno::FBIG.into()) }
        })
    }

    /// As [`Self::write`]. If that fails, a file that has this content already will do.
    pub fn ensure(&self, name: &OsStr, content: &[u8]) -> io::Result<()> {
        let present = || {
            self.status(name).filter(|it| FileType::from_raw_mode(it.st_mode).is_file())?;
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let file = File::from(fs::openat(&self.0, name, flags, Mode::empty()).ok()?);
            let mut bytes = Vec::new();
            file.take(content.len() as u64 + 1).read_to_end(&mut bytes).ok().map(|_| bytes)
        };
        match self.write(name, content) {
            Err(_) if present().is_some_and(|bytes| bytes == content) => Ok(()),
            result => result,
        }
    }

    pub fn link(&self, name: &OsStr, target: &OsStr) -> io::Result<()> {
        match fs::symlinkat(target, &self.0, name) {
            Err(Errno::EXIST) => {
                self.replace(name, |draft| Ok(fs::symlinkat(target, &self.0, draft)?))
            }
            result => Ok(result?),
        }
    }

    pub fn remove(&self, name: &OsStr) {
        _ = fs::unlinkat(&self.0, name, AtFlags::empty());
    }

    /// Removes the links that lead nowhere.
    pub fn prune(&self) -> io::Result<()> {
        for entry in fs::Dir::read_from(&self.0)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if fs::statat(&self.0, name, AtFlags::empty()).err() == Some(Errno::NOENT) {
                self.remove(name);
            }
        }
        Ok(())
    }

    fn replace(&self, name: &OsStr, make: impl FnOnce(&OsStr) -> io::Result<()>) -> io::Result<()> {
        let draft = OsString::from(format!(".draft-{}", std::process::id()));
        let result = make(&draft).and_then(|()| Ok(fs::renameat(&self.0, &draft, &self.0, name)?));
        result.inspect_err(|_| self.remove(&draft))
    }
}
