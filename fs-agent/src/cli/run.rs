//! `fs-agent run`: runs a command under a policy.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};
use std::sync::Arc;

use anyhow::Context as _;
use clap::{Args, Command, FromArgMatches, ValueEnum};

use super::image::{self, Contained, Image};
use super::policy_args::TaskPolicyArgs;
use super::unprotect;
use crate::backend::landlock::{self, Forward, Outlet, Run};
use crate::client::{ClientError, Confined, Forwarder};
use crate::confinement::Confinement;
use crate::events::{Context, Event, Label, Report};
use crate::launch::{self, Launch};
use crate::{history, protocol};

/// Runs a command under a policy, then lists what it was refused.
///
/// The status is the command's; or 125 if the policy cannot be enforced, 126 if the command cannot
/// be run, and 127 if it does not exist.
#[derive(Debug, Args)]
#[command(after_help = "Examples:
  fs-agent run --deny .env --protect .git -- cargo test
  fs-agent run --write src --write target --events /tmp/run.jsonl -- make
  fs-agent run --unprotect 'add a remote' -- git remote add upstream ../upstream")]
pub(super) struct RunArgs {
    #[command(flatten)]
    policy: TaskPolicyArgs,
    /// What enforces the policy
    #[arg(long, value_enum, default_value_t)]
    backend: Choice,
    /// Append every refusal and change to FILE, as JSON Lines
    #[arg(long, value_name = "FILE")]
    events: Option<PathBuf>,
    /// Run even if git's history holds a denied file, which the command can then read from there
    #[arg(long)]
    allow_git_history: bool,
    /// Lift the `protect` rules, never `deny`, for this command alone. The reason is recorded
    #[arg(long, value_name = "REASON", conflicts_with = "protect")]
    unprotect: Option<Label>,
    /// Run in a new Docker container of this image, given by digest or id
    #[arg(long, value_name = "IMAGE", conflicts_with_all = ["task", "unprotect"])]
    image: Option<Image>,
    /// Be the launcher inside such a container
    #[arg(long, hide = true, conflicts_with = "image")]
    contained: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
enum Choice {
    /// BPF-LSM where a daemon has proven it, otherwise Landlock
    #[default]
    Auto,
    /// BPF-LSM, through the daemon
    Bpf,
    /// Landlock and a broker: exact, with no root and no daemon
    Landlock,
    /// Landlock alone: native speed, for policies made of whole subtrees
    LandlockOnly,
}

impl RunArgs {
    pub(super) fn run(self) -> ExitCode {
        self.launch().inspect_err(complain).map_or(launch::FAILED.into(), launch::pass_on)
    }

    fn contain<'a>(&'a self, image: &'a Image) -> Contained<'a> {
        let backend = match self.backend {
            Choice::Auto if image::has_bpf() => "bpf",
            Choice::Bpf => "bpf",
            Choice::Auto | Choice::Landlock => "landlock",
            Choice::LandlockOnly => "landlock-only",
        };
        let accepts = self.allow_git_history.then_some("--allow-git-history");
        let flags = accepts.into_iter().chain(["--backend", backend, "--"]).map(OsString::from);
        let (events, words) = (self.events.as_deref(), flags.chain(self.command.clone()).collect());
        Contained {
            image,
            policy: self.policy.options(),
            events,
            uses_bpf: backend == "bpf",
            words,
        }
    }

    fn launch(&self) -> anyhow::Result<ExitStatus> {
        let name = protocol::local_run(rustix::process::geteuid().as_raw());
        let context = Context { run: Some(name), ..Context::default() };
        if let Some(image) = &self.image {
            return self.contain(image).run(&context);
        }
        if self.backend.is_surely_brokered() {
            let prepare = || self.prepare(context).inspect_err(complain).ok();
            return Ok(Run::brokered_from(|| {
                prepare().map(|(run, notices)| noted(run, &notices))
            })?);
        }
        let (mut run, notices) = self.prepare(context)?;
        run.confinement.finish()?;
        if let Some(mut confined) = self.backend.confine(&run)? {
            for notice in notices {
                run.outlet.report.add(&notice);
                confined.log(vec![notice])?;
            }
            return Ok(confined.supervise(&run.launch, run.outlet.report)?);
        }
        Ok(match self.backend {
            Choice::LandlockOnly => noted(run, &notices).unbrokered()?,
            _ => noted(run, &notices).brokered()?,
        })
    }

    /// The run, and the events that record what the user has accepted for it.
    fn prepare(&self, context: Context) -> anyhow::Result<(Run, Vec<Event>)> {
        let (mut terms, layout) = match self.unprotect {
            _ if self.contained => image::terms()?,
            Some(_) => unprotect::load(&self.policy.options())?,
            None => self.policy.options().load()?,
        };
        let report = Report::new(self.events.as_deref())?.listing(!self.contained);
        // The run must not rewrite its own record. A pipe or a terminal needs no such rule.
        if let Some(events) = self.events.as_ref().filter(|path| path.is_file()) {
            terms.guard_file(events, &layout)?;
        }
        let mut words = self.command.iter().cloned();
        let program = words.next().context("no command to run")?;
        let mut run = Run {
            launch: Launch::new("fs-agent", program.clone(), words.collect())
                .with_environment(terms.environment()),
            confinement: Arc::new(Confinement::begin(terms, layout)?),
            context,
            outlet: Outlet { report, wants_changes: self.events.is_some(), forward: None },
        };
        super::task::enter(&mut run)?;
        let accepted = history::admit(&run.confinement, self.allow_git_history, &run.context)?;
        let mut notices = Vec::from_iter(accepted);
        if let Some(reason) = &self.unprotect {
            let workspace = run.confinement.layout().workspace();
            notices.push(unprotect::record(reason, &program, workspace, &run.context)?);
        }
        Ok((run, notices))
    }
}

fn complain(error: &anyhow::Error) {
    eprintln!("fs-agent: {error:#}");
}

impl Choice {
    fn is_surely_brokered(self) -> bool {
        matches!(self, Self::Landlock) || matches!(self, Self::Auto) && !protocol::socket().exists()
    }

    /// Has the daemon confine this process, if BPF-LSM is chosen.
    fn confine(self, run: &Run) -> anyhow::Result<Option<Confined>> {
        let (rules, changes) = (&run.confinement, run.outlet.wants_changes);
        let enter = || Confined::enter(rules.terms(), rules.layout(), &run.context, changes);
        match self {
            // The broker makes its callers' connections, so the daemon would confine the broker.
            Self::Bpf if landlock::is_enclosed() => {
                anyhow::bail!("inside a Landlock run, only Landlock can add a policy")
            }
            Self::Bpf => match enter() {
                Err(error @ ClientError::Unreachable(..)) => {
                    let why = crate::backend::bpf::check_support()
                        .err()
                        .map(|why| format!(", and {why}"));
                    Err(error).context(format!(
                        "BPF-LSM needs `fs-agent daemon`{}",
                        why.unwrap_or_default()
                    ))
                }
                entered => Ok(Some(entered?)),
            },
            Self::Auto if protocol::socket().exists() && !landlock::is_enclosed() => {
                Ok(enter().ok())
            }
            _ => Ok(None),
        }
    }
}

/// A Landlock run whose events, from `notices` on, reach the daemon's log too if there is a daemon.
pub(super) fn noted(mut run: Run, notices: &[Event]) -> Run {
    if let Some(mut forwarder) = Forwarder::find(&run.context).filter(|_| !landlock::is_enclosed())
    {
        let forward: Forward = Box::new(move |events| forwarder.forward(events));
        (run.outlet.forward, run.outlet.wants_changes) = (Some(forward), true);
    }
    run.outlet.take(notices);
    run
}

/// Acts on a `run` command line, if this is one, without the cost of defining every other command.
pub(super) fn main() -> Option<ExitCode> {
    std::env::args_os().nth(1).filter(|command| command == "run")?;
    let definition = RunArgs::augment_args(Command::new("run").bin_name("fs-agent run"));
    let words = definition.try_get_matches_from(std::env::args_os().skip(1));
    Some(match words.and_then(|words| RunArgs::from_arg_matches(&words)) {
        Ok(arguments) => arguments.run(),
        // The usual 2 could be the command's status.
        Err(error) if error.use_stderr() => {
            let _ = error.print();
            launch::FAILED.into()
        }
        Err(help) => help.exit(),
    })
}
