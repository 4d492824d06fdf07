//! Git's object stores in a workspace. A run can add to them, but cannot undo a commit that it did
//! not make.

use super::links::Links;
use super::terms::{Clause, Effect};
use super::{TermsError, paths};
use crate::layout::Layout;
use crate::policy::Pattern;

/// `.bare` is the usual name of a repository that keeps its worktrees beside it.
const GIT_FOLDERS: &[&str] =
    &[".git", ".git/lfs", ".git/modules/**", ".git/worktrees/*/modules/**", ".bare"];

/// What a git folder holds. `git gc` would copy every object and then fail to remove the old ones,
/// and git would start it again after each commit. Without its lock, it stops before that.
const CONTENTS: &[(Effect, &str, &str)] = &[
    // Not `objects` as a whole, which can also be the name of a submodule.
    (Effect::AddOnly, "objects/[0-9a-f][0-9a-f]", "git's objects"),
    (Effect::AddOnly, "objects/pack", "git's objects"),
    (Effect::AddOnly, "objects/info", "git's objects"),
    (Effect::Seal, "gc.pid.lock", "git gc removes objects, so run it outside"),
];

/// The clauses for each store that exists, under every name that links give it.
pub(super) fn clauses(layout: &Layout, links: &mut Links<'_>) -> Result<Vec<Clause>, TermsError> {
    let mut clauses = Vec::new();
    let mut route = |path: &[u8]| links.route(&paths::join(paths::workspace(layout), path));
    for folder in GIT_FOLDERS {
        let pattern =
            |name: &str| Pattern::literal(b"").join(format!("{folder}/{name}").as_bytes());
        if !route(&pattern("objects").split_literal().0)?.exists {
            continue;
        }
        for &(effect, name, why) in CONTENTS {
            let clause = Clause::new(effect, pattern(name), why.into());
            let (literal, tail) = clause.pattern.split_literal();
            clauses.extend(clause.along(&route(&literal)?, &literal, tail, layout));
        }
    }
    Ok(clauses)
}
