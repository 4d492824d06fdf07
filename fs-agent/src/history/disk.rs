//! Reads files that a run may have written: under one root, never blocking, within a budget.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::text::quoted;

/// The most that one file or object may take in memory.
pub(super) const HELD_MAX: usize = 128 << 20;
/// The bytes that one check may go through: a few seconds, and about two million tracked files.
const BUDGET: u64 = 2 << 30;
/// What each object of a store adds to that, when all of them are read.
const PER_OBJECT: u64 = 256 << 10;
/// What a system call counts as.
pub(super) const CALL: usize = 512;

pub(super) fn malformed(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}

pub(super) fn too_large(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, what)
}

/// Adds the name of the file to an error.
pub(super) fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        let cause = match error.kind() {
            io::ErrorKind::UnexpectedEof => "it is cut short".into(),
            _ => error.to_string(),
        };
        io::Error::new(
            error.kind(),
            format!("{}: {cause}", quoted(path.as_os_str().as_encoded_bytes())),
        )
    }
}

/// The filesystem as the run sees it.
pub(super) struct Disk<'a> {
    root: Option<BorrowedFd<'a>>,
    budget: Cell<u64>,
}

impl<'a> Disk<'a> {
    pub(super) fn new(root: Option<BorrowedFd<'a>>) -> Self {
        Self { root, budget: Cell::new(BUDGET) }
    }

    /// Another view of the same files, with a budget of its own.
    pub(super) fn renewed(&self) -> Self {
        Self::new(self.root)
    }

    /// Raises the budget by what reading `objects` more objects may take.
    pub(super) fn allow_for(&self, objects: usize) {
        self.budget.set(self.budget.get().saturating_add(objects as u64 * PER_OBJECT));
    }

    /// Pays for work. A few small trees that name each other can stand for billions of paths.
    pub(super) fn spend(&self, bytes: usize) -> io::Result<()> {
        let left = self.budget.get().checked_sub(bytes as u64);
        self.budget.set(left.unwrap_or(0));
        left.map(drop).ok_or_else(|| too_large("it takes more than 2 GiB of reading"))
    }

    /// Finds `path` without opening it, which for a device or a FIFO would have effects.
    pub(super) fn find(&self, path: &Path) -> io::Result<Option<File>> {
        self.spend(8 * CALL + path.as_os_str().len())?;
        match self.root {
            Some(root) => open(root, path, OFlags::PATH, ResolveFlags::IN_ROOT),
            None => open(CWD, path, OFlags::PATH, ResolveFlags::empty()),
        }
    }

    /// Opens the regular file at `path`, if anything is there.
    pub(super) fn file(&self, path: &Path) -> io::Result<Option<File>> {
        self.find(path)?.map(|found| File::open(link_to(&regular(found)?))).transpose()
    }

    /// The whole of the regular file at `path`, if anything is there.
    pub(super) fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = self.file(path)? else { return Ok(None) };
        let size = usize::try_from(file.metadata()?.len()).ok().filter(|&size| size <= HELD_MAX);
        let size = size.ok_or_else(|| too_large("a file is larger than 128 MiB"))?;
        self.spend(size)?;
        let mut bytes = Vec::with_capacity(size);
        file.take(size as u64).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// The names in the folder at `path` that end in `suffix`.
    pub(super) fn list(&self, path: &Path, suffix: &str) -> io::Result<Vec<OsString>> {
        let Some(found) = self.find(path)? else { return Ok(Vec::new()) };
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut names = Vec::new();
        let folder = match rustix::fs::openat(found, ".", flags, Mode::empty()) {
            Err(Errno::NOTDIR) => return Ok(names),
            folder => folder?,
        };
        for entry in Dir::new(folder)? {
            self.spend(16 * CALL)?;
            let name = entry?.file_name().to_bytes().to_vec();
            if name.ends_with(suffix.as_bytes()) {
                names.push(std::os::unix::ffi::OsStringExt::from_vec(name));
            }
        }
        Ok(names)
    }

    /// Whether the user could give themselves the right to reach and read `path`, as its owner or
    /// that of a folder on the way. A run could then do the same.
    pub(super) fn is_closed_by_own_mode(&self, path: &Path) -> bool {
        let stats = path.ancestors().filter_map(|path| self.find(path).ok()??.metadata().ok());
        stats.filter(|stat| stat.uid() == rustix::process::geteuid().as_raw()).any(|stat| {
            let needed = if stat.is_dir() { 0o500 } else { 0o400 };
            stat.mode() & needed != needed
        })
    }

    /// The absolute path, free of links, of something that was found.
    pub(super) fn real_path(&self, found: &File) -> io::Result<PathBuf> {
        let path = std::fs::read_link(link_to(found))?;
        let Some(root) = self.root else { return Ok(path) };
        let inside = path.strip_prefix(std::fs::read_link(link_to(&root))?);
        Ok(Path::new("/").join(inside.map_err(|_| malformed("it moved while it was read"))?))
    }
}

/// Opens a file below `folder` in one call. No link is followed, so no device can be reached.
pub(super) fn file_below(folder: &File, path: &Path) -> io::Result<Option<File>> {
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
    open(folder.as_fd(), path, flags, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)
}

/// A file from some offset on. Mapping it instead would let whoever truncates it kill this process.
pub(super) struct Tail<'a>(pub(super) &'a File, pub(super) u64);

impl Read for Tail<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read_at(buffer, self.1)?;
        self.1 += count as u64;
        Ok(count)
    }
}

/// The next `N` bytes.
pub(super) fn take<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// The next number, in the form that index files and reftables share.
pub(super) fn varint(input: &mut impl Read) -> io::Result<usize> {
    let mut value = 0_usize;
    for _ in 0..8 {
        let [byte] = take(input)?;
        value += usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Ok(value);
        }
        value = (value + 1) << 7;
    }
    Err(malformed("a number is too long"))
}

fn open(
    from: BorrowedFd,
    path: &Path,
    flags: OFlags,
    resolve: ResolveFlags,
) -> io::Result<Option<File>> {
    let (flags, resolve) = (flags | OFlags::CLOEXEC, resolve | ResolveFlags::NO_MAGICLINKS);
    let attempts = (0..100).map(|_| rustix::fs::openat2(from, path, flags, Mode::empty(), resolve));
    // Any rename on the host can make the kernel ask for another try at a path with `..`.
    let mut settled = attempts.filter(|result| !matches!(result, Err(Errno::AGAIN | Errno::INTR)));
    let opened = settled.next().unwrap_or(Err::<OwnedFd, _>(Errno::AGAIN)).or_else(|error| {
        // Inside a Landlock run, only `openat` can find what the run may not read.
        let is_plain = error == Errno::NOSYS && resolve == ResolveFlags::NO_MAGICLINKS;
        if is_plain { rustix::fs::openat(from, path, flags, Mode::empty()) } else { Err(error) }
    });
    match opened {
        Ok(fd) => Ok(Some(fd.into())),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

fn regular(found: File) -> io::Result<File> {
    let is_file = found.metadata()?.is_file();
    is_file.then_some(found).ok_or_else(|| malformed("something other than a file stands for one"))
}

fn link_to(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}
