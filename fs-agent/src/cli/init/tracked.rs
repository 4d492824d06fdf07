//! Finds the tracked files that have the name of a secret, but hold only shared settings.
//!
//! Denying one would stop every launch, since git has a copy. One that does seem to hold a secret
//! stays denied, and the user decides.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;

use super::{git, literal};
use crate::history;
use crate::layout::Layout;
use crate::policy::secrets::SECRET_NAMES;

/// More than these are left to the user, so that the policy stays short.
const FILES_MAX: usize = 200;
const BYTES_MAX: usize = 1 << 20;
const SECRET_WORDS: [&str; 8] =
    ["key", "token", "secret", "pass", "pwd", "salt", "credential", "auth"];
/// State and password files hold secrets in forms that cannot be told from settings.
const NEVER_SPARED: [&str; 3] = [".tfstate", ".htpasswd", ".secrets"];

/// Patterns for those files, by the names of the rule that would deny them.
pub(super) fn harmless(layout: &Layout) -> BTreeMap<&'static str, BTreeSet<String>> {
    let tracked = history::tracked_paths(layout).unwrap_or_default();
    let mut found = BTreeMap::new();
    for secret in SECRET_NAMES.iter().filter(|secret| secret.is_often_tracked) {
        let patterns = secret.patterns();
        let mut files = BTreeSet::new();
        for path in &tracked {
            // It may be a folder that has the name.
            if path.split_str("/").any(|name| patterns.matches(name))
                && files.len() < FILES_MAX
                && !NEVER_SPARED.iter().any(|name| path.contains_str(name))
                && is_harmless(&layout.workspace().join(OsStr::from_bytes(path)))
            {
                files.insert(format!("./{}", literal(path)));
            }
        }
        found.insert(secret.names, files);
    }
    found
}

/// Whether neither `file` nor any version that git has of it shows a secret.
fn is_harmless(file: &Path) -> bool {
    let passes = |text: &[u8]| {
        // A store of keys is binary. Android's templates come with one that is public.
        let is_key_store = text.contains(&0) && !file.ends_with("debug.keystore");
        text.len() < BYTES_MAX
            && !is_key_store
            && !text.contains_str("PRIVATE KEY")
            && !text.lines().any(shows_a_secret)
    };
    let mut text = Vec::new();
    // Git's copy of a link is only its target's name.
    if file.symlink_metadata().is_ok_and(|it| it.is_file())
        && File::open(file).and_then(|it| it.take(BYTES_MAX as u64).read_to_end(&mut text)).is_err()
    {
        return false;
    }
    passes(&text) && git::all_versions(file, passes)
}

/// A trailing comment is no part of the value, but may hold a setting of its own.
fn shows_a_secret(line: &[u8]) -> bool {
    // Between quotes, ` #` starts no comment.
    line.split_str(" #").any(is_secret_setting)
        || line.find_byteset(b"\"'").is_some() && is_secret_setting(line)
}

/// Whether `text` gives a name such as `API_KEY`, or a URL's password, a value that looks generated,
/// or gives any name a long one.
fn is_secret_setting(text: &[u8]) -> bool {
    let text = text.to_ascii_lowercase();
    let value_after = |start: usize| Some(&text[start + text[start..].find_byteset(b"=:")? + 1..]);
    let is_mixed = |word: &[u8]| {
        word.iter().any(u8::is_ascii_digit) && word.iter().any(u8::is_ascii_alphabetic)
    };
    let looks_generated = |value: &[u8]| {
        let mut words = value.fields_with(|char| char.is_whitespace() || "\"',:".contains(char));
        words.any(|word| {
            !word.starts_with(b"$") && (word.len() >= 16 || word.len() >= 8 && is_mixed(word))
        })
    };
    let named = SECRET_WORDS.iter().filter_map(|word| text.find(word)).min().and_then(value_after);
    let logins = text.split_str("://").skip(1).filter_map(|rest| rest.split_once_str("@"));
    let passwords = logins.filter_map(|(login, _)| login.rsplit_str(":").next());
    let mut parts = value_after(0).unwrap_or_default().split(|byte| !byte.is_ascii_alphanumeric());
    passwords.chain(named).any(looks_generated)
        || parts.any(|part| part.len() >= 20 && is_mixed(part))
}
