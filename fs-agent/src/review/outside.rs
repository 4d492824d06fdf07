//! What a run may use outside its workspace: the host defaults and the policy's `host`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use fs_common::automaton::Rights;
use serde::Serialize;

use crate::confinement::{Access, Confinement};
use crate::policy::Pattern;
use crate::policy::secrets::SecretPatterns;
use crate::text::quoted;

const WIDTH: usize = 100;
const INDENT: usize = 13;

/// What a pattern is in the report. The last three take from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
enum Heading {
    List,
    Read,
    WriteData,
    Write,
    Connect,
    NotPrivate,
    ReadOnly,
    Closed,
}

/// The concrete patterns, by what they allow or take away.
#[derive(Clone, Debug, Serialize)]
pub struct Outside(BTreeMap<Heading, BTreeSet<Pattern>>);

impl Outside {
    /// The rules of `confinement` for paths outside the workspace.
    pub fn new(confinement: &Confinement) -> Self {
        let mut lists = BTreeMap::<_, BTreeSet<_>>::new();
        for grant in confinement.terms().grants() {
            let heading = match grant.access {
                Access::List => Heading::List,
                Access::Read => Heading::Read,
                Access::Data => Heading::WriteData,
                Access::Write => Heading::Write,
                Access::Connect => Heading::Connect,
            };
            lists.entry(heading).or_default().insert(grant.pattern.clone());
        }
        for (removes, pattern) in confinement.terms().barred_outside() {
            let heading = match removes {
                _ if removes.contains(Rights::READ) => Heading::Closed,
                _ if removes.contains(Rights::WRITE) => Heading::ReadOnly,
                _ if removes.contains(Rights::READ_PRIVATE) => Heading::NotPrivate,
                _ => continue,
            };
            lists.entry(heading).or_default().insert(folded(pattern));
        }
        Self(lists)
    }
}

/// `pattern`, or one stand-in for all the usual names of secret files in its folder.
fn folded(pattern: &Pattern) -> Pattern {
    let (folder, tail) = pattern.split_literal();
    if tail.starts_with(b"**/")
        && SecretPatterns::get().rules.iter().any(|it| it.pattern.as_bstr() == tail)
    {
        return Pattern::literal(&folder).join(b"**/<secrets>");
    }
    pattern.clone()
}

impl fmt::Display for Outside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, patterns) in &self.0 {
            let heading = match heading {
                Heading::List => "list",
                Heading::Read => "read",
                Heading::WriteData => "write data",
                Heading::Write => "write",
                Heading::Connect => "connect",
                Heading::NotPrivate => "only public",
                Heading::ReadOnly => "never write",
                Heading::Closed => "closed",
            };
            write!(f, "{heading:INDENT$}")?;
            let mut column = INDENT;
            for pattern in patterns.iter().map(|pattern| quoted(pattern.as_bstr()).to_string()) {
                if column > INDENT && column + pattern.len() >= WIDTH {
                    write!(f, "\n{:INDENT$}", "")?;
                    column = INDENT;
                }
                write!(f, " {pattern}")?;
                column += pattern.len() + 1;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
