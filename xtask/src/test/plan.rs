//! The steps for one place, and running them once we are there.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::table::Place;
use super::tally::{Counts, Tally};
use crate::daemon::Daemon;
use crate::process::command;
use crate::{cargo, vm};

const PLAN: &str = "plan.json";
const TALLY: &str = "tally.json";

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub place: Place,
    pub agent: PathBuf,
    pub package: Option<PathBuf>,
    pub steps: Vec<Step>,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub command: Vec<OsString>,
    pub folder: PathBuf,
    pub wants_daemon: bool,
}

impl Step {
    /// Sets a variable for the step's command.
    pub fn set(&mut self, name: &str, value: &OsStr) {
        self.command.splice(..0, ["env".into(), [name.as_ref(), value].join(OsStr::new("="))]);
    }
}

/// A day for the long runs, and otherwise enough for a slow machine that emulates.
pub fn seconds_per_step() -> u64 {
    if std::env::var_os("FS_AGENT_TEST_LONG").is_some() { 24 * 3600 } else { 1800 }
}

impl Plan {
    /// Has `start` run `xtask run-plan` on `folder` in another setting, and adds what came of it.
    pub fn delegate(
        &self,
        folder: &Path,
        tally: &mut Tally,
        start: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        fs::write(folder.join(PLAN), serde_json::to_vec(self)?)?;
        let ending = start();
        if let Ok(steps) = fs::read(folder.join(TALLY)) {
            tally.append(serde_json::from_slice(&steps)?);
        }
        ending
    }

    /// Runs every step, and calls `record` after each.
    pub fn run(&self, tally: &mut Tally, record: impl Fn(&Tally) -> Result<()>) -> Result<()> {
        let disk = self.place.guest().map(|_| vm::mount_disk()).transpose()?;
        let mut daemon = None;
        for step in &self.steps {
            tally.step(format!("{}: {}", self.place, step.name), || {
                if !step.wants_daemon {
                    daemon = None;
                } else if daemon.is_none() {
                    daemon = Some(Daemon::start(&self.agent)?);
                }
                let limit = seconds_per_step().to_string();
                // `timeout` makes a process group of its own, which Ctrl-C does not reach.
                let mut command = command!("setpriv", "--pdeathsig=TERM", "timeout");
                command.args(["--verbose", "--kill-after=10", &limit]);
                cargo::hide_own_package(&mut command);
                let backend = if self.place.has_bpf() { "bpf" } else { "landlock" };
                command.args(&step.command).current_dir(&step.folder);
                command.env("FS_AGENT_BIN", &self.agent).env("FS_AGENT_TEST_BACKEND", backend);
                command.envs(self.package.iter().map(|deb| ("FS_AGENT_TEST_DEB", deb)));
                if let Some(disk) = disk {
                    command.env("FS_AGENT_TEST_GUEST", "1").env("TMPDIR", disk);
                }
                let counts = count_tests(&mut command)?;
                if daemon.as_mut().is_some_and(Daemon::has_ended) {
                    daemon = None;
                    println!("error: the daemon ended during this step");
                    return Ok(counts.plus(Counts::ONE_FAILED));
                }
                Ok(counts)
            });
            record(tally)?;
        }
        Ok(())
    }
}

/// The other end of [`Plan::delegate`].
pub fn run_delegated(folder: &Path) -> Result<()> {
    let plan: Plan = serde_json::from_slice(&fs::read(folder.join(PLAN))?)?;
    // Written as we go, so that a guest's panic loses only the steps from there on.
    let record = |tally: &Tally| Ok(fs::write(folder.join(TALLY), serde_json::to_vec(tally)?)?);
    plan.run(&mut Tally::default(), record)
}

/// Runs a test program, shows its output, and believes its counts only if its status agrees.
pub fn count_tests(command: &mut Command) -> Result<Counts> {
    // Through `tail`, the output ends with the program even if it leaves a process behind.
    let log = tempfile::NamedTempFile::new()?;
    let mut child = command.stdin(Stdio::null()).stdout(log.reopen()?).spawn()?;
    let pid = format!("--pid={}", child.id());
    let mut follower = command!("tail", "--lines=+1", "--follow", "-s0.1", pid, log.path())
        .stdout(Stdio::piped())
        .spawn()?;
    let output = BufReader::new(follower.stdout.take().context("tail has no output")?);
    let waiter = std::thread::spawn(move || child.wait());

    let mut total = None;
    for line in output.split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        match Counts::parse(&line) {
            Some(counts) => total = Some(counts.plus(total.unwrap_or_default())),
            None if line.is_empty() => {}
            None => println!("{line}"),
        }
    }
    follower.wait()?;
    let status = waiter.join().ok().context("cannot wait for the tests")??;
    let total = total.with_context(|| format!("the tests did not finish ({status})"))?;
    ensure!(status.success() || total.failed > 0, "the tests passed, yet ended with {status}");
    Ok(total)
}
