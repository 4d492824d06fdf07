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

use super::literal;
use crate::history;
use crate::layout::Layout;
use crate::policy::secrets::SECRET_NAMES;

/// More than these are left to the user, so that the policy stays short.
const FILES_MAX: usize = 200;
const BYTES_MAX: u64 = 1 << 20;
const SECRET_WORDS: [&str; 6] = ["key", "token", "secret", "pass", "credential", "auth"];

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
                && !shows_a_secret(&layout.workspace().join(OsStr::from_bytes(path)))
            {
                files.insert(format!("./{}", literal(path)));
            }
        }
        found.insert(secret.names, files);
    }
    found
}

fn shows_a_secret(file: &Path) -> bool {
    let mut text = Vec::new();
    // Git's copy of a link is only its target's name.
    if file.symlink_metadata().is_ok_and(|it| it.is_file())
        && File::open(file).and_then(|it| it.take(BYTES_MAX).read_to_end(&mut text)).is_err()
    {
        return true;
    }
    // A store of keys is binary. Android's templates come with one that is public.
    let is_key_store = text.contains(&0) && !file.ends_with("debug.keystore");
    is_key_store || text.lines().any(is_secret_setting)
}

/// Whether `line` gives a name such as `API_KEY`, or a URL's password, a value that looks generated.
fn is_secret_setting(line: &[u8]) -> bool {
    let Some(at) = line.find_byteset(b"=:") else { return false };
    let (name, value) = (line[..at].to_ascii_lowercase(), line[at + 1..].trim());
    let login = value.split_once_str("://").and_then(|(_, rest)| rest.split_once_str("@"));
    let value = match login {
        Some((login, _)) => login.rsplit_str(":").next().unwrap_or_default(),
        None if SECRET_WORDS.iter().any(|word| name.contains_str(word)) => value,
        None => return false,
    };
    let value = value.trim_with(|char| "\"',".contains(char));
    let is_mixed =
        value.iter().any(u8::is_ascii_digit) && value.iter().any(u8::is_ascii_alphabetic);
    !value.starts_with(b"$") && !value.contains(&b' ') && value.len() >= 8 && is_mixed
}
