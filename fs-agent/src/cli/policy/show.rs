//! `fs-agent policy show`.

use std::fmt::Write;

use anyhow::Result;

use super::output::{Format, Progress, terminal_safe};
use super::{PolicyArgs, Purpose, preview, rules};
use crate::confinement::Confinement;
use crate::policy::Policy;
use crate::review::outside::Outside;
use crate::review::tree::Tree;

/// Print the rules in their canonical form, what is open on the host, and each file's rights
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  fs-agent policy show --only tree
  fs-agent policy show --json > policy.json")]
pub struct Show {
    /// Print one part [default: all, or with --json the rules, which load as a policy]
    #[arg(long, value_name = "PART")]
    only: Option<Part>,
    #[command(flatten)]
    policy: PolicyArgs,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Part {
    Rules,
    Host,
    Tree,
}

impl Show {
    pub fn write(&self, format: Format, output: &mut String) -> Result<()> {
        let mut progress = Progress::new();
        let mut tree =
            |confinement: &Confinement| Tree::new(confinement, &mut |names| progress.show(names));
        match self.only.or(format.json.then_some(Part::Rules)) {
            Some(Part::Rules) => {
                let policy = rules(&self.policy)?;
                format.either(output, pretty(&policy)?, &policy)
            }
            Some(Part::Host) => {
                format.write(output, &Outside::new(&preview(&self.policy, Purpose::Report)?.0))
            }
            Some(Part::Tree) => {
                format.write(output, &tree(&preview(&self.policy, Purpose::Report)?.0))
            }
            None => {
                let (confinement, awaits_approval) = preview(&self.policy, Purpose::Report)?;
                let rules = pretty(confinement.terms().policy())?;
                writeln!(output, "Rules, version {}:\n{rules}", confinement.version())?;
                if awaits_approval {
                    writeln!(
                        output,
                        "The host grants need `fs-agent policy approve` before a run.\n"
                    )?;
                }
                writeln!(
                    output,
                    "Outside the workspace, all is closed but:\n{}",
                    Outside::new(&confinement)
                )?;
                writeln!(output, "In the workspace:")?;
                format.write(output, &tree(&confinement))
            }
        }
    }
}

fn pretty(policy: &Policy) -> Result<String> {
    Ok(terminal_safe(&serde_json::to_string_pretty(policy)?) + "\n")
}
