//! `fs-agent check`: what a run would be allowed, and by which rule.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::policy::{Format, conclude};
use super::policy_args::TaskPolicyArgs;
use crate::backend::landlock::Enclosure;
use crate::client::enclosing;
use crate::confinement::Confinement;
use crate::layout::Layout;
use crate::review::answer::{Answer, Question};

/// Say whether a run could read or write paths, and which rule decides
///
/// Links are followed as a run would follow them. Inside a run, and with no policy option, the
/// answer is that run's.
///
/// The status is 0 if every path is allowed, 1 if one is refused, and 2 on an error.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fs-agent check --deny .env read -- src/.env
  fs-agent check --policy policy.json --json write -- src/main.rs ~/.bashrc")]
pub struct Check {
    /// What to ask
    operation: Question,
    /// Relative paths start in the current folder if that is in the workspace, else at its root
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    policy: TaskPolicyArgs,
}

impl Check {
    /// Prints one line for each path.
    pub fn run(&self) -> ExitCode {
        conclude(|output| self.answer(output))
    }

    fn answer(&self, output: &mut String) -> Result<bool> {
        let policy = self.policy.options();
        let mut runs = if policy.is_given() { Vec::new() } else { enclosing_runs()? };
        let mut folder = std::env::current_dir().unwrap_or_default();
        if runs.is_empty() {
            let (terms, layout) = policy.load()?;
            let top = layout.workspace();
            let top = terms.worktree().map_or(top.into(), |worktree| worktree.path(top));
            if !folder.starts_with(&top) {
                folder = top;
            }
            runs.push(Confinement::new(terms, layout)?);
        }
        let mut all_allowed = true;
        for path in &self.paths {
            let answers =
                runs.iter().rev().map(|run| Answer::new(run, self.operation, &folder, path));
            let answers = answers.collect::<Result<Vec<_>, _>>()?;
            let answer =
                answers.iter().find(|answer| !answer.decision.allowed).unwrap_or(&answers[0]);
            all_allowed &= answer.decision.allowed;
            self.format.write(output, answer)?;
        }
        Ok(all_allowed)
    }
}

/// The runs that hold this process, outermost first. All of them must allow an access.
fn enclosing_runs() -> Result<Vec<Confinement>> {
    let compile =
        |run: Enclosure| Ok(Confinement::new(run.terms, Layout::here(run.workspace.as_ref())?)?);
    enclosing()?.into_iter().map(compile).collect()
}
