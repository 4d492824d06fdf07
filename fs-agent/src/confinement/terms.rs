//! A policy together with everything that was looked up for it at launch.

use std::ffi::OsString;
use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;
use serde::{Deserialize, Serialize};

use super::caches::Caches;
use super::links::{Links, Route};
use super::temporary::Temporary;
use super::{List, Survey, TaskId, User, Worktree, host, object_stores, paths};
use crate::layout::{Layout, LayoutError, Place};
use crate::policy::rulebook::{Bar, PROTECT, USE};
use crate::policy::{Pattern, Policy, Rule, Source};
use crate::text::quoted;

/// Why a policy cannot be applied to a workspace.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TermsError {
    /// A path could not be examined.
    #[error("cannot look up {}", quoted(.0))]
    Lookup(BString, #[source] io::Error),
    /// The workspace is on a filesystem where no policy can be exact.
    #[error(transparent)]
    Layout(#[from] LayoutError),
    /// The task's worktree is missing, or is reached through a link.
    #[error("the task {0} has no worktree here; make it with `fs-agent task start {0}`")]
    NoWorktree(TaskId),
    /// A rule starts with `~`.
    #[error("{}: {} needs a home folder; set HOME", .0.source, quoted(.0.pattern.as_bstr()))]
    NoHome(Rule),
    /// An earlier run could have pointed the grant anywhere.
    #[error(
        "{}: {} leads through the link {}, which a run can replace; grant its target instead",
        rule.source, quoted(rule.pattern.as_bstr()), quoted(link)
    )]
    UntrustedLink {
        /// The grant.
        rule: Rule,
        /// The link.
        link: BString,
    },
}

/// What a grant outside the workspace allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// Listing one folder.
    List,
    /// Reading and executing.
    Read,
    /// Reading, and writing to what is there already.
    Data,
    /// Reading and every change.
    Write,
    /// Connecting to a socket.
    Connect,
}

impl Access {
    pub(super) fn rights(self) -> Rights {
        match self {
            Self::List | Self::Read => Rights::READ,
            Self::Data => Rights::READ.with(Rights::WRITE_DATA),
            Self::Write => USE,
            Self::Connect => Rights::CONNECT,
        }
    }
}

/// A host rule or default, made concrete.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// What it allows.
    pub access: Access,
    /// Where. Only a grant to connect may be in the workspace.
    pub pattern: Pattern,
    /// Where the policy asks for it. `None` for a default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
}

/// What a clause does to the paths that it covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Effect {
    Deny,
    Protect,
    HostDeny,
    /// Closed by default. Links may still be followed, and granted sockets reached.
    Close,
    /// Read-only by default.
    Seal,
    /// Takes nothing, but keeps its parents from becoming links.
    Pin,
    /// Takes all but following links, and has no effect on its parents.
    Lost,
    /// Closes what is private to its owner, unless the run made it.
    ClosePrivate,
    /// Keeps the same from being changed.
    SealPrivate,
    /// Lets files be added, but not changed or removed unless the run made them.
    AddOnly,
}

/// A bar that is not in the policy as it stands here.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Clause {
    pub effect: Effect,
    pub pattern: Pattern,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<Pattern>,
    /// The rule that it comes from, as written.
    pub rule: Pattern,
    pub source: Source,
}

impl Clause {
    pub fn new(effect: Effect, pattern: Pattern, source: Source) -> Self {
        Self { effect, rule: pattern.clone(), pattern, except: Vec::new(), source }
    }

    pub fn of(effect: Effect, rule: &Rule) -> Self {
        Self {
            except: rule.except.clone(),
            ..Self::new(effect, rule.pattern.clone(), rule.source.clone())
        }
    }

    pub fn bar(&self) -> Bar<'_> {
        let removes = match self.effect {
            Effect::Deny | Effect::HostDeny => Rights::ALL,
            Effect::Close => USE.with(Rights::FOLDER),
            Effect::Lost => Rights::ALL.without(Rights::FOLLOW),
            Effect::Protect | Effect::Seal => PROTECT,
            Effect::Pin => Rights::NONE,
            Effect::ClosePrivate => Rights::READ_PRIVATE.with(Rights::CHANGE_PRIVATE),
            Effect::SealPrivate => Rights::CHANGE_PRIVATE,
            Effect::AddOnly => Rights::CHANGE_EXISTING,
        };
        let pins_parents =
            !matches!(self.effect, Effect::Lost | Effect::ClosePrivate | Effect::SealPrivate);
        Bar { removes, pins_parents, pattern: &self.pattern, except: &self.except }
    }

    /// Whether it stands for a rule, and not for a default.
    pub fn is_rule(&self) -> bool {
        self.list() != List::Host
    }

    pub fn list(&self) -> List {
        match self.effect {
            Effect::Deny => List::Deny,
            Effect::Protect => List::Protect,
            Effect::HostDeny => List::HostDeny,
            _ => List::Host,
        }
    }

    /// The same clause for `tail` at `place`, which is another name for the folder `from`.
    pub fn moved(&self, from: &[u8], tail: &[u8], place: &Place) -> Self {
        let at = |tail: &[u8]| paths::literal(place).join(tail);
        let except = self.except.iter().flat_map(|exception| exception.tails(from));
        Self { pattern: at(tail), except: except.map(|tail| at(&tail)).collect(), ..self.clone() }
    }

    /// The clause at every name that `route`, the way to its folder `from`, gives that folder.
    pub fn along(&self, route: &Route, from: &[u8], tail: &[u8], layout: &Layout) -> Vec<Self> {
        // A link to `/dev/null` is how people switch a file off.
        let end = Some(&route.end).filter(|end| route.links.is_empty() || *end != "/dev/null");
        let places = route.stages.iter().chain(end).filter_map(|path| layout.locate(path));
        places.map(|place| self.moved(from, tail, &place)).collect()
    }

    /// The part of an absolute clause that lies in `folder`, under that folder's name `place`.
    pub fn within(&self, folder: &[u8], place: &Place) -> Vec<Self> {
        let tails = self.pattern.clone().subtree().tails(folder);
        tails.iter().map(|tail| self.moved(folder, tail, place)).collect()
    }
}

/// A policy and all that depends on the disk or the user, so that compiling needs neither.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    #[serde(serialize_with = "Policy::serialize_sourced")]
    policy: Policy,
    pub(super) clauses: Vec<Clause>,
    /// The grants of this run and of each run around it, outermost first. All of them must allow
    /// an access. In a container there are none, and nothing needs a grant.
    pub(super) hosts: Vec<Vec<Grant>>,
    /// The worktree that this run is kept to, and those of the runs around it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) worktrees: Vec<Worktree>,
    /// Whether a container that is as strong as the host's root is kept from starting.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    refuses_privileged: bool,
    #[serde(skip)]
    caches: Option<Caches>,
    #[serde(skip)]
    temporary: Option<Temporary>,
}

impl Terms {
    /// The terms of a run on this host: the defaults for the calling user, and the policy's `host`.
    ///
    /// # Errors
    /// If a path cannot be looked up, or a host rule cannot be enforced.
    pub fn for_host(policy: Policy, layout: &Layout) -> Result<Self, TermsError> {
        Self::for_user(policy, layout, &User::current())
    }

    /// As [`Self::for_host`], with the defaults for `user`.
    ///
    /// # Errors
    /// If a path cannot be looked up, or a host rule cannot be enforced.
    pub fn for_user(policy: Policy, layout: &Layout, user: &User) -> Result<Self, TermsError> {
        Self::for_survey(policy, layout, Survey::of(user.clone())?)
    }

    /// As [`Self::for_user`], where the defaults have just been looked up.
    ///
    /// # Errors
    /// The same.
    pub fn for_survey(
        policy: Policy,
        layout: &Layout,
        mut survey: Survey,
    ) -> Result<Self, TermsError> {
        layout.check_case(None)?;
        let mut clauses = linked(&policy, paths::workspace(layout), layout, &mut survey.links)?;
        clauses.extend(object_stores::clauses(layout, &mut survey.links)?);
        let host::Rules { grants, clauses, caches, temporary } =
            host::rules(policy.host(), clauses, layout, survey)?;
        Ok(Self {
            policy,
            clauses,
            hosts: vec![grants],
            worktrees: Vec::new(),
            refuses_privileged: false,
            caches: Some(caches),
            temporary,
        })
    }

    /// The terms of a container whose `/` is `root`. Outside the workspace it is left to its own
    /// mounts, except for what the policy denies there.
    ///
    /// # Errors
    /// If a path cannot be looked up, or `host.deny` has a rule that starts with `~`.
    pub fn for_container(
        policy: Policy,
        layout: &Layout,
        root: BorrowedFd<'_>,
    ) -> Result<Self, TermsError> {
        layout.check_case(Some(root))?;
        let mut links = Links::new(Some(root));
        let mut clauses = linked(&policy, paths::workspace(layout), layout, &mut links)?;
        clauses.extend(object_stores::clauses(layout, &mut links)?);
        clauses.extend(host::denied(policy.host(), None, layout, &mut links)?);
        Ok(Self {
            policy,
            clauses,
            hosts: Vec::new(),
            worktrees: Vec::new(),
            refuses_privileged: false,
            caches: None,
            temporary: None,
        })
    }

    /// These terms with those of `child`, in the same workspace, laid over them. Only what both
    /// allow is allowed, so the child's host grants add nothing. The layers of `self` come first.
    #[must_use]
    pub fn narrowed(mut self, child: Self) -> Self {
        self.policy.narrow(child.policy);
        self.clauses.extend(child.clauses);
        self.hosts.extend(child.hosts);
        self.worktrees.extend(child.worktrees);
        self
    }

    /// Keeps the run to `worktree`, and to what a commit on its branch changes in `.git`. `root` is
    /// the run's `/`, if it is a container's.
    ///
    /// # Errors
    /// If there is no such worktree, or a path cannot be looked up.
    pub fn keep_to(
        &mut self,
        worktree: &Worktree,
        layout: &Layout,
        root: Option<BorrowedFd<'_>>,
    ) -> Result<(), TermsError> {
        let mut links = Links::new(root);
        let route = links.route(paths::bytes(&worktree.path(layout.workspace())))?;
        if !route.exists || !route.links.is_empty() {
            return Err(TermsError::NoWorktree(worktree.task.clone()));
        }
        // Its links need not be those of the main checkout.
        self.clauses.extend(linked(&self.policy, &route.end, layout, &mut links)?);
        self.worktrees.push(worktree.clone());
        Ok(())
    }

    /// As [`Self::keep_to`] in a container, if a task of that `name` has a worktree. A controller
    /// also names tasks that have none, and those work in the main checkout.
    ///
    /// # Errors
    /// If a path cannot be looked up.
    pub fn for_task(
        mut self,
        name: Option<&str>,
        layout: &Layout,
        root: BorrowedFd<'_>,
    ) -> Result<Self, TermsError> {
        let worktree = name.and_then(|name| name.parse().ok());
        match worktree.map(|worktree| self.keep_to(&worktree, layout, Some(root))) {
            None | Some(Ok(()) | Err(TermsError::NoWorktree(_))) => Ok(self),
            Some(Err(error)) => Err(error),
        }
    }

    /// The worktree that the innermost run is kept to.
    pub fn worktree(&self) -> Option<&Worktree> {
        self.worktrees.last()
    }

    /// Keeps the run from changing `place`. It does not count in the version.
    pub fn guard(&mut self, place: &Place) {
        let source = "a file that governs or records the run".into();
        self.clauses.push(Clause::new(Effect::Protect, paths::literal(place), source));
    }

    /// Closes `place` for the reason `why`. It does not count in the version.
    pub fn close(&mut self, place: &Place, why: &str) {
        let source = why.into();
        self.clauses.push(Clause::new(Effect::Lost, paths::literal(place), source));
    }

    /// As [`Self::guard`], for the file at `path`, which need not exist, and for each link that
    /// leads to it. A pipe or a device is left alone.
    ///
    /// # Errors
    /// If the path cannot be looked up.
    pub fn guard_file(&mut self, path: &Path, layout: &Layout) -> Result<(), TermsError> {
        if path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir()) {
            return Ok(());
        }
        let route = super::resolve(path)?;
        for place in route.stages.iter().chain([&route.end]).filter_map(|path| layout.locate(path))
        {
            self.guard(&place);
        }
        Ok(())
    }

    /// Keeps a container that is as strong as the host's root from starting.
    pub fn refuse_privileged(&mut self) {
        self.refuses_privileged = true;
    }

    /// See [`Self::refuse_privileged`].
    pub fn refuses_privileged(&self) -> bool {
        self.refuses_privileged
    }

    /// Lets the run connect to the socket at `place`, unless a rule denies it.
    pub fn allow_connect(&mut self, place: &Place) {
        for grants in &mut self.hosts {
            let pattern = paths::literal(place);
            grants.push(Grant { access: Access::Connect, pattern, source: None });
        }
    }

    /// The policy.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Whether paths outside the workspace are closed unless they are granted.
    pub fn governs_host(&self) -> bool {
        !self.hosts.is_empty()
    }

    /// What the innermost run is granted outside the workspace.
    pub fn grants(&self) -> &[Grant] {
        self.hosts.last().map_or(&[], Vec::as_slice)
    }

    /// Whether a rule of the policy holds outside the workspace: by `host.deny`, or through a link.
    pub fn reaches_outside(&self) -> bool {
        self.clauses.iter().any(|clause| clause.is_rule() && clause.pattern.is_absolute())
    }

    /// The patterns that take rights away outside the workspace, each after those rights.
    pub fn barred_outside(&self) -> impl Iterator<Item = (Rights, &Pattern)> {
        let bars = self.clauses.iter().map(Clause::bar).filter(|bar| bar.removes != Rights::NONE);
        bars.filter(|bar| bar.pattern.is_absolute()).map(|bar| (bar.removes, bar.pattern))
    }

    /// The first rule of the policy that is not simply a path with all beneath it, if there is one.
    pub fn irregular_rule(&self) -> Option<&Rule> {
        let policy = &self.policy;
        let bars = policy.deny().iter().chain(policy.protect()).chain(&policy.host().deny);
        let host = policy.host().read.iter().chain(&policy.host().write);
        let mut grants = policy.read().iter().chain(policy.write()).flatten().chain(host);
        let irregular = |rule: &&Rule| !rule.pattern.is_path() || !rule.except.is_empty();
        bars.into_iter().find(irregular).or_else(|| grants.find(irregular))
    }

    /// Makes the run's private package caches and its temporary folder ready, and returns the
    /// variables that lead to them. Terms that were deserialised have none.
    pub fn environment(&self) -> Vec<(OsString, OsString)> {
        let caches = self.caches.iter().flat_map(Caches::prepare);
        caches.chain(self.temporary.iter().flat_map(Temporary::prepare)).collect()
    }
}

/// The deny and protect rules again, wherever the links in their literal names lead from `top`.
fn linked(
    policy: &Policy,
    top: &[u8],
    layout: &Layout,
    links: &mut Links<'_>,
) -> Result<Vec<Clause>, TermsError> {
    let workspace = paths::workspace(layout);
    let deny = policy.written_deny().iter().map(|rule| (Effect::Deny, rule));
    let mut clauses = Vec::new();
    for (effect, rule) in deny.chain(policy.protect().iter().map(|rule| (Effect::Protect, rule))) {
        // Of the places where a rule for any depth applies, only the top is known without a scan.
        let text = rule.pattern.as_bstr();
        let at_top = Pattern::literal(b"").join(text.strip_prefix(b"**/").unwrap_or(text));
        let (folder, tail) = at_top.split_literal();
        let route = links.route(&paths::join(top, &folder))?;
        if route.links.is_empty() {
            continue;
        }
        for clause in Clause::of(effect, rule).along(&route, &folder, tail, layout) {
            if clause.pattern.is_absolute() {
                clauses.extend(clause.within(workspace, &Place::Workspace(b"".as_bstr().into())));
            }
            clauses.push(clause);
        }
    }
    Ok(clauses)
}
