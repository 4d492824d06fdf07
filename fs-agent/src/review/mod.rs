//! Reports that help a person, or a model, to understand a policy. Each one displays as text and
//! serialises as JSON. With `{:#}`, its verdicts are in colour.

#![forbid(unsafe_code)]

pub mod answer;
pub mod diff;
pub mod lint;
pub mod outside;
pub(crate) mod placeholders;
pub mod prompt;
pub mod scan;
pub mod suggest;
pub mod tree;
pub mod widening;

use std::fmt;

use anstyle::AnsiColor;
use bstr::BString;
use serde::ser::{Serialize, SerializeMap, Serializer};

/// How a verdict is coloured.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Tone {
    Good,
    Middling,
    Bad,
}

impl Tone {
    pub fn of(is_good: bool) -> Self {
        if is_good { Self::Good } else { Self::Bad }
    }

    /// Writes `verdict`, in colour if `f` has the alternate flag.
    pub fn paint(self, f: &mut fmt::Formatter<'_>, verdict: impl fmt::Display) -> fmt::Result {
        let colour = match self {
            Self::Good => AnsiColor::Green,
            Self::Middling => AnsiColor::Yellow,
            Self::Bad => AnsiColor::Red,
        };
        let style = anstyle::Style::new().fg_color(f.alternate().then_some(colour.into()));
        write!(f, "{style}{verdict}{style:#}")
    }
}

/// A path in a report. Flattened into JSON it is `path`, with `path_hex` if it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Named(pub BString);

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::text::quoted(&self.0).fmt(f)
    }
}

impl Serialize for Named {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("path", &String::from_utf8_lossy(&self.0))?;
        if str::from_utf8(&self.0).is_err() {
            map.serialize_entry("path_hex", &faster_hex::hex_string(&self.0))?;
        }
        map.end()
    }
}
