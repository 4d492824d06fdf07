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
pub(crate) mod secrets;
mod sources;
mod spelling;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

pub use self::automaton::{Automaton, CompileError, MAX_TABLE_WORDS, Span};
pub(crate) use self::automaton::{Roots, cache};
pub use self::canonical::Version;
pub use self::error::{PolicyError, Problem};
pub use self::pattern::{Pattern, PatternError};
pub(crate) use self::reader::PolicyFile;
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

    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.deny.iter().chain(self.grants())
    }

    fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        [&mut self.deny, &mut self.read, &mut self.write, &mut self.connect].into_iter().flatten()
    }

    fn merge(&mut self, other: Self) {
        join(&mut self.read, other.read);
        join(&mut self.write, other.write);
        join(&mut self.connect, other.connect);
        join(&mut self.deny, other.deny);
    }
}

/// A validated policy. The default one restricts nothing in the workspace.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    read: Vec<Vec<Rule>>,
    write: Vec<Vec<Rule>>,
    /// The rules as written, then those for editors' copies.
    deny: Vec<Rule>,
    /// How many of `deny` are for editors' copies. `None` if the policy does not ask for them.
    copies: Option<usize>,
    protect: Vec<Rule>,
    host: Host,
    profiles: BTreeMap<String, Host>,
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

    /// [`Self::deny`] without the rules that `deny_editor_copies` adds.
    pub fn written_deny(&self) -> &[Rule] {
        &self.deny[..self.deny.len() - self.copies.unwrap_or(0)]
    }

    /// Whether editors' backup, swap and undo copies of denied names are denied too.
    pub fn denies_editor_copies(&self) -> bool {
        self.copies.is_some()
    }

    /// What is never writable, with all beneath it.
    pub fn protect(&self) -> &[Rule] {
        &self.protect
    }

    /// The rules for paths outside the workspace.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Further host rules, by name. Each holds only after [`Self::add_host`] is given it.
    pub fn profiles(&self) -> &BTreeMap<String, Host> {
        &self.profiles
    }

    /// Adds host rules, such as those of a profile.
    pub fn add_host(&mut self, host: Host) {
        self.host.merge(host);
    }

    /// The policy with the rules of that profile added, if it has one of that name.
    #[must_use]
    pub fn with_profile(&self, name: Option<&String>) -> Self {
        let mut policy = self.clone();
        policy.add_host(name.and_then(|name| self.profiles.get(name)).cloned().unwrap_or_default());
        policy
    }

    /// Whether it grants anything outside the workspace, in a profile or not.
    pub fn has_host_grants(&self) -> bool {
        self.profiles.values().chain([&self.host]).flat_map(Host::grants).next().is_some()
    }

    /// Whether there are no rules at all.
    pub fn is_empty(&self) -> bool {
        self.read.is_empty()
            && self.write.is_empty()
            && self.copies.is_none()
            && self.rules().next().is_none()
    }

    /// Every rule of every list, as written.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        let layers = self.read.iter().chain(&self.write).flatten();
        let hosts = [&self.host].into_iter().chain(self.profiles.values());
        layers.chain(self.written_deny()).chain(&self.protect).chain(hosts.flat_map(Host::rules))
    }

    /// The same rules, in the same order. Call [`Self::derive_copies`] after changing them.
    fn rules_mut(&mut self) -> impl Iterator<Item = &mut Rule> {
        let written = self.written_deny().len();
        let layers = self.read.iter_mut().chain(&mut self.write).flatten();
        let hosts = [&mut self.host].into_iter().chain(self.profiles.values_mut());
        let bars = self.deny[..written].iter_mut().chain(&mut self.protect);
        layers.chain(bars).chain(hosts.flat_map(Host::rules_mut))
    }

    fn drop_copies(&mut self) {
        self.deny.truncate(self.written_deny().len());
        self.copies = self.copies.map(|_| 0);
    }

    /// Brings the rules for editors' copies up to date.
    fn derive_copies(&mut self) {
        self.drop_copies();
        if let Some(count) = &mut self.copies {
            let mut copies: Vec<_> = self.deny.iter().flat_map(secrets::copy_rules).collect();
            *count = copies.len();
            self.deny.append(&mut copies);
        }
    }

    /// Adds the rules of `other`, so that in the workspace only what both allow is allowed. Host
    /// grants and profiles add up: for a policy that is not trusted with them, use [`Self::narrow`].
    pub fn merge(&mut self, mut other: Self) {
        self.host.merge(std::mem::take(&mut other.host));
        for (name, host) in std::mem::take(&mut other.profiles) {
            self.profiles.entry(name).or_default().merge(host);
        }
        self.narrow(other);
    }

    /// As [`Self::merge`], but leaves out the host grants and the profiles of `child`.
    pub fn narrow(&mut self, mut child: Self) {
        self.read.append(&mut child.read);
        self.write.append(&mut child.write);
        self.add_bars(child);
    }

    /// Adds only the `deny`, `protect` and `host.deny` rules of `other`.
    pub fn add_bars(&mut self, mut other: Self) {
        if !other.deny.is_empty() || other.copies.is_some() {
            self.drop_copies();
            other.drop_copies();
            self.copies = self.copies.or(other.copies);
            join(&mut self.deny, other.deny);
            self.derive_copies();
        }
        join(&mut self.protect, other.protect);
        join(&mut self.host.deny, other.host.deny);
    }

    /// The same policy with no host grant and no profile.
    #[must_use]
    pub fn without_host_grants(self) -> Self {
        let host = Host { deny: self.host.deny, ..Host::default() };
        Self { host, profiles: BTreeMap::new(), ..self }
    }

    /// This policy of `folder`, spelt for a workspace that holds that folder. It allows nothing in
    /// the rest of that workspace, and grants nothing on the host.
    #[must_use]
    pub fn beneath(mut self, folder: &[u8], source: Source) -> Self {
        let top = Pattern::literal(folder);
        let host = Host { deny: std::mem::take(&mut self.host.deny), ..Host::default() };
        for rule in self.rules_mut() {
            for pattern in rule.except.iter_mut().chain([&mut rule.pattern]) {
                *pattern = top.clone().join(pattern.as_bstr());
            }
        }
        (self.host, self.profiles) = (host, BTreeMap::new());
        let pattern = top.subtree();
        self.read.push(vec![Rule { pattern, except: Vec::new(), source, is_verbatim: false }]);
        self.derive_copies();
        self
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
