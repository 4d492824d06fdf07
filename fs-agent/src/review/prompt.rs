//! A policy in a few lines for a model's context. Equal versions give equal text, so that it does
//! not spoil a prompt cache.

use crate::policy::{Policy, Rule};
use crate::text::quoted;

/// The rules in words, or nothing if there are none.
pub fn prompt(policy: &Policy) -> String {
    if policy.is_empty() {
        return String::new();
    }
    let mut lines = vec![
        "A filesystem policy applies to your commands. Patterns are globs from the workspace root; \
         ** is any number of folders."
            .to_owned(),
    ];
    for (verb, layers) in [("Read", policy.read()), ("Write", policy.write())] {
        let mut layers: Vec<String> = layers.iter().map(|layer| listed(layer)).collect();
        layers.sort_unstable();
        layers.dedup();
        match layers.as_slice() {
            [] => {}
            [empty, ..] if empty.is_empty() => {
                lines.push(format!("- {verb} nothing in the workspace."));
            }
            [layer] => lines.push(format!("- {verb} only: {layer}")),
            _ => lines
                .push(format!("- {verb} only what is in each list: ({})", layers.join(") and ("))),
        }
    }
    let host = policy.host();
    let lists = [
        ("Never read or write these, or anything beneath them", policy.written_deny()),
        ("Never change these, or anything beneath them", policy.protect()),
        ("Outside the workspace you may also read", &host.read),
        ("Outside the workspace you may also write", &host.write),
        ("You may connect to these sockets", &host.connect),
        ("Outside the workspace, never read or write", &host.deny),
    ];
    let lists = lists.iter().filter(|(_, rules)| !rules.is_empty());
    lines.extend(lists.map(|(heading, rules)| format!("- {heading}: {}", listed(rules))));
    if policy.denies_editor_copies() {
        lines.push("- Editors' backup and swap copies of a closed file are closed too.".to_owned());
    }
    lines.push(
        "\"Permission denied\" on such a path is final: do not retry or work around it. If the task \
         needs the path, say so.\n"
            .to_owned(),
    );
    lines.join("\n")
}

fn listed(rules: &[Rule]) -> String {
    let spell = |rule: &Rule| {
        let except: Vec<String> =
            rule.except.iter().map(|x| quoted(x.as_bstr()).to_string()).collect();
        let pattern = quoted(rule.pattern.as_bstr());
        if except.is_empty() {
            pattern.to_string()
        } else {
            format!("{pattern} (except {})", except.join(", "))
        }
    };
    let mut rules: Vec<String> = rules.iter().map(spell).collect();
    rules.sort_unstable();
    rules.dedup();
    rules.join(", ")
}
