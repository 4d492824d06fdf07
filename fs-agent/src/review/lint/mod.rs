//! Finds rules that probably do not do what their author meant.

mod files;
mod logic;
mod missing;
mod spelling;

use std::fmt;

use serde::Serialize;

pub(crate) use self::missing::package_hooks;
use super::Tone;
use super::scan::{Entry, beneath, scan};
use crate::confinement::{Confinement, List};
use crate::policy::pattern::byte_set;
use crate::policy::{CompileError, Pattern, Rule, Source};
use crate::text::quoted;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// Something is less guarded than it looks, or a tool will break.
    Warning,
    /// It may well be meant.
    Note,
}

/// One thing to look at.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// The kind of finding, as a stable word.
    pub code: &'static str,
    /// The pattern at fault, if there is one.
    pub rule: Option<String>,
    /// Where it was written.
    pub source: Option<Source>,
    /// What is wrong and what to do, safe to show in a terminal.
    pub message: String,
}

/// All findings, warnings first.
#[derive(Clone, Debug, Serialize)]
pub struct Lint {
    /// The findings.
    pub findings: Vec<Finding>,
}

/// A rule of the workspace, and its list.
#[derive(Clone, Copy)]
struct Listed<'a> {
    list: List,
    layer: usize,
    rule: &'a Rule,
}

impl Listed<'_> {
    fn is_grant(self) -> bool {
        matches!(self.list, List::Read | List::Write)
    }

    /// The pattern for all that the rule applies to, its exceptions aside.
    fn reach(self) -> Pattern {
        let pattern = self.rule.pattern.clone();
        if self.is_grant() { pattern } else { pattern.subtree() }
    }

    /// A finding whose message is the rule followed by `rest`.
    fn finding(self, severity: Severity, code: &'static str, rest: impl fmt::Display) -> Finding {
        let (rule, source) = (self.rule.pattern.to_string(), self.rule.source.clone());
        let message = format!("{self} {rest}");
        Finding { severity, code, rule: Some(rule), source: Some(source), message }
    }
}

impl fmt::Display for Listed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.list.word(), quoted(self.rule.pattern.as_bstr()))
    }
}

/// The workspace's files, ready to be tried against many patterns.
struct Files {
    entries: Vec<Entry>,
    byte_sets: Vec<u128>,
}

impl Files {
    fn matching<'a>(&'a self, pattern: &'a Pattern) -> impl Iterator<Item = &'a Entry> {
        let entries = beneath(&self.entries, &pattern.split_literal().0);
        let start =
            entries.first().and_then(|first| self.entries.element_offset(first)).unwrap_or(0);
        let required = pattern.required_bytes();
        let likely = entries
            .iter()
            .zip(&self.byte_sets[start..])
            .filter(move |(_, set)| required & !**set == 0);
        likely.map(|(entry, _)| entry).filter(|entry| pattern.matches(&entry.path))
    }
}

impl Lint {
    /// Examines the policy, the workspace's files and its git repository. `progress` hears how many
    /// names have been listed.
    ///
    /// # Errors
    /// If some rules are too complex to compare.
    pub fn new(
        confinement: &Confinement,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Self, CompileError> {
        let policy = confinement.terms().policy();
        let mut rules = Vec::new();
        let bars = [(List::Deny, policy.written_deny()), (List::Protect, policy.protect())];
        for (list, bars) in bars {
            rules.extend(bars.iter().map(|rule| Listed { list, layer: 0, rule }));
        }
        for (list, layers) in [(List::Read, policy.read()), (List::Write, policy.write())] {
            for (layer, grants) in layers.iter().enumerate() {
                rules.extend(grants.iter().map(|rule| Listed { list, layer, rule }));
            }
        }
        let entries = scan(confinement.layout().workspace(), |_| true, progress);
        let files =
            Files { byte_sets: entries.iter().map(|e| byte_set(&e.path)).collect(), entries };

        let mut findings = Vec::new();
        let mut comparer = logic::Comparer::new(&rules, confinement.inside());
        // From the last, so that of two equal rules it is the later that is called needless.
        for (index, &listed) in rules.iter().enumerate().rev() {
            let misspelt = spelling::misspelt(listed, &files);
            let own = match misspelt.or_else(|| spelling::lookalike(listed, &files)) {
                Some(finding) => Some(finding),
                None => comparer.needless(index)?,
            };
            findings.extend(logic::idle_exceptions(listed)?);
            findings.extend(
                own.or_else(|| {
                    files::unsaveable(listed, comparer.example(index), confinement, &files)
                })
                .or_else(|| files::unmatched(listed, &files)),
            );
        }
        findings.reverse();
        findings.extend(files::hard_links(confinement, &files));
        findings.extend(files::in_git(confinement));
        findings.sort_by_key(|finding| finding.severity);
        Ok(Self { findings })
    }

    /// Whether any finding is more than a note.
    pub fn has_warnings(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Warning)
    }
}

impl fmt::Display for Lint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Rules for secrets' usual names and for tools' settings mostly wait for those to come, and
        // would bury the rest.
        let is_waiting = |finding: &&Finding| {
            let is_usual = |rule: &String| rule.starts_with("**/") || rule.starts_with(".git/");
            finding.code == "unmatched"
                && (finding.rule.as_ref().is_some_and(is_usual)
                    || finding.message.starts_with(List::Protect.word()))
        };
        let (waiting, others): (Vec<_>, Vec<_>) = self.findings.iter().partition(is_waiting);
        for Finding { severity, code, source, message, .. } in others {
            source.iter().try_for_each(|source| write!(f, "{source}: "))?;
            match severity {
                Severity::Warning => Tone::Middling.paint(f, "warning")?,
                Severity::Note => f.write_str("note")?,
            }
            writeln!(f, "[{code}]: {message}")?;
        }
        if !waiting.is_empty() {
            let rules = waiting.iter().flat_map(|finding| &finding.rule);
            let rules: Vec<String> = rules.map(|rule| quoted(rule).to_string()).collect();
            writeln!(f, "note[unmatched]: no file matches these yet: {}", rules.join(" "))?;
        }
        Ok(())
    }
}
