//! What a task expects to touch, and whether two tasks can meet there.

use std::cell::OnceCell;
use std::path::Path;

use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;
use serde::{Deserialize, Serialize};

use super::TaskError;
use crate::policy::pattern::GLOBSTAR;
use crate::policy::rulebook::{Layer, Rulebook, USE};
use crate::policy::{Automaton, Pattern, granted};

/// How a task means to use some paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// It relies on them.
    Read,
    /// It changes them.
    Write,
}

/// Paths that a task expects to use. A claim coordinates work, and grants nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claim {
    /// A glob, as in a grant.
    pub path: String,
    /// What is done there.
    pub access: Access,
}

impl Claim {
    /// Its patterns as a grant would have them.
    pub(super) fn spelt_out(&self) -> Result<Vec<Pattern>, TaskError> {
        granted(&self.path).map_err(|error| TaskError::Claim(self.path.clone(), error))
    }

    /// A plain last name covers what is beneath it unless it is a file, or else `README.md` would
    /// meet `**/*.rs`. Where nothing has that name yet, an extension makes it a file.
    pub(super) fn patterns(&self, root: &Path) -> Result<Vec<Pattern>, TaskError> {
        let mut patterns = self.spelt_out()?;
        if self.path.trim_end().ends_with(['/', '*']) {
            return Ok(patterns);
        }
        for pattern in &mut patterns {
            let Some(stem) = pattern.as_bstr().strip_suffix(b"/**") else { continue };
            let path = root.join(stem.to_path_lossy());
            if path.metadata().map_or(path.extension().is_some(), |found| !found.is_dir()) {
                *pattern = Pattern::literal(b"").join(stem);
            }
        }
        Ok(patterns)
    }
}

/// The patterns of those `claims` that have `access`. With no claims at all, a task may write
/// anywhere.
pub(super) fn patterns(
    claims: &[Claim],
    access: Access,
    root: &Path,
) -> Result<Vec<Pattern>, TaskError> {
    if claims.is_empty() && access == Access::Write {
        return Ok(vec![Pattern::literal(b"").subtree()]);
    }
    let mut patterns = Vec::new();
    for claim in claims.iter().filter(|claim| claim.access == access) {
        patterns.extend(claim.patterns(root)?);
    }
    patterns.sort_unstable();
    patterns.dedup();
    Ok(patterns)
}

/// The automaton that gives [`Rights::READ`] to the paths that one of `patterns` matches.
pub(super) fn automaton<'a>(
    patterns: impl IntoIterator<Item = &'a Pattern>,
) -> Result<Automaton, TaskError> {
    let layers = vec![Layer { withholds: USE, patterns: patterns.into_iter().collect() }];
    Ok(Automaton::new(&Rulebook { layers, bars: Vec::new() })?)
}

/// The paths that one of some patterns matches.
pub(super) struct Area {
    pub outlines: Vec<Outline>,
}

impl Area {
    pub fn new(patterns: Vec<Pattern>) -> Self {
        Self { outlines: patterns.into_iter().map(Outline::of).collect() }
    }

    /// A path in both.
    pub fn shared(&self, other: &Self) -> Result<Option<BString>, TaskError> {
        for ours in &self.outlines {
            for theirs in other.outlines.iter().filter(|theirs| ours.may_meet(theirs)) {
                if let Some(path) = ours.shared(theirs)? {
                    return Ok(Some(path));
                }
            }
        }
        Ok(None)
    }
}

/// A pattern and its plain parts, which settle most comparisons without an automaton.
pub(super) struct Outline {
    pub pattern: Pattern,
    /// The segments before the first `**`.
    leading: Vec<Ends>,
    /// Those after the last, from the end.
    trailing: Vec<Ends>,
    /// A path that probably matches.
    pub sample: Vec<u8>,
    /// The part of that which follows the first `**`.
    pub ending: Vec<u8>,
    /// Whether the pattern has no wildcard, so that only the sample matches.
    is_plain: bool,
    automaton: OnceCell<Box<Automaton>>,
}

/// What a segment has before its first wildcard and after its last. A plain name has a `/` at its
/// far end, which no other name can continue.
struct Ends(Vec<u8>, Vec<u8>);

impl Outline {
    pub fn of(pattern: Pattern) -> Self {
        let ends = |segment: &[u8]| {
            (segment != GLOBSTAR).then(|| {
                let marked = [b"/", segment, b"/"].concat();
                let head = marked.iter().take_while(|byte| !b"*?[".contains(byte));
                let tail = marked.iter().rev().take_while(|byte| !b"*?]".contains(byte));
                Ends(head.copied().collect(), tail.copied().collect())
            })
        };
        let sample = |skipped| {
            let names = pattern.segments().skip(skipped).filter(|&segment| segment != GLOBSTAR);
            let path = bstr::join("/", names).replace("*", "x").replace("?", "x");
            if path.is_empty() { b"x".into() } else { path }
        };
        let leading: Vec<Ends> = pattern.segments().map_while(ends).collect();
        Self {
            sample: sample(0),
            ending: sample(leading.len()),
            leading,
            trailing: pattern.segments().rev().map_while(ends).collect(),
            is_plain: pattern.as_bstr().find_byteset("*?[").is_none(),
            automaton: OnceCell::new(),
            pattern,
        }
    }

    /// Whether some path matches both, for two that [may meet](Self::may_meet).
    pub fn meets(&self, other: &Self) -> Result<bool, TaskError> {
        // A path of the second, followed by one of the first, matches both.
        let follows = |a: &Self, b: &Self| a.leading.is_empty() && b.trailing.is_empty();
        Ok(follows(self, other) || follows(other, self) || self.shared(other)?.is_some())
    }

    fn shared(&self, other: &Self) -> Result<Option<BString>, TaskError> {
        let (a, b) = (&self.sample[..], &other.sample[..]);
        let guesses: [&[&[u8]]; 4] = [&[a], &[b], &[a, &other.ending], &[b, &self.ending]];
        let mut guesses = guesses.iter().map(|parts| parts.join(&b'/'));
        let guess = guesses.find(|path| self.pattern.matches(path) && other.pattern.matches(path));
        if guess.is_some() || self.is_plain || other.is_plain {
            return Ok(guess.map(Into::into));
        }
        Ok(self.compiled()?.overlap(Rights::READ, other.compiled()?, Rights::READ)?)
    }

    fn compiled(&self) -> Result<&Automaton, TaskError> {
        if let Some(known) = self.automaton.get() {
            return Ok(known);
        }
        let new = automaton([&self.pattern])?.into();
        Ok(self.automaton.get_or_init(|| new))
    }

    /// `false` if the plain parts show that no path matches both.
    pub fn may_meet(&self, other: &Self) -> bool {
        let agree = |a: &[u8], b: &[u8]| a.iter().zip(b).all(|(a, b)| a == b);
        let leading = self.leading.iter().zip(&other.leading);
        let mut pairs = leading.chain(self.trailing.iter().zip(&other.trailing));
        pairs.all(|(a, b)| agree(&a.0, &b.0) && agree(&a.1, &b.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortcuts_agree_with_the_automata() {
        let names = ["a", "ab", "*", "a*", "*b", "?", "[ab]b", "a]", "**"];
        let longer = names.iter().flat_map(|a| names.iter().map(move |b| format!("{a}/{b}")));
        let texts =
            longer.flat_map(|text| [format!("**/{text}"), text]).chain(names.map(Into::into));
        let patterns: Vec<_> =
            texts.map(|text: String| Pattern::new(text.into()).unwrap()).collect();
        let areas: Vec<_> = patterns.iter().map(|it| Area::new(vec![it.clone()])).collect();
        let automata: Vec<_> = patterns.iter().map(|it| automaton([it]).unwrap()).collect();
        let met = crate::task::meetings::writers_met(&areas, &areas).unwrap();
        for (a, one) in patterns.iter().enumerate() {
            for (b, other) in patterns.iter().enumerate() {
                let exact = automata[a].overlap(Rights::READ, &automata[b], Rights::READ).unwrap();
                let shared = areas[a].shared(&areas[b]).unwrap();
                assert_eq!(
                    [shared.is_some(), met[a].contains(b)],
                    [exact.is_some(); 2],
                    "{one} {other}"
                );
            }
        }
    }
}
