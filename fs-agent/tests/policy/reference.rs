//! The meaning of a policy, written the slow and obvious way. It shares no code with the product.

use fs_agent::policy::{Pattern, Policy, Rule};
use fs_common::automaton::Rights;

/// A character, or `None` for a byte that is not UTF-8.
type Letter = Option<char>;

fn letters(name: &[u8]) -> Vec<Letter> {
    let chunks = name.utf8_chunks();
    chunks
        .flat_map(|c| c.valid().chars().map(Some).chain(c.invalid().iter().map(|_| None)))
        .collect()
}

fn in_class(body: &[char], letter: char) -> bool {
    match body {
        [] => false,
        [low, '-', high, rest @ ..] => (*low..=*high).contains(&letter) || in_class(rest, letter),
        [one, rest @ ..] => *one == letter || in_class(rest, letter),
    }
}

fn name_matches(pattern: &[char], name: &[Letter]) -> bool {
    match (pattern, name) {
        ([], _) => name.is_empty(),
        (['*', rest @ ..], _) => (0..=name.len()).any(|taken| name_matches(rest, &name[taken..])),
        (_, []) => false,
        (['?', rest @ ..], [_, after @ ..]) => name_matches(rest, after),
        (['[', rest @ ..], [letter, after @ ..]) => {
            let (body, rest) = rest.split_at(rest.iter().position(|&c| c == ']').unwrap());
            let letter = letter.unwrap_or('\u{fffd}');
            let fits = match body {
                ['^', body @ ..] => !in_class(body, letter),
                _ => in_class(body, letter),
            };
            fits && name_matches(&rest[1..], after)
        }
        ([plain, rest @ ..], [letter, after @ ..]) => {
            *letter == Some(*plain) && name_matches(rest, after)
        }
    }
}

fn matches(segments: &[String], names: &[&[u8]]) -> bool {
    match (segments, names) {
        ([], _) => names.is_empty(),
        ([any, rest @ ..], _) if any == "**" => {
            (0..=names.len()).any(|n| matches(rest, &names[n..]))
        }
        (_, []) => false,
        ([segment, rest @ ..], [name, after @ ..]) => {
            name_matches(&segment.chars().collect::<Vec<_>>(), &letters(name))
                && matches(rest, after)
        }
    }
}

fn segments(pattern: &Pattern) -> Vec<String> {
    pattern.to_string().split('/').map(String::from).collect()
}

fn stem(rule: &Rule) -> Vec<String> {
    let mut stem = segments(&rule.pattern);
    while stem.pop_if(|segment| segment == "**").is_some() {}
    if stem.is_empty() { vec!["*".into()] } else { stem }
}

fn covers(rule: &Rule, names: &[&[u8]]) -> bool {
    let last = segments(&rule.pattern).pop().unwrap();
    let ends_in_wildcard = last != "**" && last.contains(['*', '?', '[']);
    let spares = |length: usize, inside: bool| {
        rule.except.iter().map(segments).any(|exception| {
            let is_bare = matches!(&exception[..], [.., any, name] if any == "**" && name != "**");
            matches(&exception, &names[..length]) && !(inside && is_bare && ends_in_wildcard)
        })
    };
    (1..=names.len()).any(|start| {
        matches(&stem(rule), &names[..start])
            && !spares(start, false)
            && !(start + 1..=names.len()).any(|length| spares(length, true))
    })
}

fn pins(rule: &Rule, names: &[&[u8]]) -> bool {
    let stem = stem(rule);
    (1..stem.len()).any(|length| stem[length - 1] != "**" && matches(&stem[..length], names))
}

/// Whether a deny or protect rule covers `path`.
pub fn is_barred(policy: &Policy, path: &[u8]) -> bool {
    let names: Vec<&[u8]> = path.split(|&byte| byte == b'/').collect();
    policy.deny().iter().chain(policy.protect()).any(|rule| covers(rule, &names))
}

/// The rights of `path` in a container, all but [`Rights::FOLDER`].
pub fn rights(policy: &Policy, path: &[u8]) -> Rights {
    let names: Vec<&[u8]> = path.split(|&byte| byte == b'/').collect();
    let passes = |layers: &[Vec<Rule>]| {
        layers
            .iter()
            .all(|layer| layer.iter().any(|rule| matches(&segments(&rule.pattern), &names)))
    };
    let reachable = !policy.deny().iter().any(|rule| covers(rule, &names));
    let readable = reachable && passes(policy.read());
    let writable = readable && passes(policy.write()) && !is_barred(policy, path);
    let mut bars = policy.deny().iter().chain(policy.protect());
    let is_pinned = !path.is_empty() && bars.any(|rule| pins(rule, &names));
    let held = [
        (reachable, Rights::FOLLOW.with(Rights::CONNECT)),
        (reachable, Rights::OWNERSHIP),
        (readable, Rights::READ),
        (writable, Rights::WRITE.with(Rights::WRITE_DATA)),
        (writable && !is_pinned, Rights::SYMLINK),
    ];
    held.into_iter().filter(|right| right.0).fold(Rights::NONE, |all, right| all.with(right.1))
}
