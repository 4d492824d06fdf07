//! Patterns that look like something that they are not.

use bstr::ByteSlice;
use unicode_normalization::UnicodeNormalization;

use super::{Files, Finding, Listed, Severity};
use crate::policy::Pattern;
use crate::text::quoted;

pub(super) fn misspelt(listed: Listed<'_>, files: &Files) -> Option<Finding> {
    let pattern = &listed.rule.pattern;
    let text = pattern.as_bstr();
    let warn = |code, rest: &str| Some(listed.finding(Severity::Warning, code, rest));
    let is_matched = || files.matching(pattern).next().is_some();
    let braces = text.split_once_str("{").and_then(|(_, rest)| rest.split_once_str("}"));
    if !listed.rule.is_verbatim || braces.is_none() && text.contains(&b',') {
        let is_list = text.contains(&b',') && !is_matched();
        return warn("comma", "is one pattern with a comma in it; give each by itself")
            .filter(|_| is_list);
    }
    if braces.is_some_and(|(inside, _)| inside.contains(&b',')) {
        return warn(
            "json-braces",
            "has braces, which are plain characters in JSON; list each pattern",
        );
    }
    if text.contains_str("[!") {
        return warn("json-negation", "has a class that holds `!`; in JSON only `[^a]` negates");
    }
    if (text.starts_with(b"!") || text.starts_with(b"~/")) && !is_matched() {
        let rest = "starts with a plain character; use `except` for an exception, `host` for the home folder";
        return warn("json-prefix", rest);
    }
    let is_plain = pattern.split_literal().1.is_empty();
    if listed.is_grant() {
        let is_folder = is_plain && files.matching(pattern).any(|entry| entry.kind.is_dir());
        let rest = format!(
            "is the folder alone; write {} for its contents",
            quoted(pattern.clone().subtree().as_bstr())
        );
        return warn("json-bare-folder", &rest).filter(|_| is_folder);
    }
    if text.contains(&b'/') || text == "**" || text == "*" {
        return None;
    }
    let anywhere = Pattern::literal(b"").subtree().join(text);
    let missed = files.matching(&anywhere).find(|entry| !pattern.covers(&entry.path));
    let example =
        missed.map(|entry| format!(", not to {}", quoted(&entry.path))).unwrap_or_default();
    let rest = format!(
        "applies at the top only{example}; write {} for any depth",
        quoted(anywhere.as_bstr())
    );
    let severity = if is_plain && missed.is_none() { Severity::Note } else { Severity::Warning };
    Some(listed.finding(severity, "json-top-only", rest))
}

/// Some editors and systems store `é` as one character, and some as `e` and an accent.
pub(super) fn lookalike(listed: Listed<'_>, files: &Files) -> Option<Finding> {
    let reach = listed.reach();
    let text = reach.as_bstr().to_str().ok()?;
    let forms: [String; 2] = [text.nfc().collect(), text.nfd().collect()];
    forms.into_iter().filter(|form| form != text).find_map(|form| {
        let other = Pattern::new(form.into()).ok()?;
        let missed = files.matching(&other).find(|entry| !reach.matches(&entry.path))?;
        let rest = format!(
            "misses {}, whose accents are in another Unicode form; copy the name from a listing",
            quoted(&missed.path)
        );
        Some(listed.finding(Severity::Warning, "lookalike", rest))
    })
}
