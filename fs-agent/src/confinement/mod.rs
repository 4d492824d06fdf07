//! A policy applied to one workspace: links resolved, host rules made concrete, and both compiled.

#![forbid(unsafe_code)]

mod approval;
mod caches;
mod decision;
mod defaults;
mod host;
mod links;
mod object_stores;
mod packs;
mod paths;
mod settings;
mod temporary;
mod terms;
mod user;
mod worktrees;

use std::sync::OnceLock;

use bstr::BString;
use fs_common::automaton::{Rights, State, Table};
use fs_common::rules::Standing;

pub use self::decision::{Decision, List};
pub use self::host::Survey;
pub use self::links::resolve;
pub use self::terms::{Access, Grant, Terms, TermsError};
use self::terms::{Clause, Effect};
pub use self::user::{User, state_folder};
use self::worktrees::Fence;
pub use self::worktrees::{BadTaskId, TaskId, WORKTREES, Worktree};
use crate::layout::{Layout, Place};
pub use crate::policy::CompileError;
use crate::policy::rulebook::{Bar, CHANGE, Layer, OWN, Rulebook};
use crate::policy::{Automaton, Pattern, Span, Version};

/// Sets the states of the outside automaton apart from those of the inside one.
const OUTSIDE: u32 = 1 << 31;
/// Plain paths of this length in all are far below every limit of the compiler.
const FEW_BYTES: usize = 8 << 10;

/// Everything that is needed to judge a run's operations.
#[derive(Debug)]
pub struct Confinement {
    terms: Terms,
    layout: Layout,
    version: OnceLock<Version>,
    inside: OnceLock<Result<Automaton, CompileError>>,
    outside: OnceLock<Result<Automaton, CompileError>>,
    /// Closes the workspace's absolute path, by which a file is named only if the anchor is lost.
    lost_anchor: Clause,
    fences: Vec<Fence>,
    /// For each bar, the bytes without which a path need not be tried against it.
    filters: OnceLock<Vec<u128>>,
}

impl Confinement {
    /// Compiles `terms`. Nothing is looked up.
    ///
    /// # Errors
    /// If an automaton would be too large.
    pub fn new(terms: Terms, layout: Layout) -> Result<Self, CompileError> {
        let confinement = Self::lazy(terms, layout);
        confinement.compile_inside()?;
        confinement.compile_outside().map(|()| confinement)
    }

    /// As [`Self::new`], but each automaton is compiled when it is first needed, by whichever
    /// thread needs it. One that turns out too large gives no path any right.
    pub fn lazy(terms: Terms, layout: Layout) -> Self {
        let workspace = Pattern::literal(paths::workspace(&layout));
        let lost_anchor = Clause::new(Effect::Lost, workspace, "the workspace has moved".into());
        let fences = terms.worktrees.iter().map(Fence::new).collect();
        let (version, inside, outside, filters) = Default::default();
        Self { terms, layout, version, inside, outside, lost_anchor, fences, filters }
    }

    pub(crate) fn compile_inside(&self) -> Result<(), CompileError> {
        self.compiled_inside().as_ref().map(drop).map_err(Clone::clone)
    }

    pub(crate) fn compile_outside(&self) -> Result<(), CompileError> {
        self.compiled_outside().as_ref().map(drop).map_err(Clone::clone)
    }

    fn compiled_inside(&self) -> &Result<Automaton, CompileError> {
        self.inside.get_or_init(|| {
            let mut rules = Rulebook::of(self.terms.policy());
            rules.bars.extend(bars(&self.terms.clauses, false));
            let connect = |grants| layer(grants, Rights::CONNECT, Rights::CONNECT, false);
            rules.layers.extend(self.terms.hosts.iter().map(Vec::as_slice).map(connect));
            let is_open = rules.is_empty() && self.fences.is_empty();
            let roots = (!is_open).then(|| worktrees::roots(&rules, &self.fences));
            Automaton::with_roots(&rules, roots.as_ref())
        })
    }

    /// Whether [`Self::compile_outside`] cannot fail: the policy adds only a few paths to the defaults.
    pub(crate) fn is_plain_outside(&self) -> bool {
        let (grants, clauses) = (self.terms.hosts.iter().flatten(), self.terms.clauses.iter());
        let barred = clauses.clone().flat_map(|it| it.except.iter().chain([&it.pattern]));
        let patterns = grants.clone().map(|grant| &grant.pattern).chain(barred);
        patterns.map(|pattern| pattern.as_bstr().len()).sum::<usize>() <= FEW_BYTES
            && grants.filter(|it| it.source.is_some()).all(|it| it.pattern.is_path())
            && clauses
                .filter(|it| it.is_rule())
                .all(|it| it.pattern.is_path() && it.except.is_empty())
    }

    fn compiled_outside(&self) -> &Result<Automaton, CompileError> {
        self.outside.get_or_init(|| Automaton::new(&self.rules_outside()))
    }

    fn rules_outside(&self) -> Rulebook<'_> {
        let mut rules = Rulebook::default();
        rules.bars.extend(bars(&self.terms.clauses, true).chain([self.lost_anchor.bar()]));
        for grants in &self.terms.hosts {
            rules.layers.extend([
                layer(grants, Rights::READ.with(CHANGE), Rights::READ, true),
                layer(grants, CHANGE, Rights::WRITE_DATA, true),
                layer(grants, Rights::WRITE.with(Rights::SYMLINK), Rights::WRITE, true),
                layer(grants, Rights::CONNECT, Rights::CONNECT, true),
            ]);
        }
        rules
    }

    /// For a task's run, the same without the task's bounds: what the policy allows in any checkout.
    pub fn unfenced(&self) -> Option<Self> {
        self.terms.worktree()?;
        let mut terms = self.terms.clone();
        terms.worktrees.clear();
        Self::new(terms, self.layout.clone()).ok()
    }

    /// What was compiled.
    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    /// The workspace and its mounts.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The policy's version.
    pub fn version(&self) -> Version {
        *self.version.get_or_init(|| self.terms.policy().version())
    }

    /// The automaton for paths from the workspace root.
    pub fn inside(&self) -> &Automaton {
        self.compiled_inside().as_ref().unwrap_or_else(|_| Automaton::closed())
    }

    /// The automaton for paths from `/`.
    pub fn outside(&self) -> &Automaton {
        self.compiled_outside().as_ref().unwrap_or_else(|_| Automaton::closed())
    }

    fn find(&self, place: &Place) -> (&Automaton, State) {
        match place {
            Place::Workspace(path) => (self.inside(), self.inside().state_of(path)),
            Place::Host(path) => (self.outside(), self.outside().state_of(path)),
        }
    }

    /// The rights of `place`.
    pub fn rights(&self, place: &Place) -> Rights {
        let (automaton, state) = self.find(place);
        automaton.rights(state)
    }

    /// What the rules of [`fs_common::rules`] need to know about `place`.
    pub fn standing(&self, place: &Place) -> Standing {
        self.standing_among(&self.layout, place, Rights::ALL)
    }

    /// The same for the workspace as another process has it mounted. Rights that are not `needed`
    /// may be missing, and only with all of them can `beneath` be compared.
    pub fn standing_among(&self, layout: &Layout, place: &Place, needed: Rights) -> Standing {
        let anchor = layout.is_fixed(place);
        // A short command is over in less time than compiling would take.
        if let (Place::Host(path), None) = (place, self.outside.get())
            && OWN.contains(needed)
        {
            let rights = self.rules_outside().own_rights(path);
            return Standing { rights, beneath: State(u32::MAX), anchor };
        }
        let (automaton, state) = self.find(place);
        let side = if matches!(place, Place::Host(_)) { OUTSIDE } else { 0 };
        Standing {
            rights: automaton.rights(state),
            beneath: State(automaton.beneath(state).0 | side),
            anchor,
        }
    }

    /// The rights of the paths beneath `folder`. Beneath a folder of the host, the workspace counts
    /// as closed.
    pub fn span_beneath(&self, folder: &Place) -> Span {
        let (automaton, state) = self.find(folder);
        automaton.span_beneath(state)
    }

    /// Absolute paths, with no links in them and none beneath another, that hold everything outside
    /// the workspace that the run may execute. Some may not exist. In a container it is `/`.
    pub fn executable_roots(&self) -> Vec<BString> {
        let Some(grants) = self.terms.hosts.first() else { return vec!["/".into()] };
        let readable = grants.iter().filter(|it| matches!(it.access, Access::Read | Access::Write));
        let mut roots: Vec<BString> = readable
            .filter(|grant| grant.pattern.is_absolute())
            .map(|grant| grant.pattern.split_literal().0)
            .collect();
        roots.sort_unstable_by(|a, b| paths::path(a).cmp(paths::path(b)));
        roots.dedup_by(|later, earlier| paths::holds(earlier, later));
        roots
    }
}

fn bars(clauses: &[Clause], is_outside: bool) -> impl Iterator<Item = Bar<'_>> {
    clauses.iter().filter(move |it| it.pattern.is_absolute() == is_outside).map(Clause::bar)
}

/// The layer that takes `withholds` from every path to which none of `grants` gives `right`.
fn layer(grants: &[Grant], withholds: Rights, right: Rights, is_outside: bool) -> Layer<'_> {
    let grants = grants.iter().filter(|grant| grant.access.rights().contains(right));
    let patterns = grants.map(|grant| &grant.pattern).filter(|it| it.is_absolute() == is_outside);
    Layer { withholds, patterns: patterns.collect() }
}
