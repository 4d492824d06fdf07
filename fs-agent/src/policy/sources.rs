//! Carries where each rule was written to another process, so that its refusals cite the same line.
//!
//! The key `sources` has a line number, or `null`, for each of [`Policy::rules`]. A file's name
//! stands before the lines that are in it: `["fs-agent.toml", 2, 2, 5, "command line", null]`.

use std::sync::Arc;

use fs_common::PATH_MAX;
use serde::{Serialize, Serializer};

use super::document::{Node, Value};
use super::{Policy, Source};

pub(super) const FAULT: &str =
    "\"sources\" must list a line or null for each rule, after the name of that rule's file";

#[derive(Serialize)]
struct Sourced<'a> {
    #[serde(flatten)]
    policy: &'a Policy,
    sources: Vec<Mark<'a>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Mark<'a> {
    Origin(&'a str),
    Line(Option<u32>),
}

impl Policy {
    /// The JSON form with the rules' sources, which deserialising restores. A file cannot have them.
    pub fn sourced(&self) -> impl Serialize {
        let (mut sources, mut current) = (Vec::new(), None);
        for Source { origin, line } in self.rules().map(|rule| &rule.source) {
            if current.replace(origin) != Some(origin) {
                sources.push(Mark::Origin(origin));
            }
            sources.push(Mark::Line(*line));
        }
        Sourced { policy: self, sources }
    }

    /// [`Self::sourced`], for `#[serde(serialize_with)]`.
    ///
    /// # Errors
    /// The serializer's.
    pub fn serialize_sourced<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.sourced().serialize(serializer)
    }
}

/// Removes the sources from a document, if it has them.
pub(super) fn take(document: &mut Node) -> Option<Value> {
    let Value::Table(entries) = &mut document.value else { return None };
    let index = entries.iter().position(|entry| entry.key == "sources")?;
    Some(entries.remove(index).node.value)
}

/// Gives each rule its source. `None` if they do not fit.
pub(super) fn restore(policy: &mut Policy, sources: &Value) -> Option<()> {
    let Value::List(marks) = sources else { return None };
    let (mut rules, mut origin) = (policy.rules_mut(), None::<Arc<str>>);
    for mark in marks {
        let line = match &mark.value {
            // Each event repeats the name.
            Value::Text(name) if name.len() <= PATH_MAX => {
                origin = Some(name.as_str().into());
                continue;
            }
            Value::Number(line @ Some(_)) => *line,
            Value::Null => None,
            _ => return None,
        };
        rules.next()?.source = Source { origin: origin.clone()?, line };
    }
    let fits = rules.next().is_none();
    drop(rules);
    policy.derive_copies();
    fits.then_some(())
}
