//! What runs did, in the envelope of Temporality's Journal.
//!
//! A backend hands its observations to a [`Recorder`], which folds them into [`Event`]s. A launcher
//! gives those to a [`Report`], and the daemon to a [`Pipeline`].

#![forbid(unsafe_code)]

mod context;
mod envelope;
mod events_file;
mod line_file;
mod log;
mod pipeline;
mod recorder;
mod report;
mod summary;

pub use self::context::{Actor, Context, Label, LabelError};
pub use self::envelope::{Event, Scope, Source, Tally, kind};
pub use self::line_file::LineFile;
pub use self::log::{Filter, LOG_PATH, LogError, LogReader};
pub use self::pipeline::{Batch, Changes, Config, Done, JournalConfig, Pipeline, PipelineError};
pub use self::recorder::Recorder;
pub use self::report::{Report, ReportError};
