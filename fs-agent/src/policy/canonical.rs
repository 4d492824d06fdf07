//! A policy's JSON form, and the version that is computed from it.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::{Host, Pattern, Policy, Rule};

/// Names a policy's rules, whatever their order: `fs-` and twelve hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version([u8; 6]);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "fs-{}", faster_hex::hex_string(&self.0))
    }
}

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
enum Item<'a> {
    Plain(&'a Pattern),
    Narrowed { path: &'a Pattern, except: &'a [Pattern] },
}

#[derive(Default, PartialEq, Serialize)]
struct HostForm<'a> {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    read: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    write: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    connect: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deny: Vec<Item<'a>>,
}

#[derive(Serialize)]
struct ProfileForm<'a> {
    host: HostForm<'a>,
}

/// An empty layer is written as `null`, as Temporality does.
#[derive(Serialize)]
struct Form<'a> {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    read: Vec<Option<Vec<Item<'a>>>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    write: Vec<Option<Vec<Item<'a>>>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    deny: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    deny_editor_copies: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    protect: Vec<Item<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<HostForm<'a>>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    profile: BTreeMap<&'a str, ProfileForm<'a>>,
}

impl<'a> Form<'a> {
    fn new(policy: &'a Policy, sorted: bool) -> Self {
        let list = |rules: &'a [Rule]| {
            let item = |rule: &'a Rule| match rule.except.as_slice() {
                [] => Item::Plain(&rule.pattern),
                except => Item::Narrowed { path: &rule.pattern, except },
            };
            let mut items: Vec<_> = rules.iter().map(item).collect();
            if sorted {
                items.sort_unstable();
            }
            items
        };
        let layers = |layers: &'a [Vec<Rule>]| {
            let mut layers: Vec<_> =
                layers.iter().map(|layer| (!layer.is_empty()).then(|| list(layer))).collect();
            if sorted {
                layers.sort_unstable();
            }
            layers
        };
        let host = |host: &'a Host| HostForm {
            read: list(&host.read),
            write: list(&host.write),
            connect: list(&host.connect),
            deny: list(&host.deny),
        };
        let profiles = policy.profiles.iter();
        Self {
            read: layers(&policy.read),
            write: layers(&policy.write),
            deny: list(policy.written_deny()),
            deny_editor_copies: policy.denies_editor_copies(),
            protect: list(&policy.protect),
            host: Some(host(&policy.host)).filter(|host| *host != HostForm::default()),
            profile: profiles.map(|(name, it)| (&**name, ProfileForm { host: host(it) })).collect(),
        }
    }
}

/// Keeps the order of layers, so that a layer's index means the same on both ends of a socket.
impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Form::new(self, false).serialize(serializer)
    }
}

impl Policy {
    /// The text that the version is a hash of: sorted, compact, and escaped as Go escapes JSON.
    #[expect(clippy::missing_panics_doc, reason = "lists of strings always serialise")]
    pub fn canonical(&self) -> String {
        let json = serde_json::to_string(&Form::new(self, true)).expect("a policy is plain JSON");
        let mut text = String::with_capacity(json.len());
        for char in json.chars() {
            match char {
                '<' | '>' | '&' | '\u{2028}' | '\u{2029}' => {
                    _ = write!(text, "\\u{:04x}", u32::from(char));
                }
                _ => text.push(char),
            }
        }
        text
    }

    /// The version, which is Temporality's own for a policy that it can express.
    pub fn version(&self) -> Version {
        let digest = Sha256::digest(self.canonical());
        Version(std::array::from_fn(|index| digest[index]))
    }
}
