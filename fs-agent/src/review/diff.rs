//! Proves that one policy allows nothing more than another, or shows what it does allow.
//!
//! Only the two texts count: no file is looked at, so the answer is the same on every machine.

use std::collections::BTreeSet;
use std::fmt;

use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;
use serde::Serialize;

use super::Named;
use crate::policy::rulebook::{Bar, CHANGE, Layer, Rulebook, USE};
use crate::policy::{Automaton, CompileError, Pattern, Policy, Rule, Version};

/// A right that a policy can give on more paths than before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Reading in the workspace.
    Read,
    /// Writing in the workspace.
    Write,
    /// Making or removing a folder.
    Mkdir,
    /// Putting a link where a rule named a parent.
    Symlink,
    /// Following a link whose name was denied.
    Follow,
    /// Reading outside the workspace.
    HostRead,
    /// Writing outside the workspace.
    HostWrite,
    /// Connecting to a socket.
    HostConnect,
    /// A path that `host.deny` closed is back to the defaults.
    HostUndeny,
}

/// Each kind, its right, and the kind that makes it go without saying.
type Comparison = (Kind, Rights, Option<Kind>);

const INSIDE: &[Comparison] = &[
    (Kind::Read, Rights::READ, None),
    (Kind::Write, Rights::WRITE, None),
    (Kind::Mkdir, Rights::FOLDER, Some(Kind::Write)),
    (Kind::Symlink, Rights::SYMLINK, Some(Kind::Write)),
    (Kind::Follow, Rights::FOLLOW, Some(Kind::Read)),
];
const OUTSIDE: &[Comparison] = &[
    (Kind::HostRead, Rights::READ, None),
    (Kind::HostWrite, Rights::WRITE, None),
    (Kind::HostConnect, Rights::CONNECT, None),
    (Kind::HostUndeny, Rights::FOLLOW, None),
];

/// A path on which the new policy allows what the old one refuses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Widening {
    /// What it allows.
    pub kind: Kind,
    /// One of the shortest such paths.
    #[serde(flatten)]
    pub path: Named,
    /// The profile under which it is allowed, if it takes one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
}

/// How a new policy compares with an old one.
#[derive(Clone, Debug, Serialize)]
pub struct Diff {
    /// The old policy's version.
    pub old: Version,
    /// The new policy's version.
    pub new: Version,
    /// One for each kind and profile. If there are none, the new policy allows nothing more.
    pub widenings: Vec<Widening>,
}

impl Diff {
    /// Compares the two on every possible path.
    ///
    /// # Errors
    /// If either, or the two together, are too complex.
    pub fn new(old: &Policy, new: &Policy) -> Result<Self, CompileError> {
        let mut diff = Self { old: old.version(), new: new.version(), widenings: Vec::new() };
        diff.compare(&old.compile()?, &new.compile()?, INSIDE, None)?;
        diff.compare(&host(old)?, &host(new)?, OUTSIDE, None)?;
        let profiles: BTreeSet<_> = old.profiles().keys().chain(new.profiles().keys()).collect();
        for profile in profiles.into_iter().map(Some) {
            let [old, new] = [old, new].map(|policy| host(&policy.with_profile(profile)));
            diff.compare(&old?, &new?, OUTSIDE, profile)?;
        }
        Ok(diff)
    }

    fn compare(
        &mut self,
        old: &Automaton,
        new: &Automaton,
        kinds: &[Comparison],
        profile: Option<&String>,
    ) -> Result<(), CompileError> {
        for &(kind, right, implied_by) in kinds {
            if self.widenings.iter().any(|widening| Some(widening.kind) == implied_by) {
                continue;
            }
            let is_wider = |old: Rights, new: Rights| new.contains(right) && !old.contains(right);
            let at_root = || is_wider(old.rights_of(b""), new.rights_of(b"")).then(|| ".".into());
            let path: Option<BString> = old.witness(new, is_wider)?;
            let path =
                if kinds == INSIDE { path.or_else(at_root) } else { path.map(|p| spelt(&p)) };
            let is_known = |path: &Named| {
                self.widenings
                    .iter()
                    .any(|it| (it.kind, &it.path, &it.profile) == (kind, path, &None))
            };
            if let Some(path) = path.map(Named).filter(|path| !is_known(path)) {
                self.widenings.push(Widening { kind, path, profile: profile.cloned() });
            }
        }
        Ok(())
    }
}

/// The automaton of a policy's `host` alone. Since the home folder is not known, `~` and `/` are
/// two separate trees, with those two first names. So a grant never hides behind a deny that is
/// spelt the other way.
fn host(policy: &Policy) -> Result<Automaton, CompileError> {
    let rooted = |pattern: &Pattern| match pattern.as_bstr().strip_prefix(b"/") {
        Some(rest) => Pattern::literal(ROOT).join(rest),
        None => pattern.clone(),
    };
    let rules = |rules: &[Rule]| -> Vec<Rule> {
        let rule = |rule: &Rule| Rule {
            pattern: rooted(&rule.pattern),
            except: rule.except.iter().map(rooted).collect(),
            ..rule.clone()
        };
        rules.iter().map(rule).collect()
    };
    let host = policy.host();
    let [read, write, connect, deny] =
        [&host.read, &host.write, &host.connect, &host.deny].map(|r| rules(r));
    Automaton::new(&Rulebook {
        layers: vec![
            Layer::of(read.iter().chain(&write), USE),
            Layer::of(&write, CHANGE),
            Layer::of(&connect, Rights::CONNECT),
        ],
        bars: deny.iter().map(|rule| Bar::of(rule, Rights::ALL)).collect(),
    })
}

const ROOT: &[u8] = b"root";

/// The absolute or `~` path for one of the automaton of [`host`].
fn spelt(path: &[u8]) -> BString {
    match path.strip_prefix(ROOT) {
        Some([]) => "/".into(),
        rest => rest.unwrap_or(path).as_bstr().into(),
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.widenings.is_empty() {
            return writeln!(f, "{} allows nothing more than {}", self.new, self.old);
        }
        writeln!(f, "{} allows more than {}, for example:", self.new, self.old)?;
        self.widenings.iter().try_for_each(|widening| writeln!(f, "  {widening}"))
    }
}

impl fmt::Display for Widening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            Kind::Read | Kind::HostRead => "read",
            Kind::Write | Kind::HostWrite => "write",
            Kind::Mkdir => "make the folder",
            Kind::Symlink => "put a link at",
            Kind::Follow => "follow a link at",
            Kind::HostConnect => "connect to",
            Kind::HostUndeny => "whatever the host defaults allow on",
        };
        write!(f, "{what} {}", self.path)?;
        self.profile.iter().try_for_each(|profile| write!(f, ", in the profile {profile}"))
    }
}
