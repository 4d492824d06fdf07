//! Closes again what the grants would open but must not: credentials, the means of escape, other
//! workspaces' caches, and personal folders inside temporary ones.

use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;

use super::{Builder, placed};
use crate::confinement::caches::Caches;
use crate::confinement::paths::{self, holds};
use crate::confinement::terms::{Clause, Effect};
use crate::confinement::user::{AGENT_STATE, BASELINE, OWN_SETTINGS};
use crate::confinement::{Access, Grant, Terms, TermsError, defaults, settings};
use crate::layout::Place;
use crate::policy::secrets::SecretPatterns;
use crate::policy::{Pattern, Source};

/// The source of the clauses that close the usual names of secret files.
const SECRETS: &str = "the usual name of a secret; a grant that names it opens it";

/// Folders of other people's code, whose test keys and sample settings are no secrets.
const DEPENDENCIES: &[&str] = &["node_modules", "site-packages"];

impl Terms {
    /// Drops the clauses that close secret files under host grants, for a backend that knows only
    /// whole subtrees. Returns whether there were any.
    pub fn drop_secret_names(&mut self) -> bool {
        let count = self.clauses.len();
        self.clauses.retain(|clause| &*clause.source.origin != SECRETS);
        self.clauses.len() < count
    }
}

impl Builder<'_, '_> {
    pub(super) fn bar(&mut self, caches: &Caches) -> Result<(), TermsError> {
        for &entry in defaults::CREDENTIALS.iter().chain(AGENT_STATE) {
            self.bar_entry(Effect::Close, entry);
        }
        for &(entry, _) in defaults::MIXED {
            let text = self.user.entry(entry).map(|(path, _)| settings::read(paths::path(&path)));
            if text.is_some_and(|text| settings::holds_secrets(&text)) {
                self.bar_entry(Effect::Close, entry);
            }
        }
        self.bar_secret_names();
        self.open_baseline();
        for &entry in defaults::SEALED.iter().chain(OWN_SETTINGS) {
            self.bar_entry(Effect::Seal, entry);
        }
        let controls = self.layout.mounts().iter();
        for mount in
            controls.filter(|m| matches!(m.kind.as_bytes(), b"cgroup" | b"cgroup2" | b"bpf"))
        {
            if !self.is_sealed(&mount.point) {
                self.bar_default(Effect::Seal, Pattern::literal(&mount.point), |_, _| false)?;
            }
        }
        let own = |root: &[u8], _: &Grant| root == caches.folder();
        self.bar_default(Effect::Close, Pattern::literal(caches.parent()), own)?;
        for folder in std::mem::take(&mut self.exposed) {
            let is_meant =
                |root: &[u8], grant: &Grant| grant.source.is_some() || holds(&folder, root);
            self.bar_default(Effect::Close, Pattern::literal(&folder), is_meant)?;
            // An exception opens all beneath what it matches, and such a grant does not.
            let shallow = self.grants.iter().filter(|(root, grant)| {
                grant.source.is_some()
                    && holds(&folder, root)
                    && !grant.pattern.as_bstr().ends_with(b"/**")
            });
            for beneath in shallow.map(|it| it.1.pattern.clone().join(b"*")).collect::<Vec<_>>() {
                self.bar_default(Effect::Close, beneath, is_meant)?;
            }
            let is_writable =
                |root: &[u8], g: &Grant| is_meant(root, g) && g.access == Access::Write;
            self.bar_default(Effect::Seal, Pattern::literal(&folder), is_writable)?;
        }
        Ok(())
    }

    /// Lets a nested run read the user's baseline. The links that lead to it are sealed.
    fn open_baseline(&mut self) {
        let route = self.user.entry(BASELINE).and_then(|(path, _)| self.links.route(&path).ok());
        let place = route.filter(|it| it.exists).and_then(|it| self.layout.locate(&it.end));
        if let Some(Place::Host(path)) = place {
            let grant =
                Grant { access: Access::Read, pattern: Pattern::literal(&path), source: None };
            self.grants.push((path, grant));
        }
    }

    /// Closes the usual secret files in the folders that the policy grants.
    fn bar_secret_names(&mut self) {
        let opens_files = |grant: &Grant| matches!(grant.access, Access::Read | Access::Write);
        let grants = self.grants.iter().filter(|(_, grant)| opens_files(grant));
        let (written, by_default): (Vec<_>, Vec<_>) = grants.partition(|it| it.1.source.is_some());
        if written.is_empty() {
            return;
        }
        let secrets = SecretPatterns::get();
        let entries = defaults::CREDENTIALS
            .iter()
            .chain(AGENT_STATE)
            .filter_map(|entry| self.user.entry(entry));
        let credentials: Vec<_> = entries
            .filter_map(|(path, tail)| {
                Some(Pattern::literal(&self.links.route(&path).ok()?.end).join(tail))
            })
            .collect();
        let (named, wide): (Vec<_>, Vec<_>) = written.into_iter().partition(|(root, grant)| {
            grant.pattern.segments().any(|name| secrets.matches(name))
                || credentials.iter().any(|credential| credential.covers(root))
                || paths::path(root).is_file()
        });
        // One set of clauses for the home folder and one for the rest, however many grants there are.
        let (mut in_home, mut elsewhere) = (Vec::<&[u8]>::new(), Vec::<&[u8]>::new());
        for (root, _) in wide {
            let home = self.home.as_ref().filter(|home| *home != "/");
            if home.is_some_and(|home| holds(home, root)) {
                in_home.push(root);
            } else if !by_default.iter().any(|(open, _)| holds(open, root)) {
                elsewhere.push(root);
                in_home.extend(home.filter(|home| holds(root, home)).map(|home| home.as_bytes()));
            }
        }
        for top in [in_home, elsewhere].iter().filter_map(|roots| common_folder(roots)) {
            let beneath = |tail: &[u8]| Pattern::literal(top).join(tail);
            let mut except = Vec::new();
            let folders = DEPENDENCIES.iter().map(|name| format!("**/{name}/**"));
            except.extend(folders.map(|folder| beneath(folder.as_bytes())));
            let spared = named.iter().chain(&by_default).filter(|(root, _)| holds(top, root));
            except.extend(spared.map(|(_, grant)| grant.pattern.clone()));
            let source = Source::from(SECRETS);
            self.clauses.extend(secrets.rules.iter().map(|rule| {
                let samples = rule.except.iter().map(|it| beneath(it.as_bstr()));
                let clause =
                    Clause::new(Effect::Close, beneath(rule.pattern.as_bstr()), source.clone());
                Clause { except: except.iter().cloned().chain(samples).collect(), ..clause }
            }));
        }
    }

    fn is_sealed(&self, path: &[u8]) -> bool {
        let Some(Place::Host(path)) = self.layout.locate(path) else { return false };
        let mut seals = self.clauses.iter().filter(|it| it.effect == Effect::Seal);
        seals.any(|it| it.except.is_empty() && it.pattern.is_absolute() && it.pattern.covers(&path))
    }

    fn bar_entry(&mut self, effect: Effect, entry: &'static str) {
        let Some((path, tail)) = self.user.entry(entry) else { return };
        let Ok(route) = self.links.route(&path) else { return };
        // Most are beneath no grant, and so closed as it is.
        if route.links.is_empty()
            && let Some(Place::Host(path)) = self.layout.locate(&route.end)
            && self.grants_near(&path).next().is_none()
        {
            return;
        }
        let resolved = Pattern::literal(&route.end).join(tail);
        let is_named = |root: &[u8], grant: &Grant| {
            effect == Effect::Close && grant.source.is_some() && resolved.covers(root)
        };
        let clause = Clause::new(effect, resolved.clone(), self.source.clone());
        let clauses = clause.along(&route, &route.end, tail, self.layout);
        if self.grants.iter().any(|(root, grant)| is_named(root, grant)) {
            // A grant to read one must not let a wider grant write it.
            let sealed =
                clauses.iter().map(|clause| Clause { effect: Effect::Seal, ..clause.clone() });
            let is_writable =
                |root: &[u8], g: &Grant| is_named(root, g) && g.access == Access::Write;
            self.keep(sealed.collect(), false, is_writable);
        }
        self.keep(clauses, true, is_named);
    }

    fn bar_default(
        &mut self,
        effect: Effect,
        pattern: Pattern,
        spares: impl Fn(&[u8], &Grant) -> bool,
    ) -> Result<(), TermsError> {
        let clauses =
            placed(&Clause::new(effect, pattern, self.source.clone()), self.layout, self.links)?;
        self.keep(clauses, false, spares);
        Ok(())
    }

    /// The grants that open some file above, at or beneath `folder`.
    fn grants_near(&self, folder: &[u8]) -> impl Iterator<Item = &(BString, Grant)> {
        self.grants.iter().filter(|(root, grant)| {
            !matches!(grant.access, Access::List | Access::Connect)
                && (holds(root, folder) || holds(folder, root))
        })
    }

    /// Keeps the clauses that take away something that is granted, less the grants that `spares`.
    fn keep(
        &mut self,
        clauses: Vec<Clause>,
        in_workspace: bool,
        spares: impl Fn(&[u8], &Grant) -> bool,
    ) {
        for mut clause in clauses {
            if !clause.pattern.is_absolute() {
                if in_workspace {
                    self.clauses.push(clause);
                }
                continue;
            }
            let (folder, _) = clause.pattern.split_literal();
            let taken = if clause.effect == Effect::Seal { Rights::WRITE } else { Rights::READ };
            let mut matters = false;
            for (root, grant) in self.grants_near(&folder) {
                if spares(root, grant) {
                    clause.except.push(grant.pattern.clone());
                } else {
                    matters |= grant.access.rights().contains(taken);
                }
            }
            if matters {
                self.clauses.push(clause);
            }
        }
    }
}

/// The deepest folder that is or holds each of the absolute `roots`.
fn common_folder<'a>(roots: &[&'a [u8]]) -> Option<&'a [u8]> {
    let mut folders = paths::path(roots.first()?).ancestors().map(paths::bytes);
    folders.find(|folder| roots.iter().all(|root| holds(folder, root)))
}
