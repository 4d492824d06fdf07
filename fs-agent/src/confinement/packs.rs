//! What the terms need to keep a run from git's copies of denied files.

use sha2::{Digest, Sha256};

use super::terms::{Clause, Effect};
use super::{Terms, paths};
use crate::layout::Place;
use crate::policy::Pattern;

impl Terms {
    /// Closes the names in `folder` that match `glob`, for the reason `why`.
    pub fn close_names(&mut self, folder: &Place, glob: &str, why: &str) {
        self.clauses.push(Clause::new(Effect::Lost, inside(folder, glob), why.into()));
    }

    /// Whether [`Self::close_names`] has been called with these.
    pub fn closes_names(&self, folder: &Place, glob: &str) -> bool {
        let pattern = inside(folder, glob);
        self.clauses.iter().any(|it| it.effect == Effect::Lost && it.pattern == pattern)
    }

    /// Makes the names in `folder` that match `glob` an exception to each [`Self::close_names`] whose
    /// own glob ends in `closed`.
    pub fn spare_names(&mut self, folder: &Place, glob: &str, closed: &str) {
        let spared = inside(folder, glob);
        for clause in &mut self.clauses {
            if clause.effect == Effect::Lost
                && clause.pattern.is_absolute() == spared.is_absolute()
                && clause.pattern.as_bstr().ends_with(closed.as_bytes())
            {
                clause.except.push(spared.clone());
            }
        }
    }

    /// Keeps the run from changing the names in `folder` that match `glob`, for the reason `why`.
    pub fn guard_names(&mut self, folder: &Place, glob: &str, why: &str) {
        self.clauses.push(Clause::new(Effect::Protect, inside(folder, glob), why.into()));
    }

    /// A hash of the rules that decide which files of the workspace may be read. Runs that differ
    /// only in what they may write have the same one.
    pub fn read_digest(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        let mut add = |list: usize, pattern: &Pattern, except: &[Pattern]| {
            hash.update([list, except.len()].map(usize::to_le_bytes).concat());
            for text in except.iter().chain([pattern]).map(Pattern::as_bstr) {
                hash.update(text.len().to_le_bytes());
                hash.update(text);
            }
        };
        self.policy().deny().iter().for_each(|rule| add(0, &rule.pattern, &rule.except));
        for clause in &self.clauses {
            if clause.effect == Effect::Deny && !clause.pattern.is_absolute() {
                add(0, &clause.pattern, &clause.except);
            }
        }
        for (layer, rules) in self.policy().read().iter().enumerate() {
            for rule in rules {
                add(1 + layer, &rule.pattern, &[]);
            }
        }
        hash.finalize().into()
    }
}

fn inside(folder: &Place, glob: &str) -> Pattern {
    paths::literal(folder).join(glob.as_bytes())
}
