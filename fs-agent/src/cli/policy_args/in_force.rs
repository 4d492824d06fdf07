//! Decides between a project's policy file and its approved policy.
//!
//! A file that allows no more than the approved policy replaces it. Any other waits for `policy
//! approve`, so nothing that can change the file can widen the next run.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context as _, Result, bail};

use super::approval::{Approval, Approved, Consent};
use super::project::is_inside_a_project;
use super::{WORKSPACE_POLICY, shown};
use crate::client::enclosing;
use crate::confinement::User;
use crate::layout::Layout;
use crate::policy::{Policy, PolicyError, PolicyFile, Problem};
use crate::review::widening::first_widening;

/// A policy file that has been read.
pub(in crate::cli) struct OwnFile {
    pub policy: Policy,
    pub text: String,
}

impl OwnFile {
    /// The policy file of `folder`, if it has one. A link that leads nowhere is an error.
    pub fn read(folder: &Path, origin: &str) -> Result<Option<Self>> {
        let path = folder.join(WORKSPACE_POLICY);
        if path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(None);
        }
        if path.metadata().is_ok_and(|file| !file.is_file()) {
            bail!("{} is not a regular file", shown(origin.as_ref()));
        }
        let file = PolicyFile::read(&path, origin)?;
        Ok(Some(Self { policy: file.parse()?, text: file.text }))
    }
}

/// A policy, and how it stands.
#[derive(Clone, Debug, Default)]
pub struct Loaded {
    /// The rules.
    pub policy: Policy,
    /// Whether the project's first policy has host grants that the user has not approved.
    pub awaits_approval: bool,
    /// Whether the project's policy is kept outside the workspace, so that a run may change the file.
    pub is_kept: bool,
    /// Why the rules are not simply those of the file, a line for each cause.
    pub notices: Vec<String>,
}

/// One project's file and approval.
pub(super) struct InForce<'a> {
    pub folder: &'a Path,
    pub layout: &'a Layout,
    pub user: &'a User,
    /// Whether to record what takes effect. A command that only reports does not.
    pub records: bool,
    /// The command that approves the file, in backquotes.
    pub approve: String,
}

impl InForce<'_> {
    pub fn load(&self) -> Result<Loaded> {
        let approval = Approval::of(self.folder, self.user);
        let file = OwnFile::read(self.folder, WORKSPACE_POLICY);
        if !approval.exists() {
            return file?.map_or_else(|| Ok(Loaded::default()), |file| self.first(file, &approval));
        }
        // The attempt to read it would be refused, and listed.
        if is_inside_a_run()? {
            return self.nested(file);
        }
        let approved = match approval.read() {
            // A run under `landlock-only` cannot be asked.
            Err(error) if error.kind() == ErrorKind::PermissionDenied && may_be_in_a_run() => {
                return self.nested(file);
            }
            approved => approved.with_context(|| self.damaged(&approval))?,
        };
        let (policy, notice) = match file {
            Ok(Some(file)) if approved.is_from(&file.text) => (file.policy, None),
            Ok(Some(file)) => return self.changed(file, &approved, &approval),
            file => {
                let notice = format!(
                    "{}, so the approved policy stays in force{}; `fs-agent policy forget` drops it",
                    unusable(file)?,
                    saved_as(&approval)
                );
                (approved.policy().with_context(|| self.damaged(&approval))?, Some(notice))
            }
        };
        Ok(Loaded { policy, is_kept: true, notices: Vec::from_iter(notice), ..Loaded::default() })
    }

    fn damaged(&self, approval: &Approval) -> String {
        let record = approval.path().map(shown).unwrap_or_default();
        format!("cannot read the approved policy in {record}; {} replaces it", self.approve)
    }

    /// With no approved policy, only host grants can allow more than a run would have anyway.
    fn first(&self, file: OwnFile, approval: &Approval) -> Result<Loaded> {
        let awaits_approval =
            file.policy.has_host_grants() && !approval.has_v1_record(&file.policy);
        let mut loaded = Loaded { policy: file.policy, awaits_approval, ..Loaded::default() };
        // Only the user can make a project inside another, by `init` or `policy approve`.
        if is_inside_a_project(self.folder, self.user) || is_inside_a_run()? {
            return Ok(loaded);
        }
        if !self.records {
            return Ok(Loaded { is_kept: approval.path().is_ok(), ..loaded });
        }
        // One that is too complex could never be compared with the next.
        loaded.policy.compile()?;
        let kept = if awaits_approval {
            approval.keep(&loaded.policy.clone().without_host_grants(), None, Consent::Provisional)
        } else {
            approval.keep(&loaded.policy, Some(&file.text), Consent::Automatic)
        };
        note_outcome(&mut loaded, kept.and_then(|()| approval.save_text(&file.text)));
        Ok(loaded)
    }

    /// The enclosing run's policy holds anyway, and it alone decides what is open on the host.
    fn nested(&self, file: Result<Option<OwnFile>>) -> Result<Loaded> {
        if let Ok(Some(file)) = file {
            return Ok(Loaded { policy: file.policy, ..Loaded::default() });
        }
        let notice = format!(
            "{}, and the approved policy of {} is closed to this run, whose own policy holds",
            unusable(file)?,
            shown(self.folder)
        );
        Ok(Loaded { notices: vec![notice], ..Loaded::default() })
    }

    fn changed(&self, file: OwnFile, approved: &Approved, approval: &Approval) -> Result<Loaded> {
        let old = approved.policy().with_context(|| self.damaged(approval))?;
        file.policy.compile()?;
        let widening =
            |old: &Policy, new: &Policy| first_widening(old, new, self.layout, self.user);
        let mut loaded = Loaded { is_kept: true, ..Loaded::default() };
        let fault = match widening(&old, &file.policy) {
            Ok(None) => {
                loaded.policy = file.policy;
                if self.records {
                    let consent = match approved.consent() {
                        Consent::Provisional => Consent::Automatic,
                        consent => consent,
                    };
                    let kept = approval.keep(&loaded.policy, Some(&file.text), consent);
                    note_outcome(&mut loaded, kept);
                }
                return Ok(loaded);
            }
            Ok(Some(example)) => format!("allows more than the approved policy ({example})"),
            Err(error) => format!("cannot be compared with the approved policy ({error})"),
        };
        if approved.consent() == Consent::Provisional && file.policy.has_host_grants() {
            let mut policy = file.policy;
            // A container starts without that approval, and may have rewritten the file.
            if !matches!(widening(&old, &policy.clone().without_host_grants()), Ok(None)) {
                policy.merge(old);
            }
            return Ok(Loaded { policy, awaits_approval: true, ..loaded });
        }
        // Whoever adds a deny rule and a grant in one edit must not be left with the file open.
        let mut tighter = old.clone();
        tighter.add_bars(file.policy);
        let is_tighter = !matches!(widening(&tighter, &old), Ok(None));
        loaded.notices.push(format!(
            "{WORKSPACE_POLICY} {fault}, so the approved one stays in force{}{}; read the file, then \
             run {}",
            if is_tighter { ", with the new deny and protect rules" } else { "" },
            saved_as(approval),
            self.approve
        ));
        loaded.policy = if is_tighter { tighter } else { old };
        if is_tighter && self.records {
            let kept = approval.keep(&loaded.policy, None, approved.consent());
            note_outcome(&mut loaded, kept);
        }
        Ok(loaded)
    }
}

/// The part of a notice that says where the user's own text is.
fn saved_as(approval: &Approval) -> String {
    let file = approval.saved_text();
    file.map(|file| format!(" (your own file is saved as {})", shown(&file))).unwrap_or_default()
}

fn note_outcome(loaded: &mut Loaded, kept: std::io::Result<()>) {
    loaded.is_kept = kept.is_ok();
    loaded.notices.extend(kept.err().map(|error| {
        format!(
            "cannot keep a copy of the policy ({error}), so {WORKSPACE_POLICY} is read-only in this \
             run and a checkout could widen the next; set XDG_STATE_HOME to a writable folder"
        )
    }));
}

/// What is wrong with a file that git or a failed save has left without rules to go by. Any other
/// fault is an error, since it may be in a rule that the user has just added.
fn unusable(file: Result<Option<OwnFile>>) -> Result<String> {
    let Err(error) = file else {
        return Ok(format!("{WORKSPACE_POLICY} is missing"));
    };
    let state = match error.downcast_ref().map(|error: &PolicyError| &error.problem) {
        Some(Problem::Conflict) => "has a merge conflict",
        Some(Problem::Blank | Problem::NoRules) => "has no rules",
        _ => return Err(error),
    };
    Ok(format!("{WORKSPACE_POLICY} {state}"))
}

/// Every run has `no_new_privs`, and asking for that is far quicker than asking a daemon.
fn may_be_in_a_run() -> bool {
    rustix::thread::no_new_privs().unwrap_or(true)
}

pub(super) fn is_inside_a_run() -> Result<bool> {
    Ok(may_be_in_a_run() && !enclosing()?.is_empty())
}
