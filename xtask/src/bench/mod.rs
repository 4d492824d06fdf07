//! `cargo xtask bench`: measures fs-agent beside its peers, in one run.

mod batch;
mod chart;
mod contender;
mod crowd;
mod figures;
pub mod kernel;
mod native;
mod peers;
mod policies;
pub mod probe;
mod tree;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use self::figures::Figures;
use self::policies::Size;
use crate::vm::Series;
use crate::{dist, host};

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: everything]
    groups: Vec<Group>,
    /// The guests' kernels
    #[arg(long, value_delimiter = ',', default_value = "6.12,6.1")]
    kernel: Vec<Series>,
    /// Use this folder's small.json, medium.json and large.json instead of generated policies
    #[arg(long, value_name = "DIR")]
    policies: Option<PathBuf>,
    /// Measure this binary instead of the one that `dist` builds
    #[arg(long, value_name = "FILE")]
    agent: Option<PathBuf>,
    /// Put the figures and charts in docs/performance.md
    #[arg(long)]
    write: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
enum Group {
    /// BPF-LSM: instructions per open
    BpfOpen,
    /// BPF-LSM: instructions per create, rename and unlink
    BpfChange,
    /// BPF-LSM: instructions per open of deep paths and long names
    BpfPaths,
    /// BPF-LSM: instructions of a C build and of `git status`
    BpfWork,
    /// BPF-LSM: instructions per registration, and per open among 10,000 runs
    BpfRuns,
    /// The gateway: instructions per path of a batch over the daemon's socket
    GatewaySocket,
    /// The gateway: paths checked a second
    Gateway,
    /// Landlock: time to start a command
    Start,
    /// Landlock: time per open
    Open,
    /// Landlock: time of cargo, rg, tar and npm
    Work,
    /// Time to compile a policy
    Compile,
    /// The event log, and the check of git's copies
    Events,
}

impl Group {
    fn runs_in_guest(self) -> bool {
        matches!(
            self,
            Self::BpfOpen
                | Self::BpfChange
                | Self::BpfPaths
                | Self::BpfWork
                | Self::BpfRuns
                | Self::GatewaySocket
        )
    }
}

/// A temporary folder that holds the programs and policies, where every sandbox can read them.
struct Kit<'a>(&'a Path);

impl Kit<'_> {
    fn agent(&self) -> PathBuf {
        self.0.join("fs-agent")
    }

    fn xtask(&self) -> PathBuf {
        self.0.join("xtask")
    }

    fn policy(&self, size: Size) -> PathBuf {
        self.0.join(size.file_name())
    }

    fn fill(&self, options: &Options) -> Result<()> {
        let agent = match &options.agent {
            Some(agent) => agent.clone(),
            None => dist::build_static()?,
        };
        fs::copy(&agent, self.agent()).with_context(|| agent.display().to_string())?;
        fs::copy(host::this_program(), self.xtask())?;
        for size in Size::ALL {
            let policy = match options.policies.as_ref().map(|it| it.join(size.file_name())) {
                Some(file) => fs::read(&file).with_context(|| file.display().to_string())?,
                None => serde_json::to_vec(&size.generate())?,
            };
            fs::write(self.policy(size), policy)?;
        }
        Ok(())
    }
}

pub fn run(options: &Options) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let kit = Kit(folder.path());
    kit.fill(options)?;
    let groups = if options.groups.is_empty() { Group::value_variants() } else { &options.groups };
    let (in_guest, native): (Vec<_>, Vec<_>) = groups.iter().partition(|it| it.runs_in_guest());

    // A group that fails does not cost the figures of the others.
    let mut figures = Figures::default();
    let mut outcomes = Vec::new();
    for &series in options.kernel.iter().filter(|_| !in_guest.is_empty()) {
        outcomes.push(kernel::measure(&kit, series, &in_guest, &mut figures));
    }
    for group in native {
        outcomes.push(native::measure(&kit, group, &mut figures));
    }
    print!("{figures}");
    let errors: Vec<_> = outcomes.iter().filter_map(|it| it.as_ref().err()).collect();
    for error in &errors {
        eprintln!("error: {error:#}");
    }
    ensure!(errors.is_empty(), "some measurements failed");
    if options.write { figures.publish() } else { Ok(()) }
}
