//! The rights of the files that are in a workspace now, folded where a folder's are all alike.

use std::fmt;

use bstr::ByteSlice;
use fs_common::automaton::Rights;
use fs_common::rules::Operation;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::scan::{Entry, beneath, scan};
use super::{Named, Tone};
use crate::confinement::{Confinement, Decision};
use crate::layout::Place;
use crate::text::quoted;

/// With more names than this that are just like their folder or each other, they are only counted.
const ALIKE_MAX: usize = 12;

/// The most that may be done to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Neither reading nor writing.
    Closed,
    /// Reading.
    Read,
    /// Reading and writing.
    Write,
}

impl Level {
    fn of(rights: Rights) -> Self {
        match (rights.contains(Rights::WRITE), rights.contains(Rights::READ)) {
            (true, _) => Self::Write,
            (_, true) => Self::Read,
            _ => Self::Closed,
        }
    }
}

/// One line of the tree.
#[derive(Clone, Debug, Serialize)]
pub struct Line {
    /// The path, `.` for the root.
    #[serde(flatten)]
    pub path: Named,
    /// Whether it is a folder.
    pub folder: bool,
    /// Its rights. What is in it and is not accounted for by another line has the same.
    pub access: Level,
    /// How many of the names directly in it are left out, if it is unfolded.
    pub others: usize,
    /// For a file, how many more beside it the same rule decides on, which are left out.
    pub siblings: usize,
    /// The rule that keeps it from the next level, or that makes it writable.
    pub decision: Decision,
}

/// The lines of the tree, each folder before its contents.
#[derive(Clone, Debug, Serialize)]
pub struct Tree(pub Vec<Line>);

impl Tree {
    /// Lists the folders in which rights can differ. `progress` hears how many names are done.
    pub fn new(confinement: &Confinement, progress: &mut dyn FnMut(usize)) -> Self {
        let automaton = confinement.inside();
        let spans = std::cell::RefCell::new(FxHashMap::default());
        let can_differ = |folder: &[u8]| {
            let state = automaton.state_of(folder);
            let span =
                *spans.borrow_mut().entry(state).or_insert_with(|| automaton.span_beneath(state));
            [span.all, span.any].map(Level::of) != [Level::of(automaton.rights_of(folder)); 2]
        };
        let entries = scan(confinement.layout().workspace(), can_differ, progress);
        let level = |path: &[u8]| Level::of(automaton.rights_of(path));

        let decide = |path: &[u8]| {
            let is_closed = level(path) == Level::Closed;
            let operation = if is_closed { Operation::Read } else { Operation::Write };
            confinement.explain(operation, &Place::Workspace(path.into()))
        };

        let mut lines = Vec::new();
        let mut pending = vec![(b"".as_slice(), true, entries.as_slice(), 0)];
        while let Some((path, folder, inside, siblings)) = pending.pop() {
            let access = level(path);
            let is_alike = |entries: &[Entry]| entries.iter().all(|e| level(&e.path) == access);
            let mut children: Vec<_> =
                children(inside).map(|child| (is_alike(child), child)).collect();
            let alike = children.iter().filter(|(is_alike, _)| *is_alike).count();
            let is_folded = alike == children.len() && !path.is_empty();
            let is_most = alike > 1 && 2 * alike >= children.len();
            let hides = is_folded || alike > ALIKE_MAX || !path.is_empty() && is_most;
            children.retain(|(is_alike, _)| !(*is_alike && hides));

            lines.push(Line {
                path: Named(Place::Workspace(path.into()).path().into()),
                folder,
                access,
                others: if hides && !is_folded { alike } else { 0 },
                siblings,
                decision: decide(path),
            });
            let children: Vec<&[Entry]> = children.into_iter().map(|(_, child)| child).collect();
            for (child, siblings) in without_repeats(&children, decide).into_iter().rev() {
                pending.push((&child[0].path, child[0].kind.is_dir(), &child[1..], siblings));
            }
        }
        Self(lines)
    }
}

/// Of many files that one rule decides on, keeps the first, with the number of the others.
fn without_repeats<'a>(
    children: &[&'a [Entry]],
    decide: impl Fn(&[u8]) -> Decision,
) -> Vec<(&'a [Entry], usize)> {
    let cause =
        |child: &&[Entry]| (!child[0].kind.is_dir()).then(|| decide(&child[0].path).to_string());
    let causes: Vec<Option<String>> = children.iter().map(cause).collect();
    let mut counts = FxHashMap::<&String, usize>::default();
    for cause in causes.iter().flatten() {
        *counts.entry(cause).or_default() += 1;
    }
    counts.retain(|_, count| *count > ALIKE_MAX);
    let keep = |(&child, cause): (_, &Option<String>)| match cause
        .as_ref()
        .and_then(|c| counts.get_mut(c))
    {
        None => Some((child, 0)),
        Some(count) => Some((child, std::mem::take(count).checked_sub(1)?)),
    };
    children.iter().zip(&causes).filter_map(keep).collect()
}

/// Each name that is directly in a folder, followed by all that is beneath it.
fn children(mut inside: &[Entry]) -> impl Iterator<Item = &[Entry]> {
    std::iter::from_fn(move || {
        let child;
        (child, inside) = inside.split_at(beneath(inside, &inside.first()?.path).len());
        Some(child)
    })
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = |(index, line): (usize, &Line)| {
            let names = line.path.0.split_str("/");
            let indent = if index == 0 { 0 } else { 2 * names.clone().count() };
            let name = quoted(names.last().unwrap_or_default());
            let slash = if line.folder { "/" } else { "" };
            let others = match (line.others, line.siblings) {
                (0, 0) => String::new(),
                (0, siblings) => format!(" and {siblings} more"),
                (others, _) => format!(" (+{others} alike)"),
            };
            format!("{:indent$}{name}{slash}{others}", "")
        };
        let labels: Vec<String> = self.0.iter().enumerate().map(label).collect();
        let width = labels.iter().map(|label| label.chars().count()).max().unwrap_or(0).min(48);
        for (line, label) in self.0.iter().zip(labels) {
            match line.access {
                Level::Closed => Tone::Bad.paint(f, "--")?,
                Level::Read => Tone::Middling.paint(f, "r-")?,
                Level::Write => Tone::Good.paint(f, "rw")?,
            }
            match line.decision.list {
                Some(_) => writeln!(f, " {label:width$}  {}", line.decision)?,
                None => writeln!(f, " {label}")?,
            }
        }
        Ok(())
    }
}
