//! The commands that manage runs through the daemon.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::policy_args::PolicyArgs;
use crate::client::Client;
use crate::events::{Actor, Context, Label};
use crate::observation::Backend;
use crate::protocol::{
    self, Named, Register, Registered, Request, RunSummary, Target, Tighten, Tightened,
};

#[derive(Debug, Subcommand)]
pub(super) enum RunsCommand {
    /// Puts a container, a cgroup or a process's cgroup under a run's policy.
    ///
    /// --workspace is the folder as the target's processes see it [default: /workspace].
    #[command(after_help = "Example:
  fs-agent register --container sandbox-1 --run run-9 --project shop --policy snapshot.json")]
    Register(Box<RegisterArgs>),
    /// Lists the runs that the daemon governs.
    #[command(after_help = "Example:\n  fs-agent runs --json")]
    Runs(Output),
    /// Narrows a live run and its descendants, all at once.
    #[command(after_help = "Example:\n  fs-agent tighten run-9 --deny 'config/**'")]
    Tighten {
        #[command(flatten)]
        run: RunArgs,
        #[command(flatten)]
        policy: PolicyArgs,
        #[command(flatten)]
        output: Output,
    },
    /// Refuses everything to a run and its descendants, and kills them.
    #[command(after_help = "Example:\n  fs-agent revoke run-9")]
    Revoke(RunArgs),
    /// Forgets a run. Any process that is still in it is no longer confined.
    #[command(after_help = "Example:\n  fs-agent release run-9")]
    Release(RunArgs),
}

#[derive(Debug, Args)]
pub(super) struct RunArgs {
    /// The run
    run: Label,
    /// Its project, needed if several have a run of that name
    #[arg(long, value_name = "ID")]
    project: Option<Label>,
}

#[derive(Clone, Copy, Debug, Args)]
pub(super) struct Output {
    /// Print the daemon's answer as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Args)]
pub(super) struct RegisterArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// The run's name
    #[arg(long, value_name = "ID")]
    run: Label,
    /// The run whose actor and policy this one inherits
    #[arg(long, value_name = "ID")]
    parent: Option<Label>,
    /// Who started the run
    #[arg(long, value_name = "ID")]
    actor: Option<Label>,
    /// What they are, such as user or agent
    #[arg(long, value_name = "TYPE", requires = "actor")]
    actor_type: Option<Label>,
    /// The service identity that the run acts under
    #[arg(long, value_name = "ID")]
    execution_identity: Option<Label>,
    /// The project
    #[arg(long, value_name = "ID")]
    project: Option<Label>,
    /// The task
    #[arg(long, value_name = "ID")]
    task: Option<Label>,
    /// The event that led to the run
    #[arg(long, value_name = "ID")]
    parent_event: Option<Label>,
    /// Go on even if git's history holds a denied file
    #[arg(long)]
    allow_git_history: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    policy: PolicyArgs,
}

#[derive(Debug, Args)]
#[group(required = true, multiple = false)]
struct TargetArgs {
    /// A running Docker container
    #[arg(long, value_name = "NAME")]
    container: Option<String>,
    /// A cgroup
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// The whole cgroup of this process
    #[arg(long)]
    pid: Option<u32>,
    /// Make a cgroup to give to `docker run --cgroup-parent`
    #[arg(long)]
    cgroup_parent: bool,
}

impl RunsCommand {
    pub(super) fn run(self) -> ExitCode {
        self.ask().map_or_else(
            |error| {
                eprintln!("fs-agent: {error:#}");
                ExitCode::from(2)
            },
            |()| ExitCode::SUCCESS,
        )
    }

    fn ask(self) -> Result<()> {
        match self {
            Self::Register(register) => register.ask(),
            Self::Runs(output) => {
                output.show(&ask::<Vec<RunSummary>>(&Request::Runs)?, |runs| table(runs))
            }
            Self::Tighten { run: RunArgs { run, project }, policy, output } => {
                ensure!(policy.workspace.is_none(), "a run keeps its workspace");
                let policy = policy.named()?;
                ensure!(!policy.is_empty(), "there are no rules to add");
                let answer: Tightened =
                    ask(&Request::Tighten(Box::new(Tighten { run, project, policy })))?;
                output.show(&answer, |answer| {
                    format!("now under {}; {}\n", answer.policy_version, answer.note)
                })
            }
            Self::Revoke(RunArgs { run, project }) => ask(&Request::Revoke(Named { run, project })),
            Self::Release(RunArgs { run, project }) => {
                ask(&Request::Release(Named { run, project }))
            }
        }
    }
}

impl RegisterArgs {
    fn ask(self) -> Result<()> {
        let Self { run, parent, execution_identity, project, task, parent_event, .. } = self;
        let target = match self.target {
            TargetArgs { container: Some(name), .. } => Target::Container(name),
            TargetArgs { cgroup: Some(path), .. } => Target::Cgroup(path.try_into()?),
            TargetArgs { pid: Some(pid), .. } => Target::Pid(pid),
            _ => Target::CgroupParent,
        };
        let actor = self.actor.map(|id| Actor { id, kind: self.actor_type });
        let workspace: Option<PathBuf> =
            self.policy.workspace.as_ref().map(std::path::absolute).transpose()?;
        let answer: Registered = ask(&Request::Register(Box::new(Register {
            target,
            workspace: workspace.as_deref().map(<&Path>::into),
            policy: self.policy.named()?,
            policy_version: None,
            context: Context {
                actor,
                execution_identity,
                project,
                run: Some(run),
                task,
                parent_event,
            },
            parent,
            allow_git_history: self.allow_git_history,
        })))?;
        self.output.show(
            &answer,
            |Registered { run, backend, policy_version, cgroup, cgroup_parent, note, .. }| {
                let how = match backend {
                    Backend::Bpf => "BPF-LSM enforces it",
                    _ => "this host has no BPF-LSM, so start every command through the launcher",
                };
                let parent =
                    cgroup_parent.as_ref().map(|parent| format!("use --cgroup-parent={parent}\n"));
                format!(
                    "{run} has the cgroup {cgroup} under {policy_version}; {how}\n{}{}",
                    parent.unwrap_or_default(),
                    note.as_ref().map(|note| format!("{note}\n")).unwrap_or_default()
                )
            },
        )
    }
}

impl Output {
    fn show<T: Serialize>(self, answer: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string(answer)? + "\n" } else { text(answer) };
        Ok(stdout().write_all(text.as_bytes())?)
    }
}

fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    Ok(Client::connect(&protocol::socket())?.ask(request)?)
}

fn table(runs: &[RunSummary]) -> String {
    let label =
        |label: Option<&Label>| crate::text::escaped(label.map_or("-", Label::as_str)).to_string();
    let rows = runs.iter().map(|run| {
        let Context { actor, project, run: name, .. } = &run.context;
        [
            label(name.as_ref()),
            format!("{:?}", run.state).to_lowercase(),
            run.policy_version.clone(),
            label(project.as_ref()),
            label(actor.as_ref().map(|actor| &actor.id)),
            run.cgroups.len().to_string(),
            format!("{:.0}", run.since),
        ]
    });
    let head = ["RUN", "STATE", "POLICY", "PROJECT", "ACTOR", "CGROUPS", "SINCE"].map(String::from);
    let rows: Vec<_> = std::iter::once(head).chain(rows).collect();
    let widths: [usize; 7] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let lines = rows.iter().map(|row| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    });
    lines.collect()
}
