//! Sums up changes for the Journal, whose users load every event of a run.

use std::collections::{BTreeMap, HashMap};

use bstr::ByteSlice;
use jiff::Timestamp;
use serde_json::Value;

use crate::events::{Context, Event, Scope};

/// Folders that tools fill, wherever they are.
#[rustfmt::skip]
const GENERATED: &[&str] = &[
    ".bundle", ".cache", ".dart_tool", ".gradle", ".mypy_cache", ".next", ".nox", ".nuxt",
    ".parcel-cache", ".pnpm-store", ".pytest_cache", ".ruff_cache", ".svelte-kit", ".terraform",
    ".tox", ".turbo", ".venv", ".zig-cache", "CMakeFiles", "__pycache__", "_build",
    "bower_components", "node_modules", "site-packages",
];
/// The same, except below `src`, where these are ordinary names for source code.
const USUALLY_GENERATED: &[&str] =
    &["build", "coverage", "deps", "dist", "obj", "out", "target", "vendor", "venv"];
/// Changes that differ in one of these are not summed together.
const KEPT_APART: [&str; 4] = ["policy_version", "backend", "execution_identity", "reported_by"];

type Key<'a> = (&'a Scope, [Option<&'a Value>; 4], Vec<u8>);

/// The changes to one file, or within one folder.
struct Sum<'a> {
    order: usize,
    first_at: Timestamp,
    last: &'a Event,
    last_operation: &'a str,
    operations: BTreeMap<&'a str, u64>,
    count: u64,
    is_folder: bool,
}

/// One event of type `kind` for each file that `changes` name, or for the build or dependency
/// folder that holds it. The counts add up to the same total.
pub(super) fn sum(changes: &[Event], kind: &'static str) -> Vec<Event> {
    let mut sums: HashMap<Key, Sum> = HashMap::new();
    for event in changes {
        let (count, operation) = (event.tally().changes, event.text("operation").unwrap_or(""));
        let path = event.name("path").unwrap_or_default();
        let target = event.name("target");
        // A link or a rename counts at the new name, so a file that is saved by renaming is listed.
        let new_name = target.as_deref().unwrap_or(&path);
        let is_moved = operation == "rename" && summed_under(new_name) != summed_under(&path);
        let moved = is_moved.then_some((&*path, "renamed_away", 0));
        for (path, operation, counted) in moved.into_iter().chain([(new_name, operation, count)]) {
            let (under, order) = (summed_under(path), sums.len());
            let key = (event.scope(), KEPT_APART.map(|key| event.data().get(key)), under.to_vec());
            let sum = sums.entry(key).or_insert_with(|| Sum {
                order,
                first_at: event.occurred_at(),
                last: event,
                last_operation: operation,
                operations: BTreeMap::new(),
                count: 0,
                is_folder: false,
            });
            (sum.last, sum.last_operation) = (event, operation);
            let of_operation = sum.operations.entry(operation).or_default();
            *of_operation = of_operation.saturating_add(count);
            sum.count = sum.count.saturating_add(counted);
            sum.is_folder |= under != path;
        }
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_unstable_by_key(|(_, sum)| sum.order);
    sums.into_iter().map(|((.., path), sum)| sum.into_event(kind, &path)).collect()
}

impl Sum<'_> {
    fn into_event(self, kind: &'static str, path: &[u8]) -> Event {
        let mut event = Event::new(kind, &Context::default())
            .in_scope(self.last.scope().clone())
            .at_time_of(self.last)
            .with_name("path", path)
            .with("folder", self.is_folder.then_some(true))
            .with("result", "allowed")
            .with("operation", self.last_operation)
            .with("operations", Value::from_iter(self.operations))
            .with("count", self.count)
            .with("first_at", self.first_at.to_string());
        if let Some(program) = self.last.name("program") {
            event = event.with_name("program", &program);
        }
        KEPT_APART
            .iter()
            .fold(event, |event, key| event.with(key, self.last.data().get(*key).cloned()))
    }
}

/// The outermost build or dependency folder on `path`, or else `path`.
fn summed_under(path: &[u8]) -> &[u8] {
    let (mut end, mut parent, mut is_source) = (0, &b""[..], false);
    for name in path.split_str("/") {
        end += name.len();
        let is_in = |names: &[&str]| names.iter().any(|known| known.as_bytes() == name);
        if is_in(GENERATED)
            || (!is_source && is_in(USUALLY_GENERATED))
            || (parent == b".git" && name == b"objects")
        {
            return &path[..end];
        }
        (end, parent, is_source) = (end + 1, name, is_source || name == b"src");
    }
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_tools_fill_is_summed_for_a_folder() {
        for (path, expected) in [
            ("web/node_modules/a/node_modules/b.js", "web/node_modules"),
            ("env/lib/python3.11/site-packages/pip/a.py", "env/lib/python3.11/site-packages"),
            ("src/__pycache__/a.pyc", "src/__pycache__"),
            ("target/debug/build/a", "target"),
            (".git/objects/ab/cdef", ".git/objects"),
            (".git/hooks/pre-commit", ".git/hooks/pre-commit"),
            ("src/build/mod.rs", "src/build/mod.rs"),
            ("build.rs", "build.rs"),
            ("", ""),
        ] {
            assert_eq!(summed_under(path.as_bytes()).as_bstr(), expected);
        }
    }
}
