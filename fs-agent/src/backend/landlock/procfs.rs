//! What `/proc` says of other processes.

use std::fmt::Arguments;
use std::os::fd::OwnedFd;
use std::str::FromStr;

use bstr::{BString, ByteSlice};
use rustix::buffer::spare_capacity;
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::Pid;

use crate::resolve::Stream;
use crate::sys::process::{read_memory, write_memory};

/// A run can make a longer line of processes, whose end is then taken for an outsider.
const ANCESTORS_MAX: usize = 4096;

#[derive(Debug)]
pub(super) struct Procfs {
    root: OwnedFd,
    /// Whether `process_vm_readv` works. Docker 20.10's profile refuses it, which leaves `mem`.
    copies_directly: bool,
}

/// From a thread's `status`.
#[derive(Debug)]
pub(super) struct Profile {
    pub(super) program: BString,
    /// `None` once it has ended.
    pub(super) umask: Option<Mode>,
    pub(super) process: Pid,
    pub(super) tracer: Option<Pid>,
    /// A bit for each signal that has a handler. The lowest is for signal 1.
    #[cfg(target_arch = "x86_64")]
    pub(super) caught_signals: u64,
    /// Whether it is in a pid namespace below the broker's, and numbers processes differently.
    pub(super) is_renumbered: bool,
}

/// From a thread's `stat`.
#[derive(Debug)]
pub(super) struct Stat {
    pub(super) state: u8,
    pub(super) parent: Option<Pid>,
    pub(super) group: i32,
    /// The device number of its controlling terminal, or 0.
    pub(super) terminal: u64,
    /// How long it has run its own code, in clock ticks.
    pub(super) user_ticks: u64,
}

impl Procfs {
    /// Fails unless `/proc` numbers processes as this one does.
    pub(super) fn open() -> Result<Self> {
        let root = rustix::fs::open("/proc", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let me = rustix::fs::readlinkat(&root, "self", Vec::new())?;
        let is_ours = parse(me.as_bytes()) == Ok(rustix::process::getpid().as_raw_pid());
        let copies_directly =
            read_memory(rustix::process::getpid(), 0, &mut [0]) == Err(Errno::FAULT);
        if is_ours { Ok(Self { root, copies_directly }) } else { Err(Errno::SRCH) }
    }

    /// Copies from a thread's memory, up to the first page that is not mapped.
    pub(super) fn peek(&self, thread: Pid, address: u64, into: &mut [u8]) -> Result<usize> {
        if self.copies_directly {
            return read_memory(thread, address, into);
        }
        let memory = self.memory(thread, OFlags::RDONLY)?;
        rustix::io::pread(memory, into, address).map_err(|_| Errno::FAULT)
    }

    /// Copies to a thread's memory.
    pub(super) fn poke(&self, thread: Pid, address: u64, from: &[u8]) -> Result<usize> {
        if self.copies_directly {
            return write_memory(thread, address, from);
        }
        let memory = self.memory(thread, OFlags::WRONLY)?;
        rustix::io::pwrite(memory, from, address).map_err(|_| Errno::FAULT)
    }

    fn memory(&self, thread: Pid, access: OFlags) -> Result<OwnedFd> {
        rustix::fs::openat(
            &self.root,
            format!("{thread}/mem"),
            access | OFlags::CLOEXEC,
            Mode::empty(),
        )
    }

    /// Holds what a link of this thread stands for.
    pub(super) fn hold(&self, thread: Pid, link: Arguments) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        rustix::fs::openat(&self.root, format!("{thread}/{link}"), flags, Mode::empty())
    }

    /// The text of such a link.
    pub(super) fn link(&self, thread: Pid, link: Arguments) -> Result<Vec<u8>> {
        Ok(rustix::fs::readlinkat(&self.root, format!("{thread}/{link}"), [])?.into_bytes())
    }

    /// Whether a descriptor is open for reading and for writing. An `O_PATH` one is for neither.
    pub(super) fn access(&self, thread: Pid, fd: i32) -> Result<(bool, bool)> {
        let link = format!("{thread}/fd/{fd}");
        let link = rustix::fs::statat(&self.root, link, AtFlags::SYMLINK_NOFOLLOW)?;
        let mode = Mode::from_raw_mode(link.st_mode);
        Ok((mode.contains(Mode::RUSR), mode.contains(Mode::WUSR)))
    }

    /// The standard streams of `launcher`, which its run may open again.
    pub(super) fn streams(&self, launcher: Pid) -> Result<Vec<Stream>> {
        let open = (0..3).filter_map(|fd| Some((fd, self.access(launcher, fd).ok()?)));
        open.map(|(fd, (reads, writes))| {
            Stream::new(self.hold(launcher, format_args!("fd/{fd}"))?, reads, writes)
        })
        .collect()
    }

    pub(super) fn profile(&self, thread: Pid) -> Result<Profile> {
        let status = self.read(thread, format_args!("status"))?;
        let name = field(&status, "Name")?.split_str("\\\\").map(|part| part.replace("\\n", "\n"));
        Ok(Profile {
            program: bstr::join("\\", name).into(),
            umask: field(&status, "Umask").and_then(octal).ok().map(Mode::from_raw_mode),
            process: Pid::from_raw(parse(field(&status, "Tgid")?)?).ok_or(Errno::SRCH)?,
            tracer: Pid::from_raw(parse(field(&status, "TracerPid")?)?),
            #[cfg(target_arch = "x86_64")]
            caught_signals: u64::from_str_radix(&field(&status, "SigCgt")?.to_str_lossy(), 16)
                .map_err(|_| Errno::INVAL)?,
            is_renumbered: field(&status, "NSpid").is_ok_and(|ids| ids.contains(&b'\t')),
        })
    }

    pub(super) fn stat(&self, thread: Pid) -> Result<Stat> {
        // The `stat` one level up adds together the times of all threads.
        let stat = self.read(thread, format_args!("task/{thread}/stat"))?;
        // The name comes first, and may hold anything.
        let (_, rest) = stat.rsplit_once_str(") ").ok_or(Errno::SRCH)?;
        let [state, parent, group, _, terminal, .., user_ticks] =
            rest.split_str(" ").take(12).collect::<Vec<_>>()[..]
        else {
            return Err(Errno::SRCH);
        };
        Ok(Stat {
            state: state.first().copied().unwrap_or_default(),
            parent: Pid::from_raw(parse(parent)?),
            group: parse(group)?,
            terminal: parse::<i32>(terminal)?.cast_unsigned().into(),
            user_ticks: parse(user_ticks)?,
        })
    }

    /// A number from the `fdinfo` of a descriptor, such as a pidfd's `Pid`.
    pub(super) fn descriptor_field(&self, thread: Pid, fd: i32, name: &str) -> Result<String> {
        let info = self.read(thread, format_args!("fdinfo/{fd}")).map_err(|_| Errno::BADF)?;
        Ok(field(&info, name).map_err(|_| Errno::BADF)?.to_str_lossy().into())
    }

    /// This process's number for a user or group of `thread`, whose `map` is `uid_map` or `gid_map`.
    pub(super) fn outer_id(&self, thread: Pid, map: &str, id: u32) -> Result<u32> {
        let namespace = |of: &str| rustix::fs::readlinkat(&self.root, format!("{of}/ns/user"), []);
        if namespace(&thread.to_string()).ok() == namespace("self").ok() {
            return Ok(id);
        }
        let translate = |line: &[u8]| {
            let mut numbers = line.fields().map(|number| parse::<u32>(number).ok());
            let (inner, outer, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
            outer.checked_add(id.checked_sub(inner).filter(|&offset| offset < count)?)
        };
        self.read(thread, format_args!("{map}"))?.lines().find_map(translate).ok_or(Errno::INVAL)
    }

    pub(super) fn descends_from(&self, process: Pid, ancestor: Pid) -> Result<bool> {
        self.has_ancestor(process, |it| it == ancestor)
    }

    pub(super) fn has_ancestor(&self, process: Pid, is_it: impl Fn(Pid) -> bool) -> Result<bool> {
        let mut at = process;
        for _ in 0..ANCESTORS_MAX {
            at = match self.stat(at).map(|stat| stat.parent) {
                Ok(Some(parent)) if is_it(parent) => return Ok(true),
                Ok(Some(parent)) => parent,
                Err(_) if at == process => return Err(Errno::SRCH),
                // A parent has just ended, and its children have a new one.
                Err(Errno::NOENT | Errno::SRCH) => process,
                Ok(None) | Err(_) => break,
            };
        }
        Ok(false)
    }

    pub(super) fn processes(&self) -> Result<impl Iterator<Item = Pid>> {
        Ok(numbers(Dir::read_from(&self.root)?).filter_map(Pid::from_raw))
    }

    pub(super) fn descriptors(&self, thread: Pid) -> Result<Vec<i32>> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::openat(&self.root, format!("{thread}/fd"), flags, Mode::empty())?;
        Ok(numbers(Dir::new(folder)?).collect())
    }

    /// The first `most` bytes, or more, of an entry that may come in pieces.
    pub(super) fn read_start(&self, thread: Pid, entry: &str, most: usize) -> Result<Vec<u8>> {
        let path = format!("{thread}/{entry}");
        let file = rustix::fs::openat(&self.root, path, OFlags::CLOEXEC, Mode::empty())?;
        let mut text = Vec::new();
        loop {
            text.reserve(4096);
            if rustix::io::read(&file, spare_capacity(&mut text))? == 0 || text.len() >= most {
                return Ok(text);
            }
        }
    }

    pub(super) fn read(&self, thread: Pid, entry: Arguments) -> Result<Vec<u8>> {
        let path = format!("{thread}/{entry}");
        let file = rustix::fs::openat(&self.root, path, OFlags::CLOEXEC, Mode::empty())?;
        let mut text = Vec::new();
        // These files are made in one piece, so a short read is the last.
        while text.len() == text.capacity() {
            text.reserve(4096);
            rustix::io::read(&file, spare_capacity(&mut text))?;
        }
        Ok(text)
    }
}

fn numbers(folder: Dir) -> impl Iterator<Item = i32> {
    folder.flatten().filter_map(|entry| parse(entry.file_name().to_bytes()).ok())
}

pub(super) fn field<'a>(text: &'a [u8], name: &str) -> Result<&'a [u8]> {
    let value = |line: &'a [u8]| line.strip_prefix(name.as_bytes())?.strip_prefix(b":\t");
    text.split(|&byte| byte == b'\n').find_map(value).ok_or(Errno::SRCH)
}

pub(super) fn parse<T: FromStr>(digits: &[u8]) -> Result<T> {
    digits.to_str().ok().and_then(|digits| digits.parse().ok()).ok_or(Errno::INVAL)
}

pub(super) fn octal(digits: &[u8]) -> Result<u32> {
    digits.to_str().ok().and_then(|digits| u32::from_str_radix(digits, 8).ok()).ok_or(Errno::INVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_is_not_credited_with_the_time_of_another() {
        let procfs = Procfs::open().unwrap();
        let ticks = || procfs.stat(rustix::thread::gettid()).unwrap().user_ticks;
        while ticks() < 10 {
            (0..100_000).for_each(|turn| _ = std::hint::black_box(turn));
        }
        assert!(std::thread::scope(|scope| scope.spawn(ticks).join().unwrap()) < 10);
    }
}
