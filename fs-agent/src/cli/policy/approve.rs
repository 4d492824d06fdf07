//! `fs-agent policy approve` and `forget`.

use std::fmt::Write as _;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use bstr::ByteSlice;
use serde_json::json;

use super::Format;
use crate::cli::policy_args::{Approval, Consent, OwnFile, PolicyArgs, WORKSPACE_POLICY, shown};
use crate::confinement::{User, resolve};
use crate::policy::{Host, Policy};
use crate::review::diff::Diff;
use crate::text::quoted;

pub(super) fn approve(
    workspace: Option<PathBuf>,
    format: Format,
    output: &mut String,
) -> Result<()> {
    let user = User::current();
    let project = PolicyArgs { workspace, ..PolicyArgs::default() }.project(&user)?;
    let Some(OwnFile { policy, text }) = OwnFile::read(project.nearest(), WORKSPACE_POLICY)? else {
        bail!(
            "the workspace has no {WORKSPACE_POLICY}; another file given with --policy needs no approval"
        );
    };
    policy.compile()?;
    let approval = Approval::of(project.nearest(), &user);
    // A damaged one is simply replaced.
    let old = approval.read().and_then(|old| old.policy()).ok();
    let diff = old.and_then(|old| Diff::new(&old, &policy).ok());
    // The record comes last, so that no failure leaves the policy approved.
    let keep = |()| approval.keep(&policy, Some(&text), Consent::Explicit);
    approval.save_text(&text).and_then(keep).context("cannot record the approval")?;

    let mut report = format!("approved {} for {}\n", policy.version(), shown(project.nearest()));
    if let Some(diff) = diff.filter(|diff| !diff.widenings.is_empty()) {
        write!(report, "{diff}")?;
    }
    list_grants(&mut report, "It", policy.host())?;
    for (name, host) in policy.profiles() {
        list_grants(&mut report, &format!("The profile {name}"), host)?;
    }
    format.either(output, report, &json!({"version": policy.version(), "approved": policy}))
}

fn list_grants(report: &mut String, subject: &str, host: &Host) -> Result<()> {
    if host.grants().next().is_some() {
        writeln!(report, "{subject} allows outside the workspace:")?;
    }
    for (list, rules) in [("read", &host.read), ("write", &host.write), ("connect", &host.connect)]
    {
        for rule in rules {
            writeln!(report, "  {list} {}", quoted(rule.pattern.as_bstr()))?;
        }
    }
    Ok(())
}

pub(super) fn forget(workspace: Option<&Path>, format: Format, output: &mut String) -> Result<()> {
    let user = User::current();
    let folder: PathBuf = match workspace {
        // It may have been removed.
        Some(folder) => resolve(folder)?.end.to_path()?.into(),
        None => PolicyArgs::default().project(&user)?.folder,
    };
    let file = Policy::from_file(&folder.join(WORKSPACE_POLICY)).ok();
    let was_kept = Approval::of(&folder, &user).forget(file.as_ref());
    let was_kept = was_kept.context("cannot remove the approved policy")?;
    let done = if was_kept { "forgot the" } else { "there is no" };
    let report = format!("{done} approved policy of {}\n", shown(&folder));
    format.either(output, report, &json!({"forgotten": was_kept}))
}
