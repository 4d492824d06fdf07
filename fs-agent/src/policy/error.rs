//! What can be wrong with a policy's text.

use std::io;

use super::{MAX_FILE_BYTES, MAX_PATTERNS, PatternError, Source};

/// A fault in a policy, and where it is.
#[derive(Debug, thiserror::Error)]
#[error("{at}: {problem}")]
pub struct PolicyError {
    /// The file and line.
    pub at: Source,
    /// The fault.
    pub problem: Problem,
}

/// A fault in a policy. Each message ends in the likely fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// The file could not be read.
    #[error("cannot read the policy: {0}")]
    Unreadable(io::Error),
    /// The file is in another encoding.
    #[error("the text is not UTF-8; save the file as UTF-8")]
    NotUtf8,
    /// The file has no text, as after a failed save or a failed `<(command)`.
    #[error("the file is empty; a policy with no rules is `deny = []` in TOML, or `{{}}` in JSON")]
    Blank,
    /// The file has text but no list, as when it was cut off near its start.
    #[error("the file has no rules, so it may have been cut off; to mean that, write `deny = []`")]
    NoRules,
    /// A profile's name that cannot be a command's.
    #[error("{0:?} cannot name a profile; use letters, digits, `.`, `_` and `-`")]
    ProfileName(String),
    /// The file is past [`MAX_FILE_BYTES`].
    #[error("the policy is larger than {} MiB", MAX_FILE_BYTES >> 20)]
    TooLarge,
    /// The policy is past [`MAX_PATTERNS`].
    #[error("the policy has more than {MAX_PATTERNS} patterns")]
    TooManyPatterns,
    /// A merge has left its markers in the file.
    #[error("the file has a merge conflict; keep one side and remove the markers")]
    Conflict,
    /// The text is not JSON, or not TOML.
    #[error("invalid {format}: {message}")]
    Syntax {
        /// Which of the two was expected.
        format: &'static str,
        /// The parser's complaint.
        message: String,
    },
    /// A key that means nothing here.
    #[error("unknown key {key:?}; {}", advice(key, known))]
    UnknownKey {
        /// The key.
        key: String,
        /// The keys that may stand there.
        known: &'static [&'static str],
    },
    /// One of the two values would be lost.
    #[error("the key {0:?} is repeated; put all its entries in one place")]
    RepeatedKey(String),
    /// A value of the wrong kind.
    #[error("expected {expected}, found {found}")]
    Shape {
        /// What may stand there.
        expected: &'static str,
        /// What does.
        found: &'static str,
    },
    /// A bad pattern.
    #[error("the pattern {text:?} {error}")]
    Pattern {
        /// Its start, as written.
        text: String,
        /// Its fault.
        error: PatternError,
    },
}

fn advice(key: &str, known: &[&str]) -> String {
    let key = key.trim().to_lowercase();
    let scored = known.iter().map(|known| (strsim::jaro_winkler(&key, known), known));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, nearest)) if score > 0.75 => format!("did you mean {nearest:?}?"),
        _ => format!("the keys here are {}", known.join(", ")),
    }
}
