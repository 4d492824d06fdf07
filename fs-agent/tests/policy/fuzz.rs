//! Damaged policies and random patterns get an error or a policy that loads again, never a panic.

use fs_agent::policy::{Flags, Policy};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;

const SAMPLES: &[&str] = &[
    "# Rules\nwrite = ['src', '*.{c,h}']\ndeny = [{ path = '*.pem', except = ['a/'] }, './b/[!c]']\n\
     deny_editor_copies = true\n[host]\nread = ['~/d']\n[profile.e.host]\ndeny = ['/f/**']\n",
    r#"[{"enabled": true, "filesystem": {"read": [["a/**"], []], "deny": ["b/?"]}},
        {"protect": [{"path": "c", "except": ["c/d"]}], "profile": {"e": {"host": {"write": ["/f"]}}}}]"#,
];

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "", "a", "é", "日", "*", "**", "?", "/", ".", "..", "~", "!", "^", "-", "[", "]", "{", "}", ",", "=",
    ":", "#", "'", "\"", "\\", " ", "\n", "\r", "\0", "\u{feff}", "null", "deny", "host", "profile",
];

fn loads_again(policy: &Policy) {
    let again: Policy = serde_json::from_value(json!(policy.sourced())).unwrap();
    assert_eq!(again.canonical(), policy.canonical());
    assert_eq!(again.compile().ok(), policy.compile().ok());
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file(
        sample in select(SAMPLES),
        edits in vec((any::<Index>(), 0..4_usize, select(PIECES)), 1..3),
    ) {
        let mut bytes = sample.as_bytes().to_vec();
        for (at, length, piece) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + length), piece.bytes());
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        match Policy::from_named_file(file.path(), "p") {
            Ok(policy) => loads_again(&policy),
            Err(error) => prop_assert!(error.to_string().starts_with("p:"), "{error}"),
        }
    }

    #[test]
    fn a_random_pattern(pieces in vec(select(&PIECES[..19]), 1..8)) {
        let pattern = [pieces.concat()];
        let flags = Flags { write: &pattern, deny: &pattern, ..Flags::default() };
        if let Ok(mut policy) = Policy::from_flags(flags) {
            policy.merge(Policy::from_toml("deny_editor_copies = true", "p").unwrap());
            loads_again(&policy);
        }
    }
}
