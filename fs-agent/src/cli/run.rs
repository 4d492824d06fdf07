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
use crate::backend::landlock::{self, Forward, Forwarding, NoRun, Outlet, Run, Start};
use crate::client::{self, ClientError, Confined, Forwarder};
use crate::confinement::{Confinement, Survey};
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
        conclude(self.launch())
    }

    fn suits_a_started_broker(&self) -> bool {
        // If the user's descriptor is closed, one of the broker's own may have its number.
        let is_descriptor =
            |file: &PathBuf| file.starts_with("/dev/fd") || file.starts_with("/proc");
        (matches!(self.backend, Choice::Landlock)
            || matches!(self.backend, Choice::Auto) && !client::is_bpf_required())
            && !(self.image.is_some() || self.contained)
            && !self.policy.options().policies.iter().chain(&self.events).any(is_descriptor)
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
        if protocol::socket().exists() && !landlock::is_enclosed() {
            client::deliver_saved();
        }
        if let Some(image) = &self.image {
            return self.contain(image).run(&context());
        }
        Confined::prepare();
        let (mut run, notices) = self.prepare(None)?;
        run.confinement.compile_outside()?;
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
    fn prepare(&self, start: Option<&Start>) -> anyhow::Result<(Run, Vec<Event>)> {
        let (mut terms, layout) = match self.unprotect {
            _ if self.contained => image::terms()?,
            Some(_) => unprotect::load(&self.policy.options_for(&self.command))?,
            None => self
                .policy
                .options_for(&self.command)
                .load_from(|| start.map_or_else(Survey::current, Start::survey))?,
        };
        if matches!(self.backend, Choice::LandlockOnly) && terms.drop_secret_names() {
            eprintln!("fs-agent: landlock-only does not close secret files under host grants");
        }
        let report = Report::new(self.events.as_deref())?.listing(!self.contained);
        // The run must not rewrite its own record. A pipe or a terminal needs no such rule.
        if let Some(events) = self.events.as_ref().filter(|path| path.is_file()) {
            terms.guard_file(events, &layout)?;
        }
        let for_git = crate::git::prepare(&mut terms, &layout)?;
        // Landlock alone has no rule for a name at any depth. It closes the packs that are found.
        if !self.allow_git_history && !matches!(self.backend, Choice::LandlockOnly) {
            history::guard(&mut terms, &layout, None);
        }
        let mut words = self.command.iter().cloned();
        let program = words.next().context("no command to run")?;
        let mut run = Run {
            launch: Launch::new("fs-agent", program.clone(), words.collect())
                .with_environment(for_git)
                .with_environment(terms.environment()),
            confinement: Arc::new(Confinement::lazy(terms, layout)),
            context: context(),
            outlet: Outlet { report, wants_changes: self.events.is_some(), forward: None },
        };
        run.confinement.compile_inside()?;
        super::task::enter(&mut run)?;
        let (accept, is_nested) = (self.allow_git_history, landlock::is_enclosed());
        let closed = history::close(&run.confinement, accept, is_nested, &run.context)?;
        let accepted = closed.apply("fs-agent", &mut run.confinement)?;
        start.inspect(|start| start.show(&run.confinement));
        let mut notices = Vec::from_iter(accepted);
        if let Some(reason) = &self.unprotect {
            let workspace = run.confinement.layout().workspace();
            notices.push(unprotect::record(reason, &program, workspace, &run.context)?);
        }
        Ok((run, notices))
    }
}

fn context() -> Context {
    let name = protocol::local_run(rustix::process::geteuid().as_raw());
    Context { run: Some(name), ..Context::default() }
}

fn complain(error: &anyhow::Error) {
    eprintln!("fs-agent: {error:#}");
}

fn conclude(ended: anyhow::Result<ExitStatus>) -> ExitCode {
    ended.inspect_err(complain).map_or(launch::FAILED.into(), launch::pass_on)
}

impl Choice {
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
            Self::Auto if !landlock::is_enclosed() => {
                Ok(Confined::try_enter(rules.terms(), rules.layout(), &run.context, changes)?)
            }
            _ => Ok(None),
        }
    }
}

/// A Landlock run whose events, from `notices` on, reach the daemon's log too if there is a daemon.
pub(super) fn noted(mut run: Run, notices: &[Event]) -> Run {
    run.outlet.take(notices);
    if let Some(mut forwarder) = Forwarder::find(&run.context).filter(|_| !landlock::is_enclosed())
    {
        // Now, since the command may replace this process.
        forwarder.forward(Forwarding::Events(notices));
        forwarder.close();
        let forward: Forward = Box::new(move |step| forwarder.forward(step));
        (run.outlet.forward, run.outlet.wants_changes) = (Some(forward), true);
    }
    run
}

/// Acts on a `run` command line, if this is one, without the cost of defining every other command.
pub(super) fn main() -> Option<ExitCode> {
    std::env::args_os().nth(1).filter(|command| command == "run")?;
    // With no daemon nearly every run is brokered, so the broker starts first and reads the rest.
    if !protocol::socket().exists()
        && let Some(ended) = Run::brokered_ahead(prepare_ahead).transpose()
    {
        return Some(conclude(ended.map_err(Into::into)));
    }
    Some(match parse() {
        Ok(arguments) => arguments.run(),
        // The usual 2 could be the command's status.
        Err(error) if error.use_stderr() => {
            let _ = error.print();
            launch::FAILED.into()
        }
        Err(help) => help.exit(),
    })
}

fn parse() -> Result<RunArgs, clap::Error> {
    let definition = RunArgs::augment_args(Command::new("run").bin_name("fs-agent run"));
    RunArgs::from_arg_matches(&definition.try_get_matches_from(std::env::args_os().skip(1))?)
}

fn prepare_ahead(start: Option<&Start>) -> Result<Run, NoRun> {
    let arguments = parse().ok().filter(RunArgs::suits_a_started_broker).ok_or(NoRun::Declined)?;
    let prepared = arguments.prepare(start).inspect_err(complain);
    prepared.map(|(run, notices)| noted(run, &notices)).map_err(|_| NoRun::Failed)
}
