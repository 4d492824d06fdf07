//! JSON and TOML as one kind of tree, which keeps lines and repeated keys.

use std::cell::Cell;
use std::{fmt, io};

use bstr::ByteSlice;
use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Problem;

/// A value and the line where it starts, if it came from a file.
pub(super) struct Node {
    pub line: Option<u32>,
    pub value: Value,
}

pub(super) enum Value {
    Null,
    Bool(bool),
    /// With its value, if that could be a line's.
    Number(Option<u32>),
    Text(String),
    List(Vec<Node>),
    Table(Vec<Entry>),
}

pub(super) struct Entry {
    pub line: Option<u32>,
    pub key: String,
    pub node: Node,
}

impl Value {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "true or false",
            Self::Number(_) => "a number",
            Self::Text(_) => "a string",
            Self::List(_) => "a list",
            Self::Table(_) => "a table",
        }
    }
}

/// A syntax error and its line.
pub(super) type Fault = (Option<u32>, Problem);

pub(super) fn json(text: &str) -> Result<Node, Fault> {
    let line = Cell::new(Some(1));
    let mut parser =
        serde_json::Deserializer::from_reader(Lines { text: text.as_bytes(), line: &line });
    let node = Seed(&line).deserialize(&mut parser);
    node.and_then(|node| parser.end().map(|()| node)).map_err(|error| {
        let place = format!(" at line {} column", error.line());
        let mut message = error.to_string().replace(&place, " at column");
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        if line
            .get(error.column().saturating_sub(1)..)
            .is_some_and(|rest| rest.starts_with(['/', '#']))
        {
            message += "; JSON has no comments, but a .toml policy may";
        }
        (error.line().try_into().ok(), Problem::Syntax { format: "JSON", message })
    })
}

/// Counts the lines that the parser has taken, since it gives no positions of values.
struct Lines<'a> {
    text: &'a [u8],
    line: &'a Cell<Option<u32>>,
}

impl io::Read for Lines<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(slot), Some((&byte, rest))) = (buffer.first_mut(), self.text.split_first())
        else {
            return Ok(0);
        };
        (*slot, self.text) = (byte, rest);
        if byte == b'\n' {
            self.line.update(|line| line.map(|line| line + 1));
        }
        Ok(1)
    }
}

/// Builds a [`Node`] from any deserializer, stamping values with the line in the cell.
#[derive(Clone, Copy)]
pub(super) struct Seed<'a>(pub &'a Cell<Option<u32>>);

impl<'de> DeserializeSeed<'de> for Seed<'_> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($($argument:tt: $type:ty)?) => $value:expr,)*) => {$(
        fn $visit<E>(self $(, $argument: $type)?) -> Result<Node, E> {
            Ok(Node { line: self.0.get(), value: $value })
        }
    )*};
}

impl<'de> Visitor<'de> for Seed<'_> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a policy")
    }

    scalars! {
        visit_unit() => Value::Null,
        visit_bool(value: bool) => Value::Bool(value),
        visit_i64(_: i64) => Value::Number(None),
        visit_u64(value: u64) => Value::Number(value.try_into().ok()),
        visit_f64(_: f64) => Value::Number(None),
        visit_str(text: &str) => Value::Text(text.into()),
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let line = self.0.get();
        let items = std::iter::from_fn(|| items.next_element_seed(self).transpose());
        Ok(Node { line, value: Value::List(items.collect::<Result<_, _>>()?) })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Node, A::Error> {
        let line = self.0.get();
        let mut entries = Vec::new();
        while let Some(key) = map.next_key()? {
            entries.push(Entry { line: self.0.get(), key, node: map.next_value_seed(self)? });
        }
        Ok(Node { line, value: Value::Table(entries) })
    }
}

pub(super) fn toml(text: &str) -> Result<Node, Fault> {
    let breaks = Breaks(text.as_bytes().find_iter("\n").collect());
    let table = DeTable::parse(text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let problem = match text.get(span.clone()) {
            Some(key) if error.message() == "duplicate key" => Problem::RepeatedKey(key.into()),
            _ => Problem::Syntax { format: "TOML", message: error.message().into() },
        };
        (breaks.line(span.start), problem)
    })?;
    Ok(breaks.node(Spanned::new(table.span(), DeValue::Table(table.into_inner()))))
}

/// The offsets of a text's line breaks.
struct Breaks(Vec<usize>);

impl Breaks {
    fn line(&self, offset: usize) -> Option<u32> {
        (self.0.partition_point(|&at| at < offset) + 1).try_into().ok()
    }

    fn node(&self, value: Spanned<DeValue<'_>>) -> Node {
        let line = self.line(value.span().start);
        let entry = |(key, value): (Spanned<std::borrow::Cow<'_, str>>, _)| Entry {
            line: self.line(key.span().start),
            key: key.into_inner().into(),
            node: self.node(value),
        };
        let value = match value.into_inner() {
            DeValue::String(text) => Value::Text(text.into()),
            DeValue::Boolean(value) => Value::Bool(value),
            DeValue::Integer(_) | DeValue::Float(_) | DeValue::Datetime(_) => Value::Number(None),
            DeValue::Array(items) => Value::List(items.into_iter().map(|x| self.node(x)).collect()),
            DeValue::Table(table) => Value::Table(table.into_iter().map(entry).collect()),
        };
        Node { line, value }
    }
}
