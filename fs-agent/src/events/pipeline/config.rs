//! Where a daemon's events go.

use std::num::NonZeroU32;
use std::path::PathBuf;

use serde::Deserialize;

use crate::events::LOG_PATH;

/// The settings of a [`super::Pipeline`].
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The log's file.
    pub log: PathBuf,
    /// The size to which the log is held, in MiB.
    pub log_megabytes: NonZeroU32,
    /// The group that may read the log, beside its owner.
    #[serde(skip)]
    pub group: Option<u32>,
    /// The socket of journald, which is told of refusals if it is there.
    pub journald: Option<PathBuf>,
    /// Temporality's Journal, to which every event is delivered.
    pub journal: Option<JournalConfig>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            log: LOG_PATH.into(),
            log_megabytes: const { NonZeroU32::new(256).unwrap() },
            group: None,
            journald: Some("/run/systemd/journal/socket".into()),
            journal: None,
        }
    }
}

/// How to reach the Journal.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JournalConfig {
    /// Its address, such as `https://journal.example:8080`.
    pub url: String,
    /// A file that holds the bearer token. It is read again whenever the token is refused.
    pub token_file: Option<PathBuf>,
    /// PEM certificates to trust instead of the system's.
    pub ca_file: Option<PathBuf>,
    /// How it is told of allowed changes.
    #[serde(default)]
    pub changes: Changes,
    /// How long to wait for an answer at first. The wait grows for a Journal that is slower.
    #[serde(default = "usual_timeout")]
    pub timeout_seconds: NonZeroU32,
}

fn usual_timeout() -> NonZeroU32 {
    const { NonZeroU32::new(15).unwrap() }
}

/// How the Journal is told of allowed changes. The log keeps each one in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Changes {
    /// Summed up for each file, and for each build or dependency folder.
    #[default]
    Summed,
    /// The same, with the type that Temporality's file views list.
    #[serde(rename = "file.changed")]
    FileChanged,
    /// One by one, as they are in the log.
    Each,
}
