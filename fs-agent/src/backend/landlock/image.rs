//! Judges what an exec has really loaded.
//!
//! The kernel reads the path again after the broker has judged it, so it may load another file. A
//! program and its loader can be named afterwards, by their mappings. A script cannot: all that is
//! left of it is its `#!` line, at the start of the arguments. So those must begin as predicted.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use bstr::ByteSlice;
use fs_common::rules::{Operation, Reason};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::call::{Arg, Call};
use super::wall;
use crate::resolve::Found;

/// How much of a file the kernel searches for a `#!` line.
const LINE_MAX: usize = 256;
/// The kernel follows fewer interpreters than this.
const SCRIPTS_MAX: usize = 6;
/// The `#!` lines of all of them fit in this many words, and in this many bytes.
const WORDS_MAX: usize = 2 * SCRIPTS_MAX;
const BYTES_MAX: usize = SCRIPTS_MAX * LINE_MAX;
/// Where the kernel lists the interpreters of further formats.
const FORMATS: &str = "/proc/sys/fs/binfmt_misc";
/// An ELF header's `e_machine` for this processor.
const MACHINE: u16 = if cfg!(target_arch = "x86_64") { libc::EM_X86_64 } else { libc::EM_AARCH64 };

/// How the arguments of a new program will begin, if the files that were judged are loaded.
#[derive(Debug)]
pub(super) struct Prediction {
    /// Each word with its NUL.
    start: Vec<u8>,
    /// Whether no word follows.
    is_whole: bool,
    last: LastFile,
}

/// The file that is not a script.
#[derive(Debug)]
struct LastFile {
    /// The path by which the kernel opens it.
    path: Vec<u8>,
    /// Whether it is something other than a program for this processor.
    is_foreign: bool,
}

impl Prediction {
    /// For running `program`, which the kernel calls `path`, with the list at `arguments`.
    pub(super) fn new(call: &Call, program: &Found, path: &[u8], arguments: Arg) -> Result<Self> {
        let mut words = Vec::new();
        while !arguments.is_null() && words.len() < WORDS_MAX {
            let word = Arg::field(&call.read(arguments.plus(8 * words.len()), 8)?, 0);
            if word.is_null() {
                break;
            }
            words.push(match call.text(word) {
                Err(Errno::NAMETOOLONG) => call.read(word, BYTES_MAX)?,
                text => text?,
            });
        }
        let is_whole = words.len() < WORDS_MAX;
        if words.is_empty() {
            words.push(Vec::new());
        }
        let last = add_interpreters(call, program, path, &mut words)?;
        Ok(Self { start: joined(&words), is_whole, last })
    }

    fn matches(&self, found: &[u8]) -> bool {
        let [start, found] = [&self.start, found].map(|it| &it[..it.len().min(BYTES_MAX)]);
        if self.is_whole { found == start } else { found.starts_with(start) }
    }

    /// Whether the judged file was handed to an interpreter that is registered with the kernel.
    fn matches_format(&self, call: &Call, found: &[u8]) -> bool {
        if !Path::new(FORMATS).join("status").exists() {
            // A container has the host's interpreters, but not the list of them.
            return self.last.is_foreign && found.split_str("\0").nth(1) == Some(&self.last.path);
        }
        let matches = |entry: Vec<u8>| {
            let path = entry.lines().find_map(|line| line.strip_prefix(b"interpreter "))?;
            let mut words = vec![path.to_vec(), self.last.path.clone()];
            add_interpreters(call, &find(call, path).ok()?, path, &mut words).ok()?;
            found.starts_with(&joined(&words)).then_some(())
        };
        let entries = std::fs::read_dir(FORMATS).into_iter().flatten().flatten();
        entries.filter_map(|entry| std::fs::read(entry.path()).ok()).find_map(matches).is_some()
    }
}

fn joined(words: &[Vec<u8>]) -> Vec<u8> {
    words.iter().flat_map(|word| word.iter().copied().chain([0])).collect()
}

fn find<'a>(call: &'a Call, path: &[u8]) -> Result<Found<'a>> {
    call.proxy().find(call.path_from(Arg::new(libc::AT_FDCWD), path.into())?.location(), true)
}

/// Changes `words` as the kernel does for each script on the way.
fn add_interpreters(
    call: &Call,
    program: &Found,
    path: &[u8],
    words: &mut Vec<Vec<u8>>,
) -> Result<LastFile> {
    let (mut path, mut interpreter) = (path.to_vec(), None);
    for _ in 0..SCRIPTS_MAX {
        let file = interpreter.as_ref().unwrap_or(program);
        if !file.status().file_type.is_file() {
            break;
        }
        // The kernel would hide the new program from the broker.
        let contents = call.broker.resolver.reopen(file, OFlags::NONBLOCK).map_err(|error| {
            let refuse = || call.proxy().refuse(Operation::Execute, Reason::Unreadable);
            if error == Errno::ACCESS { refuse() } else { error }
        })?;
        let mut start = [0; LINE_MAX];
        rustix::io::pread(contents.as_fd(), &mut start, 0)?;
        let Some((name, argument)) = script_line(&start) else {
            let is_native = start.starts_with(b"\x7fELF") && start[18..20] == MACHINE.to_ne_bytes();
            return Ok(LastFile { path, is_foreign: !is_native });
        };
        let script = std::mem::replace(&mut path, name.to_vec());
        words.splice(
            ..1,
            [Some(name), argument].into_iter().flatten().map(Vec::from).chain([script]),
        );
        interpreter = Some(find(call, name)?);
    }
    Ok(LastFile { path, is_foreign: false })
}

/// The interpreter and its argument, exactly as the kernel's `load_script` finds them.
fn script_line(start: &[u8; LINE_MAX]) -> Option<(&[u8], Option<&[u8]>)> {
    fn without_blanks(text: &[u8]) -> &[u8] {
        &text[text.find_not_byteset(" \t").unwrap_or(text.len())..]
    }
    let end = start.find_byteset("\n\0").filter(|&end| start[end] == b'\n');
    let line = start[..end.unwrap_or(LINE_MAX - 1)].strip_prefix(b"#!")?;
    let line = without_blanks(&line[..=line.rfind_not_byteset(" \t")?]);
    let (name, rest) = line.split_at(line.find_byteset(" \t\0").unwrap_or(line.len()));
    let has_argument = rest.first().is_some_and(|&first| first != 0);
    let argument = without_blanks(rest).split(|&byte| byte == 0).next().filter(|_| has_argument);
    (!name.is_empty()).then_some((name, argument))
}

/// Judges the program that the thread of `call` has just become, and reports a refusal.
pub(super) fn judge(call: &Call, prediction: &Prediction) -> Result<()> {
    let (procfs, thread) = (&call.broker.procfs, call.thread);
    let refuse = |reason| call.proxy().refuse(Operation::Execute, reason);
    let unreadable = |error| match error {
        // It has been killed.
        Errno::NOENT | Errno::SRCH => error,
        _ => refuse(Reason::Unreadable),
    };
    for file in loaded_files(call).map_err(unreadable)? {
        call.proxy().judge(Operation::Execute, &call.broker.resolver.adopt(file)?)?;
    }
    let found = procfs.read_start(thread, "cmdline", BYTES_MAX).map_err(unreadable)?;
    if prediction.matches(&found) || prediction.matches_format(call, &found) {
        Ok(())
    } else {
        Err(refuse(Reason::Unstable))
    }
}

/// The program, its loader, and any file that the kernel has opened for an interpreter.
fn loaded_files(call: &Call) -> Result<Vec<OwnedFd>> {
    let (procfs, thread) = (&call.broker.procfs, call.thread);
    let mut files = vec![procfs.hold(thread, format_args!("exe"))?];
    let program = procfs.link(thread, format_args!("exe"))?;
    let maps = procfs.read_start(thread, "maps", usize::MAX)?;
    let mut previous = &b""[..];
    for line in maps.lines() {
        // After the range, the access and the offset come the device, the inode and the path.
        let [range, _, _, file] = line.splitn_str(4, " ").collect::<Vec<_>>()[..] else { continue };
        if !file.contains(&b'/') || std::mem::replace(&mut previous, file) == file {
            continue;
        }
        // `maps` does not spell every path exactly. The link does, but cannot be followed.
        let (from, to) = range.split_once_str("-").ok_or(Errno::INVAL)?;
        let [from, to] = [from, to].map(|it| u64::from_str_radix(&it.to_str_lossy(), 16));
        let (Ok(from), Ok(to)) = (from, to) else { return Err(Errno::INVAL) };
        match procfs.link(thread, format_args!("map_files/{from:x}-{to:x}"))? {
            path if path == program => {}
            path if path.ends_with(b" (deleted)") => return Err(Errno::STALE),
            path => files.push(wall::hold(&path).map_err(|_| Errno::STALE)?),
        }
    }
    if let Some(fd) = auxiliary_value(call, libc::AT_EXECFD)? {
        files.push(call.hold(fd)?);
    }
    Ok(files)
}

fn auxiliary_value(call: &Call, key: u64) -> Result<Option<Arg>> {
    let vector = call.broker.procfs.read(call.thread, format_args!("auxv"))?;
    Ok(vector.chunks(16).find(|pair| Arg::field(pair, 0).0 == key).map(|pair| Arg::field(pair, 1)))
}

/// The random bytes that the kernel gives each new program. They change when an exec succeeds.
pub(super) fn random_bytes(call: &Call) -> Result<Vec<u8>> {
    call.read(auxiliary_value(call, libc::AT_RANDOM)?.ok_or(Errno::AGAIN)?, 16)
}
