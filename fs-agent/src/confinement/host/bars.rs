//! Closes again what the grants would open but must not: credentials, the means of escape, other
//! workspaces' caches, and personal folders inside temporary ones.

use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;

use super::{Builder, placed};
use crate::confinement::caches::Caches;
use crate::confinement::paths::{self, holds};
use crate::confinement::terms::{Clause, Effect};
use crate::confinement::{Access, Grant, TermsError, defaults, settings};
use crate::layout::Place;
use crate::policy::Pattern;

impl Builder<'_, '_> {
    pub(super) fn bar(&mut self, caches: &Caches) -> Result<(), TermsError> {
        for &entry in defaults::CREDENTIALS {
            self.bar_entry(Effect::Close, entry);
        }
        for &(entry, _) in defaults::MIXED {
            let text = self.user.entry(entry).map(|(path, _)| settings::read(paths::path(&path)));
            if text.is_some_and(|text| settings::holds_secrets(&text)) {
                self.bar_entry(Effect::Close, entry);
            }
        }
        for &entry in defaults::SEALED {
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
            let is_writable =
                |root: &[u8], g: &Grant| is_meant(root, g) && g.access == Access::Write;
            self.bar_default(Effect::Seal, Pattern::literal(&folder), is_writable)?;
        }
        Ok(())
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
