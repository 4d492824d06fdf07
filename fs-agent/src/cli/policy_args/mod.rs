//! The options that say which policy applies, and to which workspace.

mod approval;
mod in_force;
mod profile;
mod project;

use std::ffi::OsString;
use std::io::{ErrorKind, Write as _};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};

pub(super) use self::approval::{Approval, Consent};
use self::in_force::InForce;
pub use self::in_force::Loaded;
pub(super) use self::in_force::OwnFile;
use self::project::Project;
use crate::confinement::{Survey, Terms, TermsError, User, WORKTREES, Worktree};
use crate::layout::Layout;
use crate::policy::{Flags, Policy, cache};
use crate::text::quoted;

/// The workspace's own policy, which applies unless `--policy` names another.
pub const WORKSPACE_POLICY: &str = "fs-agent.toml";

/// Policy files and flags. They merge restrictively.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Policy", about = None, long_about = None)]
pub struct PolicyArgs {
    /// The folder that the rules are relative to [default: that of the nearest fs-agent.toml, or
    /// the current one]
    #[arg(long, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
    /// The worktree that a run is kept to. [`TaskPolicyArgs`] has the option for it.
    #[arg(skip)]
    pub task: Option<Box<Worktree>>,
    /// A JSON or TOML policy [default: the nearest fs-agent.toml]
    #[arg(long = "policy", value_name = "FILE")]
    pub policies: Vec<PathBuf>,
    /// Add the host rules of this profile. The one that is named as the command is added anyway
    #[arg(long = "profile", value_name = "NAME")]
    pub profiles: Vec<String>,
    /// The command that is to run, which chooses a profile.
    #[arg(skip)]
    pub command: Box<[OsString]>,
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
        PolicyArgs { task: self.task.clone().map(Box::new), ..self.policy.clone() }
    }

    /// The same, for a run of `command`.
    pub fn options_for(&self, command: &[OsString]) -> PolicyArgs {
        PolicyArgs { command: command.into(), ..self.options() }
    }
}

/// What the rules are read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A run. A policy file that takes effect becomes the approved policy.
    Launch,
    /// A report on what a run would be allowed. Nothing is recorded.
    Report,
    /// Advice on the policy file as it stands, approved or not.
    Advice,
}

impl PolicyArgs {
    /// Whether any of the options is given.
    pub fn is_given(&self) -> bool {
        let flags = [&self.read, &self.write, &self.protect, &self.deny];
        self.workspace.is_some()
            || self.task.is_some()
            || !self.policies.is_empty()
            || !self.profiles.is_empty()
            || flags.iter().any(|patterns| !patterns.is_empty())
    }

    /// The terms that a run on this host would have, and its workspace.
    ///
    /// # Errors
    /// If the workspace or a policy is unusable, or a first policy's host grants await approval.
    pub fn load(&self) -> Result<(Terms, Layout)> {
        self.load_for(Purpose::Report, |policy| policy, Survey::current)
    }

    /// The same for a run that is about to start.
    pub(super) fn load_from(
        &self,
        survey: impl FnOnce() -> Result<Survey, TermsError>,
    ) -> Result<(Terms, Layout)> {
        self.load_for(Purpose::Launch, |policy| policy, survey)
    }

    pub(super) fn load_for(
        &self,
        purpose: Purpose,
        change: impl FnOnce(Policy) -> Policy,
        survey: impl FnOnce() -> Result<Survey, TermsError>,
    ) -> Result<(Terms, Layout)> {
        let (loaded, layout) = self.open(purpose, &User::current())?;
        ensure!(
            !loaded.awaits_approval,
            "{WORKSPACE_POLICY} grants paths outside the workspace, and you have not approved these \
             rules; read it, then run `fs-agent policy approve --workspace {}`",
            shown(layout.workspace())
        );
        let terms = Terms::for_survey(change(loaded.policy), &layout, survey()?)?;
        Ok((self.complete(terms, &layout, loaded.is_kept)?, layout))
    }

    /// The workspace.
    ///
    /// # Errors
    /// If it is not a usable folder.
    pub fn layout(&self) -> Result<Layout> {
        Ok(Layout::here(&self.project(&User::current())?.workspace)?)
    }

    pub(super) fn project(&self, user: &User) -> Result<Project> {
        let around = self.task.as_ref().and_then(|_| project_around());
        match self.workspace.as_deref().or(around.as_deref()) {
            // If it cannot be looked up, making its layout will say why.
            Some(named) => Ok(Project::of(named.canonicalize().as_deref().unwrap_or(named), user)),
            None if self.policies.is_empty() => Project::around(&current_folder()?, user),
            None => Ok(Project::at(&current_folder()?)),
        }
    }

    /// Merges the project's policy, the files, the flags and the user's baseline, and adds the
    /// profiles that apply. It tells the user if the project's policy is not simply its file.
    pub(super) fn open(&self, purpose: Purpose, user: &User) -> Result<(Loaded, Layout)> {
        let project = self.project(user)?;
        let layout = Layout::here(&project.workspace)?;
        let mut loaded = if self.policies.is_empty() {
            self.of_project(&project, &layout, purpose, user)?
        } else {
            Loaded::default()
        };
        tell(&loaded.notices);
        let given = self.given(purpose, user)?;
        loaded.awaits_approval |= given.awaits_approval;
        loaded.policy.merge(given.policy);
        loaded.policy.merge(baseline(user)?);
        self.add_profiles(&mut loaded.policy, layout.workspace(), user)?;
        use_cache(&loaded.policy, user);
        Ok((loaded, layout))
    }

    fn of_project(
        &self,
        project: &Project,
        layout: &Layout,
        purpose: Purpose,
        user: &User,
    ) -> Result<Loaded> {
        let Project { folder, inner, .. } = project;
        if purpose == Purpose::Advice
            && inner.is_none()
            && let Some(OwnFile { policy, .. }) = OwnFile::read(folder, WORKSPACE_POLICY)?
        {
            return Ok(Loaded { policy, is_kept: true, ..Loaded::default() });
        }
        let approve = if self.workspace.is_some() || inner.is_some() {
            approve_in(folder)
        } else {
            "`fs-agent policy approve`".into()
        };
        let records = purpose == Purpose::Launch;
        let mut loaded = InForce { folder, layout, user, records, approve }.load()?;
        if let Some(inner) = inner {
            let relative = inner.strip_prefix(folder)?;
            let name = relative.join(WORKSPACE_POLICY);
            let origin = name.to_string_lossy();
            let own = OwnFile::read(inner, &origin)?.map(|file| file.policy).unwrap_or_default();
            let relative = relative.as_os_str().as_encoded_bytes();
            loaded.policy.narrow(own.beneath(relative, (*origin).into()));
            loaded.notices.push(format!(
                "{} is not approved, so the policy of {} holds as well; to make it a project of its \
                 own, read it, then run `fs-agent policy approve`",
                shown(&name),
                shown(folder)
            ));
        }
        Ok(loaded)
    }

    fn add_profiles(&self, policy: &mut Policy, workspace: &Path, user: &User) -> Result<()> {
        if policy.profiles().is_empty() && self.profiles.is_empty() {
            return Ok(());
        }
        let program = profile::program_name(&self.command, workspace);
        let program = program.filter(|&name| policy.profiles().contains_key(name));
        let mut folders = vec![workspace.to_owned()];
        folders.extend(self.task.as_ref().map(|worktree| worktree.path(workspace)));
        folders.extend(current_folder().ok().filter(|folder| folder.starts_with(workspace)));
        let mut names = self.profiles.iter().map(String::as_str).chain(program);
        names.try_for_each(|name| profile::apply(policy, name, &folders, user))
    }

    /// The rules of the files and flags that are given, for a container.
    ///
    /// # Errors
    /// If one of them is unreadable or has a fault.
    pub fn named(&self) -> Result<Policy> {
        ensure!(self.profiles.is_empty(), "a profile applies only to a run on this host");
        Ok(self.given(Purpose::Report, &User::current())?.policy)
    }

    fn given(&self, purpose: Purpose, user: &User) -> Result<Loaded> {
        let (mut policy, mut awaits_approval) = (Policy::default(), false);
        for path in &self.policies {
            // An earlier run may have written a project's own file.
            let Some(folder) =
                &Project::owner_of(path, user).filter(|_| purpose != Purpose::Advice)
            else {
                policy.merge(Policy::from_file(path)?);
                continue;
            };
            let (layout, records) = (&Layout::here(folder)?, purpose == Purpose::Launch);
            let own =
                InForce { folder, layout, user, records, approve: approve_in(folder) }.load()?;
            tell(&own.notices);
            awaits_approval |= own.awaits_approval;
            policy.merge(own.policy);
        }
        let Self { read, write, protect, deny, .. } = self;
        policy.merge(Policy::from_flags(Flags { read, write, protect, deny })?);
        Ok(Loaded { policy, awaits_approval, ..Loaded::default() })
    }

    /// The terms for `loaded`, which keep a run from widening the next.
    ///
    /// # Errors
    /// If a host rule cannot be enforced.
    pub fn terms(&self, loaded: Loaded, layout: &Layout, user: &User) -> Result<Terms> {
        self.complete(Terms::for_user(loaded.policy, layout, user)?, layout, loaded.is_kept)
    }

    fn complete(&self, mut terms: Terms, layout: &Layout, is_kept: bool) -> Result<Terms> {
        let own = (!is_kept).then(|| layout.workspace().join(WORKSPACE_POLICY));
        for path in self.policies.iter().chain(&own) {
            terms.guard_file(path, layout)?;
        }
        if let Some(worktree) = &self.task {
            terms.keep_to(worktree, layout, None)?;
        }
        Ok(terms)
    }
}

fn approve_in(folder: &Path) -> String {
    format!("`fs-agent policy approve --workspace {}`", shown(folder))
}

fn tell(notices: &[String]) {
    for notice in notices {
        _ = writeln!(std::io::stderr(), "fs-agent: {notice}");
    }
}

/// Keeps the automata in the state folder if `policy` may take long to compile. A host grant brings
/// the rules for all the usual secret names with it.
fn use_cache(policy: &Policy, user: &User) {
    let bars = policy.deny().len() + policy.protect().len();
    let is_large = bars >= cache::MIN_BARS || policy.host().grants().next().is_some();
    // Inside a run the folder is closed, and each attempt to read it would be listed.
    if is_large
        && in_force::is_inside_a_run().is_ok_and(|is_inside| !is_inside)
        && let Some(folder) = user.state_folder()
    {
        cache::keep_in(folder.join("compiled/v1"));
    }
}

/// The user's own rules. A link that leads nowhere is an error.
fn baseline(user: &User) -> Result<Policy> {
    let Some(path) = user.baseline_file() else { return Ok(Policy::default()) };
    // A service user often has the home folder of someone else, or none.
    let absent = [ErrorKind::NotFound, ErrorKind::NotADirectory, ErrorKind::PermissionDenied];
    if path.symlink_metadata().is_err_and(|error| absent.contains(&error.kind())) {
        return Ok(Policy::default());
    }
    ensure!(path.is_file(), "{} is not a regular file", shown(&path));
    let origin = user.abbreviate(path.as_os_str().as_encoded_bytes());
    Ok(Policy::from_named_file(&path, &origin.to_string())?)
}

fn current_folder() -> Result<PathBuf> {
    std::env::current_dir().context("cannot find the current folder")
}

/// `path` for a message.
pub(super) fn shown(path: &Path) -> String {
    quoted(path.as_os_str().as_encoded_bytes()).to_string()
}

/// The project, if the current folder is in one of its worktrees.
pub(super) fn project_around() -> Option<PathBuf> {
    let folder = std::env::current_dir().ok()?;
    // The outermost, because a task can make a folder of that name in its own worktree.
    let top = folder.ancestors().filter(|path| path.ends_with(WORKTREES)).last()?.parent()?;
    (!project::is_plain_subfolder(top, &User::current())).then(|| top.into())
}
