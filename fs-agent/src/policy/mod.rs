//! What a run may read and write, and the compiler that turns it into one automaton.
//!
//! ```
//! use fs_agent::policy::Policy;
//! use fs_common::automaton::Rights;
//!
//! let policy = Policy::from_toml("deny = ['.env']", "example.toml")?;
//! let automaton = policy.compile()?;
//! assert!(automaton.rights_of(b"src/main.rs").contains(Rights::WRITE));
//! assert!(!automaton.rights_of(b"src/.env").contains(Rights::READ));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod automaton;
mod canonical;
mod document;
mod error;
pub(crate) mod pattern;
mod reader;
pub(crate) mod rulebook;
mod sources;
mod spelling;

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

pub(crate) use self::automaton::Roots;
pub use self::automaton::{Automaton, CompileError, MAX_TABLE_WORDS, Span};
pub use self::canonical::Version;
pub use self::error::{PolicyError, Problem};
pub use self::pattern::{Pattern, PatternError};
pub use self::reader::{Flags, MAX_FILE_BYTES, MAX_PATTERNS};
pub(crate) use self::spelling::granted;

/// Where a rule was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// A file's name, or words such as "command line".
    pub origin: Arc<str>,
    /// The line in that file, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
}

impl From<&str> for Source {
    fn from(origin: &str) -> Self {
        Self { origin: origin.into(), line: None }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::text::escaped(&*self.origin).fmt(f)?;
        self.line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

/// One entry of a list.
#[derive(Clone, Debug)]
pub struct Rule {
    /// What it matches.
    pub pattern: Pattern,
    /// What a deny or protect rule spares. Empty in a grant.
    pub except: Vec<Pattern>,
    /// Where it was written.
    pub source: Source,
    /// Whether it came from JSON, which has no shorthands.
    pub is_verbatim: bool,
}

/// Rules for absolute and `~` paths outside the workspace.
#[derive(Clone, Debug, Default)]
pub struct Host {
    /// Readable, besides the defaults.
    pub read: Vec<Rule>,
    /// Readable and writable, besides the defaults.
    pub write: Vec<Rule>,
    /// Sockets that the run may connect to.
    pub connect: Vec<Rule>,
    /// Closed, whatever grants them.
    pub deny: Vec<Rule>,
}

impl Host {
    /// The rules that add to the defaults.
    pub fn grants(&self) -> impl Iterator<Item = &Rule> {
        self.read.iter().chain(&self.write).chain(&self.connect)
    }
}

/// A validated policy. The default one restricts nothing in the workspace.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    read: Vec<Vec<Rule>>,
    write: Vec<Vec<Rule>>,
    deny: Vec<Rule>,
    protect: Vec<Rule>,
    host: Host,
}

impl Policy {
    /// The read layers. A readable path matches a rule in each.
    pub fn read(&self) -> &[Vec<Rule>] {
        &self.read
    }

    /// The write layers. A writable path is readable and matches a rule in each.
    pub fn write(&self) -> &[Vec<Rule>] {
        &self.write
    }

    /// What is neither readable nor writable, with all beneath it.
    pub fn deny(&self) -> &[Rule] {
        &self.deny
    }

    /// What is never writable, with all beneath it.
    pub fn protect(&self) -> &[Rule] {
        &self.protect
    }

    /// The rules for paths outside the workspace.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Whether there are no rules at all.
    pub fn is_empty(&self) -> bool {
        self.read.is_empty() && self.write.is_empty() && self.rules().next().is_none()
    }

    /// Every rule of every list.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        let layers = self.read.iter().chain(&self.write).flatten();
        let bars = self.deny.iter().chain(&self.protect).chain(&self.host.deny);
        layers.chain(bars).chain(self.host.grants())
    }

    /// The same rules, in the same order.
    fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        let Host { read, write, connect, deny } = &mut self.host;
        let bars = [&mut self.deny, &mut self.protect, deny];
        self.read
            .iter_mut()
            .chain(&mut self.write)
            .chain(bars)
            .chain([read, write, connect])
            .flatten()
    }

    /// Adds the rules of `other`, so that in the workspace only what both allow is allowed. Host
    /// grants add up: for a policy that is not trusted with them, use [`Self::narrow`].
    pub fn merge(&mut self, mut other: Self) {
        join(&mut self.host.read, std::mem::take(&mut other.host.read));
        join(&mut self.host.write, std::mem::take(&mut other.host.write));
        join(&mut self.host.connect, std::mem::take(&mut other.host.connect));
        self.narrow(other);
    }

    /// As [`Self::merge`], but leaves out the host grants of `child`.
    pub fn narrow(&mut self, child: Self) {
        self.read.extend(child.read);
        self.write.extend(child.write);
        join(&mut self.deny, child.deny);
        join(&mut self.protect, child.protect);
        join(&mut self.host.deny, child.host.deny);
    }

    /// The same policy with no `protect` rule.
    #[must_use]
    pub fn unprotected(self) -> Self {
        Self { protect: Vec::new(), ..self }
    }

    /// The automaton of the workspace rules as written, with no links resolved.
    ///
    /// # Errors
    /// If it would be too large.
    pub fn compile(&self) -> Result<Automaton, CompileError> {
        Automaton::new(&rulebook::Rulebook::of(self))
    }
}

/// Appends those of `more` that `rules` lacks.
fn join(rules: &mut Vec<Rule>, mut more: Vec<Rule>) {
    if more.is_empty() {
        return;
    }
    let known: FxHashSet<_> = rules.iter().map(|rule| (&rule.pattern, &rule.except)).collect();
    more.retain(|rule| !known.contains(&(&rule.pattern, &rule.except)));
    rules.append(&mut more);
}
