//! A glance at other tools' `key = value` files, for the few lines that matter to a run.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use bstr::ByteSlice;

use super::terms::Effect;
use super::{Access, Grant, Terms, paths};
use crate::layout::Place;

const SIZE_MAX: u64 = 16 << 20;

impl Terms {
    /// Lets the run read the folder at `place`, in which its launcher has put settings or programs
    /// for it. A rule of the policy still denies it.
    pub fn allow_read(&mut self, place: &Place) {
        let (Place::Host(path), Some(grants)) = (place, self.hosts.last_mut()) else { return };
        let pattern = paths::literal(place).subtree();
        let closed = self
            .clauses
            .iter_mut()
            .filter(|it| matches!(it.effect, Effect::Close | Effect::ClosePrivate));
        for clause in closed.filter(|it| it.pattern.is_absolute() && it.pattern.covers(path)) {
            clause.except.push(pattern.clone());
        }
        grants.push(Grant { access: Access::Read, pattern, source: None });
    }
}

/// The text of a regular file, or none. Anything else at `path` cannot hold up the launch.
pub(super) fn read(path: &Path) -> Vec<u8> {
    let mut text = Vec::new();
    // Merely opening a device can have effects.
    if path.is_file()
        && let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
        && file.metadata().is_ok_and(|file| file.is_file())
    {
        _ = file.take(SIZE_MAX).read_to_end(&mut text);
    }
    text
}

fn setting(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (key, value) = line.split_once_str("=")?;
    Some((key.trim(), value.trim().trim_with(|char| char == '"')))
}

/// The values of these keys, in any letter case and any section.
pub(super) fn values<'a>(text: &'a [u8], keys: &'a [&str]) -> impl Iterator<Item = &'a [u8]> {
    let is_wanted =
        |key: &[u8]| keys.iter().any(|wanted| key.eq_ignore_ascii_case(wanted.as_bytes()));
    text.lines().filter_map(setting).filter(move |(key, _)| is_wanted(key)).map(|(_, value)| value)
}

/// Whether the settings of a package manager have a token, a password or a private key in them.
pub(super) fn holds_secrets(text: &[u8]) -> bool {
    text.lines().any(|line| is_secret(line) || login(line).is_some())
}

pub(super) fn without_secrets(text: &[u8]) -> Vec<u8> {
    let mut clean = Vec::with_capacity(text.len());
    for mut line in text.lines_with_terminator().filter(|line| !is_secret(line)) {
        // The address stays, or the tool would fall back on a public registry.
        while let Some((before, after)) = login(line) {
            clean.extend_from_slice(before);
            line = after;
        }
        clean.extend_from_slice(line);
    }
    clean
}

/// What stands before and after the first `user:password@` or `token@` of a URL.
fn login(line: &[u8]) -> Option<(&[u8], &[u8])> {
    line.find_iter("://").find_map(|scheme| {
        let (before, rest) = line.split_at(scheme + 3);
        let authority = &rest[..rest.find_byteset(b"/ \t\"").unwrap_or(rest.len())];
        let at = authority.rfind_byte(b'@')?;
        let is_public = before.ends_with(b"ssh://") || authority.contains_str("${");
        (!is_public).then(|| (before, &rest[at + 1..]))
    })
}

fn is_secret(line: &[u8]) -> bool {
    let Some((key, value)) = setting(line) else { return false };
    let key = key.to_ascii_lowercase();
    let mut endings = ["token", "_auth", "password", "secret-key"].into_iter();
    // `${NPM_TOKEN}` only names a variable.
    !value.starts_with(b"${") && (key == b"key" || endings.any(|ending| key.ends_with_str(ending)))
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest::proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn no_secret_is_left_in_a_copy(text in r#"(https://|ssh://|u:p@|_auth|token|=|/|a| |"|\n|\r){0,16}"#) {
            assert!(!holds_secrets(&without_secrets(text.as_bytes())));
        }
    }
}
