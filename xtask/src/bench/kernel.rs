//! Instruction counts for BPF-LSM and the kernel's other modules, in a counting guest.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, mem};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::contender::Contender;
use super::figures::{Figures, Heading};
use super::policies::Size;
use super::{Group, Kit, batch, crowd, peers, tree};
use crate::daemon::Daemon;
use crate::host;
use crate::process::{self, Run, command};
use crate::vm::{self, Guest, Series};

const OPEN: Heading = Heading::new("bpf-open", "Instructions added per open").with_chart();
const BARE: Heading = Heading::new("bpf-bare", "Instructions with no sandbox");
const CHANGE: Heading = Heading::new("bpf-change", "Instructions added per call");
const PATHS: Heading = Heading::new("bpf-paths", "Instructions added per open");
const WORK: Heading = Heading::new("bpf-work", "Per cent more instructions");
const RUNS: Heading = Heading::new("bpf-runs", "Instructions");
const BATCH: Heading = Heading::new("gateway-socket", "Instructions per path");

const ERRAND: &str = "errand.json";
const WORKSPACE: &str = "/mnt/project";

/// Goes to the guest, and comes back with more figures.
#[derive(Serialize, Deserialize)]
struct Errand {
    series: Series,
    groups: Vec<Group>,
    figures: Figures,
}

impl Errand {
    fn load(folder: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(ERRAND))?)?)
    }

    fn save(&self, folder: &Path) -> Result<()> {
        Ok(fs::write(folder.join(ERRAND), serde_json::to_vec(self)?)?)
    }
}

pub(super) fn measure(
    kit: &Kit,
    series: Series,
    groups: &[Group],
    figures: &mut Figures,
) -> Result<()> {
    let tools = [("strace", "strace"), ("git", "git"), ("make", "make"), ("cc", "gcc")];
    host::require(&[&tools[..], &[("aa-exec", "apparmor")]].concat())?;
    eprintln!("counting instructions on Linux {series}");
    let guest =
        Guest { count: true, share: Some(kit.0.into()), timeout: 4 * 3600, ..Guest::new(series) };
    Errand { series, groups: groups.into(), figures: mem::take(figures) }.save(kit.0)?;
    let ending = guest.run_to_success(&command!(vm::XTASK, "count", kit.0));
    *figures = Errand::load(kit.0)?.figures;
    ending
}

/// The guest's end of [`measure`].
pub fn count(shared: &Path) -> Result<()> {
    let mut errand = Errand::load(shared)?;
    let kit = Kit(Path::new("/tmp/kit"));
    command!("cp", "--recursive", shared, kit.0).run()?;
    let outcome = compare(&kit, &mut errand);
    errand.save(shared).and(outcome)
}

fn compare(kit: &Kit, errand: &mut Errand) -> Result<()> {
    let workspace = Path::new(WORKSPACE);
    tree::start(workspace)?;
    let trials = Trials::prepare(kit, &errand.groups)?;
    let unconfined = Contender::unconfined(workspace);
    // These go first, because the programs cost every task something once they are attached.
    let bare = trials.run(&unconfined, Extent::All)?;
    let usual_open = open(kit, &workspace.join(tree::USUAL_FILE));
    let [bare_open] = unconfined.probe(&usual_open)?;
    let series = errand.series;
    let figures = &mut errand.figures;
    for (trial, count) in &bare {
        if let Trial::Open | Trial::Change(_) = trial {
            figures.put(BARE, trial.name(), &format!("Linux {series}"), *count);
        }
    }
    let mut enter = |contender: &Contender, extent| -> Result<()> {
        let name = &contender.name;
        for (trial, count) in trials.run(contender, extent)? {
            let alone = bare.iter().find(|it| it.0 == trial).context("no bare figure")?.1;
            let (added, column) = (count - alone, format!("{}, {series}", trial.name()));
            match &trial {
                Trial::Open => figures.put(OPEN, name, &format!("Linux {series}"), added),
                Trial::Change(_) => figures.put(CHANGE, name, &column, added),
                Trial::Path(_) => figures.put(PATHS, &column, name, added),
                Trial::Work(_) => figures.put(WORK, name, &column, added / alone * 100.0),
            }
        }
        Ok(())
    };
    enter(&peers::apparmor(kit, workspace)?, Extent::All)?;
    enter(&peers::landlock(kit, workspace), Extent::Calls)?;

    let _daemon = Daemon::start(&kit.agent())?;
    let agent = |size| Contender::agent(kit, "bpf", size, workspace);
    enter(&agent(Size::Small)?, Extent::Usual)?;
    enter(&agent(Size::Medium)?, Extent::All)?;
    enter(&agent(Size::Large)?, Extent::Usual)?;

    let mut idle = agent(Size::Medium)?.wrap(&command!("sh", "-c", "echo; exec cat"));
    let mut idle = idle.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    BufReader::new(idle.stdout.take().context("no output")?).read_line(&mut String::new())?;
    let mut outsider = unconfined;
    outsider.name = "fs-agent, a task outside any run".into();
    enter(&outsider, Extent::Usual)?;
    idle.wait()?;

    if errand.groups.contains(&Group::GatewaySocket) {
        let each = batch::check(&kit.policy(Size::Medium), Path::new("/mnt/batch"))?;
        figures.put(BATCH, "a batch of 20,000 reads", &format!("Linux {series}"), each);
    }
    if errand.groups.contains(&Group::BpfRuns) {
        let (insider, mut registered) = (agent(Size::Medium)?, 0);
        let kernel = format!("Linux {series}");
        for (runs, label) in [(1, "1 run"), (1_000, "1,000 runs"), (10_000, "10,000 runs")] {
            let each = crowd::register(registered..runs, &kit.policy(Size::Medium), workspace)?;
            registered = runs;
            figures.put(RUNS, &format!("one registration, up to {label}"), &kernel, each);
            for (who, contender) in [("in a run", &insider), ("outside", &outsider)] {
                // The guest has one processor, on which the daemon now and then sweeps the runs.
                let least = (0..5).try_fold(f64::MAX, |least, _| {
                    contender.probe::<1>(&usual_open).map(|[count]| least.min(count))
                });
                let added = least? - bare_open;
                figures.put(RUNS, &format!("added per open {who}, beside {label}"), &kernel, added);
            }
        }
    }
    Ok(())
}

fn open(kit: &Kit, file: &Path) -> Command {
    command!(kit.xtask(), "probe", "open", file, "400", "1")
}

#[derive(Clone, PartialEq)]
enum Trial {
    Open,
    Change(&'static str),
    Path(String),
    Work(&'static str),
}

impl Trial {
    fn name(&self) -> &str {
        match self {
            Self::Open => "open and close",
            Self::Path(name) => name,
            Self::Change(name) | Self::Work(name) => name,
        }
    }
}

/// How many of the trials a contender takes.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Extent {
    /// Single calls on the usual path.
    Usual,
    /// Those, and unusual paths.
    Calls,
    /// Whole programs too.
    All,
}

struct Trials {
    /// Probes that print one figure.
    single: Vec<(Trial, Extent, Command)>,
    change: Option<Command>,
}

impl Trials {
    fn prepare(kit: &Kit, groups: &[Group]) -> Result<Self> {
        let workspace = Path::new(WORKSPACE);
        let usual = workspace.join(tree::USUAL_FILE);
        let mut single = Vec::new();
        if groups.contains(&Group::BpfOpen) {
            single.push((Trial::Open, Extent::Usual, open(kit, &usual)));
        }
        if groups.contains(&Group::BpfPaths) {
            for (name, file) in tree::add_shapes(workspace)? {
                single.push((Trial::Path(name), Extent::Calls, open(kit, &file)));
            }
        }
        if groups.contains(&Group::BpfWork) {
            tree::add_sources(workspace, 20_000)?;
            tree::add_c_program(&workspace.join("crates/c"))?;
            tree::commit(workspace)?;
            let make = command!("make", "--always-make", "--directory=crates/c");
            let status = command!("git", "--no-optional-locks", "status", "--untracked-files=all");
            command!("git", "status").current_dir(workspace).read()?;
            for (name, program) in [("C build", make), ("`git status`", status)] {
                move_into_memory(&program)?;
                let mut probe = command!(kit.xtask(), "probe", "time", "--");
                probe.args(process::words(&program));
                single.push((Trial::Work(name), Extent::All, probe));
            }
        }
        let folder = usual.parent().context("the file has no folder")?;
        let change = command!(kit.xtask(), "probe", "change", folder, "100");
        Ok(Self { single, change: groups.contains(&Group::BpfChange).then_some(change) })
    }

    fn run(&self, contender: &Contender, extent: Extent) -> Result<Vec<(Trial, f64)>> {
        let mut counts = Vec::new();
        for (trial, _, probe) in self.single.iter().filter(|it| it.1 <= extent) {
            counts.push((trial.clone(), contender.probe::<1>(probe)?[0]));
        }
        if let Some(probe) = &self.change {
            let trials = ["create", "rename", "unlink"].map(Trial::Change);
            counts.extend(trials.into_iter().zip(contender.probe::<3>(probe)?));
        }
        Ok(counts)
    }
}

/// Has the overlay copy up every host file that `program` uses. While the guest waits for the
/// host, its clock leaps, and would no longer count instructions.
fn move_into_memory(program: &Command) -> Result<()> {
    let log = "/tmp/opened";
    let mut trace = command!("strace", "-fo", log, "--trace=%file");
    trace.args(process::words(program)).current_dir(WORKSPACE).read()?;
    let log = fs::read_to_string(log)?;
    let opened = log.lines().filter_map(|line| line.split('"').nth(1));
    let names: BTreeSet<_> = opened.map(Path::new).filter(|name| name.is_absolute()).collect();
    names.into_iter().try_for_each(vm::init::copy_up)
}
