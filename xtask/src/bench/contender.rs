//! A sandbox to measure, as the words that go before a command.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::policies::Size;
use super::{Kit, tree};
use crate::process::{self, Run, command};

#[derive(Clone)]
pub struct Contender {
    pub name: String,
    prefix: Vec<OsString>,
    workspace: PathBuf,
}

impl Contender {
    pub fn new(name: &str, prefix: &Command, workspace: &Path) -> Self {
        let prefix = process::words(prefix).map(OsString::from).collect();
        Self { name: name.into(), prefix, workspace: workspace.into() }
    }

    pub fn unconfined(workspace: &Path) -> Self {
        Self { name: "no sandbox".into(), prefix: Vec::new(), workspace: workspace.into() }
    }

    pub fn agent(kit: &Kit, backend: &str, size: Size, workspace: &Path) -> Result<Self> {
        let prefix =
            command!(kit.agent(), "run", "--backend", backend, "--policy", kit.policy(size), "--");
        Self::new(&format!("fs-agent, {}", size.label()), &prefix, workspace).proven()
    }

    /// Checks that the sandbox is in force, since one that is not would win every race.
    pub fn proven(self) -> Result<Self> {
        self.wrap(&command!("cat", self.workspace.join(tree::USUAL_FILE))).read()?;
        let secret = self.wrap(&command!("cat", self.workspace.join(tree::SECRET))).output()?;
        ensure!(secret.stdout.is_empty(), "{} let the secret be read", self.name);
        Ok(self)
    }

    /// `inner`, in the sandbox and in the workspace.
    pub fn wrap(&self, inner: &Command) -> Command {
        let mut words = self.prefix.iter().map(OsString::as_os_str).chain(process::words(inner));
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).current_dir(&self.workspace).stdin(std::process::Stdio::null());
        // `cargo run` sets it, and every program would then try some eighty paths for its libraries.
        command.env_remove("LD_LIBRARY_PATH");
        command
    }

    /// The figures that a probe prints in the sandbox.
    pub fn probe<const N: usize>(&self, probe: &Command) -> Result<[f64; N]> {
        let output = self.wrap(probe).read()?;
        let figures = output.split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>().ok();
        let figures = figures.and_then(|figures| figures.try_into().ok());
        figures.with_context(|| format!("under {} the probe printed {output:?}", self.name))
    }
}

/// The median of each entrant's figures. They take turns, so that they share any disturbance.
pub fn race<T>(
    entrants: &[T],
    rounds: usize,
    mut measure: impl FnMut(&T) -> Result<f64>,
) -> Result<Vec<f64>> {
    let mut all = vec![Vec::new(); entrants.len()];
    for _ in 0..rounds {
        for (entrant, figures) in entrants.iter().zip(&mut all) {
            figures.push(measure(entrant)?);
        }
    }
    let median =
        |mut figures: Vec<f64>| *figures.select_nth_unstable_by(rounds / 2, f64::total_cmp).1;
    Ok(all.into_iter().map(median).collect())
}
