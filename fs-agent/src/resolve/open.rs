//! Opening and running files.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bstr::ByteSlice;
use fs_common::PATH_MAX;
use fs_common::rules::Operation;
use rustix::fs::{Access, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::change::check_vacant;
use super::walk::{Entry, Lead, Spot, Walk};
use super::{Found, HOLD, Location, Manner, Proxy, is_protected, number};

/// The kernel gives up on a script whose interpreters go deeper than this.
const INTERPRETERS_MAX: usize = 6;
/// How often a name may appear and vanish under one `O_CREAT`.
const RETRIES_MAX: usize = 1000;
const CONTROLLING_TERMINAL: (u32, u32) = (5, 0);
const PSEUDO_TERMINALS: u32 = 136;

/// The arguments of `openat2`.
#[derive(Clone, Copy, Debug)]
pub struct How {
    /// Any but `O_PATH`, for which there is [`Proxy::find_as`].
    pub flags: OFlags,
    /// The mode of a new file.
    pub mode: Mode,
    /// Limits on resolving the path.
    pub resolve: ResolveFlags,
}

impl<'a> Proxy<'a> {
    /// Opens or creates a file. The descriptor is always close-on-exec.
    pub fn open(self, at: Location, how: How) -> Result<OwnedFd> {
        if how.flags.contains(OFlags::CREATE) {
            return self.open_or_create(at, how);
        }
        let file = self.find_as(at, how)?;
        if how.flags.contains(OFlags::TMPFILE) {
            return self.create_nameless(&file, how);
        }
        self.open_found(&file, how.flags)
    }

    /// The file that opening with `how` would reach, not yet judged.
    pub fn find_as(self, at: Location, how: How) -> Result<Found<'a>> {
        let mut walk = Walk::new(self, at, how.resolve)?;
        let file = walk.file(walk.start()?, at.path, !how.flags.contains(OFlags::NOFOLLOW))?;
        if how.flags.contains(OFlags::DIRECTORY) && !file.status.file_type.is_dir() {
            return Err(Errno::NOTDIR);
        }
        Ok(file)
    }

    /// Opens a file that has been found.
    pub fn open_found(self, file: &Found, flags: OFlags) -> Result<OwnedFd> {
        let access = flags & OFlags::ACCMODE;
        let (reads, writes) = (access != OFlags::WRONLY, !access.is_empty());
        let writes = writes || flags.contains(OFlags::TRUNC);
        let operations: &[Operation] = match file.status.file_type {
            FileType::Symlink => return Err(Errno::LOOP),
            FileType::Directory if writes || flags.contains(OFlags::CREATE) => {
                return Err(Errno::ISDIR);
            }
            FileType::Directory => &[Operation::List],
            _ if reads && writes => &[Operation::Write, Operation::Read],
            _ if writes => &[Operation::Write],
            _ => &[Operation::Read],
        };
        if let Some(inside) = file.in_procfs() {
            self.guard_process(file, &inside, !writes)?;
        }
        let mut needed = Access::empty();
        needed.set(Access::READ_OK, reads);
        needed.set(Access::WRITE_OK, writes);
        let ruling =
            self.hear_open(operations, file).enforce(|| self.check_access(file, needed))?;
        ruling.carry_out(|| {
            let is_plain = file.status.file_type.is_file() || file.status.file_type.is_dir();
            if !is_plain && self.caller.manner() == Manner::OpensFiles {
                return Err(Errno::NXIO);
            }
            self.caller.will_open(file);
            let is_named_fifo = file.status.file_type.is_fifo() && file.name.path().is_some();
            let waits = is_named_fifo && !flags.intersects(OFlags::NONBLOCK | OFlags::RDWR);
            if waits && self.caller.takes_over_fifo() {
                return rustix::io::fcntl_dupfd_cloexec(file, 0);
            }
            let terminal = self.terminal_behind(file)?;
            self.resolver.reopen(terminal.as_ref().map_or(file.as_fd(), AsFd::as_fd), flags)
        })
    }

    /// Judges running `program` and the interpreters that the kernel would open for it. A relative
    /// interpreter starts from the folder that `here` gives.
    pub fn judge_execute(
        self,
        program: Found<'a>,
        here: &dyn Fn() -> Result<OwnedFd>,
    ) -> Result<()> {
        let mut file = program;
        for _ in 0..INTERPRETERS_MAX {
            match file.status.file_type {
                FileType::RegularFile => {}
                FileType::Symlink => return Err(Errno::LOOP),
                _ => return Err(Errno::ACCESS),
            }
            self.check_access(&file, Access::EXEC_OK)?;
            self.judge(Operation::Execute, &file)?;
            // If it cannot be read, nothing that it becomes can be served either.
            let Ok(contents) = self.resolver.reopen(&file, OFlags::NONBLOCK) else { break };
            let Some(path) = interpreter(contents.as_fd()) else { break };
            let folder = if path.starts_with(b"/") { None } else { Some(here()?) };
            let folder = folder.as_ref().map(AsFd::as_fd);
            file = self.find(Location { folder, path: &path }, true)?;
        }
        Ok(())
    }

    /// Fails as the file's mode, its flags or its mount would make the call fail.
    pub fn check_access(self, file: &Found, needed: Access) -> Result<()> {
        if self.only_asks() {
            return Ok(());
        }
        rustix::fs::accessat(&self.resolver.descriptors, number(file), needed, AtFlags::EACCESS)
    }

    fn open_or_create(self, at: Location, how: How) -> Result<OwnedFd> {
        let exclusive = how.flags.contains(OFlags::EXCL);
        let mut walk = Walk::new(self, at, how.resolve)?;
        let mut entry = walk.entry(walk.start()?, at.path)?;
        for _ in 0..RETRIES_MAX {
            if entry.is_ordinary() && entry.has_slash() {
                return Err(Errno::ISDIR);
            }
            let file = match walk.occupant(&entry) {
                Err(Errno::NOENT) => match self.create(&entry, how) {
                    Err(Errno::EXIST) if !exclusive => continue,
                    created => return created,
                },
                Ok(_) if exclusive => return Err(Errno::EXIST),
                other => other?,
            };
            if !file.status.file_type.is_symlink() || how.flags.contains(OFlags::NOFOLLOW) {
                check_not_planted(&entry.folder, &file)?;
                return self.open_found(&file, how.flags);
            }
            entry = match walk.follow(&entry.folder, entry.bare(), true)? {
                Lead::Text(text) => walk.entry(walk.origin(entry.folder, &text)?, &text)?,
                Lead::File(file) => {
                    return self.open_found(&walk.settle(Spot::Held(file, None))?, how.flags);
                }
            };
        }
        Err(Errno::AGAIN)
    }

    fn create(self, entry: &Entry, how: How) -> Result<OwnedFd> {
        // With `O_EXCL`, whatever has taken the name since the look-up is not opened unjudged.
        let flags = how.flags | OFlags::EXCL | OFlags::CLOEXEC;
        let create = || rustix::fs::openat(&entry.folder, entry.bare(), flags, how.mode);
        let ruling = self.hear(Operation::Create, &entry.folder.child(entry.bare()));
        let ruling = ruling.enforce(|| check_vacant(entry, false))?;
        if !ruling.needs_origin {
            return ruling.carry_out(|| self.with_umask(create));
        }
        ruling.carry_out(|| {
            self.making(|| self.with_umask(create).inspect(|file| self.remember(file)))
        })
    }

    /// Nobody can see the file until it is handed over, so it can be judged by its own number.
    fn create_nameless(self, folder: &Found, how: How) -> Result<OwnedFd> {
        let flags = how.flags | OFlags::CLOEXEC;
        let file = self.with_umask(|| rustix::fs::openat(folder, ".", flags, how.mode))?;
        let name = format!("#{}", rustix::fs::fstat(&file)?.st_ino);
        let ruling = self.hear(Operation::Write, &folder.child(name.as_bytes()));
        ruling.enforce(|| Ok(()))?.carry_out(|| Ok(file))
    }

    /// For `/dev/tty`, the caller's terminal where this process has another.
    fn terminal_behind(self, file: &Found) -> Result<Option<OwnedFd>> {
        if character_device(file) != Some(CONTROLLING_TERMINAL) {
            return Ok(None);
        }
        let terminal = self.caller.terminal()?;
        match terminal.map(numbers) {
            None => Ok(None),
            Some((PSEUDO_TERMINALS, index)) => {
                let path = format!("dev/pts/{index}");
                let held = rustix::fs::openat(&self.resolver.root, path, HOLD, Mode::empty())?;
                // Had it been closed meanwhile, the number could be somebody else's.
                if self.caller.terminal()? == terminal { Ok(Some(held)) } else { Err(Errno::NXIO) }
            }
            Some(_) => Err(Errno::NXIO),
        }
    }
}

fn numbers(device: u64) -> (u32, u32) {
    (rustix::fs::major(device), rustix::fs::minor(device))
}

/// The number of a pseudo-terminal, if `file` is one.
pub(super) fn terminal_index(file: &Found) -> Option<u32> {
    character_device(file).filter(|&(major, _)| major == PSEUDO_TERMINALS).map(|(_, index)| index)
}

fn character_device(file: &Found) -> Option<(u32, u32)> {
    file.status.file_type.is_char_device().then(|| numbers(file.status.stands_for))
}

/// The kernel's defence against another user's file in a shared folder, which a reopen would miss.
fn check_not_planted(folder: &Found, file: &Found) -> Result<()> {
    let (folder, file) = (&folder.status, &file.status);
    if !folder.mode.contains(Mode::SVTX)
        || [rustix::process::geteuid().as_raw(), folder.owner].contains(&file.owner)
    {
        return Ok(());
    }
    let is_guarded = |level| match file.file_type {
        FileType::RegularFile => is_protected("regular", level),
        FileType::Fifo => is_protected("fifos", level),
        FileType::Directory => false,
        _ => level == 1,
    };
    let planted = (folder.mode.contains(Mode::WOTH) && is_guarded(1))
        || (folder.mode.contains(Mode::WGRP) && is_guarded(2));
    if planted { Err(Errno::ACCESS) } else { Ok(()) }
}

/// The path after a script's `#!`, or the loader of a 64-bit ELF program.
fn interpreter(program: BorrowedFd) -> Option<Vec<u8>> {
    const HEADER: usize = 56;
    let read = |offset: u64, size: usize| {
        let mut bytes = vec![0; size];
        let read = rustix::io::pread(program, &mut bytes[..], offset).ok()?;
        bytes.truncate(read);
        Some(bytes)
    };
    let word = |bytes: &[u8], at: usize| Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let start = read(0, 256)?;
    let text = if let Some(line) = start.strip_prefix(b"#!") {
        let line = &line[line.find_not_byteset(" \t")?..];
        line[..line.find_byteset(" \t\n").unwrap_or(line.len())].to_vec()
    } else if start.starts_with(b"\x7fELF\x02") {
        let count = u16::from_ne_bytes(*start.get(56..)?.first_chunk()?);
        let headers = read(word(&start, 32)?, usize::from(count) * HEADER)?;
        let kind = libc::PT_INTERP.to_ne_bytes();
        let header = headers.chunks_exact(HEADER).find(|header| header.starts_with(&kind))?;
        read(word(header, 8)?, usize::try_from(word(header, 32)?).ok()?.min(PATH_MAX))?
    } else {
        return None;
    };
    text.split(|&byte| byte == 0).next().filter(|path| !path.is_empty()).map(Vec::from)
}
