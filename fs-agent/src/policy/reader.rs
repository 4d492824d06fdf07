//! Reads rows, snapshots, TOML and flags into a [`Policy`].

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error as _};

use super::document::{self, Entry, Node, Seed, Value};
use super::spelling::{self, Dialect, Role};
use super::{Host, Pattern, Policy, PolicyError, Problem, Rule, Source, sources};

/// The size of the largest policy file.
pub const MAX_FILE_BYTES: usize = 8 << 20;
/// The most patterns in one file, once braces are expanded.
pub const MAX_PATTERNS: usize = 100_000;

#[rustfmt::skip]
const TOP: &[&str; 10] = &[
    "read", "write", "deny", "protect", "host", "profile", "deny_editor_copies", "filesystem",
    "enabled", "$schema",
];
const LISTS: &[&str; 5] = &["read", "write", "deny", "protect", "host"];
const HOST: &[&str; 4] = &["read", "write", "connect", "deny"];
const PROFILE: &[&str; 1] = &["host"];
const RULE: &[&str; 2] = &["path", "except"];

/// The patterns given on a command line. Together they are one row, spelt as in TOML.
#[derive(Clone, Copy, Debug, Default)]
pub struct Flags<'a> {
    /// Every `--read`.
    pub read: &'a [String],
    /// Every `--write`.
    pub write: &'a [String],
    /// Every `--protect`.
    pub protect: &'a [String],
    /// Every `--deny`.
    pub deny: &'a [String],
}

impl Policy {
    /// Reads a row, a list of rows or a snapshot. `origin` names the text in errors and decisions.
    ///
    /// # Errors
    /// The first fault, with its line.
    pub fn from_json(text: &str, origin: &str) -> Result<Self, PolicyError> {
        Reader::new(origin, Dialect::Exact).parse(text, document::json)
    }

    /// Reads TOML, where patterns have the shorthands of `.gitignore`.
    ///
    /// # Errors
    /// The first fault, with its line.
    pub fn from_toml(text: &str, origin: &str) -> Result<Self, PolicyError> {
        Reader::new(origin, Dialect::Sugar).parse(text, document::toml)
    }

    /// Reads the patterns of a command line.
    ///
    /// # Errors
    /// The first bad pattern.
    pub fn from_flags(flags: Flags<'_>) -> Result<Self, PolicyError> {
        let node = |value| Node { line: None, value };
        let lists = [flags.read, flags.write, flags.deny, flags.protect].map(|texts| {
            Some(node(Value::List(texts.iter().cloned().map(Value::Text).map(node).collect())))
        });
        Reader::new("command line", Dialect::Sugar).lists(lists, None, true)
    }

    /// Reads a file. Its format is that of its extension; with any other name, of its first bytes.
    ///
    /// # Errors
    /// If it cannot be read or has a fault.
    pub fn from_file(path: &Path) -> Result<Self, PolicyError> {
        Self::from_named_file(path, &path.to_string_lossy())
    }

    /// As [`Self::from_file`], with `origin` for the file's name in errors and decisions.
    ///
    /// # Errors
    /// If it cannot be read or has a fault.
    pub fn from_named_file(path: &Path, origin: &str) -> Result<Self, PolicyError> {
        PolicyFile::read(path, origin)?.parse()
    }
}

/// The text of a policy file, which is UTF-8 and not too large.
#[derive(Debug)]
pub(crate) struct PolicyFile<'a> {
    path: &'a Path,
    origin: &'a str,
    pub text: String,
}

impl<'a> PolicyFile<'a> {
    pub fn read(path: &'a Path, origin: &'a str) -> Result<Self, PolicyError> {
        let fault = |line, problem| PolicyError { at: Source { line, ..origin.into() }, problem };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| fault(None, Problem::Unreadable(error)))?;
        if bytes.len() > MAX_FILE_BYTES {
            return Err(fault(None, Problem::TooLarge));
        }
        let text = str::from_utf8(&bytes).map_err(|error| {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            fault(line.try_into().ok(), Problem::NotUtf8)
        })?;
        Ok(Self { path, origin, text: text.into() })
    }

    pub fn parse(&self) -> Result<Policy, PolicyError> {
        let Self { path, origin, text } = self;
        let fault =
            |line, problem| PolicyError { at: Source { line, ..(*origin).into() }, problem };
        let start = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        if start.is_empty() {
            return Err(fault(None, Problem::Blank));
        }
        let is_json = match path.extension().map(std::ffi::OsStr::to_ascii_lowercase) {
            Some(extension) if extension == "toml" => false,
            Some(extension) if extension == "json" => true,
            _ => start.strip_prefix('[').unwrap_or(start).trim_start().starts_with(['{', ']']),
        };
        let policy = if is_json {
            Policy::from_json(text, origin)
        } else {
            Reader::new(origin, Dialect::Sugar).parse(text, toml_with_rules)
        };
        policy.map_err(|error| with_likely_cause(error, text))
    }
}

/// A syntax error seldom names what a merge, or a paste from a web page, has left in `text`.
fn with_likely_cause(mut error: PolicyError, text: &str) -> PolicyError {
    if let Some(index) = text.lines().position(|line| line.starts_with("<<<<<<<")) {
        error.at.line = (index + 1).try_into().ok();
        error.problem = Problem::Conflict;
    }
    let line = error.at.line.and_then(|line| text.lines().nth((line as usize).checked_sub(1)?));
    if let (Problem::Syntax { message, .. }, Some(line)) = (&mut error.problem, line) {
        if line.trim_start_matches('\u{feff}').starts_with("```") {
            message.push_str("; remove the lines with ``` around the policy");
        } else if line.contains('\u{a0}') {
            message.push_str("; the line has a no-break space, so retype its spaces");
        } else if line.contains(['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}']) {
            message.push_str("; the line has curly quotes, so retype them as straight ones");
        }
    }
    error
}

/// Unlike JSON, TOML that is cut off in its first comments or after a table's name is still valid.
fn toml_with_rules(text: &str) -> Result<Node, document::Fault> {
    fn has_rules(node: &Node) -> bool {
        match &node.value {
            Value::Table(entries) => entries.iter().any(|entry| {
                let is_setting = matches!(
                    (entry.key.as_str(), &entry.node.value),
                    ("$schema", _) | ("enabled" | "deny_editor_copies", Value::Bool(true))
                );
                !is_setting && has_rules(&entry.node)
            }),
            _ => true,
        }
    }
    Some(document::toml(text)?).filter(has_rules).ok_or((None, Problem::NoRules))
}

/// Takes what [`Policy::from_json`] does, and also the form of [`Policy::sourced`].
impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut node = Seed(&Cell::new(None)).deserialize(deserializer)?;
        let sources = sources::take(&mut node);
        let policy = Reader::new("policy", Dialect::Exact).document(node);
        let mut policy = policy.map_err(D::Error::custom)?;
        if let Some(sources) = sources {
            sources::restore(&mut policy, &sources)
                .ok_or_else(|| D::Error::custom(sources::FAULT))?;
        }
        Ok(policy)
    }
}

struct Reader {
    origin: Arc<str>,
    dialect: Dialect,
    patterns: usize,
    bytes: usize,
}

impl Reader {
    fn new(origin: &str, dialect: Dialect) -> Self {
        Self { origin: origin.into(), dialect, patterns: 0, bytes: 0 }
    }

    fn source(&self, line: Option<u32>) -> Source {
        Source { origin: Arc::clone(&self.origin), line }
    }

    fn fault(&self, line: Option<u32>, problem: Problem) -> PolicyError {
        PolicyError { at: self.source(line), problem }
    }

    fn unexpected(&self, node: &Node, expected: &'static str) -> PolicyError {
        self.fault(node.line, Problem::Shape { expected, found: node.value.kind() })
    }

    fn parse(
        mut self,
        text: &str,
        parser: fn(&str) -> Result<Node, document::Fault>,
    ) -> Result<Policy, PolicyError> {
        if text.len() > MAX_FILE_BYTES {
            return Err(self.fault(None, Problem::TooLarge));
        }
        let node = parser(text.trim_start_matches('\u{feff}'));
        self.document(node.map_err(|(line, problem)| self.fault(line, problem))?)
    }

    fn document(&mut self, node: Node) -> Result<Policy, PolicyError> {
        let Value::List(rows) = node.value else { return self.row(node, false) };
        let mut rows =
            rows.into_iter().map(|row| self.row(row, true)).collect::<Result<Vec<_>, _>>()?;
        // In pairs, so that the time to drop repeats does not grow with the square of the count.
        while rows.len() > 1 {
            let mut rest = rows.into_iter();
            let pair = || {
                let mut first = rest.next()?;
                first.merge(rest.next().unwrap_or_default());
                Some(first)
            };
            rows = std::iter::from_fn(pair).collect();
        }
        Ok(rows.pop().unwrap_or_default())
    }

    fn row(&mut self, node: Node, listed: bool) -> Result<Policy, PolicyError> {
        let [read, write, deny, protect, host, profiles, copies, wrapped, enabled, _] =
            self.fields(node, TOP)?;
        let is_row = listed || wrapped.is_some() || enabled.is_some();
        let mut lists = [read, write, deny, protect, host];
        if let Some(wrapped) = wrapped {
            for ((outer, inner), key) in
                lists.iter_mut().zip(self.fields(wrapped, LISTS)?).zip(LISTS)
            {
                if let Some(inner) = inner {
                    let line = inner.line;
                    if outer.replace(inner).is_some() {
                        return Err(self.fault(line, Problem::RepeatedKey((*key).into())));
                    }
                }
            }
        }
        let [lists @ .., host] = lists;
        let mut policy = self.lists(lists, host, is_row || self.dialect == Dialect::Sugar)?;
        policy.profiles = profiles.map(|node| self.profiles(node)).transpose()?.unwrap_or_default();
        policy.copies = (self.switch(copies)? == Some(true)).then_some(0);
        policy.derive_copies();
        Ok(if self.switch(enabled)? == Some(false) { Policy::default() } else { policy })
    }

    fn switch(&self, node: Option<Node>) -> Result<Option<bool>, PolicyError> {
        match node {
            None => Ok(None),
            Some(Node { value: Value::Bool(value), .. }) => Ok(Some(value)),
            Some(other) => Err(self.unexpected(&other, "true or false")),
        }
    }

    fn profiles(&mut self, node: Node) -> Result<BTreeMap<String, Host>, PolicyError> {
        let Value::Table(entries) = node.value else {
            return Err(self.unexpected(&node, "a table of profiles, such as [profile.NAME.host]"));
        };
        let mut profiles = BTreeMap::new();
        for Entry { line, key, node } in entries {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
            if key.is_empty() || !key.bytes().all(is_plain) {
                return Err(self.fault(line, Problem::ProfileName(key)));
            }
            let [host] = self.fields(node, PROFILE)?;
            let host = host.map(|host| self.host(host)).transpose()?.unwrap_or_default();
            if profiles.insert(key.clone(), host).is_some() {
                return Err(self.fault(line, Problem::RepeatedKey(key)));
            }
        }
        Ok(profiles)
    }

    /// A row loses its repeats. A snapshot keeps them, because they count in its version.
    fn lists(
        &mut self,
        [read, write, deny, protect]: [Option<Node>; 4],
        host: Option<Node>,
        is_row: bool,
    ) -> Result<Policy, PolicyError> {
        let (read, write) = (self.items(read)?, self.items(write)?);
        let is_flat = |items: &[Node]| matches!(items, [Node { value: Value::Text(_), .. }, ..]);
        let is_row = is_row || is_flat(&read) || is_flat(&write);
        let mut layers = |items: Vec<Node>| {
            let role = Role { bars: false, host: false };
            if is_flat(&items) {
                let layer = distinct(self.rules(items, role)?);
                let is_open = layer.iter().any(|rule| rule.pattern.as_bstr() == "**");
                return Ok(if is_open { Vec::new() } else { vec![layer] });
            }
            items.into_iter().map(|layer| self.list(Some(layer), role)).collect()
        };
        let (read, write) = (layers(read)?, layers(write)?);
        let role = Role { bars: true, host: false };
        let deny = self.list(deny, role)?;
        Ok(Policy {
            read,
            write,
            deny: if is_row { distinct(deny) } else { deny },
            protect: distinct(self.list(protect, role)?),
            host: host.map(|host| self.host(host)).transpose()?.unwrap_or_default(),
            ..Policy::default()
        })
    }

    fn host(&mut self, node: Node) -> Result<Host, PolicyError> {
        let [read, write, connect, deny] = self.fields(node, HOST)?;
        let mut list = |node, bars| self.list(node, Role { bars, host: true }).map(distinct);
        Ok(Host {
            read: list(read, false)?,
            write: list(write, false)?,
            connect: list(connect, false)?,
            deny: list(deny, true)?,
        })
    }

    /// The values of a table, in the order of `known`. A null is as good as no value.
    fn fields<const N: usize>(
        &self,
        node: Node,
        known: &'static [&'static str; N],
    ) -> Result<[Option<Node>; N], PolicyError> {
        let Value::Table(entries) = node.value else {
            return Err(self.unexpected(&node, "a table of lists, with keys such as \"deny\""));
        };
        let mut fields = [const { None }; N];
        for Entry { line, key, node } in entries {
            let Some(index) = known.iter().position(|&known| known == key) else {
                return Err(self.fault(line, Problem::UnknownKey { key, known }));
            };
            if fields[index].replace(node).is_some() {
                return Err(self.fault(line, Problem::RepeatedKey(key)));
            }
        }
        Ok(fields
            .map(|field: Option<Node>| field.filter(|node| !matches!(node.value, Value::Null))))
    }

    fn items(&self, node: Option<Node>) -> Result<Vec<Node>, PolicyError> {
        match node {
            None | Some(Node { value: Value::Null, .. }) => Ok(Vec::new()),
            Some(Node { value: Value::List(items), .. }) => Ok(items),
            Some(other) => Err(self.unexpected(&other, "a list, such as [\"src/**\"]")),
        }
    }

    fn list(&mut self, node: Option<Node>, role: Role) -> Result<Vec<Rule>, PolicyError> {
        self.rules(self.items(node)?, role)
    }

    fn rules(&mut self, items: Vec<Node>, role: Role) -> Result<Vec<Rule>, PolicyError> {
        let mut rules = Vec::with_capacity(items.len());
        for mut item in items {
            let line = item.line;
            let mut except = Vec::new();
            if role.bars && matches!(item.value, Value::Table(_)) {
                let [path, exceptions] = self.fields(item, RULE)?;
                let missing = Problem::Shape { expected: "the key \"path\"", found: "none" };
                item = path.ok_or_else(|| self.fault(line, missing))?;
                for exception in self.items(exceptions)? {
                    except.extend(self.patterns(&exception, role, &[])?);
                }
                except.sort_unstable();
                except.dedup();
            }
            for pattern in self.patterns(&item, role, &except)? {
                let (source, is_verbatim) = (self.source(line), self.dialect == Dialect::Exact);
                rules.push(Rule { pattern, except: except.clone(), source, is_verbatim });
            }
        }
        Ok(rules)
    }

    /// The patterns that `node` stands for. Each counts against the limits with a copy of `except`.
    fn patterns(
        &mut self,
        node: &Node,
        role: Role,
        except: &[Pattern],
    ) -> Result<Vec<Pattern>, PolicyError> {
        let Value::Text(text) = &node.value else {
            return Err(self.unexpected(node, "a pattern in quotes"));
        };
        let patterns = spelling::lower(text, self.dialect, role).map_err(|error| {
            self.fault(
                node.line,
                Problem::Pattern { text: text.chars().take(200).collect(), error },
            )
        })?;
        let size = |patterns: &[Pattern]| patterns.iter().map(|p| p.as_bstr().len()).sum::<usize>();
        let copies = patterns.len() - 1;
        self.patterns += patterns.len() + copies * except.len();
        self.bytes += size(&patterns) + copies * size(except);
        if self.patterns > MAX_PATTERNS {
            return Err(self.fault(node.line, Problem::TooManyPatterns));
        }
        if self.bytes > MAX_FILE_BYTES {
            return Err(self.fault(node.line, Problem::TooLarge));
        }
        Ok(patterns)
    }
}

/// Keeps the first of equal rules.
fn distinct(mut rules: Vec<Rule>) -> Vec<Rule> {
    let mut seen = FxHashSet::default();
    let is_first: Vec<bool> = rules.iter().map(|r| seen.insert((&r.pattern, &r.except))).collect();
    let mut is_first = is_first.into_iter();
    rules.retain(|_| is_first.next() == Some(true));
    rules
}
