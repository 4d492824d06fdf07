//! `fs-agent init`: writes a first policy for the project that it finds.

mod agent;
mod draft;
mod git;
mod language;
mod tracked;

use std::fmt::Write as _;
use std::fs::File;
use std::io::{ErrorKind, Write as _};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context as _, Result, bail};
use serde_json::json;

use self::agent::Agent;
use self::draft::Draft;
use super::policy::{Format, conclude};
use super::policy_args::{Approval, Consent, Loaded, PolicyArgs, Purpose, WORKSPACE_POLICY};
use crate::confinement::{Confinement, User};
use crate::events::Context;
use crate::history;
use crate::launch::describe;
use crate::layout::Layout;
use crate::policy::Policy;
use crate::review::lint::package_hooks;
use crate::text::quoted;

/// Write a first fs-agent.toml for this project
///
/// It denies secrets, and protects the files through which git can be made to run code. An existing
/// file is never overwritten.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fs-agent init && fs-agent run -- cargo test
  fs-agent init --agent claude
  fs-agent init --agent codex --print | diff fs-agent.toml -")]
pub(super) struct InitArgs {
    /// Add what this coding agent needs; may be repeated
    #[arg(long = "agent", value_name = "AGENT")]
    agents: Vec<Agent>,
    /// Print the policy, and write nothing
    #[arg(long)]
    print: bool,
    /// The project's top folder [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

impl InitArgs {
    pub(super) fn run(mut self) -> ExitCode {
        self.agents.sort_unstable();
        self.agents.dedup();
        conclude(|output| self.write(output).map(|()| true))
    }

    fn write(&self, output: &mut String) -> Result<()> {
        let workspace = Some(self.workspace.clone().unwrap_or_else(|| ".".into()));
        let options = PolicyArgs { workspace, ..PolicyArgs::default() };
        let (layout, user) = (options.layout()?, User::current());
        let confine = |policy| -> Result<_> {
            let terms = options.terms(Loaded { policy, ..Loaded::default() }, &layout, &user)?;
            Ok(Confinement::new(terms, layout.clone())?)
        };
        let defaults = confine(Policy::default())?;
        let agents = self.agents.iter().map(|agent| agent.needs(&user, &defaults)).collect();
        let draft = Draft { agents, ..draft(&layout) };
        let text = draft.to_string();
        let languages: Vec<_> = draft.languages.iter().map(|language| language.name).collect();
        let mut steps = Vec::new();
        let mut report = text.clone();
        if !self.print {
            let policy = Policy::from_toml(&text, WORKSPACE_POLICY)?;
            let confinement = confine(policy.clone())?;
            create(&layout.workspace().join(WORKSPACE_POLICY), &text)?;
            let approval = Approval::of(layout.workspace(), &user);
            // Kept at once, since a checkout may take the file away before the first run.
            let is_in_force = !policy.has_host_grants()
                && !approval.exists()
                && approval.keep(&policy, Some(&text), Consent::Automatic).is_ok();
            let waits = !is_in_force && {
                let (loaded, _) = options.open(Purpose::Launch, &user)?;
                loaded.awaits_approval || !loaded.notices.is_empty() && loaded.is_kept
            };
            if !waits
                && approval.exists()
                && let Err(error) = approval.save_text(&text)
            {
                eprintln!("fs-agent: cannot save a copy of {WORKSPACE_POLICY}: {error}");
            }
            steps = next_steps(&draft, waits);
            let found =
                if languages.is_empty() { "any project".into() } else { languages.join(", ") };
            report = format!("wrote {WORKSPACE_POLICY} for {found}; read it, then:\n");
            steps.iter().try_for_each(|step| writeln!(report, "  {step}"))?;
            for agent in &draft.agents {
                writeln!(report, "{}", agent.preset.advice)?;
            }
            for file in draft.harmless.values().flatten() {
                let file = quoted(file);
                writeln!(report, "{file} stays readable: git tracks it, and it shows no secret.")?;
            }
            if let Some(note) = package_hooks(&confinement) {
                writeln!(report, "{note}.")?;
            }
            report.push_str("The network and the environment are not restricted.\n");
            if let Err(error) = history::admit(&confinement, false, &Context::default()) {
                eprintln!("fs-agent: a run will not start yet: {}", describe(&error));
                eprintln!("If those files hold no secret, add them to their rule's `except`.");
            }
        }
        let json =
            json!({"written": !self.print, "languages": languages, "next": steps, "policy": text});
        self.format.either(output, report, &json)
    }
}

/// What suits the project at `layout`, with no agent.
fn draft(layout: &Layout) -> Draft {
    let (languages, dependencies) = language::find(layout.workspace());
    let git_files = git::trusted_files(layout.workspace());
    let harmless = tracked::harmless(layout);
    Draft { languages, dependencies, git_files, harmless, agents: Vec::new() }
}

/// The policy that `init` would write today for the workspace of `confinement`.
pub(super) fn new_policy(confinement: &Confinement) -> Result<Policy> {
    Ok(Policy::from_toml(&draft(confinement.layout()).to_string(), "init")?)
}

fn next_steps(draft: &Draft, needs_approval: bool) -> Vec<String> {
    let tests = draft.languages.iter().map(|language| language.test);
    let mut commands: Vec<_> = tests.chain(draft.agents.iter().map(|a| a.preset.command)).collect();
    if commands.is_empty() {
        commands.push("COMMAND");
    }
    let approval = needs_approval.then(|| "fs-agent policy approve".into());
    approval.into_iter().chain(commands.iter().map(|it| format!("fs-agent run -- {it}"))).collect()
}

fn create(path: &Path, text: &str) -> Result<()> {
    let mut file = match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{WORKSPACE_POLICY} exists already; `--print` shows what a new one would hold")
        }
        file => file.with_context(|| format!("cannot create {WORKSPACE_POLICY}"))?,
    };
    // Part of a policy would load, and allow too much.
    let written = file.write_all(text.as_bytes()).inspect_err(|_| _ = std::fs::remove_file(path));
    written.with_context(|| format!("cannot write {WORKSPACE_POLICY}"))
}

/// A pattern of a TOML policy for just `path`.
fn literal(path: &[u8]) -> String {
    let escape = |char| match char {
        '*' | '?' | '[' | '{' | '}' => format!("[{char}]"),
        // TOML cannot hold the bytes that this stands for.
        char::REPLACEMENT_CHARACTER => "?".into(),
        _ => char.into(),
    };
    let chunks = path.utf8_chunks().flat_map(|chunk| {
        chunk.valid().chars().chain(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER))
    });
    chunks.map(escape).collect()
}
