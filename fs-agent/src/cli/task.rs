//! `fs-agent task`: plans parallel tasks, gives each a worktree, and integrates their work.

use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use anyhow::{Context as _, Result};
use clap::{Args, Subcommand};
use serde_json::json;

use super::policy::{Format, conclude};
use super::policy_args::{PolicyArgs, project_around};
use crate::backend::landlock::Run;
use crate::confinement::{Confinement, Worktree};
use crate::task::{
    self, Access, Claim, Gates, Overlap, Plan, Planned, Start, State, TaskError, TaskId, Tasks,
};
use crate::text::quoted;

/// Keep parallel tasks apart: claims, worktrees and checked integration
///
/// The status is 0 on success, 1 if the task was returned for rework or awaits review, and 2 on an
/// error.
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  fs-agent task start auth --claim src/auth/
  fs-agent run --task auth -- make
  fs-agent task integrate auth --test 'make check'")]
pub(super) struct TaskCommand {
    #[command(subcommand)]
    step: Step,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, Subcommand)]
enum Step {
    /// Put a plan's tasks into waves, show where their claims meet, and keep the plan for `start`
    Plan {
        /// The plan, as JSON; `-` is standard input
        file: PathBuf,
        #[command(flatten)]
        project: Project,
    },
    /// Take a task's claims, and make its branch agent/ID and its worktree .worktrees/ID
    Start(StartArgs),
    /// Merge, check and test a task's work, then move the target to it
    Integrate {
        id: TaskId,
        #[command(flatten)]
        gates: GateArgs,
        /// As for `run`, for the test command
        #[arg(long, value_parser = ["auto", "bpf", "landlock"], default_value = "auto")]
        backend: String,
        /// As for `run`, for the test command
        #[arg(long)]
        allow_git_history: bool,
        #[command(flatten)]
        project: Project,
    },
    /// Merge the target into a task's worktree, with markers where they conflict
    Sync {
        id: TaskId,
        #[command(flatten)]
        project: Project,
    },
    /// Keep files as `sync` left them, where a conflict has no markers
    Resolve {
        id: TaskId,
        /// From the worktree's root
        #[arg(required = true)]
        files: Vec<OsString>,
        #[command(flatten)]
        project: Project,
    },
    /// Accept the merge that awaits review; `integrate` then moves the target to it
    Accept {
        id: TaskId,
        /// Fail unless this is the commit that waits
        #[arg(long)]
        commit: Option<String>,
        #[command(flatten)]
        project: Project,
    },
    /// Return a task for rework
    Reject {
        id: TaskId,
        /// What must be put right
        #[arg(long, default_value = "rejected in review")]
        reason: String,
        #[command(flatten)]
        project: Project,
    },
    /// Show the tasks, their states and their conflicts
    List(Project),
    /// Show the events of one task or of all
    Events {
        id: Option<TaskId>,
        #[command(flatten)]
        project: Project,
    },
    /// Remove a task's worktree and branch
    Remove {
        id: TaskId,
        /// Drop work that is not integrated
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        project: Project,
    },
}

#[derive(Debug, Args)]
struct StartArgs {
    id: TaskId,
    /// Paths that the task will write, besides those in the plan
    #[arg(long, value_name = "GLOB")]
    claim: Vec<String>,
    /// Start even if the claims meet those of a task under way
    #[arg(long)]
    allow_overlap: bool,
    /// The branch to start from and integrate into [default: the one that is checked out]
    #[arg(long, value_name = "BRANCH")]
    target: Option<String>,
    #[command(flatten)]
    gates: GateArgs,
    #[command(flatten)]
    project: Project,
}

#[derive(Debug, Args)]
struct GateArgs {
    /// A shell command that the merged work must pass, confined; the task keeps it
    #[arg(long, value_name = "COMMAND")]
    test: Option<String>,
    /// Wait for `task accept` before the target moves; the task keeps this
    #[arg(long)]
    review: bool,
}

impl GateArgs {
    fn gates(&self) -> Gates {
        Gates { test: self.test.clone(), review: self.review }
    }
}

#[derive(Debug, Args)]
struct Project {
    #[command(flatten)]
    policy: PolicyArgs,
}

impl Project {
    /// The options for the whole project, even from inside a worktree.
    fn options(&self) -> PolicyArgs {
        let workspace = self.policy.workspace.clone().or_else(project_around);
        PolicyArgs { workspace, ..self.policy.clone() }
    }

    fn tasks(&self) -> Result<Tasks> {
        Ok(Tasks::of(self.options().layout()?.workspace())?)
    }

    fn confinement(&self) -> Result<Confinement> {
        let (terms, layout) = self.options().load()?;
        Ok(Confinement::new(terms, layout)?)
    }

    /// Runs `script` in `worktree`, as `fs-agent run` with `flags` would.
    fn test(&self, flags: &[&str], script: &str, worktree: &Worktree) -> io::Result<ExitStatus> {
        let PolicyArgs { workspace, policies, read, write, protect, deny, .. } = self.options();
        let mut run = Command::new(std::env::current_exe()?);
        run.arg("run").args(flags).arg(format!("--task={worktree}"));
        for (flag, paths) in [("--workspace", workspace.as_slice()), ("--policy", &policies)] {
            for path in paths {
                run.arg(flag).arg(Path::new(".").join(path));
            }
        }
        let lists = [("read", read), ("write", write), ("protect", protect), ("deny", deny)];
        for (flag, globs) in lists {
            run.args(globs.iter().map(|glob| format!("--{flag}={glob}")));
        }
        // Standard output is for the result.
        run.args(["--", "sh", "-c", script]).stdin(Stdio::null()).stdout(io::stderr()).status()
    }
}

impl TaskCommand {
    pub(super) fn run(&self) -> ExitCode {
        conclude(|output| self.step(output).map_err(with_remedy))
    }

    fn step(&self, output: &mut String) -> Result<bool> {
        let task = match &self.step {
            Step::Plan { file, project } => return self.plan(file, project, output),
            Step::List(project) => return self.list(project, output),
            Step::Events { id, project } => {
                let tasks = project.tasks()?;
                if id.is_none() {
                    warn_of_damage(&tasks, None);
                }
                for event in tasks.events(id.as_ref())? {
                    let task = event.scope().task.as_ref().map_or("", |task| task.as_str());
                    let line = format!("{:.0} {task} {}\n", event.occurred_at(), event.summary());
                    self.format.either(output, line, &event)?;
                }
                return Ok(true);
            }
            Step::Start(start) => start.start()?,
            Step::Integrate { id, gates, backend, allow_git_history, project } => {
                let mut flags = vec!["--backend", backend];
                flags.extend(allow_git_history.then_some("--allow-git-history"));
                let tester = |script: &str, trial: &Worktree| project.test(&flags, script, trial);
                project.tasks()?.integrate(id, &gates.gates(), &project.confinement()?, &tester)?
            }
            Step::Sync { id, project } => project.tasks()?.sync(id, &project.confinement()?)?,
            Step::Resolve { id, files, project } => {
                let files: Vec<_> = files.iter().map(|it| it.as_encoded_bytes().into()).collect();
                project.tasks()?.resolve(id, &files)?
            }
            Step::Accept { id, commit, project } => {
                project.tasks()?.accept(id, commit.as_deref())?
            }
            Step::Reject { id, reason, project } => project.tasks()?.reject(id, reason)?,
            Step::Remove { id, force, project } => project.tasks()?.remove(id, *force)?,
        };
        self.format.write(output, &task)?;
        let is_a_check = matches!(self.step, Step::Integrate { .. } | Step::Sync { .. });
        Ok(!(is_a_check && matches!(task.state, State::Rework | State::Review)))
    }

    fn plan(&self, file: &Path, project: &Project, output: &mut String) -> Result<bool> {
        let plan = if file == Path::new("-") {
            Plan::read(io::stdin())?
        } else {
            let name = || format!("cannot open {}", quoted(file.as_os_str().as_encoded_bytes()));
            Plan::read(File::open(file).with_context(name)?)?
        };
        self.format.write(output, &plan.schedule(&project.confinement()?)?)?;
        // A lead that is itself confined can plan, though it cannot start tasks.
        if let Err(error) = project.tasks().and_then(|tasks| Ok(tasks.adopt(&plan)?)) {
            eprintln!("fs-agent: the plan is not kept for `task start`: {error:#}");
        }
        Ok(true)
    }

    fn list(&self, project: &Project, output: &mut String) -> Result<bool> {
        let tasks = project.tasks()?;
        warn_of_damage(&tasks, None);
        let (tasks, conflicts) = tasks.list()?;
        let text = fmt::from_fn(|f| {
            tasks.iter().try_for_each(|task| write!(f, "{task}"))?;
            conflicts.iter().try_for_each(|Overlap { tasks: [a, b], path }| {
                writeln!(f, "conflict: {a} and {b} may both write {path}")
            })
        });
        self.format.either(output, text, &json!({"tasks": tasks, "conflicts": conflicts}))?;
        Ok(true)
    }
}

impl StartArgs {
    fn start(&self) -> Result<task::Task> {
        let tasks = self.project.tasks()?;
        warn_of_damage(&tasks, Some(&self.id));
        let mut planned = tasks.planned(&self.id).or_else(|error| {
            let TaskError::Damaged(..) = error else { return Err(error) };
            eprintln!(
                "fs-agent: the plan's claims and dependencies do not apply until you repeat `fs-agent \
                 task plan`: {:#}",
                anyhow::Error::from(error)
            );
            Ok(Planned::bare(&self.id))
        })?;
        let claim = |path: &String| Claim { path: path.clone(), access: Access::Write };
        planned.workspace_claims.extend(self.claim.iter().map(claim));
        let options = Start {
            target: self.target.clone(),
            allows_overlap: self.allow_overlap,
            gates: self.gates.gates(),
        };
        Ok(tasks.start(&planned, &options, &self.project.confinement()?)?)
    }
}

/// Names the tasks that are passed over. The command fails by itself if that is its `own`.
fn warn_of_damage(tasks: &Tasks, own: Option<&TaskId>) {
    for error in tasks.damaged() {
        if !matches!(&error, TaskError::DamagedTask(id, _) if Some(id) == own) {
            eprintln!(
                "fs-agent: a task and its claims are passed over: {:#}",
                anyhow::Error::from(error)
            );
        }
    }
}

/// Says what to do about a failure of the disk or of git.
fn with_remedy(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(TaskError::Io(..) | TaskError::Git(..)) => {
            anyhow::anyhow!("{error:#}; put that right, then repeat the command")
        }
        _ => error,
    }
}

/// If `run` is a task's, moves this process into its worktree, and ties the run's events to it.
pub(super) fn enter(run: &mut Run) -> Result<()> {
    let Run { confinement, context, launch, .. } = run;
    let Some(worktree) = confinement.terms().worktree() else { return Ok(()) };
    let root = confinement.layout().workspace();
    context.task = Some(task::label(&worktree.task));
    match Tasks::of(root).and_then(|tasks| tasks.events(Some(&worktree.task))) {
        Ok(events) => context.parent_event = events.last().map(|event| event.id().clone()),
        // Its work could not be integrated.
        Err(damaged @ TaskError::DamagedTask(..)) => return Err(damaged.into()),
        // In a container, or inside another run, the state is out of reach.
        Err(_) => {}
    }
    let top = worktree.path(root);
    let folder = std::env::current_dir().ok().filter(|it| it.starts_with(&top)).unwrap_or(top);
    std::env::set_current_dir(&folder).context("cannot enter the worktree")?;
    *launch = launch.clone().with_environment([("PWD", folder)]);
    Ok(())
}
