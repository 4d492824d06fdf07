//! A regular file that gains whole lines or nothing.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// Appends lines to a file that other processes may append to as well.
#[derive(Debug)]
pub struct LineFile {
    file: File,
    /// The file ends in part of a line, which must not run into the next one.
    needs_newline: bool,
}

impl LineFile {
    /// Takes a regular file that is open for appending.
    pub fn new(file: File) -> Self {
        let last_byte = || {
            let (offset, mut byte) = (file.metadata().ok()?.len().checked_sub(1)?, [0]);
            let readable = File::open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()?;
            readable.read_exact_at(&mut byte, offset).ok().map(|()| byte[0])
        };
        Self { needs_newline: last_byte().is_some_and(|byte| byte != b'\n'), file }
    }

    /// Appends `line`, which ends in a newline.
    ///
    /// # Errors
    /// If the disk is full or fails, or the file would pass this process's size limit.
    pub fn append(&mut self, line: &[u8]) -> io::Result<()> {
        if self.needs_newline {
            self.write(b"\n")?;
            self.needs_newline = false;
        }
        self.write(line)
    }

    /// Waits until the lines are on disk.
    ///
    /// # Errors
    /// If the disk is full or fails.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// One write for each line keeps lines whole when runs share the file.
    fn write(&mut self, line: &[u8]) -> io::Result<()> {
        self.reserve(line.len() as u64)?;
        let written = loop {
            match self.file.write(line) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        if written == line.len() {
            return Ok(());
        }
        self.needs_newline = self.take_back(written as u64).is_none();
        Err(Errno::NOSPC.into())
    }

    /// Fails before a write would stop half-way. Under BPF-LSM the launcher is confined too, and may
    /// not truncate the file afterwards.
    fn reserve(&self, length: u64) -> io::Result<()> {
        let status = self.file.metadata()?;
        let (start, block) = (status.len(), status.blksize().clamp(512, 4096));
        // A write past the limit would also raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| start + length > limit) {
            return Err(Errno::FBIG.into());
        }
        if start + length <= start.next_multiple_of(block) {
            return Ok(());
        }
        match rustix::fs::fallocate(&self.file, FallocateFlags::KEEP_SIZE, start, length) {
            Err(errno @ (Errno::NOSPC | Errno::DQUOT)) => Err(errno.into()),
            // Not every file system can reserve space.
            _ => Ok(()),
        }
    }

    /// Removes the last `length` bytes that were written, unless someone has appended since.
    fn take_back(&mut self, length: u64) -> Option<()> {
        let end = self.file.stream_position().ok()?;
        self.file.metadata().ok().filter(|status| status.len() == end)?;
        self.file.set_len(end.checked_sub(length)?).ok()
    }
}
