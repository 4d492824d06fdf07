//! `fs-agent policy`: the commands that read a policy and start nothing.

mod approve;
mod output;
mod show;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use serde_json::json;

pub(super) use self::output::{Format, Progress, conclude};
use super::policy_args::{PolicyArgs, Purpose, WORKSPACE_POLICY};
use crate::confinement::{Confinement, User};
use crate::policy::Policy;
use crate::review::diff::Diff;
use crate::review::lint::Lint;
use crate::review::prompt::prompt;
use crate::review::suggest::Suggester;
use crate::text::{escaped, quoted};

/// Show, compare and improve policies
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fs-agent policy show
  fs-agent policy lint")]
pub struct PolicyCommand {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    Show(show::Show),
    /// Print the version, which is equal for equal rules in any order
    #[command(after_help = "Example:\n  fs-agent policy version --policy snapshot.json")]
    Version(PolicyArgs),
    /// Find rules that probably do not do what was meant
    ///
    /// The status is 1 if there is a warning, and 0 if there are only notes.
    #[command(after_help = "Example:\n  fs-agent policy lint --policy policy.json")]
    Lint(PolicyArgs),
    /// Prove that NEW allows nothing more than OLD, or show paths where it does
    ///
    /// The status is 0 if it allows nothing more, 1 if it does, and 2 on an error.
    #[command(
        after_help = "Example:\n  fs-agent policy diff <(git show main:fs-agent.toml) fs-agent.toml"
    )]
    Diff {
        /// The policy as it was
        old: PathBuf,
        /// The policy as it is to be
        new: PathBuf,
    },
    /// Propose the additions that would have spared a run its refusals
    ///
    /// It never proposes to lift a deny or protect rule, or to open a credential file.
    #[command(after_help = "Example:
  fs-agent run --events /tmp/run.jsonl -- make; fs-agent policy suggest /tmp/run.jsonl")]
    Suggest {
        /// What `run --events` or `events --json` wrote, or - for standard input
        events: PathBuf,
        #[command(flatten)]
        policy: PolicyArgs,
    },
    /// Print the rules as a short text for a model's context, or nothing if there are none
    #[command(after_help = "Example:\n  fs-agent policy prompt >> AGENTS.md")]
    Prompt(PolicyArgs),
    /// Put the project's fs-agent.toml in force, though it allows more than the approved policy
    #[command(after_help = "Example:\n  less fs-agent.toml && fs-agent policy approve")]
    Approve {
        /// The folder that holds it [default: the nearest that has one]
        #[arg(long, value_name = "DIR")]
        workspace: Option<PathBuf>,
    },
    /// Drop the project's approved policy, as if no run had started there
    #[command(after_help = "Example:\n  rm fs-agent.toml && fs-agent policy forget")]
    Forget {
        /// The project's folder, which need not exist [default: the nearest that has a policy]
        #[arg(long, value_name = "DIR")]
        workspace: Option<PathBuf>,
    },
    /// Print the JSON Schema of a policy, for editors
    #[command(after_help = "Example:\n  fs-agent policy schema > fs-agent.schema.json")]
    Schema,
}

impl PolicyCommand {
    /// Prints the report.
    pub fn run(&self) -> ExitCode {
        conclude(|output| self.report(output))
    }

    fn report(&self, output: &mut String) -> Result<bool> {
        let format = self.format;
        match &self.action {
            Action::Show(show) => show.write(format, output)?,
            Action::Version(arguments) => {
                let version = rules(arguments)?.version();
                format.either(output, format_args!("{version}\n"), &json!({"version": version}))?;
            }
            Action::Prompt(arguments) => {
                let policy = rules(arguments)?;
                let text = prompt(&policy);
                format.either(
                    output,
                    &text,
                    &json!({"version": policy.version(), "prompt": text}),
                )?;
            }
            Action::Lint(arguments) => {
                let mut progress = Progress::new();
                let confinement = preview(arguments, Purpose::Advice)?.0;
                let mut lint = Lint::new(&confinement, &mut |names| progress.show(names))?;
                let workspace = confinement.layout().workspace();
                if arguments.policies.is_empty() && workspace.join(WORKSPACE_POLICY).exists() {
                    lint.compare_with_new(&confinement, &super::init::new_policy(&confinement)?)?;
                }
                format.write(output, &lint)?;
                return Ok(!lint.has_warnings());
            }
            Action::Diff { old, new } => {
                let diff = Diff::new(&Policy::from_file(old)?, &Policy::from_file(new)?)?;
                format.write(output, &diff)?;
                return Ok(diff.widenings.is_empty());
            }
            Action::Suggest { events, policy } => suggest(events, policy, format, output)?,
            Action::Approve { workspace } => approve::approve(workspace.clone(), format, output)?,
            Action::Forget { workspace } => approve::forget(workspace.as_deref(), format, output)?,
            Action::Schema => output.push_str(include_str!("../../../policy.schema.json")),
        }
        Ok(true)
    }
}

/// The merged rules that a run would have.
fn rules(arguments: &PolicyArgs) -> Result<Policy> {
    Ok(arguments.open(Purpose::Report, &User::current())?.0.policy)
}

/// The compiled rules, and whether a run would first need approval.
fn preview(arguments: &PolicyArgs, purpose: Purpose) -> Result<(Confinement, bool)> {
    let user = User::current();
    let (loaded, layout) = arguments.open(purpose, &user)?;
    let awaits_approval = loaded.awaits_approval;
    Ok((Confinement::new(arguments.terms(loaded, &layout, &user)?, layout)?, awaits_approval))
}

fn suggest(
    events: &Path,
    arguments: &PolicyArgs,
    format: Format,
    output: &mut String,
) -> Result<()> {
    let (confinement, user) = (preview(arguments, Purpose::Advice)?.0, User::current());
    let name = quoted(events.as_os_str().as_encoded_bytes());
    // Parsing from memory is several times faster than from a stream.
    let mut input = Vec::new();
    if events == Path::new("-") {
        io::stdin().read_to_end(&mut input)
    } else {
        File::open(events).and_then(|mut file| file.read_to_end(&mut input))
    }
    .with_context(|| format!("cannot read {name}"))?;
    let mut suggester = Suggester::new(&confinement, &user);
    for event in serde_json::Deserializer::from_slice(&input).into_iter() {
        let fault = |error: serde_json::Error| {
            anyhow!("{name} is not a file of events: {}", escaped(&error.to_string()))
        };
        suggester.add(&event.map_err(fault)?);
    }
    format.write(output, &suggester.finish())
}
