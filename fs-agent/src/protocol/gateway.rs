//! The requests that ask about a run's files.

use serde::{Deserialize, Serialize};

use super::Bytes;
use crate::confinement::Terms;
use crate::events::{Event, Label};
use crate::gateway::{Check, Entry, Failed, Flag, Stop};

/// One of the runs in the answer to [`super::Request::Describe`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Described {
    /// Its name.
    pub run: Label,
    /// Its workspace, as the caller sees it.
    pub workspace: Bytes,
    /// What it allows now.
    pub terms: Terms,
    /// Its latest refusals, oldest first.
    pub refusals: Vec<Event>,
}

/// The most checks in one batch.
pub const CHECKS_MAX: usize = 100_000;

/// The parameters of [`super::Request::Check`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Batch {
    /// The run. A caller inside it need not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Label>,
    /// Its project, needed if several have a run of that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<Label>,
    /// What to judge.
    pub checks: Vec<Check>,
}

/// The answer to [`super::Request::Check`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Checked {
    /// All others are allowed.
    pub failed: Vec<Failed>,
}

/// The parameters of [`super::Request::List`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listing {
    /// The run. A caller inside it need not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Label>,
    /// Its project, needed if several have a run of that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<Label>,
    /// The folder.
    pub path: Bytes,
}

/// The answer to [`super::Request::List`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Listed {
    /// What the run may read there.
    Entries(Vec<Entry>),
    /// Why it cannot list the folder.
    Failed(Stop),
}

/// The parameters of [`super::Request::Open`].
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Open {
    /// The run. A caller inside it need not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Label>,
    /// Its project, needed if several have a run of that name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<Label>,
    /// The file.
    pub path: Bytes,
    /// How to open it.
    #[serde(default)]
    pub flags: Vec<Flag>,
    /// The mode of a new file, before the caller's umask. `0o666` by default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
}

/// The answer to [`super::Request::Open`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    /// Why no descriptor comes with this line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed: Option<Stop>,
}
