//! One event, exactly as the Journal takes it.

use std::borrow::Cow;
use std::fmt::Write;
use std::io;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::{Actor, Context, Label};

/// The types of the events about runs.
pub mod kind {
    /// An operation was refused.
    pub const DENIED: &str = "filesystem.denied";
    /// A change inside the workspace was allowed.
    pub const CHANGED: &str = "filesystem.changed";
    /// The type that Temporality's file views list. Only the Journal gets it, for summed-up changes.
    pub const FILE_CHANGED: &str = "file.changed";
    /// Some events could not be kept, and are only counted.
    pub const EVENTS_LOST: &str = "filesystem.events_lost";
    /// A run's policy came into force.
    pub const RUN_REGISTERED: &str = "filesystem.run_registered";
    /// A live run's policy was narrowed.
    pub const RUN_TIGHTENED: &str = "filesystem.run_tightened";
    /// A run is over.
    pub const RUN_ENDED: &str = "filesystem.run_ended";
    /// A run was started although git holds copies of files that it may not read.
    pub const GIT_HISTORY_ACCEPTED: &str = "filesystem.git_history_accepted";
    /// What the types of the events about tasks start with.
    pub const WORKSPACE: &str = "workspace.";
    /// A run was started without its policy's `protect` rules.
    pub const UNPROTECTED: &str = "filesystem.unprotected";
}

/// The Journal reads numbers as 64-bit floats, which round integers above this.
const EXACT_MAX: u64 = 1 << 53;

/// Something that happened. Whatever is put into it, the Journal stores it and takes a second
/// delivery for a repeat: times are in whole microseconds, no string holds NUL, and integers too
/// large for a float become strings.
///
/// ```
/// use fs_agent::events::{Context, Event, kind};
///
/// let context = Context::default();
/// let start = Event::new(kind::RUN_REGISTERED, &context).with("cgroup_id", u64::MAX);
/// let end = Event::new(kind::RUN_ENDED, &context).caused_by(start.id());
/// assert_eq!(start.text("cgroup_id"), Some("18446744073709551615"));
/// assert_eq!(end.scope().parent_event_id.as_ref(), Some(start.id()));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Event {
    schema: Schema,
    #[serde(rename = "event_id")]
    id: Label,
    #[serde(deserialize_with = "read_time")]
    occurred_at: Timestamp,
    source: Arc<Source>,
    #[serde(default)]
    context: Scope,
    #[serde(rename = "type")]
    kind: Cow<'static, str>,
    #[serde(default, deserialize_with = "read_data")]
    data: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Schema {
    #[serde(rename = "temporality.event/1")]
    First,
}

/// The program and host that made an event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    id: String,
    integration: String,
    version: String,
}

static SOURCE: LazyLock<Arc<Source>> = LazyLock::new(|| {
    Arc::new(Source {
        id: format!("fs-agent@{}", rustix::system::uname().nodename().to_string_lossy()),
        integration: "fs-agent".into(),
        version: env!("CARGO_PKG_VERSION").into(),
    })
});

/// The part of a [`Context`] for which the Journal's envelope has room.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scope {
    /// The project.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<Label>,
    /// The run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<Label>,
    /// The task.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<Label>,
    /// Who started the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<Actor>,
    /// The event that led to this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_event_id: Option<Label>,
}

/// How many occurrences some events stand for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Refused operations.
    pub refusals: u64,
    /// Allowed changes.
    pub changes: u64,
    /// Events of any other type.
    pub others: u64,
}

impl Tally {
    /// All of them together.
    pub fn total(self) -> u64 {
        self.refusals.saturating_add(self.changes).saturating_add(self.others)
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.refusals = self.refusals.saturating_add(other.refusals);
        self.changes = self.changes.saturating_add(other.changes);
        self.others = self.others.saturating_add(other.others);
    }
}

impl Event {
    /// An event of type `kind`, such as one of [`kind`], that happens now and has a new id.
    pub fn new(kind: &'static str, context: &Context) -> Self {
        let Context { actor, execution_identity, project, run, task, parent_event } =
            context.clone();
        let event = Self {
            schema: Schema::First,
            id: Label::random(),
            occurred_at: whole_microseconds(Timestamp::now()),
            source: Arc::clone(&SOURCE),
            context: Scope { project, run, task, actor, parent_event_id: parent_event },
            kind: kind.into(),
            data: Map::new(),
        };
        event.with("execution_identity", execution_identity.as_ref().map(Label::as_str))
    }

    /// The event that stands for occurrences which could not be kept.
    pub fn lost(context: &Context, lost: Tally, cause: &str) -> Self {
        Self::new(kind::EVENTS_LOST, context)
            .with("count", lost.total())
            .with("refusals", lost.refusals)
            .with("changes", lost.changes)
            .with("others", lost.others)
            .with("cause", cause)
    }

    /// Sets `key` in the data. `None` and null leave it out.
    #[must_use]
    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        let mut value = value.into();
        if !value.is_null() {
            make_storable(&mut value);
            self.data.insert(key.into(), value);
        }
        self
    }

    /// Sets `key` to a name. Where that is not UTF-8, `<key>_hex` has its exact bytes.
    #[must_use]
    pub fn with_name(mut self, key: &'static str, name: &[u8]) -> Self {
        let text = String::from_utf8_lossy(name);
        if matches!(text, Cow::Owned(_)) {
            let hex = name.iter().fold(String::new(), |mut hex, byte| {
                let _ = write!(hex, "{byte:02x}");
                hex
            });
            self.data.insert(format!("{key}_hex"), hex.into());
        }
        self.with(key, text)
    }

    /// Dates the event back to `time`.
    #[must_use]
    pub fn at(mut self, time: SystemTime) -> Self {
        self.occurred_at = Timestamp::try_from(time).map_or(self.occurred_at, whole_microseconds);
        self
    }

    /// Adds a cause to `data.caused_by`. It is also the parent event, unless there is one.
    #[must_use]
    pub fn caused_by(mut self, cause: &Label) -> Self {
        self.context.parent_event_id.get_or_insert_with(|| cause.clone());
        let causes = self.data.entry("caused_by").or_insert_with(|| Value::Array(Vec::new()));
        if let Value::Array(causes) = causes {
            causes.push(cause.as_str().into());
        }
        self
    }

    /// Takes over an event that someone else sent: it gets a new id, this source and `context`, so
    /// that it can neither pose as another run's nor shadow another event at the Journal.
    #[must_use]
    pub fn attributed_to(mut self, context: &Context) -> Self {
        let mut own = Self::new("", context);
        self.data.remove("execution_identity");
        self.data.append(&mut own.data);
        Self { occurred_at: self.occurred_at, kind: self.kind, data: self.data, ..own }
    }

    /// Gives it an id that its maker has chosen.
    #[must_use]
    pub(crate) fn with_id(self, id: Label) -> Self {
        Self { id, ..self }
    }

    pub(super) fn at_time_of(self, other: &Self) -> Self {
        Self { occurred_at: other.occurred_at, ..self }
    }

    pub(super) fn in_scope(self, context: Scope) -> Self {
        Self { context, ..self }
    }

    /// The id, which no other event has.
    pub fn id(&self) -> &Label {
        &self.id
    }

    /// The type.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// When it happened, or first did.
    pub fn occurred_at(&self) -> Timestamp {
        self.occurred_at
    }

    /// Where it belongs.
    pub fn scope(&self) -> &Scope {
        &self.context
    }

    /// The details.
    pub fn data(&self) -> &Map<String, Value> {
        &self.data
    }

    /// The string under `key` in the data.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.data.get(key)?.as_str()
    }

    /// The exact bytes of what [`Self::with_name`] set.
    pub fn name(&self, key: &str) -> Option<Cow<'_, [u8]>> {
        let text = self.text(key)?;
        let exact = || {
            let pairs = self.text(&format!("{key}_hex"))?.as_bytes().chunks(2);
            pairs.map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect()
        };
        let exact = text.contains(char::REPLACEMENT_CHARACTER).then(exact).flatten();
        Some(exact.map_or(text.as_bytes().into(), Cow::Owned))
    }

    /// Whether it has what the Journal requires: a type, a source, and a year that RFC 3339 allows.
    pub(super) fn is_valid(&self) -> bool {
        let required = [&*self.kind, &self.source.id, &self.source.integration];
        required.iter().all(|text| !text.trim().is_empty())
            && !self.occurred_at.to_string().starts_with('-')
    }

    /// The occurrences that this event records, or reports as lost.
    pub fn tally(&self) -> Tally {
        let number = |key| self.data.get(key).and_then(Value::as_u64);
        let count = number("count").unwrap_or(1);
        match self.kind() {
            kind::DENIED => Tally { refusals: count, ..Tally::default() },
            kind::CHANGED | kind::FILE_CHANGED => Tally { changes: count, ..Tally::default() },
            kind::EVENTS_LOST => Tally {
                refusals: number("refusals").unwrap_or(0),
                changes: number("changes").unwrap_or(0),
                others: number("others").unwrap_or(0),
            },
            _ => Tally { others: 1, ..Tally::default() },
        }
    }

    /// Appends the event to `buffer` as one line of JSON.
    #[expect(clippy::missing_panics_doc, reason = "every key is a string, and a Vec takes all")]
    pub fn write_line(&self, buffer: &mut Vec<u8>) {
        let mut output = serde_json::Serializer::with_formatter(&mut *buffer, TerminalSafe);
        self.serialize(&mut output).expect("an event is JSON");
        buffer.push(b'\n');
    }
}

/// JSON leaves DEL, the C1 controls and the marks that reorder or break lines as they are.
struct TerminalSafe;

impl serde_json::ser::Formatter for TerminalSafe {
    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        output: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.bytes().fold(0, u8::max) < 0x7f {
            return output.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|letter| match letter {
            '\u{7f}'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                write!(output, "\\u{:04x}", u32::from(letter))
            }
            _ => output.write_all(letter.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }
}

fn whole_microseconds(time: Timestamp) -> Timestamp {
    Timestamp::from_microsecond(time.as_microsecond()).unwrap_or(time)
}

fn make_storable(value: &mut Value) {
    match value {
        Value::String(text) if text.contains('\0') => *text = without_nul(text),
        Value::Number(number)
            if number.as_i128().is_some_and(|whole| whole.unsigned_abs() > EXACT_MAX.into()) =>
        {
            *value = number.to_string().into();
        }
        Value::Array(items) => items.iter_mut().for_each(make_storable),
        Value::Object(fields) => make_fields_storable(fields),
        _ => {}
    }
}

fn make_fields_storable(fields: &mut Map<String, Value>) {
    if fields.keys().any(|key| key.contains('\0')) {
        *fields = std::mem::take(fields).into_iter().map(|(k, v)| (without_nul(&k), v)).collect();
    }
    fields.values_mut().for_each(make_storable);
}

fn without_nul(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

fn read_time<'de, D: Deserializer<'de>>(input: D) -> Result<Timestamp, D::Error> {
    Timestamp::deserialize(input).map(whole_microseconds)
}

fn read_data<'de, D: Deserializer<'de>>(input: D) -> Result<Map<String, Value>, D::Error> {
    let mut data = Map::deserialize(input)?;
    make_fields_storable(&mut data);
    Ok(data)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    #[test]
    fn an_event_has_the_journals_keys_and_no_others() {
        let context = json!({"actor": {"id": "u", "type": "user"}, "execution_identity": "ci",
            "project": "p", "run": "r", "task": "t", "parent_event": "e"});
        let event = Event::new(kind::RUN_ENDED, &serde_json::from_value(context).unwrap())
            .at(SystemTime::UNIX_EPOCH + Duration::from_nanos(1_250_001_999));
        let wire = serde_json::to_value(&event).unwrap();
        let expected = json!({"schema": "temporality.event/1", "event_id": event.id(),
            "occurred_at": "1970-01-01T00:00:01.250001Z", "source": **SOURCE,
            "context": {"project": "p", "run": "r", "task": "t", "parent_event_id": "e",
                "actor": {"id": "u", "type": "user"}},
            "type": "filesystem.run_ended", "data": {"execution_identity": "ci"}});
        assert_eq!(wire, expected);
        assert_eq!(serde_json::from_value::<Event>(wire).unwrap(), event);
    }

    #[test]
    fn data_that_the_journal_would_mangle_is_rewritten_at_any_depth() {
        let value = json!({"a\0": ["b\0", EXACT_MAX, EXACT_MAX + 1, i64::MIN]});
        let event = Event::new("task.created", &Context::default()).with("x", value);
        let expected = json!({"a\u{fffd}":
            ["b\u{fffd}", EXACT_MAX, "9007199254740993", "-9223372036854775808"]});
        assert_eq!(event.data()["x"], expected);
    }

    #[test]
    fn a_line_of_json_cannot_steer_a_terminal() {
        let event =
            Event::new(kind::DENIED, &Context::default()).with("path", "é\u{9b}\u{202e}\x7f");
        let mut line = Vec::new();
        event.write_line(&mut line);
        assert!(str::from_utf8(&line).unwrap().contains(r#""é\u009b\u202e\u007f""#));
        assert_eq!(serde_json::from_slice::<Event>(&line).unwrap(), event);
    }

    #[test]
    fn a_sender_chooses_neither_the_id_nor_the_context() {
        let context = |name: &str| Context { run: name.parse().ok(), ..Context::default() };
        let claimed = Context { execution_identity: "root".parse().ok(), ..context("theirs") };
        let sent = Event::new(kind::DENIED, &claimed).with("path", "a");
        let taken = sent.clone().attributed_to(&context("own"));
        assert_ne!(taken.id(), sent.id());
        assert_eq!(taken.scope().run, context("own").run);
        assert_eq!((taken.kind(), taken.occurred_at()), (kind::DENIED, sent.occurred_at()));
        assert_eq!(Value::from(taken.data().clone()), json!({"path": "a"}));
    }

    #[test]
    fn a_name_keeps_its_bytes() {
        let event = Event::new(kind::DENIED, &Context::default())
            .with_name("path", b"a\xff")
            .with_name("target", "é\u{fffd}".as_bytes());
        let expected = json!({"path": "a\u{fffd}", "path_hex": "61ff", "target": "é\u{fffd}"});
        assert_eq!(Value::from(event.data().clone()), expected);
        assert_eq!(*event.name("path").unwrap(), *b"a\xff");
        assert_eq!(&*event.name("target").unwrap(), "é\u{fffd}".as_bytes());
    }
}
