//! Globs in their canonical spelling, and a matcher for one glob at a time.
//!
//! A segment that is exactly `**` stands for any number of names. In any other, `*` stands for any
//! number of characters, and `?` or a class for one. A byte that is not UTF-8 is a character of its
//! own, which classes take for U+FFFD.

use std::fmt;

use bstr::{BStr, BString, ByteSlice};
use fs_common::PATH_MAX;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The segment that stands for any number of names.
pub(crate) const GLOBSTAR: &[u8] = b"**";

/// Why a text is not a pattern.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PatternError {
    /// Nothing but blanks.
    #[error("is empty; remove it")]
    Empty,
    /// Longer than any path.
    #[error("is longer than {PATH_MAX} bytes")]
    TooLong,
    /// No name holds a NUL.
    #[error("holds a NUL")]
    Nul,
    /// Neither a separator nor an escape.
    #[error("holds a backslash; separate names with `/`, and quote `*`, `?` or `[` as in `[*]`")]
    Backslash,
    /// An absolute or `~` path among the workspace's rules.
    #[error(
        "is not relative to the workspace; write `./name` for a name at its top, and put other \
         paths under `host` in a policy file"
    )]
    NotRelative,
    /// A relative path among the host's rules.
    #[error("is under `host`, so it must start with `/` or `~/`")]
    NotAbsolute,
    /// Paths are judged as resolved, so it could never match.
    #[error("has an empty, `.` or `..` segment; spell the path without it (`**` is everything)")]
    DotSegment,
    /// A `[` that does not open a class.
    #[error("has a malformed class; write `[abc]`, `[a-z]` or `[^a]`, and `[[]` for a plain `[`")]
    BadClass,
    /// A `{` without its `}`.
    #[error("has an unclosed `{{`; write `{{a,b}}`, or `[{{]` for a plain one")]
    UnclosedBrace,
    /// Braces multiply.
    #[error("has braces that stand for more than {0} patterns")]
    TooManyAlternatives(usize),
    /// The negation of `.gitignore`.
    #[error(
        "starts with `!`; write an exception as {{ path = \"*.pem\", except = [\"cacert.pem\"] }}, \
         or `./!name` for a name that starts so"
    )]
    Negation,
}

/// A valid glob: relative to the workspace, or outside it if it starts with `/`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pattern(BString);

impl Pattern {
    /// Checks the syntax of a pattern that is already in its canonical spelling.
    pub(crate) fn new(text: BString) -> Result<Self, PatternError> {
        if text.contains(&0) {
            return Err(PatternError::Nul);
        }
        let relative = text.strip_prefix(b"/").unwrap_or(&text);
        for segment in relative.split(|&byte| byte == b'/').filter(|_| !relative.is_empty()) {
            if matches!(segment, b"" | b"." | b"..") {
                return Err(PatternError::DotSegment);
            }
            let mut rest = segment;
            while let Some(open) = rest.find_byte(b'[') {
                let (class, after) = Class::parse(&rest[open..]).ok_or(PatternError::BadClass)?;
                if class.ranges().any(|range| range.is_none()) {
                    return Err(PatternError::BadClass);
                }
                rest = after;
            }
        }
        Ok(Self(text))
    }

    /// The pattern that matches exactly `path`, which has no `.` or `..` in it.
    pub fn literal(path: &[u8]) -> Self {
        let mut text = Vec::with_capacity(path.len() + 3);
        for &byte in path {
            match byte {
                b'*' | b'?' | b'[' => text.extend([b'[', byte, b']']),
                _ => text.push(byte),
            }
        }
        Self(text.into())
    }

    /// This pattern followed by the segments of `rest`, which come from another pattern.
    #[must_use]
    pub(crate) fn join(mut self, rest: &[u8]) -> Self {
        if !(rest.is_empty() || self.0.is_empty() || self.0.ends_with(b"/")) {
            self.0.push(b'/');
        }
        self.0.extend_from_slice(rest);
        self
    }

    /// The pattern for what this one matches and all beneath it.
    #[must_use]
    pub fn subtree(self) -> Self {
        if self.segments().next_back() == Some(GLOBSTAR) { self } else { self.join(GLOBSTAR) }
    }

    /// The text.
    pub fn as_bstr(&self) -> &BStr {
        self.0.as_bstr()
    }

    /// Whether it names paths outside the workspace.
    pub fn is_absolute(&self) -> bool {
        self.0.starts_with(b"/")
    }

    /// The parts between the slashes.
    pub(crate) fn segments(&self) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
        names(&self.0)
    }

    /// The path that the leading segments spell out, and the segments from the first wildcard on.
    pub fn split_literal(&self) -> (BString, &[u8]) {
        let mut path = BString::from(Vec::with_capacity(self.0.len()));
        path.extend(self.is_absolute().then_some(b'/'));
        let mut rest = &self.0[path.len()..];
        while !rest.is_empty() {
            let (segment, after) = rest.split_at(rest.find_byte(b'/').unwrap_or(rest.len()));
            let Some(name) = plain_name(segment) else { break };
            if !(path.is_empty() || path.ends_with(b"/")) {
                path.push(b'/');
            }
            path.extend_from_slice(&name);
            rest = after.get(1..).unwrap_or_default();
        }
        (path, rest)
    }

    /// Whether it is one path, alone or with all beneath it.
    pub(crate) fn is_path(&self) -> bool {
        matches!(self.split_literal().1, b"" | GLOBSTAR)
    }

    /// Whether it matches `path` itself. The root counts as one empty name.
    pub fn matches(&self, path: &[u8]) -> bool {
        self.starts_like(path) && match_path(self.segments(), path)
    }

    /// Whether it matches `path` or a folder above it.
    pub fn covers(&self, path: &[u8]) -> bool {
        self.starts_like(path) && match_path(self.segments().chain([GLOBSTAR]), path)
    }

    /// Whether the two agree up to the first wildcard. Most patterns of a long list fail here.
    fn starts_like(&self, path: &[u8]) -> bool {
        let mut plain =
            self.0.iter().take_while(|byte| !matches!(byte, b'*' | b'?' | b'[')).zip(path);
        plain.all(|(wanted, found)| wanted == found)
    }

    /// The [`byte_set`] that a path must include for the pattern to match or cover it.
    pub(crate) fn required_bytes(&self) -> u128 {
        let plain = self.0.split(|&byte| byte == b'[').next().unwrap_or_default();
        byte_set(plain) & !byte_set(b"*?/")
    }

    /// What is left of the pattern to match inside `folder`: one tail for each way to get there.
    pub(crate) fn tails(&self, folder: &[u8]) -> Vec<BString> {
        let segments: Vec<&[u8]> = self.segments().collect();
        let arrives = |&at: &usize| {
            // A `**` that is the tail's first segment may have taken some of the names already.
            let open = segments.get(at) == Some(&GLOBSTAR);
            match_names(segments[..at + usize::from(open)].iter().copied(), names(folder))
        };
        let ways = (0..=segments.len()).filter(|&at| at == 0 || segments[at - 1] != GLOBSTAR);
        ways.filter(arrives).map(|at| bstr::join("/", &segments[at..]).into()).collect()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A pattern made from a path may hold any bytes, which a JSON string cannot.
#[derive(Deserialize)]
#[serde(untagged)]
enum Encoded {
    Text(String),
    Bytes(Vec<u8>),
}

impl Serialize for Pattern {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.to_str() {
            Ok(text) => serializer.serialize_str(text),
            Err(_) => serializer.collect_seq(self.0.iter()),
        }
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Encoded::deserialize(deserializer)? {
            Encoded::Text(text) => text.into(),
            Encoded::Bytes(bytes) => bytes.into(),
        };
        Self::new(text).map_err(|error| serde::de::Error::custom(format_args!("a pattern {error}")))
    }
}

/// One character of a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Char(char),
    /// A byte that is no part of a UTF-8 sequence.
    Stray(u8),
}

impl Unit {
    fn split(text: &[u8]) -> Option<(Self, &[u8])> {
        let (&first, rest) = text.split_first()?;
        if first.is_ascii() {
            return Some((Self::Char(first.into()), rest));
        }
        Some(match bstr::decode_utf8(text) {
            (Some(char), length) => (Self::Char(char), &text[length..]),
            (None, _) => (Self::Stray(first), rest),
        })
    }
}

/// A set of characters. `?` is the negation of the empty one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Class<'a> {
    negated: bool,
    body: &'a str,
}

impl<'a> Class<'a> {
    /// The class that opens `text`, and what follows it.
    fn parse(text: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (inside, rest) = text[1..].split_once_str("]")?;
        let body = inside.strip_prefix(b"^").unwrap_or(inside).to_str().ok()?;
        (!body.is_empty()).then_some((Self { negated: body.len() < inside.len(), body }, rest))
    }

    /// The inclusive ranges, with `None` for a misplaced `-`.
    pub(super) fn ranges(self) -> impl Iterator<Item = Option<(char, char)>> {
        let mut chars = self.body.chars().peekable();
        std::iter::from_fn(move || {
            let low = chars.next()?;
            let high = if chars.next_if_eq(&'-').is_some() { chars.next() } else { Some(low) };
            Some(high.filter(|&high| low != '-' && high != '-').map(|high| (low, high)))
        })
    }

    pub(super) fn contains(self, char: char) -> bool {
        self.ranges().flatten().any(|(low, high)| (low..=high).contains(&char)) != self.negated
    }
}

/// One step of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    Unit(Unit),
    Class(Class<'a>),
    Star,
}

impl<'a> Token<'a> {
    fn split(text: &'a [u8]) -> Option<(Self, &'a [u8])> {
        match text.split_first()? {
            (b'*', rest) => Some((Self::Star, rest)),
            (b'?', rest) => Some((Self::Class(Class { negated: true, body: "" }), rest)),
            (b'[', _) => Class::parse(text).map(|(class, rest)| (Self::Class(class), rest)),
            _ => Unit::split(text).map(|(unit, rest)| (Self::Unit(unit), rest)),
        }
    }
}

pub(super) fn tokens(segment: &[u8]) -> impl Iterator<Item = Token<'_>> + Clone {
    pieces(segment, Token::split)
}

fn pieces<'a, T>(
    mut text: &'a [u8],
    split: impl Fn(&'a [u8]) -> Option<(T, &'a [u8])> + Clone,
) -> impl Iterator<Item = T> + Clone {
    std::iter::from_fn(move || {
        let piece;
        (piece, text) = split(text)?;
        Some(piece)
    })
}

/// The one name that `segment` matches, if it has no wildcard. `[*]` only quotes.
pub(super) fn plain_name(segment: &[u8]) -> Option<Vec<u8>> {
    if !segment.iter().any(|byte| matches!(byte, b'*' | b'?' | b'[')) {
        return Some(segment.into());
    }
    let mut name = Vec::with_capacity(segment.len());
    for token in tokens(segment) {
        match token {
            Token::Unit(Unit::Stray(byte)) => name.push(byte),
            Token::Unit(Unit::Char(char)) => name.extend(char.encode_utf8(&mut [0; 4]).bytes()),
            Token::Class(Class { negated: false, body: body @ ("*" | "?" | "[" | "{" | ",") }) => {
                name.extend(body.bytes());
            }
            Token::Class(_) | Token::Star => return None,
        }
    }
    Some(name)
}

/// A bit for each byte of `text`, which bytes 128 apart share.
pub(crate) fn byte_set(text: &[u8]) -> u128 {
    text.iter().fold(0, |set, byte| set | 1 << (byte % 128))
}

pub(crate) fn names(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
    path.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
}

pub(super) fn match_path<'a>(
    segments: impl Iterator<Item = &'a [u8]> + Clone,
    path: &[u8],
) -> bool {
    let is_root = matches!(path, b"" | b"/");
    match_names(segments.clone(), names(path))
        || is_root && match_names(segments, [&b""[..]].into_iter())
}

fn match_names<'a, 'b>(
    segments: impl Iterator<Item = &'a [u8]> + Clone,
    names: impl Iterator<Item = &'b [u8]> + Clone,
) -> bool {
    match_sequence(segments, names, |&segment| segment == GLOBSTAR, match_name)
}

pub(crate) fn match_name(segment: &[u8], name: &[u8]) -> bool {
    // Most segments differ from most names in their first or last byte.
    let differs = |wanted: Option<&u8>, found| {
        !matches!(wanted, Some(b'*' | b'?' | b'[' | b']')) && wanted != found
    };
    if differs(segment.first(), name.first()) || differs(segment.last(), name.last()) {
        return false;
    }
    let fits = |token, unit| match (token, unit) {
        (Token::Class(class), Unit::Char(char)) => Class::contains(class, char),
        (Token::Class(class), Unit::Stray(_)) => class.contains(char::REPLACEMENT_CHARACTER),
        (token, unit) => token == Token::Unit(unit),
    };
    match_sequence(tokens(segment), pieces(name, Unit::split), |token| *token == Token::Star, fits)
}

/// Wildcard matching, for names in a path and for characters in a name. Only the latest star ever
/// needs to take more, so the time is at most the product of the lengths.
fn match_sequence<P, T>(
    mut pattern: impl Iterator<Item = P> + Clone,
    mut text: impl Iterator<Item = T> + Clone,
    is_star: impl Fn(&P) -> bool,
    fits: impl Fn(P, T) -> bool,
) -> bool {
    let mut retry = None;
    loop {
        let part = pattern.next();
        if part.as_ref().is_some_and(&is_star) {
            retry = Some((pattern.clone(), text.clone()));
            continue;
        }
        let fitted = match (part, text.next()) {
            (None, None) => return true,
            (Some(part), Some(item)) => fits(part, item),
            _ => false,
        };
        if !fitted {
            let Some((after_star, untaken)) = &mut retry else { return false };
            if untaken.next().is_none() {
                return false;
            }
            (pattern, text) = (after_star.clone(), untaken.clone());
        }
    }
}
