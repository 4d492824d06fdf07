//! Turns a run's refusals into additions to its policy. It never proposes to lift a deny or
//! protect rule, or to open a credential file. Outside the workspace it proposes the narrowest
//! pattern that would have done, and nothing for a mere probe.

mod host;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use bstr::{BString, ByteSlice};
use fs_common::automaton::Rights;
use fs_common::rules::{Operation, Reason};
use serde::Serialize;

use super::Named;
use crate::confinement::{Confinement, List, User};
use crate::events::{Event, kind};
use crate::layout::Place;
use crate::policy::pattern::names;
use crate::policy::{Pattern, Rule, Source};
use crate::text::escaped;

/// With this many refused names in one folder, the folder is proposed instead.
const SIBLINGS: usize = 3;

/// A list that can be added to, with the index of its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Read(usize),
    Write(usize),
    HostRead,
    HostWrite,
    HostConnect,
}

/// Patterns to add to one list.
#[derive(Clone, Debug, Serialize)]
pub struct Addition {
    /// `read`, `write`, `host.read`, `host.write` or `host.connect`.
    pub list: &'static str,
    /// The layer, for the first two.
    pub layer: Option<usize>,
    /// Where that layer was written.
    pub source: Option<Source>,
    /// The patterns, which are valid in both JSON and TOML.
    pub patterns: BTreeSet<String>,
}

/// Refusals that should stay.
#[derive(Clone, Debug, Serialize)]
pub struct Kept {
    /// Why.
    pub why: String,
    /// How many different paths.
    pub paths: usize,
    /// The first of them.
    #[serde(flatten)]
    pub example: Named,
}

/// What would let a run do what it was refused.
#[derive(Clone, Debug, Serialize)]
pub struct Suggestion {
    /// What to add.
    pub additions: Vec<Addition>,
    /// What it would still be refused.
    pub kept: Vec<Kept>,
}

/// Gathers refusals, judging each again under today's policy.
pub struct Suggester<'a> {
    confinement: &'a Confinement,
    user: &'a User,
    /// For each path, whether a new name was wanted there, which may differ in the next run.
    wanted: BTreeMap<Target, BTreeMap<BString, bool>>,
    /// The folders outside the workspace that the run wanted to list.
    listed: BTreeSet<BString>,
    kept: BTreeMap<String, BTreeSet<BString>>,
}

impl<'a> Suggester<'a> {
    /// For the runs of `user` under `confinement`.
    pub fn new(confinement: &'a Confinement, user: &'a User) -> Self {
        let (wanted, listed, kept) = Default::default();
        Self { confinement, user, wanted, listed, kept }
    }

    /// Takes any event. Only a refusal that a grant could lift counts.
    pub fn add(&mut self, event: &Event) {
        let reasons = [Reason::Policy, Reason::ForeignSocket].map(|reason| Some(reason.word()));
        let mut operations = Operation::ALL.iter().copied();
        let operation =
            operations.find(|operation| event.text("operation") == Some(operation.word()));
        let Some(operation) = operation else { return };
        if event.kind() != kind::DENIED || !reasons.contains(&event.text("reason")) {
            return;
        }
        for key in ["path", "target"] {
            let Some(path) = event.name(key) else { continue };
            let is_source = operation == Operation::Link && key == "path";
            let operation = if is_source { Operation::Read } else { operation };
            match &*path {
                b"." => self.refused(operation, &Place::Workspace(BString::default())),
                // A file of events may have been edited.
                path if path.contains(&0)
                    || names(path).any(|name| matches!(name, b"." | b"..")) => {}
                [b'/', ..] => self.refused(operation, &Place::Host((*path).into())),
                path => self.refused(operation, &Place::Workspace(path.into())),
            }
        }
    }

    fn refused(&mut self, operation: Operation, place: &Place) {
        let decision = self.confinement.explain(operation, place);
        let Some(right) = operation.needs().filter(|_| !decision.allowed) else { return };
        let (Place::Workspace(path) | Place::Host(path)) = place;
        let is_outside = matches!(place, Place::Host(_));
        let why = if decision.rule.is_some() && !(is_outside && decision.list == Some(List::Host)) {
            Some(decision.to_string())
        } else if is_outside {
            self.why_not(operation, right, path).map(str::to_owned)
        } else {
            None
        };
        if let Some(why) = why {
            self.kept.entry(why).or_default().insert(place.path().into());
            return;
        }
        let is_new = matches!(operation, Operation::Create | Operation::Rename | Operation::Link);
        let mut want = |target, path: &BString| {
            *self.wanted.entry(target).or_default().entry(path.clone()).or_default() |= is_new;
        };
        if right == Rights::CONNECT {
            let workspace = self.confinement.layout().workspace().as_os_str().as_encoded_bytes();
            let absolute = Place::Host(workspace.into()).join(path).path().into();
            want(Target::HostConnect, if is_outside { path } else { &absolute });
        } else if decision.list == Some(List::Host) {
            let target = if right == Rights::READ { Target::HostRead } else { Target::HostWrite };
            want(target, path);
            if operation == Operation::List {
                self.listed.insert(path.clone());
            }
        } else {
            let policy = self.confinement.terms().policy();
            let refuses = |layer: &Vec<Rule>| !layer.iter().any(|rule| rule.pattern.matches(path));
            let refusing =
                |layers| <[_]>::iter(layers).enumerate().filter(|(_, layer)| refuses(layer));
            refusing(policy.read()).for_each(|(index, _)| want(Target::Read(index), path));
            if right != Rights::READ {
                refusing(policy.write()).for_each(|(index, _)| want(Target::Write(index), path));
            }
        }
    }

    /// The fewest patterns that cover the refusals without reaching far past them.
    pub fn finish(self) -> Suggestion {
        let policy = self.confinement.terms().policy();
        let addition = |(&target, paths)| {
            let (list, layer) = match target {
                Target::Read(index) => ("read", Some((index, &policy.read()[index]))),
                Target::Write(index) => ("write", Some((index, &policy.write()[index]))),
                Target::HostRead => ("host.read", None),
                Target::HostWrite => ("host.write", None),
                Target::HostConnect => ("host.connect", None),
            };
            let source = layer.and_then(|(_, rules)| Some(rules.first()?.source.clone()));
            Addition {
                list,
                layer: layer.map(|layer| layer.0),
                source,
                patterns: self.cover(target, paths),
            }
        };
        let kept = self.kept.iter().filter_map(|(why, paths)| {
            Some(Kept {
                why: why.clone(),
                paths: paths.len(),
                example: Named(paths.first()?.clone()),
            })
        });
        Suggestion { additions: self.wanted.iter().map(addition).collect(), kept: kept.collect() }
    }

    fn cover(&self, target: Target, paths: &BTreeMap<BString, bool>) -> BTreeSet<String> {
        let mut siblings = BTreeMap::<&[u8], usize>::new();
        for path in paths.keys() {
            *siblings.entry(parent(path)).or_default() += 1;
        }
        if !matches!(target, Target::Read(_) | Target::Write(_)) {
            return self.cover_outside(target, paths, &siblings);
        }
        let roots = paths.iter().map(|(path, &is_new)| {
            let folder = parent(path);
            let is_busy = is_new || siblings[folder] >= SIBLINGS;
            if !folder.is_empty() && is_busy { folder } else { path.as_bytes() }
        });
        let mut roots: BTreeSet<&[u8]> = roots.collect();
        add_busy_folders(&mut roots);
        let is_covered =
            |path: &[u8]| path.find_iter("/").any(|end| end > 0 && roots.contains(&path[..end]));
        roots.iter().filter(|path| !is_covered(path)).map(|path| self.spell(path)).collect()
    }

    fn spell(&self, path: &[u8]) -> String {
        if path.is_empty() {
            // No pattern matches the root and nothing else.
            return "*".into();
        }
        let pattern = Pattern::literal(path);
        let on_disk = self.confinement.layout().workspace().join(path.to_path_lossy());
        let text = as_text(&if on_disk.is_file() { pattern } else { pattern.subtree() });
        let is_misread =
            text.starts_with(|first: char| "!~".contains(first) || first.is_whitespace());
        if is_misread { format!("./{text}") } else { text }
    }
}

/// `pattern` as both JSON and TOML read it.
fn as_text(pattern: &Pattern) -> String {
    let mut text = String::new();
    for chunk in pattern.as_bstr().utf8_chunks() {
        text += &chunk.valid().replace('{', "[{]").replace('\\', "?");
        text += &"?".repeat(chunk.invalid().len());
    }
    text
}

fn parent(path: &[u8]) -> &[u8] {
    path.rsplit_once_str("/").map_or(b"", |(parent, _)| parent)
}

/// Adds each folder below the top of the workspace that directly holds [`SIBLINGS`] of `roots`, or of
/// the folders that this adds.
fn add_busy_folders(roots: &mut BTreeSet<&[u8]>) {
    let mut counts = BTreeMap::<&[u8], usize>::new();
    let mut pending: Vec<&[u8]> = roots.iter().copied().collect();
    while let Some(folder) = pending.pop().map(parent) {
        let count = counts.entry(folder).or_default();
        *count += 1;
        if *count == SIBLINGS && !folder.is_empty() && roots.insert(folder) {
            pending.push(folder);
        }
    }
}

impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.additions.is_empty() {
            writeln!(f, "# Nothing to add.")?;
        }
        for Addition { list, layer, source, patterns } in &self.additions {
            match (layer, source) {
                (Some(layer), Some(source)) => {
                    writeln!(f, "# Add to {list} layer {layer} ({source}):")?;
                }
                (Some(layer), None) => writeln!(f, "# Add to {list} layer {layer}:")?,
                (None, _) => writeln!(f, "# Add to {list}:")?,
            }
            let patterns: Vec<String> = patterns.iter().map(|text| toml_string(text)).collect();
            writeln!(f, "{list} = [{}]", patterns.join(", "))?;
        }
        for Kept { why, paths, example } in &self.kept {
            let more = if *paths > 1 { format!(" and {} more", paths - 1) } else { String::new() };
            writeln!(f, "# Still refused, {example}{more}: {why}")?;
        }
        Ok(())
    }
}

/// `text` in quotes, with TOML's escapes for whatever a terminal might act on.
fn toml_string(text: &str) -> String {
    let spell = |char: char| {
        let plain = char.to_string();
        let is_safe = char != '"' && escaped(&plain).to_string() == plain;
        if is_safe { plain } else { format!("\\U{:08X}", u32::from(char)) }
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}
