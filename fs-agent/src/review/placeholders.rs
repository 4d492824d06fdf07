//! The names in a profile's patterns that are filled in at launch. A comparison of patterns takes
//! them for plain text, so it proves nothing about them.

use std::collections::BTreeSet;

use bstr::ByteSlice;

use crate::policy::{Host, Pattern, Policy, Rule};
use crate::text::quoted;

/// The name of this project's folder among Claude Code's transcripts.
pub(crate) const CLAUDE_PROJECT: &[u8] = b"{claude-project}";
/// The same for the Gemini CLI.
pub(crate) const GEMINI_PROJECT: &[u8] = b"{gemini-project}";
/// The names of the files that hold other projects' sessions, in Codex's folder of all sessions.
pub(crate) const CODEX_OTHERS: &[u8] = b"{codex-others}";

/// A rule's list, pattern and exceptions.
type Spelling<'a> = (&'static str, &'a Pattern, &'a [Pattern]);

/// A rule with a placeholder that only one of the policies has, in words. A deny rule that has gone
/// from beside one counts too, since it may have closed what the placeholder opens.
pub(super) fn first_change(old: &Policy, new: &Policy) -> Option<String> {
    old.profiles().keys().chain(new.profiles().keys()).find_map(|name| {
        let [old, new] =
            [old, new].map(|policy| policy.profiles().get(name).map(spellings).unwrap_or_default());
        let lost_deny = || {
            let lost = old.difference(&new).find(|rule| rule.0 == "deny");
            lost.filter(|_| old.iter().any(has_placeholder))
        };
        let changed = old.symmetric_difference(&new).find(|rule| has_placeholder(rule));
        let (list, pattern, _) = changed.or_else(lost_deny)?;
        Some(format!("a change to {list} {}, in the profile {name}", quoted(pattern.as_bstr())))
    })
}

fn spellings(host: &Host) -> BTreeSet<Spelling<'_>> {
    let Host { read, write, connect, deny } = host;
    let lists = [("read", read), ("write", write), ("connect", connect), ("deny", deny)];
    let mut all = BTreeSet::new();
    for (list, rules) in lists {
        all.extend(rules.iter().map(|Rule { pattern, except, .. }| (list, pattern, &except[..])));
    }
    all
}

fn has_placeholder(&(_, pattern, except): &Spelling<'_>) -> bool {
    let names = [CLAUDE_PROJECT, GEMINI_PROJECT, CODEX_OTHERS];
    except
        .iter()
        .chain([pattern])
        .any(|it| names.iter().any(|name| it.as_bstr().contains_str(name)))
}
