//! `fs-agent why`: explains the latest refusals of the run that it is in.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde_json::json;

use super::policy::{Format, conclude};
use crate::client::enclosing;
use crate::events::Event;

/// Inside a run, explain its latest refusals, oldest first
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  fs-agent run --deny .env -- sh -c 'cat .env || fs-agent why'")]
pub(super) struct WhyArgs {
    #[command(flatten)]
    format: Format,
}

impl WhyArgs {
    pub(super) fn run(&self) -> ExitCode {
        conclude(|output| self.explain(output).map(|()| true))
    }

    fn explain(&self, output: &mut String) -> Result<()> {
        let runs = enclosing()?;
        ensure!(
            !runs.is_empty(),
            "this is not inside a run that records refusals; `fs-agent check` judges any path"
        );
        let mut refusals: Vec<_> = runs.into_iter().flat_map(|run| run.refusals).collect();
        refusals.sort_by_key(Event::occurred_at);
        if refusals.is_empty() && !self.format.json {
            output.push_str("this run has been refused nothing\n");
        }
        for refusal in &refusals {
            let advice = advice(refusal);
            let text = format_args!("{}\n  {advice}\n", refusal.summary());
            self.format.either(output, text, &json!({"event": refusal, "advice": advice}))?;
        }
        Ok(())
    }
}

/// What the refused program, or the model behind it, can do next.
fn advice(refusal: &Event) -> &'static str {
    match (refusal.text("errno"), refusal.text("reason"), refusal.text("list")) {
        (Some("EXDEV"), ..) => "Copy it instead, so that each file is judged.",
        (_, Some("policy"), Some("deny" | "host.deny")) => {
            "The path is closed on purpose. Do without it, or ask the user."
        }
        (_, Some("policy"), Some("protect")) => {
            "The path is read-only on purpose. Ask the user to make this change."
        }
        (_, Some("hard_link"), _) => {
            "Write a new file and rename it over this one, as sed -i does."
        }
        (_, Some("git_object"), _) => "Commits are kept on purpose. Leave git gc to the user.",
        (_, Some("policy" | "foreign_socket" | "private"), _) => {
            "Nothing grants this. The user can add a grant for the next run."
        }
        _ => "No rule can allow this, so trying again will not help.",
    }
}
