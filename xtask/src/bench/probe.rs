//! The program that runs inside each sandbox and times its own calls.
//!
//! It prints nanoseconds, which in a counting guest are instructions.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use landlock::{ABI, Access, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus};
use rustix::fs::{Mode, OFlags};

use crate::process::Run;

/// Each call's figure is from its quickest round.
const ROUNDS: usize = 15;

#[derive(clap::Subcommand)]
pub enum Probe {
    /// One open and close of a file, while this many threads do so at once
    Open { file: PathBuf, calls: u32, threads: u32 },
    /// One create, one rename and one unlink in a folder
    Change { folder: PathBuf, calls: u32 },
    /// A command, the quickest of three times
    Time {
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Runs a command under Landlock, with one rule on each folder
    Landlock {
        folders: Vec<PathBuf>,
        #[arg(last = true)]
        command: Vec<OsString>,
    },
}

pub fn run(probe: &Probe) -> Result<()> {
    match probe {
        Probe::Open { file, calls, threads } => println!("{}", open(file, *calls, *threads)?),
        Probe::Change { folder, calls } => {
            let [create, rename, unlink] = change(folder, *calls)?;
            println!("{create} {rename} {unlink}");
        }
        Probe::Time { command } => {
            let once = || nanoseconds(|| from_words(command)?.stdout(Stdio::null()).run());
            println!("{}", once()?.min(once()?).min(once()?));
        }
        Probe::Landlock { folders, command } => {
            let rights = AccessFs::from_all(ABI::V5);
            let ruleset = Ruleset::default().handle_access(rights)?.create()?;
            let status = ruleset.add_rules(landlock::path_beneath_rules(folders, rights))?;
            anyhow::ensure!(status.restrict_self()?.ruleset != RulesetStatus::NotEnforced);
            from_words(command)?.run()?;
        }
    }
    Ok(())
}

fn from_words(words: &[OsString]) -> Result<Command> {
    let mut command = Command::new(words.first().context("no command")?);
    command.args(&words[1..]);
    Ok(command)
}

pub fn nanoseconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_secs_f64() * 1e9)
}

fn c_path(path: PathBuf) -> Result<CString> {
    Ok(CString::new(path.into_os_string().into_vec())?)
}

fn open(file: &Path, calls: u32, threads: u32) -> Result<f64> {
    let file = c_path(file.into())?;
    let opens = || -> Result<()> {
        for _ in 0..calls {
            rustix::fs::open(&*file, OFlags::RDONLY, Mode::empty())?;
        }
        Ok(())
    };
    let round = || match threads {
        1 => opens(),
        _ => thread::scope(|scope| {
            let threads: Vec<_> = (0..threads).map(|_| scope.spawn(opens)).collect();
            threads.into_iter().try_for_each(|it| it.join().ok().context("a thread panicked")?)
        }),
    };
    let mut least = f64::MAX;
    for _ in 0..ROUNDS {
        least = least.min(nanoseconds(round)?);
    }
    Ok(least / f64::from(calls * threads))
}

fn change(folder: &Path, calls: u32) -> Result<[f64; 3]> {
    let mut least = [f64::MAX; 3];
    for round in 0..ROUNDS {
        // No name is used twice, so no event can be folded into an earlier one.
        let name = |stem, call| c_path(folder.join(format!("{stem}{round:02}{call:03}.rs")));
        let names = (0..calls).map(|call| Ok((name("old", call)?, name("new", call)?)));
        let names = names.collect::<Result<Vec<_>>>()?;
        let each = |call: fn(&CString, &CString) -> rustix::io::Result<()>| {
            nanoseconds(|| Ok(names.iter().try_for_each(|(old, new)| call(old, new))?))
        };
        let times = [
            each(|old, _| {
                rustix::fs::open(old, OFlags::CREATE | OFlags::WRONLY, Mode::RWXU).map(drop)
            })?,
            each(|old, new| rustix::fs::rename(old, new))?,
            each(|_, new| rustix::fs::unlink(new))?,
        ];
        least = std::array::from_fn(|index| least[index].min(times[index]));
    }
    Ok(least.map(|time| time / f64::from(calls)))
}
