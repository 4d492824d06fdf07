//! The options that say which policy applies, and to which workspace.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use crate::client::enclosing;
use crate::confinement::{Survey, Terms, TermsError, User, WORKTREES, Worktree};
use crate::layout::Layout;
use crate::policy::{Flags, Policy};
use crate::text::quoted;

/// The workspace's own policy, which applies unless `--policy` names another.
pub const WORKSPACE_POLICY: &str = "fs-agent.toml";

/// Policy files and flags. They merge restrictively.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Policy", about = None, long_about = None)]
pub struct PolicyArgs {
    /// The folder that the rules are relative to [default: the current folder]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// The worktree that a run is kept to. [`TaskPolicyArgs`] has the option for it.
    #[arg(skip)]
    pub task: Option<Worktree>,
    /// A JSON or TOML policy [default: fs-agent.toml in the workspace, if it is there]
    #[arg(long = "policy", value_name = "FILE")]
    pub policies: Vec<PathBuf>,
    /// Allow reading only these paths
    #[arg(long, value_name = "GLOB")]
    pub read: Vec<String>,
    /// Allow writing only these paths
    #[arg(long, value_name = "GLOB")]
    pub write: Vec<String>,
    /// Keep a path read-only; a bare name applies at any depth
    #[arg(long, value_name = "GLOB")]
    pub protect: Vec<String>,
    /// Refuse reading and writing a path; a bare name applies at any depth
    #[arg(long, value_name = "GLOB")]
    pub deny: Vec<String>,
}

/// The same, for a command that can work for a task.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub struct TaskPolicyArgs {
    #[command(flatten)]
    policy: PolicyArgs,
    /// Keep to the worktree of this task, which `fs-agent task start` has made
    #[arg(long, value_name = "ID")]
    task: Option<Worktree>,
}

impl TaskPolicyArgs {
    /// The options, with the task among them.
    pub fn options(&self) -> PolicyArgs {
        PolicyArgs { task: self.task.clone(), ..self.policy.clone() }
    }
}

/// The merged rules, and whether they may be used as they stand.
#[derive(Clone, Debug)]
pub struct Loaded {
    /// The rules of every file and flag.
    pub policy: Policy,
    /// Whether the workspace's own policy has host grants that the user has not approved.
    pub awaits_approval: bool,
}

impl PolicyArgs {
    /// Whether any of the options is given.
    pub fn is_given(&self) -> bool {
        let flags = [&self.read, &self.write, &self.protect, &self.deny];
        self.workspace.is_some()
            || self.task.is_some()
            || !self.policies.is_empty()
            || flags.iter().any(|patterns| !patterns.is_empty())
    }

    /// The terms of a run on this host, and its workspace.
    ///
    /// # Errors
    /// If the workspace or a policy is unusable, or host grants await approval.
    pub fn load(&self) -> Result<(Terms, Layout)> {
        self.load_from(Survey::current)
    }

    pub(super) fn load_from(
        &self,
        survey: impl FnOnce() -> Result<Survey, TermsError>,
    ) -> Result<(Terms, Layout)> {
        let (layout, survey) = (self.layout()?, survey()?);
        let policy = self.read(layout.workspace(), survey.user())?.approved(layout.workspace())?;
        Ok((self.complete(Terms::for_survey(policy, &layout, survey)?, &layout)?, layout))
    }

    /// The workspace.
    ///
    /// # Errors
    /// If it is not a usable folder.
    pub fn layout(&self) -> Result<Layout> {
        let around = self.task.as_ref().and_then(|_| project_around());
        Ok(Layout::here(self.workspace.as_deref().or(around.as_deref()).unwrap_or(Path::new(".")))?)
    }

    /// Reads the files and flags.
    ///
    /// # Errors
    /// If one of them is unreadable or has a fault.
    pub fn read(&self, workspace: &Path, user: &User) -> Result<Loaded> {
        let own = if self.policies.is_empty() { own_policy(workspace)? } else { None };
        if own.is_none()
            && self.policies.is_empty()
            && self.workspace.is_none()
            && self.task.is_none()
        {
            refuse_subfolder(workspace)?;
        }
        let mut policy = own.unwrap_or_default();
        let awaits_approval = !user.has_approved(workspace, &policy);
        policy.merge(self.named()?);
        Ok(Loaded { policy, awaits_approval })
    }

    /// The rules of the files and flags that are given, without the workspace's own.
    ///
    /// # Errors
    /// If one of them is unreadable or has a fault.
    pub fn named(&self) -> Result<Policy> {
        let mut policy = Policy::default();
        for path in &self.policies {
            policy.merge(Policy::from_file(path)?);
        }
        let Self { read, write, protect, deny, .. } = self;
        policy.merge(Policy::from_flags(Flags { read, write, protect, deny })?);
        Ok(policy)
    }

    /// The terms for `policy`, which keep a run from writing its own policy or the next run's.
    ///
    /// # Errors
    /// If a host rule cannot be enforced.
    pub fn terms(&self, policy: Policy, layout: &Layout, user: &User) -> Result<Terms> {
        self.complete(Terms::for_user(policy, layout, user)?, layout)
    }

    fn complete(&self, mut terms: Terms, layout: &Layout) -> Result<Terms> {
        for path in self.policies.iter().chain([&layout.workspace().join(WORKSPACE_POLICY)]) {
            terms.guard_file(path, layout)?;
        }
        if let Some(worktree) = &self.task {
            terms.keep_to(worktree, layout, None)?;
        }
        Ok(terms)
    }
}

impl Loaded {
    /// The policy, if it may be enforced.
    ///
    /// # Errors
    /// If it awaits approval.
    pub fn approved(self, workspace: &Path) -> Result<Policy> {
        if self.awaits_approval {
            bail!(
                "{WORKSPACE_POLICY} grants paths outside the workspace, and you have not approved \
                 these rules; read it, then run `fs-agent policy approve --workspace {}`",
                quoted(workspace.as_os_str().as_encoded_bytes())
            );
        }
        Ok(self.policy)
    }
}

/// The project, if the current folder is in one of its worktrees.
pub(super) fn project_around() -> Option<PathBuf> {
    let folder = std::env::current_dir().ok()?;
    // The outermost, because a task can make a folder of that name in its own worktree.
    Some(folder.ancestors().filter(|path| path.ends_with(WORKTREES)).last()?.parent()?.into())
}

/// Stops a user who is in a subfolder of their project, and would go without its policy unawares.
fn refuse_subfolder(workspace: &Path) -> Result<()> {
    // Anyone can leave such a file in `/tmp`. Root often works in another user's project.
    let is_own = |file: Metadata| {
        file.uid() == rustix::process::geteuid().as_raw()
            || workspace.metadata().is_ok_and(|folder| folder.uid() == file.uid())
    };
    let has_policy = |top: &&Path| top.join(WORKSPACE_POLICY).symlink_metadata().is_ok_and(is_own);
    match workspace.ancestors().skip(1).find(has_policy) {
        // Inside a run, that run's policy holds anyway.
        Some(top) if enclosing()?.is_empty() => bail!(
            "the project's {WORKSPACE_POLICY} does not apply from a subfolder; add `--workspace {}`, \
             or `--workspace .` to go without it",
            quoted(top.as_os_str().as_encoded_bytes())
        ),
        _ => Ok(()),
    }
}

/// The workspace's own policy, if it has one. A link that leads nowhere is an error.
pub(super) fn own_policy(workspace: &Path) -> Result<Option<Policy>> {
    let path = workspace.join(WORKSPACE_POLICY);
    if path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
        return Ok(None);
    }
    if path.metadata().is_ok_and(|file| !file.is_file()) {
        bail!("{WORKSPACE_POLICY} is not a regular file");
    }
    Ok(Some(Policy::from_named_file(&path, WORKSPACE_POLICY)?))
}
